"""Turns the host values that users pass into clean ones, or says what is wrong with them."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, int]

# Positions are int32 in plans and kernels, with room to round up to a whole block.
MAX_LENGTH = 2**31 - 1024
_POWERS_OF_TWO = tuple(2**n for n in range(14))


def is_traced(*values: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values, _is_list_of_numbers))


def _is_list_of_numbers(value: Any) -> bool:
    """Spares a long Python list from being flattened."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def refuse_traced(name: str, value: Any, instead: str) -> None:
    if is_traced(value):
        raise TypeError(
            f"{name} is traced, but it is planned on the host. Make it from Python or NumPy "
            f"values; or, if it must change under jit, {instead}"
        )


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; pass a Python int (under jit, make it static)")
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def checked_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None


def concrete_array(name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{name} is traced, but it is planned on the host: build the mask or pattern "
            "outside jit, or from NumPy arrays, and pass it in"
        ) from None
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not (array.dtype == bool or jax.dtypes.issubdtype(array.dtype, np.number)):
        raise TypeError(
            f"{name} must be a dense array of numbers, got {type(value).__name__} "
            f"with dtype {array.dtype}"
        )
    return array


def integer_array(name: str, value: Any) -> NDArray[np.integer[Any]]:
    array = concrete_array(name, value)
    if array.size == 0:  # NumPy makes an empty list float64.
        return array.astype(np.int64)
    if isinstance(value, (list, tuple)) and array.dtype == float and array.max() >= 2**63:
        exact = np.array(value, object)  # NumPy also makes floats of small ints beside uint64s.
        if all(isinstance(x, int) and x >= 0 for x in exact.flat):
            return exact.astype(np.uint64)
    if not np.issubdtype(array.dtype, np.integer):
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    return array


def flag_matrices(name: str, value: Any) -> NDArray[np.bool_]:
    """`value` as bool `[..., rows, columns]`: nonzero keeps."""
    array = concrete_array(name, value)
    if array.ndim < 2:
        raise ValueError(f"{name} must have shape [..., rows, columns], got {array.shape}")
    refuse_additive(name, array)
    return array.astype(bool, copy=False)


def additive_drops(array: Any) -> Any:
    """The entries that `array` drops if it is an additive mask; none if it is not one.

    Such a mask has very negative entries, -100 at the mildest, that dwarf all its others. Ordinary
    signed weights have no such gap. `array` is NumPy's or traced.
    """
    xp = np if isinstance(array, np.ndarray) else jnp
    values = array if array.dtype == np.float64 else array.astype(np.float32)
    lowest = xp.min(values, initial=0, where=values < 0)
    dropped = values <= lowest / 10
    others = xp.max(abs(values), initial=0, where=~dropped & xp.isfinite(values))
    return dropped & (lowest <= -100) & (others <= lowest / -1000)


def refuse_additive(name: str, array: NDArray[Any]) -> None:
    if array.dtype.kind not in "buc" and (array <= -100).any() and additive_drops(array).any():
        raise ValueError(
            f"{name} looks like an additive mask, with entries of {array[array < 0].min()}, but "
            "here nonzero keeps. Write x == 0 to keep its zeros or x != 0 to keep the rest, or "
            "give it to attention as bias="
        )


def matrix_shape(value: Any) -> Shape:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"shape must be (queries, keys), got {value!r}")
    shape = integer("shape[0]", value[0], 0), integer("shape[1]", value[1], 0)
    if max(shape) > MAX_LENGTH:
        raise ValueError(f"shape {shape} is past the limit of {MAX_LENGTH} tokens")
    return shape


def block_shape(value: Any) -> Shape:
    sides = [value, value] if np.ndim(value) == 0 else list(value)
    sides = [integer("block_size", side) for side in sides]
    if len(sides) != 2 or not is_block_size(*sides):
        raise ValueError(
            "block_size must be an int or (bq, bk), each a power of two from 8 to 8192, or (1, bk) "
            f"with bk a power of two up to 8192, got {value!r}"
        )
    return sides[0], sides[1]


def is_block_size(height: int, width: int) -> bool:
    return {height, width} <= {*_POWERS_OF_TWO} and (height == 1 or min(height, width) >= 8)


def block_grid(shape: Shape, block_size: Shape) -> Shape:
    """How many blocks cover `shape`, along each axis."""
    return -(-shape[0] // block_size[0]), -(-shape[1] // block_size[1])
