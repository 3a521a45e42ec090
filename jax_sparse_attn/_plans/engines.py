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
from .rows import RowLists, RowPlan, entry_lines, transpose
from .tiles import TilePlan, plan_tiles, reshape_leading

# Where forward with backward costs the same on both engines; docs/performance.md has the method.
_EVEN_FILL_ON_TENSOR_CORES = 0.01
_EVEN_FILL_ELSEWHERE = 0.2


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
        on_tensor_cores = platform == "cuda" and np.dtype(dtype).itemsize == 2
        even_fill = _EVEN_FILL_ON_TENSOR_CORES if on_tensor_cores else _EVEN_FILL_ELSEWHERE
        return self.rows if self.tiles is None or self.rows.tile_fill < even_fill else self.tiles

    def describe(self) -> str:
        engines = [
            "rows" if isinstance(self.choose(platform, np.float16), RowPlan) else "tiles"
            for platform in ("cuda", None)
        ]
        return "tiles in 16 bits on a GPU, else rows" if len(set(engines)) > 1 else engines[0]


def plan_entries(lists: RowLists, shape: Shape) -> Plan:
    """The plan of concrete lists, as NumPy arrays."""
    by_key, lines = transpose(lists, shape[1]), entry_lines(lists)
    batch_shape = lines.shape[:-1]
    matrices = [
        (lines[i][lines[i] >= 0], lists.indices[i][lines[i] >= 0]) for i in np.ndindex(batch_shape)
    ]
    tiles = sum(_count_distinct(rows // TILE, columns // TILE) for rows, columns in matrices)
    fill = sum(len(rows) for rows, _ in matrices) / max(tiles, 1) / TILE**2
    # A bit cannot count a key twice.
    if fill < _EVEN_FILL_ON_TENSOR_CORES or any(_count_distinct(*m) < len(m[0]) for m in matrices):
        return Plan(None, RowPlan(lists, by_key))
    rule = stack([Blocks(rows, columns, shape, (1, 1)) for rows, columns in matrices], batch_shape)
    return Plan(plan_tiles(rule, shape), RowPlan(lists, by_key, fill))


def _count_distinct(rows: Any, columns: Any) -> int:
    numbers = np.sort(rows.astype(np.int64) << 32 | columns)
    return int(np.count_nonzero(np.diff(numbers, prepend=-1)))
