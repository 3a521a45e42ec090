"""What the primitives of the packed product hand to a backend: a Bitmap, and two arrays.

Vectors are `[*batch, M, K or N]` and nonzeros `[*batch, 1, capacity]`. The Bitmap has the leading
axes `[*batch, 1]`, and an axis of size 1 broadcasts. So devices can split M as they do heads.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._plans.bitmap import Bitmap
from .operands import Options
from .step_operands import Operands, Result


@dataclass(frozen=True)
class PackedOptions(Options):
    capacity: int = 0


def product_type(_: Options, bitmap: Bitmap, operands: Operands) -> Result:
    """Operands: x and the nonzeros. Sums of int8 are not yet scaled, and might overflow 16 bits."""
    dtype = np.float32 if operands.second.dtype == np.int8 else operands.first.dtype
    return _result(bitmap, operands, (operands.first.shape[-2], bitmap.rows), dtype)


def transposed_type(_: Options, bitmap: Bitmap, operands: Operands) -> Result:
    """Operands: the result's cotangent and the nonzeros."""
    first = operands.first
    return _result(bitmap, operands, (first.shape[-2], bitmap.columns), first.dtype)


def sampled_type(options: PackedOptions, bitmap: Bitmap, operands: Operands) -> Result:
    """Operands: the result's cotangent and x."""
    return _result(bitmap, operands, (1, options.capacity), np.float32)


def _result(bitmap: Bitmap, operands: Operands, trailing: tuple[int, int], dtype: Any) -> Result:
    rank = operands.first.ndim - 2
    batch = np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves((bitmap, operands))))
    return Result(jax.ShapeDtypeStruct(batch + trailing, dtype))
