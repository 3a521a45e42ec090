"""A tile plan over tokens that are reordered, left out or repeated."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints
from ..masks._boxes import TILE
from .tiles import TilePlan

# TMA loads a run of evenly spaced tokens in one instruction. Shorter runs come row by row.
RUN_LENGTHS = (32, 16, 8)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Order:
    """The token at each place of one axis. It is the same along all of the plan's leading axes."""

    # int32 [2, places]: where each place is read, and where its result goes. An empty place holds
    # `~token` for the nearest in its run: kernels skip it, and a tile's keywords stay uniform.
    addresses: Any
    # int32 [n, further copies]: the tokens with several places. The results of the further copies
    # spill past the last token, in this order.
    repeated: Any
    is_complete: bool = field(metadata={"static": True})  # every token has a place
    # (length, stride) of the runs of evenly spaced tokens, or length 0 if there are none.
    # See Tensor::run in common/arrays.h.
    runs: Shape = field(metadata={"static": True})

    @staticmethod
    def of(tokens: Ints, length: int) -> "Order | None":
        """The order with `tokens[p]` at place p, where -1 is no token. None if it moves nothing."""
        if np.array_equal(tokens, np.arange(length)):
            return None
        runs, filled = _find_runs(tokens, length), np.flatnonzero(tokens >= 0)
        places, run = np.arange(len(tokens)), runs[0] or TILE
        later = np.searchsorted(filled, places)
        before, after = (filled.take(x, mode="clip") for x in (later - 1, later))
        neighbours = np.where(after // run == places // run, after, before)
        addresses = np.tile(np.where(tokens >= 0, tokens, ~tokens[neighbours]), (2, 1))
        by_token = filled[np.argsort(tokens[filled], kind="stable")]
        further = by_token[np.diff(tokens[by_token], prepend=-1) == 0]
        addresses[1, further] = length + np.arange(len(further))
        count = len(np.unique(tokens[further]))
        repeated = tokens[further].reshape(count, -1).astype(np.int32) if count else None
        is_complete = len(filled) - len(further) == length
        return Order(addresses.astype(np.int32), repeated, is_complete, runs)

    @property
    def spill(self) -> int:
        return 0 if self.repeated is None else math.prod(self.repeated.shape[-2:])


def _find_runs(tokens: Ints, length: int) -> Shape:
    for run in RUN_LENGTHS:
        runs = np.pad(tokens, (0, -len(tokens) % run), constant_values=-1).reshape(-1, run)
        has_token = runs >= 0
        strides = np.unique(np.diff(runs)[has_token[:, 1:] & has_token[:, :-1]])
        is_unbroken = np.count_nonzero(np.diff(has_token), axis=1).max() <= 1
        if not is_unbroken or len(strides) != 1 or not 0 < run * strides[0] < 2**31 - 1 - length:
            continue
        # A run that ends early is loaded as the end of a whole one, which must start at a token.
        missing = np.count_nonzero(~has_token, axis=1)
        if (runs[:, 0] >= missing * strides[0])[has_token[:, 0]].all():
            return run, int(strides[0])
    return 0, 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Subplan:
    tiles: TilePlan
    queries: Order | None = None
    keys: Order | None = None
    split: "Split | None" = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """A plan's longest block rows split into chunks, each with its own copy of their tokens."""

    subplan: Subplan
    # By query and by key: the longest block row's fraction of a matrix's tiles before the split,
    # or 0 if that side was not split.
    fractions: tuple[float, float] = field(metadata={"static": True})
