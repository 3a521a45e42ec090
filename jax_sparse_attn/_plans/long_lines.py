"""Cuts up the rows and columns of tiles, such as global tokens', that would set a GPU's time."""

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints, expand_ranges
from ..masks._boxes import TILE
from .parts import Order, Part, Split
from .tile_blocks import runs_of
from .tiles import TileLists, line_lengths, lists_of_squares, stack_lists

_SHORTEST_PIECE = 16
# A piece is this many average lines long, and a line is cut from two pieces on.
_AVERAGE_LINES = 4
# Pieces are planned tile by tile.
_MOST_TILES = 2**22


def split_long_lines(part: Part, shape: Shape) -> Split | None:
    plan = part.tiles
    lengths = [line_lengths(lists) for lists in (plan.by_query, plan.by_key)]
    matrices, total = int(np.prod(plan.batch_shape)), int(lengths[0].sum())
    if not 0 < total <= _MOST_TILES:
        return None
    longest = [x.reshape(matrices, -1).max(axis=0) for x in lengths]
    piece = max(_AVERAGE_LINES * total // matrices // max(map(len, longest)), _SHORTEST_PIECE)
    rows, columns = (
        _Pieces(own, len(others), piece) for own, others in zip(longest, longest[::-1], strict=True)
    )
    if not len(rows.heavy) + len(columns.heavy):
        return None

    def one_matrix(by_query: TileLists, by_key: TileLists) -> tuple[TileLists, TileLists]:
        line, first, count, slot = runs_of(by_query)
        run, tile = expand_ranges(first, count)
        row, column = rows.renumber(line[run], tile), columns.renumber(tile, line[run])
        ones = np.ones(len(run), np.int64)
        return (
            lists_of_squares(row, column, ones, slot[run], by_query.bits, rows.lines),
            lists_of_squares(column, row, ones, slot[run], by_key.bits, columns.lines),
        )

    both = map(one_matrix, plan.matrices(), plan.matrices(by_key=True))
    orders = jax.tree.map(
        lambda x: np.broadcast_to(x, plan.batch_shape + x.shape),
        (rows.order(part.queries, shape[0]), columns.order(part.keys, shape[1])),
    )
    shares = [
        float(x.max() * matrices / total) if len(side.heavy) else 0.0
        for x, side in zip(longest, (rows, columns), strict=True)
    ]
    return Split(Part(stack_lists([*both], plan.batch_shape), *orders), (shares[0], shares[1]))


class _Pieces:
    """One axis. Each heavy line keeps its first piece, and the others become further lines."""

    def __init__(self, lengths: Ints, others: int, piece: int) -> None:
        self.heavy = np.flatnonzero(lengths >= 2 * piece)
        self._count = int(lengths.max()) // piece if len(self.heavy) else 1
        self._others, self._first_copy = others, len(lengths)
        self.lines = len(lengths) + len(self.heavy) * (self._count - 1)

    def renumber(self, line: Ints, tile: Ints) -> Ints:
        piece = tile.astype(np.int64) * self._count // self._others
        return np.where(np.isin(line, self.heavy), self._line_of(line, piece), line)

    def order(self, before: Order | None, length: int) -> Order | None:
        """Of tokens that were in the order `before`."""
        if not len(self.heavy):
            return before
        tokens = np.arange(length) if before is None else before.addresses[0].clip(-1)
        lines = np.pad(tokens, (0, -len(tokens) % TILE), constant_values=-1).reshape(-1, TILE)
        copies = lines[self.heavy.repeat(self._count - 1)]
        return Order.of(np.concatenate([lines, copies]).ravel(), length)

    def _line_of(self, line: Ints, piece: Ints) -> Ints:
        copy = np.searchsorted(self.heavy, line) * (self._count - 1) + piece - 1
        return np.where(piece > 0, self._first_copy + copy, line)
