"""Adds the logit's derivatives to a score program. JAX does the differentiating."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from .evaluate import evaluate
from .nodes import QUERY, ZERO, Node, convert, load, node, op, ordered
from .program import Program, rewrite
from .tracing import flatten

# For each differentiated table: its number, and that of its tangent's table or gradient's result.
Moving = tuple[tuple[int, int], ...]


def without_rules(program: Program) -> Program:
    """The same values without `custom_jvp` and `stop_gradient` nodes, which kernels lack."""

    def rule(x: Node, args: list[Node]) -> Any:
        if x.name == "custom_jvp":
            return rewrite([x.data.value], lambda y, _: _argument(y, args))[0]
        return args[0] if x.name == "stop_gradient" else None

    return program.rewritten(rule)


@functools.lru_cache(maxsize=64)
def with_tangent(program: Program, moving: Moving) -> Program:
    loads = _moving_loads(program, moving)

    def push_forward(logit: Any, point: list[Any], direction: list[Any]) -> Any:
        return jax.jvp(logit, point, direction)[1]

    (derivative,) = _derived(push_forward, program, loads, _tangents(program, loads, moving))
    return without_rules(replace(program, derivative=derivative))


@functools.lru_cache(maxsize=64)
def with_gradients(program: Program, moving: Moving) -> Program:
    loads = _moving_loads(program, moving)

    def pull_back(logit: Any, point: list[Any], direction: list[Any]) -> Any:
        return jax.vjp(logit, *point)[1](*direction)

    direction = [_direction(program)]
    derivative, *terms = (
        _cleared_where_zero(x, direction) for x in _derived(pull_back, program, loads, direction)
    )
    sums = _sums(program, loads, terms, moving)
    return without_rules(replace(program, derivative=derivative, sums=sums))


@functools.lru_cache(maxsize=64)
def with_second_order(
    program: Program, moving: Moving, tangents: Moving, is_transposed: bool
) -> Program:
    """The sums are those of `with_gradients`, differentiated along `tangents`."""
    loads = _moving_loads(program, (*moving, *tangents))
    has_tangent = [True, *(x.data in dict(tangents) for x in loads)]
    cotangents = [node(name, program.logit.dtype) for name in ("cotangent", "cotangent_tangent")]

    def both(logit: Any, point: list[Any], given: list[Any]) -> Any:
        cotangent, d_cotangent, *direction = given

        def push_forward(function: Any, *everywhere: Any) -> Any:
            def of_some(*some: Any) -> Any:
                moved = iter(some)
                pairs = zip(everywhere, has_tangent, strict=True)
                return function(*(next(moved) if moves else x for x, moves in pairs))

            return jax.jvp(of_some, [*itertools.compress(everywhere, has_tangent)], direction)

        def pull_back(weight: Any, *everywhere: Any) -> Any:
            return jax.vjp(logit, *everywhere)[1](weight)

        if is_transposed:
            changes = jax.vjp(functools.partial(push_forward, logit), *point)[1](
                (d_cotangent, cotangent)
            )
        else:
            bent = push_forward(functools.partial(pull_back, cotangent), *point)[1]
            changes = map(jax.lax.add, pull_back(d_cotangent, *point), bent)
        return pull_back(cotangent, *point)[0], *changes

    along = _tangents(program, [*itertools.compress(loads, has_tangent[1:])], tangents)
    gradient, tangent, *terms = (
        _cleared_where_zero(x, cotangents)
        for x in _derived(both, program, loads, cotangents + along)
    )
    second = replace(
        program,
        derivative=with_tangent(program, tangents).derivative,
        gradient=gradient,
        gradient_tangent=tangent,
        sums=_sums(program, loads, terms, moving),
    )
    return without_rules(second)


def less_row_means(program: Program, table: int) -> Program:
    """Subtracts a number for each query, read from `table`, from a `with_tangent` derivative."""
    mean = load(table, program.logit.dtype, QUERY, ZERO)
    return replace(program, derivative=op("sub", program.derivative, mean))


def only_sums(program: Program) -> Program:
    """Leaves out the scores' gradient, and so those of query, key and value."""
    derivative = _direction(program) if program.gradient is None else program.derivative
    return replace(program, derivative=derivative, only_measures=True)


def with_row_sums(program: Program) -> Program:
    """A program that only sums the logits' gradient for each query."""
    direction = _direction(program)
    total = node("sum", direction.dtype, (QUERY, ZERO, direction), 0)
    return without_rules(only_sums(replace(program, sums=(total,))))


def _cleared_where_zero(x: Node, factors: list[Node]) -> Node:
    """`x`, but 0 where all `factors` are: a dropped pair's 0 may meet a derivative of NaN."""
    if x.depends <= {factor.name for factor in factors}:
        return x
    zeros = (op("eq", factor, 0) for factor in factors)
    return op("select", functools.reduce(functools.partial(op, "bitwise_and"), zeros), 0, x)


def _tangents(program: Program, loads: list[Node], moving: Moving) -> list[Node]:
    """The nodes for the score's tangent and for each load's."""
    tables = dict(moving)
    return [_direction(program), *(load(tables[x.data], x.dtype, *x.args) for x in loads)]


def _sums(
    program: Program, loads: list[Node], terms: list[Node], moving: Moving
) -> tuple[Node, ...]:
    dtype, results = program.logit.dtype, dict(moving)
    return tuple(
        node("sum", dtype, (*x.args, convert(term, dtype)), results[x.data])
        for x, term in zip(loads, terms, strict=True)
        if x.data in results and term.value != 0
    )


def _argument(x: Node, args: list[Node]) -> Node | None:
    return args[x.data] if x.name == "argument" else None


def _direction(program: Program) -> Node:
    return node("direction", program.logit.dtype)


def _moving_loads(program: Program, moving: Moving) -> list[Node]:
    return [x for x in ordered([program.logit]) if x.name == "load" and x.data in dict(moving)]


def _derived(
    transform: Callable[..., Any], program: Program, loads: list[Node], direction: list[Node]
) -> list[Node]:
    """`transform(logit, point, direction)`, where the point is the score and the `loads`."""
    point = [node("score", program.logit.dtype), *loads]
    others = [x for x in ordered([program.logit]) if x.name == "load" or x.depends == {x.name}]
    inputs = [*dict.fromkeys((*point, *others))]

    def function(*scalars: Any) -> Any:
        known = dict(zip(inputs, scalars, strict=False))

        def logit(*moved: Any) -> Any:
            values = evaluate([program.logit], known | dict(zip(point, moved, strict=True)))
            return values[program.logit]

        return transform(logit, [*scalars[: len(point)]], [*scalars[len(inputs) :]])

    return flatten(function, inputs + direction)
