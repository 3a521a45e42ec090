"""The softmax's weights.

A pair's weight is the derivative of its query's lse by its logit. So they are the gradient of a
table of zeros that is added to the logits, and its shape says which of them are summed.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from .._backends.call import WIDEST_ON_TENSOR_CORES
from .._backends.merging import by_head, merge_states
from .._backends.operands import Inputs, Options, Outputs, Structure, lowest
from .._backends.result_types import accumulator_dtype
from .._inputs import Shape, block_grid, checked_array, integer
from .._patterns.pattern import Pattern
from .._patterns.union import PatternUnion, sides_of
from .._primitives.attention import backward, forward
from .._primitives.explicit_mesh import split_like, vary_together
from .._scores.hoisting import Tables
from .._scores.nodes import HEAD, KEY, PLACE, QUERY, ZERO, CustomRule, Node, argument, node, op
from .._scores.program import Program
from ..masks import Mask
from .arguments import checked_flag
from .attention import checked_call, compiled_for
from .problem import Problem, operands_of_sides
from .scores import amended

# Past this, an lse in float32 is off by over 2**-18, and so would each weight be.
_LARGEST_LSE = 2.0**7


class _Layout(NamedTuple):
    heads: int
    pool: Shape | None
    shape: tuple[int, ...]  # of one head's result


def attention_weights(
    query: ArrayLike,
    key: ArrayLike,
    pattern: Mask | Pattern | PatternUnion | None = None,
    *,
    lse: ArrayLike | None = None,
    sum_heads: bool = False,
    pool: int | Shape | None = None,
    **keywords: Any,
) -> jax.Array:
    """The weights that `attention` gives the values, before dropout; 0 where nothing is kept.

    Differentiable in all that they depend on, in both modes and to any order.

    Args:
      query: `[..., T, N, D]`.
      key: `[..., S, K, D]`.
      pattern: as in `attention`. A union has no value layout, so it needs `pool`.
      lse: `[..., T, N]`, from `attention` with the same arguments. It saves a pass, and changes
        neither the result nor its derivatives.
      sum_heads: add up the heads that share a matrix of the pattern. The head axis is then the
        pattern's, or 1 if it has none.
      pool: an int or `(bq, bk)`: add up the weights in each block of this size, and never store
        a pair's own. `(1, 1)` gives any pattern's weights as a dense matrix.
      **keywords: those of `attention`, but for `return_lse` and `return_max`.

    Returns:
      In float32 (float64 for float64 inputs), `[..., N, *value layout]` for a pattern,
      `[..., N, T, S]` for a mask or None, and `[..., N, ceil(T / bq), ceil(S / bk)]` with `pool`.
    """
    for name in keywords.keys() & {"return_lse", "return_max"}:
        raise TypeError(f"attention_weights does not take {name}: ask attention for that")
    checked = checked_call(
        query, key, None, pattern, **keywords | {"value_size": 1, "edge_value": None}
    )
    checked = checked._replace(dropout_rate=0.0)
    layout = _layout_of(checked.query, checked.key, pattern, sum_heads, pool)
    if lse is not None:
        lse = checked_array("lse", lse)
        if lse.shape != checked.query.shape[:-1]:
            raise ValueError(
                f"lse must have shape [..., T, N] = {checked.query.shape[:-1]}, got {lse.shape}"
            )
    problems = Problem.of_sides(checked, in_chunks=False, with_places=layout.pool is None)
    weights: jax.Array = compiled_for(pattern, _weights, static_argnums=2)(problems, lse, layout)
    return weights


def _layout_of(query: Any, key: Any, pattern: Any, sum_heads: Any, pool: Any) -> _Layout:
    heads = query.shape[-2]
    if checked_flag("sum_heads", sum_heads):
        sides = [x for x in sides_of(pattern) if x is not None]
        leading = (x._batch_shape if isinstance(x, Mask) else x.batch_shape for x in sides)
        heads = max(((1, *x)[-1] for x in leading), default=1)
    if pool is None and isinstance(pattern, Pattern):
        return _Layout(heads, None, pattern._value_layout)
    if pool is None and isinstance(pattern, PatternUnion):
        raise TypeError("a union has no value layout: give pool=(1, 1) for dense weights")
    sides = [pool, pool] if np.ndim(pool) == 0 else list(pool)
    if len(sides) != 2:
        raise ValueError(f"pool must be an int or (bq, bk), got {pool!r}")
    lengths = query.shape[-3], key.shape[-3]
    height, width = (
        1 if pool is None else min(integer("pool", side, 1), max(length, 1))
        for side, length in zip(sides, lengths, strict=True)
    )
    return _Layout(heads, (height, width), block_grid(lengths, (height, width)))


def _weights(
    mask: Mask, problems: list[Problem], lse: jax.Array | None, layout: _Layout
) -> jax.Array:
    is_union, sides = len(problems) > 1, []
    for options, inputs, structure in operands_of_sides(mask, problems):
        # The weights need no values, so one channel of zeros makes those products cheap. The
        # kernels for wider heads read their values from the key.
        if inputs.key.shape[-1] <= WIDEST_ON_TENSOR_CORES:
            inputs = inputs._replace(value=jnp.zeros_like(inputs.key[..., :1]))
            options = replace(options, value_size=None)
        options = replace(options, is_differentiated=True, is_partial=is_union)
        options, inputs = amended(options, inputs, partial(_probed, layout))
        sides.append((options, inputs, structure))

    if is_union:
        states = [forward(x, inputs._replace(sinks=None), rest) for x, inputs, rest in sides]
        outputs = merge_states(states, None if inputs.sinks is None else by_head(inputs.sinks))
        sides = [(x, inputs._replace(sinks=None), rest) for x, inputs, rest in sides]
    else:
        outputs = _statistics(problems[0], *sides[0], lse)
    ones = Outputs(None, jnp.ones_like(outputs.log_sum))
    total = reduce(jnp.add, (_table_gradient(*side, outputs, ones) for side in sides))
    return jnp.reshape(total, (*total.shape[:-3], layout.heads, *layout.shape))


def _probed(layout: _Layout, program: Program, tables: Tables) -> Program:
    """`program` with a last table of zeros, which kernels never read, added to its logit."""
    (*batch, heads), dtype = tables.leading, program.logit.dtype
    if layout.pool is None:
        (rows, columns), row, column = (1, math.prod(layout.shape)), ZERO, PLACE
    else:
        rows, columns = layout.shape
        row, column = map(_pooled, (QUERY, KEY), layout.pool, layout.shape)
    # A table has a matrix for each head or one for all, so groups of heads take rows of their own.
    if layout.heads < heads and layout.heads > 1:
        row = op("add", op("mul", op("div", HEAD, heads // layout.heads), rows), row)
        rows *= layout.heads
    # Dividing for each pair would be slow.
    row, column = (
        tables.hoist(x, (), None) if x.name in ("add", "div", "mul") else x for x in (row, column)
    )
    zeros = jnp.zeros((*batch, heads if layout.heads == heads else 1, rows, columns), dtype)
    logit, _, d_logit, d_zero = (argument(n, dtype) for n in range(4))
    plus_zero = CustomRule(logit, op("add", d_logit, d_zero))
    operands = program.logit, tables.load(zeros, row, column)
    return replace(program, logit=node("custom_jvp", dtype, operands, plus_zero))


def _pooled(token: Node, side: int, count: int) -> Node:
    if side == 1 or count == 1:
        return token if side == 1 else ZERO
    if side.bit_count() == 1:  # From a shift, CUDA kernels know which pairs share an entry.
        return op("shift_right_arithmetic", token, side.bit_length() - 1)
    return op("div", token, side)


def _statistics(
    problem: Problem, options: Options, inputs: Inputs, structure: Structure, lse: Any
) -> Outputs:
    """Each query's softmax statistics, taken from `lse` if that is precise enough.

    The output is not needed, and nor are tangents: the derivatives form their own softmax.
    """
    inputs, structure, lse = vary_together(jax.lax.stop_gradient((inputs, structure, lse)))
    zeros = jnp.zeros_like(inputs.query[..., :1])

    def computed() -> Any:
        return tuple(forward(options, inputs, structure)[1:])

    if lse is None:
        return Outputs(zeros, *computed())
    lse = split_like(inputs, Outputs(zeros, lse.astype(accumulator_dtype(zeros.dtype)))).log_sum
    is_empty, row_max = jnp.isneginf(lse), problem.unfinished(lse, inputs)
    given = tuple(jnp.where(is_empty, lowest(lse), x) for x in (jnp.zeros_like(lse), row_max))
    is_coarse = ~is_empty & (jnp.maximum(abs(lse), abs(row_max)) > _LARGEST_LSE)
    return Outputs(zeros, *jax.lax.cond(_any(is_coarse), computed, lambda: given))


@custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    """Reduces over the axes of vmap too, which would otherwise run both branches of a cond."""
    return flags.any()


_any.def_vmap(lambda size, is_mapped, flags: (_any(flags), False))


def _table_gradient(options: Options, inputs: Inputs, *rest: Any) -> Any:
    *others, zeros = inputs.tables
    wanted = *(None for _ in others), tuple(n == 1 for n in zeros.shape[:-2]), None
    return backward(replace(options, wanted=wanted, only_tables=True), inputs, *rest).tables[-1]
