"""PaddlePaddle's sparse attention, on `[B, H, L, D]`. A fully masked row gives zeros, not NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa

from ._indices import csr_pattern

__all__ = ["attention", "sparse_attention"]


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    sparse_mask: Any,
    key_padding_mask: ArrayLike | None = None,
    attn_mask: ArrayLike | None = None,
) -> jax.Array:
    """`paddle.sparse.nn.functional.attention`, with the scale `1 / sqrt(D)`.

    Args:
      query, key, value: `[B, H, L, D]`.
      sparse_mask: a CSRPattern or BCSR of shape `(L, L)`, with B * H matrices (number
        `b * H + h`) or one for all. Only its structure counts.
      key_padding_mask: `[B, L]`; 0 masks.
      attn_mask: `[L, L]`; 0 masks.

    Returns:
      `[B, H, L, D]`.
    """
    q, k, v = (jnp.asarray(x) for x in (query, key, value))
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(
            f"query, key and value must be [B, H, L, D], got {q.shape}, {k.shape} and {v.shape}"
        )
    pattern = sparse_mask
    if not isinstance(pattern, jsa.CSRPattern):
        pattern = jsa.CSRPattern.from_sparse(sparse_mask)
    matrices = np.prod(pattern.batch_shape, dtype=int)
    if matrices not in (1, q.shape[0] * q.shape[1]):
        raise ValueError(
            f"sparse_mask must have one matrix, or B * H = {q.shape[0] * q.shape[1]}, "
            f"got {pattern.batch_shape}"
        )
    pattern = pattern.reshape(() if matrices == 1 else q.shape[:2])
    if attn_mask is not None and np.shape(attn_mask) != pattern.shape:
        raise ValueError(f"attn_mask must be [L, L] = {pattern.shape}, got {np.shape(attn_mask)}")
    q, k, v = (jnp.swapaxes(x, 1, 2) for x in (q, k, v))
    out = jsa.attention(
        q, k, v, pattern, key_mask=key_padding_mask, mask=attn_mask, precision="highest"
    )
    return jnp.swapaxes(out, 1, 2)


def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    sparse_csr_offset: ArrayLike,
    sparse_csr_columns: ArrayLike,
    key_padding_mask: ArrayLike | None = None,
    attn_mask: ArrayLike | None = None,
) -> jax.Array:
    """`paddle.nn.functional.sparse_attention`: `attention` with its pattern as two arrays.

    The offsets are `[B, H, L + 1]` and the columns `[B, H, nnz]`. Columns past a matrix's last
    offset are padding.
    """
    if np.ndim(query) != 4 or np.ndim(key) != 4:
        raise ValueError(
            f"query and key must be [B, H, L, D], got {np.shape(query)} and {np.shape(key)}"
        )
    shape = np.shape(query)[2], np.shape(key)[2]
    pattern = csr_pattern(sparse_csr_offset, sparse_csr_columns, shape)
    return attention(query, key, value, pattern, key_padding_mask, attn_mask)
