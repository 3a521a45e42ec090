"""Plans a concrete pattern for tiles, for rows, or for both.

A pattern's *fill* is its density within the tiles that it touches. A tile costs the same however
few of its pairs are kept, and a row costs its pairs. So the two engines break even at one fill,
which depends on the platform, the dtype and the head size. A pattern that may be on either side of
it carries both plans, and the route picks.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .._inputs import Shape
from .._progress import announced
from ..masks import Mask
from ..masks._boxes import TILE
from .cover import FULL
from .entry_tiles import count_tiles, has_repeats, plan_entry_tiles
from .limits import MOST_BIT_MASKS
from .reorder import Reordering, clustered_subplan
from .rows import RowPlan, from_row_major, plan_rows
from .shortcuts import FEWEST_TILES, WORTHWHILE, Shortcuts, find_shortcuts, shortcuts_of
from .tile_blocks import touched_blocks
from .tiles import TilePlan, plan_tiles, reshape_leading

# The fill at which forward plus backward costs the same on both engines, from `benchmarks.engines`.
_EVEN_FILL_GPU_16_BITS = {32: 0.034, 64: 0.023, 128: 0.018, 256: 0.024}  # by head size
_EVEN_FILL_GPU_WIDE = 0.28
_EVEN_FILL_CPU = 0.09  # a little lower, since rows lose more once the keys leave the cache

# The CPU's tile kernels skip each cell of this many queries by keys that keeps nothing.
_CPU_CELL = (16, 8)
# However many cells they skip, a tile takes this fraction of a full tile's time.
_CPU_TILE_OVERHEAD = 0.2
# Listing a rule's pairs takes about a second for every 2^22, so there are limits: where every
# device would use the list, and where only some would.
_MOST_PAIRS_LISTED = 2**25
_MOST_PAIRS_LISTED_IN_CASE = 2**21
_PLANNING = "planning %.200r for lengths %s"


class Fill(NamedTuple):
    """The density of kept pairs within the touched tiles, and within the touched cells."""

    of_tiles: float
    of_cells: float
    of_keys: float = 0.0  # `of_tiles`, not counting the padding under fewer than TILE queries

    def suits_tiles(self, platform: str | None, dtype: Any, head_size: int) -> bool:
        if platform != "cuda":
            return (self.of_cells if platform == "cpu" else self.of_tiles) >= _EVEN_FILL_CPU
        sizes = _EVEN_FILL_GPU_16_BITS if np.dtype(dtype).itemsize == 2 else {}
        even = next((x for size, x in sizes.items() if size >= head_size), _EVEN_FILL_GPU_WIDE)
        return self.of_tiles >= even

    @property
    def on_cpu(self) -> float:
        """The fill at which tiles with no empty cell would cost a CPU as much for each pair."""
        return 1 / (_CPU_TILE_OVERHEAD / self.of_tiles + (1 - _CPU_TILE_OVERHEAD) / self.of_cells)

    def verdicts(self) -> list[bool]:
        """Whether tiles suit any 16-bit GPU call, CPU calls, and wider GPU calls."""
        sizes = [self.suits_tiles("cuda", np.float16, size) for size in _EVEN_FILL_GPU_16_BITS]
        wide = (self.suits_tiles(platform, np.float32, 1) for platform in ("cpu", "cuda"))
        return [any(sizes), *wide]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """Has tiles, rows or both, with the same leading axes. With no `fill`, tiles are preferred."""

    tiles: TilePlan | None
    rows: RowPlan | None
    fill: Fill | None = field(default=None, metadata={"static": True})
    # For a dynamic block pattern: the blocks in `rows` mask `tiles`, or all tiles if that is None.
    rows_mask_tiles: bool = field(default=False, metadata={"static": True})
    shortcuts: Shortcuts = field(default_factory=Shortcuts)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        either = self.tiles or self.rows
        assert either is not None
        return either.batch_shape

    @property
    def padded_rows(self) -> int:
        if self.tiles is not None:
            return TILE * self.tiles.block_rows[0]
        assert self.rows is not None
        return self.rows.shape[0]

    def reshape(self, batch_shape: tuple[int, ...]) -> "Plan":
        return reshape_leading(self, len(self.batch_shape), batch_shape)

    def with_rank(self, rank: int) -> "Plan":
        return self.reshape((1,) * (rank - len(self.batch_shape)) + self.batch_shape)


@functools.lru_cache(maxsize=32)
def cached_plan(mask: Mask, shape: Shape) -> Plan:
    with announced(_PLANNING, mask, shape):
        return plan_beside(plan_tiles(mask, shape), shape, mask=mask)


@functools.lru_cache(maxsize=32)
def cached_tiles(mask: Mask, shape: Shape) -> Plan:
    with announced(_PLANNING, mask, shape):
        return Plan(plan_tiles(mask, shape), None)


def estimated_fill(density: float, block: Shape) -> Fill:
    """The fill of blocks that are not known yet, and keep this fraction of all pairs."""
    of_tiles = max(density, min(block[0], TILE) * min(block[1], TILE) / TILE**2)
    return Fill(of_tiles, max(density, min(block[0] / _CPU_CELL[0], 1)))


def plan_beside(
    tiles: TilePlan,
    shape: Shape,
    rows: RowPlan | None = None,
    mask: Mask | None = None,
    clusters: Reordering | None = None,
) -> Plan:
    """A plan with `tiles`, `rows` or both: whichever some device would use.

    Without `rows`, it lists the pairs of the tiles, if there are few enough.
    `mask` is the rule that the tiles came from, whose structure may show a better order of tokens.
    A graph has `clusters` instead.
    """
    pairs, fill = measure(tiles, shape)
    if clusters and clusters.fill_on_cpu and WORTHWHILE * clusters.fill_on_cpu < fill.on_cpu:
        clusters = clusters._replace(fill_on_cpu=0.0)
    shortcuts = find_shortcuts(tiles, shape, pairs, mask, clusters)
    tiles_suit = fill.verdicts()
    tiles_suit[0] |= fill.of_keys >= 0.5
    limit = _MOST_PAIRS_LISTED_IN_CASE if any(tiles_suit) else _MOST_PAIRS_LISTED
    if all(tiles_suit) or (rows is None and pairs > limit):
        return Plan(tiles, None, shortcuts=shortcuts)
    if rows is None:
        matrices = [touched_blocks(lists, shape, (1, 1)) for lists in tiles.matrices()]
        rows = plan_rows(from_row_major(matrices, tiles.batch_shape, shape[0]), shape)
    if any(tiles_suit):
        return Plan(tiles, rows, fill, shortcuts=shortcuts)
    return Plan(None, rows, shortcuts=shortcuts)


def plan_entries(rows: RowPlan) -> Plan:
    """The plan of concrete lists of single pairs."""
    pairs = sum(int(lists.offsets[-1]) for lists in rows.matrices(by_key=True))
    # A bit cannot count a key twice.
    if not pairs or has_repeats(rows):
        return Plan(None, rows)
    # On more tiles than this, every device is quicker on rows.
    most = min(int(pairs / TILE**2 / min(_EVEN_FILL_GPU_16_BITS.values())), MOST_BIT_MASKS)
    count = count_tiles(rows, most)
    cost = min(count, most) + math.prod(rows.batch_shape) * -(-rows.shape[0] // TILE)
    # Up to a tile of queries is decoding, which GQA packing and split-K serve in the keys' order.
    may_reorder = cost >= FEWEST_TILES and rows.shape[0] > TILE
    clusters = clustered_subplan(rows, pairs, WORTHWHILE * cost) if may_reorder else None
    if clusters is not None:
        fill = measure(clusters.subplans[0].tiles, rows.shape)[1]
        clusters = clusters._replace(fill_on_cpu=fill.on_cpu)
        # Few calls are left to the graph's own tiles, so those must beat rows at every head size.
        most = min(int(pairs / TILE**2 / max(_EVEN_FILL_GPU_16_BITS.values())), most)
    if count > most or (tiles := plan_entry_tiles(rows, most)) is None:
        return Plan(None, rows, shortcuts=shortcuts_of(clusters, pairs, cost))
    return plan_beside(tiles, rows.shape, rows, clusters=clusters)


def measure(plan: TilePlan, shape: Shape) -> tuple[int, Fill]:
    """The number of kept pairs, and their fill."""
    runs, bits = plan.by_query.runs, plan.by_query.bits
    counts, slots = runs[..., 1].astype(np.int64), runs[..., 2]

    def total(per_slot: Any, when_full: int) -> int:
        per_tile = np.where(slots == FULL, when_full, np.take_along_axis(per_slot, slots, axis=-1))
        return int((counts * per_tile).sum())

    pairs = total(np.bitwise_count(bits).sum(axis=(-2, -1), dtype=np.int64), TILE**2)
    height, cell_pairs = _CPU_CELL[0], _CPU_CELL[0] * _CPU_CELL[1]
    bands = bits.reshape(*bits.shape[:-2], TILE // height, height, bits.shape[-1])
    cells = np.count_nonzero(np.bitwise_or.reduce(bands, axis=-2).view(np.uint8), axis=(-2, -1))
    touched = int(counts.sum()) * TILE**2, total(cells, TILE**2 // cell_pairs) * cell_pairs
    of_tiles, of_cells = (pairs / size if size else 1.0 for size in touched)
    return pairs, Fill(of_tiles, of_cells, of_tiles * TILE / min(max(shape[0], 1), TILE))
