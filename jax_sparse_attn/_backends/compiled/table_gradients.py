"""Where the backward kernels add up the gradients of the program's tables and the edge features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._scores import derivatives
from ..._scores.nodes import KEY, PLACE, QUERY, ZERO, Node, node
from ..._scores.program import Program
from ..call import Call
from ..operands import Inputs, Options
from ..result_types import accumulator_dtype

# The size of ExactSum in common/sums.h.
EXACT_SUM_BYTES = {"float32": 96, "float64": 688}


@dataclass(frozen=True)
class _Result:
    table: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    words: int = 1  # for each entry: 1 unless the sum is exact
    multiple: int = 1  # that its rows are padded to


@dataclass(frozen=True)
class TableGradients:
    program: Program | None
    results: tuple[_Result, ...]
    wanted: tuple[Any, ...]  # the type of each table's gradient, or None
    # The indices of edge_key's and edge_value's gradients among the edge results; -1 if unwanted.
    edge_results: tuple[int, int] = (-1, -1)

    @staticmethod
    def of(
        call: Call,
        inputs: Inputs,
        wanted: Inputs,
        differentiate: Callable[..., Program] = derivatives.with_gradients,
    ) -> "TableGradients":
        found = TableGradients(None, (), wanted.tables)
        if call.options.program is not None:
            found = TableGradients._of_program(call.options, inputs, wanted, differentiate)
        edges = [
            n for n, x in enumerate(wanted.tables) if n in call.options.edges and x is not None
        ]
        # No two tasks may add to one entry. An entry that only one head adds to is rounded at once.
        heads = max(call.key_heads * call.key_repeats, call.plan.batch_shape[-1])
        heads = max(heads, *(wanted.tables[n].shape[-3] for n in edges), 1)
        leading = (*wanted.query.shape[:-3], heads)
        is_final = all(wanted.tables[n].shape[:-2] == leading for n in edges)
        is_narrow = is_final and heads == call.heads and call.direction == "backward"
        dtype = call.dtype if is_narrow else accumulator_dtype(call.dtype)
        results = (
            _Result(n, leading + wanted.tables[n].shape[-2:], dtype, 1, call.row_multiple)
            for n in edges
        )
        key, value = (edges.index(n) if n in edges else -1 for n in call.options.edges)
        return replace(found, results=(*found.results, *results), edge_results=(key, value))

    @staticmethod
    def _of_program(
        options: Options, inputs: Inputs, wanted: Inputs, differentiate: Callable[..., Program]
    ) -> "TableGradients":
        moving = tuple((n, n) for n, x in enumerate(wanted.tables) if x is not None)
        program = differentiate(options.program, moving)
        if options.only_tables:
            program = replace(derivatives.only_sums(program), ignores_values=True)
        *batch, _, heads, _ = wanted.query.shape
        results, sums = list[_Result](), list[Node]()
        for table in dict.fromkeys(x.data for x in program.sums):
            own, shape = [x for x in program.sums if x.data == table], wanted.tables[table].shape
            indices, is_exact = {x.args[:2] for x in own}, options.reproducible
            if indices == {(ZERO, ZERO)}:
                # All of a head's thread blocks would wait for one address. Each key gets its own.
                own = [x.with_args((ZERO, KEY, x.args[2])) for x in own]
                shape = (*batch, heads, 1, inputs.key.shape[-3])
            elif is_exact and indices <= {(QUERY, KEY), (ZERO, PLACE)}:
                # Exact sums for each pair would be too large. Each pair gets a place of its own.
                shape, is_exact = (*batch, heads, *shape[-2:]), False
            sums += [_sum(x, len(results), is_exact) for x in own]
            results.append(_Result(table, shape, program.logit.dtype, _words(program, is_exact)))
        return TableGradients(replace(program, sums=tuple(sums)), tuple(results), wanted.tables)

    @staticmethod
    def of_row_sums(options: Options, like: jax.ShapeDtypeStruct) -> "TableGradients":
        """For a table `[..., N, T, 1]` of the logits' gradient. `like` is `[..., T, N]`."""
        program = derivatives.with_row_sums(options.program or Program.identity(like.dtype))
        *batch, queries, heads = like.shape
        words = _words(program, options.reproducible)
        result = _Result(0, (*batch, heads, queries, 1), like.dtype, words)
        sums = (_sum(program.sums[0], 0, options.reproducible),)
        wanted = like.update(shape=result.shape)
        return TableGradients(replace(program, sums=sums), (result,), (wanted,))

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        shapes = [
            (*x.shape[:-1], x.shape[-1] * x.words + -x.shape[-1] % x.multiple) for x in self.results
        ]
        if any(shape[-1] > np.iinfo(np.int32).max for shape in shapes):
            raise ValueError(
                "an array that score_mod indexes is too large for reproducible gradients: pass "
                "one with an entry for each pair as bias="
            )
        return [*map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in self.results))]

    def finish(self, sums: Sequence[jax.Array]) -> tuple[Any, ...]:
        """Each table's gradient, which may still have axes to be summed."""
        made = {
            x.table: y[..., : x.shape[-1] * x.words : x.words]
            for x, y in zip(self.results, sums, strict=True)
        }
        return tuple(
            made[n] if n in made else None if like is None else jnp.zeros(like.shape, like.dtype)
            for n, like in enumerate(self.wanted)
        )


def _sum(x: Node, result: int, is_exact: bool) -> Node:
    return node("exact_sum" if is_exact else "sum", x.dtype, x.args, result)


def _words(program: Program, is_exact: bool) -> int:
    dtype = program.logit.dtype
    return EXACT_SUM_BYTES[str(dtype)] // dtype.itemsize if is_exact else 1
