"""Runs a custom call for each subplan. Each merges its results with the earlier ones, in place.

The chunks of a long block row would race for their tokens' results. So all but the first write to
the *spill*, extra rows past the last token, which `fold` merges afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..._plans.subplans import Order, Subplan
from ..._scores.program import Program
from ..operands import Inputs, Structure
from ..route import Route
from .kernel_call import Derivative, call_kernels
from .kernel_problem import KernelProblem

Array = jax.Array
# Joins arrays whose first axis is for the copies of their tokens.
Join = Callable[[list[Array]], Sequence[Array]]


class SubplanRunner:
    """`axes` says for each result whether it is by query (0) or by key (1)."""

    def __init__(self, route: Route, axes: Sequence[int]) -> None:
        self._route, self._axes = route, axes
        self._orders = [(subplan.queries, subplan.keys) for subplan in route.subplans]

    def spill(self, axis: int, subplans: slice = slice(None)) -> int:
        """How many extra rows these subplans' results have along `axis`."""
        return sum(order.spill for x in self._orders[subplans] if (order := x[axis]))

    @property
    def starts_empty(self) -> bool:
        """Whether the first call leaves some tokens of the results unwritten."""
        first = [(axis, x[axis]) for x in self._orders[:1] for axis in {*self._axes}]
        has_offset = self._route.call.has_offset
        return any(
            self.spill(axis, slice(1, None))
            or (order and (not order.is_complete or (has_offset and axis == 0)))
            for axis, order in first
        )

    def run(
        self,
        program: Program | None,
        inputs: Inputs,
        structure: Structure,
        types: Sequence[jax.ShapeDtypeStruct],
        derivative: Derivative,
        empty: Sequence[Any] = (0, 0, 0),
    ) -> tuple[list[Array], list[Array]]:
        """The results, which still have their spill, and the derivative's sums.

        Sinks go to the first call. A program finds the tables' tangents after the tables.
        """
        if derivative.direction is not None:
            inputs = inputs._replace(tables=(*inputs.tables, *derivative.direction.tables))
        rank = inputs.query.ndim - 3
        types = [
            x.update(
                shape=(*x.shape[:rank], x.shape[rank] + self.spill(axis), *x.shape[rank + 1 :])
            )
            for x, axis in zip(types, self._axes, strict=True)
        ]
        results: list[Array] = []
        totals: list[Array] = []
        if self.starts_empty:
            results = [
                jnp.full_like(inputs.query, fill, x.dtype, x.shape)
                for x, fill in zip(types, empty, strict=False)
            ]
        subplans: Sequence[Subplan | None] = self._route.subplans or [None]
        for number, subplan in enumerate(subplans):
            problem = KernelProblem.of(self._route, subplan, program, inputs, structure)
            problem = replace(
                problem, addresses=self._past_earlier_spill(problem.addresses, number)
            )
            arrays = call_kernels(self._route, problem, types, derivative, results)
            results, terms = arrays[: len(types)], arrays[len(types) :]
            totals = [*map(jnp.add, totals, terms)] if totals else terms
            inputs = inputs._replace(sinks=None)
        return results, totals

    def fold(self, axis: int, arrays: Sequence[Array], token_axis: int, join: Join) -> list[Array]:
        """Merges the spill into the rows of the tokens that it belongs to, and drops it."""
        if not self.spill(axis):
            return [*arrays]
        by_token = [jnp.moveaxis(x, token_axis, 0) for x in arrays]
        start = len(by_token[0]) - self.spill(axis)
        results = [jax.lax.slice_in_dim(x, 0, start, axis=token_axis) for x in arrays]
        orders: list[Order] = [x for pair in self._orders if (x := pair[axis]) and x.spill]
        for order in orders:
            tokens = jnp.asarray(order.repeated).reshape(-1, *order.repeated.shape[-2:])[0, :, 0]
            index = (*[slice(None)] * token_axis, tokens)
            copies = (
                x[start : start + order.spill].reshape(len(tokens), -1, *x.shape[1:])
                for x in by_token
            )
            stacks = [
                jnp.concatenate([x[index][None], jnp.moveaxis(more, 0, token_axis + 1)])
                for x, more in zip(results, copies, strict=True)
            ]
            results = [
                x.at[index].set(joined.astype(x.dtype), unique_indices=True)
                for x, joined in zip(results, join(stacks), strict=True)
            ]
            start += order.spill
        return results

    def _past_earlier_spill(self, addresses: tuple[Any, Any], number: int) -> tuple[Any, Any]:
        lengths = self._route.call.queries, self._route.call.keys
        queries, keys = (
            jnp.where(x >= lengths[axis], x + before, x)
            if x is not None and (before := self.spill(axis, slice(number)))
            else x
            for axis, x in enumerate(addresses)
        )
        return queries, keys
