"""Second derivatives in plain XLA: JAX differentiates the first ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..gradient_shapes import sum_to_type
from ..operands import Inputs, Options, Outputs, Structure
from ..result_types import gradient_types

# A first derivative, of the options, inputs, structure, outputs and its linear operand.
First = Callable[..., Any]


def along(first: First, options: Options, inputs: Inputs, *rest: Any) -> Any:
    """Its tangent, as the inputs move in the direction that comes last."""
    *others, direction = rest
    point = _as_wide_as(inputs, direction)
    tangents = jax.tree.map(
        lambda dx, x: jnp.broadcast_to(dx.astype(x.dtype), x.shape), direction, point
    )
    return jax.jvp(lambda x: first(options, _moved(inputs, x), *others), (point,), (tangents,))[1]


def gradient_of_tangent(
    tangent: First,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
    direction: Inputs,
) -> Inputs:
    wanted = gradient_types(options, inputs, structure, outputs, d_outputs, direction)

    def weighted(x: Inputs) -> jax.Array:
        moved = tangent(options, _moved(inputs, x), structure, outputs, direction)
        dtype = moved.log_sum.dtype
        by_query = (moved.out.astype(dtype) * d_outputs.out.astype(dtype)).sum(axis=-1)
        total: jax.Array = (by_query + moved.log_sum * d_outputs.log_sum).sum()
        return total

    gradients: Inputs = jax.grad(weighted)(_as_wide_as(inputs, wanted))
    results: Inputs = jax.tree.map(sum_to_type, gradients, wanted)
    return results


def _as_wide_as(inputs: Inputs, others: Inputs) -> Inputs:
    """Those that `others` has too, with the batch and the precision of both."""

    def widened(other: Any, x: jax.Array) -> jax.Array | None:
        if other is None:
            return None
        dtype, shape = jnp.promote_types(x.dtype, other.dtype), (x.shape, other.shape)
        return jnp.broadcast_to(x.astype(dtype), np.broadcast_shapes(*shape))

    results: Inputs = jax.tree.map(widened, others, inputs, is_leaf=_is_none)
    return results


def _moved(inputs: Inputs, some: Inputs) -> Inputs:
    results: Inputs = jax.tree.map(
        lambda new, old: old if new is None else new, some, inputs, is_leaf=_is_none
    )
    return results


def _is_none(x: Any) -> bool:
    return x is None
