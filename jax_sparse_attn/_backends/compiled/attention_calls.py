"""Attention and its gradients on the compiled kernels: their operands, and their results."""

from dataclasses import replace
from typing import Any

import jax

from ..._scores import derivatives
from ..._scores.program import Program
from ..call import Call
from ..gradient_shapes import sum_head_groups, sum_to_type, widened_to
from ..merging import by_head, delta, merge_stacked, merge_states
from ..operands import Inputs, Options, Outputs, Structure, lowest, without_excluded_keys
from ..result_types import accumulator_dtype, gradient_types, output_types, tangent_types
from ..route import Route, route
from .call_operands import pad_to
from .kernel_call import Derivative
from .subplan_calls import SubplanRunner
from .table_gradients import TableGradients

Array = jax.Array


def forward(platform: str, options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    chosen = route(Call.of(platform, "forward", options, inputs, structure))
    return forward_by(chosen, inputs, structure)


def forward_by(chosen: Route, inputs: Inputs, structure: Structure) -> Outputs:
    runner, group, rank = (
        SubplanRunner(chosen, axes=(0, 0, 0)),
        chosen.call.group,
        inputs.query.ndim - 3,
    )
    # A kernel adds a head's sink to each row that it starts. Unless it starts each query exactly
    # once, as a row of its own head, the sinks are merged afterwards.
    is_late = chosen.packs_heads or runner.spill(0) or runner.starts_empty
    sinks = by_head(inputs.sinks) if is_late and inputs.sinks is not None else None
    padded = _padded(chosen, inputs if sinks is None else inputs._replace(sinks=None))
    types: Any = output_types(for_kernels(chosen), padded, structure, inputs)
    if chosen.packs_heads:
        rows = chosen.call.queries * group, chosen.call.key_heads
        types = [x.update(shape=(*x.shape[:rank], *rows, *x.shape[rank + 2 :])) for x in types]
    program = _forward_program(chosen.call, structure)
    empty = 0, *[lowest(types[1])] * 2
    results, _ = runner.run(program, padded, structure, types, Derivative(), empty)
    out, *statistics = runner.fold(0, results, rank, lambda x: merge_stacked(Outputs(*x)))

    if chosen.packs_heads:
        out = _heads_from_rows(out, group)
        statistics = [_heads_from_rows(x[..., None], group)[..., 0] for x in statistics]
    outputs = Outputs(out[..., : chosen.call.value_width], *statistics)
    return outputs if sinks is None else merge_states([outputs], sinks)


def backward(
    chosen: Route, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    """Every gradient but the sinks'."""
    wanted = gradient_types(chosen.call.options, inputs, structure, outputs, d_outputs)
    tables = TableGradients.of(chosen.call, inputs, wanted)
    return gradients(chosen, tables, inputs, structure, _saved(chosen, outputs, d_outputs))


def row_sums(chosen: Route, inputs: Inputs, structure: Structure, *outputs: Outputs) -> Array:
    """Each query's sum of the logits' gradient, as `backward` forms it: `[..., T, N]`."""
    options = chosen.call.options
    like = tangent_types(options, inputs, structure, outputs).log_sum
    tables = TableGradients.of_row_sums(options, like)
    (sums,) = gradients(chosen, tables, inputs, structure, _saved(chosen, *outputs)).tables
    transposed: Array = sums[..., 0].mT
    return transposed


def gradients(
    chosen: Route,
    tables: TableGradients,
    inputs: Inputs,
    structure: Structure,
    derivative: Derivative,
) -> Inputs:
    """Runs the backward pass, or its tangent."""
    call, rank = chosen.call, inputs.query.ndim - 3
    padded = padded_for_derivative(chosen, inputs, structure)
    query, *by_key = gradient_types(call.options, padded, structure, derivative[:2])[:3]
    types, splits = [query], chosen.group_splits
    for x, width in zip(by_key, (query.shape[-1], chosen.value_width), strict=True):
        shape = (*x.shape[:-2], x.shape[-2] * splits, width)
        types.append(jax.ShapeDtypeStruct(shape, chosen.key_gradient_dtype))
    if chosen.blocks is not None and call.direction == "backward":
        # The pass by query leaves four numbers a query for the pass by key.
        types.append(jax.ShapeDtypeStruct((*query.shape[:-1], 4), accumulator_dtype(query.dtype)))
    runner = SubplanRunner(chosen, axes=(0, 1, 1, 0)[: len(types)])
    derivative = derivative._replace(sums=tables.types, edge_results=tables.edge_results)
    results, sums = runner.run(tables.program, padded, structure, types, derivative)

    results = [
        *runner.fold(0, results[:1], rank, add_copies),
        *runner.fold(1, results[1:3], rank, add_copies),
    ]
    widths = call.width, call.width, call.value_width
    query, key, value = (
        widened_to(sum_head_groups(gradient[..., :width], like), like)
        for gradient, like, width in zip(results, inputs[:3], widths, strict=True)
    )
    return Inputs(query, key, value, jax.tree.map(sum_to_type, tables.finish(sums), tables.wanted))


def padded_for_derivative(chosen: Route, inputs: Inputs, structure: Structure) -> Inputs:
    """The inputs, or their tangents, as the derivatives' kernels read them."""
    on_tiles = chosen.blocks is None
    return _padded(chosen, without_excluded_keys(inputs, structure) if on_tiles else inputs)


def _saved(chosen: Route, outputs: Outputs, d_outputs: Outputs) -> Derivative:
    out, d_out = with_padded_rows(chosen, (outputs.out, d_outputs.out))
    d_lse = -delta(outputs, d_outputs) if chosen.shares_delta else d_outputs.log_sum
    return Derivative((out, *outputs[1:], d_out, d_lse))


def _forward_program(call: Call, structure: Structure) -> Program | None:
    """None if the precompiled kernels will do."""
    plain = Program.identity(accumulator_dtype(call.dtype))
    program = derivatives.without_rules(call.options.program or plain)
    if call.options.takes_maximum and call.platform == "cuda":  # The CPU's kernels always do.
        program = replace(program, takes_maximum=True)
    return None if program == plain and structure.scale is None else program


def for_kernels(chosen: Route) -> Options:
    return replace(chosen.call.options, value_size=chosen.value_width)


def _padded(chosen: Route, inputs: Inputs) -> Inputs:
    if chosen.call.key_repeats > 1:
        key, value = jax.tree.map(lambda x: x.repeat(chosen.call.key_repeats, -2), inputs[1:3])
        inputs = inputs._replace(key=key, value=value)
    return Inputs._make((*with_padded_rows(chosen, inputs[:3]), *inputs[3:]))


def with_padded_rows(chosen: Route, arrays: Any) -> Any:
    return jax.tree.map(lambda x: pad_to(x, chosen.call.row_multiple), arrays)


def add_copies(stacks: list[Array]) -> list[Array]:
    return [x.sum(axis=0, dtype=accumulator_dtype(x.dtype)) for x in stacks]


def _heads_from_rows(x: Array, group: int) -> Array:
    *batch, rows, key_heads, width = x.shape
    grouped = x.reshape(*batch, rows // group, group, key_heads, width).swapaxes(-2, -3)
    return grouped.reshape(*batch, rows // group, key_heads * group, width)
