"""Draws one matrix of a pattern."""

import math
from typing import Any

import numpy as np

from .._plans.rows import RowPlan, entry_rows, pairs_in_entries
from ..masks._boxes import unpack_bits

_MOST_PIXELS = 512
# Bounds the temporaries where blocks are larger than pixels.
_PAIRS_AT_ONCE = 2**22


def densities_by_square(stored: RowPlan) -> tuple[np.ndarray, int]:
    """The density in each square of a concrete matrix, and the squares' side."""
    side = 1 << (math.ceil(max(*stored.shape, 1) / _MOST_PIXELS) - 1).bit_length()
    sizes = [np.minimum(n - np.arange(0, n, side), side) for n in stored.shape]
    (height, width), block_rows = stored.block, entry_rows(stored.by_query)
    # A cell is the part of a block that lies in one square.
    down, across = max(height // side, 1), max(width // side, 1)
    counts = np.zeros((len(sizes[0]) + down, len(sizes[1]) + across))
    entries = np.flatnonzero(block_rows >= 0)
    top, left = (
        block_rows[entries] * height // side,
        stored.by_query.indices[entries] * width // side,
    )
    if down == across == 1:
        np.add.at(counts, (top, left), pairs_in_entries(stored)[entries])
    else:
        step = _PAIRS_AT_ONCE // (height * width)
        for some in (slice(start, start + step) for start in range(0, len(entries), step)):
            kept = _kept(stored, block_rows, entries[some])
            cells = kept.reshape(-1, down, height // down, across, width // across).sum(axis=(2, 4))
            rows = top[some, None, None] + np.arange(down)[:, None]
            np.add.at(counts, (rows, left[some, None, None] + np.arange(across)), cells)
    return counts[: len(sizes[0]), : len(sizes[1])] / np.outer(*sizes), side


def _kept(stored: RowPlan, block_rows: np.ndarray, entries: np.ndarray) -> np.ndarray:
    height, width = stored.block
    rows = block_rows[entries, None, None] * height + np.arange(height)[:, None]
    columns = stored.by_query.indices[entries, None, None] * width + np.arange(width)
    kept: np.ndarray = (rows < stored.shape[0]) & (columns < stored.shape[1])
    if stored.bits is not None:
        slots = stored.bits.slots[entries]
        bits = unpack_bits(stored.bits.table[slots].view(np.uint8))[:, : height * width]
        kept &= (slots < 0)[:, None, None] | bits.reshape(kept.shape)
    return kept


def draw(stored: RowPlan, axes: Any) -> Any:
    try:
        from matplotlib import colors, pyplot
    except ImportError as error:
        raise ImportError("plot needs matplotlib: install jax_sparse_attn[plot]") from error
    densities, side = densities_by_square(stored)
    axes = pyplot.subplots()[1] if axes is None else axes
    if densities.size:
        # Shaded by the square root, since thinly spread pairs would not show otherwise.
        norm = colors.PowerNorm(0.5, 0, densities.max() or 1)
        extent = 0, side * densities.shape[1], side * densities.shape[0], 0
        axes.imshow(densities, cmap="Blues", norm=norm, extent=extent)
        axes.set(xlim=(0, stored.shape[1]), ylim=(stored.shape[0], 0))
    axes.set(xlabel="key", ylabel="query")
    return axes
