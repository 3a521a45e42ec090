"""The custom call for the packed product. `common/packed_call.h` decodes what is passed here."""

import math

import jax
import numpy as np

from ..._plans.bitmap import Bitmap
from ..operands import Options
from ..packed_operands import product_type
from ..step_operands import Operands, Result
from .buffers import Grid
from .call_operands import broadcast_together, pad_rows
from .custom_call import custom_call


def product(platform: str, options: Options, bitmap: Bitmap, operands: Operands) -> Result:
    (x, nonzeros), wanted = operands, product_type(options, bitmap, operands).array
    if nonzeros.dtype not in (np.int8, x.dtype):
        x = x.astype(np.float32)
    like = product_type(options, bitmap, Operands(x, nonzeros)).array
    *batch, vectors, _ = like.shape
    matrix = *broadcast_together((bitmap.words, bitmap.offsets), len(batch) + 1), nonzeros
    # Only a matrix that all examples share can serve split vectors without being copied.
    is_shared = all(math.prod(array.shape[: len(batch)]) == 1 for array in matrix)
    grid = Grid(options.devices, tuple(batch), vectors if is_shared else 1)
    if not grid.may_be_split:
        # On the CPU, JAX 0.10 would copy all the nonzeros to give them their axis of size 1.
        matrix = *matrix[:-1], nonzeros.squeeze(-2)
    (result,) = custom_call(
        "packed_product",
        grid,
        [pad_rows(x) if platform == "cuda" else x, *matrix],
        [like],
        kernels=options.kernels(platform),
    )
    return Result(jax.lax.convert_element_type(result, wanted.dtype))
