"""What the masking does to each tile or block that a plan lists.

Kernels then skip those that it empties, and look at single pairs only where it may drop some.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape, block_grid
from ..._plans.rows import RowLists, RowPlan
from ..._plans.tiles import WORDS_PER_ROW, TileLists
from ..._scores.bounds import bounds_over_blocks
from ..._scores.nodes import Node, ordered
from ..._scores.program import Program
from ...masks._boxes import TILE
from ..indexing import at
from .bit_matrices import BitMatrix
from .by_matrix import for_each_matrix, listed_tiles, owners
from .call_operands import pad_to

Array = jax.Array
# Whether a block may keep a pair, and whether it surely keeps all.
Verdict = tuple[Array, Array]

# TileCode in common/tile_walk.h.
_DEAD, _WHOLE, _MASKED_BY_PAIR = np.uint8(0), np.uint8(15), np.uint8(16)
_HALF = TILE // 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MaskMod:
    tables: tuple[Any, ...]  # None for those that it does not read
    keeps: Node = field(metadata={"static": True})
    places: Shape = field(metadata={"static": True})

    @staticmethod
    def of(program: Program | None, tables: Sequence[Any], places: Shape) -> "MaskMod | None":
        if program is None or program.keeps is None:
            return None
        read = {x.data for x in ordered([program.keeps]) if x.name == "load"}
        own = tuple(x if number in read else None for number, x in enumerate(tables))
        return MaskMod(own, program.keeps, places)

    def verdicts(self, block: Shape, rows: Array, columns: Array) -> Verdict:
        grid = block_grid(self.places, block)
        every, some = bounds_over_blocks(self.keeps, self.tables, grid, block, rows, columns)
        return some, every


class Conditions(NamedTuple):
    """The masking, as tables by place."""

    matrices: tuple[BitMatrix, ...]
    key_mask: BitMatrix | None
    ranges: Any
    key_positions: Any
    query_ids: Any
    key_ids: Any
    mask_mod: MaskMod | None

    @property
    def drop_pairs(self) -> bool:
        return (
            bool(self.matrices or self.key_mask or self.mask_mod)
            or self.ranges is not None
            or self.query_ids is not None
        )

    def judge(self, block: Shape, rows: Array, columns: Array, owns_keys: bool = False) -> Verdict:
        """One matrix's verdicts. With `owns_keys`, an excluded key spoils only an unstored row."""
        verdicts = [matrix.verdicts(block, rows, columns) for matrix in self.matrices]
        if self.key_mask is not None:
            some, every = self.key_mask.verdicts(block, rows, columns)
            verdicts.append((some, some if owns_keys else every))
        if self.ranges is not None:
            verdicts.append(self._judge_ranges(block, rows, columns))
        if self.query_ids is not None:
            verdicts.append(self._judge_segments(block, rows, columns))
        if self.mask_mod is not None:
            verdicts.append(self.mask_mod.verdicts(block, rows, columns))
        always = jnp.ones_like(rows, bool)
        some, every = (
            functools.reduce(jnp.logical_and, (x[i] for x in verdicts), always) for i in (0, 1)
        )
        return some, every

    def _judge_ranges(self, block: Shape, rows: Array, columns: Array) -> Verdict:
        first, last = columns * block[1], columns * block[1] + block[1] - 1
        if self.key_positions is not None:
            positions = _by_block(self.key_positions[0], block[1])
            first, last = at(positions.min(axis=1), columns), at(positions.max(axis=1), columns)
        starts, stops = (_by_block(x, block[0]) for x in self.ranges)
        live, limits = starts < stops, np.iinfo(np.int32)
        lowest = at(starts.min(axis=1, where=live, initial=limits.max), rows)
        highest = at(stops.max(axis=1, where=live, initial=limits.min), rows)
        every = (at(starts.max(axis=1), rows) <= first) & (last < at(stops.min(axis=1), rows))
        return (lowest <= last) & (first < highest), every

    def _judge_segments(self, block: Shape, rows: Array, columns: Array) -> Verdict:
        def summary(ids: Array, side: int, which: Array) -> list[Array]:
            """Each block's bounds, and its set of ids modulo 32, which helps for unsorted ids."""
            blocks = _by_block(ids[0], side)
            residues = jnp.bitwise_or.reduce(1 << (blocks & 31), axis=1)
            return [at(x, which) for x in (blocks.min(axis=1), blocks.max(axis=1), residues)]

        low, high, residues = summary(self.query_ids, block[0], rows)
        key_low, key_high, key_residues = summary(self.key_ids, block[1], columns)
        some = (low <= key_high) & (key_low <= high) & (residues & key_residues != 0)
        return some, (low == key_high) & (key_low == high)


