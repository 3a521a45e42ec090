"""The sparse operations of xformers up to 0.0.33, and Sputnik's.

One pattern serves the whole batch, and values are `[B, nnz]`. `row_indices` is an order for
balancing load, which never changes a result, and is ignored.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa
from jax_sparse_attn._inputs import checked_array, concrete_array, is_traced

from ._indices import check_indices, csr_pattern

__all__ = ["SparseCS", "coo_sddmm", "csr_sddmm", "csr_to_coo", "sddmm_sputnik", "spmm_sputnik"]


def sddmm_sputnik(
    a: ArrayLike,
    b: ArrayLike,
    row_indices: object,
    row_offsets: ArrayLike,
    column_indices: ArrayLike,
) -> jax.Array:
    """The stored entries `[B, nnz]` of `a @ b.mT`, for a `[B, M, K]` and b `[B, N, K]`."""
    shape = _rows("a", a), _rows("b", b)
    pattern = csr_pattern(row_offsets, column_indices, shape)
    return jsa.sddmm(a, b, pattern, precision="highest")


csr_sddmm = sddmm_sputnik


def coo_sddmm(
    a: ArrayLike, b: ArrayLike, row_indices: object, row_coo: ArrayLike, column_indices: ArrayLike
) -> jax.Array:
    """`sddmm_sputnik` with each entry's row in place of the offsets."""
    shape = _rows("a", a), _rows("b", b)
    check_indices("row_coo", row_coo, shape[0], "rows")
    check_indices("column_indices", column_indices, shape[1], "columns")
    pattern = jsa.CSRPattern.from_coo(row_coo, column_indices, shape, dynamic=True)
    return jsa.sddmm(a, b, pattern, precision="highest")


