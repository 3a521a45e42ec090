"""What the run-time masking do to each tile, so that kernels skip the dead ones and spare the whole.

The codes are `TileCode` in `common/tile_walk.h`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape
from ..._plans.tiles import WORDS_PER_ROW
from ...masks._boxes import TILE
from ..operands import Masking
from .bit_matrices import BitMatrix, spread
from .call_operands import pad_to

_DEAD, _WHOLE, _CUT_BY_PAIR = np.uint8(0), np.uint8(15), np.uint8(16)
_HALF = TILE // 2


def tile_codes(
    masking: Masking,
    matrices: list[BitMatrix],
    quartered: BitMatrix | None,
    grid: Shape,
    by_key: bool,
) -> jax.Array:
    """uint8 `[..., heads, lines, tiles]`. `quartered` is a further matrix, of large blocks."""
    verdicts = [matrix.by_tile(grid) for matrix in matrices]
    if masking.ranges is not None:
        verdicts.append(_judge_ranges(masking.ranges, grid[1]))
    if masking.query_ids is not None:
        verdicts.append(_judge_segments(masking.query_ids, masking.key_ids))
    codes = [
        jnp.where(some, jnp.where(every, _WHOLE, _CUT_BY_PAIR), _DEAD) for some, every in verdicts
    ]
    if quartered is not None:
        codes.append(_quarter_codes(quartered, grid, by_key))

    heads = max(x.shape[-3] for x in codes)
    joined = functools.reduce(
        _join, (x if x.shape[-3] == 1 else x.repeat(heads // x.shape[-3], axis=-3) for x in codes)
    )
    joined = jnp.broadcast_to(joined, joined.shape[:-2] + grid)
    return pad_to(joined.mT if by_key else joined, 32)


def has_quarters(matrix: BitMatrix) -> bool:
    return min(matrix.block) >= _HALF


@functools.cache
def quarter_bits() -> np.ndarray:
    """Each code's bit mask. Its bit `2 * (row half) + (column half)` keeps a quarter."""
    code, row, word = np.ogrid[:_WHOLE, :TILE, :WORDS_PER_ROW]
    kept = code >> (2 * (row // _HALF) + 32 * word // _HALF) & 1
    return np.where(kept, ~np.uint32(0), np.uint32(0)).reshape(_WHOLE, -1)


def _join(first: jax.Array, second: jax.Array) -> jax.Array:
    one_cuts = jnp.where(first == _WHOLE, second, jnp.where(second == _WHOLE, first, _CUT_BY_PAIR))
    return jnp.where((first == _DEAD) | (second == _DEAD), _DEAD, one_cuts)


def _by_tile(tokens: jax.Array) -> jax.Array:
    """`[..., tokens]` as `[..., tiles, TILE]`."""
    return pad_to(tokens, TILE, "edge").reshape(*tokens.shape[:-1], -1, TILE)


def _judge_ranges(ranges: jax.Array, tiles: int) -> tuple[jax.Array, jax.Array]:
    starts, stops = _by_tile(ranges[..., 0, :]), _by_tile(ranges[..., 1, :])
    first = TILE * jax.lax.broadcasted_iota(
        np.int32, (1,) * (ranges.ndim - 1) + (tiles,), ranges.ndim - 1
    )
    live, limits = starts < stops, np.iinfo(np.int32)
    lowest = starts.min(axis=-1, keepdims=True, where=live, initial=limits.max)
    highest = stops.max(axis=-1, keepdims=True, where=live, initial=limits.min)
    from_all, to_all = starts.max(axis=-1, keepdims=True), stops.min(axis=-1, keepdims=True)
    return (lowest < first + TILE) & (first < highest), (from_all <= first) & (
        first + TILE <= to_all
    )


def _judge_segments(query_ids: jax.Array, key_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    def summary(ids: jax.Array) -> tuple[jax.Array, ...]:
        """With a set of residues: the bounds alone tell little about ids that are not sorted."""
        tiles = _by_tile(ids)
        residues = jnp.bitwise_or.reduce(1 << (tiles & 31), axis=-1)
        return tiles.min(axis=-1), tiles.max(axis=-1), residues

    low, high, residues = (x.mT for x in summary(query_ids))
    key_low, key_high, key_residues = summary(key_ids)
    some = (low <= key_high) & (key_low <= high) & (residues & key_residues != 0)
    return some, (low == key_high) & (key_low == high)


def _quarter_codes(matrix: BitMatrix, grid: Shape, by_key: bool) -> jax.Array:
    flags = matrix.flags()
    for axis in (-2, -1):
        flags = spread(flags, axis, matrix.block[axis] // _HALF, 2 * grid[axis])
    quarters = (
        flags[..., down::2, across::2].astype(np.uint8)
        << (2 * across + down if by_key else 2 * down + across)
        for down in (0, 1)
        for across in (0, 1)
    )
    return functools.reduce(jnp.bitwise_or, quarters)
