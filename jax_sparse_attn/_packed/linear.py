"""The one module that needs Flax. `jax_sparse_attn.flax` imports it when it is asked for."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from .._inputs import checked_array
from .._plans.bitmap import Bitmap
from .matmul import packed_matmul
from .matrix import PackedMatrix


class PackedLinear(nnx.Module):
    """An NNX layer that takes `x` `[..., K]` to `x @ w.T + bias` `[..., N]`.

    Its parameters are the bias and the nonzeros, or the scales of a quantised matrix. So training
    keeps the zeros where they are.

    Args:
      packed: `w`, of shape `[N, K]`. For an `nnx.Linear`, that is `pack(layer.kernel.T)`.
      bias: `[N]`, or None.
    """

    def __init__(self, packed: PackedMatrix, bias: ArrayLike | None = None) -> None:
        if not isinstance(packed, PackedMatrix):
            raise TypeError(f"packed must be a PackedMatrix from pack, got {type(packed).__name__}")
        if len(packed.shape) != 2:
            raise ValueError(f"packed must be one matrix [N, K], got {packed.shape}")
        added = None if bias is None else checked_array("bias", bias)
        if added is not None and added.shape != packed.shape[:1]:
            raise ValueError(f"bias must have shape {packed.shape[:1]}, got {added.shape}")
        is_quantized, bitmap = packed.scales is not None, packed._bitmap
        self.nonzeros = (nnx.Variable if is_quantized else nnx.Param)(packed.nonzeros)
        self.scales = nnx.data(nnx.Param(packed.scales) if is_quantized else None)
        self.bias = nnx.data(None if added is None else nnx.Param(added))
        self._words, self._offsets = nnx.Variable(bitmap.words), nnx.Variable(bitmap.offsets)
        self._columns, self._dtype = bitmap.columns, packed._dtype

    @property
    def packed(self) -> PackedMatrix:
        """The weight as it is now."""
        bitmap = Bitmap(self._words[...], self._offsets[...], self._columns)
        scales = None if self.scales is None else self.scales[...]
        return PackedMatrix(self.nonzeros[...], scales, bitmap, self._dtype)

    def __call__(self, x: ArrayLike) -> jax.Array:
        result = packed_matmul(x, self.packed)
        if self.bias is None:
            return result
        return result + jnp.broadcast_to(self.bias[...], result.shape)
