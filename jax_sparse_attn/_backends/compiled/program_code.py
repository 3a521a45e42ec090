"""A kernel's program as the numbers that a custom call carries. `common/program.h` reads them.

They name operations and tables, and never hold source code, so a stored program cannot carry any.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._scores.elementwise import wide
from ..._scores.nodes import BOOL, INT, KEY, QUERY, ZERO, Node, op, ordered
from ..._scores.program import Program
from ...masks._boxes import TILE
from ..call import ROW_MULTIPLE
from ..extensions import cpu_module
from .call_operands import pad_to

# In the order of `Type` in common/program.h.
TYPES = ("float32", "float64", "int32", "uint32", "int64", "uint64", "bfloat16", "float16", "bool")
SUMS = ("sum", "exact_sum")
# The tables' descriptors must fit in a kernel's arguments.
_MOST_TABLES = 192
# kDistanceMargin in common/program.h.
_DISTANCE_MARGIN = 2 * TILE


class Operation(NamedTuple):
    name: str
    type: str  # of its result, in which a bool is an int32; for a load, of its table
    args: tuple[int, ...]
    data: int  # a literal's bits, or a table's number. The sums' tables follow the others

    @property
    def reads_table(self) -> bool:
        return self.name in ("load", "by_query", "by_key", "by_distance", "by_pair", *SUMS)


class Code(NamedTuple):
    """A decoded program. Each output is an index into `operations`, or -1 if it is absent."""

    logit: int
    keeps: int
    survives: int
    derivative: int
    gradient: int
    gradient_tangent: int
    only_measures: int
    takes_maximum: int
    ignores_values: int
    operations: tuple[Operation, ...]


def encode(
    program: Program | None,
    tables: Sequence[Any],
    pads_vectors: bool = False,
    pads_pairs: bool = False,
) -> tuple[bytes, list[jax.Array]]:
    """The program's code, and the tables that it reads.

    With `pads_vectors`, those by query or by key fill whole tiles, so that no index needs a clamp.
    With `pads_pairs`, the rows of those by pair can be loaded 16 bytes at a time, and a thread's
    loads from those by distance need one clamp in all.
    """
    if program is None:
        return b"", []
    nodes = ordered(program.outputs)
    numbers: dict[Node | None, int] = {x: n for n, x in enumerate(nodes)}
    kinds = {x: _kind_of_load(x, pads_vectors, pads_pairs) for x in nodes if x.name == "load"}
    read = [*dict.fromkeys((x.data, kind) for x, kind in kinds.items())]
    operands = [_as_operand(tables[number], kind) for number, kind in read]
    if (count := len(read) + len(program.sums)) > _MOST_TABLES:
        raise ValueError(
            f"score_mod and mask_mod read and differentiate {count} arrays of a head, token or "
            f"distance, and the most is {_MOST_TABLES}: combine some outside the functions"
        )

    words = [numbers.get(x, -1) for x in program.outputs[:6]]
    words += [program.only_measures, program.takes_maximum, program.ignores_values]
    for x in nodes:
        name, dtype, data = kinds.get(x, x.name), INT if x.dtype == BOOL else x.dtype, 0
        if x in kinds:
            dtype = operands[data := read.index((x.data, name))].dtype
        elif name in SUMS:
            data = len(read) + x.data
        elif name == "literal":
            data = int(x.value.astype(dtype).view(f"i{dtype.itemsize}"))
        args = [*(numbers[arg] for arg in x.args), -1, -1, -1][:3]
        words += [_names().index(name), TYPES.index(str(dtype)), *args, data]
    return np.array(words, np.int64).tobytes(), operands


def decode(words: bytes) -> Code:
    numbers = np.frombuffer(words, np.int64)
    operations = tuple(
        Operation(_names()[code], TYPES[dtype], tuple(x for x in args if x >= 0), data)
        for code, dtype, *args, data in numbers[9:].reshape(-1, 6).tolist()
    )
    return Code._make((*numbers[:9].tolist(), operations))


def _names() -> list[str]:
    names: str = cpu_module().operations
    return names.split()


def _kind_of_load(x: Node, pads_vectors: bool, pads_pairs: bool) -> str:
    row, column = x.args
    if pads_pairs and (row, column) == (QUERY, KEY) and x.dtype == np.float32:
        return "by_pair"
    if pads_pairs and row is ZERO and column.name == "add":
        distance, start = column.args
        if distance is op("sub", QUERY, KEY) and start.depends <= {"load"}:
            return "by_distance"
    special = {(QUERY, ZERO): "by_query", (ZERO, KEY): "by_key"} if pads_vectors else {}
    return special.get((row, column), "load")


def _as_operand(table: jax.Array, kind: str) -> jax.Array:
    if kind == "load":
        return table
    if kind == "by_pair":
        return pad_to(table, ROW_MULTIPLE)
    wider = INT if table.dtype == BOOL else wide(table.dtype)
    if kind == "by_distance":
        margins = [(0, 0)] * (table.ndim - 1) + [(_DISTANCE_MARGIN,) * 2]
        return jnp.pad(table.astype(wider), margins)
    return pad_to((table.mT if kind == "by_query" else table).astype(wider), TILE)
