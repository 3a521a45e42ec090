"""Interval arithmetic: bounds on a node over whole blocks of pairs, at no cost for each pair.

Bounds of NaN say that the value may be anything, NaN included.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import Shape
from .evaluate import apply, evaluate, read_from
from .nodes import BOOL, KEY, QUERY, Node, ordered

Array = jax.Array

# Operations that never fall as an operand rises.
_RISING = """min max floor ceil rint round sign sqrt cbrt exp exp2 expm1 log log1p log2 logistic
tanh asinh atan erf bfloat16 float16 stop_gradient""".split()


class Bounds(NamedTuple):
    low: Any
    high: Any


def bounds_over_blocks(
    output: Node, tables: Sequence[Array], grid: Shape, block: Shape, rows: Array, columns: Array
) -> Bounds:
    """Bounds on `output` in the blocks at `rows` and `columns`, of a matrix of `grid` blocks."""
    found: dict[Node, Bounds] = {}
    for leaf, count, side, which in zip((QUERY, KEY), grid, block, (rows, columns), strict=True):
        # What depends on one token alone is computed for each, and bounded exactly.
        own = [x for x in ordered([output]) if x.depends - {"load"} <= {leaf.name}]
        tokens = jax.lax.iota(np.int32, count * side).reshape(count, side)
        for x, values in evaluate(own, {leaf: tokens}, read_from(tables)).items():
            if leaf.name in x.depends:
                found[x] = Bounds(*(_at(end, which) for end in _of_rows(values)))
            else:
                found[x] = Bounds(values, values)
    after_a_load = set[Node]()
    for x in ordered([output], found):
        args = [found[arg] for arg in x.args]
        found[x] = _of_load(x, tables, *args) if x.name == "load" else _of_operation(x, *args)
        is_chained = not after_a_load.isdisjoint(x.args)
        if is_chained and x.name == "load":
            # XLA's time to compile a chain of fused gathers grows exponentially with its length.
            found[x] = jax.lax.optimization_barrier(found[x])
        if is_chained or x.name == "load":
            after_a_load.add(x)
    return found[output]


def _of_rows(values: Array) -> Bounds:
    """Each row's bounds, in one reduction: XLA would fuse two into every use and compile slowly."""
    limits = np.array([False, True]) if values.dtype == BOOL else np.array([-np.inf, np.inf])
    if values.dtype.kind in "iu":
        limits = np.array(_anything(values.dtype))
    lowest, highest = limits.astype(values.dtype)

    def join(a: Any, b: Any) -> Any:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])

    return Bounds(*jax.lax.reduce((values, values), (highest, lowest), join, (1,)))


def _of_operation(x: Node, *args: Bounds) -> Bounds:
    at_low, at_high = (apply(x, *ends) for ends in zip(*args, strict=True))
    found = _by_rule(x, *args) or _anything(x.dtype)
    is_point = functools.reduce(jnp.logical_and, (low == high for low, high in args))
    if x.name in _RISING or (x.dtype == BOOL and x.name in ("bitwise_and", "bitwise_or")):
        found = Bounds(at_low, at_high)
    if x.dtype.kind == "f":
        found = _either(found.low <= found.high, found, _anything(x.dtype))
    return _either(is_point, Bounds(at_low, at_low), found)


def _by_rule(x: Node, a: Bounds, *more: Bounds) -> Bounds | None:
    b = more[0] if more else a
    match x.name:
        case "lt":
            return Bounds(a.high < b.low, ~(a.low >= b.high))
        case "le":
            return Bounds(a.high <= b.low, ~(a.low > b.high))
        case "eq" | "ne":
            may, must = (
                ~((a.low > b.high) | (b.low > a.high)),
                (a.low == b.high) & (b.low == a.high),
            )
            return Bounds(must, may) if x.name == "eq" else Bounds(~may, ~must)
        case "select":
            both = Bounds(jnp.minimum(b.low, more[1].low), jnp.maximum(b.high, more[1].high))
            return _either(a.low, b, _either(a.high, both, more[1]))
        case "abs" | "mul" if x.args[0] is x.args[-1]:
            corners = _of_corners(x, *[Bounds(*map(abs, a))] * len(x.args))
            return _either(
                (a.low < 0) & (a.high > 0), Bounds(corners.low.clip(max=0), corners.high), corners
            )
        case "add" | "sub" | "mul" | "neg" | "convert":
            return _of_corners(x, a, *more)
        case "bitwise_xor" if x.dtype == BOOL:
            return _of_corners(x, a, b)
        case "div":
            return _either((b.low > 0) | (b.high < 0), _of_corners(x, a, b), _anything(x.dtype))
        case "shift_right_arithmetic" if x.dtype.kind == "i":
            return _either(b.low >= 0, _of_corners(x, a, b), _anything(x.dtype))
        case "rem" if x.dtype.kind != "f":
            is_in_one_period = jax.lax.div(*jnp.broadcast_arrays(a.low, b.low)) == jax.lax.div(
                *jnp.broadcast_arrays(a.high, b.low)
            )
            whole = Bounds(jnp.where(a.low < 0, 1 - b.high, 0), b.high - 1)
            found = _either(is_in_one_period & (b.low == b.high), _of_corners(x, a, b), whole)
            return _either(b.low > 0, found, _anything(x.dtype))
    return None


def _of_corners(x: Node, *args: Bounds) -> Bounds:
    """For an operation that is monotonic in each operand, unless it overflows."""
    corners = [*itertools.product(*args)]
    values = [apply(x, *corner) for corner in corners]
    found = Bounds(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))
    if x.dtype.kind == "f":
        return _either(jnp.isfinite(found.high - found.low), found, _anything(x.dtype))
    if x.dtype == BOOL or x.name == "shift_right_arithmetic":
        return found
    # To detect overflow, evaluate the corners again in floats, which do not wrap around.
    limits = np.iinfo(x.dtype)
    fits: Any = True
    for corner in corners:
        rough = [jnp.asarray(end, np.float32) for end in corner]
        value = rough[0] if x.name == "convert" else apply(x, *rough)
        fits &= (value >= 0.999 * limits.min) & (value < 0.999 * limits.max)
    if limits.min == 0 and x.name == "sub":
        fits &= args[0].low >= args[1].high
    return _either(fits, found, _anything(x.dtype))


def _of_load(x: Node, tables: Sequence[Array], row: Bounds, column: Bounds) -> Bounds:
    table, is_one_row = tables[x.data].astype(x.dtype), row.low == row.high
    found = Bounds(table.min(), table.max())
    if x.dtype == BOOL:
        first, last = (jnp.clip(end, 0, table.shape[1] - 1) for end in column)
        before = jnp.cumulative_sum(table, axis=1, dtype=np.int32, include_initial=True)
        count = _at(before, row.low, last + 1) - _at(before, row.low, first)
        return _either(is_one_row, Bounds(count > last - first, count > 0), found)
    entry = _at(table, row.low, column.low)
    return _either(is_one_row & (column.low == column.high), Bounds(entry, entry), found)


def _anything(dtype: np.dtype[Any]) -> Bounds:
    if dtype.kind in "iu":
        return Bounds(dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max))
    return Bounds(np.False_, np.True_) if dtype == BOOL else Bounds(*[dtype.type(np.nan)] * 2)


def _either(condition: Any, first: Bounds, second: Bounds) -> Bounds:
    return Bounds(*map(functools.partial(jnp.where, condition), first, second))


def _at(table: Array, *indices: Any) -> Array:
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)
