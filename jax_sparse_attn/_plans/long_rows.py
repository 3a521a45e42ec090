"""Splits into chunks the long block rows, such as global tokens', that would set a GPU's time."""

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints, expand_ranges
from ..masks._boxes import TILE
from .subplans import Order, Split, Subplan
from .tile_blocks import runs_of
from .tiles import TileLists, block_row_lengths, lists_of_squares, stack_lists

_SHORTEST_CHUNK = 16
# A chunk is this many average block rows long. A block row of two chunks or more is split.
_AVERAGE_BLOCK_ROWS = 4
# Chunks are planned tile by tile, so larger plans are not split.
_MOST_TILES = 2**22


def split_long_rows(subplan: Subplan, shape: Shape) -> Split | None:
    plan = subplan.tiles
    lengths = [block_row_lengths(lists) for lists in (plan.by_query, plan.by_key)]
    matrices, total = int(np.prod(plan.batch_shape)), int(lengths[0].sum())
    if not 0 < total <= _MOST_TILES:
        return None
    longest = [x.reshape(matrices, -1).max(axis=0) for x in lengths]
    chunk = max(_AVERAGE_BLOCK_ROWS * total // matrices // max(map(len, longest)), _SHORTEST_CHUNK)
    rows, columns = (
        _Chunks(own, len(others), chunk) for own, others in zip(longest, longest[::-1], strict=True)
    )
    if not len(rows.heavy) + len(columns.heavy):
        return None

    def one_matrix(by_query: TileLists, by_key: TileLists) -> tuple[TileLists, TileLists]:
        block_row, first, count, slot = runs_of(by_query)
        run, tile = expand_ranges(first, count)
        row, column = rows.renumber(block_row[run], tile), columns.renumber(tile, block_row[run])
        ones = np.ones(len(run), np.int64)
        return (
            lists_of_squares(row, column, ones, slot[run], by_query.bits, rows.block_rows),
            lists_of_squares(column, row, ones, slot[run], by_key.bits, columns.block_rows),
        )

    both = map(one_matrix, plan.matrices(), plan.matrices(by_key=True))
    orders = jax.tree.map(
        lambda x: np.broadcast_to(x, plan.batch_shape + x.shape),
        (rows.order(subplan.queries, shape[0]), columns.order(subplan.keys, shape[1])),
    )
    fractions = [
        float(x.max() * matrices / total) if len(side.heavy) else 0.0
        for x, side in zip(longest, (rows, columns), strict=True)
    ]
    return Split(
        Subplan(stack_lists([*both], plan.batch_shape), *orders), (fractions[0], fractions[1])
    )


class _Chunks:
    """The split of one axis. A heavy block row keeps its first chunk; the rest are appended."""

    def __init__(self, lengths: Ints, others: int, chunk: int) -> None:
        self.heavy = np.flatnonzero(lengths >= 2 * chunk)
        self._count = int(lengths.max()) // chunk if len(self.heavy) else 1
        self._others, self._first_copy = others, len(lengths)
        self.block_rows = len(lengths) + len(self.heavy) * (self._count - 1)

    def renumber(self, block_row: Ints, tile: Ints) -> Ints:
        chunk = tile.astype(np.int64) * self._count // self._others
        return np.where(
            np.isin(block_row, self.heavy), self._block_row_of(block_row, chunk), block_row
        )

    def order(self, before: Order | None, length: int) -> Order | None:
        """The order after the split, for tokens that were in the order `before`."""
        if not len(self.heavy):
            return before
        tokens = np.arange(length) if before is None else before.addresses[0].clip(-1)
        block_rows = np.pad(tokens, (0, -len(tokens) % TILE), constant_values=-1).reshape(-1, TILE)
        copies = block_rows[self.heavy.repeat(self._count - 1)]
        return Order.of(np.concatenate([block_rows, copies]).ravel(), length)

    def _block_row_of(self, block_row: Ints, chunk: Ints) -> Ints:
        copy = np.searchsorted(self.heavy, block_row) * (self._count - 1) + chunk - 1
        return np.where(chunk > 0, self._first_copy + copy, block_row)
