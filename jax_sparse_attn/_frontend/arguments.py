"""Checks the arguments of `attention`, for the kernels and for the dense reference alike."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from .._backends.result_types import accumulator_dtype
from .._inputs import checked_array, integer
from .._patterns.csr import CSRPattern
from .._patterns.pattern import Pattern
from .._patterns.top_k import TopKPattern
from .._patterns.union import PatternUnion, sides_of
from ..masks import Mask
from .keywords import Keywords, Sizes, check_keywords, edge_table, python_number
from .pattern_arguments import check_pattern, rows_by_position

MAX_HEAD_SIZE = 576
DTYPES = ("bfloat16", "float16", "float32", "float64")


class Arguments(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array | None
    value_size: int | None  # given if there is no value
    pattern: Mask | Pattern | PatternUnion | None
    keywords: Keywords
    # For each side of the pattern: how many rows it has, if `query_offset` moves along them.
    pattern_rows: tuple[int | None, ...]
    scale: float  # 1 if the scale is a JAX array, which is then among the keywords
    is_causal: bool
    softcap: float  # 0 for no cap
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    dropout_rate: float
    broadcast_dropout: bool
    return_lse: bool
    return_max: bool
    precision: Precision
    reproducible: bool
    backend: str | None


def check_arguments(
    query: Any, key: Any, value: Any, pattern: Any, in_chunks: bool = False, **given: Any
) -> Arguments:
    """`given` has every keyword of `attention`.

    With `in_chunks`, a grouped pattern's sparse bias is a table `[..., N, rows or 1, n or 1]`.
    """
    for name, given_value in given.items():
        if isinstance(given_value, (Mask, Pattern, PatternUnion)):
            kind = "a function" if name.endswith("_mod") else "an array"
            raise TypeError(
                f"{name} takes {kind}, not a mask or a pattern: pass that as "
                "pattern=, the fourth argument, and join masks with &"
            )
    query, key = checked_array("query", query), checked_array("key", key)
    value, value_size = _value(value, given["value_size"], key)
    _check_dtypes(query, key, key if value is None else value)
    _check_shapes(query.shape, key.shape, (key if value is None else value).shape)
    for side in (sides := sides_of(pattern)):
        check_pattern(side, query.shape, key.shape, given["query_offset"] is not None)
    if len(sides) > 1 and given["sparse_bias"] is not None:
        raise TypeError("sparse_bias needs a value layout, and a union has none: use score_mod")
    scale, given["scale"] = _scale(given["scale"], query)
    softcap = 0.0 if given["softcap"] is None else python_number("softcap", given["softcap"])
    if given["softcap"] is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    rate, given["dropout_rng"] = _dropout(given["dropout_rate"], given["dropout_rng"])
    layout = pattern._value_layout if isinstance(pattern, Pattern) else None
    sizes = Sizes.of(query, key)
    edges = _edges(given, key, value_size or (key if value is None else value).shape[-1], pattern)
    given |= edges
    stays_narrow = in_chunks and not edges and isinstance(pattern, Pattern) and pattern._is_grouped
    if stays_narrow and given["sparse_bias"] is not None:
        layout = _own_layout(checked_array("sparse_bias", given["sparse_bias"]), pattern)
    keywords = check_keywords(sizes, query.dtype, layout, given)
    if stays_narrow and (flat := keywords.sparse_bias) is not None:
        keywords = keywords._replace(sparse_bias=flat.reshape(flat.shape[:-2] + layout))
    flags = ("is_causal", "broadcast_dropout", "return_lse", "return_max", "reproducible")
    return Arguments(
        query,
        key,
        value,
        value_size,
        pattern,
        keywords,
        pattern_rows=tuple(rows_by_position(x, sizes, given["query_offset"]) for x in sides),
        scale=scale,
        softcap=softcap,
        dropout_rate=rate,
        precision=checked_precision(given["precision"]),
        backend=checked_backend(given["backend"]),
        score_mod=_checked_function("score_mod", "score, b, h, i, j", given["score_mod"]),
        mask_mod=_checked_function("mask_mod", "b, h, i, j", given["mask_mod"]),
        **{name: checked_flag(name, given[name]) for name in flags},
    )


def _value(value: Any, size: Any, key: jax.Array) -> tuple[jax.Array | None, int | None]:
    if size is None:
        if value is None:
            raise TypeError("value is None: give an array, or value_size to read it from the key")
        return checked_array("value", value), None
    if value is not None:
        raise ValueError("value_size takes the value from the key: give value=None with it")
    size = integer("value_size", size, 1)
    if key.ndim and size > max(key.shape[-1], 1):
        raise ValueError(
            f"value_size must be at most the key's {key.shape[-1]} channels, got {size}"
        )
    return None, size


def _edges(
    given: dict[str, Any], key: jax.Array, value_width: int, pattern: Any
) -> dict[str, jax.Array]:
    """The tables of the edge features that were given. One array given as both makes one table."""
    tables: dict[str, jax.Array] = {}
    for name, width in (("edge_key", key.shape[-1]), ("edge_value", value_width)):
        if given[name] is None:
            continue
        if not isinstance(pattern, (CSRPattern, TopKPattern)):
            raise TypeError(
                f"{name} has a vector for each entry of a CSRPattern or TopKPattern, but pattern "
                f"is {type(pattern).__name__}: list its pairs with CSRPattern.from_mask or from_coo"
            )
        if tables and given[name] is given["edge_key"] and width == key.shape[-1]:
            tables[name] = tables["edge_key"]
        else:
            tables[name] = edge_table(name, given[name], key, pattern._value_layout, width)
    return tables


def _checked_function(name: str, parameters: str, function: Any) -> Any:
    if function is None:
        return None
    try:
        inspect.signature(function).bind(*parameters.split())
    except TypeError:
        raise TypeError(f"{name} must be a function of ({parameters}), got {function!r}") from None
    return function


def _own_layout(values: jax.Array, pattern: Pattern) -> tuple[int, ...]:
    """The value layout, with size 1 on the axes along which `values` broadcast."""
    pairs = zip((1, 1, *values.shape)[-2:], pattern._value_layout, strict=True)
    return tuple(1 if given == 1 else size for given, size in pairs)


def _scale(scale: Any, query: jax.Array) -> tuple[float, jax.Array | None]:
    """`(scale, None)` for a Python number, and `(1, a table)` for a JAX array."""
    if scale is None:
        return 1 / math.sqrt(query.shape[-1]), None
    if not isinstance(scale, jax.Array):
        return python_number("scale", scale), None
    if scale.ndim or jnp.iscomplexobj(scale):
        raise ValueError(f"scale must be one real number, got {jax.typeof(scale)}")
    return 1.0, scale.astype(accumulator_dtype(query.dtype)).reshape((1,) * query.ndim)


def _dropout(rate: Any, rng: Any) -> tuple[float, Any]:
    fraction = python_number("dropout_rate", rate)
    if not 0 <= fraction < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {fraction}")
    if fraction == 0:
        return fraction, None
    try:
        if jax.random.key_data(rng).ndim == 1:
            return fraction, rng
    except TypeError:
        pass
    raise TypeError(
        f"a dropout_rate of {fraction} needs dropout_rng, one key from jax.random.key, got {rng!r}"
    )


def checked_backend(backend: Any) -> str | None:
    if backend not in (None, "xla"):
        raise ValueError(f'backend must be None (the compiled kernels) or "xla", got {backend!r}')
    return backend and str(backend)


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


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_, int)):
        raise TypeError(
            f"{name} must be a Python bool (under jit, make it static), got {type(value).__name__}"
        )
    return bool(value)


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
