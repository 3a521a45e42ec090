"""PackedMatrix, and packing."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._inputs import MAX_LENGTH, checked_array, integer
from .._patterns.export import register_for_export
from .._plans.arrays import array_module, for_each_matrix
from .._plans.bitmap import Bitmap, places_of

DTYPES = ("bfloat16", "float16", "float32")
_LARGEST_INT8 = 127


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class PackedMatrix:
    """Matrices `[..., N, K]`, as a bit for each entry and the nonzeros. Make one with `pack`.

    It is a pytree. Differentiate with respect to it with `allow_int=True`, or through
    `with_nonzeros`.

    Attributes:
      nonzeros: `[..., capacity]`, in row-major order and then padding; int8 if it is quantised.
      scales: float32 `[..., N]`, each row's factor, if it is quantised. Otherwise None.
    """

    nonzeros: jax.Array
    scales: jax.Array | None
    _bitmap: Bitmap
    _dtype: str = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., N, K)`."""
        return *self._bitmap.batch_shape, *self._bitmap.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the matrix that was packed."""
        return jnp.dtype(self._dtype)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def with_nonzeros(self, nonzeros: ArrayLike) -> "PackedMatrix":
        """Other values `[..., capacity]` in the same places, in the dtype of `self.nonzeros`."""
        values = checked_array("nonzeros", nonzeros)
        if values.shape != self.nonzeros.shape:
            raise ValueError(f"nonzeros must have shape {self.nonzeros.shape}, got {values.shape}")
        if self.scales is not None and values.dtype != np.int8:
            raise TypeError(f"a quantised matrix's nonzeros must be int8, got {values.dtype}")
        return replace(self, nonzeros=values.astype(self.nonzeros.dtype))

    def unpack(self) -> jax.Array:
        """The dense matrices `[..., N, K]`."""
        dense: jax.Array = _unpack(self)
        return dense

    def __repr__(self) -> str:
        # Transforms also build one around leaves that are not arrays.
        if not all(hasattr(x, "shape") for x in jax.tree.leaves(self) or [None]):
            return f"PackedMatrix(dtype={self._dtype})"
        quantize = "" if self.scales is None else ", quantize='int8'"
        return (
            f"PackedMatrix(shape={self.shape}, dtype={self._dtype}{quantize}, "
            f"capacity={self.nonzeros.shape[-1]})"
        )


register_for_export(Bitmap)
register_for_export(PackedMatrix)


def pack(w: ArrayLike, *, quantize: str | None = None, capacity: int | None = None) -> PackedMatrix:
    """Stores `w` without its zeros, for `packed_matmul`. -0.0 is a zero.

    Args:
      w: `[..., N, K]`, in bfloat16, float16 or float32.
      quantize: "int8" rounds each row's nonzeros to 255 steps, with one scale for the row. No
        gradient then reaches `w`.
      capacity: room for so many nonzeros in each matrix; by default, what the fullest has. A traced
        `w` needs it. Too little raises where `w` is concrete, and makes that matrix NaN where it
        is traced.
    """
    matrices = checked_matrices(w, DTYPES)
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize must be None or "int8", got {quantize!r}')
    room = None if capacity is None else integer("capacity", capacity, 0)
    if isinstance(matrices, jax.core.Tracer):
        if room is None:
            raise TypeError(
                "w is traced, so its nonzeros cannot be counted: give pack a capacity, the most "
                "that one matrix may have"
            )
        return _pack(matrices, quantize, room)

    host = np.asarray(matrices)
    needed = int(_is_nonzero(host).sum(axis=(-2, -1)).max(initial=0))
    if room is not None and room < needed:
        raise ValueError(f"a matrix of w has {needed} nonzeros, more than the capacity of {room}")
    if quantize and not np.isfinite(host).all():
        raise ValueError("w holds NaN or infinity, which int8 cannot: pack it without quantize")
    return on_device(_pack(host, quantize, needed if room is None else room))


def on_device(packed: PackedMatrix) -> PackedMatrix:
    with jax.ensure_compile_time_eval():
        moved: PackedMatrix = jax.device_put(packed)
    return moved


def checked_matrices(w: Any, dtypes: tuple[str, ...]) -> jax.Array:
    with jax.ensure_compile_time_eval():
        matrices = checked_array("w", w)
    if matrices.ndim < 2:
        raise ValueError(f"w must have shape [..., N, K], got {matrices.shape}")
    if str(matrices.dtype) not in dtypes:
        raise TypeError(
            f"w must have a dtype among {dtypes}, got {matrices.dtype}; cast with .astype"
        )
    if math.prod(matrices.shape[-2:]) > MAX_LENGTH:
        raise ValueError(f"w has shape {matrices.shape}: past {MAX_LENGTH} entries in a matrix")
    return matrices


def magnitudes(w: Any) -> Any:
    """Integers in the order of `abs(w)`, with NaN last. Comparing floats would flush denormals."""
    kind = np.dtype(f"int{8 * w.dtype.itemsize}")
    return w.view(kind) & kind.type(np.iinfo(kind).max)


def _is_nonzero(w: Any) -> Any:
    return magnitudes(w) != 0


def _pack(w: Any, quantize: str | None, capacity: int) -> PackedMatrix:
    xp, capacity = array_module(w), max(capacity, 1)
    kept, (values, scales) = _is_nonzero(w), _quantized(w) if quantize else (w, None)
    flat = (*w.shape[:-2], math.prod(w.shape[-2:]))

    def on_host(values: Any, kept: Any) -> Any:
        chosen = values[kept != 0]
        return np.concatenate([chosen, np.zeros(capacity - len(chosen), chosen.dtype)])

    def traced(values: Any, kept: Any) -> Any:
        places = jnp.where(kept, kept.cumsum(dtype=np.int32) - 1, capacity)
        return jnp.zeros(capacity, values.dtype).at[places].set(values, mode="drop")

    compact = on_host if xp is np else traced
    nonzeros = for_each_matrix(compact, values.reshape(flat), kept.reshape(flat))
    if xp is jnp:
        overflows = kept.sum(axis=(-2, -1))[..., None] > capacity
        if scales is None:
            nonzeros = jnp.where(overflows, jnp.nan, nonzeros)
        else:
            scales = jnp.where(overflows, jnp.nan, scales)
        kept &= (kept.reshape(flat).cumsum(axis=-1) <= capacity).reshape(w.shape)
    return PackedMatrix(nonzeros, scales, Bitmap.of(kept), str(w.dtype))


def _quantized(w: Any) -> tuple[Any, Any]:
    xp = array_module(w)
    wide = (w if xp is np else jax.lax.stop_gradient(w)).astype(np.float32)
    scales = abs(wide).max(axis=-1, initial=0) / np.float32(_LARGEST_INT8)
    steps = xp.round(wide / xp.where(scales > 0, scales, np.float32(1))[..., None])
    return steps.clip(-_LARGEST_INT8, _LARGEST_INT8).astype(np.int8), scales


@jax.jit
def _unpack(packed: PackedMatrix) -> jax.Array:
    if len(packed.shape) > 2:
        return jax.vmap(_unpack)(packed)
    bitmap = jax.lax.optimization_barrier(packed._bitmap)
    if 0 in bitmap.shape:
        return jnp.zeros(bitmap.shape, packed.dtype)
    places = places_of(bitmap.words, bitmap.row_starts, bitmap.columns, len(packed.nonzeros))
    values = packed.nonzeros.at[places].get(mode="fill", fill_value=0)
    if packed.scales is not None:
        values = values.astype(np.float32) * packed.scales[:, None]
    return values.astype(packed.dtype)
