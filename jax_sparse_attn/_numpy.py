"""Index arithmetic on the host."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]


def expand_ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Every member of the ranges `[start, start + count)`, as (its range's index, its value)."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner]


def group_equal(*columns: Ints | Flags) -> tuple[Ints, Ints]:
    """Groups the equal rows of a table: (one row of each group, the group of each row)."""
    order = np.lexsort(columns)
    opens_group = np.arange(len(order)) == 0
    for column in columns:
        ordered = column[order]
        opens_group[1:] |= ordered[1:] != ordered[:-1]
    group = np.empty_like(order)
    group[order] = np.cumsum(opens_group) - 1
    return order[opens_group], group


def count_between(ordered: Ints, low: Ints, high: Ints) -> Ints:
    """How many of the sorted values lie in each inclusive range."""
    return np.searchsorted(ordered, high, "right") - np.searchsorted(ordered, low, "left")


def digest(*arrays: Any) -> bytes:
    """Equal only for equal dtypes, shapes and contents."""
    state = hashlib.blake2b()
    for array in map(np.asarray, arrays):
        state.update(repr((array.dtype, array.shape)).encode())
        state.update(np.ascontiguousarray(array).data)
    return state.digest()


def stack_padded(
    arrays: Sequence[NDArray[Any]], batch_shape: tuple[int, ...], fill: int
) -> NDArray[Any]:
    """Stacks arrays along `batch_shape`, padding the shorter at the end.

    For an empty batch, give one array, for its dtype and trailing shape.
    """
    first = arrays[0]
    stacked = np.full((*batch_shape, max(map(len, arrays)), *first.shape[1:]), fill, first.dtype)
    for index, array in zip(np.ndindex(batch_shape), arrays, strict=False):
        stacked[index][: len(array)] = array
    return stacked
