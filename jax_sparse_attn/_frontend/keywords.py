"""Checks the array keywords of `attention`, and brings each to one form.

That form is a table `[*batch, heads, rows, columns]`, with as many batch axes as the query has.
Axes that broadcast have size 1.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.result_types import accumulator_dtype
from .._inputs import checked_array, concrete_array, is_traced
from .._patterns.indices import integers, saturate
from .._scores.elementwise import NARROW
from .segment_ids import as_int32


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    heads: int
    queries: int
    keys: int

    @staticmethod
    def of(query: jax.Array, key: jax.Array) -> "Sizes":
        return Sizes(query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])


class Offsets(NamedTuple):
    """The first query's position, an integer of any width, as tables `[..., 1, 1, 1]`."""

    nearest: Any  # int32: the position, clipped to that range
    excess: Any  # float: how far the position lies from `nearest`
    low_bits: Any  # uint32: the position modulo 2**32


class Keywords(NamedTuple):
    """The array keywords as tables, with None for each that was not given."""

    scale: Any  # only if it is a JAX array
    offsets: Offsets | None
    query_ids: Any  # int32 [..., 1, 1, T]
    key_ids: Any  # int32 [..., 1, 1, S]
    starts: Any  # int32 [..., 1, 1, T or 1]
    stops: Any
    key_mask: Any  # bool [..., 1, 1, S]
    mask: Any  # bool [..., N, T, S]
    bias: Any  # [..., N, T, S]
    sparse_bias: Any  # [..., N, 1, stored entries]
    edge_key: Any  # [..., K, stored entries, D]
    edge_value: Any
    slopes: Any  # [..., N, 1, 1]
    sinks: Any
    dropout_rng: Any  # only if the rate is not 0
    # bool [..., N, 1, 1]: where a traced float mask has a negative entry. The results must be NaN.
    misread: Any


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
        kept_narrow = name == "bias" and array.dtype in NARROW and dtype != np.float64
        return array if kept_narrow else array.astype(accumulator_dtype(dtype))

    def by_head(name: str) -> Any:
        values = table(name, floats, "[N]", (heads,))
        return None if values is None else values.reshape((1,) * len(batch) + (-1, 1, 1))

    query_ids, key_ids = _segment_ids(given["segment_ids"], sizes)
    starts, stops = checked_key_range(given["key_range"], sizes)
    mask, key_mask = table("mask", _mask, *pairs), given["key_mask"]
    if key_mask is not None:
        key_mask = _by_token("key_mask", _mask("key_mask", key_mask), "[batch, S]", (*batch, keys))
    floats_traced = [x for x in (mask, key_mask) if x is not None and x.dtype != bool]
    negative = [(x < 0).any(axis=(-2, -1), keepdims=True) for x in floats_traced]
    return Keywords(
        scale=given["scale"],
        offsets=_offsets(given["query_offset"], batch, dtype),
        query_ids=query_ids,
        key_ids=key_ids,
        starts=starts,
        stops=stops,
        key_mask=None if key_mask is None else key_mask.astype(bool),
        mask=None if mask is None else mask.astype(bool),
        bias=table("bias", floats, *pairs),
        sparse_bias=None
        if given["sparse_bias"] is None
        else _stored(floats("sparse_bias", given["sparse_bias"]), sizes, layout),
        edge_key=given["edge_key"],
        edge_value=given["edge_value"],
        slopes=by_head("alibi_slopes"),
        sinks=by_head("sinks"),
        dropout_rng=given["dropout_rng"],
        misread=functools.reduce(jnp.logical_or, negative) if negative else None,
    )


def head_weights_table(value: Any, query: jax.Array) -> Any:
    """The `head_weights` of `select_keys`, as a table `[..., N, T, 1]`."""
    return factors("head_weights", value, "[B, T, N]", query.shape[:-1], query.dtype).mT[..., None]


