"""What a pattern hands to the primitives: its work lists for either engine, or for both."""

from dataclasses import dataclass, field

import jax

from ..masks._boxes import TILE
from .fill import Fill
from .rows import RowPlan
from .shortcuts import Shortcuts
from .tiles import TilePlan, reshape_leading


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """Has tiles, rows or both, with the same leading axes. With no `fill`, tiles are preferred."""

    tiles: TilePlan | None
    rows: RowPlan | None
    fill: Fill | None = field(default=None, metadata={"static": True})
    # For a dynamic block pattern: the blocks in `rows` mask `tiles`, or all tiles if that is None.
    rows_mask_tiles: bool = field(default=False, metadata={"static": True})
    shortcuts: Shortcuts = field(default_factory=Shortcuts)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        either = self.tiles or self.rows
        assert either is not None
        return either.batch_shape

    @property
    def padded_rows(self) -> int:
        if self.tiles is not None:
            return TILE * self.tiles.block_rows[0]
        assert self.rows is not None
        return self.rows.shape[0]

    def reshape(self, batch_shape: tuple[int, ...]) -> "Plan":
        return reshape_leading(self, len(self.batch_shape), batch_shape)

    def with_rank(self, rank: int) -> "Plan":
        return self.reshape((1,) * (rank - len(self.batch_shape)) + self.batch_shape)
