"""Lists of keys that groups of queries share."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .arrays import array_module
from .rows import RowPlan, dynamic_rows, evenly_spaced

# Kernels read a list for each query. This many entries keep a GPU busy, and are made at a time.
ENTRIES_AT_ONCE = 2**22


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedLists:
    """Both arrays have the pattern's leading axes."""

    lists: Any  # int32 [..., C, n]: keys, or -1 for padding
    groups: Any  # int32 [..., T]: each query's list, or -1 for none
    num_keys: int = field(metadata={"static": True})

    def by_query(self) -> Any:
        """int32 `[..., T, n]`."""
        xp, lists = array_module(self), self.lists
        # Group -1 picks an appended list of padding.
        lists = xp.pad(lists, [(0, 0)] * (lists.ndim - 2) + [(0, 1), (0, 0)], constant_values=-1)
        return xp.take_along_axis(lists, self.groups[..., None], axis=-2)

    @jax.jit
    def rows(self) -> RowPlan:
        # XLA would take minutes to fold the gather from constant lists.
        return rows_of_lists(jax.lax.optimization_barrier(self).by_query(), self.num_keys)

    def count_pairs(self) -> Any:
        lengths = (self.lists >= 0).sum(axis=-1, keepdims=True, dtype=np.int32)
        return GroupedLists(lengths, self.groups, 0).by_query().clip(0).sum(dtype=float)


def rows_of_lists(keys: Any, num_keys: int) -> RowPlan:
    """The dynamic plan of `keys` `[..., T, n]`."""
    queries, count = keys.shape[-2:]
    return dynamic_rows(evenly_spaced(keys), (queries, num_keys), per_block_row=count)
