"""Bounds the memory of a backward pass that forms a shared table's gradient for each example.

Such a pass takes the examples, or the heads, that share the table in turns.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._backends.operands import Inputs, Options
from .._backends.result_types import accumulator_dtype, gradient_types, leading_rank
from .explicit_mesh import leading_axes
from .tree_primitive import Rule, filled

# In elements. Below it, a loop would cost more than it saves.
_SMALLEST_BUDGET = 2**24


def summed_in_turns(rule: Rule, options: Options, *trees: Any, budget: int = 0) -> Inputs:
    """`rule(options, *trees)`, with the unsummed gradients held to about half the query's size."""
    types, last = gradient_types(options, *trees), leading_rank(trees[0]) - 1
    *batch, _, heads, _ = types.query.shape
    budget, key_heads = budget or max(types.query.size // 2, _SMALLEST_BUDGET), types.key.shape[-2]
    # (axis, its factor that stays whole, the factor to loop over). Heads go by group, then within.
    loops = [(axis, 1, size) for axis, size in enumerate(batch)]
    for axis, whole, size in [*loops, (last, 1, key_heads), (last, key_heads, heads // key_heads)]:
        shared = [x for x in jax.tree.leaves(types.tables) if x.shape[axis] == 1]
        held = sum(math.prod((*batch, heads, *x.shape[-2:])) for x in shared)
        # Each turn must still split over the devices.
        most = size // math.gcd(size, options.devices)
        turns = next((n for n in range(1, most) if most % n == 0 and held <= n * budget), most)
        if turns > 1:
            inner = partial(summed_in_turns, rule, options, budget=budget)
            return _loop(inner, trees, types, axis, whole * size // turns, turns)
    gradients: Inputs = rule(options, *trees)
    return gradients


def _loop(rule: Rule, trees: Any, types: Inputs, axis: int, width: int, turns: int) -> Inputs:
    """Runs `rule` in turns. Arrays that have enough of `axis` view it as `[width, turns, -1]`."""
    rank = leading_rank(trees[0])

    def each_leaf(function: Any, tree: Any, *others: Any) -> Any:
        positions = (axes[axis] for axes in leading_axes(rank, tree))
        leaves = map(function, positions, *map(jax.tree.leaves, (tree, *others)))
        return jax.tree.unflatten(jax.tree.structure(tree), leaves)

    def is_sliced(at: int, x: Any) -> bool:
        return bool(x.shape[at] % (width * turns) == 0)

    def by_turn(at: int, x: jax.Array, count: int = turns) -> jax.Array:
        return x.reshape(*x.shape[:at], width, count, -1, *x.shape[at + 1 :])

    def one_turn(turn: jax.Array, totals: Inputs) -> Any:
        def take(at: int, x: jax.Array) -> jax.Array:
            if not is_sliced(at, x):
                return x
            own = jax.lax.dynamic_index_in_dim(by_turn(at, x), turn, at + 1)
            return own.reshape(*x.shape[:at], -1, *x.shape[at + 1 :])

        def put(at: int, total: jax.Array, own: jax.Array) -> jax.Array:
            if not is_sliced(at, total):
                return total + own
            update = by_turn(at, total), by_turn(at, own, 1), turn, at + 1
            return jax.lax.dynamic_update_slice_in_dim(*update).reshape(total.shape)

        return each_leaf(put, totals, rule(*each_leaf(take, trees)))

    def zeros(at: int, like: jax.ShapeDtypeStruct) -> jax.Array:
        sums = like.update(dtype=accumulator_dtype(like.dtype))
        return filled(trees[0].query, like if is_sliced(at, like) else sums)

    totals = jax.lax.fori_loop(0, turns, one_turn, each_leaf(zeros, types))
    gradients: Inputs = jax.tree.map(lambda x, like: jnp.astype(x, like.dtype), totals, types)
    return gradients
