"""Sparse attention inside Flax's attention modules, and a layer with a packed weight.

Flax itself is imported only when `PackedLinear` is asked for.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ._frontend.attention import attention
from ._patterns.pattern import Pattern
from .masks import Mask

if TYPE_CHECKING:
    from ._packed.linear import PackedLinear

__all__ = ["PackedLinear", "attention_fn"]

_SET_BY_THE_MODULE = ("dropout_rate", "dropout_rng", "broadcast_dropout", "return_lse")


def __getattr__(name: str) -> Any:
    if name != "PackedLinear":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._packed.linear import PackedLinear

    return PackedLinear


def attention_fn(pattern: Mask | Pattern | None = None, **options: Any) -> Callable[..., jax.Array]:
    """An `attention_fn` for `linen.MultiHeadDotProductAttention` and `nnx.MultiHeadAttention`.

    The module's mask, dropout, dtype, precision and grouped heads are honoured. A decoding module
    does not pass its position on, so one query with a mask is taken to stand at the last key that
    its mask keeps. Give `query_offset` to say otherwise.

    Args:
      pattern: as in `attention`. For decoding, a pattern needs a row for every position.
      **options: further keywords of `attention`. A `mask` is joined with the module's.
    """
    known = inspect.signature(attention).parameters
    for name in options:
        if name in _SET_BY_THE_MODULE:
            raise TypeError(f"attention_fn does not take {name}: the Flax module decides it")
        if name not in known or known[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            raise TypeError(f"{name} is not a keyword of jax_sparse_attn.attention")

    # Linen passes only the names that are spelled out here, and drops the others silently.
    def sparse_attention(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: jax.lax.PrecisionLike = None,
        module: Any = None,
        force_fp32_for_softmax: bool = False,  # it always is
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        is_causal: bool = False,
        input_positions: Any = None,
    ) -> jax.Array:
        if module is not None:
            raise ValueError("sow_weights needs the attention weights, which are never formed here")
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError("custom einsums cannot replace the products inside a fused kernel")
        if input_positions is not None:
            raise ValueError("input_positions is not used here: apply rotary embeddings beforehand")

        keywords = {"precision": precision, **options}
        keywords["is_causal"] = is_causal or options.get("is_causal", False)
        if bias is not None:
            keywords["bias"] = _join(jnp.add, bias, options.get("bias"))
        if mask is not None:
            keywords["mask"] = _join(jnp.logical_and, mask, options.get("mask"))
            if "query_offset" not in options and _is_decoding(query, key, pattern):
                keywords["query_offset"] = _last_kept_key(mask, query, key)
        if dropout_rate and not deterministic:
            keywords.update(
                dropout_rate=dropout_rate,
                dropout_rng=dropout_rng,
                broadcast_dropout=broadcast_dropout,
            )
        dtype = dtype or jnp.result_type(query, key, value)
        query, key, value = (x.astype(dtype) for x in (query, key, value))
        out: jax.Array = attention(query, key, value, pattern, **keywords)
        return out

    return sparse_attention


def _join(operator: Any, first: Any, second: Any) -> Any:
    if second is None:
        return first
    rank = max(np.ndim(first), np.ndim(second))
    return operator(*(jnp.array(x, ndmin=rank, copy=False) for x in (first, second)))


def _is_decoding(query: jax.Array, key: jax.Array, pattern: Mask | Pattern | None) -> bool:
    made_for_one_query = isinstance(pattern, Pattern) and pattern.shape[0] == 1
    return query.shape[-3] == 1 and key.shape[-3] > 1 and not made_for_one_query


def _last_kept_key(mask: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    kept = jnp.array(mask, bool, ndmin=query.ndim).any(axis=(-3, -2))
    shape = (*kept.shape[:-1], key.shape[-3])
    return jnp.where(kept, jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1), 0).max(
        axis=-1
    )
