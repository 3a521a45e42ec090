"""Kept blocks as packed bits, made on the device. `common/masking.h` reads them."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape, block_grid
from ..._plans import arrays as plan_arrays
from ..._plans.cover import FULL
from ..._plans.rows import RowLists, RowPlan, entry_rows
from ..._plans.tiles import TileLists, TilePlan
from ...masks._boxes import TILE
from ..indexing import at
from .by_matrix import find_run, for_each_matrix
from .call_operands import broadcast_together, pad_to

# The side of a block that spans a whole axis.
WHOLE = 2**31


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BitMatrix:
    words: jax.Array  # uint32 [..., heads, rows, enough for whole tiles]
    block: Shape = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})

    @staticmethod
    def of(flags: jax.Array, block: Shape = (1, 1)) -> "BitMatrix":
        words = jnp.packbits(pad_to(flags, TILE), axis=-1, bitorder="little").view(np.uint32)
        return BitMatrix(words, block, flags.shape[-1])

    @staticmethod
    def of_blocks(plan: RowPlan) -> "BitMatrix":
        flags, (height, width) = stored_blocks(plan, numbered=False), plan.block
        if width in (2, 4):  # Kernels have no path for a bit that covers 2 or 4 keys.
            flags, width = flags.repeat(width, axis=-1), 1
        columns = block_grid(plan.shape, (height, width))[1]
        return replace(BitMatrix.of(flags, (height, width)), columns=columns)

    @staticmethod
    def broadcasting(flags: jax.Array) -> "BitMatrix":
        """From one flag for each pair, where an axis of size 1 stands for all."""
        height, width = (WHOLE if size == 1 else 1 for size in flags.shape[-2:])
        # XLA would take many seconds to fold the packing of a constant mask.
        return BitMatrix.of(jax.lax.optimization_barrier(flags), (height, width))

    def transposed(self) -> "BitMatrix":
        """Transposes each 32 x 32 square of bits by swapping off-diagonal quarters, recursively."""
        *leading, rows, words = self.words.shape
        x = pad_to(self.words.mT, TILE).mT
        for half in (16, 8, 4, 2, 1):
            upper, lower = jnp.unstack(x.reshape(*leading, -1, 2, half, words), axis=-3)
            changes = (upper >> half ^ lower) & np.uint32(2**32 // (2**half + 1))
            x = jnp.stack([upper ^ changes << half, lower ^ changes], axis=-3)
        squares = x.reshape(*leading, -1, 32, words).swapaxes(-1, -3)
        by_column = squares.reshape(*leading, 32 * words, -1)[..., : self.columns, :]
        return BitMatrix(by_column, (self.block[1], self.block[0]), rows)

    def at_rows(self, rows: jax.Array) -> "BitMatrix":
        """One row of bits for each of the tokens in `rows`, a table `[..., 1, 1, n]`."""
        if self.block[0] == WHOLE:
            return self
        words = for_each_matrix(
            lambda x, at_: at(x, at_[0] // self.block[0]), rows.ndim - 2, self.words, rows
        )
        return BitMatrix(words, (1, self.block[1]), self.columns)

    def verdicts(
        self, block: Shape, rows: jax.Array, columns: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For one matrix: whether each of these blocks keeps any pair, and all of them."""
        high, wide = (max(side // own, 1) for side, own in zip(block, self.block, strict=True))
        # By shifts, since WHOLE is past int32.
        row = rows >> max(self.block[0] // block[0], 1).bit_length() - 1
        bit = columns * block[1] >> self.block[1].bit_length() - 1
        high, words = min(high, len(self.words)), -(-wide // 32)
        ones = np.uint32(2 ** min(wide, 32) - 1)
        padded = pad_to(pad_to(self.words, words).T, high, "edge").T
        blocks = padded.reshape(-1, high, padded.shape[-1] // words, words)

        def joined(operator: Any) -> jax.Array:
            word = at(
                operator.reduce(operator.reduce(blocks, axis=3), axis=1), row, bit // (32 * words)
            )
            return word >> (bit % 32).astype(np.uint32) & ones

        return joined(jnp.bitwise_or) != 0, joined(jnp.bitwise_and) == ones


def stored_blocks(plan: RowPlan, numbered: bool) -> jax.Array:
    """`[..., Qb, Kb]`: whether each block is stored, or if `numbered` its entry's number or -1.

    Rows of flags are padded to whole words, since on a GPU XLA writes one by rewriting its word.
    Slicing them would undo that: XLA then shrinks the table itself.
    """
    grid = rows, columns = block_grid(plan.shape, plan.block)
    offsets, indices = broadcast_together(plan.by_query[:2], len(plan.batch_shape))

    def one_matrix(offsets: jax.Array, indices: jax.Array) -> jax.Array:
        numbers = jnp.arange(len(indices), dtype=np.int32)
        if plan.by_key is None:  # A dynamic block pattern's lists are equally long.
            block_rows = numbers // (len(indices) // rows)
        else:
            block_rows = entry_rows(RowLists(offsets, indices))
        empty = jnp.full(grid, -1, np.int32) if numbered else pad_to(jnp.zeros(grid, bool), 4)
        inside = (indices >= 0) & (indices < columns)
        places = empty.at[block_rows, jnp.where(inside, indices, empty.shape[1])]
        return places.set(numbers if numbered else True, mode="drop")

    table: jax.Array = plan_arrays.for_each_matrix(one_matrix, offsets, indices)
    return table


def plan_rows_at(plan: TilePlan, positions: jax.Array, keys: int) -> BitMatrix:
    """The pairs that a plan keeps in the rows `positions` `[..., 1, T, 1]`."""
    tiles = np.arange(-(-keys // TILE), dtype=np.int32)[None]

    def one_matrix(lists: TileLists, positions: jax.Array) -> jax.Array:
        run, inside = find_run(lists, positions // TILE, jnp.asarray(tiles), plan.max_runs)
        words = tile_words(lists, at(lists.runs[:, 2], run), positions % TILE)
        return jnp.where(inside[..., None], words, 0).reshape(len(positions), -1)

    words = for_each_matrix(one_matrix, positions.ndim - 2, plan.by_query, positions)
    return BitMatrix(words, (1, 1), keys)


def tile_words(lists: TileLists, slot: jax.Array, row: Any) -> jax.Array:
    """`[..., WORDS_PER_ROW]`: a row of each slot's bit mask."""
    return jnp.where((slot == FULL)[..., None], ~np.uint32(0), at(lists.bits, slot, row))
