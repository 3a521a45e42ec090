"""Masks that follow from a few numbers."""

from dataclasses import dataclass

import numpy as np

from .._inputs import Shape
from .._numpy import Flags, Ints
from ._boxes import TILE, Boxes, Layout, Verdict
from ._mask import Mask

# Farther than any two positions lie apart.
UNBOUNDED = 2**32


@dataclass(frozen=True, repr=False)
class Window(Mask):
    left: int
    right: int

    def __repr__(self) -> str:
        names = {(UNBOUNDED, UNBOUNDED): "full()", (UNBOUNDED, 0): "causal()"}
        sides = tuple(None if side == UNBOUNDED else side for side in (self.left, self.right))
        return names.get((self.left, self.right), f"window{sides}")

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return (i - self.left <= j) & (j <= i + self.right)

    def _judge(self, boxes: Boxes) -> Verdict:
        least = np.maximum(boxes.left - boxes.bottom, -self.left)
        most = np.minimum(boxes.right - boxes.top, self.right)
        corners = self._keeps(boxes.top, boxes.right) & self._keeps(boxes.bottom, boxes.left)
        return Verdict(empty=least > most, full=corners)

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        return (tiles.top - tiles.left,)


@dataclass(frozen=True, repr=False)
class Strided(Mask):
    stride: int

    def __repr__(self) -> str:
        return f"strided({self.stride})"

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return np.equal(i % self.stride, j % self.stride)

    def _judge(self, boxes: Boxes) -> Verdict:
        last_multiple = (boxes.bottom - boxes.left) // self.stride * self.stride
        return Verdict(
            empty=last_multiple < boxes.top - boxes.right,
            full=np.full(len(boxes), self.stride == 1),
            periodic=np.bool_(TILE % self.stride == 0),
        )

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        return ((tiles.top - tiles.left) % self.stride,)

    def _layout(self, shape: Shape) -> Layout:
        """Groups the tokens by residue class, since only pairs within a class are kept."""
        queries, keys = map(self._by_residue, shape)
        return Layout(
            queries,
            keys,
            tiles=-(-shape[0] // TILE) * (shape[1] // self.stride // TILE + 2),
            coordinates=lambda tokens: tokens[None] % self.stride,
            may_meet=lambda *ranges: ~judge_equal_labels(*ranges).empty[0],
        )

    def _by_residue(self, length: int) -> Ints:
        """Pads each class to whole tiles, or to runs that TMA can load, if that wastes little."""
        size = -(-length // self.stride)
        size += next(-size % unit for unit in (TILE, 32, 16, 8, 1) if -size % unit <= size // 8)
        tokens = np.arange(min(self.stride, length))[:, None] + self.stride * np.arange(size)
        return np.where(tokens < length, tokens, -1).ravel()


@dataclass(frozen=True, repr=False)
class Chunked(Mask):
    size: int

    def __repr__(self) -> str:
        return f"chunked({self.size})"

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return np.equal(i // self.size, j // self.size)

    def _judge(self, boxes: Boxes) -> Verdict:
        edges = boxes.top, boxes.bottom, boxes.left, boxes.right
        return judge_equal_labels(*(edge // self.size for edge in edges))

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        return (
            tiles.top // self.size - tiles.left // self.size,
            np.minimum(self.size - tiles.top % self.size, TILE),
            np.minimum(self.size - tiles.left % self.size, TILE),
        )


@dataclass(frozen=True, repr=False)
class Prefix(Mask):
    length: int

    def __repr__(self) -> str:
        return f"prefix({self.length})"

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return j < self.length

    def _judge(self, boxes: Boxes) -> Verdict:
        return Verdict(empty=boxes.left >= self.length, full=boxes.right < self.length)

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        return (tiles.left,)


def judge_equal_labels(row_min: Ints, row_max: Ints, column_min: Ints, column_max: Ints) -> Verdict:
    """For a rule that keeps equal labels, given the range of labels along each side of a box."""
    return Verdict(
        empty=(row_max < column_min) | (column_max < row_min),
        full=(row_min == column_max) & (row_max == column_min),
    )
