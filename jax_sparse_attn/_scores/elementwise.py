"""JAX's elementwise primitives, in terms of the nodes that every backend has."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .nodes import BOOL, Node, clamp, convert, literal, node, op

_SAME_NAME = """add sub mul div rem min max neg abs sign floor ceil eq ne lt le sqrt rsqrt cbrt exp
exp2 expm1 log log1p log2 logistic tanh sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh
erf erfc nextafter shift_left shift_right_logical shift_right_arithmetic population_count""".split()
_RENAMED = {"add_any": "add", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
# Their results depend on how many bits a number is held in.
_OF_THE_BITS = frozenset({"bitcast_convert_type", "nextafter"})
_OF_UNSIGNED_BITS = frozenset({"shift_right_logical", "population_count"})

# Kernels read tables of these dtypes without widening them first.
NARROW = jnp.dtype(jnp.bfloat16), np.dtype(np.float16)


def wide(dtype: Any) -> np.dtype[Any]:
    """The dtype in which a node holds a value of `dtype`."""
    if dtype == BOOL or np.dtype(dtype).itemsize >= 4:
        return np.dtype(dtype)
    kinds = (jnp.floating, np.float32), (jnp.signedinteger, np.int32), (jnp.integer, np.uint32)
    return next(np.dtype(wider) for kind, wider in kinds if jnp.issubdtype(dtype, kind))


def narrowed(x: Node, dtype: Any) -> Node:
    """Rounds or wraps a result as its own dtype would."""
    if wide(dtype) == dtype:
        return x
    if x.dtype.kind == "f":
        return op(str(dtype), x)
    spare = 32 - jnp.iinfo(dtype).bits
    shift = "shift_right_arithmetic" if x.dtype.kind == "i" else "shift_right_logical"
    return op(shift, op("shift_left", x, spare), spare)


def cast(x: Node, dtype: Any) -> Node:
    if x.dtype.kind == "f" and jnp.issubdtype(dtype, jnp.integer) and wide(dtype) != dtype:
        return convert(clamp(convert(x, np.int32), *_limits(dtype)), wide(dtype))
    return narrowed(convert(x, wide(dtype)), dtype)


def refuses(name: str, operand: Any, result: Any) -> bool:
    """Whether a primitive that has a rule cannot take these dtypes."""
    if jnp.issubdtype(result, jnp.complexfloating) or jnp.issubdtype(result, jax.dtypes.extended):
        return True
    if name in _OF_THE_BITS:
        return not operand.itemsize == result.itemsize >= 4
    if name in _OF_UNSIGNED_BITS:
        return wide(operand) != operand and jnp.issubdtype(operand, jnp.signedinteger)
    return bool(jnp.issubdtype(result, jnp.floating) and result.itemsize < 2)


def rule_for(name: str, dtype: Any, params: dict[str, Any]) -> Callable[..., Node] | None:
    """A function from operand nodes to a result of `dtype`. None if `name` is not elementwise."""
    if name == "convert_element_type":
        return lambda x: cast(x, dtype)
    if name == "select_n":
        return select
    if name in (*_SAME_NAME, *_RENAMED, "stop_gradient"):
        rule: Any = functools.partial(op, _RENAMED.get(name, name))
    else:
        rule = _spelled_out(dtype, params).get(name)
    return rule and (lambda *args: narrowed(rule(*args), dtype))


def select(which: Node, *cases: Node) -> Node:
    """As `lax.select_n`: case number `which`, or the last if that is too large."""
    if which.dtype == BOOL:
        return op("select", which, cases[-1], cases[0])
    chosen = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        chosen = op("select", op("le", which, number), cases[number], chosen)
    return chosen


def _spelled_out(dtype: Any, params: dict[str, Any]) -> dict[str, Callable[..., Node]]:
    is_even = params.get("rounding_method") == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return {
        "gt": lambda a, b: op("lt", b, a),
        "ge": lambda a, b: op("le", b, a),
        "not": lambda x: op("bitwise_xor", x, literal(-1, x.dtype)),
        "is_finite": lambda x: op("lt", op("abs", x), np.inf),
        "round": lambda x: op("rint" if is_even else "round", x),
        "square": lambda x: op("mul", x, x),
        "one_minus_square": lambda x: op("sub", 1, op("mul", x, x)),
        "polynomial": lambda x, *coefficients: functools.reduce(
            lambda higher, next_one: op("add", op("mul", higher, x), next_one), coefficients[::-1]
        ),
        "pow": lambda a, b: op("pow", a, convert(b, a.dtype)),
        "integer_pow": lambda x: _power(x, params["y"]),
        "bitcast_convert_type": lambda x: node("bitcast", dtype, (x,)),
        "clamp": lambda low, x, high: op(
            "select", op("le", high, x), high, op("select", op("le", x, low), low, x)
        ),
    }


def _power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return op("div", 1, _power(x, -exponent))
    if exponent < 2:
        return x if exponent else literal(1, x.dtype)
    return op("mul", _power(op("mul", x, x), exponent // 2), _power(x, exponent % 2))


def _limits(dtype: Any) -> tuple[int, int]:
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
