"""Checks the array keywords of `attention`, and brings each to one form.

That form is a table `[*batch, heads, rows, columns]`, with as many batch axes as the query has.
Axes that broadcast have size 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.operands import accumulator_dtype
from .._inputs import checked_array, concrete_array
from .._patterns.indices import integers, saturate

# Offsets are bounded, so that no position or distance overflows.
_FARTHEST = 2**30


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    heads: int
    queries: int
    keys: int

    @staticmethod
    def of(query: jax.Array, key: jax.Array) -> "Sizes":
        return Sizes(query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])


class Keywords(NamedTuple):
    """None where one was not given."""

    scale: Any  # only if it is a JAX array
    offsets: Any  # int32 [..., 1, 1, 1]
    query_ids: Any  # int32 [..., 1, 1, T]
    key_ids: Any  # int32 [..., 1, 1, S]
    starts: Any  # int32 [..., 1, 1, T or 1]
    stops: Any
    key_mask: Any  # bool [..., 1, 1, S]
    mask: Any  # bool [..., N, T, S]
    bias: Any  # [..., N, T, S]
    sparse_bias: Any  # [..., N, 1, stored entries]
    slopes: Any  # [..., N, 1, 1]
    sinks: Any
    dropout_rng: Any  # only if the rate is not 0


def check_keywords(
    sizes: Sizes, dtype: Any, layout: tuple[int, ...] | None, given: dict[str, Any]
) -> Keywords:
    """`layout` is the pattern's value layout, if it has one."""
    batch, heads, queries, keys = sizes
    pairs = "[B, N, T, S]", (*batch, heads, queries, keys)

    def table(name: str, convert: Any, meaning: str, shape: tuple[int, ...]) -> Any:
        value = given[name]
        return None if value is None else _broadcastable(name, convert(name, value), meaning, shape)

    def floats(name: str, value: Any) -> jax.Array:
        array = checked_array(name, value)
        if array.dtype == bool or jnp.iscomplexobj(array):
            raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}; see mask=")
        kept_narrow = name == "bias" and array.dtype == jnp.bfloat16 and dtype != np.float64
        return array if kept_narrow else array.astype(accumulator_dtype(dtype))

    def by_head(name: str) -> Any:
        values = table(name, floats, "[N]", (heads,))
        return None if values is None else values.reshape((1,) * len(batch) + (-1, 1, 1))

    offsets = table("query_offset", _positions, "[B]", batch)
    query_ids, key_ids = _segment_ids(given["segment_ids"], sizes)
    starts, stops = _key_range(given["key_range"], sizes)
    key_mask = given["key_mask"]
    return Keywords(
        scale=given["scale"],
        offsets=None
        if offsets is None
        else offsets.clip(-_FARTHEST, _FARTHEST)[..., None, None, None],
        query_ids=query_ids,
        key_ids=key_ids,
        starts=starts,
        stops=stops,
        key_mask=None
        if key_mask is None
        else _by_token("key_mask", _nonzero("key_mask", key_mask), "[batch, S]", (*batch, keys)),
        mask=table("mask", _nonzero, *pairs),
        bias=table("bias", floats, *pairs),
        sparse_bias=None
        if given["sparse_bias"] is None
        else _stored(floats("sparse_bias", given["sparse_bias"]), sizes, layout),
        slopes=by_head("alibi_slopes"),
        sinks=by_head("sinks"),
        dropout_rng=given["dropout_rng"],
    )


def _broadcastable(name: str, array: jax.Array, meaning: str, shape: tuple[int, ...]) -> jax.Array:
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    if len(padded) != len(shape) or any(
        n not in (1, m) for n, m in zip(padded, shape, strict=True)
    ):
        raise ValueError(f"{name} must broadcast to {meaning} = {shape}, got {array.shape}")
    return array.reshape(padded)


def _by_token(name: str, array: jax.Array, meaning: str, shape: tuple[int, ...]) -> jax.Array:
    """Only the batch axes broadcast."""
    if array.shape[-1:] != shape[-1:]:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, got {array.shape}")
    return _broadcastable(name, array, meaning, shape)[..., None, None, :]


def _nonzero(name: str, value: Any) -> jax.Array:
    # Compared on the host first: without x64, JAX would wrap an int64 such as 2**32 to zero.
    return checked_array(name, value != 0 if isinstance(value, np.ndarray) else value).astype(bool)


def _integers(name: str, value: Any) -> Any:
    """An array on the device stays there: these keywords are not planned on the host."""
    is_ready = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, np.integer)
    return value if is_ready else integers(name, value)


def _positions(name: str, value: Any) -> jax.Array:
    return jnp.asarray(saturate(_integers(name, value)))


def _ids(value: Any) -> jax.Array:
    """As int32. Wider ids, such as hashes, have their high half mixed in."""
    ids = _integers("segment_ids", value)
    if ids.dtype.itemsize == 8:
        ids = ids.astype(np.int64)
        ids = ids + ((ids - ids.astype(np.int32).astype(np.int64)) >> 32) * 0x1E3779B1
    return jnp.asarray(ids.astype(np.int32))


def _segment_ids(value: Any, sizes: Sizes) -> tuple[Any, Any]:
    if value is None:
        return None, None
    if not isinstance(value, tuple):
        if sizes.queries != sizes.keys:
            raise ValueError(
                f"with {sizes.queries} queries and {sizes.keys} keys, segment_ids must be a tuple "
                "of the queries' [B, T] and the keys' [B, S]"
            )
        value = value, value
    if len(value) != 2:
        raise ValueError(f"segment_ids must be an array or a tuple of two, got {len(value)} items")
    return (
        _by_token("segment_ids", _ids(value[0]), "[B, T]", (*sizes.batch, sizes.queries)),
        _by_token("segment_ids", _ids(value[1]), "[B, S]", (*sizes.batch, sizes.keys)),
    )


def _key_range(value: Any, sizes: Sizes) -> tuple[Any, Any]:
    if value is None:
        return None, None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"key_range must be a tuple (start, stop), got {type(value).__name__}")
    shape = (*sizes.batch, sizes.queries)
    starts, stops = (
        _broadcastable(f"key_range's {name}", _positions("key_range", x), "[B, T]", shape)
        for name, x in zip(("start", "stop"), value, strict=True)
    )
    return starts[..., None, None, :], stops[..., None, None, :]


def _stored(values: jax.Array, sizes: Sizes, layout: tuple[int, ...] | None) -> jax.Array:
    if layout is None:
        raise TypeError(
            "sparse_bias needs a pattern, which has a value layout: make one from a mask with "
            "BlockPattern.from_mask or CSRPattern.from_mask"
        )
    shape = (*sizes.batch, sizes.heads, *layout)
    values = _broadcastable("sparse_bias", values, "[B, N, *value layout]", shape)
    leading = values.shape[: -len(layout)]
    return jnp.broadcast_to(values, leading + layout).reshape(*leading, 1, np.prod(layout))


def python_number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; pass a Python number (under jit, make it static)")
    number = concrete_array(name, value)
    if number.ndim or np.iscomplexobj(number) or not np.isfinite(number):
        raise ValueError(f"{name} must be one finite real number, got {value!r}")
    return float(number)
