"""What the three steps (sddmm, softmax, spmm) hand to a backend: a row plan, and two arrays.

Dense arrays are `[..., tokens, D]` and values `[..., entries, pairs of a block]`. All have the
plan's number of leading axes, and an axis of size 1 broadcasts.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from .._plans.rows import RowPlan


class Operands(NamedTuple):
    first: Any
    second: Any


class Result(NamedTuple):
    array: Any


def _result(plan: RowPlan, operands: Operands, *trailing: int) -> Result:
    rank = len(plan.batch_shape)
    batch = np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves((plan, operands))))
    return Result(jax.ShapeDtypeStruct(batch + trailing, operands.first.dtype))


def values_type(_: Any, plan: RowPlan, operands: Operands) -> Result:
    return _result(plan, operands, plan.num_entries, math.prod(plan.block))


def dense_type(by_key: bool, _: Any, plan: RowPlan, operands: Operands) -> Result:
    return _result(plan, operands, plan.shape[by_key], operands.second.shape[-1])
