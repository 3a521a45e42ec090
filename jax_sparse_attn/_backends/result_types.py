"""The shapes and dtypes of attention's results and derivatives."""

import itertools
from typing import Any

import jax
import numpy as np

from .operands import Inputs, Options, Outputs


def accumulator_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def leading_rank(inputs: Inputs) -> int:
    """The number of batch axes, plus one for the heads."""
    return int(inputs.query.ndim) - 2


def batch_shape(inputs: Inputs, *others: Any) -> tuple[int, ...]:
    rank = inputs.query.ndim - 3
    return np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves((inputs, others))))


def output_types(options: Options, inputs: Inputs, *others: Any) -> Outputs:
    query, width = inputs.query, options.value_width(inputs)
    rows = batch_shape(inputs, *others) + query.shape[-3:-1]
    statistic = jax.ShapeDtypeStruct(rows, accumulator_dtype(query.dtype))
    return Outputs(jax.ShapeDtypeStruct((*rows, width), query.dtype), *[statistic] * 2)


def tangent_types(options: Options, inputs: Inputs, *others: Any) -> Outputs:
    return output_types(options, inputs, *others)._replace(row_max=None)


def gradient_types(options: Options, inputs: Inputs, *others: Any) -> Inputs:
    batch = batch_shape(inputs, *others)

    def table(x: Any, shared: tuple[bool, ...] | None) -> jax.ShapeDtypeStruct | None:
        if shared is None:
            return None
        leading = (*batch, x.shape[-3])
        flags = (False,) * (len(leading) - len(shared)) + shared
        sizes = (1 if flag else size for flag, size in zip(flags, leading, strict=True))
        # Not rounded yet, since it may still be summed over devices.
        return jax.ShapeDtypeStruct((*sizes, *x.shape[-2:]), accumulator_dtype(x.dtype))

    dense = (jax.ShapeDtypeStruct(batch + x.shape[-3:], x.dtype) for x in inputs[:3])
    *tables, sinks = itertools.starmap(
        table, itertools.zip_longest((*inputs.tables, inputs.sinks), options.wanted)
    )
    return Inputs._make((*dense, tuple(tables), sinks))
