"""Forward mode on the compiled kernels: of attention, and of its backward pass."""

from functools import partial

import jax
import jax.numpy as jnp

from ..._scores import derivatives
from ..._scores.program import Program
from ..call import Call
from ..gradient_shapes import sum_to_sinks
from ..merging import by_head, sink_weights
from ..operands import Inputs, Options, Outputs, Structure
from ..result_types import accumulator_dtype, gradient_types, tangent_types
from ..route import Route, route
from .attention_calls import (
    add_copies,
    for_kernels,
    forward_by,
    gradients,
    padded_for_derivative,
    with_padded_rows,
)
from .kernel_call import Derivative
from .subplan_calls import SubplanRunner
from .table_gradients import TableGradients

Array = jax.Array


def tangent(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    direction: Inputs,
) -> Outputs:
    trees = inputs, structure, outputs, direction
    chosen = route(Call.of(platform, "tangent", options, *trees))
    if chosen.renews:
        outputs = forward_by(chosen.for_pass("forward"), inputs, structure)
    d_outputs, _ = _unrounded(chosen, inputs, structure, outputs, direction)
    pairs = zip(d_outputs[:2], tangent_types(options, *trees), strict=False)
    return Outputs(*(jnp.broadcast_to(x, like.shape).astype(like.dtype) for x, like in pairs))


def second_order(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
    direction: Inputs,
) -> Inputs:
    """The backward pass's tangent. Row sums come from a tangent call; XLA reuses the user's own."""
    point = inputs, structure, outputs
    ahead = route(Call.of(platform, "tangent", options, *point, direction))
    chosen = route(Call.of(platform, "second_order", options, *point, d_outputs, direction))
    if chosen.renews:
        ahead = chosen.for_pass("tangent")
        outputs = forward_by(chosen.for_pass("forward"), inputs, structure)
    moved, out = _unrounded(ahead, inputs, structure, outputs, direction)
    d_out = d_outputs.out.astype(out.dtype)
    delta, d_delta = (d_out * out).sum(axis=-1) - d_outputs.log_sum, (d_out * moved.out).sum(-1)
    # As SecondOrder::Column in common/params.h.
    columns = outputs.row_max, outputs.log_sum, delta, moved.log_sum, d_delta
    totals = jnp.stack(jnp.broadcast_arrays(*columns), axis=-1)

    wanted = gradient_types(options, *point, d_outputs, direction)
    differentiate = partial(
        derivatives.with_second_order,
        tangents=_tangent_tables(direction),
        is_transposed=options.is_transposed,
    )
    results = gradients(
        chosen,
        TableGradients.of(chosen.call, inputs, wanted, differentiate),
        inputs,
        structure,
        Derivative(
            (totals, with_padded_rows(chosen, d_outputs.out)),
            _along(chosen, inputs, structure, direction),
        ),
    )
    if wanted.sinks is None:
        return results
    growth = -moved.log_sum if direction.sinks is None else by_head(direction.sinks) - moved.log_sum
    terms = -sink_weights(inputs.sinks, outputs) * (growth * delta + d_delta)
    return results._replace(sinks=sum_to_sinks(terms, wanted))


def _unrounded(
    chosen: Route, inputs: Inputs, structure: Structure, outputs: Outputs, direction: Inputs
) -> tuple[Outputs, Array]:
    """The outputs' tangents, and the output itself, as finely as the kernels have them."""
    options, on_gpu_tiles = chosen.call.options, _is_on_gpu_tiles(chosen)
    wide, moving = accumulator_dtype(chosen.call.dtype), _tangent_tables(direction)
    padded = padded_for_derivative(chosen, inputs, structure)
    along = _along(chosen, inputs, structure, direction)
    saved = with_padded_rows(chosen, outputs.out), *outputs[1:]
    types = [*tangent_types(for_kernels(chosen), padded, structure, outputs, direction)[:2]]
    if not on_gpu_tiles:
        # In 16 bits, these kernels also recompute the output without rounding it.
        types = [x.update(dtype=wide) for x in types + types[:1] * (chosen.call.dtype != wide)]
    runner = SubplanRunner(chosen, axes=(0,) * len(types))

    def run(program: Program | None, *further: Array) -> list[Array]:
        derivative = Derivative(saved, along._replace(tables=(*along.tables, *further)))
        results, _ = runner.run(program, padded._replace(sinks=None), structure, types, derivative)
        return runner.fold(0, results, inputs.query.ndim - 3, add_copies)

    program = options.program and derivatives.with_tangent(options.program, moving)
    (d_out, d_lse, *finer), out = run(program), outputs.out.astype(wide)
    d_sinks = None if direction.sinks is None else by_head(direction.sinks)
    if chosen.rounds_weights and program is not None and moving:
        # Kernels round the logits' tangent, and a table's may have a mean far above its spread, as
        # a gate's has. So they run again, with that mean taken from every logit and sink.
        mean, number = d_lse, 2 * len(inputs.tables)
        d_out, rest = run(derivatives.less_row_means(program, number), mean.mT[..., None])
        d_lse, d_sinks = mean + rest, -mean if d_sinks is None else d_sinks - mean
    d_out, *finer = (x[..., : chosen.call.value_width] for x in (d_out, *finer))
    if finer and not options.is_partial:
        d_out, out = d_out + d_lse[..., None] * (out - finer[0]), finer[0]
    if inputs.sinks is not None and d_sinks is not None:
        change = sink_weights(inputs.sinks, outputs) * d_sinks
        d_out, d_lse = d_out - change[..., None] * out, d_lse + change
    return Outputs(d_out, d_lse), out


def _is_on_gpu_tiles(chosen: Route) -> bool:
    return chosen.call.platform == "cuda" and chosen.blocks is None


def _along(chosen: Route, inputs: Inputs, structure: Structure, direction: Inputs) -> Inputs:
    """The direction as the kernels read it. On a GPU's tiles, they read every tangent."""
    if _is_on_gpu_tiles(chosen):
        pairs = zip(inputs[:3], direction[:3], strict=True)
        dense = (jnp.zeros_like(x) if dx is None else dx for x, dx in pairs)
        direction = Inputs._make((*dense, *direction[3:]))
    return padded_for_derivative(chosen, direction, structure)


def _tangent_tables(direction: Inputs) -> derivatives.Moving:
    count = len(direction.tables)
    return tuple((n, count + n) for n, x in enumerate(direction.tables) if x is not None)
