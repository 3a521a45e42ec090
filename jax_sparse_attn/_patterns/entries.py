"""What the patterns that list single pairs share."""

import math
from typing import Any, Self

import jax
import numpy as np

from .._inputs import Shape
from .._plans.engines import Plan, plan_entries
from .._plans.rows import RowLists, RowPlan, array_module, entry_lines
from .pattern import Pattern, on_device


class EntryPattern(Pattern):
    """A subclass's `__init__` checks its arguments and calls `_store`; transforms bypass both."""

    _layout: Any  # arrays that relate the value layout to the plan's entries, if any

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda pattern: ((pattern._plan, pattern._layout), pattern._shape),
            lambda shape, children: cls._assemble(shape, *children),
        )

    @classmethod
    def _assemble(cls, shape: Shape, plan: Plan, layout: Any) -> Self:
        pattern = object.__new__(cls)
        vars(pattern).update(_shape=shape, _plan=plan, _layout=layout)
        return pattern

    def _store(self, lists: RowLists, shape: Shape, dynamic: bool, layout: Any = None) -> None:
        concrete = array_module(*lists) is np and not dynamic
        plan = plan_entries(lists, shape) if concrete else Plan(None, RowPlan(lists, None))
        plan, layout = on_device((plan, layout))
        vars(self).update(_shape=shape, _plan=plan, _layout=layout)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    @property
    def density(self) -> float | jax.Array:
        """Entries over pairs, repeats counted: a float, or a scalar array where traced."""
        traced = isinstance(self._lists.indices, jax.core.Tracer)
        lines = entry_lines(self._lists if traced else jax.device_get(self._lists))
        share = (lines >= 0).sum(dtype=float) / float(
            max(math.prod(self.batch_shape + self.shape), 1)
        )
        return share if traced else float(share)

    @property
    def _lists(self) -> RowLists:
        assert self._plan.rows is not None
        return self._plan.rows.by_query

    def __repr__(self) -> str:
        text = f"{type(self).__name__}(shape={self.shape}"
        # Transforms also build patterns around leaves that are not arrays.
        if isinstance(indices := self._lists.indices, (jax.Array, np.ndarray)):
            text += f", batch_shape={self.batch_shape}, entries={indices.shape[-1]}"
        return f"{text}, runs on {self._plan.describe()})"
