"""Checks the arguments of `attention`, for the kernels and for the dense reference alike."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from ._inputs import concrete_array, matrix_shape
from ._patterns.pattern import Pattern
from .masks import Mask, full

MAX_HEAD_SIZE = 576
DTYPES = ("bfloat16", "float16", "float32", "float64")


class Arguments(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    pattern: Mask | Pattern
    scale: float
    is_causal: bool
    key_mask: jax.Array | None  # bool, with as many batch axes as `key`
    return_lse: bool
    precision: Precision
    backend: str | None


def check_arguments(
    query: Any,
    key: Any,
    value: Any,
    pattern: Any,
    *,
    scale: Any,
    is_causal: Any,
    key_mask: Any,
    return_lse: Any,
    precision: Any,
    backend: Any,
) -> Arguments:
    query, key, value = (
        checked_array("query", query),
        checked_array("key", key),
        checked_array("value", value),
    )
    _check_dtypes(query, key, value)
    _check_shapes(query.shape, key.shape, value.shape)
    return Arguments(
        query,
        key,
        value,
        _pattern(pattern, query.shape, key.shape),
        checked_scale(scale, query.shape[-1]),
        checked_flag("is_causal", is_causal),
        None if key_mask is None else _key_mask(key_mask, key.shape),
        checked_flag("return_lse", return_lse),
        checked_precision(precision),
        checked_backend(backend),
    )


def checked_backend(backend: Any) -> str | None:
    if backend not in (None, "xla"):
        raise ValueError(f'backend must be None (the compiled kernels) or "xla", got {backend!r}')
    return backend and str(backend)


def checked_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None


def _check_dtypes(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    given = f"got query {query.dtype}, key {key.dtype} and value {value.dtype}"
    if any(str(x.dtype) not in DTYPES for x in (query, key, value)):
        raise TypeError(f"query, key and value must have a dtype among {DTYPES}, {given}")
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value must share one dtype, {given}; cast with .astype")


def _check_shapes(query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...]) -> None:
    def require(condition: bool, requirement: str) -> None:
        if not condition:
            raise ValueError(
                f"{requirement}: expected query [..., T, N, D], key [..., S, K, D] and value "
                f"[..., S, K, Dv], got query {query}, key {key} and value {value}"
            )

    require(min(map(len, (query, key, value))) >= 3, "query, key and value need 3 axes or more")
    require(query[:-3] == key[:-3] == value[:-3], "the batch axes must be the same")
    require(key[-3] == value[-3], "key and value must have the same length")
    require(key[-2] == value[-2], "key and value must have the same number of heads")
    require(query[-1] == key[-1], "query and key must have the same head size")
    require(
        key[-2] > 0 and query[-2] % key[-2] == 0,
        "the number of query heads must be a multiple of the number of key heads",
    )
    require(
        all(1 <= size <= MAX_HEAD_SIZE for size in (query[-1], value[-1])),
        f"head sizes must be from 1 to {MAX_HEAD_SIZE}",
    )


def _pattern(pattern: Any, query: tuple[int, ...], key: tuple[int, ...]) -> Mask | Pattern:
    shape = matrix_shape((query[-3], key[-3]))
    if pattern is None:
        return full()
    if isinstance(pattern, Mask):
        pattern._check_shape(shape)
        _check_leading_axes(pattern._batch_shape, query, key)
        return pattern
    if not isinstance(pattern, Pattern):
        raise TypeError(
            f"pattern must be a Mask, a pattern or None, got {type(pattern).__name__}. Wrap "
            "an array in BlockPattern.from_dense, a sparse matrix in CSRPattern.from_sparse and a "
            "rule in masks.from_function, and call the functions of masks, as in masks.causal()"
        )
    if pattern.shape != shape:
        raise ValueError(
            f"pattern has shape {pattern.shape}, but query and key have lengths {shape}: "
            f"make it with shape={shape}"
        )
    from_lists = pattern._contents.list_length is not None
    if from_lists and len(pattern.batch_shape) not in (0, len(query) - 2):
        raise ValueError(
            f"a pattern made from index lists needs no leading axes or all of (batch, heads), "
            f"here {(*query[:-3], query[-2])}, but it has {pattern.batch_shape}. Write "
            "chosen[:, None] for one list per example, or chosen[None] for one per head"
        )
    _check_leading_axes(pattern.batch_shape, query, key)
    return pattern


def _check_leading_axes(
    leading: tuple[int, ...], query: tuple[int, ...], key: tuple[int, ...]
) -> None:
    allowed = [(1, size) for size in query[:-3]] + [(1, query[-2], key[-2])]
    fits = all(size in sizes for size, sizes in zip(leading[::-1], allowed[::-1], strict=False))
    if not fits or len(leading) > len(allowed):
        raise ValueError(
            f"pattern has leading axes {leading}, which must broadcast against (batch, heads) = "
            f"{(*query[:-3], query[-2])}; the last may also be the {key[-2]} key heads. "
            "For one pattern per example, give it a head axis of size 1"
        )


def checked_scale(scale: Any, head_size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_size)
    if isinstance(scale, jax.core.Tracer):
        raise TypeError("scale is traced; pass a Python number, or multiply query by it")
    number = concrete_array("scale", scale)
    if number.ndim or np.iscomplexobj(number) or not np.isfinite(number):
        raise ValueError(f"scale must be one finite real number, got {scale!r}")
    return float(number)


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_, int)):
        raise TypeError(
            f"{name} must be a Python bool (under jit, make it static), got {type(value).__name__}"
        )
    return bool(value)


def _key_mask(key_mask: Any, key: tuple[int, ...]) -> jax.Array:
    # Compared on the host first: without x64, JAX would wrap an int64 such as 2**32 to zero.
    kept = checked_array(
        "key_mask", key_mask != 0 if isinstance(key_mask, np.ndarray) else key_mask
    )
    expected = key[:-2]
    shape = (1,) * (len(expected) - kept.ndim) + kept.shape
    fits = all(size in (1, whole) for size, whole in zip(shape, expected, strict=False))
    if kept.shape[-1:] != expected[-1:] or len(shape) != len(expected) or not fits:
        raise ValueError(f"key_mask must have shape [batch, S] = {expected}, got {kept.shape}")
    return kept.astype(bool).reshape(shape)


def checked_precision(precision: Any) -> Precision:
    """The most exact level that `jnp.matmul` would apply to either operand."""
    if precision is None:
        precision = jax.default_matmul_precision.value or Precision.DEFAULT
    if isinstance(precision, (tuple, list)) and len(precision) == 2:
        return max(map(checked_precision, precision), key=lambda level: level.value)
    presets = jax.lax.DotAlgorithmPreset
    if isinstance(precision, str) and precision in presets.__members__:
        precision = presets[precision]
    if isinstance(precision, (presets, jax.lax.DotAlgorithm)):
        levels: dict[Any, Precision] = {
            presets.DEFAULT: Precision.DEFAULT,
            presets.TF32_TF32_F32: Precision.HIGH,
        }
        return levels.get(precision, Precision.HIGHEST)
    try:
        return Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            'precision must be None, "default", "high", "highest" or another value that '
            f"jnp.matmul takes, got {precision!r}"
        ) from None
