"""Patterns in which every query lists the same number of keys."""

import numpy as np
from numpy.typing import ArrayLike

from .._inputs import MAX_LENGTH, integer, matrix_shape
from .._plans.engines import plan_entries
from .._plans.rows import array_module, dynamic_rows, evenly_spaced, plan_rows
from .indices import broadcast_leading, in_range, index_array
from .pattern import Pattern


class TopKPattern(Pattern):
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

        lists, count = evenly_spaced(keys), keys.shape[-1]
        shape = matrix_shape((keys.shape[-2], num_keys))
        if dynamic or array_module(keys) is not np:
            self._store(dynamic_rows(lists, shape, per_line=count), list_length=count)
        else:
            stored = plan_rows(lists, shape)
            self._store(stored, plan_entries(stored), list_length=count)

    @property
    def _value_layout(self) -> tuple[int, ...]:
        assert self._contents.list_length is not None
        return self.shape[0], self._contents.list_length
