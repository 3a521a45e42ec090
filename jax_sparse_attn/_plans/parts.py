"""A tile plan over tokens that are reordered, left out or repeated."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .._numpy import Ints
from .tiles import TilePlan


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Order:
    """The token at each place of one axis. It has the plan's leading axes, but does not vary."""

    # int32 [2, places]: where each place is read, and where its result goes. A place with no token
    # has `~token` of a neighbour, which kernels skip, and which keeps a tile's keywords uniform.
    addresses: Any
    # int32 [n, further copies]: the tokens with several places. The results of the further copies
    # spill past the last token, in this order.
    repeated: Any
    is_complete: bool = field(metadata={"static": True})  # every token has a place

    @staticmethod
    def of(tokens: Ints, length: int) -> "Order | None":
        """From the token at each place, or -1. None if that moves nothing."""
        if np.array_equal(tokens, np.arange(length)):
            return None
        filled = np.flatnonzero(tokens >= 0)
        neighbours = filled[(np.searchsorted(filled, range(len(tokens)), "right") - 1).clip(0)]
        addresses = np.tile(np.where(tokens >= 0, tokens, ~tokens[neighbours]), (2, 1))
        by_token = filled[np.argsort(tokens[filled], kind="stable")]
        further = by_token[np.diff(tokens[by_token], prepend=-1) == 0]
        addresses[1, further] = length + np.arange(len(further))
        count = len(np.unique(tokens[further]))
        repeated = tokens[further].reshape(count, -1).astype(np.int32) if count else None
        return Order(addresses.astype(np.int32), repeated, len(filled) - len(further) == length)

    @property
    def spill(self) -> int:
        return (
            0 if self.repeated is None else int(self.repeated.shape[-2] * self.repeated.shape[-1])
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    tiles: TilePlan
    queries: Order | None = None
    keys: Order | None = None
    split: "Split | None" = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """A plan's longest lines cut into pieces, each of which meets its own copy of their tokens."""

    part: Part
    # How many matrices' work the longest row, and the longest column, were before; or 0.
    shares: tuple[float, float] = field(metadata={"static": True})
