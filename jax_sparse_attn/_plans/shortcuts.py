"""Further plans of a concrete pattern. Each beats its tiles on some devices, dtypes or sizes."""

import zlib
from dataclasses import dataclass, field

import jax

from .._inputs import Shape
from ..masks import Mask
from ..masks._boxes import TILE
from .long_rows import split_long_rows
from .reorder import Reordering, reordered_subplans
from .small_blocks import SmallBlocks, best_block, plan_small_blocks
from .subplans import Split, Subplan
from .tiles import TilePlan, tile_cost

# Cost models are rough, so a shortcut must promise to take at most this fraction of the time.
WORTHWHILE = 0.85
# Below this many tiles, launches set the time.
FEWEST_TILES = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shortcuts:
    subplans: tuple[Subplan, ...] = ()
    blocks: SmallBlocks | None = None
    split: Split | None = None
    # The subplans' effective fill: the kept pairs, over the pairs in as many tiles as they cost.
    subplans_fill: float = field(default=0.0, metadata={"static": True})
    # That fill on a CPU, whose kernels skip the empty cells of a tile.
    subplans_fill_on_cpu: float = field(default=0.0, metadata={"static": True})
    # What the subplans cost, over what the tiles do.
    subplans_cost: float = field(default=1.0, metadata={"static": True})
    # A checksum of the token orders. Every matrix uses the first one's, so patterns whose orders
    # differ must not stack.
    checksum: int = field(default=0, metadata={"static": True})


def find_shortcuts(
    tiles: TilePlan, shape: Shape, pairs: int, mask: Mask | None, clusters: Reordering | None
) -> Shortcuts:
    if tiles.max_tiles < FEWEST_TILES:
        return Shortcuts()
    split, limit = split_long_rows(Subplan(tiles), shape), WORTHWHILE * tile_cost(tiles)
    blocks = reordering = None
    if pairs / TILE**2 < WORTHWHILE * limit:
        block, cost = best_block(tiles)
        if cost < limit:
            blocks, limit = plan_small_blocks(tiles, shape, block), cost
        found = clusters
        if mask is not None and not tiles.batch_shape:
            found = reordered_subplans(mask, tiles, shape)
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
    subplans = reordering.subplans if reordering else ()
    every = [
        *subplans,
        *(x.subplan for x in (split, *(subplan.split for subplan in subplans)) if x),
    ]
    orders = jax.tree.leaves([(subplan.queries, subplan.keys) for subplan in every])
    checksum = sum(zlib.crc32(x.tobytes()) for x in orders)
    if reordering is None:
        return Shortcuts((), blocks, split, checksum=checksum)
    fill = pairs / TILE**2 / reordering.cost
    on_cpu = fill if reordering.fill_on_cpu is None else reordering.fill_on_cpu
    return Shortcuts(subplans, blocks, split, fill, on_cpu, reordering.cost / own_cost, checksum)
