"""`attention` behind the signature of `jax.nn.dot_product_attention`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._inputs import checked_array, integer
from ..masks import Mask, window
from .attention import attention
from .keywords import Sizes, checked_key_range, int32_array

Bounds = tuple[Any, Any]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    pattern: Any = None,
    **keywords: Any,
) -> Any:
    """What `jax.nn.dot_product_attention` gives, at the cost of the kept pairs.

    Windows and lengths skip their work. Unlike there, a row that keeps no key is 0.

    Args:
      query_seq_lengths: ints `[B]`: the queries from there on give 0.
      key_value_seq_lengths: ints `[B]`: the keys from there on are dropped.
      local_window_size: an int or `(left, right)`: keep `i - left <= j <= i + right`.
      implementation: "xla" is `backend="xla"`, and any other is ignored.
      return_residual: also return the lse `[B, T, N]`, in the inputs' dtype and with no gradient.
      pattern, **keywords: as in `attention`.
    """
    added = max(4 - checked_array("query", query).ndim, 0)
    query, key, value = (
        x if x is None else jnp.array(checked_array(name, x), ndmin=4, copy=False)
        for name, x in (("query", query), ("key", key), ("value", value))
    )
    sizes, bounds = Sizes.of(query, key), []
    if key_value_seq_lengths is not None:
        bounds.append((0, _lengths("key_value_seq_lengths", key_value_seq_lengths, sizes)))
    if query_seq_lengths is not None:
        is_used = _tokens(sizes) < _lengths("query_seq_lengths", query_seq_lengths, sizes)
        bounds.append((0, jnp.where(is_used, np.int32(sizes.keys), 0)))
    if local_window_size is not None:
        left, right = _sides(local_window_size)
        if pattern is None or isinstance(pattern, Mask):
            pattern = window(left, right) if pattern is None else pattern & window(left, right)
        else:
            bounds.append(_window_bounds(left, right, keywords.get("query_offset"), sizes))
    if bounds:
        keywords["key_range"] = _intersection(bounds, keywords.get("key_range"), sizes)
    if implementation == "xla":
        keywords["backend"] = "xla"
    if return_residual:
        keywords["return_lse"] = True

    keywords |= {"bias": bias, "mask": mask, "scale": scale, "is_causal": is_causal}
    results, tree = jax.tree.flatten(attention(query, key, value, pattern, **keywords))
    if return_residual:
        results[1] = jax.lax.stop_gradient(results[1]).astype(query.dtype)
    return jax.tree.unflatten(tree, (x.reshape(x.shape[min(added, x.ndim - 1) :]) for x in results))


def _tokens(sizes: Sizes) -> jax.Array:
    """The queries' indices `[..., T]`, with an axis of size 1 for each batch axis."""
    return jnp.arange(sizes.queries, dtype=np.int32)[(None,) * len(sizes.batch)]


def _lengths(name: str, value: Any, sizes: Sizes) -> jax.Array:
    lengths = int32_array(name, value)
    if lengths.shape != sizes.batch:
        raise ValueError(f"{name} must have the batch's shape {sizes.batch}, got {lengths.shape}")
    return lengths[..., None]


def _sides(size: Any) -> tuple[int, int]:
    sides = [size, size] if np.ndim(size) == 0 else list(size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {size!r}")
    return integer("local_window_size", sides[0]), integer("local_window_size", sides[1])


def _window_bounds(left: int, right: int, offset: Any, sizes: Sizes) -> Bounds:
    positions, keys = _tokens(sizes), sizes.keys
    if offset is not None:
        first = int32_array("query_offset", offset)
        positions += jnp.array(first[..., None], ndmin=positions.ndim)

    def moved(distance: int) -> jax.Array:
        """`positions + distance`, clipped to the keys before the sum so that it cannot overflow."""
        distance = max(min(distance, 2**31 - 1), keys + 1 - 2**31)
        return positions.clip(-distance, keys - distance) + distance

    return moved(-left), moved(right + 1)


def _intersection(bounds: list[Bounds], given: Any, sizes: Sizes) -> Bounds:
    if given is not None:
        start, stop = (x[..., 0, 0, :] for x in checked_key_range(given, sizes))
        bounds = [*bounds, (start, stop)]
    starts, stops = zip(*bounds, strict=True)
    return functools.reduce(jnp.maximum, starts), functools.reduce(jnp.minimum, stops)
