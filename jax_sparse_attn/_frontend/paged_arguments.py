"""Checks the arguments that `paged_attention` has beside those of `attention`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.operands import Inputs
from .._inputs import MAX_LENGTH, Shape, block_grid, checked_array
from .._patterns.pattern import Pattern
from .._primitives.explicit_mesh import replicated, split_over
from ..masks import Mask
from .arguments import DTYPES, MAX_HEAD_SIZE
from .keywords import factors, int32_array
from .pattern_arguments import check_leading_axes

_NARROW_DTYPES = ("float8_e4m3fn", "int8")


class Cache(NamedTuple):
    key: Any
    value: Any  # None with `value_size`
    page_table: jax.Array
    key_scale: Any  # broadcasts to [pages, page_size, K], with three axes; or None
    value_scale: Any

    @property
    def room(self) -> int:
        """The most keys that one sequence can have."""
        return self.page_table.shape[1] * self.key.shape[1]

    def with_a_page(self) -> "Cache":
        """The cache, with one evicted page in place of an empty pool or table."""
        if self.room and len(self.key) and len(self.page_table):
            return self
        key, value = (x if x is None else jnp.zeros((1, *x.shape[1:]), x.dtype) for x in self[:2])
        table = jnp.full(np.maximum(self.page_table.shape, 1), -1, np.int32)
        return Cache(key, value, table, None, None)

    def scales_by_slot(self) -> Inputs:
        """The scales in the layout of `Paging.page_scales`."""

        def by_slot(scales: jax.Array) -> jax.Array:
            if scales.shape[1] > 1:
                scales = jnp.broadcast_to(scales, (*self.key.shape[:2], scales.shape[2]))
            return jax.lax.collapse(scales, 0, 2)[..., None]

        value_scale = self.key_scale if self.value is None else self.value_scale
        return jax.tree.map(by_slot, Inputs(None, self.key_scale, value_scale))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lists:
    indices: jax.Array  # [B or 1, heads, block rows, n]
    block: Shape = field(metadata={"static": True})
    keys: int = field(metadata={"static": True})


def checked_cache(
    query: Any, key: Any, value: Any, table: Any, key_scale: Any, value_scale: Any, is_ragged: bool
) -> tuple[jax.Array, Cache]:
    query, key = checked_array("query", query), checked_array("key_pages", key)
    value = None if value is None else checked_array("value_pages", value)
    table = int32_array("page_table", table)
    arrays = {"query": query, "key_pages": key, "value_pages": key if value is None else value}
    _check_shapes(query.shape, key.shape, arrays["value_pages"].shape, table.shape, is_ragged)
    if str(query.dtype) not in DTYPES:
        raise TypeError(f"query must have a dtype among {DTYPES}, got {query.dtype}")
    for name, x in arrays.items():
        if str(x.dtype) not in (str(query.dtype), *_NARROW_DTYPES):
            raise TypeError(
                f"{name} must have the query's dtype, {query.dtype}, or one of {_NARROW_DTYPES}, "
                f"got {x.dtype}; cast the query with .astype"
            )
        if any(split_over(x, axis) for axis in range(x.ndim) if axis != x.ndim - 2):
            raise ValueError(
                f"paged_attention splits only the heads over devices, but {name} is "
                f"{jax.typeof(x)}: give each device its own sequences and pages with shard_map"
            )
    if value is None and value_scale is not None:
        raise ValueError("with no value_pages, key_scale is the values' too: leave value_scale out")

    scales = (
        None if x is None else factors(name, x, "[pages, page_size, K]", key.shape[:3], query.dtype)
        for name, x in (("key_scale", key_scale), ("value_scale", value_scale))
    )
    return query, Cache(key, value, table, *scales)


def checked_lengths(lengths: Any, query_lengths: Any, sequences: int) -> tuple[jax.Array, Any]:
    def vector(name: str, given: Any) -> jax.Array:
        if (array := int32_array(name, given)).shape != (sequences,):
            raise ValueError(
                f"{name} must have shape [B] = ({sequences},), one for each row of page_table, "
                f"got {array.shape}"
            )
        return array

    totals = vector("lengths", lengths)
    return totals, None if query_lengths is None else vector("query_lengths", query_lengths)


def checked_pattern(pattern: Any, query: tuple[int, ...], cache: Cache) -> Lists | None:
    """The index lists of `pattern`, or None if it is a mask or None."""
    if pattern is None:
        return None
    by_sequence = len(cache.page_table), *query[-3:]
    if isinstance(pattern, Mask):
        pattern._check_shape((cache.room, cache.room))
        check_leading_axes(pattern._batch_shape, by_sequence, cache.key.shape)
        return None
    if not isinstance(pattern, Pattern) or pattern._contents.list_length is None:
        raise TypeError(
            "pattern must be a mask, a TopKPattern, a BlockPattern.from_indices or None, got "
            f"{type(pattern).__name__}. For a union, merge the results of its disjoint sides"
        )
    if pattern.shape[0] != query[-3] or pattern.shape[1] > cache.room:
        raise ValueError(
            f"pattern has shape {pattern.shape}, but needs a row for each of {query[-3]} queries, "
            f"and at most the {cache.room} keys that page_table has room for"
        )
    leading, stored = pattern.batch_shape, pattern._stored
    if len(leading) not in (0, len(query) - 2):
        raise ValueError(
            f"a pattern made from index lists needs no leading axes or all of "
            f"{(*query[:-3], query[-2])}, but it has {leading}. Give the missing ones size 1"
        )
    check_leading_axes(leading, by_sequence, cache.key.shape)
    shape = block_grid(pattern.shape, stored.block)[0], pattern._contents.list_length
    indices = stored.by_query.indices.reshape(*(1, 1, *leading)[-2:], *shape)
    return Lists(
        replicated(indices) if split_over(indices, 0) else indices, stored.block, pattern.shape[1]
    )


def _check_shapes(
    query: tuple[int, ...],
    key: tuple[int, ...],
    value: tuple[int, ...],
    table: tuple[int, ...],
    is_ragged: bool,
) -> None:
    def require(condition: bool, requirement: str) -> None:
        if not condition:
            raise ValueError(
                f"{requirement}: got query {query}, key_pages {key}, value_pages {value} and "
                f"page_table {table}"
            )

    require(
        len(query) == 4 - is_ragged,
        "query must be [B, T, N, D], or with query_lengths [tokens, N, D]",
    )
    require(
        len(key) == len(value) == 4 and key[:3] == value[:3],
        "key_pages and value_pages must be [pages, page_size, K, D] and [pages, page_size, K, Dv]",
    )
    require(
        len(table) == 2 and (is_ragged or table[0] == query[0]),
        "page_table must be [B, pages of a sequence]",
    )
    require(key[1] > 0, "a page must hold a token")
    require(query[-1] == key[-1], "query and key_pages must have the same head size")
    require(
        key[2] > 0 and query[-2] % key[2] == 0,
        "the query heads must be a multiple of the key heads, which are the pages' third axis",
    )
    require(
        all(1 <= x[-1] <= MAX_HEAD_SIZE for x in (key, value)),
        f"head sizes must be from 1 to {MAX_HEAD_SIZE}",
    )
    require(
        max(key[0], table[1]) * key[1] <= MAX_LENGTH,
        f"the pages, and a row of the table, may hold at most {MAX_LENGTH} tokens",
    )
