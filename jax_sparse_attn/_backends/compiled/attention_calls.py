"""Attention on the compiled kernels: shapes their operands, and finishes their results."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..._scores import derivatives
from ..._scores.program import Program
from ..call import Call
from ..merging import by_head, merge_parts, merge_stacked, sink_weights
from ..operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    gradient_types,
    lowest,
    output_types,
    sum_head_groups,
    sum_to_type,
    tangent_types,
    widened_to,
    without_excluded_keys,
)
from ..plain import xla
from ..route import Route, route
from .call_operands import pad_rows
from .in_parts import PartRunner
from .table_gradients import TableGradients

Array = jax.Array


def forward(platform: str, options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    chosen = route(Call.of(platform, "forward", options, inputs, structure))
    runner, group, rank = (
        PartRunner(chosen, axes=(0, 0, 0)),
        chosen.call.group,
        inputs.query.ndim - 3,
    )
    # A kernel takes a head's sink once for each row that it starts.
    is_late = chosen.packs_heads or chosen.splits > 1 or runner.spill(0) or runner.starts_empty
    sinks = by_head(inputs.sinks) if is_late and inputs.sinks is not None else None
    padded = _padded(chosen, inputs if sinks is None else inputs._replace(sinks=None))
    types: Any = output_types(_for_kernels(chosen), padded, structure, inputs)
    if chosen.packs_heads:
        rows = chosen.call.queries * group, chosen.call.key_heads
        types = [x.update(shape=(*x.shape[:rank], *rows, *x.shape[rank + 2 :])) for x in types]
    program = _forward_program(chosen.call, structure)
    empty = 0, *[lowest(types[1])] * 2
    results, _ = runner.run(program, padded, structure, (), types, empty)
    out, *statistics = runner.fold(0, results, rank, lambda x: merge_stacked(Outputs(*x)))

    if chosen.packs_heads:
        out = _heads_from_rows(out, group)
        statistics = [_heads_from_rows(x[..., None], group)[..., 0] for x in statistics]
    outputs = Outputs(out[..., : chosen.call.value_width], *statistics)
    if chosen.splits > 1:
        return merge_stacked(Outputs(*(jnp.moveaxis(x, rank, 0) for x in outputs)), sinks)
    return outputs if sinks is None else merge_parts([outputs], sinks)


def tangent(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_inputs: Inputs,
) -> Outputs:
    point = options, inputs, structure, outputs, d_inputs
    chosen = route(Call.of(platform, "tangent", *point))
    if not chosen.is_compiled:
        return xla.tangent(partial(forward, platform), *point)
    pairs = zip(inputs[:3], d_inputs[:3], strict=True)
    query, key, value = (jnp.zeros_like(x) if dx is None else dx for x, dx in pairs)
    padded, d_padded = (
        _padded(chosen, without_excluded_keys(x, structure))
        for x in (inputs._replace(sinks=None), Inputs(query, key, value))
    )
    more = pad_rows(outputs.out), *outputs[1:], *d_padded[:3]
    # The tables' tangents follow the tables.
    count = len(inputs.tables)
    numbers = tuple((n, count + n) for n, x in enumerate(d_inputs.tables) if x is not None)
    program = options.program and derivatives.with_tangent(options.program, numbers)
    runner = PartRunner(chosen, axes=(0, 0))
    types = tangent_types(_for_kernels(chosen), padded, structure, more)[:2]

    def run(program: Program | None, *further: Array) -> list[Array]:
        given = padded._replace(tables=(*inputs.tables, *d_inputs.tables, *further))
        results, _ = runner.run(program, given, structure, more, types)
        return runner.fold(0, results, inputs.query.ndim - 3, _add_copies)

    d_out, d_lse = run(program)
    d_sinks = None if d_inputs.sinks is None else by_head(d_inputs.sinks)
    if program is not None and numbers:
        # Kernels round the logits' tangent, and a table's may have a mean far above its spread, as
        # a gate's has. So they run again, with that mean taken from every logit and sink.
        mean = d_lse
        d_out, rest = run(derivatives.less_row_means(program, 2 * count), mean.mT[..., None])
        d_lse, d_sinks = mean + rest, -mean if d_sinks is None else d_sinks - mean
    d_out = d_out[..., : chosen.call.value_width]
    if inputs.sinks is not None and d_sinks is not None:
        change = sink_weights(inputs.sinks, outputs) * d_sinks
        d_out, d_lse = d_out - change[..., None] * outputs.out, d_lse + change
    like = tangent_types(*point)[:2]
    return Outputs(
        *(
            jnp.broadcast_to(x, y.shape).astype(y.dtype)
            for x, y in zip((d_out, d_lse), like, strict=True)
        )
    )


def backward(
    chosen: Route, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    """All but the sinks' gradient."""
    wanted = gradient_types(chosen.call.options, inputs, structure, outputs, d_outputs)
    runner = PartRunner(chosen, axes=(0, 1, 1))
    tables = TableGradients.of(chosen.call.options, inputs, wanted)
    gradients, sums = _run_backward(chosen, tables, inputs, structure, outputs, d_outputs)
    rank = inputs.query.ndim - 3
    gradients = runner.fold(0, gradients[:1], rank, _add_copies) + runner.fold(
        1, gradients[1:3], rank, _add_copies
    )
    widths = chosen.call.width, chosen.call.width, chosen.call.value_width
    query, key, value = (
        widened_to(sum_head_groups(gradient[..., :width], like), like)
        for gradient, like, width in zip(gradients, inputs[:3], widths, strict=True)
    )
    return Inputs(query, key, value, jax.tree.map(sum_to_type, sums, wanted.tables))


