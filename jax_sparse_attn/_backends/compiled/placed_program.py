"""Kernels give a program a pair's places in the plan. These rewrites map places to tokens."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._plans.rows import RowPlan
from ..._scores.nodes import INT, KEY, PLACE, QUERY, ZERO, Node, clamp, load, op
from ..._scores.program import Program
from .bit_matrices import stored_blocks

Array = jax.Array


class PlacedProgram(NamedTuple):
    program: Program
    tables: tuple[Any, ...]

    def by_block(self, plan: RowPlan, offsets: Array | None) -> "PlacedProgram":
        """Looks up a pair's place in the value layout, for kernels that do not walk its entries."""
        tables = [*self.tables, stored_blocks(plan, numbered=True), offsets]
        row = QUERY
        if offsets is not None:
            row = op("add", QUERY, load(len(tables) - 1, INT, ZERO, ZERO))
        sides = [*zip((row, KEY), plan.block, strict=True)]
        block = (op("shift_right_arithmetic", x, side.bit_length() - 1) for x, side in sides)
        place = load(len(tables) - 2, INT, *block)
        for x, side in sides:
            place = op("add", op("mul", place, side), op("bitwise_and", x, side - 1))
        return PlacedProgram(self.program.substituted({PLACE: place}), tuple(tables))

    def with_tokens(self, queries: Array | None, keys: Array | None) -> "PlacedProgram":
        """Looks tokens up in `queries` and `keys`, tables `[..., 1, 1, places]` or None."""
        leaves, count = {}, len(self.tables)
        if queries is not None:
            leaves[QUERY], queries = load(count, INT, QUERY, ZERO), queries.mT
        if keys is not None:
            leaves[KEY] = load(count + 1, INT, ZERO, KEY)
        return PlacedProgram(self.program.substituted(leaves), (*self.tables, queries, keys))

    def only_where(self, addresses: Array) -> "PlacedProgram":
        """Drops the pairs of places with no query, whose NaN would reach the keys' gradients."""
        program = self.program
        if program.derivative is None:
            return self
        has_query = op("le", 0, load(len(self.tables), INT, QUERY, ZERO))
        logit = op("select", has_query, program.logit, -np.inf)
        return PlacedProgram(
            replace(program, logit=logit), (*self.tables, addresses[..., :1, :].mT)
        )

    def with_heads_as_rows(self, heads: int, group: int) -> "PlacedProgram":
        """For GQA packing, where each token has a row for each head of its group."""
        token, member = op("div", QUERY, group), op("rem", QUERY, group)

        def is_by_head(table: Any) -> bool:
            return table is not None and table.shape[-3] == heads

        def rule(x: Node, args: list[Node]) -> Node | None:
            if x.name == "load" and is_by_head(table := self.tables[x.data]):
                row = args[0] if x.args[0] is QUERY else clamp(args[0], 0, table.shape[-2] - 1)
                return x.with_args((op("add", op("mul", row, group), member), args[1]))
            return token if x is QUERY else None

        def packed(table: Array) -> Array:
            *batch, _, rows, columns = table.shape
            groups = table.reshape(*batch, heads // group, group, rows, columns)
            return groups.swapaxes(-2, -3).reshape(*batch, heads // group, -1, columns)

        tables = tuple(packed(x) if is_by_head(x) else x for x in self.tables)
        return PlacedProgram(self.program.rewritten(rule), tables)