def csr_to_coo(
    m: int, n: int, row_offsets: ArrayLike, column_indices: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """`(row_coo, column_indices)` of an m by n matrix."""
    return csr_pattern(row_offsets, column_indices, (m, n)).coords()


def spmm_sputnik(
    b: ArrayLike,
    row_indices: object,
    values: ArrayLike,
    row_offsets: ArrayLike,
    column_indices: ArrayLike,
    m: int,
) -> jax.Array:
    """The m-row sparse matrices of `values` `[B, nnz]` times b `[B, N, K]`: `[B, m, K]`."""
    pattern = csr_pattern(row_offsets, column_indices, (m, _rows("b", b)))
    return jsa.spmm(values, b, pattern, precision="highest")


@jax.tree_util.register_pytree_node_class
@dataclass(init=False, eq=False)
class SparseCS:
    """A batch of CSR matrices with one structure. It is a pytree.

    Args:
      matrix: concrete `[M, N]` or `[B, M, N]`, bool or float. An entry is stored where any matrix
        of the batch is nonzero.
      device: where to put it, as in `to`.

    Attributes:
      values: `[B, nnz]`, with B = 1 for `[M, N]`; float32 ones for a bool matrix.
    """

    values: jax.Array
    _pattern: "jsa.CSRPattern"

    ndim = 3
    is_sparse = True
    _transp_info = None  # Callers hand it on to `wrap`.
    __array_ufunc__ = None  # Makes a NumPy number on the left of `*` defer to `__rmul__`.

    def __init__(self, matrix: ArrayLike, device: Any = None) -> None:
        dense = np.asarray(matrix)
        if dense.ndim not in (2, 3):
            raise ValueError(f"matrix must be [M, N] or [B, M, N], got {dense.shape}")
        dense = dense[None] if dense.ndim == 2 else dense
        kept = (dense != 0).any(axis=0)
        values = dense[:, kept]
        if not jnp.issubdtype(values.dtype, jnp.floating):
            values = values.astype(np.float32)
        pattern = jsa.CSRPattern.from_dense(kept)
        self.values, self._pattern = jax.device_put((values, pattern), _device(device))

    @classmethod
    def wrap(
        cls,
        shape: tuple[int, int],
        values: ArrayLike,
        row_indices: object,
        row_offsets: ArrayLike,
        column_indices: ArrayLike,
        transp_info: object,
    ) -> "SparseCS":
        """From `(M, N)`, `values` `[B, nnz]` and their compressed rows. The rest is ignored."""
        pattern = csr_pattern(row_offsets, column_indices, shape)
        stored = checked_array("values", values)
        if pattern.batch_shape or stored.shape[1:] != (pattern.nnz,):
            raise ValueError(
                "values, row_offsets and column_indices must be [B, nnz], [M + 1] and [nnz], got "
                f"{stored.shape}, {np.shape(row_offsets)} and {np.shape(column_indices)}"
            )
        return cls.tree_unflatten(None, (stored, pattern))

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        """For JAX: the values and the pattern are the children."""
        return (self.values, self._pattern), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, Any]) -> "SparseCS":
        """The inverse of `tree_flatten`."""
        matrix = object.__new__(cls)
        matrix.values, matrix._pattern = children
        return matrix

    @property
    def shape(self) -> tuple[int, int]:
        """`(M, N)`."""
        return self._pattern.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def device(self) -> Any:
        """Where the values are."""
        return self.values.device

    @property
    def row_offsets(self) -> jax.Array:
        """int32 `[M + 1]`."""
        return self._pattern.indptr

    @property
    def column_indices(self) -> jax.Array:
        """int32 `[nnz]`."""
        return self._pattern.indices

    @property
    def row_indices(self) -> jax.Array:
        """int32 `[M]`: the rows, longest first."""
        return jnp.argsort(-jnp.diff(self.row_offsets)).astype(np.int32)

    def matmul_with_mask(self, a: ArrayLike, b: ArrayLike) -> "SparseCS":
        """`a @ b` at this structure, for a `[B, M, K]` and b `[B, K, N]`."""
        transposed = jnp.matrix_transpose(jnp.asarray(b))
        return self._with(jsa.sddmm(a, transposed, self._pattern, precision="highest"))

    def softmax(self) -> "SparseCS":
        """The softmax over each row's stored entries."""
        return self._with(jsa.softmax(self.values, self._pattern))

    def spmm(self, b: ArrayLike) -> jax.Array:
        """This times b `[B, N, K]`: `[B, M, K]`."""
        return jsa.spmm(self.values, b, self._pattern, precision="highest")

    def transpose(self) -> "SparseCS":
        """The `[B, N, M]` matrices, with their values in row-major order."""
        rows, columns = self._pattern.coords()
        shape = self.shape[1], self.shape[0]
        by_column = jsa.CSRPattern.from_coo(columns, rows, shape, dynamic=True)
        pattern = jsa.CSRPattern(by_column.indptr, by_column.indices, shape, dynamic=True)
        return self.tree_unflatten(None, (self.values[:, jnp.argsort(columns)], pattern))

    def to_dense(self) -> jax.Array:
        """`[B, M, N]`."""
        return self._pattern.to_dense(self.values)

    def to(self, device: Any) -> "SparseCS":
        """A copy on a JAX device, or on one named as in `"cpu"` and `"cuda:1"`."""
        moved: SparseCS = jax.device_put(self, _device(device))
        return moved

    def logical_and(self, other: ArrayLike) -> "SparseCS":
        """The entries that the concrete `other` `[B, M, N]`, which broadcasts, also keeps.

        An entry that only some matrices of `other` keep stays stored, and is 0 in the rest.
        """
        if is_traced(self._pattern, other):
            raise TypeError(
                "logical_and changes the number of entries, so neither other nor this matrix's "
                "structure may be traced: call it outside jit"
            )
        flags = concrete_array("other", other).astype(bool)
        try:
            flags = np.broadcast_to(flags, (flags.shape[-3:-2] or (1,)) + self.shape)
            np.broadcast_shapes(flags.shape[:1], self.values.shape[:1])
        except ValueError:
            raise ValueError(
                f"other must broadcast against [B, M, N] = {(len(self.values), *self.shape)}, "
                f"got {np.shape(other)}"
            ) from None
        with jax.ensure_compile_time_eval():
            rows, columns = jax.device_get(self._pattern.coords())
        kept = flags[:, rows, columns] & (rows >= 0)
        chosen = np.flatnonzero(kept.any(axis=0))
        offsets = np.searchsorted(rows[chosen], np.arange(self.shape[0] + 1))
        pattern = jsa.CSRPattern(offsets, columns[chosen], self.shape)
        values = jnp.where(kept[:, chosen], self.values[:, chosen], 0)
        return self.tree_unflatten(None, (values, pattern))

    __and__ = logical_and

    def __mul__(self, other: ArrayLike) -> "SparseCS":
        factor = checked_array("the factor of a SparseCS", other)
        if factor.ndim:
            raise TypeError(
                f"the factor of a SparseCS must be one number, got shape {factor.shape}"
            )
        return self._with((self.values * factor).astype(self.dtype))

    __rmul__ = __mul__

    def __add__(self, other: "SparseCS") -> "SparseCS":
        """Adds matrices of one structure. A mismatch raises, or gives NaN if indices are traced."""
        if not isinstance(other, SparseCS):
            return NotImplemented
        same: Any = (self.shape, self._pattern.nnz) == (other.shape, other._pattern.nnz)
        if same and self._pattern is not other._pattern:
            with jax.ensure_compile_time_eval():
                same = jnp.array_equal(self.row_offsets, other.row_offsets)
                same &= jnp.array_equal(self.column_indices, other.column_indices)
        if not is_traced(same) and not same:
            raise ValueError(
                "only matrices with the same shape and stored entries can be added: add their "
                "to_dense(), and make a SparseCS of the sum"
            )
        return self._with(jnp.where(same, self.values + other.values, jnp.nan))

    def _with(self, values: jax.Array) -> "SparseCS":
        return self.tree_unflatten(None, (values, self._pattern))


def _device(device: Any) -> Any:
    if not isinstance(device, str):
        return device
    platform, _, number = device.partition(":")
    return jax.local_devices(backend=platform)[int(number or 0)]


def _rows(name: str, matrices: ArrayLike) -> int:
    if np.ndim(matrices) < 2:
        raise ValueError(f"{name} must be [B, rows, K], got {np.shape(matrices)}")
    return np.shape(matrices)[-2]
