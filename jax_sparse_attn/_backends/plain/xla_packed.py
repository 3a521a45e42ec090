"""The packed product and its transposes in plain XLA. A scan expands a slab of rows at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.bitmap import Bitmap, places_of
from ..indexing import broadcasting_vmap
from ..packed_operands import PackedOptions, product_type, sampled_type, transposed_type
from ..step_operands import Operands, Result

Array = jax.Array

# Summed over all matrices of a batch.
_ENTRIES_PER_SLAB = 2**22


class _Slabs:
    """One matrix's rows. The last slab is padded with rows of zeros."""

    def __init__(self, bitmap: Bitmap, capacity: int, matrices: int) -> None:
        self._bitmap, self._capacity = bitmap, capacity
        self._count = -(-bitmap.rows // max(_ENTRIES_PER_SLAB // matrices // bitmap.columns, 1))
        self._height = -(-bitmap.rows // self._count)

    def split(self, by_row: Array) -> Array:
        padding = [(0, self._count * self._height - len(by_row))] + [(0, 0)] * (by_row.ndim - 1)
        return jnp.pad(by_row, padding).reshape(self._count, self._height, *by_row.shape[1:])

    def scan(self, step: Callable[[Any, Array, Any], Any], start: Any, by_row: Any = None) -> Any:
        """Scans `step(carry, the slab's places, the slab's rows of by_row)` over the slabs."""

        def body(carry: Any, slab: Any) -> Any:
            words, starts, rows = slab
            return step(carry, places_of(words, starts, self._bitmap.columns, self._capacity), rows)

        arrays = self._bitmap.words[0], self._bitmap.row_starts[0], by_row
        return jax.lax.scan(body, start, jax.tree.map(self.split, arrays))


def product(options: PackedOptions, bitmap: Bitmap, operands: Operands) -> Result:
    def one_matrix(slabs: _Slabs, x: Array, nonzeros: Array) -> Array:
        def step(_: None, places: Array, __: None) -> tuple[None, Array]:
            return None, _multiply("nk,mk->nm", _expand(nonzeros, places), x)

        sums: Array = slabs.scan(step, None)[1]
        return sums.reshape(-1, len(x))[: bitmap.rows].T

    return _for_each_matrix(one_matrix, product_type, options, bitmap, operands)


def transposed(options: PackedOptions, bitmap: Bitmap, operands: Operands) -> Result:
    def one_matrix(slabs: _Slabs, d_result: Array, nonzeros: Array) -> Array:
        def step(sums: Array, places: Array, rows: Array) -> tuple[Array, None]:
            return sums + _multiply("nm,nk->mk", rows, _expand(nonzeros, places)), None

        zeros = jnp.zeros_like(d_result, np.float32, (len(d_result), bitmap.columns))
        sums: Array = slabs.scan(step, zeros, d_result.T)[0]
        return sums

    return _for_each_matrix(one_matrix, transposed_type, options, bitmap, operands)


def sampled(options: PackedOptions, bitmap: Bitmap, operands: Operands) -> Result:
    def one_matrix(slabs: _Slabs, d_result: Array, x: Array) -> Array:
        def step(values: Array, places: Array, rows: Array) -> tuple[Array, None]:
            return values.at[places].set(_multiply("nm,mk->nk", rows, x), mode="drop"), None

        values: Array = slabs.scan(
            step, jnp.zeros_like(x, np.float32, options.capacity), d_result.T
        )[0]
        return values[None]

    return _for_each_matrix(one_matrix, sampled_type, options, bitmap, operands)


def _expand(nonzeros: Array, places: Array) -> Array:
    return nonzeros[0].at[places].get(mode="fill", fill_value=0)


def _multiply(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=np.float32)


def _for_each_matrix(
    one_matrix: Callable[..., Array],
    result_type: Callable[..., Result],
    options: PackedOptions,
    bitmap: Bitmap,
    operands: Operands,
) -> Result:
    like = result_type(options, bitmap, operands).array
    batch = like.shape[:-2]

    def run(bitmap: Bitmap, operands: Operands) -> Array:
        return one_matrix(_Slabs(bitmap, options.capacity, math.prod(batch)), *operands)

    # The barrier keeps XLA from expanding a constant matrix while it compiles.
    result = broadcasting_vmap(run, batch, jax.lax.optimization_barrier(bitmap), operands)
    return Result(result.astype(like.dtype))
