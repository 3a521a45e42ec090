"""The public attention function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from ._arguments import check_arguments
from ._backends.operands import Inputs, Options, Outputs, Structure
from ._patterns.pattern import Pattern
from ._plans.engines import Plan, cached_plan
from ._plans.tiles import WORDS_PER_ROW
from ._primitives.attention import forward
from .masks import Mask, causal
from .masks._boxes import TILE

# Kernels hold the scale in float32.
_SMALLEST_SCALE = 2.0**-100


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    pattern: Mask | Pattern | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    key_mask: ArrayLike | None = None,
    return_lse: bool = False,
    precision: PrecisionLike = None,
    backend: str | None = None,
) -> Any:
    """`softmax(scale * query @ key.T) @ value` over the kept pairs, at the cost of those pairs.

    A pair is kept if `pattern`, `is_causal` and `key_mask` all keep it. A query with no kept key
    gives output 0, lse -inf and zero gradients. Differentiable in query, key and value, in forward
    and reverse mode, to any order.

    Args:
      query: `[..., T, N, D]`, in bfloat16, float16, float32 or float64.
      key: `[..., S, K, D]`. N is a multiple of K; query head n reads key head `n // (N // K)`.
      value: `[..., S, K, Dv]`. D and Dv are at most 576.
      pattern: a mask, a pattern of shape `(T, S)`, or None for all pairs. Its leading axes
        broadcast against `(..., N)`; a head axis of size K serves each group of query heads.
      scale: a Python number of any sign; by default `1 / sqrt(D)`.
      is_causal: keep key j for query i only when `j <= i`.
      key_mask: `[..., S]`, nonzero keeps; may be traced. What the excluded keys and values hold,
        NaN included, reaches no result.
      return_lse: also return the log of each softmax's denominator.
      precision: as in `jnp.matmul`: float32 may use TF32 on a GPU unless this is "highest".
      backend: None for the compiled kernels on CPU and CUDA and plain XLA elsewhere, or "xla"
        for plain XLA anywhere.

    Returns:
      `out` `[..., T, N, Dv]` in the inputs' dtype, or with `return_lse`, `(out, lse)`, where
      `lse` is `[..., T, N]` in float32 (float64 for float64 inputs).
    """
    checked = check_arguments(
        query,
        key,
        value,
        pattern,
        scale=scale,
        is_causal=is_causal,
        key_mask=key_mask,
        return_lse=return_lse,
        precision=precision,
        backend=backend,
    )
    query, pattern, scale = checked.query, checked.pattern, checked.scale
    # Kernels take a positive scale. Negating the query instead is exact.
    if abs(scale) < _SMALLEST_SCALE:
        query, scale = query * scale, 1.0
    elif scale < 0:
        query, scale = -query, -scale
    # A mask takes the cut into its plan, which then orders its rows by their true cost.
    if isinstance(pattern, Mask) and checked.is_causal:
        pattern &= causal()
    options = Options(
        scale=scale,
        is_causal=checked.is_causal and not isinstance(pattern, Mask),
        precision=checked.precision,
        backend=checked.backend,
    )
    inputs = Inputs(query, checked.key, checked.value)
    source = pattern if isinstance(pattern, Mask) else pattern._plan
    out, lse = _sparse_attention(options, inputs, source, checked.key_mask)
    return (out, lse) if checked.return_lse else out


@partial(jax.jit, static_argnums=0)
def _sparse_attention(
    options: Options, inputs: Inputs, source: Mask | Plan, key_mask: jax.Array | None
) -> Outputs:
    query, key, value = inputs
    lengths = query.shape[-3], key.shape[-3]
    plan = cached_plan(source, lengths) if isinstance(source, Mask) else source
    plan = plan.reshape((1,) * (query.ndim - 2 - len(plan.batch_shape)) + plan.batch_shape)
    key_bits = None
    if key_mask is not None:
        # A weight of zero does not stop a NaN inside a matrix product.
        key, value = (jnp.where(key_mask[..., None, None], x, 0) for x in (key, value))
        key_bits = _pack_key_mask(key_mask)
    outputs: Outputs = forward(options, Inputs(query, key, value), Structure(plan, key_bits))
    return outputs


def _pack_key_mask(key_mask: jax.Array) -> jax.Array:
    *batch, length = key_mask.shape
    padded = jnp.pad(key_mask, [(0, 0)] * len(batch) + [(0, -length % TILE)])
    flags = padded.reshape(*batch, -(-length // TILE), WORDS_PER_ROW, 32).astype(np.uint32)
    places = jax.lax.broadcasted_iota(np.uint32, flags.shape, flags.ndim - 1)
    return (flags << places).sum(axis=-1, dtype=np.uint32)
