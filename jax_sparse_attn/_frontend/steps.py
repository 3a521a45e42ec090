"""Attention's three steps, as public functions on a pattern's stored values."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from .._backends.operands import Options
from .._backends.result_types import accumulator_dtype
from .._inputs import checked_array
from .._patterns.pattern import Pattern
from .._plans.rows import RowPlan
from .._plans.tiles import reshape_leading
from .._primitives import steps
from .._primitives.bilinear import apply
from .._primitives.tree_primitive import TreePrimitive
from .arguments import DTYPES, checked_backend, checked_flag, checked_precision
from .keywords import python_number


def sddmm(
    a: ArrayLike,
    b: ArrayLike,
    pattern: Pattern,
    *,
    precision: PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """The entries of `a @ b.mT` that `pattern` keeps. Padding and masked entries are 0.

    As in `jnp.matmul`, leading axes broadcast, the pattern's too, and dtypes are promoted.

    Args:
      a: `[..., T, D]`.
      b: `[..., S, D]`.
      pattern: a BlockPattern, CSRPattern or TopKPattern of shape `(T, S)`.
      precision: as in `jnp.matmul`. The compiled kernels never round float32 factors.
      backend: None for the compiled kernels, or "xla" for plain XLA.

    Returns:
      `[..., *value layout]`.
    """
    queries, keys = _checked_pattern(pattern).shape
    a, b = _checked_operands(pattern, a=(a, (queries, "D")), b=(b, (keys, "D")))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a and b must have the same last axis, got {a.shape} and {b.shape}")
    options = Options(precision=checked_precision(precision), backend=checked_backend(backend))
    return _run(steps.sddmm, options, pattern._value_layout, pattern._stored, None, (a, b))


def softmax(
    values: ArrayLike, pattern: Pattern, *, scale: ArrayLike = 1.0, backend: str | None = None
) -> jax.Array:
    """The softmax of `scale * values` over each row's kept entries.

    A value of -inf drops its entry, whatever the scale. Padding and masked entries are ignored, and
    are 0 in the result, as is a row with nothing left.

    Args:
      values: `[..., *value layout]`; leading axes broadcast against the pattern's.
      pattern: a BlockPattern, CSRPattern or TopKPattern.
      scale: a number of any sign, or a traced scalar.
      backend: None for the compiled kernels, or "xla" for plain XLA.

    Returns:
      `[..., *value layout]`, in the dtype of `values`.
    """
    layout = _checked_pattern(pattern)._value_layout
    (stored,) = _checked_operands(pattern, values=(values, layout))
    if isinstance(scale, jax.core.Tracer) and scale.ndim == 0:
        wide, dropped = stored.astype(accumulator_dtype(stored.dtype)), jnp.isneginf(stored)
        # Padding may hold NaN, which would reach the scale's gradient.
        factor = jnp.where(jnp.isfinite(wide), scale.astype(wide.dtype), 1)
        scaled = jnp.where(dropped, -jnp.inf, wide * factor)
        return softmax(scaled, pattern, backend=backend).astype(stored.dtype)
    options = Options(scale=python_number("scale", scale), backend=checked_backend(backend))
    return _run(steps.softmax, options, layout, pattern._stored, stored, ())


def spmm(
    values: ArrayLike,
    b: ArrayLike,
    pattern: Pattern,
    *,
    transpose: bool = False,
    precision: PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """`pattern.to_dense(values) @ b`. What padding and masked entries hold is ignored.

    As in `jnp.matmul`, leading axes broadcast, the pattern's too, and dtypes are promoted.

    Args:
      values: `[..., *value layout]`.
      b: `[..., S, D]`, or with `transpose`, `[..., T, D]`.
      pattern: a BlockPattern, CSRPattern or TopKPattern of shape `(T, S)`.
      transpose: multiply by the transposed matrix.
      precision: as in `jnp.matmul`. The compiled kernels never round float32 factors.
      backend: None for the compiled kernels, or "xla" for plain XLA.

    Returns:
      `[..., T, D]`, or with `transpose`, `[..., S, D]`.
    """
    layout, transpose = (
        _checked_pattern(pattern)._value_layout,
        checked_flag("transpose", transpose),
    )
    rows = pattern.shape[not transpose]
    stored, b = _checked_operands(pattern, values=(values, layout), b=(b, (rows, "D")))
    options = Options(precision=checked_precision(precision), backend=checked_backend(backend))
    primitive = steps.spmm_transposed if transpose else steps.spmm
    return _run(primitive, options, layout, pattern._stored, stored, (b,))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    primitive: TreePrimitive,
    options: Options,
    layout: tuple[int, ...],
    plan: RowPlan,
    values: jax.Array | None,
    dense: tuple[jax.Array, ...],
) -> jax.Array:
    # JAX 0.10 cannot type a reshape that both merges axes and adds one, or the reverse.
    operands, pairs = list(dense), () if plan.block == (1, 1) else (math.prod(plan.block),)
    if values is not None:
        flat = values.reshape(*values.shape[: -len(layout)], plan.num_entries, *pairs)
        operands.insert(0, flat if pairs else flat[..., None])
    leading = plan.batch_shape
    rank = max(len(leading), *(x.ndim - 2 for x in operands))
    plan = reshape_leading(plan, len(leading), (1,) * (rank - len(leading)) + leading)
    operands = [jax.lax.expand_dims(x, range(rank + 2 - x.ndim)) for x in operands]
    result = apply(primitive, options, plan, *operands)
    if values is not None and dense:
        return result
    return (result if pairs else result[..., 0]).reshape(result.shape[:-2] + layout)


def _checked_pattern(pattern: Any) -> Pattern:
    if not isinstance(pattern, Pattern):
        raise TypeError(
            "pattern must be a BlockPattern, CSRPattern or TopKPattern, got "
            f"{type(pattern).__name__}. A union has no value layout, and nor has a mask: give that "
            "one with "
            "BlockPattern.from_mask or CSRPattern.from_mask"
        )
    return pattern


def _checked_operands(pattern: Pattern, **given: tuple[Any, tuple[Any, ...]]) -> list[jax.Array]:
    """Checks each `(array, trailing shape)`, where a string is any size. Promotes the dtypes."""
    arrays, leading = [], {"pattern": pattern.batch_shape}
    for name, (value, trailing) in given.items():
        array = checked_array(name, value)
        sizes = zip(array.shape[::-1], trailing[::-1], strict=False)
        if array.ndim < len(trailing) or any(n != m and not isinstance(m, str) for n, m in sizes):
            raise ValueError(
                f"{name} must have shape [..., {', '.join(map(str, trailing))}] for a pattern of "
                f"shape {pattern.shape}, got {array.shape}"
            )
        arrays.append(array)
        leading[name] = array.shape[: -len(trailing)]
    try:
        np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"the leading axes must broadcast, got {leading}") from None
    dtype = jnp.result_type(*arrays)
    if str(dtype) not in DTYPES:
        raise TypeError(
            f"{' and '.join(given)} must have a dtype among {DTYPES}, got "
            f"{' and '.join(str(x.dtype) for x in arrays)}; cast with .astype"
        )
    return [x.astype(dtype) for x in arrays]
