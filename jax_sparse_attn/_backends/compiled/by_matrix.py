"""Index arithmetic on the device, written for one matrix of a plan at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.limits import MOST_TILES, require_within
from ..._plans.tiles import TileLists
from ..plain.xla_walks import broadcasting_vmap

Array = jax.Array

# Up to here, one pass over all values is quicker than the launches of a bisection.
_FEW_COMPARISONS = 2**22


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


def at(table: Array, *indices: Any) -> Array:
    """An index out of range, or negative, gives the nearest entry."""
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)


def last_at_most(
    values: Array, targets: Array, first: Any = 0, stop: Any = None, most: int = 0
) -> Array:
    """By bisection, among the rising `values[first:stop]`, of which there are at `most` so many.

    It is `first` where none is at most the target. jnp.searchsorted would fail in a shard_map
    that leaves mesh axes to XLA.
    """
    if stop is None and len(values) * targets.size <= _FEW_COMPARISONS:
        return (values[1:].reshape(-1, *(1,) * targets.ndim) <= targets[None]).sum(
            axis=0, dtype=np.int32
        )
    found: Array = first + jnp.zeros_like(targets)
    for power in reversed(range(((most or len(values)) - 1).bit_length())):
        later = found + 2**power
        inside = later < (len(values) if stop is None else stop)
        found = jnp.where(inside & (at(values, later) <= targets), later, found)
    return found


def listed_tiles(lists: TileLists, count: int) -> tuple[Array, Array, Array]:
    """The line, the place along it and the slot of each of the first `count` listed tiles."""
    require_within(count, MOST_TILES, "tiles under masking", "use a sparser mask as the pattern")
    numbers = jax.lax.iota(np.int32, count)
    run = last_at_most(lists.runs[:, 3], numbers)
    first, slot, before = (at(lists.runs[:, column], run) for column in (0, 2, 3))
    return last_at_most(lists.offsets[:-1], run), first + numbers - before, slot


def find_run(lists: TileLists, line: Array, tile: Array, max_runs: int) -> tuple[Array, Array]:
    """The run of `line` that may hold `tile`, and whether it does."""
    begin, end = at(lists.offsets, line), at(lists.offsets, line + 1)
    run = last_at_most(lists.runs[:, 0], tile + jnp.zeros_like(line), begin, end, max_runs)
    first, count = at(lists.runs[:, 0], run), at(lists.runs[:, 1], run)
    return run, (run < end) & (first <= tile) & (tile < first + count)