def row_sums(chosen: Route, inputs: Inputs, structure: Structure, *outputs: Outputs) -> Array:
    """Of the logits' gradient as `backward` forms it, `[..., T, N]`."""
    options = chosen.call.options
    like = tangent_types(options, inputs, structure, outputs).log_sum
    tables = TableGradients.of_row_sums(options, like)
    _, (sums,) = _run_backward(chosen, tables, inputs, structure, *outputs)
    transposed: Array = sums[..., 0].mT
    return transposed


def _run_backward(
    chosen: Route,
    tables: TableGradients,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> tuple[list[Array], tuple[Any, ...]]:
    """The gradients as the kernels leave them, and those of the tables."""
    options, on_tiles = chosen.call.options, chosen.blocks is None
    padded = _padded(chosen, without_excluded_keys(inputs, structure) if on_tiles else inputs)
    pad = pad_rows if chosen.call.platform == "cuda" else lambda x: x
    more = pad(outputs.out), *outputs[1:], pad(d_outputs.out), d_outputs.log_sum
    query, *by_key = gradient_types(options, padded, structure, more)[:3]
    types, splits = [query], chosen.group_splits
    for x, width in zip(by_key, (query.shape[-1], chosen.value_width), strict=True):
        shape = (*x.shape[:-2], x.shape[-2] * splits, width)
        types.append(jax.ShapeDtypeStruct(shape, chosen.key_gradient_dtype))
    if not on_tiles:  # The pass by query leaves four numbers a query for the pass by key.
        types.append(jax.ShapeDtypeStruct((*query.shape[:-1], 4), accumulator_dtype(query.dtype)))
    runner = PartRunner(chosen, axes=(0, 1, 1, 0)[: len(types)])
    gradients, sums = runner.run(tables.program, padded, structure, more, types, sums=tables.types)
    return gradients, tables.finish(sums)


def _forward_program(call: Call, structure: Structure) -> Program | None:
    """None if the installed kernels will do."""
    plain = Program.identity(accumulator_dtype(call.dtype))
    program = derivatives.without_rules(call.options.program or plain)
    if call.options.takes_maximum and call.platform == "cuda":  # The CPU's kernels always do.
        program = replace(program, takes_maximum=True)
    return None if program == plain and structure.scale is None else program


def _for_kernels(chosen: Route) -> Options:
    return replace(chosen.call.options, value_size=chosen.value_width)


def _padded(chosen: Route, inputs: Inputs) -> Inputs:
    if chosen.call.key_repeats > 1:
        key, value = (jnp.repeat(x, chosen.call.key_repeats, axis=-2) for x in inputs[1:3])
        inputs = inputs._replace(key=key, value=value)
    if chosen.call.platform != "cuda":
        return inputs
    return Inputs._make((*map(pad_rows, inputs[:3]), *inputs[3:]))


def _add_copies(stacks: list[Array]) -> list[Array]:
    return [x.sum(axis=0, dtype=accumulator_dtype(x.dtype)) for x in stacks]


def _heads_from_rows(x: Array, group: int) -> Array:
    *batch, rows, key_heads, width = x.shape
    grouped = x.reshape(*batch, rows // group, group, key_heads, width).swapaxes(-2, -3)
    return grouped.reshape(*batch, rows // group, key_heads * group, width)
