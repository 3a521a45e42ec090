"""Further plans of a concrete pattern. Each beats its tiles on some devices, dtypes or sizes."""

import zlib
from dataclasses import dataclass, field

import jax

from .._inputs import Shape
from ..masks import Mask
from ..masks._boxes import TILE
from .long_lines import split_long_lines
from .parts import Part, Split
from .reorder import Reordering, reordered_parts
from .small_blocks import SmallBlocks, best_block, plan_small_blocks
from .tiles import TilePlan, tile_cost

# Cost models are rough, so a shortcut must promise to take no more than this share of the time.
WORTHWHILE = 0.85
# Below this many tiles, launches set the time.
FEWEST_TILES = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shortcuts:
    parts: tuple[Part, ...] = ()
    blocks: SmallBlocks | None = None
    split: Split | None = None
    # The kept pairs, over those of as many tiles as the parts cost.
    parts_fill: float = field(default=0.0, metadata={"static": True})
    # The same on a CPU, whose kernels skip the empty parts of a tile.
    parts_fill_on_cpu: float = field(default=0.0, metadata={"static": True})
    # What the parts cost, over what the tiles do.
    parts_cost: float = field(default=1.0, metadata={"static": True})
    # Of the orders. All matrices use the first one's, so this stops others being stacked on them.
    checksum: int = field(default=0, metadata={"static": True})


def find_shortcuts(
    tiles: TilePlan, shape: Shape, pairs: int, mask: Mask | None, clusters: Reordering | None
) -> Shortcuts:
    if tiles.max_tiles < FEWEST_TILES:
        return Shortcuts()
    split, limit = split_long_lines(Part(tiles), shape), WORTHWHILE * tile_cost(tiles)
    blocks = reordering = None
    if pairs / TILE**2 < WORTHWHILE * limit:
        block, cost = best_block(tiles)
        if cost < limit:
            blocks, limit = plan_small_blocks(tiles, shape, block), cost
        found = clusters
        if mask is not None and not tiles.batch_shape:
            found = reordered_parts(mask, tiles, shape)
        reordering = found if found and found.cost < limit else None
    return shortcuts_of(reordering, pairs, tile_cost(tiles), blocks, split)


def shortcuts_of(
    reordering: Reordering | None,
    pairs: int,
    own_cost: float,
    blocks: SmallBlocks | None = None,
    split: Split | None = None,
) -> Shortcuts:
    """`own_cost` is that of the pattern's tiles in their own order."""
    parts = reordering.parts if reordering else ()
    every = [*parts, *(x.part for x in (split, *(part.split for part in parts)) if x)]
    orders = jax.tree.leaves([(part.queries, part.keys) for part in every])
    checksum = sum(zlib.crc32(x.tobytes()) for x in orders)
    if reordering is None:
        return Shortcuts((), blocks, split, checksum=checksum)
    fill = pairs / TILE**2 / reordering.cost
    on_cpu = fill if reordering.fill_on_cpu is None else reordering.fill_on_cpu
    return Shortcuts(parts, blocks, split, fill, on_cpu, reordering.cost / own_cost, checksum)
