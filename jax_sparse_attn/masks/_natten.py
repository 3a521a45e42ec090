"""NATTEN's windows, which may be strided, dilated or causal on each axis of a grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._numpy import Flags, Ints
from ._grid import Axis, GridWindows


@dataclass(frozen=True)
class _Axis(Axis):
    kernel: int
    stride: int
    is_causal: bool

    @property
    def margin(self) -> int:
        return (self.kernel + self.stride) * self.dilation

    @property
    def period(self) -> int:
        return self.stride * self.dilation

    def reach(self, side: int) -> tuple[int, int]:
        centred = self.kernel // 2 - self.stride // 2
        behind = self.kernel - self.stride if self.is_causal else centred
        return behind, self.kernel + max(side - self.stride, 0)

    def covers(self, low_query: Ints, high_query: Ints, low_key: Ints, high_key: Ints) -> Flags:
        # Residue classes differ in length by one at most, and a longer one moves no window back.
        classes = self.dilation
        start = self._window(low_query // classes, self.size // classes)[0]
        end = self._window(high_query // classes, -(-self.size // classes))[1]
        return (start <= low_key // classes) & (high_key // classes <= end)

    def keeps(self, query: Ints, key: Ints) -> Flags:
        query, key = self.rank(query), self.rank(key)
        return self.ranks_meet(query, query, key, key)

    def ranks_meet(self, low_query: Ints, high_query: Ints, low_key: Ints, high_key: Ints) -> Flags:
        def window(rank: Ints, side: int) -> Ints:
            residue, place = np.divmod(rank, self.size)
            return (
                residue * self.size
                + self._window(place, -((residue - self.size) // self.dilation))[side]
            )

        return (window(low_query, 0) <= high_key) & (low_key <= window(high_query, 1))

    def ranges(self, query: Ints) -> Iterator[tuple[Ints, Ints]]:
        start, end = self._window(query, self.size)
        yield start, end + 1

    def _window(self, place: Ints, length: Any) -> tuple[Ints, Ints]:
        """The first and last place of a query's window, in a residue class of this length."""
        first = place // self.stride * self.stride
        if self.is_causal:
            return np.maximum(np.minimum(first + self.stride, length) - self.kernel, 0), place
        centre = np.minimum(first + self.stride // 2, length - 1)
        start = np.clip(centre - self.kernel // 2, 0, length - self.kernel)
        return start, start + self.kernel - 1


@dataclass(frozen=True, repr=False)
class Natten(GridWindows):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[bool, ...]

    def __repr__(self) -> str:
        names = "stride", "dilation", "is_causal", "start"
        keywords = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"natten({self.grid}, {self.kernel_size}, {keywords})"

    def _axis(self, index: int, size: int, step: int) -> Axis:
        rule = self.dilation, self.kernel_size, self.stride
        dilation, kernel, stride = (x[index] for x in rule)
        return _Axis(size, step, dilation, kernel, stride, self.is_causal[index])
