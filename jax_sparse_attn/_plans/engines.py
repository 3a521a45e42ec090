"""Plans a concrete pattern for tiles, for rows, or for both.

A pattern whose fill may be on either side of the break-even point carries both plans, and the route
picks.
"""

import functools
import math

from .._inputs import Shape
from .._progress import announced
from ..masks import Mask
from ..masks._boxes import TILE
from .entry_tiles import count_tiles, has_repeats, plan_entry_tiles
from .fill import (
    EVEN_FILL_GPU_16_BITS,
    measure,
)
from .limits import MOST_BIT_MASKS
from .plan import Plan
from .reorder import Reordering, clustered_subplan
from .rows import RowPlan, from_row_major, plan_rows
from .shortcuts import FEWEST_TILES, WORTHWHILE, find_shortcuts, shortcuts_of
from .tile_blocks import touched_blocks
from .tiles import TilePlan, plan_tiles

# Listing a rule's pairs takes about a second for every 2^22, so there are limits: where every
# device would use the list, and where only some would.
_MOST_PAIRS_LISTED = 2**25
_MOST_PAIRS_LISTED_IN_CASE = 2**21
_PLANNING = "planning %.200r for lengths %s"


@functools.lru_cache(maxsize=32)
def cached_plan(mask: Mask, shape: Shape) -> Plan:
    with announced(_PLANNING, mask, shape):
        return plan_beside(plan_tiles(mask, shape), shape, mask=mask)


@functools.lru_cache(maxsize=32)
def cached_tiles(mask: Mask, shape: Shape) -> Plan:
    with announced(_PLANNING, mask, shape):
        return Plan(plan_tiles(mask, shape), None)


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
    most = min(int(pairs / TILE**2 / min(EVEN_FILL_GPU_16_BITS.values())), MOST_BIT_MASKS)
    count = count_tiles(rows, most)
    cost = min(count, most) + math.prod(rows.batch_shape) * -(-rows.shape[0] // TILE)
    # Up to a tile of queries is decoding, which GQA packing and split-K serve in the keys' order.
    may_reorder = cost >= FEWEST_TILES and rows.shape[0] > TILE
    clusters = clustered_subplan(rows, pairs, WORTHWHILE * cost) if may_reorder else None
    if clusters is not None:
        fill = measure(clusters.subplans[0].tiles, rows.shape)[1]
        clusters = clusters._replace(fill_on_cpu=fill.on_cpu)
        # Few calls are left to the graph's own tiles, so those must beat rows at every head size.
        most = min(int(pairs / TILE**2 / max(EVEN_FILL_GPU_16_BITS.values())), most)
    if count > most or (tiles := plan_entry_tiles(rows, most)) is None:
        return Plan(None, rows, shortcuts=shortcuts_of(clusters, pairs, cost))
    return plan_beside(tiles, rows.shape, rows, clusters=clusters)
