"""The row engine's plan: compressed rows, and their transpose. Made on the host or the device.

It also describes a pattern's value layout, for which an entry may be a whole block of pairs.
`common/row_walk.h` reads what this file writes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import Shape, block_grid, is_traced
from .._numpy import Ints, stack_padded

# No block row this short is ever cut into chunks, so plans need not tell shorter ones apart.
_SHORT_BLOCK_ROW = 512
# About twice the subwarps that a large GPU runs at once: no chunk then sets the time.
_ENOUGH_CHUNKS = 32768
_SHORTEST_CHUNK = 256
# Long lists are planned so many entries at a time, which keeps the temporary arrays in cache.
ENTRIES_PER_STEP = 2**16
# From this length on, copying a block row as a slice is quicker than gathering its entries.
_WORTH_A_SLICE = 256
_ALIGNMENT = 64  # of XLA's buffers on the CPU, in bytes


class RowLists(NamedTuple):
    """Every array has the pattern's leading axes."""

    offsets: Any  # int32 [block rows + 1], rising, within the entries; what no block row covers is padding
    indices: Any  # int32 [entries]: each entry's block row on the other axis, or -1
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
    # At least the most pairs of one query, and of one key.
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
        return max(1 << (longest - 1).bit_length(), _SHORT_BLOCK_ROW)

    return RowPlan(
        lists, by_key, bits, shape, block, (bound(lists, block[1]), bound(by_key, block[0]))
    )


def dynamic_rows(
    lists: RowLists, shape: Shape, block: Shape = (1, 1), per_block_row: int | None = None
) -> RowPlan:
    """A plan that depends on shapes alone. `per_block_row` is every block row's length, where it is known."""
    entries = lists.indices.shape[-1]
    longest = block[1] * (entries if per_block_row is None else per_block_row), block[0] * entries
    return RowPlan(lists, None, None, shape, block, longest)


