"""`SparseLinear` of IntelLabs' SparAMX, for any size, dtype and device."""

import math
import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa
from jax_sparse_attn._files.archive import load_linear, save_linear

__all__ = ["SparseLinear"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseLinear:
    """A pytree of a packed weight `[..., N, K]`, and a bias `[N]` or None.

    `num_threads` and `shallow` are ignored: XLA owns the threads, and weights are always packed.
    """

    weight: "jsa.PackedMatrix"
    bias: jax.Array | None = None

    @staticmethod
    def from_weights(
        w: ArrayLike, num_threads: int = 32, shallow: bool = False, *, bias: ArrayLike | None = None
    ) -> "SparseLinear":
        """A layer from `w` `[N, K]` and `bias` `[N]`."""
        _check_num_threads(num_threads)
        weight = _pack("w", w, "N", "K")
        if bias is not None and np.shape(bias) != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]}, got {np.shape(bias)}")
        return SparseLinear(weight, None if bias is None else jnp.asarray(bias))

    @staticmethod
    def from_batched_weights(
        w: ArrayLike, num_threads: int = 32, shallow: bool = False
    ) -> "SparseLinear":
        """A layer with no bias from `w` `[B, H, N, K]`."""
        _check_num_threads(num_threads)
        return SparseLinear(_pack("w", w, "B", "H", "N", "K"))

    @staticmethod
    def from_linear(layer: Any, num_threads: int = 32, shallow: bool = False) -> "SparseLinear":
        """From a layer with a `kernel` `[K, N]`, as `nnx.Linear` has, or a `weight` `[N, K]`.

        Its `bias` is kept.
        """
        if hasattr(layer, "kernel"):
            _require_axes("layer.kernel", kernel := _parameter(layer.kernel), "K", "N")
            w = kernel.T
        elif hasattr(layer, "weight"):
            _require_axes("layer.weight", w := _parameter(layer.weight), "N", "K")
        else:
            raise TypeError(
                f"layer must have a kernel [K, N] or a weight [N, K], got {type(layer).__name__}; "
                "for an array, use from_weights"
            )
        bias = getattr(layer, "bias", None)
        return SparseLinear.from_weights(
            w, num_threads, bias=None if bias is None else _parameter(bias)
        )

    @staticmethod
    def load_from_file(path: str | os.PathLike[str]) -> "SparseLinear":
        """What `save_state` wrote, or a matrix that `jax_sparse_attn.save` wrote."""
        return SparseLinear(*load_linear(path))

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Writes the weight and the bias as `jax_sparse_attn.save` does, and makes the folders."""
        if not (folder := Path(path).parent).exists():
            folder.mkdir(parents=True, exist_ok=True)
        save_linear(path, self.weight, self.bias)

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


def _check_num_threads(num_threads: Any) -> None:
    if not isinstance(num_threads, Integral):
        raise TypeError(
            f"num_threads must be an integer, got {type(num_threads).__name__}; "
            "give a bias by name, as in from_weights(w, bias=b)"
        )


def _parameter(value: Any) -> Any:
    """The array in a layer's parameter. PyTorch's must be detached, and may change later."""
    return jnp.array(jnp.from_dlpack(value.detach())) if hasattr(value, "detach") else value[...]


def _require_axes(name: str, array: ArrayLike, *axes: str) -> None:
    if np.ndim(array) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {np.shape(array)}")


def _pack(name: str, w: ArrayLike, *axes: str) -> "jsa.PackedMatrix":
    _require_axes(name, w, *axes)
    is_traced = isinstance(w, jax.core.Tracer)
    return jsa.pack(w, capacity=math.prod(np.shape(w)[-2:]) if is_traced else None)
