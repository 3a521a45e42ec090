"""Splits a mask into disjoint parts, each with its tokens in an order that fills its tiles.

Costs are in the time of one tile on a GPU, in 16 bits.
"""

import functools

import numpy as np

from .._inputs import Shape
from .._numpy import Ints
from ..masks._boxes import TILE, Layout, unpack_bits
from ..masks._mask import Complement, Mask, intersect, unite
from ..masks._reordered import Reordered
from .cover import FULL
from .long_lines import split_long_lines
from .parts import Order, Part
from .tile_blocks import runs_of
from .tiles import TilePlan, plan_tiles, tile_cost

# For each line of tiles: to load it by address, and to join its result with an earlier one.
_GATHER_COST, _MERGE_COST = 0.5, 1.5
# A reordered mask is evaluated pair by pair, at about 10,000 tiles a second.
_MOST_TILES_EVALUATED = 2**17


def reordered_parts(mask: Mask, tiles: TilePlan, shape: Shape) -> tuple[tuple[Part, ...], float]:
    """Of an unbatched mask whose plan is `tiles`, and their cost. There may be none."""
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
        return (), np.inf

    parts = []
    if unmoved:
        parts.append(_part(plan_tiles(functools.reduce(unite, unmoved), shape), shape))
    for term, layout in moved:
        own = functools.reduce(intersect, map(Complement, unmoved), term)
        places = len(layout.queries), len(layout.keys)
        orders = Order.of(layout.queries, shape[0]), Order.of(layout.keys, shape[1])
        parts.append(_part(plan_tiles(Reordered(own, layout), places), shape, *orders))
        unmoved.append(term)
    gathered = sum(x.addresses.shape[-1] for part in parts for x in (part.queries, part.keys) if x)
    moving = (_GATHER_COST * gathered + _MERGE_COST * (len(parts) - 1) * shape[0]) / TILE
    return tuple(parts), sum(tile_cost(part.tiles) for part in parts) + moving


def _part(
    tiles: TilePlan, shape: Shape, queries: Order | None = None, keys: Order | None = None
) -> Part:
    return Part(tiles, queries, keys, split_long_lines(Part(tiles, queries, keys), shape))


def _without_unused(tiles: TilePlan, shape: Shape) -> Layout | None:
    """Leaves out the queries, or the keys, that keep nothing, where that is most of them."""
    used = [_used_tokens(tiles, by_key) for by_key in (False, True)]
    queries, keys = (
        x if 2 * len(x) <= n else np.arange(n) for x, n in zip(used, shape, strict=True)
    )
    if not len(used[0]) or (len(queries), len(keys)) == shape:
        return None
    lines = -(-len(queries) // TILE) * -(-len(keys) // TILE)
    return Layout(queries, keys, lines, lambda x: x[None], lambda low, *_: low[0] >= 0)


def _used_tokens(tiles: TilePlan, by_key: bool) -> Ints:
    own, other = (tiles.by_key, tiles.by_query) if by_key else (tiles.by_query, tiles.by_key)
    line, _, _, slot = runs_of(own)
    # The rows of one side's bits are the columns of the other's.
    by_slot = np.bitwise_or.reduce(other.bits, axis=1)
    used = np.zeros((len(own.order), by_slot.shape[-1]), np.uint32)
    np.bitwise_or.at(used, line, np.where(slot[:, None] == FULL, ~np.uint32(0), by_slot[slot]))
    return np.flatnonzero(unpack_bits(used.view(np.uint8)))
