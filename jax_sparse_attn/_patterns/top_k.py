"""Patterns in which every query lists the same number of keys."""

from numpy.typing import ArrayLike

from .._inputs import MAX_LENGTH, integer, is_traced, matrix_shape
from .._plans.engines import plan_entries
from .._plans.groups import ENTRIES_AT_ONCE, GroupedLists, rows_of_lists
from .._plans.rows import evenly_spaced, plan_rows
from .._progress import announced
from .indices import broadcast_leading, in_range, index_array
from .pattern import Pattern


class TopKPattern(Pattern):
    """A list of keys for each query, such as `lax.top_k` gives. A repeated key counts each time.

    The value layout is `[..., T, n]`. In `attention` it needs no leading axes or all of
    (batch, heads): write `chosen[:, None]` for `[B, T, n]`.

    Args:
      indices: ints `[..., T, n]`, in any order; -1 is padding. Any other index out of range raises
        unless the pattern is dynamic, where it is padding.
      num_keys: S.
      groups: ints `[..., T]`. With it, `indices` is `[..., C, n]`, and query t uses list
        `groups[t]`, or none for -1. `attention` then needs no memory for T lists.
      dynamic: plan on the device, as for traced arrays. The leaves then depend on shapes alone, so
        that patterns can be stacked and new contents never recompile.
    """

    @announced("planning a TopKPattern")
    def __init__(
        self,
        indices: ArrayLike,
        num_keys: int,
        *,
        groups: ArrayLike | None = None,
        dynamic: bool = False,
    ) -> None:
        num_keys, dynamic = integer("num_keys", num_keys, 0), dynamic or is_traced(indices, groups)
        keys = index_array("indices", indices, ("T", "n"))
        shape = matrix_shape((keys.shape[-2], num_keys))
        keys, choice, count = (
            in_range("indices", keys, num_keys, "keys", dynamic),
            None,
            keys.shape[-1],
        )
        if groups is not None:
            choice = index_array("groups", groups, ("T",))
            if choice.shape[-1] * count > MAX_LENGTH:
                raise ValueError(f"T x n is past the limit of {MAX_LENGTH} entries in a matrix")
            choice = in_range("groups", choice, shape[0], "lists", dynamic)
            keys, choice = broadcast_leading(indices=(keys, 2), groups=(choice, 1))
            if choice.size * count <= max(ENTRIES_AT_ONCE, keys.size):
                keys, choice = GroupedLists(keys, choice, num_keys).by_query(), None

        if dynamic:
            self._store(rows_of_lists(keys, num_keys), None, count, groups=choice)
        else:
            stored = plan_rows(evenly_spaced(keys), (keys.shape[-2], num_keys))
            self._store(
                stored, plan_entries(stored) if choice is None else None, count, groups=choice
            )

    @property
    def _value_layout(self) -> tuple[int, ...]:
        assert self._contents.list_length is not None
        return self.shape[0], self._contents.list_length
