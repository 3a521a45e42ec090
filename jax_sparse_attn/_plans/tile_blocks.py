"""Relates one matrix's blocks to the tiles of its plan, on the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._inputs import Shape, block_grid
from .._numpy import Flags, Ints, expand_ranges, group_equal, stack_padded
from ..masks._boxes import TILE, Bits, unpack_bits
from .cover import EMPTY, FULL
from .limits import MOST_LISTED, require_within
from .rows import BlockBits
from .tiles import TileLists, TilePlan

_SLOTS_AT_ONCE = 256


def touched_blocks(lists: TileLists, shape: Shape, block_size: Shape) -> Ints:
    """`[n, 2]`: the row and column of each block that keeps a pair, in row-major order."""
    block_row, first, count, slot = runs_of(lists)

    # A cell is the part of a block that lies in one tile. FULL indexes the appended last entry.
    height, width = min(block_size[0], TILE), min(block_size[1], TILE)
    table = np.concatenate(
        [lists.bits.view(np.uint8), np.full((1, TILE, TILE // 8), 0xFF, np.uint8)]
    )

    def occupied() -> Iterator[Flags]:
        for start in range(0, len(table), _SLOTS_AT_ONCE):
            yield _occupied(table[start : start + _SLOTS_AT_ONCE], height, width).reshape(
                -1, TILE**2 // (height * width)
            )

    counts = np.concatenate([np.count_nonzero(cells, axis=1) for cells in occupied()])
    remedy = "pass the mask itself to attention, or use larger blocks"
    require_within(int(counts[slot] @ count), MOST_LISTED, "listed pairs or blocks", remedy)
    run, tile = expand_ranges(first, count)
    entry, cell = expand_ranges((np.cumsum(counts) - counts)[slot[run]], counts[slot[run]])
    cells = np.concatenate([np.nonzero(cells)[1] for cells in occupied()])
    down, across = np.divmod(cells[cell], TILE // width)

    rows = (block_row[run][entry] * TILE + down * height) // block_size[0]
    columns = (tile[entry] * TILE + across * width) // block_size[1]
    per_row = max(block_grid(shape, block_size)[1], 1)
    numbers = np.sort(rows * per_row + columns)
    return np.stack(np.divmod(numbers[np.diff(numbers, prepend=-1) != 0], per_row), axis=-1)


def _occupied(bits: Bits, height: int, width: int) -> Any:
    bands = np.bitwise_or.reduce(bits.reshape(len(bits), -1, height, TILE // 8), axis=2)
    return unpack_bits(bands).reshape(len(bits), TILE // height, -1, width).any(axis=-1)


def stacked_bits(
    tiles: TilePlan, blocks: Sequence[Ints], shape: Shape, block_size: Shape
) -> BlockBits | None:
    """The bit masks of each matrix's `blocks`, or None if every block keeps all of its pairs."""
    each = [_block_bits(*x, shape, block_size) for x in zip(tiles.matrices(), blocks, strict=True)]
    if not any(len(bits.table) for bits in each):
        return None
    slots, tables = zip(*each, strict=True)
    return BlockBits(
        stack_padded(slots, tiles.batch_shape, FULL), stack_padded(tables, tiles.batch_shape, 0)
    )


def _block_bits(lists: TileLists, blocks: Ints, shape: Shape, block_size: Shape) -> BlockBits:
    """The pairs that each of `blocks` keeps, with each distinct mask stored once."""
    height, width = min(block_size[0], TILE), min(block_size[1], TILE)
    slots = _tile_slots(lists, blocks, block_size)
    down, across = (blocks * block_size % TILE // (height, width)).T
    inside = np.minimum(shape - blocks * block_size, block_size).prod(axis=-1)
    tiles = slots.shape[1] * slots.shape[2]
    examples, group = group_equal(down, across, inside, *slots.reshape(-1, tiles).T)

    # EMPTY and FULL index the two appended tiles.
    uniform = np.zeros((2, TILE, TILE // 8), np.uint8)
    uniform[FULL] = 0xFF
    table = np.concatenate([lists.bits.view(np.uint8), uniform])
    size, sharers = max(width // 8, 1), max(8 // width, 1)  # Narrow blocks share a byte.
    by_cell = table.reshape(-1, TILE // height, height, TILE // 8 // size, size)
    down, across = down[examples, None, None], across[examples, None, None]
    cells = by_cell[slots[examples], down, :, across // sharers]
    masks = cells.swapaxes(2, 3).reshape(-1, -(-block_size[0] * block_size[1] // 8))
    if sharers > 1:
        masks = (masks >> across[..., 0] % sharers * width & 2**width - 1).astype(np.uint8)
    masks = np.pad(masks, [(0, 0), (0, -masks.shape[1] % 4)])

    is_partial = np.bitwise_count(masks).sum(axis=-1) < inside[examples]
    distinct, which = np.unique(
        masks[is_partial].view(f"V{masks.shape[1]}").ravel(), return_inverse=True
    )
    slot = np.full(len(examples), FULL, np.int32)
    slot[is_partial] = which
    return BlockBits(slot[group], distinct.view("<u4").reshape(-1, masks.shape[1] // 4))


def _tile_slots(lists: TileLists, blocks: Ints, block_size: Shape) -> Ints:
    """`[n, tiles down, tiles across]`: the plan's slot for each tile that a block overlaps."""
    block_row, first, count, slot = runs_of(lists)
    down, across = np.ogrid[0 : block_size[0] : TILE, 0 : block_size[1] : TILE]
    corners = blocks.astype(np.int64)[:, :, None, None]
    rows = (corners[:, 0] * block_size[0] + down) // TILE
    columns = (corners[:, 1] * block_size[1] + across) // TILE
    wanted, starts = rows << 32 | np.maximum(columns, 0), block_row << 32 | first

    # A first, empty run catches the tiles that lie before every real one, and padding.
    run = np.searchsorted(starts, wanted, "right")
    ends = np.concatenate([[np.iinfo(np.int64).min], starts + count])
    return np.where(wanted < ends[run], np.concatenate([[EMPTY], slot])[run], EMPTY)


def runs_of(lists: TileLists) -> tuple[Ints, Ints, Ints, Ints]:
    """Each run's block row, first tile, length and slot."""
    block_row = np.repeat(np.arange(len(lists.order)), np.diff(lists.offsets))
    first, count, slot = lists.runs[: len(block_row), :3].T
    return block_row, first, count, slot
