"""Where a packed matrix has nonzeros. `common/packed.h` reads what this file writes.

The nonzeros themselves are in row-major order, and padded at the end to a common capacity.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import array_module, unpack_words

CHUNK = 256
_WORD_BITS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bitmap:
    words: Any  # uint32 [..., N, an even number]: a row's bits, lowest first, then zeros
    offsets: Any  # int32 [..., N * chunks + 1]: the nonzeros before each CHUNK columns of each row
    columns: int = field(metadata={"static": True})

    @staticmethod
    def of(kept: Any) -> "Bitmap":
        """The bitmap of bool `kept` `[..., N, K]`, which may be on the host or traced."""
        xp, (*leading, rows, columns) = array_module(kept), kept.shape
        chunks, unchanged = -(-columns // CHUNK), [(0, 0)] * (kept.ndim - 1)
        padded = xp.pad(kept, [*unchanged, (0, chunks * CHUNK - columns)])
        words = xp.packbits(padded, axis=-1, bitorder="little")
        words = (np.ascontiguousarray(words) if xp is np else words).view(np.uint32)
        by_chunk = xp.bitwise_count(words).reshape(*leading, rows * chunks, CHUNK // 32)
        ends = by_chunk.sum(axis=-1, dtype=np.int32).cumsum(axis=-1, dtype=np.int32)
        used = -(-columns // _WORD_BITS) * _WORD_BITS // 32
        return Bitmap(words[..., :used], xp.pad(ends, [*unchanged[1:], (1, 0)]), columns)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.offsets.shape[:-1])

    @property
    def rows(self) -> int:
        return int(self.words.shape[-2])

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def row_starts(self) -> Any:
        return self.offsets[..., : -1 : max(-(-self.columns // CHUNK), 1)]


def places_of(words: jax.Array, row_starts: jax.Array, columns: int, capacity: int) -> jax.Array:
    """int32 `[..., rows, K]`: where each entry is among the nonzeros, or `capacity` for a zero."""
    lower = (np.uint32(1) << np.arange(32, dtype=np.uint32)) - np.uint32(1)
    counts = jnp.bitwise_count(words).astype(np.int32)
    before = row_starts[..., None] + counts.cumsum(axis=-1, dtype=np.int32) - counts
    within = jnp.bitwise_count(words[..., None] & lower[(None,) * words.ndim]).astype(np.int32)
    places = (before[..., None] + within).reshape(*words.shape[:-1], 32 * words.shape[-1])
    return jnp.where(unpack_words(words), places, capacity)[..., :columns]
