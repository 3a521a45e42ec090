"""Blocks that each have a mask of their own, as a pattern stores them."""

import numpy as np

from .._inputs import Shape, block_grid
from .._numpy import Flags, Ints, expand_ranges
from ._boxes import TILE, Bits, Boxes, Verdict, unpack_bits
from ._mask import Mask
from ._tables import Blocks, ComparedByContent


def partial_blocks(
    rows: Ints, columns: Ints, slots: Ints, table: Bits, shape: Shape, block_size: Shape
) -> Mask:
    """The mask of these blocks. Those narrower than a byte, and so one row high, become pairs."""
    if (width := block_size[1]) >= 8:
        return PartialBlocks(rows, columns, slots, table, block_grid(shape, block_size), block_size)
    block, across = np.nonzero(unpack_bits(table[slots, :1])[:, :width])
    keys = columns[block] * width + across
    return Blocks(rows[block][keys < shape[1]], keys[keys < shape[1]], shape, (1, 1))


class PartialBlocks(ComparedByContent):
    """Block n keeps `table[slots[n]]`: its pairs as bits, in row-major order."""

    def __init__(
        self, rows: Ints, columns: Ints, slots: Ints, table: Bits, grid: Shape, block_size: Shape
    ) -> None:
        """The blocks must be given in row-major order."""
        self._blocks, self._slots = Blocks(rows, columns, grid, block_size), slots
        self._table = table[:, : block_size[0] * block_size[1] // 8].reshape(
            -1, block_size[0], block_size[1] // 8
        )
        super().__init__(rows, columns, slots, self._table, grid)

    def _masks_at(self, i: Ints, j: Ints) -> Ints:
        blocks = self._blocks
        numbers = i // blocks._block_size[0] * blocks._grid[1] + j // blocks._block_size[1]
        return self._slots.take(np.searchsorted(blocks._numbers, numbers), mode="clip")

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        height, width = self._blocks._block_size
        bits = self._table[self._masks_at(i, j), i % height, j % width // 8]
        return self._blocks._keeps(i, j) & np.not_equal(bits >> j % 8 & 1, 0)

    def _judge(self, boxes: Boxes) -> Verdict:
        return Verdict(empty=self._blocks._judge(boxes).empty, full=np.zeros(len(boxes), bool))

    def _evaluate(self, tiles: Boxes) -> Bits:
        blocks = self._blocks
        (height, width), (down, across) = blocks._cell, blocks._block_size
        tile, cell = expand_ranges(*blocks._cell_ranges(tiles))
        top, left = (x[cell] for x in blocks._cells[1:])
        cells = self._table.reshape(-1, down // height, height, across // width, width // 8)
        bits = np.zeros((len(tiles), TILE // height, height, TILE // width, width // 8), np.uint8)
        bits[tile, top % TILE // height, :, left % TILE // width] = cells[
            self._masks_at(top, left), top % down // height, :, left % across // width
        ]
        return bits.reshape(-1, TILE, TILE // 8)
