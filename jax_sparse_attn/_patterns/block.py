"""Block-sparse patterns."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .. import masks
from .._inputs import (
    Shape,
    additive_drops,
    block_grid,
    block_shape,
    flag_matrices,
    is_traced,
    matrix_shape,
    refuse_traced,
)
from .._numpy import Ints, group_equal
from .._plans.arrays import array_module
from .._plans.engines import plan_beside
from .._plans.fill import estimated_fill
from .._plans.plan import Plan
from .._plans.rows import (
    BlockBits,
    RowLists,
    dynamic_rows,
    entry_rows,
    evenly_spaced,
    from_row_major,
    plan_rows,
)
from .._plans.tile_blocks import stacked_bits, touched_blocks
from .._plans.tiles import plan_tiles
from .._progress import announced
from ..masks import Mask
from ..masks._hints import Hinted, write_hints
from ..masks._mask import Complement, broadcast_matrices, intersect, stack
from ..masks._partial_blocks import partial_blocks
from ..masks._tables import Blocks, Dense
from .indices import in_range, index_array
from .pattern import Pattern, checked_mask

# Up to this length, comparing all pairs of a list's entries is cheaper than sorting it twice.
_SHORT_LIST = 32


class BlockPattern(Pattern):
    """Kept pairs, stored as blocks of `bq` queries by `bk` keys.

    Make one with `from_layout`, `from_mask`, `from_dense` or `from_indices`. It is a pytree that
    carries its plan, for any dtype, head size and platform. `block_size` is an int or `(bq, bk)`,
    each a power of two from 8 to 8192, or `(1, bk)` with `bk` any power of two up to that.

    `from_layout` and `from_indices` also take traced arrays, or `dynamic=True`. The leaves then
    depend on shapes alone, so that patterns can be stacked and new contents never recompile.

    The value layout is `[..., blocks, bq, bk]`, row-major by (query block, key block) except from
    `from_indices`. Matrices with fewer blocks than others of their batch are padded at the end.
    """

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError(
            "make a BlockPattern with from_layout, from_mask, from_dense or from_indices"
        )

    @staticmethod
    @announced("planning a BlockPattern")
    def from_layout(
        layout: ArrayLike,
        block_size: int | Shape,
        *,
        mask: Mask | None = None,
        shape: Shape | None = None,
        dynamic: bool = False,
    ) -> "BlockPattern":
        """The blocks where `layout` `[..., Qb, Kb]` is nonzero.

        `mask` drops pairs inside them; a block that it empties is still stored. `shape` is
        `(T, S)`, by default `(Qb * bq, Kb * bk)`, and may end inside the last blocks.

        With a traced layout, or `dynamic=True`, the value layout has all `Qb * Kb` blocks, and
        `attention` refuses leading axes that could be either examples or heads.
        """
        size = block_shape(block_size)
        if dynamic or is_traced(layout):
            return _from_dynamic_layout(layout, size, mask, shape)
        kept = flag_matrices("layout", layout)
        whole = kept.shape[-2] * size[0], kept.shape[-1] * size[1]
        rule = masks.blocks(kept, size)
        if mask is not None:
            rule = intersect(rule, checked_mask(mask))
        kept = np.broadcast_to(kept, rule._batch_shape + kept.shape[-2:])
        blocks = [np.argwhere(kept[index]) for index in np.ndindex(rule._batch_shape)]
        shape = matrix_shape(whole if shape is None else shape)
        return _build(rule, shape, size, blocks, whole_blocks=mask is None)

    @staticmethod
    @announced("planning a BlockPattern")
    def from_mask(mask: Mask, shape: Shape, block_size: int | Shape = 128) -> "BlockPattern":
        """The pairs that `mask` keeps in `shape = (T, S)`, in the blocks that hold any."""
        return _build(checked_mask(mask), matrix_shape(shape), block_shape(block_size))

    @staticmethod
    @announced("planning a BlockPattern")
    def from_dense(array: ArrayLike, block_size: int | Shape = 128) -> "BlockPattern":
        """The pairs where `array` `[..., T, S]` is nonzero, in the blocks that hold any."""
        refuse_traced("array", array, "give it to attention as mask=, or its blocks to from_layout")
        kept, size = flag_matrices("array", array), block_shape(block_size)
        batch_shape = kept.shape[:-2]
        rule = stack([Dense(kept[index]) for index in np.ndindex(batch_shape)], batch_shape)
        return _build(rule, matrix_shape(kept.shape[-2:]), size)

    @staticmethod
    @announced("planning a BlockPattern")
    def from_indices(
        indices: ArrayLike, block_size: int | Shape, shape: Shape, *, dynamic: bool = False
    ) -> "BlockPattern":
        """The key blocks that each query block lists in `indices` `[..., Qb, n]`, in any order.

        -1 is padding, and so is a block that its list has already named. The value layout has
        `Qb * n` blocks in the order given. Any other index out of range raises unless the
        pattern is dynamic, where it is padding.
        """
        size, shape = block_shape(block_size), matrix_shape(shape)
        grid = block_grid(shape, size)
        dynamic = dynamic or is_traced(indices)
        lists = _without_repeats(_checked_indices(indices, grid, dynamic))
        if dynamic:
            stored = dynamic_rows(evenly_spaced(lists), shape, size, lists.shape[-1])
            fill = estimated_fill(min(lists.shape[-1] / max(grid[1], 1), 1), size)
            plan = Plan(None, stored, fill, rows_mask_tiles=True)
            return object.__new__(BlockPattern)._store(stored, plan, list_length=lists.shape[-1])
        batch_shape = lists.shape[:-2]
        matrices = (lists[index] for index in np.ndindex(batch_shape))
        rule = stack(
            [Blocks(np.nonzero(x >= 0)[0], x[x >= 0], grid, size) for x in matrices], batch_shape
        )
        stored = plan_rows(evenly_spaced(lists), shape, size)
        plan = plan_beside(plan_tiles(rule, shape), shape, stored)
        return object.__new__(BlockPattern)._store(stored, plan, list_length=lists.shape[-1])

    @property
    def block_size(self) -> Shape:
        """`(bq, bk)`."""
        return self._stored.block

    @property
    def _value_layout(self) -> tuple[int, ...]:
        return self._stored.num_entries, *self.block_size


def from_stored(
    lists: RowLists,
    bits: BlockBits | None,
    block_size: Shape,
    shape: Shape,
    dynamic: bool,
    unclear_axes: bool,
    hints: Sequence[Mask],
) -> BlockPattern:
    """Plans anew the concrete value layout of a pattern that was not made from index lists."""
    batch_shape, grid = lists.offsets.shape[:-1], block_grid(shape, block_size)
    layout = None
    if dynamic:
        layout = lists.indices.reshape(batch_shape + grid) >= 0
        lists = evenly_spaced(np.broadcast_to(np.arange(grid[1]), layout.shape))
    block_rows, blocks, rules = entry_rows(lists), [], []
    for index in np.ndindex(batch_shape):
        rows, columns = block_rows[index], lists.indices[index]
        has_bits = np.zeros(len(rows), bool) if bits is None else bits.slots[index] >= 0
        whole, partial = (rows >= 0) & ~has_bits, (rows >= 0) & has_bits
        rule: Mask = Blocks(rows[whole], columns[whole], grid, block_size)
        if bits is not None and partial.any():
            slots, table = bits.slots[index][partial], bits.table[index].view(np.uint8)
            rule |= partial_blocks(rows[partial], columns[partial], slots, table, shape, block_size)
        blocks.append(np.stack([rows, columns], axis=-1)[rows >= 0])
        rules.append(rule)
    joined = stack(rules, batch_shape)
    if dynamic:
        return _from_dynamic_layout(
            layout, block_size, None if bits is None else joined, shape, unclear_axes
        )
    if len(rules) == 1 and (hints or not batch_shape):
        joined = _hinted(rules[0], hints, shape)
    pattern = _build(joined, shape, block_size, blocks, whole_blocks=bits is None)
    return pattern if pattern.batch_shape == batch_shape else pattern.reshape(batch_shape)


def _hinted(pairs: Mask, hints: Sequence[Mask], shape: Shape) -> Mask:
    rest = functools.reduce(intersect, map(Complement, hints), pairs)
    is_covered = bool(hints) and plan_tiles(rest, shape).max_tiles == 0
    return Hinted(pairs, tuple(hints), None if is_covered else rest)


def _build(
    rule: Mask,
    shape: Shape,
    block_size: Shape,
    blocks: Sequence[Ints] | None = None,
    *,
    whole_blocks: bool = False,
) -> BlockPattern:
    """Plans `rule`. `blocks` lists what each matrix stores; by default, the blocks it touches."""
    tiles = plan_tiles(rule, shape)
    if blocks is None:
        blocks = [touched_blocks(matrix, shape, block_size) for matrix in tiles.matrices()]
    bits = None if whole_blocks else stacked_bits(tiles, blocks, shape, block_size)
    lists = from_row_major(blocks, tiles.batch_shape, block_grid(shape, block_size)[0])
    stored = plan_rows(lists, shape, block_size, bits)
    # The row kernels would pay for every pair of a partial block, kept or not.
    plan = plan_beside(tiles, shape, stored if bits is None else None, rule)
    # Hints are static, so where they are of no use they would only make jit trace again.
    hints = write_hints(rule, shape) if plan.shortcuts.subplans else None
    return object.__new__(BlockPattern)._store(stored, plan, hints=hints)


def _from_dynamic_layout(
    layout: Any,
    block_size: Shape,
    mask: Mask | None,
    shape: Shape | None,
    may_be_unclear: bool = True,
) -> BlockPattern:
    kept = (
        _traced_flags(jnp.asarray(layout)) if is_traced(layout) else flag_matrices("layout", layout)
    )
    if kept.ndim < 2:
        raise ValueError(f"layout must have shape [..., rows, columns], got {kept.shape}")
    grid = kept.shape[-2:]
    shape = matrix_shape(
        (grid[0] * block_size[0], grid[1] * block_size[1]) if shape is None else shape
    )
    if block_grid(shape, block_size) != grid:
        raise ValueError(
            f"shape {shape} takes a layout of {block_grid(shape, block_size)} blocks of "
            f"{block_size}, got {grid}"
        )
    xp, tiles, bits, given_axes = array_module(kept), None, None, kept.shape[:-2]
    if mask is not None:
        leading = np.broadcast_shapes(kept.shape[:-2], checked_mask(mask)._batch_shape)
        kept = xp.broadcast_to(kept, leading + grid)
        tiles = plan_tiles(stack(broadcast_matrices(mask, leading), leading), shape)
        every_block = [np.indices(grid).reshape(2, -1).T] * math.prod(leading)
        bits = stacked_bits(tiles, every_block, shape, block_size)
    columns = xp.broadcast_to(xp.arange(grid[1], dtype=np.int32), kept.shape)
    lists = evenly_spaced(xp.where(kept, columns, np.int32(-1)))
    stored = replace(dynamic_rows(lists, shape, block_size, grid[1]), bits=bits)
    # The row kernels would step over every absent block, so the fill is given as 1 to favour tiles.
    plan = Plan(tiles, stored, estimated_fill(1, block_size), rows_mask_tiles=True)
    # Axes that come from the mask alone broadcast as a mask's do.
    unclear_axes = may_be_unclear and (math.prod(given_axes) > 1 or math.prod(kept.shape[:-2]) == 1)
    return object.__new__(BlockPattern)._store(stored, plan, unclear_axes=unclear_axes)


def _traced_flags(layout: jax.Array) -> jax.Array:
    """A traced additive mask cannot be refused, so it is read as its author meant it."""
    if layout.dtype.kind in "buc":
        return layout.astype(bool)
    dropped = additive_drops(layout)
    return jnp.where(dropped.any(), ~dropped, layout.astype(bool))


def _checked_indices(indices: ArrayLike, grid: Shape, dynamic: bool) -> Any:
    lists = index_array("indices", indices, (str(grid[0]), "n"))
    if lists.shape[-2] != grid[0]:
        raise ValueError(
            f"indices must have shape [..., {grid[0]}, n], one list for each query block of this "
            f"shape and block_size, got {lists.shape}"
        )
    return in_range("indices", lists, grid[1], "key blocks", dynamic)


def _without_repeats(lists: Any) -> Any:
    """Puts -1 in place of each index that its list has already named."""
    if is_traced(lists):
        return jnp.where(_is_repeat(lists), -1, lists)
    which_list = np.arange(lists.size) // max(lists.shape[-1], 1)
    first_mentions, _ = group_equal(which_list, lists.ravel())
    distinct = np.full(lists.shape, -1, lists.dtype)
    distinct.flat[first_mentions] = lists.flat[first_mentions]
    return distinct


def _is_repeat(lists: jax.Array) -> jax.Array:
    if lists.shape[-1] <= _SHORT_LIST:
        return jnp.tril(lists[..., :, None] == lists[..., None, :], -1).any(axis=-1)
    places = jnp.zeros_like(lists) + jax.lax.broadcasted_iota(np.int32, lists.shape, lists.ndim - 1)
    ordered, origins = jax.lax.sort((lists, places), num_keys=2)
    repeats = (ordered == jnp.roll(ordered, 1, axis=-1)) & (places > 0)
    return jax.lax.sort((origins, repeats))[1]
