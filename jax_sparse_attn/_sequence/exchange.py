"""Moves tokens between devices, and picks out those of a step. It all runs inside shard_map."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.operands import Inputs, Masking, Options, Outputs, Structure
from .._plans.arrays import count_up_to
from .._scores.nodes import INT, KEY, QUERY, ZERO, Node, load, op
from .entries import send_on
from .schedule import Layout, Schedule, Step

# Takes an array and its token axis.
Move = Callable[[Any, int], Any]
Operands = TypeVar("Operands", Inputs, Masking)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PairTable:
    """A dense mask, or a table of the score program.

    One with rows is sharded with the queries, one with only columns with the keys, and any other is
    replicated. The flags say which axes do not broadcast, which a shard of one token cannot show.
    """

    values: Any
    has_rows: bool = field(metadata={"static": True})
    has_columns: bool = field(metadata={"static": True})
    is_stored: bool = field(default=False, metadata={"static": True})  # see entries.py
    has_vectors: bool = field(default=False, metadata={"static": True})  # as edge features do

    @staticmethod
    def of(table: jax.Array | None) -> "PairTable":
        rows, columns = (1, 1) if table is None else table.shape[-2:]
        return PairTable(table, rows > 1, columns > 1)

    @property
    def is_full(self) -> bool:
        return self.has_rows and self.has_columns

    def moved(self, by_query: Move, by_key: Move) -> "PairTable":
        if self.values is None or not (self.has_rows or self.has_columns):
            return self
        move, axis = (by_query, -2) if self.has_rows else (by_key, -1)
        return replace(self, values=move(self.values, axis))


def map_inputs(by_query: Move, by_key: Move, inputs: Inputs) -> Inputs:
    moved = _moved(inputs, -3, query=by_query, key=by_key, value=by_key)
    return moved._replace(tables=tuple(x.moved(by_query, by_key) for x in inputs.tables))


def map_outputs(by_query: Callable[..., Any], *outputs: Outputs) -> Outputs:
    arrays = zip(*outputs, (-3, -2, -2), strict=True)
    return Outputs(*(None if x[0] is None else by_query(*x, axis) for *x, axis in arrays))


def map_structure(by_query: Move, by_key: Move, structure: Structure) -> Structure:
    masking = _moved(
        structure.masking, -1, ranges=by_query, query_ids=by_query, key_ids=by_key, key_mask=by_key
    )
    return structure._replace(masking=masking._replace(mask=masking.mask.moved(by_query, by_key)))


def _moved(tree: Operands, axis: int, **moves: Move) -> Operands:
    given = (name for name in moves if getattr(tree, name) is not None)
    return tree._replace(**{name: moves[name](getattr(tree, name), axis) for name in given})


def rebalance(mesh_axis: str, layout: Layout, x: jax.Array, axis: int) -> jax.Array:
    """From natural order to the layout's, or back."""
    if not layout.balanced:
        return x
    first, second = jnp.split(x, [layout.shard // 2], axis)
    opposites = [(device, layout.devices - 1 - device) for device in range(layout.devices)]
    return jnp.concatenate([first, jax.lax.ppermute(second, mesh_axis, opposites)], axis)


@dataclass(frozen=True)
class Exchange:
    """One device's view of a step."""

    mesh_axis: str
    schedule: Schedule
    step: Step

    @property
    def queries(self) -> Layout:
        return self.schedule.queries

    @property
    def keys(self) -> Layout:
        return self.schedule.keys

    def take_queries(self, x: jax.Array, axis: int) -> jax.Array:
        return x if self.step.whole[0] else _take(self._query_places, x, axis)

    def put_queries(
        self, target: jax.Array, x: jax.Array, axis: int, add: bool = False
    ) -> jax.Array:
        if self.step.whole[0]:
            return target + x if add else x
        at = target.at[_along(axis, self._query_places)]
        return (at.add if add else at.set)(x, mode="drop", wrap_negative_indices=False)

    def take_keys(self, x: jax.Array, axis: int, dtype: Any = None) -> jax.Array:
        """Receives the step's keys, or any array by key. They travel as `dtype`."""
        x = x if self.step.whole[1] else _take(self._sent_places, x, axis)
        x, unit = x.astype(dtype or x.dtype), self.keys.unit
        received = [
            send_on(
                self.mesh_axis,
                jax.lax.slice_in_dim(x, first * unit, stop * unit, axis=axis),
                self.step.shift,
                receivers,
            )
            for first, stop, receivers in self.step.messages
        ]
        return jnp.concatenate(received or [x], axis)

    def operands(
        self, options: Options, inputs: Inputs, structure: Structure
    ) -> tuple[Options, Inputs, Structure]:
        mask = self._with_own_columns(structure.masking.mask)
        structure = structure._replace(masking=structure.masking._replace(mask=mask))
        structure = map_structure(self.take_queries, self.take_keys, structure)
        masking = structure.masking._replace(mask=structure.masking.mask.values)
        structure = structure._replace(
            plan=self.step.plan, masking=masking, offsets=self._offsets(structure.offsets)
        )
        if masking.ranges is not None:
            masking = masking._replace(ranges=self._keys_before(masking.ranges))
        taken = self.inputs(inputs, like=inputs)
        if options.program is not None:
            (queries, by_query), (keys, by_key) = (
                self._whole_sequence(axis, len(inputs.tables) + axis, inputs.query.ndim)
                for axis in (0, 1)
            )
            options = replace(options, program=options.program.for_some_tokens(queries, keys))
            taken = taken._replace(tables=(*taken.tables[:-2], by_query, by_key))
        return options, taken, structure._replace(masking=masking)

    def inputs(self, given: Inputs, like: Inputs) -> Inputs:
        """The step's inputs, or their tangents. Keys travel as those of `like` do."""
        take_keys = partial(self.take_keys, dtype=like.key.dtype)
        taken = _moved(given, -3, query=self.take_queries, key=take_keys, value=take_keys)
        query, key, value = jax.tree.map(lambda x: x.astype(like.query.dtype), taken[:3])
        tables = tuple(
            self._take_entries(x, heads=like.query.shape[-2])
            if x.is_stored
            else self._with_own_columns(x).moved(self.take_queries, self.take_keys).values
            for x in given.tables
        )
        # The last two are for the positions, which have no tangents.
        return Inputs(query, key, key if like.value is None else value, (*tables, None, None))

    def _with_own_columns(self, table: PairTable) -> PairTable:
        if table.values is None or not table.is_full:
            return table
        columns = table.values.at[..., _positions(self.keys, self.step.keys)]
        return replace(table, values=columns.get(mode="clip", wrap_negative_indices=False))

    def _take_entries(self, table: PairTable, heads: int) -> jax.Array | None:
        if (kept := table.values) is None:
            return None
        slots = self.step.entries
        if slots.shape[-2] > 1:  # A plan and edge features may each have the key heads.
            kept = kept if kept.shape[-3] == 1 else kept.repeat(heads // kept.shape[-3], axis=-3)
            slots = jnp.repeat(slots, heads // slots.shape[-2], axis=-2)
        taken = jnp.take_along_axis(kept, slots[..., None], axis=-2, mode="clip")
        if self.step.shift and not self.schedule.reach.is_fixed:
            taken = send_on(self.mesh_axis, taken, self.step.shift, self.step.messages[0].receivers)
        return taken if table.has_vectors else jax.lax.collapse(taken, -2)[..., None, :]

    def _offsets(self, offsets: jax.Array | None) -> jax.Array | None:
        """The row of the step's first query, counted from the first row of the step's plan."""
        if offsets is None or self.schedule.reach.is_fixed:
            return None
        first = self.step.queries[0]
        first_row = jnp.maximum(first + self.schedule.reach.low, 0)
        rows: jax.Array = offsets + (first - first_row) * self.queries.unit
        return rows

    def _whole_sequence(self, axis: int, number: int, ndim: int) -> tuple[Node, jax.Array]:
        """The positions of the step's queries or keys, as a node and its table, of this `number`.

        Tokens that follow each other need only the first, which kernels read most quickly.
        """
        layout, units = (self.keys, self.step.keys) if axis else (self.queries, self.step.queries)
        positions = _positions(layout, units)[(None,) * (ndim - 1)]
        if self.step.contiguous[axis]:
            first = load(number, INT, ZERO, ZERO)
            return op("add", KEY if axis else QUERY, first), positions[..., :1]
        if axis:
            return load(number, INT, ZERO, KEY), positions
        return load(number, INT, QUERY, ZERO), positions.mT

    @cached_property
    def _query_places(self) -> jax.Array:
        return self._places(self.queries, self.step.queries)

    @cached_property
    def _sent_places(self) -> jax.Array:
        return self._places(self.keys, self.step.sent)

    def _places(self, layout: Layout, units: jax.Array) -> jax.Array:
        """Where this device holds each token of `units`; past its last if it does not."""
        positions = _positions(layout, units)
        places, before = jnp.full_like(positions, layout.shard), 0
        for first, count in layout.halves(jax.lax.axis_index(self.mesh_axis)):
            inside = (first <= positions) & (positions < first + count)
            places, before = jnp.where(inside, positions - first + before, places), count
        return places

    def _keys_before(self, positions: jax.Array) -> jax.Array:
        """How many of the step's keys stand before each position."""
        positions = positions.clip(0, self.keys.length)
        if self.step.contiguous[1]:
            first = self.step.keys[0] * self.keys.unit
            return (positions - first).clip(0, len(self.step.keys) * self.keys.unit)
        size = -(-self.keys.length // self.keys.unit) + 2
        before = count_up_to(jnp.where(self.step.keys < 0, size, self.step.keys + 1), size)
        unit, within = jnp.divmod(positions, self.keys.unit)
        return before[unit] * self.keys.unit + (before[unit + 1] - before[unit]) * within


def _positions(layout: Layout, units: jax.Array) -> jax.Array:
    """The position in the whole sequence of each token of `units`; negative for padding."""
    return (units[:, None] * layout.unit + np.arange(layout.unit, dtype=np.int32)[None]).ravel()


def _take(places: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    return x.at[_along(axis, places)].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _along(axis: int, index: jax.Array) -> tuple[Any, ...]:
    return (..., index, *[slice(None)] * (-1 - axis))
