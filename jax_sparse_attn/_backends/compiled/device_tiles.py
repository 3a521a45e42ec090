"""Tile plans that are made from another at run time. Their size follows the listed tiles."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.cover import FULL
from ..._plans.tiles import TileLists, TilePlan, numbered
from ...masks._boxes import TILE
from ..indexing import at
from .bit_matrices import BitMatrix, tile_words
from .by_matrix import find_run, for_each_matrix, listed_tiles, tiles_before

Array = jax.Array


def count_block_rows_reached(queries: int) -> int:
    """The most block rows that this many adjacent queries touch, at any offset."""
    return (queries + TILE - 2) // TILE + 1


def block_rows_reached(plan: TilePlan, offsets: Array, queries: int) -> TilePlan:
    """The plan's block rows from `offsets // TILE` on, as far as they hold any of the queries."""
    block_rows = count_block_rows_reached(queries)

    def one_matrix(by_query: TileLists, by_key: TileLists, offset: Array) -> Any:
        first, stop = offset[0, 0] // TILE, (offset[0, 0] + queries - 1) // TILE + 1
        steps = jax.lax.iota(np.int32, block_rows + 1)
        ranges = at(by_query.offsets, jnp.minimum(first + steps, stop))
        runs = by_query.runs - at(by_query.runs[:, 3], ranges[0]) * np.array(
            [[0, 0, 0, 1]], np.int32
        )
        begin, count, slot = by_key.runs[:, :3].T
        begin, end = (jnp.clip(x - first, 0, stop - first) for x in (begin, begin + count))
        # Later block rows are guessed to be the longer ones.
        return (steps[::-1][1:], ranges, runs), numbered(
            jnp.stack([begin, end - begin, slot], axis=-1)
        )

    lists = (x._replace(order=None, bits=None) for x in (plan.by_query, plan.by_key))
    (order, ranges, runs), key_runs = for_each_matrix(one_matrix, offsets.ndim - 2, *lists, offsets)
    return replace(
        plan,
        by_query=TileLists(order, ranges, runs, plan.by_query.bits),
        by_key=plan.by_key._replace(runs=key_runs),
        max_tiles=min(plan.max_tiles, block_rows * min(2 * plan.longest, plan.block_rows[1])),
    )


def restrict_to_mask(plan: TilePlan, mask: Array, queries: Any, keys: Any) -> TilePlan:
    """What both the plan and a dense mask keep, with a run and a bit mask for each tile.

    It reads only the mask's pairs in those tiles. `queries` and `keys` are tables of the token at
    each place, or None.
    """
    count, steps = max(plan.max_tiles, 1), np.arange(TILE, dtype=np.int32)[None]

    def tokens(table: Array | None, tiles: Array) -> Array:
        places = tiles[:, None] * TILE + steps
        return places if table is None else at(table[0], places)

    def with_runs(
        lists: TileLists, tile: Array, is_live: Array, slot: Array, bits: Array
    ) -> TileLists:
        columns = [tile, is_live.astype(np.int32), slot, jax.lax.iota(np.int32, count)]
        return TileLists(lists.order, tiles_before(lists), jnp.stack(columns, axis=-1), bits)

    def one_matrix(
        by_query: TileLists, by_key: TileLists, mask: Array, queries: Any, keys: Any
    ) -> Any:
        row, column, slot = listed_tiles(by_query, count)
        flags = at(mask, tokens(queries, row)[:, :, None], tokens(keys, column)[:, None, :])
        bits = BitMatrix.of(flags)
        bits = replace(bits, words=bits.words & tile_words(by_query, slot[:, None], steps))
        is_live, is_whole = (bits.words != 0).any(axis=(1, 2)), (~bits.words == 0).all(axis=(1, 2))
        slots = jnp.where(is_whole, FULL, jax.lax.iota(np.int32, count))

        block_row, tile, _ = listed_tiles(by_key, count)
        run, _ = find_run(by_query, tile, block_row, plan.max_runs)
        number = at(by_query.runs[:, 3], run) + block_row - at(by_query.runs[:, 0], run)
        return (
            with_runs(by_query, column, is_live, slots, bits.words),
            with_runs(
                by_key, tile, at(is_live, number), at(slots, number), bits.transposed().words
            ),
        )

    by_query, by_key = for_each_matrix(
        one_matrix, mask.ndim - 2, plan.by_query, plan.by_key, mask, queries, keys
    )
    return replace(plan, by_query=by_query, by_key=by_key)
