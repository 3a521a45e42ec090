"""Finds the tiles that a mask touches, without visiting the ones it does not."""

from dataclasses import dataclass

import numpy as np

from .._inputs import Shape, block_grid
from .._numpy import Ints, group_equal
from ..masks._boxes import TILE, Bits, Boxes, TileBits, pack_bits
from ..masks._mask import Mask, join_tile_bits
from .limits import MOST_BIT_MASKS, require_few_runs, require_within

# Slots that name no bit mask.
FULL, EMPTY = -1, -2

# Bounds the bit masks that are alive at once to a few times 16 MiB.
_BOXES_PER_STEP = 8192


@dataclass(frozen=True)
class Cover:
    """Disjoint squares of tiles. Every tile of a square keeps `bits[slot]`, or is FULL."""

    rows: Ints
    columns: Ints
    sides: Ints
    slots: Ints
    bits: Bits
    grid: Shape


def cover(mask: Mask, shape: Shape) -> Cover:
    """Quarters the matrix until each box is uniform or one tile. `mask` is unbatched."""
    grid = block_grid(shape, (TILE, TILE))
    origin = np.zeros(1 if min(shape) else 0, np.int64)
    pending = [Boxes(origin, origin, TILE << max(max(grid) - 1, 0).bit_length(), shape)]
    catalogue = Catalogue()
    squares = [np.empty((4, 0), np.int32)]
    runs = 0
    while pending:
        boxes = pending.pop()
        verdict = mask._judge(boxes)
        # A tile that crosses the edge needs its own bits, so a box that holds one is not uniform.
        whole = (boxes.top + boxes.side <= shape[0]) & (boxes.left + boxes.side <= shape[1])
        settled = (verdict.uniform & whole) | (boxes.side == TILE)
        found = boxes[settled & ~verdict.empty]
        if len(found):
            slots = catalogue.slots(_corner_bits(mask, found))
            sides = np.full(len(found), boxes.side)
            square = [found.top // TILE, found.left // TILE, sides // TILE, slots]
            squares.append(np.array(square, np.int32)[:, slots != EMPTY])
            require_few_runs(runs := runs + int(squares[-1][2].sum()))
        smaller = boxes[~settled & ~verdict.empty].quarters()
        for start in range(0, len(smaller), _BOXES_PER_STEP):
            pending.append(smaller[start : start + _BOXES_PER_STEP])
    rows, columns, sides, slots = np.concatenate(squares, axis=1)
    return Cover(rows, columns, sides, slots, catalogue.bits(), grid)


def _corner_bits(mask: Mask, boxes: Boxes) -> TileBits:
    """What the first tile of each box keeps, with nothing past the matrix's edge."""
    tiles = Boxes(boxes.top, boxes.left, TILE, boxes.shape)
    last_row, last_column = tiles.bottom - tiles.top, tiles.right - tiles.left
    examples, slots = group_equal(last_row, last_column)
    steps = np.arange(TILE)
    inside = (steps[:, None] <= last_row[examples, None, None]) & (
        steps <= last_column[examples, None, None]
    )
    return join_tile_bits(
        np.bitwise_and, mask._tile_bits(tiles), TileBits(slots, pack_bits(inside))
    )


class Catalogue:
    """Gives each distinct bit mask one slot."""

    def __init__(self) -> None:
        size = TILE * TILE // 8
        self._slots = {bytes(size): EMPTY, b"\xff" * size: FULL}

    def slots(self, tiles: TileBits) -> Ints:
        known = self._slots
        slots = [known.setdefault(bits.tobytes(), len(known) - 2) for bits in tiles.table]
        remedy = "list so irregular a pattern in a CSRPattern, or use fewer tokens"
        require_within(len(known) - 2, MOST_BIT_MASKS, "different partial tiles", remedy)
        return np.array(slots)[tiles.slots]

    def bits(self) -> Bits:
        partial = b"".join(bits for bits, slot in self._slots.items() if slot >= 0)
        return np.frombuffer(partial, np.uint8).reshape(-1, TILE, TILE // 8)
