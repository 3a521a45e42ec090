"""Windows on a grid of any rank."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._inputs import Shape
from .._numpy import Flags, Ints
from ._boxes import TILE, Bits, Boxes, Layout, Verdict, pack_bits
from ._mask import Mask

# `_layout` tries every shape of patch, which limits the number of axes.
_MOST_AXES_PATCHED = 4

# Row n has a tile's first n bits set.
_FIRST_BITS = pack_bits(np.tri(TILE + 1, TILE, -1, bool)).view(np.uint64)


@dataclass(frozen=True)
class Axis(ABC):
    """One axis of the grid. A query keeps only keys of its residue class modulo the dilation."""

    size: int
    step: int  # in tokens
    dilation: int

    @property
    @abstractmethod
    def margin(self) -> int:
        """This far from both ends, moving a query by `period` moves its window by as much."""

    @property
    def period(self) -> int:
        return 1

    @abstractmethod
    def reach(self, side: int) -> tuple[int, int]:
        """For `side` adjacent queries of a class: how far back their keys start, and how many."""

    @abstractmethod
    def covers(self, low_query: Ints, high_query: Ints, low_key: Ints, high_key: Ints) -> Flags:
        """Whether the windows from `low_query` to `high_query` span `low_key` to `high_key`.

        With the two keys swapped, it tells whether the windows overlap that range.
        """

    @abstractmethod
    def ranges(self, query: Ints) -> Iterator[tuple[Ints, Ints]]:
        """With no dilation, the half-open ranges of coordinates that make up each window."""

    def keeps(self, query: Ints, key: Ints) -> Flags:
        return self.covers(query, query, key, key)

    def rank(self, coordinate: Ints) -> Ints:
        """Orders the coordinates by residue class, and then within each class."""
        return coordinate % self.dilation * self.size + coordinate // self.dilation

    def ranks_meet(self, low_query: Ints, high_query: Ints, low_key: Ints, high_key: Ints) -> Flags:
        return self.covers(low_query, high_query, high_key, low_key)

    def coordinate(self, token: Ints) -> Ints:
        return token // self.step % self.size

    def span(self, first: Ints, last: Ints) -> tuple[Ints, Ints]:
        """Bounds on the coordinates of the tokens from `first` to `last`."""
        low = self.coordinate(first)
        high = low + (last // self.step - first // self.step)
        return np.where(high < self.size, low, 0), np.minimum(high, self.size - 1)

    def count_meetings(self, side: int) -> int:
        """About how many pairs of a query patch and a key patch, each `side` long, keep a pair."""
        length = -(-self.size // self.dilation)
        return self.dilation * -(-length // side) * -(-min(self.reach(side)[1], length) // side)

    def in_patches(self, side: int, of_keys: bool) -> Ints:
        """Coordinates `[patches, side]`, or -1. Key patches start where a query patch's keys do."""
        length, (behind, reached) = -(-self.size // self.dilation), self.reach(side)
        shift = behind % side if of_keys and reached < length else 0
        places = np.arange(-(-(length + shift) // side) * side) - shift
        coordinates = places * self.dilation + np.arange(self.dilation)[:, None]
        return np.where((places >= 0) & (coordinates < self.size), coordinates, -1).reshape(
            -1, side
        )


@dataclass(frozen=True, repr=False)
class GridWindows(Mask):
    """The tokens from `start` on form a row-major grid. A pair is kept if every axis keeps it."""

    grid: tuple[int, ...]
    start: int

    @abstractmethod
    def _axis(self, index: int, size: int, step: int) -> Axis: ...

    def _axes(self) -> Iterator[Axis]:
        for index, size in enumerate(self.grid):
            yield self._axis(index, size, math.prod(self.grid[index + 1 :]))

    def _inside(self, first: Ints, last: Ints) -> Flags:
        return (first >= self.start) & (last < self.start + math.prod(self.grid))

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return self._near(i, j, list(self._axes()))

    def _near(self, i: Ints, j: Ints, axes: list[Axis]) -> Flags:
        kept = self._inside(i, i) & self._inside(j, j)
        for axis in axes:
            query, key = axis.coordinate(i - self.start), axis.coordinate(j - self.start)
            kept &= axis.keeps(query, key)
        return kept

    def _evaluate(self, tiles: Boxes) -> Bits:
        # A query keeps ranges of keys in each row of the grid, and a tile spans few such rows.
        *outer, last = self._axes()
        if last.size < 16 or last.dilation > 1:
            return super()._evaluate(tiles)
        i, left = tiles.positions()[0], tiles.left[:, None, None]
        row_starts = (
            left - (left - self.start) % last.size + np.arange(0, TILE + last.size - 1, last.size)
        )
        near = self._near(i, row_starts, outer)
        bits = np.zeros((len(tiles), TILE, TILE // 64), np.uint64)
        for window in last.ranges(last.coordinate(i - self.start)):
            low, high = (np.clip(edge + row_starts - left, 0, TILE) * near for edge in window)
            for row in range(row_starts.shape[-1]):
                bits |= _FIRST_BITS.take(high[..., row], 0) ^ _FIRST_BITS.take(low[..., row], 0)
        return bits.view(np.uint8)

    def _judge(self, boxes: Boxes) -> Verdict:
        touched = self._inside(boxes.bottom, boxes.top) & self._inside(boxes.right, boxes.left)
        full = self._inside(boxes.top, boxes.bottom) & self._inside(boxes.left, boxes.right)
        top, bottom, left, right = (
            np.clip(edge - self.start, 0, math.prod(self.grid) - 1)
            for edge in (boxes.top, boxes.bottom, boxes.left, boxes.right)
        )
        for axis in self._axes():
            low_query, high_query = axis.span(top, bottom)
            low_key, high_key = axis.span(left, right)
            touched &= axis.covers(low_query, high_query, high_key, low_key)
            # The distance from some query to some key must be a multiple of the dilation.
            touched &= (
                high_key - low_query
            ) % axis.dilation <= high_key - low_query + high_query - low_key
            full &= axis.covers(high_query, low_query, low_key, high_key) & (axis.dilation == 1)
        return Verdict(empty=~touched, full=full)

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        # Away from the grid's ends, the rule repeats along the first axis.
        first_axis = next(self._axes())
        margin = first_axis.margin * first_axis.step
        interior = self._inside(tiles.top - margin, tiles.bottom + margin)
        interior &= self._inside(tiles.left, tiles.right)
        phase = np.where(
            interior, -1 - tiles.top % (first_axis.period * first_axis.step), tiles.top
        )
        return phase, tiles.top - tiles.left

    def _layout(self, shape: Shape) -> Layout | None:
        """Orders the grid in patches of TILE tokens, of the shape that touches fewest tiles."""
        axes = list(self._axes())
        is_in_order = len(axes) == 1 and axes[0].dilation == 1
        if is_in_order or len(axes) > _MOST_AXES_PATCHED or math.prod(self.grid) > 2 * max(shape):
            return None

        def tiles(patch: tuple[int, ...]) -> int:
            return math.prod(map(Axis.count_meetings, axes, patch))

        def may_meet(*ranges: Ints) -> Flags:
            by_axis = zip(axes, *ranges, strict=True)
            meets: Flags = np.all([axis.ranks_meet(*ends) for axis, *ends in by_axis], axis=0)
            return meets

        sides = itertools.product([2**n for n in range(TILE.bit_length())], repeat=len(axes))
        patch = min((x for x in sides if math.prod(x) == TILE), key=tiles)
        return Layout(
            self._in_patches(patch, shape[0], of_keys=False),
            self._in_patches(patch, shape[1], of_keys=True),
            tiles(patch),
            lambda tokens: np.array([x.rank(x.coordinate(tokens - self.start)) for x in axes]),
            may_meet,
        )

    def _in_patches(self, patch: tuple[int, ...], length: int, of_keys: bool) -> Ints:
        tokens = np.array(self.start)
        for axis, side in zip(self._axes(), patch, strict=True):
            coordinates = axis.in_patches(side, of_keys)
            tokens = np.add.outer(
                tokens, np.where(coordinates < 0, length, coordinates * axis.step)
            )
        # A patch's two longest sides go last, since TMA loads boxes of two axes.
        by_side = 2 * np.argsort(patch, kind="stable") + 1
        inside = *by_side[:-2], *np.sort(by_side[-2:])
        by_patch = tokens.transpose(*range(0, tokens.ndim, 2), *inside).ravel()
        return np.where(by_patch < length, by_patch, -1)
