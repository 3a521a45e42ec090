"""Parts of a concrete plan, in units of whole tiles and blocks. All arrays are NumPy's."""

from typing import NamedTuple

import numpy as np

from .._numpy import Ints, expand_ranges
from ..masks._boxes import TILE
from .cover import FULL
from .engines import Plan
from .rows import RowPlan, entry_lines, from_row_major, plan_rows
from .tile_blocks import runs_of
from .tiles import TileLists, TilePlan, lists_of_runs, stack_lists

# A pair on rows takes about as long as this many on tiles.
_COST_OF_A_GATHERED_PAIR = 50


class Spans(NamedTuple):
    """Each says that a unit of queries meets the units of keys from `first` to before `stop`."""

    query: Ints
    first: Ints
    stop: Ints
    pairs: np.ndarray  # the work in each of those, as pairs on tiles in one matrix

    def where(self, kept: np.ndarray) -> "Spans":
        return Spans(*(x[kept] for x in self))

    def causal(self) -> "Spans":
        cut = self._replace(stop=np.minimum(self.stop, self.query + 1))
        return cut.where(cut.first < cut.stop)


def unit_of(plan: Plan) -> int:
    return TILE if plan.rows is None else max(TILE, *plan.rows.block)


def spans_of(plan: Plan) -> Spans:
    unit, matrices = unit_of(plan), np.prod(plan.batch_shape)
    if plan.tiles is not None:
        line, first, count, _ = np.concatenate([runs_of(x) for x in plan.tiles.matrices()], axis=1)
        tiles = unit // TILE
        pairs = np.full(len(line), TILE * unit / matrices)
        return Spans(line // tiles, first // tiles, -(-(first + count) // tiles), pairs)
    assert plan.rows is not None
    lines, (height, width) = entry_lines(plan.rows.by_query), plan.rows.block
    queries = lines[lines >= 0].astype(np.int64) * height // unit
    keys = plan.rows.by_query.indices[lines >= 0].astype(np.int64) * width // unit
    numbers, entries = np.unique(queries << 32 | keys, return_counts=True)
    queries, keys = np.divmod(numbers, 2**32)
    pairs = entries * (height * width * _COST_OF_A_GATHERED_PAIR / matrices)
    return Spans(queries, keys, keys + 1, pairs)


def select(plan: Plan, queries: Ints, keys: Ints) -> Plan:
    """A plan for each row of `queries` and `keys`, which list rising units, and then -1."""
    unit = unit_of(plan)
    return Plan(
        plan.tiles and _select_tiles(plan.tiles, unit, queries, keys),
        plan.rows and _select_rows(plan.rows, unit, queries, keys),
        plan.fill,
    )


def _lines_in(units: Ints, per_unit: int, lines: int) -> Ints:
    chosen = (units[units >= 0, None] * per_unit + np.arange(per_unit)).ravel()
    return chosen[chosen < lines]


def _select_tiles(plan: TilePlan, unit: int, queries: Ints, keys: Ints) -> TilePlan:
    def one_side(lists: TileLists, own: Ints, others: Ints, other_lines: int) -> TileLists:
        lines = _lines_in(own, unit // TILE, len(lists.order))
        tiles = _lines_in(others, unit // TILE, other_lines)
        line, run = expand_ranges(lists.offsets[lines], np.diff(lists.offsets)[lines])
        first, count, slot = lists.runs[run, :3].T
        first, stop = np.searchsorted(tiles, [first, first + count])
        used = np.unique(slot[(first < stop) & (slot != FULL)])
        slot = np.where(slot == FULL, FULL, np.searchsorted(used, slot))
        runs = np.stack([first, stop - first, slot], axis=-1)[first < stop]
        return lists_of_runs(line[first < stop], runs, lists.bits[used], len(own) * unit // TILE)

    matrices = [
        (
            one_side(by_query, rows, columns, len(by_key.order)),
            one_side(by_key, columns, rows, len(by_query.order)),
        )
        for rows, columns in zip(queries, keys, strict=True)
        for by_query, by_key in zip(plan.matrices(), plan.matrices(by_key=True), strict=True)
    ]
    return stack_lists(matrices, (len(queries), *plan.batch_shape))


def _select_rows(plan: RowPlan, unit: int, queries: Ints, keys: Ints) -> RowPlan:
    assert plan.by_key is not None
    assert plan.bits is None
    (height, width), key_lines = plan.block, plan.by_key.offsets.shape[-1] - 1

    def one_matrix(offsets: Ints, indices: Ints, rows: Ints, columns: Ints) -> Ints:
        lines = _lines_in(rows, unit // height, len(offsets) - 1)
        others = _lines_in(columns, unit // width, key_lines)
        renumbered = np.full(key_lines + 1, -1)  # The last stands for padding.
        renumbered[others] = np.arange(len(others))
        line, entry = expand_ranges(offsets[lines], np.diff(offsets)[lines])
        entries = np.stack([line, renumbered[indices[entry]]], axis=-1)
        return entries[entries[:, 1] >= 0]

    matrices = [
        one_matrix(plan.by_query.offsets[i], plan.by_query.indices[i], rows, columns)
        for rows, columns in zip(queries, keys, strict=True)
        for i in np.ndindex(plan.batch_shape)
    ]
    shape = queries.shape[1] * unit, keys.shape[1] * unit
    lists = from_row_major(matrices, (len(queries), *plan.batch_shape), shape[0] // height)
    return plan_rows(lists, shape, plan.block)
