"""Attention on the compiled kernels: shapes their operands, and finishes their results."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.engines import Plan
from ..._plans.tiles import TilePlan
from ...masks._boxes import TILE
from ..merging import by_head, merge_parts, merge_stacked, sink_weights
from ..operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    batch_shape,
    fits_tensor_cores,
    gradient_types,
    runs_on_tiles,
    sum_head_groups,
    sum_to_type,
    tangent_types,
    without_excluded_keys,
)
from ..plain import xla
from .buffers import ByToken, Scratch
from .call_operands import pad_rows
from .gathering import Gathering, gathering
from .kernel_call import KernelCall
from .kernel_problem import KernelProblem

_TENSOR_CORE_HEAD_SIZES = (32, 64, 128, 256)
# Room for the counter from which thread blocks draw work, keeping what follows aligned.
_COUNTER_WORDS = 64
# About two work items for each multiprocessor of a large GPU.
_ENOUGH_WORK_ITEMS = 256
# In tiles.
_SHORTEST_PART, _AMPLE_PART = 4, 32
# With more keys for each query, copying them costs more than gathering the queries could.
_MOST_KEYS_COPIED = 8


def forward(platform: str, options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    gathers = gathering(platform, options, inputs, structure, is_backward=False)
    structure = _gathered(structure, gathers)
    *_, queries, heads, _ = inputs.query.shape
    key_heads, on_tiles = inputs.key.shape[-2], runs_on_tiles(platform, inputs, structure)
    group, inputs = heads // key_heads, _with_keys_for_each_device(options.devices, inputs)
    packs = on_tiles and group > 1 and queries * group <= TILE and inputs.key.shape[-2] == key_heads
    packs &= inputs.slopes is None and inputs.sparse_bias is None
    items = math.prod(batch_shape(inputs, structure)) * (key_heads if packs else heads)
    parts = (
        _count_parts(
            -(-items // options.devices) * -(-queries // TILE), inputs, structure.plan.tiles
        )
        if on_tiles and platform == "cuda" and not options.is_differentiated
        else 1
    )

    late_sinks = inputs.sinks if packs or parts > 1 else None
    padded = _padded(platform, inputs if late_sinks is None else inputs._replace(sinks=None))
    problem = KernelProblem.of(platform, options, padded, structure, by_row=packs)
    call = KernelCall(
        platform,
        "forward",
        problem.with_heads_as_rows() if packs else problem,
        parts=parts,
        gathers=gathers,
    )
    results: list[Any] = [*map(ByToken, call.output_types)]
    if platform == "cuda":
        results.append(_workspace(0) if on_tiles else call.piece_scratch())
    out, *statistics = call(*results)

    if packs:
        out = _heads_from_rows(out, group)
        statistics = [_heads_from_rows(x[..., None], group)[..., 0] for x in statistics]
    outputs = Outputs(out[..., : inputs.value.shape[-1]], *statistics)
    sinks = None if late_sinks is None else by_head(late_sinks)
    if parts > 1:
        axis = inputs.query.ndim - 3
        return merge_stacked(Outputs(*(jnp.moveaxis(x, axis, 0) for x in outputs)), sinks)
    return outputs if sinks is None else merge_parts([outputs], sinks)


def tangent(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_inputs: Inputs,
) -> Outputs:
    """A kernel for 16-bit tiles with no bias and constant slopes, and plain XLA for the rest."""
    has_kernel = fits_tensor_cores(platform, inputs) and runs_on_tiles(platform, inputs, structure)
    if not has_kernel or jax.tree.leaves((inputs.bias, inputs.sparse_bias, d_inputs.slopes)):
        return xla.tangent(
            partial(forward, platform), options, inputs, structure, outputs, d_inputs
        )
    pairs = zip(inputs[:3], d_inputs, strict=False)
    moving = Inputs(*(jnp.zeros_like(x) if dx is None else dx for x, dx in pairs))
    padded, d_padded = (
        _padded(
            platform,
            _with_keys_for_each_device(options.devices, without_excluded_keys(x, structure)),
        )
        for x in (inputs, moving)
    )
    more = pad_rows(outputs.out), *outputs[1:], *d_padded[:3]
    call = KernelCall(
        platform, "tangent", KernelProblem.of(platform, options, padded, structure), *more
    )
    d_out, d_lse = call(*map(ByToken, call.output_types[:2]), _workspace(0))
    d_out = d_out[..., : inputs.value.shape[-1]]
    if d_inputs.sinks is not None:
        change = sink_weights(inputs.sinks, outputs) * by_head(d_inputs.sinks)
        d_out, d_lse = d_out - change[..., None] * outputs.out, d_lse + change
    like = tangent_types(options, inputs, structure, outputs, d_inputs)[:2]
    return Outputs(
        *(
            jnp.broadcast_to(x, y.shape).astype(y.dtype)
            for x, y in zip((d_out, d_lse), like, strict=True)
        )
    )


def backward(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Inputs:
    """All but the sinks' gradient."""
    wanted = gradient_types(options, inputs, structure, outputs, d_outputs)
    sums = _sum_types(options, inputs, wanted)
    named = {f"d_{name}": x for name, x in sums.items()}
    gradients, tables = _run_backward(
        named, platform, options, inputs, structure, outputs, d_outputs
    )
    query, key, value = (
        sum_head_groups(gradient[..., : like.shape[-1]], like)
        for gradient, like in zip(gradients, inputs[:3], strict=True)
    )
    others = zip(sums, tables, strict=True)
    return Inputs(
        query, key, value, **{name: sum_to_type(x, getattr(wanted, name)) for name, x in others}
    )


