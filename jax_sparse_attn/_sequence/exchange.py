"""Moves tokens between devices, and picks out a step's. All of this runs inside shard_map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.operands import Inputs, Outputs, Structure
from .._plans.rows import count_up_to
from .schedule import Layout, Step

# Takes an array and its token axis.
Move = Callable[[Any, int], Any]


def map_inputs(by_query: Move, by_key: Move, inputs: Inputs) -> Inputs:
    return Inputs(by_query(inputs.query, -3), by_key(inputs.key, -3), by_key(inputs.value, -3))


def map_outputs(by_query: Callable[..., Any], *outputs: Outputs) -> Outputs:
    arrays = zip(*outputs, (-3, -2, -2), strict=True)
    return Outputs(*(by_query(*x, axis) for *x, axis in arrays if x[0] is not None))


def map_structure(by_query: Move, by_key: Move, structure: Structure) -> Structure:
    def moved(tree: Any, **moves: Move) -> Any:
        given = (name for name in moves if getattr(tree, name) is not None)
        return tree._replace(**{name: moves[name](getattr(tree, name), -1) for name in given})

    masking = moved(
        structure.masking, ranges=by_query, query_ids=by_query, key_ids=by_key, key_mask=by_key
    )
    draws: Structure = moved(structure, query_draws=by_query, key_draws=by_key)
    return draws._replace(masking=masking)


def rebalance(mesh_axis: str, layout: Layout, x: jax.Array, axis: int) -> jax.Array:
    """From natural order to the layout's, or back."""
    if not layout.balanced:
        return x
    first, second = jnp.split(x, [layout.shard // 2], axis)
    opposites = [(device, layout.devices - 1 - device) for device in range(layout.devices)]
    return jnp.concatenate([first, jax.lax.ppermute(second, mesh_axis, opposites)], axis)


@dataclass(frozen=True)
class Exchange:
    """One device's part in a step."""

    mesh_axis: str
    queries: Layout
    keys: Layout
    step: Step

    def take_queries(self, x: jax.Array, axis: int) -> jax.Array:
        return x if self.step.whole[0] else self._take(self.queries, self.step.queries, x, axis)

    def put_queries(
        self, target: jax.Array, x: jax.Array, axis: int, add: bool = False
    ) -> jax.Array:
        if self.step.whole[0]:
            return target + x if add else x
        at = target.at[_along(axis, self._places(self.queries, self.step.queries))]
        return (at.add if add else at.set)(x, mode="drop")

    def take_keys(self, x: jax.Array, axis: int, dtype: Any = None) -> jax.Array:
        """They travel as `dtype`."""
        x = x if self.step.whole[1] else self._take(self.keys, self.step.sent, x, axis)
        x, unit, devices = x.astype(dtype or x.dtype), self.keys.unit, self.keys.devices
        received = [
            jax.lax.ppermute(
                jax.lax.slice_in_dim(x, first * unit, stop * unit, axis=axis),
                self.mesh_axis,
                [((device - self.step.shift) % devices, device) for device in receivers],
            )
            for first, stop, receivers in self.step.messages
        ]
        return jnp.concatenate(received or [x], axis)

    def operands(self, inputs: Inputs, structure: Structure) -> tuple[Inputs, Structure]:
        structure = map_structure(self.take_queries, self.take_keys, structure)
        if (ranges := structure.masking.ranges) is not None:
            masking = structure.masking._replace(ranges=self._keys_before(ranges))
            structure = structure._replace(masking=masking)
        inputs = map_inputs(self.take_queries, self.take_keys, inputs)
        return inputs, structure._replace(plan=self.step.plan)

    def tangents(self, d_inputs: Inputs, dtype: Any) -> Inputs:
        def take_queries(x: jax.Array, axis: int) -> jax.Array:
            return self.take_queries(x, axis).astype(dtype)

        return map_inputs(take_queries, partial(self.take_keys, dtype=dtype), d_inputs)

    def _take(self, layout: Layout, units: jax.Array, x: jax.Array, axis: int) -> jax.Array:
        return x.at[_along(axis, self._places(layout, units))].get(mode="fill", fill_value=0)

    def _places(self, layout: Layout, units: jax.Array) -> jax.Array:
        """Where this device holds each token of `units`; past its last if it does not."""
        positions = (
            units[:, None] * layout.unit + np.arange(layout.unit, dtype=np.int32)[None]
        ).ravel()
        places, before = jnp.full_like(positions, layout.shard), 0
        for first, count in layout.halves(jax.lax.axis_index(self.mesh_axis)):
            inside = (first <= positions) & (positions < first + count)
            places, before = jnp.where(inside, positions - first + before, places), count
        return places

    def _keys_before(self, positions: jax.Array) -> jax.Array:
        """How many of the step's keys stand before each position."""
        size = -(-self.keys.length // self.keys.unit) + 2
        before = count_up_to(jnp.where(self.step.keys < 0, size, self.step.keys + 1), size)
        unit, within = jnp.divmod(positions.clip(0, self.keys.length), self.keys.unit)
        return before[unit] * self.keys.unit + (before[unit + 1] - before[unit]) * within


def _along(axis: int, index: jax.Array) -> tuple[Any, ...]:
    return (..., index, *[slice(None)] * (-1 - axis))
