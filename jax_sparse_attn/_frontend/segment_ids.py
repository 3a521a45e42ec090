"""Brings segment ids of any integer types to int32, so that exactly the equal ones stay equal."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_int32(query_ids: Any, key_ids: Any) -> tuple[jax.Array, jax.Array]:
    """Takes and returns tables `[..., T]` and `[..., S]`. Wide ids become their ranks."""
    if query_ids.dtype == key_ids.dtype == np.uint32 or all(map(_fits, (query_ids, key_ids))):
        return jnp.asarray(query_ids.astype(np.int32)), jnp.asarray(key_ids.astype(np.int32))
    ranks = _ranks(_words(query_ids), _words(key_ids))
    return ranks[..., : query_ids.shape[-1]], ranks[..., query_ids.shape[-1] :]


def _fits(ids: Any) -> bool:
    if isinstance(ids, np.ndarray):
        return bool((ids == ids.astype(np.int32)).all())
    return bool(np.can_cast(ids.dtype, np.int32))


def _words(ids: Any) -> list[Any]:
    """Sign, high half and low half, which JAX can hold without x64."""
    negative = ids < 0
    high = ids >> 32 if ids.dtype.itemsize == 8 else -negative.astype(np.int32)
    return [negative, high.astype(np.uint32), ids.astype(np.uint32)]


@jax.jit
def _ranks(query_words: list[jax.Array], key_words: list[jax.Array]) -> jax.Array:
    leading = np.broadcast_shapes(query_words[0].shape[:-1], key_words[0].shape[:-1])
    words = [
        jnp.concatenate([jnp.broadcast_to(x, (*leading, x.shape[-1])) for x in pair], axis=-1)
        for pair in zip(query_words, key_words, strict=True)
    ]
    # XLA would take minutes to fold a sort of constants.
    words = jax.lax.optimization_barrier(words)
    places = jnp.cumsum(jnp.ones_like(words[0], np.int32), axis=-1, dtype=np.int32)
    *ordered, places = jax.lax.sort([*words, places], num_keys=len(words))
    is_new = sum(x != jnp.roll(x, 1, axis=-1) for x in ordered) > 0
    ranks = jnp.cumsum(is_new, axis=-1, dtype=np.int32)
    return jax.lax.sort([places, ranks], num_keys=1)[1]
