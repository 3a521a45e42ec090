"""The row engine's plan: CSR by query and by key. It is made on the host or on the device.

It also describes a pattern's value layout, in which an entry may be a whole block of pairs. A "row"
is then a block row, as in BSR. By key, it is a row of the transpose.
`common/row_walk.h` reads what this file writes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import Shape, block_grid, is_traced
from .._numpy import Ints, expand_ranges, stack_padded
from .arrays import (
    ALIGNMENT,
    aligned_empty,
    array_module,
    count_up_to,
    for_each_matrix,
    unpack_words,
)

# A row of at most this many pairs is never split, so plans need not tell shorter ones apart.
_SHORT_ROW = 512
# About twice the subwarps that a large GPU runs at once, so that no one chunk sets the time.
_ENOUGH_CHUNKS = 32768
_SHORTEST_CHUNK = 256
# Long lists are planned this many entries at a time, which keeps the temporary arrays in cache.
ENTRIES_PER_STEP = 2**16
# From this length on, copying a row as a slice is quicker than gathering its entries.
_WORTH_A_SLICE = 256


class RowLists(NamedTuple):
    """One direction of the CSR. Every array has the pattern's leading axes."""

    offsets: Any  # int32 [rows + 1], never falling. Entries that no row covers are padding.
    indices: Any  # int32 [entries]: each entry's column, or -1 for padding
    places: Any = None  # int32 [entries]: where each is in the value layout; None if in order


class BlockBits(NamedTuple):
    """Which pairs the blocks keep. Pairs past the matrix's edge are dropped in any case."""

    slots: Any  # int32 [entries], in the value layout: a row of the table, or -1 for all pairs
    table: Any  # uint32 [slots, words]: a block's pairs in row-major order


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowPlan:
    by_query: RowLists
    by_key: RowLists | None  # None: made on the device when it is needed
    bits: BlockBits | None
    shape: Shape = field(metadata={"static": True})
    block: Shape = field(metadata={"static": True})
    # Upper bounds on the pairs of one query, and on those of one key.
    longest: Shape = field(metadata={"static": True})

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.by_query.offsets.shape[:-1])

    @property
    def num_entries(self) -> int:
        return int(self.by_query.indices.shape[-1])

    def matrices(self, by_key: bool = False) -> list[RowLists]:
        """Each matrix's lists, without their places, in row-major order."""
        lists = self.by_key if by_key else self.by_query
        assert lists is not None
        return [RowLists(lists.offsets[i], lists.indices[i]) for i in np.ndindex(self.batch_shape)]


def plan_rows(
    lists: RowLists, shape: Shape, block: Shape = (1, 1), bits: BlockBits | None = None
) -> RowPlan:
    """The plan of concrete lists, as NumPy arrays."""
    by_key = transpose(lists, block_grid(shape, block)[1])

    def bound(lists: RowLists, side: int) -> int:
        """Rounded up, so that similar patterns share a compiled program."""
        longest = side * int(np.diff(lists.offsets).max(initial=0))
        return max(1 << (longest - 1).bit_length(), _SHORT_ROW)

    return RowPlan(
        lists, by_key, bits, shape, block, (bound(lists, block[1]), bound(by_key, block[0]))
    )


def dynamic_rows(
    lists: RowLists, shape: Shape, block: Shape = (1, 1), per_block_row: int | None = None
) -> RowPlan:
    """A plan that depends on shapes alone. `per_block_row` is the rows' common length, if any."""
    entries = lists.indices.shape[-1]
    longest = block[1] * (entries if per_block_row is None else per_block_row), block[0] * entries
    return RowPlan(lists, None, None, shape, block, longest)