def tile_codes(
    conditions: Conditions, quartered: BitMatrix | None, lists: TileLists, count: int, by_key: bool
) -> Array:
    """Each listed tile's TileCode: uint8 `[..., heads, 1, at least count]`.

    `quartered` is a further bit matrix, whose blocks cover whole quarters of a tile.
    """

    def one_matrix(conditions: Conditions, quartered: BitMatrix | None, lists: TileLists) -> Array:
        block_row, tile, _ = listed_tiles(lists, -(-max(count, 1) // 32) * 32)
        row, column = (tile, block_row) if by_key else (block_row, tile)
        some, every = conditions.judge((TILE, TILE), row, column)
        code: Any = _WHOLE
        if quartered is not None:
            code = sum(
                quartered.verdicts((_HALF, _HALF), 2 * row + down, 2 * column + across)[0].astype(
                    np.uint8
                )
                << (2 * across + down if by_key else 2 * down + across)
                for down in (0, 1)
                for across in (0, 1)
            )
        return jnp.where(some & (code != _DEAD), jnp.where(every, code, _MASKED_BY_PAIR), _DEAD)[
            None
        ]

    lists = lists._replace(order=None, bits=None)
    codes: Array = for_each_matrix(one_matrix, lists.offsets.ndim - 1, conditions, quartered, lists)
    return codes


def masked_indices(
    conditions: Conditions, plan: RowPlan, lists: RowLists, by_key: bool, has_sums: bool
) -> Array:
    """int32 `[..., the plan's heads, 1, entries]`, as `cuda/gathered/walk.cuh` describes them."""
    block_rows = lists.offsets.shape[-1] - 1
    are_equal = (
        not by_key
        and plan.by_key is None
        and plan.longest[0] * block_rows == plan.num_entries * plan.block[1]
    )

    def one_matrix(conditions: Conditions, offsets: Array, indices: Array) -> Verdict:
        numbers = jax.lax.iota(np.int32, len(indices))
        block_row = (
            numbers // (len(indices) // block_rows)
            if are_equal
            else owners(offsets[:-1], len(indices))
        )
        rows, columns = (indices, block_row) if by_key else (block_row, indices)
        return conditions.judge(plan.block, rows, columns, owns_keys=by_key and not has_sums)

    # A thread block takes several of the heads that share a list, so their verdicts are combined.
    rank, indices = len(plan.batch_shape), lists.indices
    some, every = (
        x.reshape(*x.shape[:-2], indices.shape[-2], -1, x.shape[-1])
        for x in for_each_matrix(one_matrix, rank, conditions, lists.offsets, indices)
    )
    marked = jnp.where(every.all(axis=-2), indices, -2 - indices)
    return jnp.where(some.any(axis=-2) & (indices >= 0), marked, -1)[..., None, :]


def has_quarters(matrix: BitMatrix) -> bool:
    return min(matrix.block) >= _HALF


@functools.cache
def quarter_bits() -> np.ndarray:
    """Each code's bit mask. Its bit `2 * (row half) + (column half)` keeps a quarter."""
    code, row, word = np.ogrid[:_WHOLE, :TILE, :WORDS_PER_ROW]
    kept = code >> (2 * (row // _HALF) + 32 * word // _HALF) & 1
    return np.where(kept, ~np.uint32(0), np.uint32(0)).reshape(_WHOLE, -1)


def _by_block(tokens: Array, side: int) -> Array:
    return pad_to(tokens, side, "edge").reshape(-1, side)
