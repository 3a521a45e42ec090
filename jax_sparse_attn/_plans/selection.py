"""Selects submatrices of a concrete plan, for a sequence that is split over devices.

Tokens are selected in *units*, which hold whole tiles and whole blocks. All arrays are NumPy's.
"""

from typing import NamedTuple

import numpy as np

from .._numpy import Ints, expand_ranges, stack_padded
from ..masks._boxes import TILE
from .cover import FULL
from .plan import Plan
from .rows import BlockBits, RowPlan, entry_rows, from_row_major, plan_rows
from .tile_blocks import runs_of
from .tiles import TileLists, TilePlan, lists_of_runs, stack_lists

# A pair on rows takes about as long as this many on tiles.
_COST_OF_A_GATHERED_PAIR = 50


class Spans(NamedTuple):
    """Each span says that one unit of queries meets the units of keys in `[first, stop)`."""

    query: Ints
    first: Ints
    stop: Ints
    pairs: np.ndarray  # the work for each unit of keys, counted as pairs on tiles in one matrix

    def where(self, kept: np.ndarray) -> "Spans":
        return Spans(*(x[kept] for x in self))

    def causal(self, ahead: int) -> "Spans":
        """The spans that causality leaves, if queries stand up to `ahead` units past their rows."""
        clipped = self._replace(stop=np.minimum(self.stop, self.query + ahead + 1))
        return clipped.where(clipped.first < clipped.stop)


def unit_of(plan: Plan) -> int:
    return TILE if plan.rows is None else max(TILE, *plan.rows.block)


def spans_of(plan: Plan) -> Spans:
    unit, matrices = unit_of(plan), np.prod(plan.batch_shape)
    if plan.tiles is not None:
        block_row, first, count, _ = np.concatenate(
            [runs_of(x) for x in plan.tiles.matrices()], axis=1
        )
        tiles = unit // TILE
        pairs = np.full(len(block_row), TILE * unit / matrices)
        return Spans(block_row // tiles, first // tiles, -(-(first + count) // tiles), pairs)
    assert plan.rows is not None
    block_rows, (height, width) = entry_rows(plan.rows.by_query), plan.rows.block
    queries = block_rows[block_rows >= 0].astype(np.int64) * height // unit
    keys = plan.rows.by_query.indices[block_rows >= 0].astype(np.int64) * width // unit
    numbers, entries = np.unique(queries << 32 | keys, return_counts=True)
    queries, keys = np.divmod(numbers, 2**32)
    pairs = entries * (height * width * _COST_OF_A_GATHERED_PAIR / matrices)
    return Spans(queries, keys, keys + 1, pairs)


def select(plan: Plan, queries: Ints, keys: Ints) -> tuple[Plan, Ints | None]:
    """A plan for each row of `queries` and `keys`, which list rising units and are padded with -1.

    If `plan` has rows, it also returns each entry's place in its value layout, or -1 for padding.
    """
    unit = unit_of(plan)
    tiles = plan.tiles and _select_tiles(plan.tiles, unit, queries, keys)
    rows, places = _select_rows(plan.rows, unit, queries, keys) if plan.rows else (None, None)
    return Plan(tiles, rows, plan.fill), places


def _block_rows_in(units: Ints, per_unit: int, block_rows: int) -> Ints:
    chosen = (units[units >= 0, None] * per_unit + np.arange(per_unit)).ravel()
    return chosen[chosen < block_rows]


def _select_tiles(plan: TilePlan, unit: int, queries: Ints, keys: Ints) -> TilePlan:
    def one_side(lists: TileLists, own: Ints, others: Ints, other_block_rows: int) -> TileLists:
        block_rows = _block_rows_in(own, unit // TILE, len(lists.order))
        tiles = _block_rows_in(others, unit // TILE, other_block_rows)
        block_row, run = expand_ranges(
            lists.offsets[block_rows], np.diff(lists.offsets)[block_rows]
        )
        first, count, slot = lists.runs[run, :3].T
        first, stop = np.searchsorted(tiles, [first, first + count])
        used = np.unique(slot[(first < stop) & (slot != FULL)])
        slot = np.where(slot == FULL, FULL, np.searchsorted(used, slot))
        runs = np.stack([first, stop - first, slot], axis=-1)[first < stop]
        return lists_of_runs(
            block_row[first < stop], runs, lists.bits[used], len(own) * unit // TILE
        )

    matrices = [
        (
            one_side(by_query, rows, columns, len(by_key.order)),
            one_side(by_key, columns, rows, len(by_query.order)),
        )
        for rows, columns in zip(queries, keys, strict=True)
        for by_query, by_key in zip(plan.matrices(), plan.matrices(by_key=True), strict=True)
    ]
    return stack_lists(matrices, (len(queries), *plan.batch_shape))


def _select_rows(plan: RowPlan, unit: int, queries: Ints, keys: Ints) -> tuple[RowPlan, Ints]:
    assert plan.by_key is not None
    (height, width), key_block_rows = plan.block, plan.by_key.offsets.shape[-1] - 1

    def one_matrix(matrix: tuple[int, ...], rows: Ints, columns: Ints) -> Ints:
        offsets, indices = plan.by_query.offsets[matrix], plan.by_query.indices[matrix]
        block_rows = _block_rows_in(rows, unit // height, len(offsets) - 1)
        others = _block_rows_in(columns, unit // width, key_block_rows)
        renumbered = np.full(key_block_rows + 1, -1)  # The last stands for padding.
        renumbered[others] = np.arange(len(others))
        block_row, entry = expand_ranges(offsets[block_rows], np.diff(offsets)[block_rows])
        place = entry if plan.by_query.places is None else plan.by_query.places[matrix][entry]
        entries = np.stack([block_row, renumbered[indices[entry]], place], axis=-1)
        entries = entries[entries[:, 1] >= 0]
        # XLA crashes on a gradient through shard_map with an empty operand, so padding stands in.
        return entries if len(entries) else np.array([[len(rows) * unit // height, -1, -1]])

    matrices = [
        one_matrix(matrix, rows, columns)
        for rows, columns in zip(queries, keys, strict=True)
        for matrix in np.ndindex(plan.batch_shape)
    ]
    leading = len(queries), *plan.batch_shape
    shape = queries.shape[1] * unit, keys.shape[1] * unit
    lists = from_row_major(matrices, leading, shape[0] // height)
    places = stack_padded([x[:, 2].astype(np.int32) for x in matrices], leading, -1)
    bits = plan.bits and _select_bits(plan.bits, places)
    return plan_rows(lists, shape, plan.block, bits), places


def _select_bits(bits: BlockBits, places: Ints) -> BlockBits:
    slots, tables = np.take_along_axis(bits.slots[None], places, axis=-1), []
    for index in np.ndindex(places.shape[:-1]):
        used = np.union1d(0, slots[index].clip(0))  # XLA cannot gather from an empty table.
        slots[index] = np.where(slots[index] < 0, -1, np.searchsorted(used, slots[index]))
        tables.append(bits.table[index[1:]][used])
    return BlockBits(slots, stack_padded(tables, places.shape[:-1], 0))
