"""Sparse attention inside Flax's attention modules, and a layer with a packed weight.

Flax itself is imported only when `PackedLinear` is asked for.
"""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ._frontend.attention import attention
from ._frontend.weights import attention_weights
from ._inputs import concrete_array, is_traced
from ._patterns.pattern import Pattern
from ._patterns.union import PatternUnion, sides_of
from .masks import Mask

if TYPE_CHECKING:
    from ._packed.linear import PackedLinear

__all__ = ["PackedLinear", "attention_fn"]

_SET_BY_THE_MODULE = (
    "dropout_rate",
    "dropout_rng",
    "broadcast_dropout",
    "return_lse",
    "return_max",
    "value_size",
)


def __getattr__(name: str) -> Any:
    if name != "PackedLinear":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._packed.linear import PackedLinear

    return PackedLinear


def attention_fn(
    pattern: Mask | Pattern | PatternUnion | None = None, **options: Any
) -> Callable[..., jax.Array]:
    """An `attention_fn` for `linen.MultiHeadDotProductAttention` and `nnx.MultiHeadAttention`.

    The module's mask, dropout, dtype, precision, grouped heads and `sow_weights` are honoured. A
    decoding module's query stands at its cache's index. Any other single query with a mask, as when
    this function is wrapped in another, stands at the last key that the mask keeps. If the keys
    contradict that, the call raises, or gives NaN where they are traced: give `query_offset` then.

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
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError("custom einsums cannot replace the products inside a fused kernel")
        if input_positions is not None:
            raise ValueError("input_positions is not used here: apply rotary embeddings beforehand")

        keywords = {"precision": precision, **options}
        keywords["is_causal"] = is_causal or options.get("is_causal", False)
        if bias is not None:
            keywords["bias"] = _join(jnp.add, bias, options.get("bias"))
        is_in_doubt = None
        if mask is not None:
            keywords["mask"] = _join_masks(mask, options.get("mask"))
            # Under its own is_causal, Flax's default function counts queries from 0.
            if not is_causal and _needs_position(query, key, pattern, options):
                position = _cache_index(sys._getframe(1), key)
                if position is None:
                    position = _last_kept_key(mask, query, key)
                    is_in_doubt = _refuse_doubtful(position, query, key)
                keywords["query_offset"] = position
        if dropout_rate and not deterministic:
            keywords.update(
                dropout_rate=dropout_rate,
                dropout_rng=dropout_rng,
                broadcast_dropout=broadcast_dropout,
            )
        dtype = dtype or jnp.result_type(query, key, value)
        query, key, value = (x.astype(dtype) for x in (query, key, value))
        if module is not None:
            _sow(module, attention_weights(query, key, pattern, pool=1, **keywords).astype(dtype))
        out: jax.Array = attention(query, key, value, pattern, **keywords)
        return out if is_in_doubt is None else jnp.where(is_in_doubt, jnp.nan, out)

    return sparse_attention


def _sow(module: Any, weights: jax.Array) -> None:
    """Records the weights where Flax's own attention function does."""
    nnx = sys.modules.get("flax.nnx")
    kind = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(kind, "attention_weights", weights)


def _join(operator: Any, first: Any, second: Any) -> Any:
    if second is None:
        return first
    rank = max(np.ndim(first), np.ndim(second))
    return operator(*(jnp.array(x, ndmin=rank, copy=False) for x in (first, second)))


def _join_masks(first: Any, second: Any) -> Any:
    """Their AND, but negative where a float mask is, so `attention` can spot an additive one."""
    if second is None:
        return first
    both = [x if isinstance(x, jax.Array) else concrete_array("mask", x) for x in (first, second)]
    joined = _join(jnp.logical_and, *(x != 0 for x in both))
    for mask in both:
        if jnp.issubdtype(mask.dtype, jnp.floating):
            joined = jnp.where(jnp.broadcast_to(mask < 0, joined.shape), np.float16(-1), joined)
    return joined


def _needs_position(
    query: jax.Array,
    key: jax.Array,
    pattern: Mask | Pattern | PatternUnion | None,
    options: dict[str, Any],
) -> bool:
    """Whether there is one query, whose result depends on a position that nobody gave."""
    if query.shape[-3] != 1 or key.shape[-3] <= 1 or options.get("query_offset") is not None:
        return False
    sides = [x for x in sides_of(pattern) if x is not None]
    has_rows = any(isinstance(x, Mask) or x.shape[0] > 1 for x in sides)
    reads_it = any(options.get(x) is not None for x in ("alibi_slopes", "score_mod", "mask_mod"))
    return has_rows or options.get("is_causal", False) or reads_it


def _cache_index(caller: FrameType, key: jax.Array) -> jax.Array | None:
    """Where the caller has just written its cache, if it is one of Flax's modules and decodes.

    Flax passes neither the index nor the module, and the arguments cannot stand in for them: a mask
    that drops the current token looks just like a cache that was rewound by one.
    """
    if not caller.f_globals.get("__name__", "").startswith("flax."):
        return None
    index = caller.f_locals.get("cur_index")
    # A full cache goes on writing to its last place.
    return None if index is None else jnp.minimum(index, key.shape[-3] - 1)


def _last_kept_key(mask: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    """The last key that `mask` keeps in each example, or -1 if it keeps none."""
    kept = jnp.array(mask, bool, ndmin=query.ndim).any(axis=(-3, -2))
    shape = (*kept.shape[:-1], key.shape[-3])
    positions = jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    return jnp.where(kept, positions, -1).max(axis=-1)


def _refuse_doubtful(position: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    """Raises if the current token may come after `position`. Traced, it says for which examples.

    A cache's unwritten keys are zero. A zero token leaves its key zero too, but also its query.
    """
    at, axes = position[..., None, None, None], (-3, -2, -1)
    here, after = (
        jnp.take_along_axis(key, at + step, -3, mode="fill", fill_value=0).any(axes, keepdims=True)
        for step in (0, 1)
    )
    # With no key kept, the result is 0 at any position.
    is_in_doubt = (at >= 0) & (after | here & ~query.any(axes, keepdims=True))
    if not is_traced(is_in_doubt) and is_in_doubt.any():
        raise ValueError(
            "the position of this single query is not known: its mask seems to drop the current "
            "token, or the keys are not a cache that is zero past it. Give it as "
            "attention_fn(pattern, query_offset=position)"
        )
    return is_in_doubt
