"""Splits a ragged batch into work items, on the device. Their number depends on shapes alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._plans.arrays import count_up_to
from ..masks._boxes import TILE
from .indexing import at
from .paged_operands import PagedOptions, Queries, Runs

# A GPU's tasks come in waves of about this many thread blocks: three on each multiprocessor.
_WAVE, _MOST_WAVES = 396, 4
# In tiles of keys: the shortest split, and the shortest that is worth a further wave.
_SHORTEST_SPLIT, _AMPLE_SPLIT = 2, 16


class Items(NamedTuple):
    """An item is adjacent queries of one sequence, in one block row of the pattern.

    Each query is in exactly one. `common/paged.h` has the same fields.
    """

    first: Any
    count: Any  # 0 for a spare item
    sequence: Any
    position: Any  # of the first query
    length: Any
    block_row: Any


def item_height(options: PagedOptions, wanted: int) -> int:
    """The most queries in an item: a power of two, at most `wanted` if that is 1 or more."""
    most = min(max(wanted, 1), options.block_row_height, TILE, 2 * options.most_queries - 1)
    return 1 << most.bit_length() - 1


def work_items(options: PagedOptions, height: int, sequences: int, queries: Queries) -> Items:
    """Items of at most `height` queries. The fields of `queries` are vectors here."""
    tokens = len(queries.row)

    def changes(x: jax.Array) -> jax.Array:
        return jnp.diff(x, prepend=-1) != 0

    is_first = changes(queries.sequence) | changes(queries.length) | (queries.row % height == 0)
    # After an empty last sequence, only the jump in position shows where the padding starts.
    is_first |= jnp.diff(queries.position, prepend=0) != 1
    # Each sequence, and the padding, may add three items: at its start, position 0 and its end.
    most = min(tokens // height + 3 * (sequences + 1), tokens)
    bounds = count_up_to(is_first.cumsum(dtype=np.int32), most + 1)
    sequence, position, length, row = (x.at[bounds[:-1]].get(mode="clip") for x in queries)
    block_row = (
        sequence * options.block_rows_per_sequence + jnp.maximum(row, 0) // options.block_row_height
    )
    return Items(bounds[:-1], jnp.diff(bounds), sequence, position, length, block_row)


def tiles_by_block_row(options: PagedOptions, pattern: Any) -> jax.Array:
    """How many tiles of keys each block row has, in the head with the most: `[..., 1, 1, rows]`."""
    if not isinstance(pattern, Runs):
        tiles = -(-pattern.shape[-1] * options.entry_width // TILE)
        return jnp.full((1,) * pattern.ndim, tiles, np.int32)
    # XLA would take long to fold these on a constant plan.
    offsets, runs = jax.lax.optimization_barrier(pattern[:2])
    totals = jnp.cumulative_sum(runs[..., 1], axis=-1, dtype=np.int32, include_initial=True)
    before = jnp.take_along_axis(totals[..., None, :], offsets, axis=-1, mode="clip")
    return jnp.diff(before).max(axis=-3, keepdims=True)


def most_extra_tasks(blocks_per_task: int) -> int:
    """How many more tasks than items `split_keys` may make."""
    return _MOST_WAVES * _WAVE // blocks_per_task + 1


def split_keys(
    options: PagedOptions, items: Items, tiles: jax.Array, blocks_per_task: int, tokens: int
) -> tuple[jax.Array, jax.Array]:
    """Split-K: divides the items' keys into tasks of about equal length, which fill a GPU.

    `tiles` is a vector from `tiles_by_block_row`. Returns a row of (item, split) for each task, in
    which a spare task has an item past the last; and the bounds of each query's partial results.
    """
    limit = (
        jnp.minimum(items.length, items.position + items.count)
        if options.is_causal
        else items.length
    )
    # A list is walked to its end, wherever its keys lie.
    reach = (limit > 0).astype(np.int32) * tiles[0] if options.entry_width else -(-limit // TILE)
    own = jnp.where(items.count > 0, jnp.minimum(at(tiles, items.block_row), reach).clip(0), 0)
    per_block = own.sum(dtype=np.float32) * (blocks_per_task / _WAVE)
    waves = (per_block // _AMPLE_SPLIT).clip(1, _MOST_WAVES)
    length = jnp.ceil(per_block / waves).astype(np.int32).clip(_SHORTEST_SPLIT)
    splits = jnp.where(items.count > 0, (-(-own // length)).clip(1), 0)

    ends, count = splits.cumsum(dtype=np.int32), len(own) + most_extra_tasks(blocks_per_task)
    item = count_up_to(ends, count)
    tasks = jnp.stack([item, jax.lax.iota(np.int32, count) - at(ends - splits, item)], axis=-1)
    by_query = at(splits, count_up_to(items.first + items.count, tokens))
    return tasks, jnp.cumulative_sum(by_query, dtype=np.int32, include_initial=True)
