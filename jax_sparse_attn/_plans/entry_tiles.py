"""The tiles that concrete lists of single pairs touch, with the tokens in any order."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._inputs import block_grid
from .._numpy import Ints
from ..masks._boxes import TILE, TileBits
from .cover import Catalogue, Cover
from .rows import ENTRIES_PER_STEP, RowLists, RowPlan, entries_of
from .tiles import TilePlan, both_lists, stack_lists

# The token at each place, of the queries and of the keys.
Orders = tuple[Ints, Ints]

# Bounds a step's table of tiles to a few bytes for each key.
_MOST_BLOCK_ROWS_PER_STEP = 64


class _Step(NamedTuple):
    """A few whole block rows. `touched`, `tiles` and `rows` count from the first, row by row."""

    first_block_row: int
    touched: Ints
    # Each entry's tile, row and column.
    tiles: Ints
    rows: Ints
    columns: Ints


def count_tiles(plan: RowPlan, most: int) -> int:
    """The touched tiles of all matrices, without reordering. Counting stops past `most`."""
    count = 0
    for step in (step for lists in plan.matrices() for step in _steps(lists, plan, None)):
        if (count := count + len(step.touched)) > most:
            break
    return count


def plan_entry_tiles(plan: RowPlan, most: int, orders: Orders | None = None) -> TilePlan | None:
    """The tile plan of lists with no repeated pair. None if they touch more than `most` tiles."""
    grid, count, matrices = block_grid(plan.shape, (TILE, TILE)), 0, []
    for lists in plan.matrices():
        catalogue, found = Catalogue(), [np.empty((2, 0), np.int64)]
        for step in _steps(lists, plan, orders):
            if (count := count + len(step.touched)) > most:
                return None
            slots = catalogue.slots(_bits(step))
            found.append(np.stack([step.first_block_row * grid[1] + step.touched, slots]))
        numbers, slots = np.concatenate(found, axis=1)
        rows, columns = np.divmod(numbers, grid[1])
        cover = Cover(rows, columns, np.ones_like(slots), slots, catalogue.bits(), grid)
        matrices.append(both_lists(cover))
    return stack_lists(matrices, plan.batch_shape)


def has_repeats(plan: RowPlan) -> bool:
    """Lists by key are in rising order, so the copies of a pair lie side by side."""
    for offsets, queries, _ in plan.matrices(by_key=True):
        listed = queries[: offsets[-1]]
        is_copy = np.zeros(len(listed) + 1, bool)
        np.equal(listed[1:], listed[:-1], out=is_copy[1:-1])
        is_copy[offsets] = False
        if is_copy.any():
            return True
    return False


def _steps(lists: RowLists, plan: RowPlan, orders: Orders | None) -> Iterator[_Step]:
    height, width = block_grid(plan.shape, (TILE, TILE))
    block_rows = min(ENTRIES_PER_STEP * height // plan.num_entries + 1, _MOST_BLOCK_ROWS_PER_STEP)
    key_places = None if orders is None else np.argsort(orders[1]).astype(np.int32)
    for block_row in range(0, height, block_rows):
        first, stop = block_row * TILE, min((block_row + block_rows) * TILE, plan.shape[0])
        queries = np.arange(first, stop) if orders is None else orders[0][first:stop]
        rows, keys = entries_of(lists, queries)
        if len(keys):
            columns = keys if key_places is None else key_places.take(keys)
            tiles = (rows // TILE * width + columns // TILE).astype(np.intp)
            is_touched = np.zeros(block_rows * width, bool)
            is_touched[tiles] = True
            yield _Step(block_row, np.flatnonzero(is_touched), tiles, rows, columns)


def _bits(step: _Step) -> TileBits:
    slots = np.arange(len(step.touched))
    bits = np.zeros((len(slots), TILE, TILE // 8), np.uint8)
    starts = np.empty(step.touched[-1] + 1, np.intp)
    starts[step.touched] = slots * bits[0].size
    pairs = (step.rows & TILE - 1) * TILE + (step.columns & TILE - 1)
    bit = np.uint8(1) << (pairs.astype(np.uint8) & 7)
    # No bit is set twice, so adding does the work of `bitwise_or.at`, which is much slower.
    np.add.at(bits.ravel(), starts.take(step.tiles) + pairs // 8, bit)
    return TileBits(slots, bits)
