"""Kept blocks as packed bits, made on the device. `common/masking.h` reads them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape, block_grid
from ..._plans.cover import FULL
from ..._plans.rows import RowLists, RowPlan, entry_lines, for_each_matrix, unpack_words
from ..._plans.tiles import WORDS_PER_ROW, TileLists, TilePlan
from ...masks._boxes import TILE
from ..plain.xla_walks import broadcasting_vmap
from .call_operands import broadcast_together, pad_to

# The side of a block that spans a whole axis.
WHOLE = 2**31


class BitMatrix(NamedTuple):
    words: jax.Array  # uint32 [..., heads, rows, a multiple of WORDS_PER_ROW]
    block: Shape
    columns: int

    @staticmethod
    def of(flags: jax.Array, block: Shape = (1, 1)) -> "BitMatrix":
        *leading, columns = flags.shape
        padded = pad_to(flags, TILE).reshape(*leading, -1, 32).astype(np.uint32)
        places = jax.lax.broadcasted_iota(np.uint32, padded.shape, padded.ndim - 1)
        return BitMatrix((padded << places).sum(axis=-1, dtype=np.uint32), block, columns)

    @staticmethod
    def broadcasting(flags: jax.Array) -> "BitMatrix":
        """From one flag for each pair, where an axis of size 1 stands for all."""
        height, width = (WHOLE if size == 1 else 1 for size in flags.shape[-2:])
        return BitMatrix.of(flags, (height, width))

    def flags(self) -> jax.Array:
        return unpack_words(self.words)[..., : self.columns]

    def transposed(self) -> "BitMatrix":
        return BitMatrix.of(self.flags().mT, (self.block[1], self.block[0]))

    def by_tile(self, grid: Shape) -> tuple[jax.Array, jax.Array]:
        """Whether each tile keeps any pair, and all of them."""
        if self.block[1] == 1:
            words = [self.words[..., i::WORDS_PER_ROW] for i in range(WORDS_PER_ROW)]
            some = functools.reduce(jnp.bitwise_or, words) != 0
            every = ~functools.reduce(jnp.bitwise_and, words) == 0
        else:
            some, every = (
                _by_tile(self.flags(), -1, self.block[1], grid[1], join)
                for join in (jnp.any, jnp.all)
            )
        return _by_tile(some, -2, self.block[0], grid[0], jnp.any), _by_tile(
            every, -2, self.block[0], grid[0], jnp.all
        )


def _by_tile(flags: jax.Array, axis: int, side: int, tiles: int, join: Any) -> jax.Array:
    """From a flag for each block along `axis` to one for each tile."""
    if flags.shape[axis] == 1:
        return flags
    if side >= TILE:
        return spread(flags, axis, side // TILE, tiles)
    per_tile = min(TILE // side, flags.shape[axis])
    lines = pad_to(jnp.moveaxis(flags, axis, -1), per_tile, mode="edge")
    return jnp.moveaxis(join(lines.reshape(*lines.shape[:-1], -1, per_tile), axis=-1), -1, axis)


def spread(x: jax.Array, axis: int, times: int, size: int) -> jax.Array:
    """Each entry `times` times, cut or padded with the last to `size`."""
    repeated = jnp.moveaxis(jnp.repeat(x, times, axis), axis, -1)[..., :size]
    return jnp.moveaxis(pad_to(repeated, size, "edge"), -1, axis)


def stored_blocks(plan: RowPlan, numbered: bool) -> jax.Array:
    """`[..., Qb, Kb]`: each block's entry and else -1, or whether it is stored.

    Rows of flags are padded to whole words, since on a GPU XLA writes one by rewriting its word.
    Slicing them would undo that: XLA then shrinks the table itself.
    """
    grid = rows, columns = block_grid(plan.shape, plan.block)
    offsets, indices = broadcast_together(plan.by_query[:2], len(plan.batch_shape))

    def one_matrix(offsets: jax.Array, indices: jax.Array) -> jax.Array:
        numbers = jnp.arange(len(indices), dtype=np.int32)
        if plan.by_key is None:  # A dynamic block pattern's lists are equally long.
            lines = numbers // (len(indices) // rows)
        else:
            lines = entry_lines(RowLists(offsets, indices))
        empty = jnp.full(grid, -1, np.int32) if numbered else pad_to(jnp.zeros(grid, bool), 4)
        inside = (indices >= 0) & (indices < columns)
        places = empty.at[lines, jnp.where(inside, indices, empty.shape[1])]
        return places.set(numbers if numbered else True, mode="drop")

    table: jax.Array = for_each_matrix(one_matrix, offsets, indices)
    return table


def rows_at(flags: jax.Array, positions: jax.Array, height: int, length: int) -> jax.Array:
    """The rows `[..., T, columns]` of the blocks that hold `positions` `[..., T, 1]`."""
    rows = jnp.take_along_axis(flags, positions // height, axis=-2, mode="clip")
    return rows & (positions >= 0) & (positions < length)


def plan_rows_at(plan: TilePlan, positions: jax.Array, keys: int) -> BitMatrix:
    """The pairs that a plan keeps in the rows `positions` `[..., 1, T, 1]`."""
    tiles = np.arange(-(-keys // TILE), dtype=np.int32)[None]

    def one_matrix(lists: TileLists, positions: jax.Array) -> jax.Array:
        line = jnp.clip(positions // TILE, 0, len(lists.order) - 1)
        run, end = lists.offsets[line] + jnp.zeros_like(tiles), lists.offsets[line + 1]
        inside = (run < end) & (positions // TILE == line)
        for power in reversed(range((plan.max_runs - 1).bit_length())):
            later = run + 2**power
            run = jnp.where((later < end) & (lists.runs[later, 0] <= tiles), later, run)
        first, count, slot = (lists.runs[run, column] for column in range(3))
        inside &= (first <= tiles) & (tiles < first + count)
        words = jnp.where(
            (slot == FULL)[..., None], ~np.uint32(0), lists.bits[slot, positions % TILE]
        )
        return jnp.where(inside[..., None], words, 0).reshape(len(positions), -1)

    operands = jax.tree.map(jnp.asarray, plan.by_query), positions
    rank = positions.ndim - 2
    leading = np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(operands)))
    return BitMatrix(broadcasting_vmap(one_matrix, leading, *operands), (1, 1), keys)
