"""Runs nodes in JAX, on arrays that broadcast. JAX differentiates them as it would the original."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .nodes import CustomRule, Node, argument, ordered

# Takes a `load` node, and its row and column.
Read = Callable[[Node, Any, Any], Any]


def apply(x: Node, *args: Any) -> jax.Array:
    operands = jnp.broadcast_arrays(*args)
    if x.name == "convert":
        return operands[0].astype(x.dtype)
    if x.name == "bitcast":
        return jax.lax.bitcast_convert_type(operands[0], x.dtype)
    if x.name in ("bfloat16", "float16"):
        # On a GPU, XLA would cancel the two casts and skip the rounding.
        rounded: jax.Array = jax.lax.optimization_barrier(operands[0].astype(x.name))
        return rounded.astype(x.dtype)
    function = _with_rule(x.data) if x.name == "custom_jvp" else _function(x.name)
    result: jax.Array = function(*operands)
    return result


def evaluate(
    outputs: Sequence[Node],
    known: Mapping[Node, Any],
    read: Read | None = None,
    operate: Callable[..., Any] = apply,
) -> dict[Node, Any]:
    """The values of `outputs` and all that they need. `known` has at least the leaves' values."""
    values = dict(known)
    for x in ordered(outputs, known):
        args = [values[arg] for arg in x.args]
        if x.name == "literal":
            values[x] = x.value
        elif x.name == "load":
            assert read is not None
            values[x] = read(x, *args)
        else:
            values[x] = operate(x, *args)
    return values


def read_from(tables: Sequence[jax.Array]) -> Read:
    """For one example and head, whose tables are `[rows, columns]`."""

    def read(x: Node, row: Any, column: Any) -> jax.Array:
        entries = tables[x.data].at[tuple(jnp.broadcast_arrays(row, column))]
        return entries.get(mode="clip", wrap_negative_indices=False).astype(x.dtype)

    return read


def _with_rule(rule: CustomRule) -> Callable[..., jax.Array]:
    def run(output: Node, *args: Any) -> Any:
        value = evaluate([output], {argument(n, x.dtype): x for n, x in enumerate(args)})[output]
        # Of the operands' shape, and varying over all their mesh axes, whichever of them it uses.
        return sum((jnp.zeros_like(x, output.dtype) for x in args), jnp.asarray(value))

    def jvp(point: Any, direction: Any) -> tuple[Any, Any]:
        pairs = zip(point, direction, strict=True)
        tangents = (x if dx.dtype == jax.dtypes.float0 else dx for x, dx in pairs)
        return function(*point), run(rule.tangent, *point, *tangents)

    if rule.value.dtype.kind != "f":
        return functools.partial(run, rule.value)
    function: Any = jax.custom_jvp(lambda *args: run(rule.value, *args))
    function.defjvp(jvp)
    return function


def _function(name: str) -> Any:
    return getattr(jnp if name in ("rint", "log2") else jax.lax, name)
