"""The scratch memory of split-K on a GPU, which `cuda/gathered/split_keys.cu` lays out."""

from typing import Any

import numpy as np

from .result_types import accumulator_dtype

# The rows of a thread block that takes split keys.
BLOCK_ROWS = 64
# In bytes: a unit's task and its sizes; and the counts, the further tasks and the alignment.
_UNIT, _FIXED = 24, 256 + 2048 * 16
# Room for the partial results of a few waves of thread blocks, if that is under the bytes.
_MOST_BLOCKS, _MOST_BYTES = 2048, 2**25


def split_scratch(
    units: int, rows: int, rows_in_unit: int, tiles: int, width: int, dtype: Any
) -> tuple[int, int]:
    """How many accumulators the devices need between them, and how many more each needs.

    `rows` counts the results' rows, and `tiles` is the most that one has. With less room, the
    scheduler would only make fewer splits.
    """
    wide = accumulator_dtype(dtype).itemsize
    row_bytes = width * np.dtype(dtype).itemsize + 2 * wide + 8
    partials = min(rows * -(-tiles // 2), _MOST_BLOCKS * min(rows_in_unit, BLOCK_ROWS))
    return units * _UNIT // wide, (_FIXED + min(partials * row_bytes, _MOST_BYTES)) // wide
