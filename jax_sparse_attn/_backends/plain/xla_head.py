"""One head in plain XLA: each step's logits and their derivatives, and the softmax over them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ..._scores.evaluate import apply, evaluate, read_from
from ..._scores.nodes import KEY, PLACE, QUERY, Node, node, ordered
from ..._scores.program import Program
from ..operands import Inputs, Options, Structure, lowest
from .xla_walks import Tiles, Walk, WithEdges

Array = jax.Array
Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Head:
    """One head of one example. Dense arrays are `[tokens, width]`, and tables `[rows, columns]`."""

    options: Options
    walk: Walk
    inputs: Inputs
    structure: Structure

    def fold(self, step: Callable[[Carry, "Step"], Carry], start: Carry) -> Carry:
        return self.walk.fold(lambda carry, tiles: step(carry, Step(self, tiles)), start)

    def keys_and_values(self, inputs: Inputs) -> tuple[WithEdges, WithEdges]:
        """The key and value of `inputs`, which may be tangents, with their edge features."""
        key, value = map(WithEdges, inputs[1:3], self.options.edges_of(inputs))
        return key, value

    def zero_rows(self, width: int) -> Array:
        return jnp.zeros_like(self.inputs.query, shape=(len(self.inputs.query), width))

    def maximum_and_sink(self) -> tuple[Array, Array]:
        """Each row's largest logit, and its sink's weight relative to that."""

        def raise_maximum(maximum: Array, step: Step) -> Array:
            largest = jax.lax.stop_gradient(step.logits).max(axis=-1, keepdims=True)
            return maximum.at[step.tiles.rows].max(largest, mode="drop")

        sinks = self.zero_rows(1) + (-jnp.inf if self.inputs.sinks is None else self.inputs.sinks)
        start = jax.lax.stop_gradient(jnp.maximum(sinks, lowest(sinks)))
        maximum = self.fold(raise_maximum, start)
        return maximum, jnp.exp(sinks - maximum)

    def softmax_and_mean(
        self, of_pairs: Callable[["Step"], Array], of_sink: Any = None
    ) -> tuple[Callable[["Step"], Array], Array, Array]:
        """A function for a step's weights, the sink's weight, and each row's weighted mean.

        The mean is of `of_pairs(step)` for the pairs, and `of_sink` for the sink.
        """
        maximum, sink = self.maximum_and_sink()

        def accumulate(sums: tuple[Array, Array], step: Step) -> tuple[Array, Array]:
            weights, add = step.weights(maximum), step.tiles.add_row_sums
            return add(sums[0], weights), add(sums[1], weights * of_pairs(step))

        start = sink, self.zero_rows(1) if of_sink is None else sink * of_sink
        total, weighted = self.fold(accumulate, start)
        total = jnp.where(total == 0, 1, total)

        def softmax(step: Step) -> Array:
            return step.weights(maximum) * step.tiles.at_rows(1 / total)

        return softmax, sink / total, weighted / total


class Step:
    """The logits of one step's tiles, and their derivatives."""

    def __init__(self, head: Head, tiles: Tiles) -> None:
        query, options, structure = head.inputs.query, head.options, head.structure
        self._program = program = options.program or Program.identity(query.dtype)
        self._read, self._score = read_from(head.inputs.tables), node("score", query.dtype)
        self._values = {QUERY: tiles.queries, KEY: tiles.keys, PLACE: tiles.pair_places}
        self.tiles = tiles = tiles.restricted(self._conditions(head, tiles))
        self.scale = options.scale if structure.scale is None else structure.scale[0, 0]
        scores = tiles.scores(query, head.keys_and_values(head.inputs)[0]) * self.scale
        # The clamp keeps the scaling from being fused with a sum: see `_apply_unfused`.
        self._values[self._score] = jnp.maximum(scores, lowest(scores))
        self._is_alive = tiles.kept & (self._value_of(program.logit) != -jnp.inf)
        self._loads = [x for x in ordered([program.logit]) if x.name == "load"]
        self.logits = self._logits_at([])
        self.dropout: Any = 1
        if program.survives is not None:
            survives = self._value_of(program.survives)
            self.dropout = survives.astype(scores.dtype) / (1 - options.dropout_rate)

    def weights(self, shift: Array) -> Array:
        return jnp.exp(self.logits - self.tiles.at_rows(shift))

    def push_forward(self, d_scores: Array, d_tables: Sequence[Any]) -> Array:
        """The logits' tangent."""
        loads = [x for x in self._loads if d_tables and d_tables[x.data] is not None]
        direction = [
            jnp.broadcast_to(read_from(d_tables)(x, *map(self._values.get, x.args)), d_scores.shape)
            for x in loads
        ]
        function, point = self._as_function_of(loads)
        d_logits: Array = jax.jvp(function, point, [d_scores, *direction])[1]
        return d_logits

    def pull_back(self, d_logits: Array, sums: Sequence[Any]) -> tuple[Array, list[Any]]:
        """The scores' gradient, and `sums` plus the tables' gradients. A sum of None is skipped."""
        loads, sums = [x for x in self._loads if sums[x.data] is not None], [*sums]
        function, point = self._as_function_of(loads)
        d_scores, *d_loads = jax.vjp(function, *point)[1](d_logits)
        for x, terms in zip(loads, d_loads, strict=True):
            index = tuple(jnp.broadcast_to(self._values[i], terms.shape) for i in x.args)
            sums[x.data] = (
                sums[x.data].at[index].add(terms, mode="clip", wrap_negative_indices=False)
            )
        return d_scores, sums

    def _conditions(self, head: Head, tiles: Tiles) -> list[Array]:
        masking, conditions = head.structure.masking, []
        if head.options.is_causal:
            conditions.append(tiles.keys <= tiles.queries)
        conditions += [tiles.by_pair(x) for x in (masking.key_mask, masking.mask) if x is not None]
        if masking.ranges is not None:
            starts, stops = map(tiles.by_query, masking.ranges)
            conditions += [starts <= tiles.keys, tiles.keys < stops]
        if masking.query_ids is not None:
            conditions.append(
                tiles.by_query(masking.query_ids[0]) == tiles.by_key(masking.key_ids[0])
            )
        if self._program.keeps is not None:
            conditions.append(self._value_of(self._program.keeps))
        return conditions

    def _value_of(self, x: Node) -> Array:
        self._values = evaluate([x], self._values, self._read, _apply_unfused)
        return jnp.asarray(self._values[x])

    def _as_function_of(self, loads: list[Node]) -> tuple[Callable[..., Array], list[Array]]:
        """The logits as a function of each pair's score and `loads`, and the values of those."""
        nodes = self._score, *loads
        point = [jnp.broadcast_to(self._values[x], self.tiles.kept.shape) for x in nodes]
        return lambda *moved: self._logits_at(zip(nodes, moved, strict=True)), point

    def _logits_at(self, moved: Iterable[tuple[Node, Array]]) -> Array:
        """A dropped pair's derivative may be NaN, so it is stopped at both inputs and output."""
        logit, known = self._program.logit, {x: self._values[x] for x in (QUERY, KEY, PLACE)}
        inputs = {x: self._values[x] for x in (self._score, *self._loads)} | dict(moved)
        for x, value in inputs.items():
            known[x] = jnp.where(self._is_alive, value, jax.lax.stop_gradient(value))
        logits = evaluate([logit], known, self._read, _apply_unfused)[logit]
        return jnp.where(self._is_alive, _rounded(logit, logits), -jnp.inf)


def _apply_unfused(x: Node, *args: Any) -> Array:
    """Keeps a product from being fused with a sum in one scan and not in the next.

    Large logits must come out the same in each, or their maximum does not cancel.
    """
    if x.name in ("add", "custom_jvp"):
        args = tuple(map(_rounded, x.args, args))
    elif x.name == "sub":
        args = _rounded(x.args[0], args[0]), _rounded(x.args[1], args[1], sign=-1)
    return apply(x, *args)


def _rounded(x: Node, value: Any, sign: int = 1) -> Any:
    """Forces a product's rounding, by a clamp that changes only what would be a logit of +inf."""
    if x.name != "mul" or x.dtype.kind != "f":
        return value
    return (jnp.minimum if sign > 0 else jnp.maximum)(value, -sign * lowest(x))
