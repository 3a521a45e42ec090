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
    block_row_height: int = TILE  # in queries
    block_rows_per_sequence: int = 0  # the stride from one sequence's pattern to the next
    # For lists: an entry names `entry_width` adjacent keys. Only those below `listed_keys` count.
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
    """Tables as in `operands.py`, except for `page_scales`."""

    page_table: Any  # int32 [..., 1, B, pages]
    queries: Queries
    pattern: Any  # Runs, or int32 lists [..., heads, block rows, n]
    scale: Any  # a traced scale, which overrides Options.scale, or None
    # Its key and value are `[..., n, K or 1, 1]`. Each scale serves `slots / n` adjacent slots.
    page_scales: Inputs

    def heads_together(self, inputs: Inputs) -> int:
        """How many query heads share both a pattern and a key head."""
        heads = inputs.query.shape[-2]
        return math.gcd(heads // inputs.key.shape[-2], heads // self.pattern_heads)

    @property
    def pattern_heads(self) -> int:
        return int(
            (self.pattern.runs if isinstance(self.pattern, Runs) else self.pattern).shape[-3]
        )
