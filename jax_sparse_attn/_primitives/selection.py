"""The primitive of `select_keys`. Its results are indices, so it has no derivative."""

from typing import Any

from .._backends.compiled import selection_call
from .._backends.operands import Inputs
from .._backends.plain import xla_selection
from .._backends.result_types import leading_rank
from .._backends.selection_operands import Criteria, SelectionOptions, chosen_type
from .tree_primitive import TreePrimitive, any_empty, filled

select = TreePrimitive("select_keys", chosen_type, leading_rank)


def _when_empty(options: SelectionOptions, inputs: Inputs, criteria: Criteria) -> Any:
    like = chosen_type(options, inputs, criteria)
    return filled(inputs.query, like, -1) if any_empty(inputs, like) else None


select.define_backends(xla_selection.select, selection_call.select, _when_empty)
