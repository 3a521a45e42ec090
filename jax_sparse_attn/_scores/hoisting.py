"""Takes out of a user's function what XLA can compute once for each head, token or distance.

Those subexpressions become tables, whose gradients kernels can sum by row, column or diagonal.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import Shape
from .elementwise import NARROW, wide
from .evaluate import evaluate
from .nodes import BATCH, COMPARISONS, HEAD, INT, KEY, OFFSET, QUERY, ZERO, Node, load, op, ordered

_POSITIONS = frozenset({"query", "key"})
_LINEAR = frozenset({"add", "sub", "neg", "convert", *_POSITIONS})
_CHEAP = _LINEAR | COMPARISONS | {"abs", "mul", "min", "max", "select", "bitwise_and", "bitwise_or"}
# Reading a table by distance costs a kernel about as much as this many cheap operations.
_OPERATIONS_PER_READ = 6


class Tables:
    """Collects the tables `[*batch, heads, rows, columns]` of one call."""

    def __init__(self, leading: tuple[int, ...], lengths: Shape, reproducible: bool) -> None:
        self.leading, self._lengths, self._reproducible = leading, lengths, reproducible
        self.arrays: list[jax.Array] = []

    def load(self, table: jax.Array, row: Node = QUERY, column: Node = KEY) -> Node:
        """A node that reads `table`, in which an axis of size 1 broadcasts."""
        if not any(x is table for x in self.arrays):
            self.arrays.append(table)
        number = next(n for n, x in enumerate(self.arrays) if x is table)
        sizes = zip((row, column), table.shape[-2:], strict=True)
        index = (ZERO if size == 1 and x in (QUERY, KEY) else x for x, size in sizes)
        return load(number, wide(table.dtype), *index)

    def with_rank(self, matrices: Any) -> jax.Array:
        """A table of `[..., rows, columns]`, whose leading axes broadcast."""
        return jnp.array(matrices, ndmin=len(self.leading) + 2, copy=False)

    def hoist(self, output: Node, closed_over: Sequence[Any], offsets: jax.Array | None) -> Node:
        """Rewrites `output`, which loads from the flattened `closed_over`, to load from tables."""
        (queries, keys), rank = self._lengths, len(self.leading) + 2
        examples = self._count(math.prod(self.leading[:-1]), 0)
        by_head = {
            BATCH: examples.reshape(*self.leading[:-1], 1, 1, 1),
            HEAD: self._count(self.leading[-1], -3),
            OFFSET: offsets,
        }

        @functools.cache
        def flat(number: int) -> jax.Array:
            array = jnp.asarray(closed_over[number])
            array = array if array.dtype in NARROW else array.astype(wide(array.dtype))
            return array.reshape(*(1,) * (rank - 1), -1)

        def table(x: Node, known: dict[Node, Any]) -> jax.Array:
            def read(y: Node, _: Any, index: Any) -> jax.Array:
                take = _take_in_order if self._reproducible else _take
                return take(flat(y.data).ravel().astype(y.dtype), jnp.asarray(index))

            return jnp.array(_guarded(x, by_head | known, read), ndmin=rank, copy=False)

        @functools.cache
        def placed(x: Node) -> Node:
            if _stays(x):
                args = [*map(placed, x.args)]
                return self.load(flat(x.data), *args) if x.name == "load" else x.with_args(args)
            if not x.depends >= _POSITIONS:
                return self.load(
                    table(x, {QUERY: self._count(queries, -2), KEY: self._count(keys, -1)})
                )
            distances = self._count(max(queries + keys - 1, 0), -1) - (keys - 1)
            by_distance = table(x, {QUERY: distances, KEY: np.int32(0)})
            # As a table and not a literal, so that one compiled kernel serves every length.
            first = self.load(jnp.full((1,) * rank, keys - 1, INT))
            return self.load(by_distance, ZERO, op("add", op("sub", QUERY, KEY), first))

        return placed(output)

    def _count(self, size: int, axis: int) -> jax.Array:
        shape = [1] * (len(self.leading) + 2)
        shape[axis] = size
        return jax.lax.iota(INT, size).reshape(shape)


def _stays(x: Node) -> bool:
    """Whether the kernels compute `x`, rather than read it from a table."""
    positions = x.depends & _POSITIONS
    if "score" in x.depends or not x.depends or (len(positions) == 2 and x.drift != 0):
        return True
    names = [y.name for y in ordered([x]) if y.depends & _POSITIONS]
    if len(positions) < 2:
        return bool(names) and _LINEAR.issuperset(names)
    return _CHEAP.issuperset(names) and len(names) <= _OPERATIONS_PER_READ + len(positions)


def _guarded(x: Node, known: dict[Node, Any], read: Any) -> jax.Array:
    """Evaluates `x`, with no gradient through entries whose value or derivative is not finite.

    Such an entry may serve only dropped pairs, and their gradient of 0 would turn to NaN on it.
    """
    values = evaluate([x], known, read)
    loads = [y for y in values if y.name == "load" and y.dtype.kind == "f"]
    if x.dtype.kind != "f" or x in loads or not loads:
        return jnp.asarray(values[x])

    def of_loads(*entries: Any) -> Any:
        return evaluate([x], known | dict(zip(loads, entries, strict=True)), read)[x]

    moving = [jnp.broadcast_to(values[y], values[x].shape) for y in loads]
    fixed = jax.lax.stop_gradient(moving)
    value, slope = jax.jvp(of_loads, fixed, [*map(jnp.ones_like, fixed)])
    is_finite = jnp.isfinite(value) & jnp.isfinite(slope)
    return jnp.asarray(of_loads(*map(functools.partial(jnp.where, is_finite), moving, fixed)))


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _take_in_order(array: jax.Array, index: jax.Array) -> jax.Array:
    """`_take`, whose transpose adds in a fixed order, as a GPU's scatter does not.

    Each entry is read once, and a scan copies it to the other places that ask for it.
    """
    if array.dtype.kind != "f" or index.size < 2:
        return _take(array, index)
    order = jnp.argsort(index.ravel())
    rising = _take(index.ravel(), order)
    is_first = jnp.diff(rising, prepend=-1) != 0
    firsts = jnp.where(is_first, _take(array, rising), 0)
    _, copies = jax.lax.associative_scan(
        lambda a, b: (a[0] | b[0], jnp.where(b[0], b[1], a[1])), (is_first, firsts)
    )
    return _take(copies, jnp.argsort(order)).reshape(index.shape)
