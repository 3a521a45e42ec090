"""Checks the pattern of a call against its query and key."""

import math
from typing import Any

import jax
import numpy as np

from .._inputs import is_traced, matrix_shape
from .._patterns.pattern import Pattern
from ..masks import Mask
from .keywords import Sizes


def check_pattern(
    pattern: Any, query: tuple[int, ...], key: tuple[int, ...], shifted: bool
) -> None:
    shape = matrix_shape((query[-3], key[-3]))
    if pattern is None:
        return
    if isinstance(pattern, Mask):
        pattern._check_shape((shape[1], shape[1]) if shifted else shape)
        check_leading_axes(pattern._batch_shape, query, key)
        return
    if isinstance(pattern, jax.core.Tracer):
        raise TypeError(
            "pattern must be a Mask, a pattern or None, got a traced array. Pass one flag for each "
            "pair as mask=, or wrap one for each block in BlockPattern.from_layout"
        )
    if not isinstance(pattern, Pattern):
        raise TypeError(
            f"pattern must be a Mask, a pattern or None, got {type(pattern).__name__}. Pass an "
            "array as mask= or wrap it in BlockPattern.from_dense; wrap a sparse matrix in "
            "CSRPattern.from_sparse and a "
            "rule in masks.from_function, and call the functions of masks, as in masks.causal()"
        )
    if pattern.shape[1] != shape[1] or (pattern.shape[0] != shape[0] and not shifted):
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
    check_leading_axes(pattern.batch_shape, query, key)
    if pattern._contents.unclear_axes and _fits_the_batch(pattern.batch_shape, query[:-3]):
        raise ValueError(
            f"pattern has leading axes {pattern.batch_shape}, which fit both the batch "
            f"{query[:-3]} and the heads. Make it from x[:, None] for one matrix per example, or "
            "from x[None] for one per head: that is, with an axis for each of (batch, heads)"
        )


def _fits_the_batch(leading: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    """Whether axes that broadcast against (batch, heads) could also mean the batch alone."""
    starts = range(len(batch) - len(leading) + 1) if math.prod(leading) > 1 else ()
    return any(
        all(n in (1, m) for n, m in zip(leading, batch[start:], strict=False)) for start in starts
    )


def rows_by_position(pattern: Mask | Pattern | None, sizes: Sizes, offsets: Any) -> int | None:
    """The number of the pattern's rows, if `query_offset` moves along them.

    None without a pattern or offsets, or if the pattern has a row for each query as given.
    """
    if pattern is None or offsets is None:
        return None
    rows = sizes.keys if isinstance(pattern, Mask) else pattern.shape[0]
    if rows == sizes.queries < sizes.keys:
        return None
    on_host = not is_traced(offsets) and getattr(offsets, "is_fully_addressable", True)
    if rows and on_host and (last := np.asarray(offsets).max(initial=0)) >= rows:
        raise ValueError(
            f"query_offset is {last}, past all {rows} rows of the pattern, so nothing "
            "would be kept. Give a pattern with a row for each position, or with exactly one for "
            "each query; a mask has a row for each key"
        )
    return rows


def check_leading_axes(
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
