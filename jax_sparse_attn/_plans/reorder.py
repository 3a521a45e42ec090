"""Puts tokens in an order that fills tiles: one for each term of a mask, or one for a graph.

Costs are in the time of one tile on a GPU, in 16 bits.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints
from ..masks._boxes import TILE, Layout, unpack_bits
from ..masks._mask import Complement, Mask, intersect, unite
from ..masks._reordered import Reordered
from .clusters import clustered_orders, shared_keys
from .cover import FULL
from .entry_tiles import plan_entry_tiles
from .limits import MOST_BIT_MASKS
from .long_rows import split_long_rows
from .rows import RowPlan
from .subplans import Order, Subplan
from .tile_blocks import runs_of
from .tiles import TilePlan, plan_tiles, tile_cost

# The cost for each block row: to load it by address, and to merge its result with an earlier one.
_GATHER_COST, _MERGE_COST = 0.5, 1.5
# The cost of a tile whose tokens come row by row, by cp.async, where one that TMA loads costs 1.
# `benchmarks.engines` measures 1.2 on an H200, so this leaves a margin.
_IRREGULAR_TILE_COST = 1.5
# A reordered mask is evaluated pair by pair, at about 10,000 tiles a second.
_MOST_TILES_EVALUATED = 2**17


class Reordering(NamedTuple):
    subplans: tuple[Subplan, ...]
    cost: float
    fill_on_cpu: float | None = None  # if the CPU's differs from what the cost implies


def reordered_subplans(mask: Mask, tiles: TilePlan, shape: Shape) -> Reordering | None:
    """Disjoint subplans of an unbatched mask whose plan is `tiles`, or None if no order helps."""
    terms, moved, unmoved = mask._terms(), [], []
    for term in terms:
        layout = term._layout(shape)
        if layout is None:
            layout = _without_unused(tiles if len(terms) == 1 else plan_tiles(term, shape), shape)
        if layout is None or layout.tiles > _MOST_TILES_EVALUATED:
            unmoved.append(term)
        else:
            moved.append((term, layout))
    if not moved or sum(layout.tiles for _, layout in moved) > 2 * tile_cost(tiles):
        return None

    subplans = []
    if unmoved:
        subplans.append(_subplan(plan_tiles(functools.reduce(unite, unmoved), shape), shape))
    for term, layout in moved:
        own = functools.reduce(intersect, map(Complement, unmoved), term)
        places = len(layout.queries), len(layout.keys)
        orders = Order.of(layout.queries, shape[0]), Order.of(layout.keys, shape[1])
        subplans.append(_subplan(plan_tiles(Reordered(own, layout), places), shape, *orders))
        unmoved.append(term)
    gathered = sum(
        x.addresses.shape[-1] for subplan in subplans for x in (subplan.queries, subplan.keys) if x
    )
    moving = (_GATHER_COST * gathered + _MERGE_COST * (len(subplans) - 1) * shape[0]) / TILE
    return Reordering(
        tuple(subplans), sum(tile_cost(subplan.tiles) for subplan in subplans) + moving
    )


def clustered_subplan(rows: RowPlan, pairs: int, limit: float) -> Reordering | None:
    """One subplan in clustered order, for `pairs` distinct pairs. None if it costs over `limit`.

    All matrices share one order, which is found from the one with most pairs.
    """
    both = zip(rows.matrices(), rows.matrices(by_key=True), strict=True)
    lists = max(both, key=lambda x: x[1].offsets[-1])
    matrices = math.prod(rows.batch_shape)
    for_block_rows = matrices * (-(-rows.shape[0] // TILE) + _GATHER_COST * sum(rows.shape) / TILE)
    most = min(int((limit - for_block_rows) / _IRREGULAR_TILE_COST), MOST_BIT_MASKS)
    # In any order, a query takes a row of some tile, and the fill is hardly above the fraction of
    # keys that related queries have in common. That refuses a random graph after a few lists.
    queries = np.count_nonzero(np.diff(rows.by_query.offsets))
    if queries > most * TILE or pairs > most * TILE**2 * shared_keys(*lists):
        return None
    orders = clustered_orders(*lists)
    if (tiles := plan_entry_tiles(rows, most, orders)) is None:
        return None
    subplan = _subplan(tiles, rows.shape, *map(Order.of, orders, rows.shape))
    by_query, by_key = jax.tree.map(
        lambda x: np.broadcast_to(x, rows.batch_shape + x.shape), (subplan.queries, subplan.keys)
    )
    cost = _IRREGULAR_TILE_COST * int(tiles.by_query.runs[..., 1].sum()) + for_block_rows
    return Reordering((replace(subplan, queries=by_query, keys=by_key),), cost)


def _subplan(
    tiles: TilePlan, shape: Shape, queries: Order | None = None, keys: Order | None = None
) -> Subplan:
    return Subplan(tiles, queries, keys, split_long_rows(Subplan(tiles, queries, keys), shape))


def _without_unused(tiles: TilePlan, shape: Shape) -> Layout | None:
    """Leaves out the queries, or the keys, that keep nothing, where that is most of them."""
    used = [_used_tokens(tiles, by_key) for by_key in (False, True)]
    queries, keys = (
        x if 2 * len(x) <= n else np.arange(n) for x, n in zip(used, shape, strict=True)
    )
    if not len(used[0]) or (len(queries), len(keys)) == shape:
        return None
    num_tiles = -(-len(queries) // TILE) * -(-len(keys) // TILE)
    return Layout(queries, keys, num_tiles, lambda x: x[None], lambda low, *_: low[0] >= 0)


def _used_tokens(tiles: TilePlan, by_key: bool) -> Ints:
    own, other = (tiles.by_key, tiles.by_query) if by_key else (tiles.by_query, tiles.by_key)
    block_row, _, _, slot = runs_of(own)
    # The rows of one side's bits are the columns of the other's.
    by_slot = np.bitwise_or.reduce(other.bits, axis=1)
    used = np.zeros((len(own.order), by_slot.shape[-1]), np.uint32)
    np.bitwise_or.at(used, block_row, np.where(slot[:, None] == FULL, ~np.uint32(0), by_slot[slot]))
    return np.flatnonzero(unpack_bits(used.view(np.uint8)))
