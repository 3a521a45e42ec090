"""A mask with its tokens in another order."""

import numpy as np

from .._numpy import Flags, Ints
from ._boxes import Boxes, Layout, Verdict
from ._mask import Mask


class Reordered(Mask):
    def __init__(self, inner: Mask, layout: Layout) -> None:
        self._inner, self._layout_used = inner, layout
        self._ranges: dict[tuple[int, int], tuple[Ints, Ints]] = {}

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        queries, keys = self._layout_used.queries[i], self._layout_used.keys[j]
        kept = self._inner._keeps(np.maximum(queries, 0), np.maximum(keys, 0))
        return kept & (queries >= 0) & (keys >= 0)

    def _judge(self, boxes: Boxes) -> Verdict:
        sides = self._range(0, boxes.top, boxes.side), self._range(1, boxes.left, boxes.side)
        has_tokens = np.logical_and.reduce([low[0] <= high[0] for low, high in sides])
        empty = ~(has_tokens & self._layout_used.may_meet(*sides[0], *sides[1]))
        return Verdict(empty=empty, full=np.zeros(len(boxes), bool))

    def _range(self, axis: int, first: Ints, side: int) -> tuple[Ints, Ints]:
        """The least and the greatest coordinates along one side of each box."""
        if (axis, side) not in self._ranges:
            tokens = self._layout_used.keys if axis else self._layout_used.queries
            coordinates, starts = self._layout_used.coordinates(tokens), range(0, len(tokens), side)
            self._ranges[axis, side] = (
                np.minimum.reduceat(np.where(tokens < 0, 2**32, coordinates), starts, axis=1),
                np.maximum.reduceat(np.where(tokens < 0, -1, coordinates), starts, axis=1),
            )
        least, most = self._ranges[axis, side]
        return least[:, first // side], most[:, first // side]
