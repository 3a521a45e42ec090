"""The row engine's plan: compressed rows, and their transpose. Made on the host or the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class RowLists(NamedTuple):
    """Both arrays have the pattern's leading axes."""

    offsets: Any  # int32 [lines + 1], rising, within the entries; what no line covers is padding
    indices: Any  # int32 [entries]: each entry's token on the other axis, or -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowPlan:
    by_query: RowLists
    by_key: RowLists | None  # None: the backward pass makes it on the device
    # The share of pairs kept in the touched tiles, if there is a tile plan too.
    tile_fill: float = field(default=0.0, metadata={"static": True})


def array_module(*arrays: Any) -> Any:
    return np if all(isinstance(x, np.ndarray) for x in arrays) else jnp


def for_each_matrix(function: Callable[..., Any], *arrays: Any) -> Any:
    """Maps a function of vectors over their common leading axes."""
    leading = arrays[0].shape[:-1]
    if array_module(*arrays) is jnp:
        for _ in leading:
            function = jax.vmap(function)
        # XLA would take minutes to fold a search or a sort of constants.
        return function(*jax.lax.optimization_barrier(arrays))
    results = [function(*(x[index] for x in arrays)) for index in np.ndindex(leading)]
    if not results:  # An empty batch still needs its results' shapes.
        example = function(*(np.zeros(x.shape[-1], x.dtype) for x in arrays))
        return jax.tree.map(lambda x: np.empty(leading + x.shape, x.dtype), example)
    return jax.tree.map(lambda *x: np.stack(x).reshape(leading + x[0].shape), *results)


def entry_lines(lists: RowLists) -> Any:
    """The line of each entry, or -1 for padding."""
    xp = array_module(*lists)

    def one_matrix(offsets: Any, indices: Any) -> Any:
        line = xp.searchsorted(offsets, xp.arange(len(indices), dtype=np.int32), side="right") - 1
        return xp.where((line < len(offsets) - 1) & (indices >= 0), line, -1).astype(np.int32)

    return for_each_matrix(one_matrix, *lists)


def compress(lines: Any, others: Any, num_lines: int) -> tuple[RowLists, Any]:
    """Sorts entries by line, stably. Also returns where each came from. -1 in either is padding."""
    xp = array_module(lines, others)

    def one_matrix(lines: Any, others: Any) -> tuple[RowLists, Any]:
        kept = (lines >= 0) & (others >= 0)
        lines, others = xp.where(kept, lines, num_lines), xp.where(kept, others, -1)
        order = xp.argsort(lines, stable=True).astype(np.int32)
        offsets = xp.searchsorted(lines[order], xp.arange(num_lines + 1, dtype=np.int32))
        return RowLists(offsets.astype(np.int32), others[order]), order

    compressed: tuple[RowLists, Any] = for_each_matrix(one_matrix, lines, others)
    return compressed


def transpose(lists: RowLists, num_others: int) -> RowLists:
    return compress(lists.indices, entry_lines(lists), num_others)[0]