def count_chunks(plan: RowPlan, heads: int, devices: int) -> tuple[int, int]:
    """At how many points a GPU may cut each head's lists, by query and by key."""
    pairs = -(-heads // devices) * plan.num_entries * math.prod(plan.block)
    length = max(pairs // _ENOUGH_CHUNKS, _SHORTEST_CHUNK)
    by_query, by_key = (
        plan.num_entries * side // length if longest > 2 * length else 0
        for longest, side in zip(plan.longest, plan.block[::-1], strict=True)
    )
    return by_query, by_key


def array_module(*arrays: Any) -> Any:
    return np if all(isinstance(x, np.ndarray) for x in jax.tree.leaves(arrays)) else jnp


def for_each_matrix(function: Callable[..., Any], *arrays: Any) -> Any:
    """Maps a function of vectors over their common leading axes."""
    leading = arrays[0].shape[:-1]
    if array_module(*arrays) is jnp:
        for _ in leading:
            function = jax.vmap(function)
        # XLA would take minutes to fold a sum or a sort of constants.
        return function(*jax.lax.optimization_barrier(arrays))
    results = [function(*(x[index] for x in arrays)) for index in np.ndindex(leading)]
    if len(results) == 1:
        return jax.tree.map(lambda x: x.reshape(leading + x.shape), results[0])
    # An empty batch still needs its results' shapes.
    examples = results or [function(*(np.zeros(x.shape[-1], x.dtype) for x in arrays))]
    return jax.tree.map(lambda *x: stack_padded(x, leading, 0), *examples)


def count_up_to(values: Any, size: int) -> Any:
    """For each number below `size`, how many of the values, none negative, are at most that."""
    if isinstance(values, np.ndarray):
        return np.bincount(values, minlength=size)[:size].cumsum(dtype=np.int32)
    return jnp.zeros(size, np.int32).at[values].add(1, mode="drop").cumsum(dtype=np.int32)


def entry_rows(lists: RowLists) -> Any:
    """The block row of each entry, or -1 for padding."""

    def one_matrix(offsets: Any, indices: Any) -> Any:
        if array_module(offsets, indices) is jnp:
            block_row = count_up_to(offsets, len(indices)) - 1
            return jnp.where((block_row < len(offsets) - 1) & (indices >= 0), block_row, -1)
        block_rows = np.pad(np.arange(len(offsets) - 1, dtype=np.int32), 1, constant_values=-1)
        block_row = block_rows.repeat(np.diff(offsets, prepend=0, append=len(indices)))
        if indices.min(initial=0) < 0:
            block_row[indices < 0] = -1
        return block_row

    return for_each_matrix(one_matrix, lists.offsets, lists.indices)


def entries_of(lists: RowLists, block_rows: Ints) -> tuple[Ints, Ints]:
    """For each entry of these block rows of a concrete matrix: which of them it is in, and its index."""
    starts, stops = lists.offsets[block_rows], lists.offsets[block_rows + 1]
    counts = stops - starts
    owners = np.arange(len(block_rows), dtype=np.int32).repeat(counts)
    if len(owners) > _WORTH_A_SLICE * len(block_rows):
        indices = np.concatenate([lists.indices[x] for x in map(slice, starts, stops)])
    else:
        shifts = (stops - counts.cumsum()).repeat(counts)
        indices = lists.indices.take(shifts + np.arange(len(owners)))
    if indices.min(initial=0) >= 0:
        return owners, indices
    return owners[indices >= 0], indices[indices >= 0]


def compress(block_rows: Any, others: Any, num_block_rows: int) -> RowLists:
    """Sorts entries by block row, stably. -1 in either array is padding."""

    def on_device(block_rows: Any, others: Any) -> RowLists:
        kept = (block_rows >= 0) & (others >= 0)
        block_rows, others = (
            jnp.where(kept, block_rows, num_block_rows),
            jnp.where(kept, others, -1),
        )
        if 0 < (count := len(block_rows)) <= np.iinfo(np.int32).max // (num_block_rows + 1):
            # XLA sorts one array four times as fast as a pair of them.
            order = (
                jnp.sort(block_rows * count + jnp.arange(count, dtype=np.int32), stable=False)
                % count
            )
        else:
            order = jnp.argsort(block_rows, stable=True).astype(np.int32)
        return RowLists(count_up_to(block_rows + 1, num_block_rows + 1), others[order], order)

    on_host = functools.partial(_compress_on_host, num_block_rows=num_block_rows)
    one_matrix = on_host if array_module(block_rows, others) is np else on_device
    compressed: RowLists = for_each_matrix(one_matrix, block_rows, others)
    return compressed


def _compress_on_host(block_rows: Ints, others: Ints, num_block_rows: int) -> RowLists:
    """Sorts each entry's block row and number as one integer: NumPy's stable argsort has no SIMD."""
    count = len(block_rows)
    steps = [slice(x, x + ENTRIES_PER_STEP) for x in range(0, count, ENTRIES_PER_STEP)]
    # Fresh memory costs more than the sort, so the two results overwrite what is sorted.
    results = aligned_empty((2, count + -count % (_ALIGNMENT // 4)))
    numbers, (places, indices) = results.ravel().view(np.int64)[:count], results[:, :count]
    for step in steps:
        block_row = np.where(
            (block_rows[step] | others[step]) >= 0, block_rows[step], num_block_rows
        )
        numbers[step] = block_row.astype(np.int64) << 32 | np.arange(*step.indices(count))
    numbers.sort()
    offsets = numbers.searchsorted(np.arange(num_block_rows + 1) << 32).astype(np.int32)
    for step in steps:
        places[step] = numbers[step].astype(np.int32)
    for step in steps:
        indices[step] = others.take(places[step])
    indices[offsets[-1] :] = -1
    return RowLists(offsets, indices, places)


def aligned_empty(shape: tuple[int, ...]) -> Ints:
    """An int32 array that JAX can put on the CPU without a copy."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(np.int32).reshape(shape)


def transpose(lists: RowLists, num_others: int) -> RowLists:
    """For concrete lists. Traced ones have a custom call."""
    by_other = compress(lists.indices, entry_rows(lists), num_others)
    if lists.places is None:
        return by_other
    return by_other._replace(places=np.take_along_axis(lists.places, by_other.places, axis=-1))


def in_rising_order(lists: RowLists, values: Any = None) -> tuple[Any, Any, Any]:
    """Each entry's block row, its index and its value, after every block row has been sorted by index."""
    xp, count = array_module(lists), lists.indices.shape[-1]
    block_rows = for_each_matrix(lambda x: count_up_to(x, count), lists.offsets)
    block_rows = block_rows + xp.zeros_like(lists.indices)
    if xp is np:
        order = np.lexsort((lists.indices, block_rows))
        return jax.tree.map(
            lambda x: np.take_along_axis(x, order, -1), (block_rows, lists.indices, values)
        )
    arrays = jax.lax.optimization_barrier(jax.tree.leaves((block_rows, lists.indices, values)))
    block_rows, indices, *rest = jax.lax.sort(tuple(arrays), num_keys=2, is_stable=False)
    return block_rows, indices, rest[0] if rest else None


def without_repeats(plan: RowPlan, per_block_row: int | None) -> RowPlan:
    """For single pairs, whose places it does not keep. A concrete plan with none is returned."""
    is_planned = plan.by_key is not None and not is_traced(plan)
    lists = jax.device_get(plan.by_query) if is_planned else plan.by_query
    xp, shape = array_module(lists), lists.indices.shape
    if not lists.indices.size:
        return plan
    if per_block_row is None:
        block_rows, indices, _ = in_rising_order(lists)
        is_new = xp.diff(block_rows, prepend=-1) != 0
    else:  # Many short sorts are quicker.
        indices, is_new = xp.sort(lists.indices.reshape(*shape[:-1], -1, per_block_row)), False
    distinct = xp.where(is_new | (xp.diff(indices, prepend=-1) != 0), indices, -1)
    lists = RowLists(lists.offsets, distinct.reshape(shape))
    if not is_planned:
        return replace(plan, by_query=lists, by_key=None)
    return plan if np.array_equal(distinct, indices) else plan_rows(lists, plan.shape)


def from_row_major(
    matrices: Sequence[Ints], batch_shape: tuple[int, ...], num_block_rows: int
) -> RowLists:
    """From each matrix's `[entries, 2]` block rows and indices, in which the block rows never fall."""
    matrices = matrices or [np.empty((0, 2), np.int32)]
    offsets = [count_up_to(matrix[:, 0] + 1, num_block_rows + 1) for matrix in matrices]
    indices = [matrix[:, 1].astype(np.int32) for matrix in matrices]
    return RowLists(stack_padded(offsets, batch_shape, 0), stack_padded(indices, batch_shape, -1))


def evenly_spaced(indices: Any) -> RowLists:
    """From `[..., block rows, n]`."""
    *leading, block_rows, count = indices.shape
    xp = array_module(indices)
    offsets = xp.broadcast_to(
        count * xp.arange(block_rows + 1, dtype=np.int32), (*leading, block_rows + 1)
    )
    return RowLists(offsets, indices.reshape(*leading, block_rows * count))


def pairs_in_entries(plan: RowPlan) -> Any:
    """How many pairs each entry keeps."""
    xp, block_rows = array_module(plan), (entry_rows(plan.by_query), plan.by_query.indices)
    height, width = (
        xp.minimum(length - block_row * side, side)
        for length, block_row, side in zip(plan.shape, block_rows, plan.block, strict=True)
    )
    pairs = height * width
    if plan.bits is not None:
        slots, table = plan.bits
        per_slot = xp.bitwise_count(table).sum(axis=-1, dtype=np.int32)
        pairs = xp.where(slots < 0, pairs, xp.take_along_axis(per_slot, slots, axis=-1))
    return xp.where(block_rows[0] >= 0, pairs, 0)


def kept_in_blocks(plan: RowPlan, rows: Any, columns: Any, places: Any) -> jax.Array:
    """bool `[n, bq, bk]` for n entries of one matrix, given their block rows (or -1) and places."""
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


def unpack_words(words: jax.Array) -> jax.Array:
    """uint32 `[..., n]` to bool `[..., 32 * n]`, lowest bit first."""
    shifts = jax.lax.broadcasted_iota(np.uint32, (*words.shape, 32), words.ndim)
    return ((words[..., None] >> shifts) & 1 != 0).reshape(*words.shape[:-1], 32 * words.shape[-1])
