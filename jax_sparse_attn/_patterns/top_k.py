"""Patterns in which every query lists the same number of keys."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._inputs import MAX_LENGTH, integer, matrix_shape
from .._plans.rows import RowLists, array_module
from .entries import EntryPattern
from .indices import broadcast_leading, in_range, index_array


class TopKPattern(EntryPattern):
    """A list of keys for each query, such as `lax.top_k` gives. A repeated key counts each time.

    The value layout is `[..., T, n]`. In `attention` it needs no leading axes or all of
    (batch, heads): write `chosen[:, None]` for `[B, T, n]`.

    Args:
      indices: ints `[..., T, n]`, in any order; -1 is padding. Any other index out of range raises
        if it is concrete, and is padding if it is traced.
      num_keys: S.
      groups: ints `[..., T]`. With it, `indices` is `[..., C, n]`, and query t uses list
        `groups[t]`, or none for -1.
      dynamic: plan on the device, as for traced arrays. The leaves then depend on shapes alone, so
        that patterns can be stacked and new contents never recompile.
    """

    _from_index_lists = True

    def __init__(
        self,
        indices: ArrayLike,
        num_keys: int,
        *,
        groups: ArrayLike | None = None,
        dynamic: bool = False,
    ) -> None:
        num_keys = integer("num_keys", num_keys, 0)
        keys = in_range("indices", index_array("indices", indices, ("T", "n")), num_keys, "keys")
        if groups is not None:
            choice = index_array("groups", groups, ("T",))
            choice = in_range("groups", choice, keys.shape[-2], "lists")
            if choice.shape[-1] * keys.shape[-1] > MAX_LENGTH:
                raise ValueError(f"T x n is past the limit of {MAX_LENGTH} entries in a matrix")
            keys, choice = broadcast_leading(indices=(keys, 2), groups=(choice, 1))
            xp = array_module(keys, choice)
            # Group -1 picks an appended list of padding.
            keys = xp.pad(keys, [(0, 0)] * (keys.ndim - 2) + [(0, 1), (0, 0)], constant_values=-1)
            keys = xp.take_along_axis(keys, choice[..., None], axis=-2)

        *leading, queries, count = keys.shape
        xp = array_module(keys)
        offsets = xp.broadcast_to(
            count * xp.arange(queries + 1, dtype=np.int32), (*leading, queries + 1)
        )
        lists = RowLists(offsets, keys.reshape(*leading, queries * count))
        # An empty array that remembers n, which the entries alone do not give when T is 0.
        width = np.empty((*leading, 0, count), np.int32)
        self._store(lists, matrix_shape((queries, num_keys)), dynamic, layout=width)

    def coords(self) -> tuple[jax.Array, jax.Array]:
        """Rows and columns, int32 `[*batch_shape, T, n]`; -1 for padding."""
        layout = (*self.batch_shape, self.shape[0], self._layout.shape[-1])
        columns = jnp.reshape(self._lists.indices, layout)
        rows = jax.lax.broadcasted_iota(np.int32, layout, len(layout) - 2)
        return jnp.where(columns >= 0, rows, -1), columns
