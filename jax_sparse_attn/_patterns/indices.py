"""Index arrays from users: checked, or for a dynamic pattern made harmless."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._inputs import MAX_LENGTH, integer_array, is_traced
from .._plans.arrays import aligned_empty, array_module


def integers(name: str, value: Any) -> Any:
    """`value` as a NumPy array or a tracer, checked to hold integers."""
    array = jnp.asarray(value) if is_traced(value) else integer_array(name, value)
    if not jnp.issubdtype(array.dtype, np.integer):
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    return array


def index_array(name: str, value: Any, layout: tuple[str, ...]) -> Any:
    """A NumPy array or a tracer, of integers, whose last axes are named by `layout`."""
    array = integers(name, value)
    if array.ndim < len(layout):
        raise ValueError(f"{name} must have shape [..., {', '.join(layout)}], got {array.shape}")
    if np.prod(array.shape[-len(layout) :], dtype=np.int64) > MAX_LENGTH:
        raise ValueError(f"{name} has shape {array.shape}: past {MAX_LENGTH} entries in a matrix")
    return array


def in_range(name: str, indices: Any, count: int, what: str, dynamic: bool) -> Any:
    """`indices` as int32, with -1 for padding. There are `count` of `what` to choose from.

    In a dynamic pattern, whose indices may be traced, all that is out of range is padding.
    """
    if dynamic:
        narrow = saturate(indices)
        return array_module(narrow).where((narrow >= 0) & (narrow < count), narrow, -1)
    require_in_range(name, indices, count, what, ". With dynamic=True, any other is padding")
    narrow = aligned_empty(indices.shape)
    narrow[...] = indices
    return narrow


def require_in_range(name: str, indices: np.ndarray, count: int, what: str, more: str = "") -> None:
    if not indices.size or -1 <= indices.min() <= indices.max() < count:
        return
    if (where := first_true((indices < -1) | (indices >= count))) is not None:
        raise ValueError(
            f"{name}{list(where)} is {indices[where]}, but there are {count} {what}: "
            f"use 0 to {count - 1}, or -1 for padding{more}"
        )


def saturate(values: Any) -> Any:
    """Converts to int32 by clipping, so that a large value cannot wrap back into range."""
    held, wanted = np.iinfo(values.dtype), np.iinfo(np.int32)
    bounds = np.array([max(held.min, wanted.min), min(held.max, wanted.max)], values.dtype)
    return values.clip(*bounds).astype(np.int32)


def first_true(flags: np.ndarray) -> tuple[int, ...] | None:
    if not flags.any():
        return None
    return tuple(int(index) for index in np.unravel_index(flags.argmax(), flags.shape))


def broadcast_leading(**arrays: tuple[Any, int]) -> list[Any]:
    """Gives each `(array, trailing rank)` the same leading axes."""
    leading = {name: x.shape[: x.ndim - rank] for name, (x, rank) in arrays.items()}
    try:
        common = np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"the leading axes must broadcast, got {leading}") from None
    return [
        array_module(x).broadcast_to(x, common + x.shape[x.ndim - rank :])
        for x, rank in arrays.values()
    ]
