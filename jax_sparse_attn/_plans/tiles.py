"""The tile engine's plan. `common/tile_walk.h` reads what this file writes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints, expand_ranges, stack_padded
from ..masks import Mask, full
from ..masks._boxes import TILE, Bits, pack_bits, unpack_bits
from .arrays import array_module
from .cover import Cover, cover

WORDS_PER_ROW = TILE // 32

T = TypeVar("T")


class TileLists(NamedTuple):
    """For each block row (a row or a column of tiles), the tiles that it meets.

    Every array has the pattern's leading axes. Matrices with less to store are padded with zeros.
    """

    order: Any  # int32 [block rows]: the block rows, longest first
    offsets: Any  # int32 [block rows + 1]: each block row's range of runs
    # int32 [runs, 4]: the first tile, the number of tiles, their slot in `bits` or FULL, and how
    # many tiles are listed before them.
    runs: Any
    bits: Any  # uint32 [slots, TILE, WORDS_PER_ROW]: one row for each token of the block row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TilePlan:
    by_query: TileLists
    by_key: TileLists
    # The most tiles in any one matrix: plain XLA needs a static bound.
    max_tiles: int = field(metadata={"static": True})
    # The most runs in a block row by query, rounded up to a power of two, and the most tiles,
    # rounded down to one.
    max_runs: int = field(metadata={"static": True})
    longest: int = field(metadata={"static": True})

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.by_query.order.shape[:-1])

    @property
    def block_rows(self) -> Shape:
        return self.by_query.order.shape[-1], self.by_key.order.shape[-1]

    def matrices(self, by_key: bool = False) -> list[TileLists]:
        """Each matrix's lists, in row-major order."""
        lists = self.by_key if by_key else self.by_query
        return [TileLists(*(x[i] for x in lists)) for i in np.ndindex(self.batch_shape)]


def reshape_leading(tree: T, rank: int, batch_shape: tuple[int, ...]) -> T:
    """Replaces the first `rank` axes of every leaf."""
    reshaped: T = jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[rank:]), tree)
    return reshaped


def plan_tiles(mask: Mask, shape: Shape) -> TilePlan:
    """The plan of `mask`, as NumPy arrays."""
    mask._check_shape(shape)
    # An empty batch still needs its arrays' trailing shapes.
    planned = mask._matrices() or [~full()]
    distinct = {matrix: both_lists(cover(matrix, shape)) for matrix in dict.fromkeys(planned)}
    return stack_lists([distinct[matrix] for matrix in planned], mask._batch_shape)


def stack_lists(
    matrices: list[tuple[TileLists, TileLists]], batch_shape: tuple[int, ...]
) -> TilePlan:
    """The plan of each matrix's lists by query and by key, stacked along `batch_shape`."""
    by_query, by_key = jax.tree.map(lambda *x: stack_padded(x, batch_shape, 0), *matrices)
    by_query, by_key = (x._replace(runs=numbered(x.runs)) for x in (by_query, by_key))
    max_tiles = int(by_query.runs[..., 1].sum(axis=-1).max(initial=0))
    max_runs = 1 << (int(np.diff(by_query.offsets).max(initial=1)) - 1).bit_length()
    longest = 1 << int(block_row_lengths(by_query).max(initial=1)).bit_length() - 1
    return TilePlan(by_query, by_key, max_tiles, max_runs, longest)


def numbered(runs: Any) -> Any:
    """Fills in each run's last column: the number of tiles that are listed before it."""
    counts = runs[..., 1:2]
    before = counts.cumsum(axis=-2, dtype=np.int32) - counts
    return array_module(runs).concatenate([runs[..., :3], before], axis=-1)


def block_row_lengths(lists: TileLists) -> Ints:
    ends = np.insert(lists.runs[..., 1], 0, 0, axis=-1).cumsum(axis=-1)
    return np.diff(np.take_along_axis(ends, lists.offsets, axis=-1))


def tile_cost(plan: TilePlan) -> int:
    """The plan's cost in tiles. Starting and finishing a block row takes as long as one more."""
    return int(plan.by_query.runs[..., 1].sum(dtype=np.int64) + plan.by_query.order.size)


def both_lists(found: Cover) -> tuple[TileLists, TileLists]:
    transposed = np.empty_like(found.bits)
    for start in range(0, len(transposed), 64):
        flags = unpack_bits(found.bits[start : start + 64])
        transposed[start : start + 64] = pack_bits(np.ascontiguousarray(flags.mT))
    return (
        lists_of_squares(
            found.rows, found.columns, found.sides, found.slots, found.bits, found.grid[0]
        ),
        lists_of_squares(
            found.columns, found.rows, found.sides, found.slots, transposed, found.grid[1]
        ),
    )


def lists_of_squares(
    first_block_row: Ints, first_tile: Ints, sides: Ints, slots: Ints, bits: Bits, block_rows: int
) -> TileLists:
    square, block_row = expand_ranges(first_block_row, sides)
    order = np.argsort(block_row << 32 | first_tile[square], kind="stable")
    square, block_row = square[order], block_row[order]
    first, count, slot = first_tile[square], sides[square], slots[square]

    opens_run = np.ones(len(block_row), bool)
    opens_run[1:] = (
        (np.diff(block_row) != 0) | (np.diff(slot) != 0) | (np.diff(first) != count[:-1])
    )
    starts = np.flatnonzero(opens_run)
    runs = np.stack([first[starts], np.add.reduceat(count, starts), slot[starts]], axis=-1)
    return lists_of_runs(block_row[starts], runs, bits.view("<u4"), block_rows)


def lists_of_runs(block_row: Ints, runs: Ints, bits: Any, block_rows: int) -> TileLists:
    """`block_row` gives each run's block row, in rising order."""
    lengths = np.bincount(block_row, runs[:, 1], minlength=block_rows)
    return TileLists(
        order=np.argsort(-lengths, kind="stable").astype(np.int32),
        offsets=np.searchsorted(block_row, np.arange(block_rows + 1)).astype(np.int32),
        runs=_not_empty(runs.astype(np.int32)),
        bits=_not_empty(bits),
    )


def _not_empty(array: Any) -> Any:
    """XLA cannot gather from an empty array, so one unused entry stands in."""
    return array if len(array) else np.zeros((1, *array.shape[1:]), array.dtype)
