"""A packed matrix, and the bias of its layer, as a file's arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import MAX_LENGTH
from .._packed.matrix import DTYPES, PackedMatrix, on_device
from .._plans.bitmap import Bitmap
from ..masks._boxes import unpack_bits
from .fields import Fields

_BIAS_DTYPES = (*DTYPES, "float64")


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
    fields.require(rows * columns <= MAX_LENGTH, f"its shape has {rows * columns} entries")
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


def bias_arrays(bias: np.ndarray) -> dict[str, Any]:
    if str(bias.dtype) not in _BIAS_DTYPES:
        bias = bias.astype(np.float32)
    return {"bias": bias.view(_stored_dtype(bias.dtype)), "bias_dtype": str(bias.dtype)}


def bias_from(fields: Fields, rows: int) -> jax.Array:
    dtype = fields.text("bias_dtype")
    fields.require(dtype in _BIAS_DTYPES, f"its bias_dtype is {dtype}")
    return jnp.asarray(fields.array("bias", _stored_dtype(dtype), (rows,)).view(jnp.dtype(dtype)))


def _stored_dtype(dtype: Any) -> np.dtype[Any]:
    """NumPy's files have no bfloat16."""
    return np.dtype(np.uint16 if str(dtype) == "bfloat16" else dtype)
