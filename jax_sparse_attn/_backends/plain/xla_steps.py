"""sddmm, softmax and spmm in plain XLA, for any platform."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..._plans.rows import RowPlan
from ..indexing import broadcasting_vmap
from ..operands import Options
from ..result_types import accumulator_dtype
from ..step_operands import Operands, Result, dense_type, values_type
from .xla_walks import Tiles, Walk

Array = jax.Array


def sddmm(options: Options, plan: RowPlan, operands: Operands) -> Result:
    def one_matrix(walk: Walk, a: Array, b: Array) -> Array:
        zeros = _as_blocks(walk, jnp.zeros_like(a, shape=(plan.num_entries, *plan.block)))
        return walk.fold(lambda values, tiles: tiles.put(values, tiles.pair_products(a, b)), zeros)

    return _for_each_matrix(
        one_matrix, options, plan, operands, values_type(options, plan, operands)
    )


def spmm(by_key: bool, options: Options, plan: RowPlan, operands: Operands) -> Result:
    def one_matrix(walk: Walk, values: Array, b: Array) -> Array:
        values = _as_blocks(walk, values)

        def accumulate(sums: Array, tiles: Tiles) -> Array:
            add = tiles.add_to_columns if by_key else tiles.add_to_rows
            return add(sums, tiles.at_places(values), b)

        return walk.fold(accumulate, _zeros_by_token(plan, b, by_key, b.shape[-1]))

    return _for_each_matrix(
        one_matrix, options, plan, operands, dense_type(by_key, options, plan, operands)
    )


def softmax(options: Options, plan: RowPlan, operands: Operands) -> Result:
    def one_matrix(walk: Walk, values: Array, _: None) -> Array:
        values = _as_blocks(walk, values)

        def scores(tiles: Tiles) -> Array:
            stored = tiles.at_places(values)
            signed = -stored if options.scale < 0 else stored
            return jnp.where(tiles.kept & ~jnp.isneginf(stored), signed, -jnp.inf)

        def raise_maximum(top: Array, tiles: Tiles) -> Array:
            return top.at[tiles.rows].max(scores(tiles).max(axis=-1, keepdims=True), mode="drop")

        zeros = _zeros_by_token(plan, values)
        top = walk.fold(raise_maximum, zeros - jnp.inf)

        def weights(tiles: Tiles) -> Array:
            gaps = (scores(tiles) - tiles.at_rows(top)) * abs(options.scale)
            return jnp.where(jnp.isneginf(scores(tiles)), 0, jnp.exp(gaps))

        def add_up(sums: tuple[Array, Array], tiles: Tiles) -> tuple[Array, Array]:
            # A scatter rounds at every term. Multiples of 1/256 add up exactly; the rest are small.
            terms = weights(tiles)
            coarse = jnp.round(terms * 256) / 256
            return tiles.add_row_sums(sums[0], coarse), tiles.add_row_sums(sums[1], terms - coarse)

        total = jnp.add(*walk.fold(add_up, (zeros, zeros)))
        total = jnp.where(total == 0, 1, total)
        return walk.fold(
            lambda out, tiles: tiles.put(out, weights(tiles) / tiles.at_rows(total)),
            jnp.zeros_like(values),
        )

    return _for_each_matrix(
        one_matrix, options, plan, operands, values_type(options, plan, operands)
    )


def softmax_tangent(options: Options, plan: RowPlan, operands: Operands) -> Result:
    def one_matrix(walk: Walk, weights: Array, direction: Array) -> Array:
        weights = _as_blocks(walk, weights)
        direction = jnp.where(weights == 0, 0, _as_blocks(walk, direction))
        terms = weights * direction
        mean = walk.fold(
            lambda sums, tiles: tiles.add_row_sums(sums, tiles.at_places(terms)),
            _zeros_by_token(plan, terms),
        )

        def write(out: Array, tiles: Tiles) -> Array:
            centred = tiles.at_places(direction) - tiles.at_rows(mean)
            return tiles.put(out, options.scale * tiles.at_places(weights) * centred)

        return walk.fold(write, jnp.zeros_like(terms))

    return _for_each_matrix(
        one_matrix, options, plan, operands, values_type(options, plan, operands)
    )


def _as_blocks(walk: Walk, values: Array) -> Array:
    return values.reshape(-1, *walk.shape)


def _zeros_by_token(plan: RowPlan, like: Array, by_key: bool = False, width: int = 1) -> Array:
    return jnp.zeros_like(like, shape=(plan.shape[by_key], width))


def _for_each_matrix(
    one_matrix: Callable[..., Array],
    options: Options,
    plan: RowPlan,
    operands: Operands,
    like: Result,
) -> Result:
    batch = like.array.shape[:-2]

    def run(plan: RowPlan, operands: Operands) -> Array:
        wide = jax.tree.map(lambda x: x.astype(accumulator_dtype(x.dtype)), operands)
        return one_matrix(Walk(options, plan, plan.shape, math.prod(batch)), *wide)

    # The barrier keeps XLA from spending minutes folding the index arithmetic of a constant plan.
    result = broadcasting_vmap(run, batch, jax.lax.optimization_barrier(plan), operands)
    return Result(result.reshape(like.array.shape).astype(like.array.dtype))
