"""The public product with a packed matrix."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._backends.packed_operands import PackedOptions
from .._frontend.arguments import checked_backend
from .._inputs import checked_array
from .._plans.tiles import reshape_leading
from .._primitives.bilinear import apply
from .._primitives.packed import product
from .matrix import DTYPES, PackedMatrix


def packed_matmul(x: ArrayLike, packed: PackedMatrix, *, backend: str | None = None) -> jax.Array:
    """`x @ packed.unpack().mT`, summed in float32, without ever forming the dense matrix.

    As in `jnp.matmul`, leading axes broadcast and dtypes are promoted. The last leading axis of
    `x` may also be a multiple of the matrix's: each matrix then serves a group of heads.

    Args:
      x: `[..., M, K]`, or `[K]`.
      packed: from `pack`, of shape `[..., N, K]`.
      backend: None for the compiled kernels, or "xla" for plain XLA.

    Returns:
      `[..., M, N]`, or `[..., N]`.
    """
    x = checked_array("x", x)
    if not isinstance(packed, PackedMatrix):
        raise TypeError(f"packed must be a PackedMatrix from pack, got {type(packed).__name__}")
    if x.shape[-1:] != packed.shape[-1:]:
        raise ValueError(
            f"x must have shape [..., M, {packed.shape[-1]}] for a packed matrix [..., N, K] of "
            f"{packed.shape}, got {x.shape}. A Flax kernel is [K, N]: pack its transpose"
        )
    dtype = jnp.result_type(x, packed.dtype)
    if str(dtype) not in DTYPES:
        raise TypeError(f"x must have a dtype among {DTYPES}, got {x.dtype}; cast with .astype")
    options = PackedOptions(backend=checked_backend(backend), capacity=packed.nonzeros.shape[-1])
    if x.ndim == 1:
        return _multiply(options, x[None].astype(dtype), packed)[..., 0, :]
    return _multiply(options, x.astype(dtype), packed)


@partial(jax.jit, static_argnums=0)
def _multiply(options: PackedOptions, x: jax.Array, packed: PackedMatrix) -> jax.Array:
    rank = max(x.ndim, len(packed.shape)) - 2
    own, theirs = ((1,) * (rank + 2 - len(s)) + s[:-2] for s in (x.shape, packed.shape))
    # Along the last axes that share one matrix, all vectors form one product, which reads it once.
    kept = max((axis + 1 for axis in range(rank) if theirs[axis] != 1), default=0)
    batch, shared = list(own[:kept]), (*own[kept:], x.shape[-2])
    group = 1
    if rank and kept == rank and 0 < theirs[-1] < own[-1] and own[-1] % theirs[-1] == 0:
        batch[-1], group = theirs[-1], own[-1] // theirs[-1]
    try:
        leading = np.broadcast_shapes(tuple(batch), theirs[:kept])
    except ValueError:
        raise ValueError(
            f"the leading axes of x {x.shape} and packed {packed.shape} must broadcast; the last "
            "of x's may also be a multiple of packed's"
        ) from None

    matrix = reshape_leading(packed, len(packed.shape) - 2, (*theirs[:kept], 1))
    vectors = x.reshape(*batch, group * math.prod(shared), x.shape[-1])
    result = apply(product, options, matrix._bitmap, vectors, matrix.nonzeros)
    if matrix.scales is not None:
        result = (result * matrix.scales).astype(x.dtype)
    heads = (*leading[:-1], leading[-1] * group) if leading else ()
    return result.reshape(*heads, *shared, packed.shape[-2])
