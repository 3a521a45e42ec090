"""Further plans of a concrete pattern. Each beats its tiles on some devices, dtypes or sizes."""

import zlib
from dataclasses import dataclass, field

import jax

from .._inputs import Shape
from ..masks import Mask
from ..masks._boxes import TILE
from .long_lines import split_long_lines
from .parts import Part, Split
from .reorder import reordered_parts
from .small_blocks import SmallBlocks, best_block, plan_small_blocks
from .tiles import TilePlan, tile_cost

# Cost models are rough, so a shortcut must promise to take no more than this share of the time.
WORTHWHILE = 0.85
# Below this many tiles, launches set the time.
_FEWEST_TILES = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shortcuts:
    parts: tuple[Part, ...] = ()
    blocks: SmallBlocks | None = None
    split: Split | None = None
    # The kept pairs, over those of as many tiles as the parts cost.
    parts_fill: float = field(default=0.0, metadata={"static": True})
    # What the parts cost, over what the tiles do.
    parts_cost: float = field(default=1.0, metadata={"static": True})
    # Of the orders. All matrices use the first one's, so this stops others being stacked on them.
    checksum: int = field(default=0, metadata={"static": True})


def find_shortcuts(tiles: TilePlan, shape: Shape, pairs: int, mask: Mask | None) -> Shortcuts:
    if tiles.max_tiles < _FEWEST_TILES:
        return Shortcuts()
    split, limit = split_long_lines(Part(tiles), shape), WORTHWHILE * tile_cost(tiles)
    parts: tuple[Part, ...] = ()
    blocks, parts_fill, parts_cost = None, 0.0, 1.0
    if pairs / TILE**2 < WORTHWHILE * limit:
        block, cost = best_block(tiles)
        if cost < limit:
            blocks, limit = plan_small_blocks(tiles, shape, block), cost
        if mask is not None and not tiles.batch_shape:
            found, cost = reordered_parts(mask, tiles, shape)
            if cost < limit:
                parts, parts_fill, parts_cost = (
                    found,
                    pairs / TILE**2 / cost,
                    cost / tile_cost(tiles),
                )
    every = [*parts, *(x.part for x in (split, *(part.split for part in parts)) if x)]
    orders = jax.tree.leaves([(part.queries, part.keys) for part in every])
    checksum = sum(zlib.crc32(x.tobytes()) for x in orders)
    return Shortcuts(parts, blocks, split, parts_fill, parts_cost, checksum)