def count_chunks(plan: RowPlan, heads: int, devices: int) -> tuple[int, int]:
    """At how many points a GPU may split each head's lists into chunks, by query and by key."""
    pairs = -(-heads // devices) * plan.num_entries * math.prod(plan.block)
    length = max(pairs // _ENOUGH_CHUNKS, _SHORTEST_CHUNK)
    by_query, by_key = (
        plan.num_entries * side // length if longest > 2 * length else 0
        for longest, side in zip(plan.longest, plan.block[::-1], strict=True)
    )
    return by_query, by_key


def entry_rows(lists: RowLists) -> Any:
    """The row of each entry, or -1 for padding."""

    def one_matrix(offsets: Any, indices: Any) -> Any:
        if array_module(offsets, indices) is jnp:
            row = count_up_to(offsets, len(indices)) - 1
            return jnp.where((row < len(offsets) - 1) & (indices >= 0), row, -1)
        rows = np.pad(np.arange(len(offsets) - 1, dtype=np.int32), 1, constant_values=-1)
        row = rows.repeat(np.diff(offsets, prepend=0, append=len(indices)))
        if indices.min(initial=0) < 0:
            row[indices < 0] = -1
        return row

    return for_each_matrix(one_matrix, lists.offsets, lists.indices)


def entries_of(lists: RowLists, rows: Ints) -> tuple[Ints, Ints]:
    """For each entry in `rows` of a concrete matrix: its row's index in `rows`, and its column."""
    starts, stops = lists.offsets[rows], lists.offsets[rows + 1]
    counts = stops - starts
    if counts.sum() > _WORTH_A_SLICE * len(rows):
        owners: Ints = np.arange(len(rows), dtype=np.int32).repeat(counts)
        indices = np.concatenate([lists.indices[x] for x in map(slice, starts, stops)])
    else:
        owners, entries = expand_ranges(starts, counts)
        indices = lists.indices.take(entries)
    if indices.min(initial=0) >= 0:
        return owners, indices
    return owners[indices >= 0], indices[indices >= 0]


def compress(rows: Any, others: Any, num_rows: int) -> RowLists:
    """COO to CSR: sorts entries by row, stably. -1 in either array is padding."""

    def on_device(rows: Any, others: Any) -> RowLists:
        kept = (rows >= 0) & (others >= 0)
        rows, others = jnp.where(kept, rows, num_rows), jnp.where(kept, others, -1)
        if 0 < (count := len(rows)) <= np.iinfo(np.int32).max // (num_rows + 1):
            # XLA sorts one array four times as fast as a pair of them.
            order = jnp.sort(rows * count + jnp.arange(count, dtype=np.int32), stable=False) % count
        else:
            order = jnp.argsort(rows, stable=True).astype(np.int32)
        return RowLists(count_up_to(rows + 1, num_rows + 1), others[order], order)

    on_host = functools.partial(_compress_on_host, num_rows=num_rows)
    one_matrix = on_host if array_module(rows, others) is np else on_device
    compressed: RowLists = for_each_matrix(one_matrix, rows, others)
    return compressed


def _compress_on_host(rows: Ints, others: Ints, num_rows: int) -> RowLists:
    """Sorts each entry's row and number as one integer: NumPy's stable argsort has no SIMD."""
    count = len(rows)
    steps = [slice(x, x + ENTRIES_PER_STEP) for x in range(0, count, ENTRIES_PER_STEP)]
    # Fresh memory costs more than the sort, so the two results overwrite what is sorted.
    results = aligned_empty((2, count + -count % (ALIGNMENT // 4)))
    numbers, (places, indices) = results.ravel().view(np.int64)[:count], results[:, :count]
    for step in steps:
        row = np.where((rows[step] | others[step]) >= 0, rows[step], num_rows)
        numbers[step] = row.astype(np.int64) << 32 | np.arange(*step.indices(count))
    numbers.sort()
    offsets = numbers.searchsorted(np.arange(num_rows + 1) << 32).astype(np.int32)
    for step in steps:
        places[step] = numbers[step].astype(np.int32)
    for step in steps:
        indices[step] = others.take(places[step])
    indices[offsets[-1] :] = -1
    return RowLists(offsets, indices, places)


def transpose(lists: RowLists, num_others: int) -> RowLists:
    """Transposes concrete lists. Traced ones are transposed by a custom call."""
    by_other = compress(lists.indices, entry_rows(lists), num_others)
    if lists.places is None:
        return by_other
    return by_other._replace(places=np.take_along_axis(lists.places, by_other.places, axis=-1))


def in_rising_order(lists: RowLists, values: Any = None) -> tuple[Any, Any, Any]:
    """Each entry's row, index and value, after every row has been sorted by index."""
    xp, count = array_module(lists), lists.indices.shape[-1]
    rows = for_each_matrix(lambda x: count_up_to(x, count), lists.offsets)
    rows = rows + xp.zeros_like(lists.indices)
    if xp is np:
        order = np.lexsort((lists.indices, rows))
        return jax.tree.map(
            lambda x: np.take_along_axis(x, order, -1), (rows, lists.indices, values)
        )
    arrays = jax.lax.optimization_barrier(jax.tree.leaves((rows, lists.indices, values)))
    rows, indices, *rest = jax.lax.sort(tuple(arrays), num_keys=2, is_stable=False)
    return rows, indices, rest[0] if rest else None


def without_repeats(plan: RowPlan, per_block_row: int | None) -> RowPlan:
    """Turns repeated pairs into padding, and drops `places`. Each entry must be a single pair.

    A concrete plan with no repeats is returned as it is.
    """
    is_planned = plan.by_key is not None and not is_traced(plan)
    lists = jax.device_get(plan.by_query) if is_planned else plan.by_query
    xp, shape = array_module(lists), lists.indices.shape
    if not lists.indices.size:
        return plan
    if per_block_row is None:
        rows, indices, _ = in_rising_order(lists)
        is_new = xp.diff(rows, prepend=-1) != 0
    else:  # Many short sorts are quicker.
        indices, is_new = xp.sort(lists.indices.reshape(*shape[:-1], -1, per_block_row)), False
    distinct = xp.where(is_new | (xp.diff(indices, prepend=-1) != 0), indices, -1)
    lists = RowLists(lists.offsets, distinct.reshape(shape))
    if not is_planned:
        return replace(plan, by_query=lists, by_key=None)
    return plan if np.array_equal(distinct, indices) else plan_rows(lists, plan.shape)


def from_row_major(
    matrices: Sequence[Ints], batch_shape: tuple[int, ...], num_rows: int
) -> RowLists:
    """The lists of each matrix's `[entries, 2]` (row, column), which are sorted by row."""
    matrices = matrices or [np.empty((0, 2), np.int32)]
    offsets = [count_up_to(matrix[:, 0] + 1, num_rows + 1) for matrix in matrices]
    indices = [matrix[:, 1].astype(np.int32) for matrix in matrices]
    return RowLists(stack_padded(offsets, batch_shape, 0), stack_padded(indices, batch_shape, -1))


def evenly_spaced(indices: Any) -> RowLists:
    """The lists of `indices` `[..., rows, n]`, in which every row has n entries."""
    *leading, rows, count = indices.shape
    xp = array_module(indices)
    offsets = xp.broadcast_to(count * xp.arange(rows + 1, dtype=np.int32), (*leading, rows + 1))
    return RowLists(offsets, indices.reshape(*leading, rows * count))


def pairs_in_entries(plan: RowPlan) -> Any:
    """How many pairs each entry keeps."""
    xp, coords = array_module(plan), (entry_rows(plan.by_query), plan.by_query.indices)
    height, width = (
        xp.minimum(length - index * side, side)
        for length, index, side in zip(plan.shape, coords, plan.block, strict=True)
    )
    pairs = height * width
    if plan.bits is not None:
        slots, table = plan.bits
        per_slot = xp.bitwise_count(table).sum(axis=-1, dtype=np.int32)
        pairs = xp.where(slots < 0, pairs, xp.take_along_axis(per_slot, slots, axis=-1))
    return xp.where(coords[0] >= 0, pairs, 0)


def kept_in_blocks(plan: RowPlan, rows: Any, columns: Any, places: Any) -> jax.Array:
    """The kept pairs `[n, bq, bk]` of n entries of one matrix. A row of -1 is padding."""
    (height, width), shape = plan.block, plan.shape
    rows, columns = rows[:, None, None], columns[:, None, None]
    down, across = (x[None].astype(np.int32) for x in np.ogrid[:height, :width])
    kept = (rows >= 0) & (rows * height + down < shape[0]) & (columns * width + across < shape[1])
    if plan.bits is None:
        return jnp.asarray(kept)
    slots = jnp.asarray(plan.bits.slots).at[places].get(mode="clip")
    bits = unpack_words(jnp.asarray(plan.bits.table).at[slots].get(mode="clip"))
    return jnp.asarray(kept) & (
        (slots < 0)[:, None, None] | bits[:, : height * width].reshape(kept.shape)
    )
