"""Operations on scalars, as a graph. Equal nodes are one object, so equal programs compare equal.

A node has one of seven dtypes: bool, and the floats and ints of 32 and 64 bits. Its name is that of
a function in `jax.lax`, or one of those that `evaluate.py` defines.
"""

import weakref
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, INT = np.dtype(bool), np.dtype(np.int32)
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})

# Index arithmetic on literals is done at once, so that a constant index is a literal.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "bitwise_and": np.bitwise_and,
}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Made by `node`, and never directly."""

    name: str
    dtype: np.dtype[Any]
    args: tuple["Node", ...]
    data: Any  # a literal's bytes, a table's number, or a custom_jvp's rule
    depends: frozenset[str]  # the names of the leaves below it, and "load" if it reads a table
    # Its change when query and key both grow by one, or None if that varies. It is 0 for `i - j`.
    drift: int | None

    @property
    def value(self) -> Any:
        """None unless it is a literal."""
        return np.frombuffer(self.data, self.dtype)[0] if self.name == "literal" else None

    def with_args(self, args: Iterable["Node"]) -> "Node":
        return node(self.name, self.dtype, tuple(args), self.data)

    def __repr__(self) -> str:
        return self.name if self.value is None else str(self.value)


@dataclass(frozen=True)
class CustomRule:
    """One element of a `custom_jvp` function's result, from the leaves that `argument` makes."""

    value: Node  # of the function's operands
    tangent: Node  # of those, and then of their tangents


_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def node(name: str, dtype: Any, args: tuple[Node, ...] = (), data: Any = None) -> Node:
    dtype = np.dtype(dtype)
    if args and (simpler := _simplified(name, dtype, args)) is not None:
        return simpler
    if (found := _nodes.get(key := (name, dtype, args, data))) is not None:
        return found
    own = {name} if name == "load" or not (args or name == "literal") else set()
    depends = frozenset(own).union(*(x.depends for x in args))
    return _nodes.setdefault(key, Node(*key, depends, _drift(name, dtype, args)))


def literal(value: Any, dtype: Any = INT) -> Node:
    with np.errstate(over="ignore"):
        return node("literal", dtype, data=np.asarray(value).astype(dtype).tobytes())


def argument(number: int, dtype: Any) -> Node:
    return node("argument", dtype, data=number)


def op(name: str, *args: Any) -> Node:
    """Numbers among the operands take the dtype of the others."""
    dtype = next(x.dtype for x in args[name == "select" :] if isinstance(x, Node))
    nodes = tuple(x if isinstance(x, Node) else literal(x, dtype) for x in args)
    return node(name, BOOL if name in COMPARISONS else dtype, nodes)


def convert(x: Node, dtype: Any) -> Node:
    if x.dtype == dtype:
        return x
    return op("ne", x, 0) if dtype == BOOL else node("convert", dtype, (x,))


def clamp(x: Node, low: Any, high: Any) -> Node:
    return op("min", op("max", x, low), high)


def load(table: int, dtype: Any, row: Node, column: Node) -> Node:
    """From a table `[*batch, heads, rows, columns]`. An index out of range may give any entry."""
    return node("load", dtype, (row, column), table)


def ordered(outputs: Iterable[Node | None], known: Container[Node] = ()) -> list[Node]:
    """All nodes that `outputs` need, each after its operands. It stops at `known` nodes."""
    done: dict[Node, None] = {}
    stack = [(x, False) for x in outputs if x is not None][::-1]
    while stack:
        x, has_operands = stack.pop()
        if has_operands:
            done[x] = None
        elif x not in done and x not in known:
            stack += [(x, True), *((arg, False) for arg in reversed(x.args))]
    return [*done]


def _simplified(name: str, dtype: np.dtype[Any], args: tuple[Node, ...]) -> Node | None:
    values, is_exact = [x.value for x in args], args[0].dtype.kind != "f"
    if all(x is not None for x in values):
        if name in _FOLDS and is_exact:
            with np.errstate(over="ignore"):
                return literal(_FOLDS[name](*values), dtype)
        if name == "convert" and (is_exact or dtype.kind == "f"):
            return literal(values[0], dtype)
    if name == "select" and values[0] is not None:
        return args[1 if values[0] else 2]
    if name == "convert" and dtype.kind == "f" and args[0].name == "abs":
        # A float's absolute value costs no instruction. Only -2**31 would differ.
        (signed,) = args[0].args
        if signed.name == "sub" and set(signed.args) == {QUERY, KEY}:
            return op("abs", convert(signed, dtype))
    if name == "div" and "score" in args[0].depends and _has_reciprocal(values[1]):
        return op("mul", args[0], 1 / values[1])
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(name)
    if neutral is not None and values[1] == neutral:
        return args[0]
    if neutral is not None and name != "sub" and values[0] == neutral:
        return args[1]
    return None


def _has_reciprocal(value: Any) -> bool:
    return isinstance(value, np.floating) and bool(2.0**-100 < abs(value) < 2.0**100)


def _drift(name: str, dtype: np.dtype[Any], args: tuple[Node, ...]) -> int | None:
    if not args:
        return {"query": 1, "key": 1, "literal": 0, "batch": 0, "head": 0, "offset": 0}.get(name)
    drifts = [x.drift for x in args if x.drift is not None]
    if len(drifts) < len(args):
        return None
    if not any(drifts):
        return 0
    if args[0].dtype.kind != "i":
        return None
    if name in ("add", "sub"):
        return drifts[0] + (drifts[1] if name == "add" else -drifts[1])
    if name == "neg" or (name == "convert" and dtype == np.int64):
        return -drifts[0] if name == "neg" else drifts[0]
    if name == "mul" and (factors := [x.value for x in args if x.value is not None]):
        return int(factors[0]) * sum(drifts)
    if name in (*COMPARISONS, "min", "max") and drifts[0] == drifts[1]:
        return 0 if name in COMPARISONS else drifts[0]
    return None


# A pair's query and key, counted from 0, and its place in the pattern's value layout.
QUERY, KEY, PLACE = (node(name, INT) for name in ("query", "key", "place"))
# These are in a user's function only until `hoisting.py` has made tables of them.
BATCH, HEAD, OFFSET = (node(name, INT) for name in ("batch", "head", "offset"))
ZERO = literal(0)
