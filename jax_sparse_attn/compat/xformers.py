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
    pattern = jsa.CSRPattern(row_offsets, column_indices, shape, dynamic=True)
    return jsa.sddmm(a, b, pattern, precision="highest")


csr_sddmm = sddmm_sputnik


def coo_sddmm(
    a: ArrayLike, b: ArrayLike, row_indices: object, row_coo: ArrayLike, column_indices: ArrayLike
) -> jax.Array:
    """`sddmm_sputnik` with each entry's row in place of the offsets."""
    shape = _rows("a", a), _rows("b", b)
    pattern = jsa.CSRPattern.from_coo(row_coo, column_indices, shape, dynamic=True)
    return jsa.sddmm(a, b, pattern, precision="highest")


def csr_to_coo(
    m: int, n: int, row_offsets: ArrayLike, column_indices: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """`(row_coo, column_indices)` of an m by n matrix."""
    return jsa.CSRPattern(row_offsets, column_indices, (m, n), dynamic=True).coords()


def spmm_sputnik(
    b: ArrayLike,
    row_indices: object,
    values: ArrayLike,
    row_offsets: ArrayLike,
    column_indices: ArrayLike,
    m: int,
) -> jax.Array:
    """The m-row sparse matrices of `values` `[B, nnz]` times b `[B, N, K]`: `[B, m, K]`."""
    pattern = jsa.CSRPattern(row_offsets, column_indices, (m, _rows("b", b)), dynamic=True)
    return jsa.spmm(values, b, pattern, precision="highest")


@jax.tree_util.register_pytree_node_class
@dataclass(init=False, eq=False)
class SparseCS:
    """A batch of CSR matrices with one structure. It is a pytree.

    Args:
      matrix: concrete `[M, N]` or `[B, M, N]`, bool or float. An entry is stored where any matrix
        of the batch is nonzero.
      device: a JAX device to put it on.

    Attributes:
      values: `[B, nnz]`, with B = 1 for `[M, N]`; float32 ones for a bool matrix.
    """

    values: jax.Array
    _pattern: "jsa.CSRPattern"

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
        self.values, self._pattern = jax.device_put((values, pattern), device)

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
        """Over each row's stored entries."""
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

    def _with(self, values: jax.Array) -> "SparseCS":
        return self.tree_unflatten(None, (values, self._pattern))


def _rows(name: str, matrices: ArrayLike) -> int:
    if np.ndim(matrices) < 2:
        raise ValueError(f"{name} must be [B, rows, K], got {np.shape(matrices)}")
    return np.shape(matrices)[-2]
