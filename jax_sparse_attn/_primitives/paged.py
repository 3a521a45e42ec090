"""The primitive of `paged_attention`. It is for inference, and has no derivative."""

from typing import Any

from .._backends.compiled import paged_call
from .._backends.operands import Inputs, Outputs, lowest
from .._backends.paged_operands import PagedOptions, Paging
from .._backends.plain import xla_paged
from .._backends.result_types import leading_rank, output_types
from .tree_primitive import TreePrimitive, any_empty, filled

attend_to_pages = TreePrimitive("paged_attention", output_types, leading_rank)


def _when_empty(options: PagedOptions, inputs: Inputs, paging: Paging) -> Outputs | None:
    types = output_types(options, inputs, paging)
    if not any_empty(types):
        return None
    return Outputs(*(filled(inputs.query, like, lowest(like)) for like in types))


def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "paged_attention cannot be differentiated: gather each sequence's pages, and call "
        "attention with query_offset"
    )


attend_to_pages.define_backends(xla_paged.attend, paged_call.attend, _when_empty)
attend_to_pages.define_jvp(_refuse_derivative)
