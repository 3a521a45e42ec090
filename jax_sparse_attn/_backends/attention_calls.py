"""The custom calls for attention. `common/attention_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._plans.rows import RowPlan
from .._plans.tiles import TilePlan
from ..masks._boxes import TILE
from .buffers import ByToken, Grid, Scratch
from .call_operands import broadcast_together, count_pieces, pad_rows, row_operands, scratch
from .custom_call import custom_call
from .kernel_problem import KernelProblem
from .operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    batch_shape,
    gradient_types,
    output_types,
    runs_on_tiles,
    sum_head_groups,
    sum_to_type,
    without_excluded_keys,
)
from .parts import by_head, merge_parts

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
    call = _Call(platform, problem.with_heads_as_rows() if packs else problem, parts=parts)
    results: list[Any] = [*map(ByToken, call.output_types)]
    if platform == "cuda":
        results.append(_workspace(0) if on_tiles else call.piece_scratch())
    out, lse = call(*results)

    if packs:
        out, lse = (_heads_from_rows(x, group) for x in (out, lse[..., None]))
        lse = lse[..., 0]
    out = out[..., : inputs.value.shape[-1]]
    if parts == 1 and late_sinks is None:
        return Outputs(out, lse)
    axis = inputs.query.ndim - 3
    outs, lses = (x[None] if parts == 1 else jnp.moveaxis(x, axis, 0) for x in (out, lse))
    return merge_parts(outs, lses, None if late_sinks is None else by_head(late_sinks))


def backward(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Inputs:
    """All but the sinks' gradient."""
    on_tiles = runs_on_tiles(platform, inputs, structure)
    wanted = gradient_types(options, inputs, structure, outputs, d_outputs)
    cleaned = without_excluded_keys(inputs, structure) if on_tiles else inputs
    padded = _padded(platform, _with_keys_for_each_device(options.devices, cleaned))
    pad = pad_rows if platform == "cuda" else lambda x: x
    more = pad(outputs.out), outputs.lse, pad(d_outputs.out), d_outputs.lse
    call = _Call(platform, KernelProblem.of(platform, options, padded, structure), *more)

    lse = call.output_types.lse
    results: tuple[Any, ...] = gradient_types(options, padded, structure, more)[:3]
    last: tuple[Any, ...] = ()
    if not on_tiles:
        # The pass by query leaves two numbers a query for the pass by key.
        results += (jax.ShapeDtypeStruct((*lse.shape, 2), lse.dtype),)
        last = (call.piece_scratch(),) if platform == "cuda" else ()
    elif platform == "cuda":
        results, last = _cuda_tile_results(options.devices, *results)
    sums = _sum_types(options, inputs, wanted, lse.shape[:-2])
    names = [f"d_{name}" for name in sums]
    arrays = call(*map(ByToken, results), *sums.values(), *last, optional_results=names)

    query, key, value = (
        sum_head_groups(gradient[..., : like.shape[-1]], like)
        for gradient, like in zip(arrays, inputs[:3], strict=False)
    )
    others = zip(sums, arrays[len(results) :], strict=True)
    return Inputs(
        query, key, value, **{name: sum_to_type(x, getattr(wanted, name)) for name, x in others}
    )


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


def _sum_types(
    options: Options, inputs: Inputs, wanted: Inputs, batch: tuple[int, ...]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Where kernels add up the gradients of the scores' terms, with atomics.

    For reproducible results every pair gets a place of its own, and XLA adds those up.
    """
    queries, heads = inputs.query.shape[-3:-1]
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


class _Call:
    """`more` makes it a backward call. With `parts`, the results have that as a last batch axis."""

    def __init__(self, platform: str, problem: KernelProblem, *more: Any, parts: int = 1) -> None:
        self._platform, self._problem, self._more, self._parts = platform, problem, more, parts
        self._rank = problem.inputs.query.ndim - 3
        self.output_types = output_types(problem.options, problem.inputs, problem.structure, more)
        *batch, _, heads = self.output_types.lse.shape
        devices, key_heads = problem.options.devices, problem.inputs.key.shape[-2]
        self._grid = Grid(devices, tuple(batch), key_heads, whole_axes=int(parts > 1))
        if parts > 1:
            shapes = ((*batch, parts, *x.shape[self._rank :]) for x in self.output_types)
            self.output_types = Outputs(
                *(x.update(shape=s) for x, s in zip(self.output_types, shapes, strict=True))
            )
        self._heads, self._pieces = math.prod(batch) * heads, (0, 0)
        if isinstance(problem.plan, RowPlan):
            self._pieces = count_pieces(problem.plan, self._heads, devices)
            if problem.options.reproducible and problem.inputs.slopes is not None:
                self._pieces = 0, self._pieces[1]  # Pieces would add to one slope in any order.

    def piece_scratch(self) -> Scratch:
        """Room for the partial sums of long lines."""
        inputs, plan = self._problem.inputs, self._problem.plan
        assert isinstance(plan, RowPlan)
        sides = [count * side for count, side in zip(self._pieces, plan.block, strict=True)]
        width = inputs.key.shape[-1] + inputs.value.shape[-1]
        pieces = max(sides) if self._more else sides[0]
        return scratch(self._heads * pieces * width, inputs.query.dtype)

    def __call__(self, *results: Any, optional_results: Any = ()) -> Any:
        problem, options, plan = self._problem, self._problem.options, self._problem.plan
        kernels, tables = options.kernels(self._platform), problem.tables(bool(self._more))
        lists = []
        for by_key in (False, True) if self._more else (False,):
            if isinstance(plan, RowPlan):
                lists += row_operands(self._platform, options.devices, plan, by_key)
            else:
                lists += broadcast_together(
                    plan.by_key if by_key else plan.by_query, self._rank + 1
                )
        dense, more = map(ByToken, problem.inputs[:3]), map(ByToken, self._more)
        operands = [*dense, *lists, *more, *tables.values()]
        if self._parts > 1:
            operands = jax.tree.map(lambda x: jax.lax.expand_dims(x, [self._rank]), operands)

        stored = problem.structure.plan.rows
        sizes = {
            "plan_rows": stored.shape[0] if stored else 0,
            "block_queries": stored.block[0] if stored else 1,
            "block_keys": stored.block[1] if stored else 1,
            "query_pieces": self._pieces[0],
            "key_pieces": self._pieces[1],
            "parts": self._parts,
        }
        shifts = [side.bit_length() - 1 for matrix in problem.matrices for side in matrix.block]
        engine = "row" if isinstance(plan, RowPlan) else "tile"
        direction = "backward" if self._more else "forward"
        return custom_call(
            f"{engine}_{direction}",
            self._grid,
            operands,
            results,
            scale=np.float64(options.scale),
            softcap=np.float64(options.softcap),
            dropout_rate=np.float64(options.dropout_rate),
            is_causal=options.is_causal,
            has_key_mask=problem.structure.cuts.key_mask is not None,
            allow_tf32=options.precision != jax.lax.Precision.HIGHEST,
            reproducible=options.reproducible,
            **{name: np.int32(size) for name, size in sizes.items()},
            shifts=np.array(shifts, np.int32),
            operands="".join(f"{name} " for name in tables),
            results="".join(f"{name} " for name in optional_results),
            kernels=kernels,
        )
