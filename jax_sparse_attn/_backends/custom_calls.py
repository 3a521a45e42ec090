"""The custom calls into the compiled kernels. `common/xla_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._plans.tiles import WORDS_PER_ROW, TileLists
from ..masks._boxes import TILE
from . import extensions
from .operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    gradient_types,
    output_types,
    sum_head_groups,
)

# Exported programs hold these names: a change to the operands takes a new version.
FORWARD_TARGET = "jsa_tile_forward_v1"
BACKWARD_TARGET = "jsa_tile_backward_v1"

_TENSOR_CORE_HEAD_SIZES = (32, 64, 128, 256)
# TMA and cp.async move rows in 16-byte pieces.
_ROW_MULTIPLE = 8
# Room for the counter from which thread blocks draw work, keeping what follows aligned.
_COUNTER_WORDS = 64
# About two work items for each multiprocessor of a large GPU.
_ENOUGH_WORK_ITEMS = 256


def cpu_forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    results = output_types(inputs, structure)
    return Outputs(*_call(FORWARD_TARGET, options, options.cpu_kernels, results, inputs, structure))


def cpu_backward(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    more = (*outputs, *d_outputs)
    results = gradient_types(inputs, structure, more)
    return Inputs(
        *_call(BACKWARD_TARGET, options, options.cpu_kernels, results, inputs, structure, *more)
    )


def cuda_forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    extensions.require_cuda_kernels()
    padded = Inputs(*map(_pad_rows, inputs))
    results = (*output_types(padded, structure), _workspace(0))
    out, lse, _ = _call(FORWARD_TARGET, options, options.cuda_kernels, results, padded, structure)
    return Outputs(out[..., : inputs.value.shape[-1]], lse)


def cuda_backward(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    extensions.require_cuda_kernels()
    padded = Inputs(*map(_pad_rows, inputs))
    more = (_pad_rows(outputs.out), outputs.lse, _pad_rows(d_outputs.out), d_outputs.lse)
    results = _cuda_backward_results(gradient_types(padded, structure, more))
    *gradients, _ = _call(
        BACKWARD_TARGET, options, options.cuda_kernels, results, padded, structure, *more
    )
    return Inputs(
        *(
            sum_head_groups(gradient[..., : like.shape[-1]], like)
            for gradient, like in zip(gradients, inputs, strict=True)
        )
    )


def _cuda_backward_results(gradients: Inputs) -> tuple[Any, ...]:
    query, key, value = gradients
    *batch, length, heads, width = query.shape
    key_length, key_heads = key.shape[-3:-1]

    # A thread block adds up the query heads that share its keys. Where that leaves the GPU short
    # of work, the groups are cut into pieces, which are added up afterwards.
    group = heads // key_heads
    work_items = math.prod(batch) * key_heads * -(-key_length // TILE)
    divisors = [n for n in range(1, group + 1) if group % n == 0]
    pieces = next((n for n in divisors if n * work_items >= _ENOUGH_WORK_ITEMS), group)
    key, value = (
        jax.ShapeDtypeStruct((*x.shape[:-2], key_heads * pieces, x.shape[-1]), x.dtype)
        for x in (key, value)
    )

    # For each query: its lse and delta, then for 16-bit inputs its gradient in float32.
    words = 4 if query.dtype == np.float64 else 2
    if query.dtype.itemsize == 2:
        widest = max(width, value.shape[-1])
        words += next((size for size in _TENSOR_CORE_HEAD_SIZES if size >= widest), 0)
    rows = math.prod(batch) * heads * -(-length // TILE) * TILE
    return query, key, value, _workspace(rows * words)


def _workspace(words: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_COUNTER_WORDS + words,), np.uint32)


def _pad_rows(x: jax.Array) -> jax.Array:
    padding = -x.shape[-1] % _ROW_MULTIPLE
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)]) if padding else x


def _call(
    target: str,
    options: Options,
    kernels: str,
    results: Any,
    inputs: Inputs,
    structure: Structure,
    *more: jax.Array,
) -> Any:
    rank = inputs.query.ndim - 3
    plan, key_bits = structure
    if key_bits is None:
        key_bits = np.zeros((1,) * rank + (0, WORDS_PER_ROW), np.uint32)
    directions = [plan.by_query, plan.by_key] if target == BACKWARD_TARGET else [plan.by_query]
    lists = [leaf for direction in directions for leaf in _broadcast_together(direction, rank + 1)]
    return jax.ffi.ffi_call(target, tuple(results))(
        *inputs,
        key_bits,
        *lists,
        *more,
        scale=np.float64(options.scale),
        is_causal=options.is_causal,
        allow_tf32=options.precision != jax.lax.Precision.HIGHEST,
        kernels=kernels,
    )


def _broadcast_together(lists: TileLists, rank: int) -> list[jax.Array]:
    """Kernels index all of a plan's arrays alike, though vmap may have mapped only some."""
    leading = np.broadcast_shapes(*(leaf.shape[:rank] for leaf in lists))
    return [jnp.broadcast_to(leaf, leading + leaf.shape[rank:]) for leaf in lists]
