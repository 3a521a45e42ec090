"""Index arithmetic on the device, written for one matrix of a plan at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.arrays import count_up_to
from ..._plans.limits import MOST_TILES, require_within
from ..._plans.tiles import TileLists
from ..indexing import at, broadcasting_vmap

Array = jax.Array

# Up to here, comparing all with all is one launch, where a scatter and a sum are several.
_FEW_COMPARISONS = 2**17
# XLA's time to compile a chain of gathers grows exponentially with its length.
_STEPS_UNROLLED = 6


def for_each_matrix(function: Callable[..., Any], rank: int, *trees: Any) -> Any:
    """Maps over `rank` leading axes that broadcast. The last is for heads, or their groups."""
    # XLA would take minutes to fold gathers from a constant plan.
    trees = jax.lax.optimization_barrier(trees)
    heads = math.lcm(*(x.shape[rank - 1] for x in jax.tree.leaves(trees)))

    def with_all_heads(x: Array) -> Array:
        own = x.shape[rank - 1]
        return x if own in (1, heads) else jnp.repeat(x, heads // own, rank - 1)

    trees = jax.tree.map(with_all_heads, trees)
    leading = np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(trees)))
    return broadcasting_vmap(function, leading, *trees)


def owners(starts: Array, count: int) -> Array:
    """For each number below `count`, the last of the rising `starts` that is not above it."""
    if len(starts) * count > _FEW_COMPARISONS:
        later: Array = count_up_to(jnp.maximum(starts[1:], 0), count)
        return later
    return (starts[1:, None] <= jax.lax.iota(np.int32, count)[None]).sum(axis=0, dtype=np.int32)


def tiles_before(lists: TileLists) -> Array:
    """For each block row, how many tiles are listed before it; and last, the total."""
    numbers = jnp.append(lists.runs[:, 3], lists.runs[-1, 3] + lists.runs[-1, 1])
    return at(numbers, lists.offsets)


def listed_tiles(lists: TileLists, count: int) -> tuple[Array, Array, Array]:
    """The block row, block column and slot of each of the first `count` listed tiles."""
    require_within(count, MOST_TILES, "tiles under masking", "use a sparser mask as the pattern")
    run = owners(lists.runs[:, 3], count)
    first, slot, before = (at(lists.runs[:, column], run) for column in (0, 2, 3))
    block_row = owners(tiles_before(lists)[:-1], count)
    return block_row, first + jax.lax.iota(np.int32, count) - before, slot


def find_run(lists: TileLists, block_row: Array, tile: Array, max_runs: int) -> tuple[Array, Array]:
    """The run of `block_row` that may hold `tile`, and whether it does."""
    begin, end = at(lists.offsets, block_row), at(lists.offsets, block_row + 1)
    depth = (max_runs - 1).bit_length()

    def bisect(step: Array, run: Array) -> Array:
        later = run + (np.int32(max_runs // 2) >> step).astype(np.int32)
        return jnp.where((later < end) & (at(lists.runs[:, 0], later) <= tile), later, run)

    run = jax.lax.fori_loop(0, depth, bisect, begin + jnp.zeros_like(tile), unroll=_STEPS_UNROLLED)
    first, count = at(lists.runs[:, 0], run), at(lists.runs[:, 1], run)
    return run, (run < end) & (first <= tile) & (tile < first + count)
