"""Sends lists of entries to tiles or to rows.

A tile costs the same however few of its pairs are kept, and a row costs its entries. So the two
engines meet at one fill, which depends on the platform and the dtype but little on the head size.
A pattern that may be on either side of it carries both plans, and the lowering picks.
"""

from typing import Any, NamedTuple

import numpy as np

from .._inputs import Shape
from ..masks._boxes import TILE
from ..masks._mask import stack
from ..masks._tables import Blocks
from .rows import RowLists, RowPlan, compress, entry_lines
from .tiles import TilePlan, plan_tiles, reshape_leading

# Where forward with backward costs the same on both engines, from `benchmarks.engines`.
_EVEN_FILL_GPU_16_BITS = 0.0125
_EVEN_FILL_GPU_WIDE = 0.175
_EVEN_FILL_CPU = 0.09


class Plan(NamedTuple):
    """At least one of the two, with the same leading axes."""

    tiles: TilePlan | None
    rows: RowPlan | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        if self.rows is not None:
            return tuple(self.rows.by_query.offsets.shape[:-1])
        assert self.tiles is not None
        return self.tiles.batch_shape

    def reshape(self, batch_shape: tuple[int, ...]) -> "Plan":
        return reshape_leading(self, len(self.batch_shape), batch_shape)

    def choose(self, platform: str | None, dtype: Any) -> TilePlan | RowPlan:
        if self.rows is None:
            assert self.tiles is not None
            return self.tiles
        even_fill = _EVEN_FILL_CPU
        if platform == "cuda":
            even_fill = (
                _EVEN_FILL_GPU_16_BITS if np.dtype(dtype).itemsize == 2 else _EVEN_FILL_GPU_WIDE
            )
        return self.rows if self.tiles is None or self.rows.tile_fill < even_fill else self.tiles

    def describe(self) -> str:
        places = {
            "a GPU in 16 bits": ("cuda", np.float16),
            "a CPU": ("cpu", np.float32),
            "a GPU in 32 or 64 bits": ("cuda", np.float32),
        }
        tiled = [
            name for name, place in places.items() if isinstance(self.choose(*place), TilePlan)
        ]
        if len(tiled) in (0, len(places)):
            return "tiles" if tiled else "rows"
        return f"tiles on {' or '.join(tiled)}, else rows"


def plan_entries(lists: RowLists, shape: Shape) -> Plan:
    """The plan of concrete lists, as NumPy arrays."""
    lines = entry_lines(lists)
    by_key, _ = compress(lists.indices, lines, shape[1])
    batch_shape = lines.shape[:-1]
    matrices = [
        (lines[i][lines[i] >= 0], lists.indices[i][lines[i] >= 0]) for i in np.ndindex(batch_shape)
    ]
    tiles = sum(_count_distinct(rows // TILE, columns // TILE) for rows, columns in matrices)
    fill = sum(len(rows) for rows, _ in matrices) / max(tiles, 1) / TILE**2
    # A bit cannot count a key twice.
    if fill < _EVEN_FILL_GPU_16_BITS or any(_count_distinct(*m) < len(m[0]) for m in matrices):
        return Plan(None, RowPlan(lists, by_key))
    rule = stack([Blocks(rows, columns, shape, (1, 1)) for rows, columns in matrices], batch_shape)
    return Plan(plan_tiles(rule, shape), RowPlan(lists, by_key, fill))


def _count_distinct(rows: Any, columns: Any) -> int:
    numbers = np.sort(rows.astype(np.int64) << 32 | columns)
    return int(np.count_nonzero(np.diff(numbers, prepend=-1)))
