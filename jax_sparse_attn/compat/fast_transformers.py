"""`sparse_product` of idiap/fast-transformers. A repeated index counts each time."""

import jax
import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa

from ._indices import check_indices

__all__ = [
    "clustered_sparse_dot_product",
    "clustered_sparse_weighted_average",
    "sparse_dot_product",
    "sparse_weighted_average",
]


def sparse_dot_product(Q: ArrayLike, K: ArrayLike, topk: ArrayLike) -> jax.Array:
    """Unscaled `[N, H, L, k]` from Q `[N, H, L, E]`, K `[N, H, S, E]` and topk `[N, H, L, k]`."""
    return jsa.sddmm(Q, K, _lists(topk, K), precision="highest")


def sparse_weighted_average(weights: ArrayLike, values: ArrayLike, topk: ArrayLike) -> jax.Array:
    """Unnormalised `[N, H, L, E]` from weights and topk `[N, H, L, k]`, values `[N, H, S, E]`."""
    return jsa.spmm(weights, values, _lists(topk, values), precision="highest")


def clustered_sparse_dot_product(
    Q: ArrayLike,
    K: ArrayLike,
    topk: ArrayLike,
    groups: ArrayLike,
    counts: object = None,
    lengths: object = None,
) -> jax.Array:
    """`sparse_dot_product` where query l uses list `groups[..., l]` of topk `[N, H, C, k]`.

    A group outside `[0, C)` gives a row of zeros. `counts` and `lengths` add nothing to `groups`,
    and are ignored.
    """
    return jsa.sddmm(Q, K, _lists(topk, K, groups), precision="highest")


def clustered_sparse_weighted_average(
    weights: ArrayLike, values: ArrayLike, topk: ArrayLike, groups: ArrayLike, counts: object = None
) -> jax.Array:
    """`sparse_weighted_average` with the lists of `clustered_sparse_dot_product`."""
    return jsa.spmm(weights, values, _lists(topk, values, groups), precision="highest")


def _lists(topk: ArrayLike, keys: ArrayLike, groups: ArrayLike | None = None) -> "jsa.TopKPattern":
    if np.ndim(keys) < 2 or np.ndim(topk) < 2:
        raise ValueError(
            "expected keys or values [N, H, S, E] and topk [N, H, L or C, k], got "
            f"{np.shape(keys)} and {np.shape(topk)}"
        )
    check_indices("topk", topk, np.shape(keys)[-2], "keys")
    return jsa.TopKPattern(topk, np.shape(keys)[-2], groups=groups, dynamic=True)
