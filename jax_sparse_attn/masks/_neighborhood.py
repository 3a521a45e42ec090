"""Windows on a grid of any rank."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._inputs import Shape
from .._numpy import Flags, Ints
from ._boxes import TILE, Bits, Boxes, Layout, Verdict, pack_bits
from ._mask import Mask

EDGES = ("clip", "shift", "wrap")
# Every shape of patch is tried.
_MOST_AXES_PATCHED = 4

# Row n has a tile's first n bits set.
_FIRST_BITS = pack_bits(np.tri(TILE + 1, TILE, -1, bool)).view(np.uint64)


class _Axis(NamedTuple):
    size: int
    stride: int
    radius: int
    edge: str

    def coordinate(self, token: Ints) -> Ints:
        return token // self.stride % self.size

    def span(self, first: Ints, last: Ints) -> tuple[Ints, Ints]:
        """Bounds on the coordinates of the tokens from `first` to `last`."""
        low = self.coordinate(first)
        high = low + (last // self.stride - first // self.stride)
        return np.where(high < self.size, low, 0), np.minimum(high, self.size - 1)

    def covers(self, low_query: Ints, high_query: Ints, low_key: Ints, high_key: Ints) -> Flags:
        """Whether the windows from `low_query` to `high_query` span `low_key` to `high_key`."""
        start = self._window_start(low_query)
        end = self._window_start(high_query) + 2 * self.radius
        covered = (start <= low_key) & (high_key <= end)
        for lap in self._other_laps():
            covered |= (start + lap <= low_key) & (high_key <= end + lap)
        return covered

    def ranges(self, query: Ints) -> Iterator[tuple[Ints, Ints]]:
        """The half-open ranges of coordinates that make up each query's window."""
        for lap in (0, *self._other_laps()):
            start = self._window_start(query) + lap
            yield np.clip(start, 0, self.size), np.clip(start + 2 * self.radius + 1, 0, self.size)

    def _other_laps(self) -> tuple[int, ...]:
        return (-self.size, self.size) if self.edge == "wrap" else ()

    def _window_start(self, coordinate: Ints) -> Ints:
        if self.edge == "shift":
            return np.clip(coordinate - self.radius, 0, max(self.size - 2 * self.radius - 1, 0))
        return coordinate - self.radius


@dataclass(frozen=True, repr=False)
class Neighborhood(Mask):
    grid: tuple[int, ...]
    radius: tuple[int, ...]
    start: int
    edge: str

    def __repr__(self) -> str:
        return f"neighborhood({self.grid}, {self.radius}, start={self.start}, edge={self.edge!r})"

    def _axes(self) -> Iterator[_Axis]:
        for index, (size, radius) in enumerate(zip(self.grid, self.radius, strict=True)):
            yield _Axis(size, math.prod(self.grid[index + 1 :]), radius, self.edge)

    def _inside(self, first: Ints, last: Ints) -> Flags:
        return (first >= self.start) & (last < self.start + math.prod(self.grid))

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return self._near(i, j, list(self._axes()))

    def _near(self, i: Ints, j: Ints, axes: list[_Axis]) -> Flags:
        kept = self._inside(i, i) & self._inside(j, j)
        for axis in axes:
            query, key = axis.coordinate(i - self.start), axis.coordinate(j - self.start)
            kept &= axis.covers(query, query, key, key)
        return kept

    def _evaluate(self, tiles: Boxes) -> Bits:
        # A query keeps ranges of keys in each line of the grid, and a tile spans few lines.
        *outer, last = self._axes()
        if last.size < 16:
            return super()._evaluate(tiles)
        i, left = tiles.positions()[0], tiles.left[:, None, None]
        lines = (
            left - (left - self.start) % last.size + np.arange(0, TILE + last.size - 1, last.size)
        )
        near = self._near(i, lines, outer)
        bits = np.zeros((len(tiles), TILE, TILE // 64), np.uint64)
        for window in last.ranges(last.coordinate(i - self.start)):
            low, high = (np.clip(edge + lines - left, 0, TILE) * near for edge in window)
            for line in range(lines.shape[-1]):
                bits |= _FIRST_BITS.take(high[..., line], 0) ^ _FIRST_BITS.take(low[..., line], 0)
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
            full &= axis.covers(high_query, low_query, low_key, high_key)
        return Verdict(empty=~touched, full=full)

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        # Away from the grid's ends, the rule repeats along the first axis.
        first_axis = next(self._axes())
        margin = first_axis.radius * first_axis.stride if self.edge == "shift" else 0
        interior = self._inside(tiles.top - margin, tiles.bottom + margin)
        interior &= self._inside(tiles.left, tiles.right)
        phase = np.where(interior, -1 - tiles.top % first_axis.stride, tiles.top)
        return phase, tiles.top - tiles.left

    def _layout(self, shape: Shape) -> Layout | None:
        """In patches of one tile. The keys' start where a patch of queries begins to reach."""
        axes = list(self._axes())
        if not 1 < len(axes) <= _MOST_AXES_PATCHED or math.prod(self.grid) > 2 * max(shape):
            return None

        def tiles(patch: tuple[int, ...]) -> int:
            return math.prod(
                -(-axis.size // side) * -(-min(side + 2 * axis.radius, axis.size) // side)
                for axis, side in zip(axes, patch, strict=True)
            )

        sides = itertools.product([2**n for n in range(TILE.bit_length())], repeat=len(axes))
        patch = min((x for x in sides if math.prod(x) == TILE), key=tiles)
        shifts = [
            axis.radius % side if side + 2 * axis.radius < axis.size else 0
            for axis, side in zip(axes, patch, strict=True)
        ]

        def may_meet(*ranges: Ints) -> Flags:
            by_axis = zip(axes, *ranges, strict=True)
            meets: Flags = np.all([x.covers(a, b, d, c) for x, a, b, c, d in by_axis], axis=0)
            return meets

        return Layout(
            self._in_patches(patch, [0] * len(axes), shape[0]),
            self._in_patches(patch, shifts, shape[1]),
            tiles(patch),
            lambda tokens: np.array([axis.coordinate(tokens - self.start) for axis in axes]),
            may_meet,
        )

    def _in_patches(self, patch: tuple[int, ...], shifts: list[int], length: int) -> Ints:
        tokens = self.start + np.arange(math.prod(self.grid)).reshape(self.grid)
        padding = [
            (n, -(size + n) % side) for size, side, n in zip(self.grid, patch, shifts, strict=True)
        ]
        padded = np.pad(np.where(tokens < length, tokens, -1), padding, constant_values=-1)
        cut = [
            n for size, side in zip(padded.shape, patch, strict=True) for n in (size // side, side)
        ]
        return padded.reshape(cut).transpose(*range(0, len(cut), 2), *range(1, len(cut), 2)).ravel()
