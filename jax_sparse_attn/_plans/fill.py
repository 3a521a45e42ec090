"""A pattern's *fill*: its density within the tiles that it touches.

A tile costs the same however few of its pairs are kept, and a row costs its pairs. So the two
engines break even at one fill, which depends on the platform, the dtype and the head size.
"""

from typing import Any, NamedTuple

import numpy as np

from .._inputs import Shape
from ..masks._boxes import TILE
from .cover import FULL
from .tiles import TilePlan

# The fill at which forward plus backward costs the same on both engines, from `benchmarks.engines`.
EVEN_FILL_GPU_16_BITS = {32: 0.034, 64: 0.023, 128: 0.018, 256: 0.024}  # by head size
# A route has one way for all GPUs and precisions. This suits Hopper at "highest", and lies between
# Hopper's TF32 and any other GPU.
_EVEN_FILL_GPU_FLOAT32 = {128: 0.12}
_EVEN_FILL_GPU_WIDE = 0.28
_EVEN_FILL_CPU = 0.09  # a little lower, since rows lose more once the keys leave the cache
# The CPU's tile kernels skip each cell of this many queries by keys that keeps nothing.
_CPU_CELL = (16, 8)
# However many cells they skip, a tile takes this fraction of a full tile's time.
_CPU_TILE_OVERHEAD = 0.2


class Fill(NamedTuple):
    """The density of kept pairs within the touched tiles, and within the touched cells."""

    of_tiles: float
    of_cells: float
    of_keys: float = 0.0  # `of_tiles`, not counting the padding under fewer than TILE queries

    def suits_tiles(self, platform: str | None, dtype: Any, head_size: int) -> bool:
        if platform != "cuda":
            return (self.of_cells if platform == "cpu" else self.of_tiles) >= _EVEN_FILL_CPU
        sizes = {2: EVEN_FILL_GPU_16_BITS, 4: _EVEN_FILL_GPU_FLOAT32}.get(
            np.dtype(dtype).itemsize, {}
        )
        even = next((x for size, x in sizes.items() if size >= head_size), _EVEN_FILL_GPU_WIDE)
        return self.of_tiles >= even

    @property
    def on_cpu(self) -> float:
        """The fill at which tiles with no empty cell would cost a CPU as much for each pair."""
        return 1 / (_CPU_TILE_OVERHEAD / self.of_tiles + (1 - _CPU_TILE_OVERHEAD) / self.of_cells)

    def verdicts(self) -> list[bool]:
        """Whether tiles suit any 16-bit GPU call, CPU calls, and the widest GPU calls."""
        sizes = [self.suits_tiles("cuda", np.float16, size) for size in EVEN_FILL_GPU_16_BITS]
        wide = (self.suits_tiles(platform, np.float64, 1) for platform in ("cpu", "cuda"))
        return [any(sizes), *wide]


def estimated_fill(density: float, block: Shape) -> Fill:
    """The fill of blocks that are not known yet, and keep this fraction of all pairs."""
    of_tiles = max(density, min(block[0], TILE) * min(block[1], TILE) / TILE**2)
    return Fill(of_tiles, max(density, min(block[0] / _CPU_CELL[0], 1)))


def measure(plan: TilePlan, shape: Shape) -> tuple[int, Fill]:
    """The number of kept pairs, and their fill."""
    runs, bits = plan.by_query.runs, plan.by_query.bits
    counts, slots = runs[..., 1].astype(np.int64), runs[..., 2]

    def total(per_slot: Any, when_full: int) -> int:
        per_tile = np.where(slots == FULL, when_full, np.take_along_axis(per_slot, slots, axis=-1))
        return int((counts * per_tile).sum())

    pairs = total(np.bitwise_count(bits).sum(axis=(-2, -1), dtype=np.int64), TILE**2)
    height, cell_pairs = _CPU_CELL[0], _CPU_CELL[0] * _CPU_CELL[1]
    bands = bits.reshape(*bits.shape[:-2], TILE // height, height, bits.shape[-1])
    cells = np.count_nonzero(np.bitwise_or.reduce(bands, axis=-2).view(np.uint8), axis=(-2, -1))
    touched = int(counts.sum()) * TILE**2, total(cells, TILE**2 // cell_pairs) * cell_pairs
    of_tiles, of_cells = (pairs / size if size else 1.0 for size in touched)
    return pairs, Fill(of_tiles, of_cells, of_tiles * TILE / min(max(shape[0], 1), TILE))
