"""Lists of blocks smaller than a tile, for the GPU's gathering kernels.

Costs are relative to the time that the tile kernels take for the same pairs.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .._inputs import Shape, block_grid
from ..masks._boxes import TILE
from .cover import FULL
from .rows import RowPlan, from_row_major, plan_rows
from .tile_blocks import stacked_bits, touched_blocks
from .tiles import TilePlan

_SIDES = (64, 32, 16)
# A pair's cost, by the number of rows that share each loaded token. Below these, L2 sets the time.
_PAIR_COST = {64: 1.3, 32: 2.2, 16: 3.6}
# A partial block costs as much as this many full ones.
_PARTIAL_BLOCK_COST = 3
# A block row takes as long to start and finish as this many more tokens in its list would.
_BLOCK_ROW_COST = 128
_MOST_BLOCKS = 2**24
# A block row this many times as long as the average starts before all others.
_HEAVY = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SmallBlocks:
    rows: RowPlan
    # int32 [1, block rows], by query and by key: the block rows, longest first.
    orders: tuple[Any, Any] = (None, None)
    # How many block rows are `_HEAVY`, by query and by key.
    heavy: Shape = field(default=(0, 0), metadata={"static": True})


def pair_cost(rows: int) -> float:
    """A pair's cost in a pass whose lists each serve this many rows."""
    side = next((x for x in _SIDES if rows > x // 2), _SIDES[-1])
    return _PAIR_COST[side] * side * -(-rows // side) / rows


def best_block(tiles: TilePlan) -> tuple[Shape, float]:
    """The block size that costs least, forward and backward, and that cost in tiles."""
    runs, bits, side = tiles.by_query.runs, tiles.by_query.bits, _SIDES[-1]
    matrix = np.arange(runs[..., 0, 0].size).reshape(*tiles.batch_shape, 1)
    counts, is_full = runs[..., 1].astype(np.int64), runs[..., 2] == FULL
    slots = (matrix * bits.shape[-3] + runs[..., 2])[~is_full]
    uses = np.bincount(slots, counts[~is_full], minlength=matrix.size * bits.shape[-3])
    cells = bits.view(np.uint16).reshape(-1, TILE // side, side, TILE // side)
    touched = np.bitwise_or.reduce(cells, axis=2) != 0
    whole = np.bitwise_and.reduce(cells, axis=2) == 0xFFFF

    def cost(height: int, width: int) -> float:
        by_block = -1, TILE // height, height // side, TILE // width, width // side
        listed, full = (
            uses @ join(x.reshape(by_block), axis=(2, 4)).sum(axis=(1, 2))
            for join, x in ((np.any, touched), (np.all, whole))
        )
        if listed + counts[is_full].sum() * TILE**2 / (height * width) > _MOST_BLOCKS:
            return np.inf
        partial = (full + _PARTIAL_BLOCK_COST * (listed - full)) * height * width / TILE**2
        pairs = partial + counts[is_full].sum() + tiles.by_query.order.size * _BLOCK_ROW_COST / TILE
        return float(pairs * (0.6 * pair_cost(height) + 0.4 * pair_cost(width)))

    costs = {
        (height, width): cost(height, width) for height, width in itertools.product(*[_SIDES] * 2)
    }
    return min(costs.items(), key=lambda item: item[1])


def plan_small_blocks(tiles: TilePlan, shape: Shape, block: Shape) -> SmallBlocks:
    blocks = [touched_blocks(matrix, shape, block) for matrix in tiles.matrices()]
    lists = from_row_major(blocks, tiles.batch_shape, block_grid(shape, block)[0])
    rows = plan_rows(lists, shape, block, stacked_bits(tiles, blocks, shape, block))
    assert rows.by_key is not None
    lengths = np.diff(rows.by_query.offsets), np.diff(rows.by_key.offsets)
    by_query, by_key = (
        np.argsort(-x, kind="stable").astype(np.int32)[..., None, :] for x in lengths
    )
    heavy = [int((x > _HEAVY * x.mean()).sum(axis=-1).max()) for x in lengths]
    return SmallBlocks(rows, (by_query, by_key), (heavy[0], heavy[1]))
