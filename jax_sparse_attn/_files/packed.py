"""A packed matrix as a file's arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._packed.matrix import DTYPES, PackedMatrix, on_device
from .._plans.bitmap import Bitmap
from ..masks._boxes import unpack_bits
from .fields import Fields


def packed_arrays(packed: PackedMatrix) -> dict[str, Any]:
    bits = np.ascontiguousarray(packed._bitmap.words).view(np.uint8)
    arrays = {
        "kind": "packed",
        "shape": np.array(packed.shape, np.int64),
        "dtype": packed._dtype,
        "bitmap": bits[..., : -(-packed.shape[-1] // 8)],
        "nonzeros": packed.nonzeros.view(_stored_dtype(packed.nonzeros.dtype)),
        "nonzeros_dtype": str(packed.nonzeros.dtype),
    }
    return (
        arrays if packed.scales is None else arrays | {"scales": packed.scales.astype(np.float32)}
    )


def packed_from(fields: Fields) -> PackedMatrix:
    *batch, rows, columns = fields.sizes("shape")
    dtype, held = fields.text("dtype"), fields.text("nonzeros_dtype")
    fields.require(
        dtype in DTYPES and held in (*DTYPES, "int8"), f"its dtypes are {dtype} and {held}"
    )
    nonzeros = fields.array("nonzeros", _stored_dtype(held), (*batch, None)).view(jnp.dtype(held))
    scales = fields.array("scales", np.float32, (*batch, rows)) if held == "int8" else None
    bits = fields.array("bitmap", np.uint8, (*batch, rows, -(-columns // 8)))
    bitmap = Bitmap.of(unpack_bits(bits)[..., :columns])
    fits = np.maximum(bitmap.offsets[..., -1], 1) <= nonzeros.shape[-1]
    fields.require(fits, "its bitmap names more nonzeros than it has")
    arrays: Any = nonzeros, scales
    return on_device(PackedMatrix(arrays[0], arrays[1], bitmap, dtype))


def _stored_dtype(dtype: Any) -> np.dtype[Any]:
    """NumPy's files have no bfloat16."""
    return np.dtype(np.uint16 if str(dtype) == "bfloat16" else dtype)
