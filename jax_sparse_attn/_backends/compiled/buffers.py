"""Describes a custom call's buffers, so that it can be split over devices."""

import math
from typing import Any, NamedTuple


class ByToken(NamedTuple):
    array: Any  # [*batch, tokens, heads, ...], or its type


class Scratch(NamedTuple):
    """A device needs `fixed` elements, plus `size` in proportion to its examples and heads."""

    size: int
    dtype: Any
    fixed: int = 0


class Grid(NamedTuple):
    """The axes that XLA may later split, over `devices` at most."""

    devices: int
    batch: tuple[int, ...]
    head_groups: int = 1  # divides the heads of every ByToken

    @property
    def may_be_split(self) -> bool:
        return self.devices > 1 and math.prod(self.batch) * self.head_groups > 1
