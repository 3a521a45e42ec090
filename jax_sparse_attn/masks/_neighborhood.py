"""Windows that reach a radius on each axis of a grid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._numpy import Flags, Ints
from ._grid import Axis, GridWindows

EDGES = ("clip", "shift", "wrap")


@dataclass(frozen=True)
class _Axis(Axis):
    radius: int
    edge: str

    @property
    def margin(self) -> int:
        return self.radius if self.edge == "shift" else 0

    def reach(self, side: int) -> tuple[int, int]:
        return self.radius, side + 2 * self.radius

    def covers(self, low_query: Ints, high_query: Ints, low_key: Ints, high_key: Ints) -> Flags:
        start = self._window_start(low_query)
        end = self._window_start(high_query) + 2 * self.radius
        covered = (start <= low_key) & (high_key <= end)
        for lap in self._other_laps():
            covered |= (start + lap <= low_key) & (high_key <= end + lap)
        return covered

    def ranges(self, query: Ints) -> Iterator[tuple[Ints, Ints]]:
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
class Neighborhood(GridWindows):
    radius: tuple[int, ...]
    edge: str

    def __repr__(self) -> str:
        return f"neighborhood({self.grid}, {self.radius}, start={self.start}, edge={self.edge!r})"

    def _axis(self, index: int, size: int, step: int) -> Axis:
        return _Axis(size, step, 1, self.radius[index], self.edge)
