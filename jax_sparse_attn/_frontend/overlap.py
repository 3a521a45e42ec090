"""Has one side of a union drop the pairs that another has, by looking them up in its plan.

The lookup is part of the score program, so each side stays on its own route.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import Shape
from .._plans.cover import FULL
from .._plans.groups import GroupedLists, rows_of_lists
from .._plans.plan import Plan
from .._plans.rows import RowPlan, in_rising_order
from .._plans.tiles import TilePlan
from .._scores.hoisting import Tables
from .._scores.nodes import KEY, QUERY, ZERO, Node, op
from .._scores.program import Program
from ..masks._boxes import TILE


class _Runs(NamedTuple):
    """Each block row's runs of blocks, in rising order. Arrays have the plan's leading axes."""

    offsets: Any
    firsts: Any
    counts: Any  # None if each run is one block
    slots: Any  # None if every block keeps all of its pairs
    bits: Any  # [slots, words]
    block: Shape
    rows: int
    most_in_a_block_row: int

    @staticmethod
    def of_tiles(plan: TilePlan) -> "_Runs":
        lists, rows = plan.by_query, TILE * plan.block_rows[0]
        columns, bits = jnp.unstack(lists.runs[..., :3], axis=-1), jax.lax.collapse(lists.bits, -2)
        return _Runs._make((lists.offsets, *columns, bits, (TILE, TILE), rows, plan.max_runs))

    @staticmethod
    def of_rows(plan: RowPlan) -> "_Runs":
        slots, bits = plan.bits or (None, None)
        _, indices, slots = in_rising_order(plan.by_query, slots)
        most = min(plan.longest[0] // plan.block[1], plan.num_entries)
        return _Runs(
            plan.by_query.offsets, indices, None, slots, bits, plan.block, plan.shape[0], most
        )


def without_pairs_of(
    source: Plan | GroupedLists, offsets: jax.Array | None, program: Program, tables: Tables
) -> Program:
    """`program`, made to drop the pairs of `source`, where the first query has row `offsets`."""
    if any(x.size == 0 for x in jax.tree.leaves(source)):
        return program
    row = QUERY if offsets is None else op("add", QUERY, tables.load(offsets))
    if isinstance(source, GroupedLists):
        runs = _Runs.of_rows(rows_of_lists(source.lists, source.num_keys))
        group = tables.load(tables.with_rank(source.groups[..., None]), row, ZERO)
        row = op("select", _is_within(row, source.groups.shape[-1]), group, -1)
    elif source.tiles is None or source.rows_mask_tiles:
        assert source.rows is not None
        runs = _Runs.of_rows(source.rows)
    else:
        runs = _Runs.of_tiles(source.tiles)
    is_new = op("bitwise_xor", _has_pair(runs, row, tables), True)
    return replace(program, keeps=_all(is_new, *filter(None, [program.keeps])))


def _has_pair(runs: _Runs, row: Node, tables: Tables) -> Node:
    """Whether `runs` has the pair (`row`, KEY), by an unrolled binary search of its block row."""

    def reader(vector: jax.Array) -> Any:
        table = tables.with_rank(vector[..., None, :])
        return lambda index: tables.load(table, ZERO, index)

    sides = [*zip((row, KEY), runs.block, strict=True)]
    block_row, column = (
        op("shift_right_arithmetic", x, side.bit_length() - 1) for x, side in sides
    )
    offset, first = reader(runs.offsets), reader(runs.firsts)
    run, end = offset(block_row), offset(op("add", block_row, 1))
    for level in reversed(range(max(runs.most_in_a_block_row - 1, 0).bit_length())):
        later = op("add", run, 1 << level)
        is_past = _all(op("lt", later, end), op("le", first(later), column))
        run = op("select", is_past, later, run)

    count = 1 if runs.counts is None else reader(runs.counts)(run)
    along = op("sub", column, first(run))
    found = _all(_is_within(row, runs.rows), op("lt", run, end), op("le", 0, first(run)))
    found = _all(found, _is_within(along, count))
    if runs.slots is None:
        return found
    down, across = (op("bitwise_and", x, side - 1) for x, side in sides)
    slot, place = reader(runs.slots)(run), op("add", op("mul", down, runs.block[1]), across)
    bits = tables.with_rank(jax.lax.bitcast_convert_type(runs.bits, np.int32))
    word = tables.load(bits, slot, op("shift_right_arithmetic", place, 5))
    bit = op("bitwise_and", op("shift_right_arithmetic", word, op("bitwise_and", place, 31)), 1)
    return _all(found, op("bitwise_or", op("eq", slot, FULL), op("eq", bit, 1)))


def _is_within(x: Node, count: Node | int) -> Node:
    return _all(op("le", 0, x), op("lt", x, count))


def _all(first: Node, *others: Node) -> Node:
    return op("bitwise_and", first, _all(*others)) if others else first
