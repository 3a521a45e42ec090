"""What the primitive of `paged_attention` hands to a backend.

In its `Inputs`, all sequences' queries lie back to back, and the key and value have a token for
each *slot*: a place in a page. The leading batch axes are vmap's alone.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..masks._boxes import TILE
from .operands import Inputs, Options


@dataclass(frozen=True)
class PagedOptions(Options):
    page_size: int = 1
    most_queries: int = 1  # of one sequence
    # The pattern's block rows hold so many queries, and each sequence's lie so many block rows apart.
    block_row_height: int = TILE
    block_rows_per_sequence: int = 0
    # For lists: an entry names so many keys, of those below `listed_keys`.
    entry_width: int = 0
    listed_keys: int = 0


class Queries(NamedTuple):
    """Each is int32 `[..., 1, 1, tokens]`."""

    sequence: Any
    position: Any
    length: Any  # of its sequence, or 0 if the query is padding or its position is below 0
    row: Any  # in its sequence's pattern


class Runs(NamedTuple):
    """A mask's tiles by query, as in `TileLists`, with the sequences' matrices end to end."""

    offsets: Any  # [..., heads, 1, block rows + 1]
    runs: Any  # [..., heads, runs, 4]
    bits: Any  # [..., heads, slots, words]


class Paging(NamedTuple):
    """Tables as in `operands.py`, but for the scales."""

    page_table: Any  # int32 [..., 1, B, pages]
    queries: Queries
    pattern: Any  # Runs, or int32 lists [..., heads, block rows, n]
    scale: Any  # in place of the option, or None
    # The key and value are `[..., n, K or 1, 1]`, where each of n serves as many adjacent slots.
    page_scales: Inputs

    def heads_together(self, inputs: Inputs) -> int:
        """The query heads that share both a pattern and their keys."""
        heads = inputs.query.shape[-2]
        return math.gcd(heads // inputs.key.shape[-2], heads // self.pattern_heads)

    @property
    def pattern_heads(self) -> int:
        return int(
            (self.pattern.runs if isinstance(self.pattern, Runs) else self.pattern).shape[-3]
        )
