"""What the custom calls share: plans as operands, padding, and scratch memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import block_grid
from ..._plans.rows import RowLists, RowPlan
from ..call import ROW_MULTIPLE
from ..result_types import accumulator_dtype
from .buffers import Grid, Scratch
from .custom_call import custom_call

# The radix sort's own counters, beside a byte for each entry.
_SORT_BYTES = 2**20


def pad_to(x: jax.Array, multiple: int, mode: str = "constant") -> jax.Array:
    """Pads the last axis to a multiple."""
    padding = -x.shape[-1] % multiple
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)], mode) if padding else x


def pad_rows(x: jax.Array) -> jax.Array:
    return pad_to(x, ROW_MULTIPLE)


def scratch(count: int, dtype: Any) -> Scratch:
    """Room for `count` sums of `dtype`."""
    return Scratch(count, accumulator_dtype(dtype))


def broadcast_together(arrays: Any, rank: int) -> list[jax.Array]:
    """Gives a plan's arrays the same leading axes. An empty array stands in for None.

    Kernels index them all alike, though vmap may have mapped only some.
    """
    leading = np.broadcast_shapes(*(x.shape[:rank] for x in arrays if x is not None))
    return [
        jnp.zeros((*leading, 0), np.int32)
        if x is None
        else jnp.broadcast_to(x, leading + x.shape[rank:])
        for x in arrays
    ]


def row_operands(platform: str, devices: int, plan: RowPlan, by_key: bool) -> list[jax.Array]:
    """A plan's lists by query or by key, and its bits. Its last leading axis is for heads."""
    lists = (plan.by_key or _transpose(platform, devices, plan)) if by_key else plan.by_query
    return broadcast_together((*lists, *(plan.bits or (None, None))), len(plan.batch_shape))


def _transpose(platform: str, devices: int, plan: RowPlan) -> RowLists:
    operands = broadcast_together((*plan.by_query, None, None), len(plan.batch_shape))
    entries = jax.ShapeDtypeStruct(operands[1].shape, np.int32)
    columns = block_grid(plan.shape, plan.block)[1]
    results: list[Any] = [
        jax.ShapeDtypeStruct((*entries.shape[:-1], columns + 1), np.int32),
        entries,
        entries,
    ]
    if platform == "cuda":
        results.append(Scratch(9 * entries.size // 4, np.uint32, fixed=_SORT_BYTES // 4))
    grid = Grid(devices, entries.shape[:-2], entries.shape[-2])
    return RowLists(*custom_call("transpose", grid, operands, results))
