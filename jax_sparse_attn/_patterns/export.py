"""Lets a program that takes or returns patterns be serialised by `jax.export`."""

import json
from typing import Any

import jax

from .._backends.extensions import CALL_VERSION
from .._plans.fill import Fill
from .._plans.rows import BlockBits, RowLists, RowPlan
from .._plans.shortcuts import Shortcuts
from .._plans.small_blocks import SmallBlocks
from .._plans.subplans import Order, Split, Subplan
from .._plans.tiles import TileLists, TilePlan


def register_for_export(node: type) -> None:
    name = f"jax_sparse_attn.{node.__name__}.v{CALL_VERSION}"
    if issubclass(node, tuple):
        jax.export.register_namedtuple_serialization(node, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=name,
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=lambda data: _restored(json.loads(data)),
        )


def _restored(value: Any) -> Any:
    """Undoes JSON's turning tuples into lists. Only a Fill is a list of exactly three floats."""
    if not isinstance(value, list):
        return value
    is_fill = len(value) == len(Fill._fields) and all(isinstance(x, float) for x in value)
    return Fill(*value) if is_fill else tuple(map(_restored, value))


for _node in (
    BlockBits,
    Order,
    Subplan,
    RowLists,
    RowPlan,
    Shortcuts,
    SmallBlocks,
    Split,
    TileLists,
    TilePlan,
):
    register_for_export(_node)
