"""A tile plan over tokens that are reordered, left out or repeated."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numpy import Ints
from ..masks._boxes import TILE
from .tiles import TilePlan

# The places that one TMA instruction may load. Tokens that fill no such box come row by row.
BOX_PLACES = (32, 16, 8)
# The limit on a box's extent, and on the tokens of all examples: TMA takes their sum as an int32.
BOX_REACH = 2**30


class Box(NamedTuple):
    """Each group of places holds a grid of evenly spaced tokens. See Box in common/arrays.h."""

    rows: int = 0
    columns: int = 0
    row_stride: int = 1
    column_stride: int = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Order:
    """The token at each place of one axis. It is the same along all of the plan's leading axes."""

    # int32 [2, places]: where each place is read, and where its result goes. An empty place holds
    # `~token` for the nearest in its box: kernels skip it, and a tile's keywords stay uniform.
    addresses: Any
    # int32 [n, further copies]: the tokens with several places. The results of the further copies
    # spill past the last token, in this order.
    repeated: Any
    is_complete: bool = field(metadata={"static": True})  # every token has a place
    box: Box = field(metadata={"static": True})  # with no rows if the tokens follow no such rule

    @staticmethod
    def of(tokens: Ints, length: int) -> "Order | None":
        """The order with `tokens[p]` at place p, where -1 is no token. None if it moves nothing."""
        if np.array_equal(tokens, np.arange(length)):
            return None
        box, filled = _find_box(tokens, length), np.flatnonzero(tokens >= 0)
        places, group = np.arange(len(tokens)), box.rows * box.columns or TILE
        later = np.searchsorted(filled, places)
        before, after = (filled.take(x, mode="clip") for x in (later - 1, later))
        neighbours = np.where(after // group == places // group, after, before)
        addresses = np.tile(np.where(tokens >= 0, tokens, ~tokens[neighbours]), (2, 1))
        by_token = filled[np.argsort(tokens[filled], kind="stable")]
        further = by_token[np.diff(tokens[by_token], prepend=-1) == 0]
        addresses[1, further] = length + np.arange(len(further))
        count = len(np.unique(tokens[further]))
        repeated = tokens[further].reshape(count, -1).astype(np.int32) if count else None
        is_complete = len(filled) - len(further) == length
        return Order(addresses.astype(np.int32), repeated, is_complete, box)

    @property
    def spill(self) -> int:
        return 0 if self.repeated is None else math.prod(self.repeated.shape[-2:])


def _find_box(tokens: Ints, length: int) -> Box:
    for places in BOX_PLACES:
        groups = np.pad(tokens, (0, -len(tokens) % places), constant_values=-1)
        for rows in 2 ** np.arange(places.bit_length() - 1):
            if box := _box_of(groups.reshape(-1, rows, places // rows), length):
                return box
    return Box()


def _box_of(grids: Ints, length: int) -> Box | None:
    """The box that loads all of `grids`, `[groups, rows, columns]`, if there is one."""
    filled = grids >= 0
    if (filled != filled.any(2, keepdims=True) & filled.any(1, keepdims=True)).any():
        return None
    starts, strides = np.where(filled, grids, length).min((1, 2)), []
    for axis in (1, 2):
        along = np.moveaxis(grids, axis, -1)
        steps = np.diff(along)[np.minimum(along[..., 1:], along[..., :-1]) >= 0]
        stride, lines = int(steps[0]) if len(steps) else 1, filled.max(3 - axis)
        if stride < 1 or (steps != stride).any() or np.diff(lines).sum(axis=1).max() > 1:
            return None
        # A grid that ends early is loaded as the end of a whole one, which must start at a token.
        starts = starts - stride * lines[:, 0] * (~lines).sum(axis=1)
        strides.append(stride)
    fits = starts.min() >= 0 and np.dot(grids.shape[1:], strides) < BOX_REACH
    return Box(*grids.shape[1:], *strides) if fits else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Subplan:
    tiles: TilePlan
    queries: Order | None = None
    keys: Order | None = None
    split: "Split | None" = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """A plan's longest block rows split into chunks, each with its own copy of their tokens."""

    subplan: Subplan
    # By query and by key: the longest block row's fraction of a matrix's tiles before the split,
    # or 0 if that side was not split.
    fractions: tuple[float, float] = field(metadata={"static": True})
