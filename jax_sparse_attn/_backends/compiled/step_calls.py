"""The custom calls for sddmm, softmax and spmm. `common/step_call.h` decodes them."""

import math
from typing import Any

import jax
import numpy as np

from ..._plans.rows import RowPlan, count_chunks
from ..operands import Options
from ..step_operands import Operands, Result, dense_type, values_type
from .buffers import ByToken, Grid
from .call_operands import pad_rows, row_operands, scratch
from .custom_call import custom_call

# The GPU's spmm treats each slab of at most this many bytes of a row as a head.
_SLAB_BYTES = 256


def sddmm(platform: str, options: Options, plan: RowPlan, operands: Operands) -> Result:
    if platform == "cuda":
        operands = Operands(*map(pad_rows, operands))
    return _call("sddmm", platform, options, plan, operands, values_type(options, plan, operands))


def spmm(
    by_key: bool, platform: str, options: Options, plan: RowPlan, operands: Operands
) -> Result:
    padded = Operands(operands.first, pad_rows(operands.second)) if platform == "cuda" else operands
    result = _call(
        "spmm", platform, options, plan, padded, dense_type(by_key, options, plan, padded), by_key
    )
    return Result(result.array[..., : operands.second.shape[-1]])


def softmax(platform: str, options: Options, plan: RowPlan, operands: Operands) -> Result:
    twice = Operands(operands.first, operands.first)
    return _call("softmax", platform, options, plan, twice, values_type(options, plan, twice))


def softmax_tangent(platform: str, options: Options, plan: RowPlan, operands: Operands) -> Result:
    return _call(
        "softmax_tangent", platform, options, plan, operands, values_type(options, plan, operands)
    )


def _call(
    name: str,
    platform: str,
    options: Options,
    plan: RowPlan,
    operands: Operands,
    result: Result,
    by_key: bool = False,
) -> Result:
    *batch, length, width = result.array.shape
    dtype, kernels = result.array.dtype, options.kernels(platform)
    results: list[Any] = [ByToken(jax.ShapeDtypeStruct((*batch, length, 1, width), dtype))]
    slab = _SLAB_BYTES // dtype.itemsize
    heads = math.prod(batch) * (-(-width // slab) if name == "spmm" else 1)
    chunks = count_chunks(plan, heads, options.devices)[by_key]
    if platform == "cuda" and name == "spmm":
        results.append(scratch(heads * chunks * plan.block[by_key] * slab, dtype))

    # Kernels share attention's layout, so every array gets an axis of one head.
    one_head = jax.tree.map(lambda x: jax.lax.expand_dims(x, [len(batch)]), plan)
    lists = row_operands(platform, options.devices, one_head, by_key)
    (array,) = custom_call(
        name,
        Grid(options.devices, tuple(batch)),
        [*(ByToken(x[..., None, :]) for x in operands), *lists],
        results,
        scale=np.float64(options.scale),
        by_key=by_key,
        queries=np.int32(plan.shape[0]),
        keys=np.int32(plan.shape[1]),
        block_queries=np.int32(plan.block[0]),
        block_keys=np.int32(plan.block[1]),
        chunks=np.int32(chunks),
        kernels=kernels,
    )
    return Result(array[..., 0, :])
