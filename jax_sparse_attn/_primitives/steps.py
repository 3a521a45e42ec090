"""The three steps of unfused attention (sddmm, softmax, spmm) as primitives.

`sddmm` and the two directions of `spmm` are bilinear, and are each other's transposes. The
softmax's derivative is linear in its direction, and symmetric.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._backends.compiled import step_calls
from .._backends.operands import Options
from .._backends.plain import xla_steps
from .._backends.step_operands import Operands, Result, dense_type, values_type
from .._plans.rows import RowPlan
from .bilinear import added, apply, bilinear_jvp, on_two_arrays
from .tree_primitive import is_sought

sddmm = on_two_arrays("sddmm", values_type, xla_steps.sddmm, step_calls.sddmm)
spmm, spmm_transposed = (
    on_two_arrays(
        name, *(partial(rule, by_key) for rule in (dense_type, xla_steps.spmm, step_calls.spmm))
    )
    for name, by_key in (("spmm", False), ("spmm_transposed", True))
)
softmax = on_two_arrays("softmax", values_type, xla_steps.softmax, step_calls.softmax)
softmax_tangent = on_two_arrays(
    "softmax_tangent", values_type, xla_steps.softmax_tangent, step_calls.softmax_tangent
)


def _sddmm_transpose(options: Options, plan: RowPlan, known: Operands, d: Result) -> Operands:
    if is_sought(known.first):
        return Operands(apply(spmm, options, plan, d.array, known.second), None)
    return Operands(None, apply(spmm_transposed, options, plan, d.array, known.first))


def _spmm_transpose(
    by_key: bool, options: Options, plan: RowPlan, known: Operands, d: Result
) -> Operands:
    if is_sought(known.first):
        factors = (known.second, d.array) if by_key else (d.array, known.second)
        return Operands(apply(sddmm, options, plan, *factors), None)
    other = spmm if by_key else spmm_transposed
    return Operands(None, apply(other, options, plan, known.first, d.array))


def _softmax_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Result, Result]:
    weights, direction = softmax(options, *primals), tangents[1].first
    if direction is None:
        return weights, Result(None)
    return weights, Result(apply(softmax_tangent, options, primals[0], weights.array, direction))


def _softmax_tangent_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Result, Result]:
    (plan, (weights, direction)), (d_weights, d_direction) = primals, tangents[1]
    terms = []
    if d_direction is not None:
        terms.append(apply(softmax_tangent, options, plan, weights, d_direction))
    if d_weights is not None:

        def row_sums(values: jax.Array) -> jax.Array:
            """At each entry, its row's sum."""
            ones = jnp.ones((1,) * (values.ndim - 2) + (plan.shape[1], 1), values.dtype)
            return apply(sddmm, options, plan, apply(spmm, options, plan, values, ones), ones)

        direction = jnp.where(weights == 0, 0, direction)
        centred = direction - row_sums(weights * direction)
        terms.append(
            options.scale * (d_weights * centred - weights * row_sums(d_weights * direction))
        )
    return softmax_tangent(options, *primals), added(terms)


def _softmax_tangent_transpose(
    options: Options, plan: RowPlan, known: Operands, d: Result
) -> Operands:
    return Operands(None, apply(softmax_tangent, options, plan, known.first, d.array))


for _product in (sddmm, spmm, spmm_transposed):
    _product.define_jvp(partial(bilinear_jvp, _product))
sddmm.define_transpose(_sddmm_transpose)
spmm.define_transpose(partial(_spmm_transpose, False))
spmm_transposed.define_transpose(partial(_spmm_transpose, True))
softmax.define_jvp(_softmax_jvp)
softmax_tangent.define_jvp(_softmax_tangent_jvp)
softmax_tangent.define_transpose(_softmax_tangent_transpose)
