"""Block-sparse patterns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .. import masks
from .._inputs import Shape, block_grid, block_shape, flag_matrices, integer_array, matrix_shape
from .._numpy import Ints, group_equal, stack_padded
from .._plans.cover import EMPTY, FULL
from .._plans.engines import Plan
from .._plans.tiles import TilePlan, plan_tiles
from ..masks import Mask
from ..masks._boxes import TILE
from ..masks._mask import stack
from ..masks._tables import Blocks, Dense
from .block_lists import tile_slots, touched_blocks
from .indices import in_range
from .pattern import Pattern, checked_mask, on_device


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockPattern(Pattern):
    """Kept pairs, stored as blocks of `bq` queries by `bk` keys.

    Make one with `from_layout`, `from_mask`, `from_dense` or `from_indices`. It is a pytree that
    carries its plan, for any dtype, head size and platform. `block_size` is an int or `(bq, bk)`,
    each a power of two from 8 to 512; `bq` may also be 1.

    The value layout is `[..., blocks, bq, bk]`, row-major by (query block, key block) except from
    `from_indices`. Matrices with fewer blocks than others of their batch are padded at the end.
    """

    _blocks: Any  # int32 [..., blocks, 2]: each block's row and column, or -1
    _slots: Any  # int32 [..., blocks, tiles down, tiles across]: where the plan has its bits
    _plan: Plan
    _shape: Shape = field(metadata={"static": True})
    _block_size: Shape = field(metadata={"static": True})
    _from_index_lists: bool = field(metadata={"static": True})

    @staticmethod
    def from_layout(
        layout: ArrayLike,
        block_size: int | Shape,
        *,
        mask: Mask | None = None,
        shape: Shape | None = None,
    ) -> "BlockPattern":
        """The blocks where `layout` `[..., Qb, Kb]` is nonzero.

        `mask` cuts the pairs inside them; a block that it empties is still stored. `shape` is
        `(T, S)`, by default `(Qb * bq, Kb * bk)`, and may end inside the last blocks.
        """
        kept, size = flag_matrices("layout", layout), block_shape(block_size)
        whole = kept.shape[-2] * size[0], kept.shape[-1] * size[1]
        rule = masks.blocks(kept, size)
        if mask is not None:
            rule &= checked_mask(mask)
        kept = np.broadcast_to(kept, rule._batch_shape + kept.shape[-2:])
        blocks = [np.argwhere(kept[index]) for index in np.ndindex(rule._batch_shape)]
        return _build(rule, matrix_shape(whole if shape is None else shape), size, blocks)

    @staticmethod
    def from_mask(mask: Mask, shape: Shape, block_size: int | Shape = 128) -> "BlockPattern":
        """The pairs that `mask` keeps in `shape = (T, S)`, in the blocks that hold any."""
        return _build(checked_mask(mask), matrix_shape(shape), block_shape(block_size))

    @staticmethod
    def from_dense(array: ArrayLike, block_size: int | Shape = 128) -> "BlockPattern":
        """The pairs where `array` `[..., T, S]` is nonzero, in the blocks that hold any."""
        kept, size = flag_matrices("array", array), block_shape(block_size)
        batch_shape = kept.shape[:-2]
        rule = stack([Dense(kept[index]) for index in np.ndindex(batch_shape)], batch_shape)
        return _build(rule, matrix_shape(kept.shape[-2:]), size)

    @staticmethod
    def from_indices(indices: ArrayLike, block_size: int | Shape, shape: Shape) -> "BlockPattern":
        """The key blocks that each query block lists in `indices` `[..., Qb, n]`, in any order.

        -1 is padding, and so is a block that its list has already named. The value layout has
        `Qb * n` blocks in the order given.
        """
        size, shape = block_shape(block_size), matrix_shape(shape)
        grid = block_grid(shape, size)
        lists = _checked_indices(indices, grid)
        batch_shape = lists.shape[:-2]
        blocks = [_listed_blocks(lists[index]) for index in np.ndindex(batch_shape)]
        kept = [listed[listed[:, 1] >= 0] for listed in blocks]
        rule = stack([Blocks(b[:, 0], b[:, 1], grid, size) for b in kept], batch_shape)
        return _build(rule, shape, size, blocks, from_index_lists=True)

    @property
    def _tiles(self) -> TilePlan:
        assert self._plan.tiles is not None
        return self._plan.tiles

    @property
    def block_size(self) -> Shape:
        """`(bq, bk)`."""
        return self._block_size

    @property
    def density(self) -> float | jax.Array:
        """The share of all pairs that is kept: a float, or a scalar array where traced."""
        lists = self._tiles.by_query
        traced = isinstance(lists.runs, jax.core.Tracer)
        xp: Any = jnp if traced else np
        runs, bits = xp.asarray(lists.runs), xp.asarray(lists.bits)
        per_slot = xp.bitwise_count(bits).sum(axis=(-2, -1), dtype=np.int32)
        count, slot = runs[..., 1], runs[..., 2]
        per_tile = xp.where(slot == FULL, TILE**2, xp.take_along_axis(per_slot, slot, axis=-1))
        kept = (count.astype(float) * per_tile.astype(float)).sum()
        share = kept / float(max(math.prod(self.batch_shape + self.shape), 1))
        return share if traced else float(share)

    def coords(self) -> tuple[jax.Array, jax.Array]:
        """Rows and columns, int32 `[*batch_shape, blocks, bq, bk]`; -1 where nothing is kept."""
        one_matrix = _coords
        for _ in self.batch_shape:
            one_matrix = jax.vmap(one_matrix, in_axes=(0, 0, 0, None))
        return one_matrix(self._blocks, self._slots, self._tiles.by_query.bits, self._block_size)

    def __repr__(self) -> str:
        text = f"BlockPattern(shape={self.shape}, block_size={self.block_size}"
        # Transforms also build patterns around leaves that are not arrays.
        if isinstance(self._blocks, (jax.Array, np.ndarray)):
            text += f", batch_shape={self.batch_shape}, blocks={self._blocks.shape[-2]}"
            if isinstance(density := self.density, float):
                text += f", density={density:.3g}"
        return f"{text}, runs on {self._tiles.max_tiles} tiles of {TILE}x{TILE})"


def _coords(
    blocks: jax.Array, slots: jax.Array, bits: jax.Array, block_size: Shape
) -> tuple[jax.Array, jax.Array]:
    down = np.arange(block_size[0], dtype=np.int32)[None, :, None]
    across = np.arange(block_size[1], dtype=np.int32)[None, None, :]
    rows = blocks[:, 0, None, None] * block_size[0] + down
    columns = blocks[:, 1, None, None] * block_size[1] + across
    slot = jnp.asarray(slots)[:, down[0] // TILE, across[0] // TILE]
    word = jnp.asarray(bits)[jnp.maximum(slot, 0), rows % TILE, columns % TILE // 32]
    bit = (word >> (columns % 32).astype(np.uint32)) & 1
    kept = (slot == FULL) | ((slot != EMPTY) & (bit != 0))
    return jnp.where(kept, rows, -1), jnp.where(kept, columns, -1)


def _build(
    rule: Mask,
    shape: Shape,
    block_size: Shape,
    blocks: Sequence[Ints] | None = None,
    *,
    from_index_lists: bool = False,
) -> BlockPattern:
    """Plans `rule`. `blocks` lists what each matrix stores; by default, the blocks it touches."""
    plan = plan_tiles(rule, shape)
    lists = plan.matrices()
    if blocks is None:
        blocks = [touched_blocks(matrix, shape, block_size) for matrix in lists]
    slots = [tile_slots(*pair, block_size) for pair in zip(lists, blocks, strict=True)]

    def leaf(matrices: Sequence[Ints], fill: int, entry_shape: tuple[int, ...]) -> Ints:
        stacked = stack_padded(matrices or [np.empty((0, *entry_shape), np.int32)], fill)
        return (
            stacked[: len(matrices)].astype(np.int32).reshape(plan.batch_shape + stacked.shape[1:])
        )

    pattern = BlockPattern(
        _blocks=leaf(blocks, -1, (2,)),
        _slots=leaf(slots, EMPTY, block_grid(block_size, (TILE, TILE))),
        _plan=Plan(plan, None),
        _shape=shape,
        _block_size=block_size,
        _from_index_lists=from_index_lists,
    )
    return on_device(pattern)


def _checked_indices(indices: ArrayLike, grid: Shape) -> Ints:
    lists = integer_array("indices", indices)
    if lists.ndim < 2 or lists.shape[-2] != grid[0]:
        raise ValueError(
            f"indices must have shape [..., {grid[0]}, n], one list for each query block of this "
            f"shape and block_size, got {lists.shape}"
        )
    checked: Ints = in_range("indices", lists, grid[1], "key blocks")
    return checked


def _listed_blocks(lists: Ints) -> Ints:
    """`[Qb * n, 2]`: each listed block's row and column; -1 for padding and repeats."""
    rows, columns = np.indices(lists.shape)[0].ravel(), lists.ravel()
    first_mentions, _ = group_equal(rows, columns)
    stored = first_mentions[columns[first_mentions] >= 0]
    blocks = np.full((lists.size, 2), -1)
    blocks[stored] = np.stack([rows[stored], columns[stored]], axis=-1)
    return blocks
