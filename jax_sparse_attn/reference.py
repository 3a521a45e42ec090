"""Dense `jax.numpy` versions of the library's operations, to check results against."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from ._arguments import Arguments, check_arguments
from ._backends.operands import accumulator_dtype
from ._patterns.pattern import Pattern
from .masks import Mask

__all__ = ["attention"]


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
    """`jax_sparse_attn.attention`, with the same shapes, through a dense `[..., N, T, S]` softmax.

    As in `jax.nn.dot_product_attention`, scores and softmax are float32 or wider, and the weights
    are rounded to the inputs' dtype before they meet the values. `backend` has no effect.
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
    q, k, v = checked.query, checked.key, checked.value
    if checked.key_mask is not None:
        k, v = (jnp.where(checked.key_mask[..., None, None], x, 0) for x in (k, v))
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))

    def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        wide = accumulator_dtype(q.dtype)
        return jnp.einsum(spec, a, b, precision=checked.precision, preferred_element_type=wide)

    scores = product("...tnd,...snd->...nts", q, k) * checked.scale
    counts = _count_pairs(checked, scores.shape)
    kept = counts > 0
    any_kept = kept.any(axis=-1, keepdims=True)
    scores = jnp.where(kept, scores, -jnp.inf)
    maximum = scores.max(axis=-1, keepdims=True, initial=-jnp.inf)
    shift = jax.lax.stop_gradient(jnp.where(any_kept, maximum, 0))
    exponentials = jnp.exp(scores - shift) * counts.astype(scores.dtype)
    total = jnp.where(any_kept, exponentials.sum(axis=-1, keepdims=True), 1)

    weights = (exponentials / total).astype(q.dtype)
    out = product("...nts,...snd->...tnd", weights, v).astype(q.dtype)
    lse = jnp.where(any_kept, shift + jnp.log(total), -jnp.inf)
    return (out, jnp.swapaxes(lse[..., 0], -1, -2)) if checked.return_lse else out


def _count_pairs(checked: Arguments, shape: tuple[int, ...]) -> jax.Array:
    """How often each pair is kept."""
    pattern, (heads, queries, keys) = checked.pattern, shape[-3:]
    if isinstance(pattern, Mask):
        counts = jnp.asarray(pattern.to_dense((queries, keys)))
    else:
        counts = pattern.to_dense(jnp.ones_like(pattern.coords()[0]))
    # XLA would spend far longer folding a constant mask than running it.
    counts = jax.lax.optimization_barrier(counts).astype(jnp.int32)
    if counts.ndim > 2 and 1 < counts.shape[-3] < heads:
        counts = jnp.repeat(counts, heads // counts.shape[-3], axis=-3)
    counts = jnp.broadcast_to(counts, shape)
    if checked.is_causal:
        counts = jnp.tril(counts)
    if checked.key_mask is not None:
        counts = jnp.where(checked.key_mask[..., None, None, :], counts, 0)
    return counts
