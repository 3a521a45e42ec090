"""A tile plan over tokens that are reordered, left out or repeated."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numpy import Ints
from .tiles import TilePlan


class Order(NamedTuple):
    """The arrays have the plan's leading axes, but are the same for all its matrices."""

    tokens: Any  # int32 [places]: the token at each place. A hole has token 0, and keeps no pair
    places: Any  # int32 [tokens]: each token's first place
    present: Any = None  # bool [tokens]: whether it has a place at all; None if all do
    copies: Any = None  # int32 [repeated tokens, copies]: all the places of those that have several

    @staticmethod
    def of(tokens: Ints, length: int, copies: Ints | None = None) -> "Order | None":
        """From the token at each place, or -1. None if that moves nothing."""
        if np.array_equal(tokens, np.arange(length)):
            return None
        places, present = np.zeros(length, np.int32), np.zeros(length, bool)
        placed, first = np.unique(tokens, return_index=True)
        places[placed[placed >= 0]], present[placed[placed >= 0]] = first[placed >= 0], True
        repeated = None if copies is None else copies.astype(np.int32)
        return Order(
            np.maximum(tokens, 0).astype(np.int32),
            places,
            None if present.all() else present,
            repeated,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    tiles: TilePlan
    queries: Order | None
    keys: Order | None
    split: "Split | None" = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """A plan's longest lines cut into pieces, each of which meets its own copy of their tokens."""

    part: Part
    # How many matrices' work the longest row, and the longest column, were before; or 0.
    shares: tuple[float, float] = field(metadata={"static": True})
