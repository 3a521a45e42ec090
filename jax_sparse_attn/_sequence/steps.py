"""One device's attention over a schedule's steps, and its derivative.

A derivative taken with the final outputs is a plain sum over the steps. So the backward pass
saves nothing from the steps: it fetches each one's keys again.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .._backends.merging import by_head, merge_states, sink_weights
from .._backends.operands import Inputs, Options, Outputs, Structure, lowest
from .._backends.result_types import accumulator_dtype
from .._primitives.attention import as_residuals, forward, tangent
from .delta import drift, needs_correction
from .exchange import Exchange, map_outputs
from .schedule import Schedule

# Steps are unrolled in pairs, so that one step's keys may travel during the other's work.
_STEPS_PER_ROUND = 2


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attend_in_steps(
    options: Options, mesh_axis: str, inputs: Inputs, structure: Structure, schedule: Schedule
) -> Outputs:
    def merge_step(exchange: Exchange, total: Outputs) -> Outputs:
        state = forward(*exchange.operands(options, inputs, structure))
        state = state._replace(out=state.out.astype(total.out.dtype))
        if exchange.step is not schedule.steps[0]:
            state = merge_states([map_outputs(exchange.take_queries, total), state])
        return map_outputs(exchange.put_queries, total, state)

    zeros = _zeros(options, inputs, schedule)
    empty = zeros.log_sum + lowest(zeros.log_sum)
    total = _fold(merge_step, mesh_axis, schedule, Outputs(zeros.out, empty, empty))
    if inputs.sinks is not None:
        total = merge_states([total], by_head(inputs.sinks))
    return total._replace(out=total.out.astype(inputs.query.dtype))


@partial(attend_in_steps.defjvp, symbolic_zeros=True)
def _jvp(options: Options, mesh_axis: str, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
    options = replace(options, is_differentiated=True, is_partial=True)
    inputs, structure, schedule = primals
    outputs = as_residuals(attend_in_steps(options, mesh_axis, *primals))
    zeros = _zeros(options, inputs, schedule)
    d_inputs = jax.tree.map(lambda x: None if type(x) is SymbolicZero else x, tangents[0])
    dense = jax.tree.map(lambda x: x.astype(zeros.out.dtype), d_inputs[:3])
    d_inputs = Inputs._make((*dense, *d_inputs[3:]))

    def sum_over_steps(
        linear_map: Callable[..., Outputs], operand: Callable[[Exchange], Any], start: Outputs
    ) -> Outputs:
        def add_step(exchange: Exchange, total: Outputs) -> Outputs:
            own_outputs = map_outputs(exchange.take_queries, outputs)
            point = *exchange.operands(options, inputs, structure), own_outputs
            term = linear_map(*point, operand(exchange))
            term = term._replace(out=term.out.astype(total.out.dtype))
            return map_outputs(partial(exchange.put_queries, add=True), total, term)

        return _fold(add_step, mesh_axis, schedule, start)

    d_out, d_lse, _ = zeros
    if jax.tree.leaves(d_inputs._replace(sinks=None)):
        d_out, d_lse, _ = sum_over_steps(tangent, lambda x: x.inputs(d_inputs, inputs), zeros)
    out = outputs.out.astype(d_lse.dtype)
    sunk = zeros.log_sum if inputs.sinks is None else sink_weights(inputs.sinks, outputs)
    if d_inputs.sinks is not None:
        change = sunk * by_head(d_inputs.sinks)
        d_out, d_lse = d_out - change[..., None] * out, d_lse + change
    if needs_correction(options, inputs, d_inputs):
        # The sinks' term of the drift comes first, and the steps add theirs.
        start = Outputs(-d_lse[..., None] * jax.lax.stop_gradient(sunk[..., None] * out), None)
        error = sum_over_steps(drift, lambda x: Outputs(None, x.take_queries(d_lse, -2)), start)
        d_out = d_out - error.out
    return outputs, Outputs(d_out.astype(outputs.out.dtype), d_lse, zeros.log_sum)


def _fold(
    update: Callable[[Exchange, Outputs], Outputs],
    mesh_axis: str,
    schedule: Schedule,
    start: Outputs,
) -> Outputs:
    """Applies `update` for each step, in a loop: XLA may start all unrolled transfers at once."""

    def one_round(first: int, total: Outputs) -> Outputs:
        for step in schedule.steps[first : first + _STEPS_PER_ROUND]:
            total = update(Exchange(mesh_axis, schedule, step), total)
        return total

    rounds = [partial(one_round, n) for n in range(0, len(schedule.steps), _STEPS_PER_ROUND)]

    @jax.checkpoint
    def body(total: Outputs, number: Any) -> tuple[Outputs, None]:
        return jax.lax.switch(number, rounds, total), None

    numbers = np.arange(len(rounds), dtype=np.int32)
    end: Outputs = (body(start, 0) if len(rounds) == 1 else jax.lax.scan(body, start, numbers))[0]
    return end


def _zeros(options: Options, inputs: Inputs, schedule: Schedule) -> Outputs:
    """Sums of more than two steps are kept wide, so that their rounding does not add up."""
    query, wide = inputs.query, accumulator_dtype(inputs.query.dtype)
    dtype, rows = wide if len(schedule.steps) > 2 else query.dtype, query.shape[:-1]
    return Outputs(
        jnp.zeros_like(query, dtype, (*rows, options.value_width(inputs))),
        jnp.zeros_like(query, wide, rows),
    )
