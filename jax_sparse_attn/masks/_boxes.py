"""Boxes of pairs, and what a mask can tell the planner about them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._inputs import Shape
from .._numpy import Flags, Ints

TILE = 128

# [n, TILE, TILE // 8]: bit `j % 8` of byte `j // 8` in row i is set where (i, j) is kept.
Bits = NDArray[np.uint8]


def pack_bits(flags: Flags) -> Bits:
    return np.packbits(flags, axis=-1, bitorder="little")


def unpack_bits(bits: Bits) -> Flags:
    return np.unpackbits(bits, axis=-1, bitorder="little").view(bool)


@dataclass(frozen=True)
class Boxes:
    """Aligned squares of `side` positions, cut off at the edges of a `shape` matrix."""

    top: Ints
    left: Ints
    side: int
    shape: Shape

    def __len__(self) -> int:
        return len(self.top)

    def __getitem__(self, index: Any) -> "Boxes":
        return Boxes(self.top[index], self.left[index], self.side, self.shape)

    @cached_property
    def bottom(self) -> Ints:
        """The last row of each box."""
        return np.minimum(self.top + self.side, self.shape[0]) - 1

    @cached_property
    def right(self) -> Ints:
        """The last column of each box."""
        return np.minimum(self.left + self.side, self.shape[1]) - 1

    def positions(self) -> tuple[Ints, Ints]:
        """Rows `[n, side, 1]` and columns `[n, 1, side]`; past an edge, the last one repeats."""
        steps = np.arange(self.side)
        rows = np.minimum(self.top[:, None] + steps, self.shape[0] - 1)
        columns = np.minimum(self.left[:, None] + steps, self.shape[1] - 1)
        return rows[:, :, None], columns[:, None, :]

    def quarters(self) -> "Boxes":
        half = self.side // 2
        top = (self.top[:, None] + half * np.array([0, 0, 1, 1])).ravel()
        left = (self.left[:, None] + half * np.array([0, 1, 0, 1])).ravel()
        return Boxes(top, left, half, self.shape)[(top < self.shape[0]) & (left < self.shape[1])]


class Verdict(NamedTuple):
    """What is certain about each box. False is always safe: it costs a closer look."""

    empty: Flags
    full: Flags
    periodic: Flags | np.bool_ = np.False_  # every tile of the box keeps the same pairs

    @property
    def uniform(self) -> Flags:
        return self.empty | self.full | self.periodic


class TileBits(NamedTuple):
    """Tile t keeps `table[slots[t]]`. Bits past the matrix's edge mean nothing."""

    slots: Ints
    table: Bits


class Layout(NamedTuple):
    """Orders of the tokens in which a mask's pairs lie closer together."""

    # The token at each place, or -1 for none. A token that is left out must keep nothing.
    queries: Ints
    keys: Ints
    tiles: int  # about how many tiles the mask touches in these orders
    coordinates: Callable[[Ints], Ints]  # maps tokens `[n]` to coordinates `[axes, n]`, all >= 0
    # From the least and greatest coordinates of some queries, then of some keys, each
    # `[axes, boxes]`: whether any pair of them may be kept.
    may_meet: Callable[[Ints, Ints, Ints, Ints], Flags]
