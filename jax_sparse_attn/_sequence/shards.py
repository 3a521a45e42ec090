"""Hands each device its shard of the tokens, and its row of the schedule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .._backends.operands import Inputs, Options, Outputs, Structure
from .._backends.result_types import leading_rank, output_types
from .._plans.tiles import reshape_leading
from .._primitives.explicit_mesh import Split, resized, vary_together
from .exchange import map_inputs, map_outputs, map_structure
from .schedule import Schedule, Step


def map_over_tokens(
    function: Callable[[Inputs, Structure, Schedule], Outputs],
    mesh: Any,
    axis: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    schedule: Schedule,
) -> Outputs:
    """One shard_map over `axis` and all Explicit axes: JAX cannot differentiate nested ones."""
    rank = leading_rank(inputs)
    split = Split.of(rank, (inputs, structure), mesh.abstract_mesh, without=(axis,))

    def with_tokens(spec: jax.P, token_axis: int) -> jax.P:
        entries = list(spec)
        entries[token_axis] = axis
        return jax.P(*entries)

    def specs_of(tree: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(tree), split.specs(split.spread_types(tree)))

    def with_devices_last(x: Any) -> Any:
        """Leaves the batch and the heads as a plan's leading axes, as the primitives expect."""
        return jnp.moveaxis(x, 0, -1)

    plans = [jax.tree.map(with_devices_last, _with_rank(x, rank)) for x in schedule.steps]
    steps = tuple(replace(x, plan=None, entries=None) for x in schedule.steps)
    operands, lists = (inputs, structure, plans), replace(schedule, steps=steps)
    input_specs = map_inputs(with_tokens, with_tokens, specs_of(inputs))
    by_entry = (
        replace(x, values=with_tokens(x.values, -1)) if x.is_stored else x
        for x in input_specs.tables
    )
    input_specs = input_specs._replace(tables=tuple(by_entry))
    specs = (
        input_specs,
        map_structure(with_tokens, with_tokens, specs_of(structure)),
        jax.tree.map(lambda spec: with_tokens(spec, -1), specs_of(plans)),
        jax.tree.map(lambda _: jax.P(axis, None), lists),
    )

    def explicit_sharding(spec: jax.P) -> jax.NamedSharding:
        is_auto = axis not in mesh.explicit_axes
        return jax.NamedSharding(
            split.mesh, jax.P(*(None if is_auto and x == axis else x for x in spec))
        )

    def local(*shards: Any) -> Outputs:
        inputs, structure, plans, lists = vary_together(shards)
        plans, lists = jax.tree.map(lambda x: x[..., 0], plans), jax.tree.map(lambda x: x[0], lists)
        pairs = zip(lists.steps, plans, strict=True)
        steps = tuple(replace(x, plan=plan, entries=entries) for x, (plan, entries) in pairs)
        return function(inputs, structure, replace(lists, steps=steps))

    types = (*split.spread_types(operands), lists)
    outputs: Outputs = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=specs,
        out_specs=map_outputs(with_tokens, specs_of(output_types(options, inputs))),
        axis_names={axis, *mesh.explicit_axes},
    )(*resized((*operands, lists), types, [*map(explicit_sharding, jax.tree.leaves(specs))]))
    return outputs


def _with_rank(step: Step, rank: int) -> tuple[Any, Any]:
    """The step's plan and entries, with `rank` leading axes after that of the devices."""
    devices, *leading = step.plan.batch_shape
    shape = devices, *[1] * (rank - len(leading)), *leading
    return reshape_leading((step.plan, step.entries), 1 + len(leading), shape)
