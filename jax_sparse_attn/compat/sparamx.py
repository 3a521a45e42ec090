"""`SparseLinear` of IntelLabs' SparAMX, for any size, dtype and device."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa

__all__ = ["SparseLinear"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseLinear:
    """A pytree of a packed weight `[..., N, K]`, and a bias `[N]` or None."""

    weight: "jsa.PackedMatrix"
    bias: jax.Array | None = None

    @staticmethod
    def from_weights(w: ArrayLike, bias: ArrayLike | None = None) -> "SparseLinear":
        """From `w` `[N, K]` and `bias` `[N]`."""
        weight = _pack("w", w, "N", "K")
        if bias is not None and np.shape(bias) != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]}, got {np.shape(bias)}")
        return SparseLinear(weight, None if bias is None else jnp.asarray(bias))

    @staticmethod
    def from_batched_weights(w: ArrayLike) -> "SparseLinear":
        """From `w` `[B, H, N, K]`."""
        return SparseLinear(_pack("w", w, "B", "H", "N", "K"))

    @staticmethod
    def batched_matmul(a: ArrayLike, b: ArrayLike) -> jax.Array:
        """`a @ b` for `[B, H, M, K]` and `[B, H, K, N]`. It packs `b` at every call."""
        _require_axes("b", b, "B", "H", "K", "N")
        return SparseLinear.from_batched_weights(jnp.asarray(b).mT).matmul(a)

    def matmul(self, x: ArrayLike) -> jax.Array:
        """`x @ w.mT` `[..., M, N]` for `x` `[..., M, K]`, without the bias."""
        return jsa.packed_matmul(x, self.weight)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """`x @ w.T + bias` `[..., N]` for `x` `[..., K]`."""
        result = self.matmul(x)
        if self.bias is None:
            return result
        return (result + jnp.broadcast_to(self.bias, result.shape)).astype(result.dtype)


def _require_axes(name: str, array: ArrayLike, *axes: str) -> None:
    if np.ndim(array) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {np.shape(array)}")


def _pack(name: str, w: ArrayLike, *axes: str) -> "jsa.PackedMatrix":
    _require_axes(name, w, *axes)
    is_traced = isinstance(w, jax.core.Tracer)
    return jsa.pack(w, capacity=math.prod(np.shape(w)[-2:]) if is_traced else None)
