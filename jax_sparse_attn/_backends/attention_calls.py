"""The custom calls for attention. `common/attention_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import numpy as np

from .._plans.rows import RowPlan
from .._plans.tiles import WORDS_PER_ROW
from ..masks._boxes import TILE
from .call_operands import broadcast_together, count_pieces, pad_rows, row_operands, scratch
from .operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    batch_shape,
    chosen_plan,
    gradient_types,
    output_types,
    sum_head_groups,
)

_TENSOR_CORE_HEAD_SIZES = (32, 64, 128, 256)
# Room for the counter from which thread blocks draw work, keeping what follows aligned.
_COUNTER_WORDS = 64
# About two work items for each multiprocessor of a large GPU.
_ENOUGH_WORK_ITEMS = 256


def forward(platform: str, options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    if platform == "cpu":
        return Outputs(
            *_Call(platform, options, inputs, structure)(*output_types(inputs, structure))
        )
    padded = Inputs(*map(pad_rows, inputs))
    call = _Call(platform, options, padded, structure)
    workspace = call.piece_scratch() if isinstance(call.plan, RowPlan) else _workspace(0)
    out, lse, _ = call(*output_types(padded, structure), workspace)
    return Outputs(out[..., : inputs.value.shape[-1]], lse)


def backward(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Inputs:
    pad = pad_rows if platform == "cuda" else lambda x: x
    padded = Inputs(*map(pad, inputs))
    more = pad(outputs.out), outputs.lse, pad(d_outputs.out), d_outputs.lse
    call = _Call(platform, options, padded, structure, *more)
    gradients = gradient_types(padded, structure, more)
    results: tuple[Any, ...] = gradients
    if isinstance(call.plan, RowPlan):
        results += (_totals_type(padded, structure, more),)
        results += (call.piece_scratch(),) if platform == "cuda" else ()
    elif platform == "cuda":
        results = _cuda_tile_results(gradients)
    return Inputs(
        *(
            sum_head_groups(gradient[..., : like.shape[-1]], like)
            for gradient, like in zip(call(*results), inputs, strict=False)
        )
    )


def _totals_type(inputs: Inputs, *others: Any) -> jax.ShapeDtypeStruct:
    """Scratch in which the pass by query leaves two numbers a query for the pass by key."""
    lse = output_types(inputs, *others).lse
    return jax.ShapeDtypeStruct((*lse.shape, 2), lse.dtype)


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


class _Call:
    def __init__(
        self, platform: str, options: Options, inputs: Inputs, structure: Structure, *more: Any
    ) -> None:
        self.plan = chosen_plan(platform, inputs, structure)
        self._platform, self._options = platform, options
        self._inputs, self._key_bits, self._more = inputs, structure.key_bits, more
        self._heads = math.prod(batch_shape(inputs, structure, more)) * inputs.query.shape[-2]
        self._block, self._pieces = (1, 1), (0, 0)
        if isinstance(self.plan, RowPlan):
            self._block, self._pieces = self.plan.block, count_pieces(self.plan, self._heads)

    def piece_scratch(self) -> jax.ShapeDtypeStruct:
        """Room for the partial sums of long lines."""
        sides = [count * side for count, side in zip(self._pieces, self._block, strict=True)]
        width = self._inputs.key.shape[-1] + self._inputs.value.shape[-1]
        pieces = max(sides) if self._more else sides[0]
        return scratch(self._heads * pieces * width, self._inputs.query.dtype)

    def __call__(self, *results: jax.ShapeDtypeStruct) -> Any:
        rank, kernels = self._inputs.query.ndim - 3, self._options.kernels(self._platform)
        no_key_bits = np.zeros((1,) * rank + (0, WORDS_PER_ROW), np.uint32)
        lists = []
        for by_key in (False, True) if self._more else (False,):
            if isinstance(self.plan, RowPlan):
                lists += row_operands(self._platform, self.plan, by_key)
            else:
                tiles = self.plan.by_key if by_key else self.plan.by_query
                lists += broadcast_together(tiles, rank + 1)
        engine = "row" if isinstance(self.plan, RowPlan) else "tile"
        direction = "backward" if self._more else "forward"
        # Exported programs hold these names: a change to the operands takes a new version.
        return jax.ffi.ffi_call(f"jsa_{engine}_{direction}_v1", results)(
            *self._inputs,
            no_key_bits if self._key_bits is None else self._key_bits,
            *lists,
            *self._more,
            scale=np.float64(self._options.scale),
            is_causal=self._options.is_causal,
            allow_tf32=self._options.precision != jax.lax.Precision.HIGHEST,
            block_queries=np.int32(self._block[0]),
            block_keys=np.int32(self._block[1]),
            query_pieces=np.int32(self._pieces[0]),
            key_pieces=np.int32(self._pieces[1]),
            kernels=kernels,
        )