def factors(name: str, value: Any, meaning: str, shape: tuple[int, ...], dtype: Any) -> Any:
    """Real numbers that broadcast to `shape`, with its rank, in the accumulators' dtype."""
    array = checked_array(name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return _broadcastable(name, array, meaning, shape).astype(accumulator_dtype(dtype))


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(given[::-1], shape[::-1], strict=False)
    return len(given) <= len(shape) and all(n in (1, m) for n, m in pairs)


def _broadcastable(name: str, array: Any, meaning: str, shape: tuple[int, ...]) -> Any:
    if not _broadcasts(array.shape, shape):
        raise ValueError(f"{name} must broadcast to {meaning} = {shape}, got {array.shape}")
    return array.reshape((1,) * (len(shape) - array.ndim) + array.shape)


def _by_token(name: str, array: Any, meaning: str, shape: tuple[int, ...]) -> Any:
    """A table `[..., 1, 1, tokens]` from an array in which only the batch axes may broadcast."""
    if array.shape[-1:] != shape[-1:]:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, got {array.shape}")
    return _broadcastable(name, array, meaning, shape)[..., None, None, :]


def _mask(name: str, value: Any) -> jax.Array:
    """`value` as bool. Traced floats stay floats, since their signs cannot be checked yet."""
    # Compared on the host where it can be: without x64, JAX would wrap 2**32 to zero.
    stays = isinstance(value, jax.Array) or is_traced(value)
    array = checked_array(name, value) if stays else concrete_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.floating):
        if is_traced(is_additive := (array < 0).any()):
            return jnp.asarray(array)
        if is_additive:
            raise ValueError(
                f"{name} keeps the pairs where it is nonzero, but has negative entries, as an "
                f"additive mask does. Pass that as bias=, or write {name}=(x == 0)"
            )
    return jnp.asarray(array.astype(bool))


def whole_numbers(name: str, value: Any) -> Any:
    """An array on the device stays there: these keywords are not planned on the host."""
    is_ready = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, np.integer)
    return value if is_ready else integers(name, value)


def int32_array(name: str, value: Any) -> jax.Array:
    """Integers of any width as int32, clipped to its range."""
    array = whole_numbers(name, value)
    return jnp.asarray(array if array.dtype == np.int32 else saturate(array))


def _offsets(value: Any, batch: tuple[int, ...], dtype: Any) -> Offsets | None:
    if value is None:
        return None
    offsets = _broadcastable("query_offset", whole_numbers("query_offset", value), "[B]", batch)
    offsets = offsets[..., None, None, None]
    nearest = saturate(offsets)
    excess = abs((offsets - nearest.astype(offsets.dtype)).astype(accumulator_dtype(dtype)))
    return Offsets(*map(jnp.asarray, (nearest, excess, offsets.astype(np.uint32))))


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
    query_ids, key_ids = (whole_numbers("segment_ids", x) for x in value)
    return as_int32(
        _by_token("segment_ids", query_ids, "[B, T]", (*sizes.batch, sizes.queries)),
        _by_token("segment_ids", key_ids, "[B, S]", (*sizes.batch, sizes.keys)),
    )


def checked_key_range(value: Any, sizes: Sizes) -> tuple[Any, Any]:
    if value is None:
        return None, None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"key_range must be a tuple (start, stop), got {type(value).__name__}")

    def bound(name: str, given: Any) -> jax.Array:
        array = int32_array("key_range", given)
        name = f"key_range's {name}"
        table = _broadcastable(name, array, "[B, T]", (*sizes.batch, sizes.queries))
        if math.prod(array.shape) > 1 and _broadcasts(array.shape, sizes.batch):
            raise ValueError(
                f"{name} has shape {array.shape}, which fits both the batch {sizes.batch} and "
                f"the {sizes.queries} queries. Write x[..., None] for one bound per example, or "
                f"x.reshape{table.shape} for one per query"
            )
        return jnp.asarray(table[..., None, None, :])

    return bound("start", value[0]), bound("stop", value[1])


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


def edge_table(name: str, value: Any, like: Any, layout: tuple[int, ...], width: int) -> jax.Array:
    """Edge features as `[..., K, entries, width]`. `like` is the key, whose dtype they take."""
    array, (*batch, _, heads, _) = checked_array(name, value), like.shape
    if array.dtype == bool or jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    meaning, shape = "[B, K, *value layout, channels]", (*batch, heads, *layout, width)
    array = _broadcastable(name, array, meaning, shape).astype(like.dtype)
    leading = array.shape[: len(batch) + 1]
    whole = jnp.broadcast_to(array, (*leading, *layout, width))
    return whole.reshape(*leading, math.prod(layout), width)


def python_number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; pass a Python number (under jit, make it static)")
    number = concrete_array(name, value)
    if number.ndim or np.iscomplexobj(number) or not np.isfinite(number):
        raise ValueError(f"{name} must be one finite real number, got {value!r}")
    return float(number)
