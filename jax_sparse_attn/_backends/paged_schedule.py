"""Splits a ragged batch into work items, on the device. Their number depends on shapes alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._plans.arrays import count_up_to
from ..masks._boxes import TILE
from .paged_operands import PagedOptions, Queries


class Items(NamedTuple):
    """An item is adjacent queries of one sequence, in one block row of the pattern.

    Each query is in exactly one. `common/paged.h` has the same fields.
    """

    first: Any
    count: Any  # 0 for a spare item
    sequence: Any
    position: Any  # of the first query
    length: Any
    block_row: Any


def item_height(options: PagedOptions, wanted: int) -> int:
    """The most queries in an item: a power of two, at most `wanted` if that is 1 or more."""
    most = min(max(wanted, 1), options.block_row_height, TILE, 2 * options.most_queries - 1)
    return 1 << most.bit_length() - 1


def work_items(options: PagedOptions, height: int, sequences: int, queries: Queries) -> Items:
    """Items of at most `height` queries. The fields of `queries` are vectors here."""
    tokens = len(queries.row)

    def changes(x: jax.Array) -> jax.Array:
        return jnp.diff(x, prepend=-1) != 0

    is_first = changes(queries.sequence) | changes(queries.length) | (queries.row % height == 0)
    # After an empty last sequence, only the jump in position shows where the padding starts.
    is_first |= jnp.diff(queries.position, prepend=0) != 1
    # Each sequence, and the padding, may add three items: at its start, position 0 and its end.
    most = min(tokens // height + 3 * (sequences + 1), tokens)
    bounds = count_up_to(is_first.cumsum(dtype=np.int32), most + 1)
    sequence, position, length, row = (x.at[bounds[:-1]].get(mode="clip") for x in queries)
    block_row = (
        sequence * options.block_rows_per_sequence + jnp.maximum(row, 0) // options.block_row_height
    )
    return Items(bounds[:-1], jnp.diff(bounds), sequence, position, length, block_row)
