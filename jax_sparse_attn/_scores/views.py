"""Arrays inside a user's function. Each gives the node of any element, and is never made whole."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .elementwise import narrowed, select, wide
from .nodes import BOOL, INT, ZERO, Node, clamp, convert, literal, op

Index = tuple[Node, ...]
Element = Callable[[Index], Node]

# The most numbers that one operation may combine. Each is code in the kernel.
MOST_COMBINED = 16
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_REDUCTIONS |= {"and": "bitwise_and", "or": "bitwise_or"}


class TooLong(Exception):
    """An operation would combine more than MOST_COMBINED numbers."""


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    at: Element
    array: Any = None  # if it does not depend on the function's arguments
    is_literal: bool = False  # it does not depend on any array that the function closes over either

    @staticmethod
    def of_nodes(shape: tuple[int, ...], nodes: Sequence[Node]) -> "View":
        return View(shape, lambda index: select(flat_index(index, shape), *nodes))

    def nodes(self) -> list[Node]:
        return [self.at(index) for index in _indices(self.shape)]


def flat_index(index: Index, shape: Sequence[int]) -> Node:
    """Terms that depend on the same leaves are added first, so that their sum can be hoisted."""
    terms = [op("mul", x, math.prod(shape[axis + 1 :])) for axis, x in enumerate(index)]
    terms.sort(key=lambda x: ("key" in x.depends, "query" in x.depends))
    return functools.reduce(functools.partial(op, "add"), terms, ZERO)


def broadcast_index(index: Index, shape: tuple[int, ...]) -> Index:
    return tuple(ZERO if size == 1 else x for x, size in zip(index, shape, strict=False))


def moved(name: str, shape: Sequence[int], params: dict[str, Any], *x: View) -> Element | None:
    """For the primitives that index an array of any size. `shape` is the result's."""
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        return lambda index: x[0].at(broadcast_index(tuple(index[i] for i in axes), x[0].shape))
    if name == "transpose":
        return lambda index: x[0].at(tuple(index[i] for i in np.argsort(params["permutation"])))
    if name == "slice":
        steps = params["strides"] or [1] * len(shape)
        return lambda index: x[0].at(
            tuple(
                op("add", op("mul", i, step), start)
                for i, step, start in zip(index, steps, params["start_indices"], strict=True)
            )
        )
    if name == "dynamic_slice":
        starts = [
            _start(start.at(()), size - own)
            for start, size, own in zip(x[1:], x[0].shape, shape, strict=True)
        ]
        return lambda index: x[0].at(tuple(map(functools.partial(op, "add"), starts, index)))
    if name == "gather":
        return functools.partial(_gathered, params, x[0], x[1])
    only_squeezes = [n for n in shape if n != 1] == [n for n in x[0].shape if n != 1]
    if name == "squeeze" or (name == "reshape" and only_squeezes and not params["dimensions"]):
        return functools.partial(_squeezed, x[0], shape)
    return None


def combined(name: str, dtype: Any, params: dict[str, Any], *x: View) -> Element | None:
    """For reductions and `dot_general`, whose result has `dtype`."""
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        terms = _indices([x[0].shape[axis] for axis in summed[0]])

        def dot(index: Index) -> Node:
            def factors(term: Index) -> list[Node]:
                free = iter(index[len(batch[0]) :])
                return [
                    view.at(
                        _spread(view, dict(zip(own + shared, term + index, strict=False)), free)
                    )
                    for view, own, shared in zip(x, summed, batch, strict=True)
                ]

            products = (op("mul", *(convert(f, wide(dtype)) for f in factors(t))) for t in terms)
            return narrowed(functools.reduce(functools.partial(op, "add"), products), dtype)

        return dot
    if (joins := _REDUCTIONS.get(name.removeprefix("reduce_"))) and name.startswith("reduce_"):
        terms = _indices([x[0].shape[axis] for axis in params["axes"]])

        def reduce(index: Index) -> Node:
            fixed = (dict(zip(params["axes"], term, strict=True)) for term in terms)
            elements = (x[0].at(_spread(x[0], axes, iter(index))) for axes in fixed)
            return narrowed(functools.reduce(functools.partial(op, joins), elements), dtype)

        return reduce
    return None


def _indices(shape: Sequence[int]) -> list[Index]:
    if not 0 < math.prod(shape) <= MOST_COMBINED:
        raise TooLong(math.prod(shape))
    return [tuple(map(literal, index)) for index in itertools.product(*map(range, shape))]


def _spread(view: View, fixed: dict[int, Node], others: Any) -> Index:
    return tuple(fixed[axis] if axis in fixed else next(others) for axis in range(len(view.shape)))


def _squeezed(view: View, shape: Sequence[int], index: Index) -> Node:
    others = (x for x, size in zip(index, shape, strict=True) if size != 1)
    return view.at(tuple(ZERO if size == 1 else next(others) for size in view.shape))


def _start(given: Node, last: int) -> Node:
    return convert(clamp(given, 0, last), INT) if last else ZERO


def _gathered(params: dict[str, Any], operand: View, indices: View, index: Index) -> Node:
    axes, sizes = params["dimension_numbers"], params["slice_sizes"]
    batch = tuple(x for axis, x in enumerate(index) if axis not in axes.offset_dims)
    fixed = dict.fromkeys(axes.collapsed_slice_dims, ZERO)
    for axis, source in zip(
        axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True
    ):
        fixed[axis] = batch[source]
    place = [*_spread(operand, fixed, (index[axis] for axis in axes.offset_dims))]
    inside = literal(True, BOOL)
    for number, axis in enumerate(axes.start_index_map):
        given, last = indices.at((*batch, literal(number))), operand.shape[axis] - sizes[axis]
        place[axis] = op("add", place[axis], _start(given, last))
        within = op("bitwise_and", op("le", 0, given), op("le", given, last))
        inside = op("bitwise_and", inside, within)
    element = operand.at(tuple(place))
    if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return element
    return op("select", inside, element, params["fill_value"])
