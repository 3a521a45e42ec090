"""The custom calls into the compiled kernels. `common/xla_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._plans.rows import RowLists, RowPlan, transpose
from .._plans.tiles import WORDS_PER_ROW, TilePlan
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

_TENSOR_CORE_HEAD_SIZES = (32, 64, 128, 256)
# TMA and cp.async move rows in 16-byte pieces.
_ROW_MULTIPLE = 8
# Room for the counter from which thread blocks draw work, keeping what follows aligned.
_COUNTER_WORDS = 64
# About two work items for each multiprocessor of a large GPU.
_ENOUGH_WORK_ITEMS = 256
# The GPU's row kernels cut long rows at multiples of this many entries.
_PIECE_ENTRIES = 512


def cpu_forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    call = _Call("cpu", options, inputs, structure)
    return Outputs(*call("forward", output_types(inputs, structure)))


def cpu_backward(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    call, more = _Call("cpu", options, inputs, structure), (*outputs, *d_outputs)
    results = tuple(gradient_types(inputs, structure, more))
    if isinstance(call.plan, RowPlan):
        results += (output_types(inputs, structure, more).lse,)  # scratch, for delta
    return Inputs(*call("backward", results, *more)[:3])


def cuda_forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    padded = Inputs(*map(_pad_rows, inputs))
    call, results = _Call("cuda", options, padded, structure), output_types(padded, structure)
    words = _piece_words(call.plan, padded, results.lse) if isinstance(call.plan, RowPlan) else 0
    out, lse, _ = call("forward", (*results, _workspace(words)))
    return Outputs(out[..., : inputs.value.shape[-1]], lse)


def cuda_backward(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    padded = Inputs(*map(_pad_rows, inputs))
    call = _Call("cuda", options, padded, structure)
    more = (_pad_rows(outputs.out), outputs.lse, _pad_rows(d_outputs.out), d_outputs.lse)
    gradients = gradient_types(padded, structure, more)
    if isinstance(call.plan, RowPlan):
        delta = output_types(padded, structure, more).lse
        results = (*gradients, delta, _workspace(_piece_words(call.plan, padded, delta)))
    else:
        results = _cuda_tile_results(gradients)
    return Inputs(
        *(
            sum_head_groups(gradient[..., : like.shape[-1]], like)
            for gradient, like in zip(call("backward", results, *more), inputs, strict=False)
        )
    )


def _piece_words(plan: RowPlan, inputs: Inputs, lse: jax.ShapeDtypeStruct) -> int:
    """Room for the partial result of each piece of a long row, for each head."""
    pieces = plan.by_query.indices.shape[-1] // _PIECE_ENTRIES
    width = inputs.key.shape[-1] + inputs.value.shape[-1]
    heads = math.prod(lse.shape[:-2]) * lse.shape[-1]
    return int(heads * pieces * width * lse.dtype.itemsize // 4)


def _cuda_tile_results(gradients: Inputs) -> tuple[Any, ...]:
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


class _Call:
    def __init__(
        self, platform: str, options: Options, inputs: Inputs, structure: Structure
    ) -> None:
        if platform == "cuda":
            extensions.require_cuda_kernels()
        self.plan = structure.plan.choose(platform, inputs.query.dtype)
        self._kernels = options.cuda_kernels if platform == "cuda" else options.cpu_kernels
        self._options, self._inputs, self._key_bits = options, inputs, structure.key_bits

    def __call__(self, direction: str, results: Any, *more: jax.Array) -> Any:
        rank = self._inputs.query.ndim - 3
        no_key_bits = np.zeros((1,) * rank + (0, WORDS_PER_ROW), np.uint32)
        lists = _broadcast_together(self.plan.by_query, rank + 1)
        if direction == "backward":
            by_key = self.plan.by_key or transpose(RowLists(*lists), self._inputs.key.shape[-3])
            lists += _broadcast_together(by_key, rank + 1)
        engine = "tile" if isinstance(self.plan, TilePlan) else "row"
        # Exported programs hold these names: a change to the operands takes a new version.
        return jax.ffi.ffi_call(f"jsa_{engine}_{direction}_v1", tuple(results))(
            *self._inputs,
            no_key_bits if self._key_bits is None else self._key_bits,
            *lists,
            *more,
            scale=np.float64(self._options.scale),
            is_causal=self._options.is_causal,
            allow_tf32=self._options.precision != jax.lax.Precision.HIGHEST,
            kernels=self._kernels,
        )


def _broadcast_together(lists: tuple[jax.Array, ...], rank: int) -> list[jax.Array]:
    """Kernels index all of a plan's arrays alike, though vmap may have mapped only some."""
    leading = np.broadcast_shapes(*(leaf.shape[:rank] for leaf in lists))
    return [jnp.broadcast_to(leaf, leading + leaf.shape[rank:]) for leaf in lists]