def row_sums(
    platform: str, options: Options, inputs: Inputs, structure: Structure, *outputs: Outputs
) -> jax.Array:
    """Of the logits' gradient as `backward` forms it, `[..., T, N]`."""
    like = tangent_types(options, inputs, structure, outputs).log_sum
    table = like.update(shape=(*like.shape[:-2], like.shape[-1], like.shape[-2], 1))
    _, (sums,) = _run_backward({"row_sums": table}, platform, options, inputs, structure, *outputs)
    return sums[..., 0].mT


def _run_backward(
    sums: dict[str, jax.ShapeDtypeStruct],
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The three gradients as the kernels leave them, and the optional results in `sums`."""
    gathers = gathering(platform, options, inputs, structure, is_backward=True)
    structure = _gathered(structure, gathers)
    on_tiles = runs_on_tiles(platform, inputs, structure)
    cleaned = without_excluded_keys(inputs, structure) if on_tiles else inputs
    padded = _padded(platform, _with_keys_for_each_device(options.devices, cleaned))
    pad = pad_rows if platform == "cuda" else lambda x: x
    more = pad(outputs.out), *outputs[1:], pad(d_outputs.out), d_outputs.log_sum
    call = KernelCall(
        platform,
        "backward",
        KernelProblem.of(platform, options, padded, structure),
        *more,
        gathers=gathers,
        sums_rows="d_slopes" in sums or "row_sums" in sums,
    )

    rows = call.output_types.log_sum
    results: tuple[Any, ...] = gradient_types(options, padded, structure, more)[:3]
    last: tuple[Any, ...] = ()
    if not on_tiles:
        # The pass by query leaves four numbers a query for the pass by key.
        results += (jax.ShapeDtypeStruct((*rows.shape, 4), rows.dtype),)
        last = (call.piece_scratch(),) if platform == "cuda" else ()
    elif platform == "cuda":
        results, last = _cuda_tile_results(options.devices, *results)
    arrays = call(*map(ByToken, results), *sums.values(), *last, optional_results=list(sums))
    return arrays[:3], arrays[len(results) :]


def _gathered(structure: Structure, gathers: Gathering | None) -> Structure:
    return structure if gathers is None else structure._replace(plan=Plan(None, gathers.rows))


def _padded(platform: str, inputs: Inputs) -> Inputs:
    return Inputs._make((*map(pad_rows, inputs[:3]), *inputs[3:])) if platform == "cuda" else inputs


def _with_keys_for_each_device(devices: int, inputs: Inputs) -> Inputs:
    """Repeats the key heads, in case XLA splits the query heads into more parts than those."""
    (queries, heads), (keys, key_heads) = inputs.query.shape[-3:-1], inputs.key.shape[-3:-1]
    times = math.lcm(key_heads, math.gcd(heads, devices)) // key_heads
    if times == 1 or keys > _MOST_KEYS_COPIED * queries:
        return inputs
    key, value = (jnp.repeat(x, times, axis=-2) for x in (inputs.key, inputs.value))
    return inputs._replace(key=key, value=value)


def _count_parts(work_items: int, inputs: Inputs, plan: TilePlan | None) -> int:
    """Into how many interleaved parts the keys go, where the queries alone would not fill a GPU.

    One item for each multiprocessor is quickest for short lines. Long ones get more, which evens
    out caches of different lengths.
    """
    tiles = -(-inputs.key.shape[-3] // TILE)
    tiles = tiles if plan is None else min(tiles, plan.longest)
    one_each = _ENOUGH_WORK_ITEMS // 2 // work_items
    if one_each < 2:
        return 1
    most = min(max(one_each, min(4 * one_each, tiles // _AMPLE_PART)), tiles // _SHORTEST_PART)
    return 1 << max(most, 1).bit_length() - 1


def _heads_from_rows(x: jax.Array, group: int) -> jax.Array:
    *batch, rows, key_heads, width = x.shape
    grouped = x.reshape(*batch, rows // group, group, key_heads, width).swapaxes(-2, -3)
    return grouped.reshape(*batch, rows // group, key_heads * group, width)


def _sum_types(options: Options, inputs: Inputs, wanted: Inputs) -> dict[str, jax.ShapeDtypeStruct]:
    """Where kernels add up the gradients of the scores' terms, with atomics.

    For reproducible results every pair gets a place of its own, and XLA adds those up.
    """
    *batch, queries, heads, _ = wanted.query.shape
    shapes = {}
    for name, whole in (
        ("bias", (queries, inputs.key.shape[-3])),
        ("sparse_bias", np.shape(inputs.sparse_bias)[-2:]),
        ("slopes", (queries, 1)),
    ):
        if (like := getattr(wanted, name)) is not None:
            apart = options.reproducible or name == "slopes"
            shapes[name] = (*batch, heads, *whole) if apart else like.shape
    dtype = accumulator_dtype(inputs.query.dtype)
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def _cuda_tile_results(
    devices: int, query: Any, key: Any, value: Any
) -> tuple[tuple[Any, ...], tuple[Any]]:
    *batch, length, heads, width = query.shape
    key_length, key_heads = key.shape[-3:-1]

    # A thread block adds up the query heads that share its keys. Where that leaves the GPU short
    # of work, the groups are cut into pieces, which are added up afterwards.
    group = heads // key_heads
    work_items = -(-math.prod(batch) * key_heads // devices) * -(-key_length // TILE)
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
    return (query, key, value), (_workspace(rows * words),)


def _workspace(words: int) -> Scratch:
    return Scratch(words, np.uint32, fixed=_COUNTER_WORDS)
