"""Patterns in compressed sparse rows."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._inputs import MAX_LENGTH, Shape, flag_matrices, is_traced, matrix_shape, refuse_traced
from .._plans.engines import plan_entries
from .._plans.rows import RowLists, compress, dynamic_rows, from_row_major, plan_rows
from .._plans.tile_blocks import touched_blocks
from .._plans.tiles import plan_tiles
from .._progress import announced
from ..masks import Mask
from .indices import broadcast_leading, first_true, in_range, index_array, saturate
from .pattern import Pattern, checked_mask


class CSRPattern(Pattern):
    """Any set of pairs, such as a graph's edges. A repeated pair counts each time.

    The value layout is `[..., nnz]`, in the order in which the entries were given. In `attention`,
    leading axes that could be either examples or heads raise: write `[B, 1, nnz]` or `[1, N, nnz]`.

    Args:
      indptr: ints `[..., T + 1]`: query i has the entries `indptr[i]` to `indptr[i + 1]`. Entries
        past the last are padding.
      indices: ints `[..., nnz]`: each entry's key, in any order; -1 is padding. Any other index out
        of range raises unless the pattern is dynamic, where it is padding.
      shape: `(T, S)`.
      dynamic: plan on the device, as for traced arrays. The leaves then depend on shapes alone, so
        that patterns can be stacked and new contents never recompile.
    """

    @announced("planning a CSRPattern")
    def __init__(
        self, indptr: ArrayLike, indices: ArrayLike, shape: Shape, *, dynamic: bool = False
    ) -> None:
        shape, dynamic = matrix_shape(shape), dynamic or is_traced(indptr, indices)
        offsets, keys = broadcast_leading(
            indptr=(index_array("indptr", indptr, ("T + 1",)), 1),
            indices=(index_array("indices", indices, ("nnz",)), 1),
        )
        offsets = _checked_offsets(offsets, shape[0], keys.shape[-1])
        if is_traced(offsets, keys) or (offsets[..., -1] == keys.shape[-1]).all():
            keys = in_range("indices", keys, shape[1], "keys", dynamic)
        else:
            covered = np.arange(keys.shape[-1]) < offsets[..., -1:]
            keys = np.where(covered, keys, np.zeros_like(keys))
            keys = in_range("indices", keys, shape[1], "keys", dynamic)
            keys = np.where(covered, keys, np.int32(-1))
        self._store_lists(RowLists(offsets, keys), shape, dynamic, keys.ndim > 1)

    def _store_lists(
        self, lists: RowLists, shape: Shape, dynamic: bool = False, unclear_axes: bool = False
    ) -> Self:
        if dynamic:
            return self._store(dynamic_rows(lists, shape), unclear_axes=True)  # It may be stacked.
        stored = plan_rows(lists, shape)
        return self._store(stored, plan_entries(stored), unclear_axes=unclear_axes)

    @staticmethod
    @announced("planning a CSRPattern")
    def from_coo(
        rows: ArrayLike, cols: ArrayLike, shape: Shape, *, dynamic: bool = False
    ) -> "CSRPattern":
        """The pairs `(rows[..., e], cols[..., e])`, in any order; -1 in either is padding.

        Row is query and column is key. Values follow this order, not that of `indices`.
        """
        shape, dynamic = matrix_shape(shape), dynamic or is_traced(rows, cols)
        queries, keys = broadcast_leading(
            rows=(index_array("rows", rows, ("nnz",)), 1),
            cols=(index_array("cols", cols, ("nnz",)), 1),
        )
        if queries.shape != keys.shape:
            raise ValueError(f"rows and cols must be equally long: {queries.shape}, {keys.shape}")
        queries = in_range("rows", queries, shape[0], "queries", dynamic)
        lists = compress(queries, in_range("cols", keys, shape[1], "keys", dynamic), shape[0])
        return object.__new__(CSRPattern)._store_lists(lists, shape, dynamic, keys.ndim > 1)

    @staticmethod
    @announced("planning a CSRPattern")
    def from_dense(array: ArrayLike) -> "CSRPattern":
        """The pairs where the concrete `array` `[..., T, S]` is nonzero, in row-major order."""
        refuse_traced("array", array, "give it to attention as mask=")
        kept = flag_matrices("array", array)
        if (entries := np.count_nonzero(kept, axis=(-2, -1)).max(initial=0)) > MAX_LENGTH:
            raise ValueError(f"array has {entries} nonzeros: past {MAX_LENGTH} entries in a matrix")
        pairs = [np.argwhere(kept[index]) for index in np.ndindex(kept.shape[:-2])]
        shape = matrix_shape(kept.shape[-2:])
        lists = from_row_major(pairs, kept.shape[:-2], shape[0])
        return object.__new__(CSRPattern)._store_lists(lists, shape)

    @staticmethod
    @announced("planning a CSRPattern")
    def from_mask(mask: Mask, shape: Shape) -> "CSRPattern":
        """The pairs that `mask` keeps in `shape = (T, S)`, in row-major order."""
        shape = matrix_shape(shape)
        plan = plan_tiles(checked_mask(mask), shape)
        pairs = [touched_blocks(lists, shape, (1, 1)) for lists in plan.matrices()]
        lists = from_row_major(pairs, plan.batch_shape, shape[0])
        return object.__new__(CSRPattern)._store_lists(lists, shape)

    @staticmethod
    @announced("planning a CSRPattern")
    def from_sparse(m: Any) -> "CSRPattern":
        """The stored entries, zeros included, of a SciPy matrix or a JAX BCOO or BCSR array.

        Their order is the stored one for CSR, COO, BCSR and BCOO, and otherwise `m.tocsr()`'s.
        """
        if hasattr(m, "n_sparse"):
            return _from_jax_sparse(m)
        if not hasattr(m, "tocsr"):
            raise TypeError(
                f"m must be a SciPy sparse matrix, a BCOO or a BCSR, got {type(m).__name__}; "
                "for a dense array, use CSRPattern.from_dense"
            )
        shape = matrix_shape(m.shape)
        if m.format == "coo":
            return CSRPattern.from_coo(m.row, m.col, shape)
        compressed = m.tocsr()
        return CSRPattern(compressed.indptr, compressed.indices, shape)

    @property
    def indptr(self) -> jax.Array:
        """int32 `[..., T + 1]`: each query's range of `indices`."""
        return jnp.asarray(self._stored.by_query.offsets)

    @property
    def indices(self) -> jax.Array:
        """int32 `[..., nnz]`: the keys, query by query, with -1 for padding.

        After `from_coo` this is not the order of the values: `coords()` gives that.
        """
        return jnp.asarray(self._stored.by_query.indices)

    @property
    def nnz(self) -> int:
        """The length of the value layout, padding included."""
        return self._stored.num_entries

    @property
    def _value_layout(self) -> tuple[int, ...]:
        return (self.nnz,)


def _checked_offsets(offsets: Any, queries: int, entries: int) -> Any:
    if offsets.shape[-1] != queries + 1:
        raise ValueError(
            f"indptr must have shape [..., T + 1] = [..., {queries + 1}], got {offsets.shape}"
        )
    if not isinstance(offsets, np.ndarray):
        return jax.lax.cummax(jnp.clip(saturate(offsets), 0, entries), axis=offsets.ndim - 1)
    wrong = offsets > entries
    wrong[..., 0] |= offsets[..., 0] != 0
    wrong[..., 1:] |= offsets[..., 1:] < offsets[..., :-1]
    if (where := first_true(wrong)) is not None:
        raise ValueError(
            f"indptr{list(where)} is {offsets[where]}, but indptr must start at 0, never fall, "
            f"and end within the {entries} indices"
        )
    return offsets.astype(np.int32)


def _from_jax_sparse(m: Any) -> CSRPattern:
    if m.n_sparse != 2 or m.n_dense:
        raise ValueError(
            f"m must have two sparse axes and no dense ones, got n_sparse={m.n_sparse} and "
            f"n_dense={m.n_dense}; make leading axes batch axes with n_batch"
        )
    shape = matrix_shape(m.shape[-2:])
    xp = jnp if is_traced(m.indices) else np

    def padded(indices: Any, count: int) -> Any:
        """These formats pad with an index past the end."""
        indices = xp.broadcast_to(xp.asarray(indices), (*m.shape[:-2], indices.shape[-1]))
        return xp.where(indices < count, saturate(indices), -1)

    if hasattr(m, "indptr"):
        return CSRPattern(m.indptr, padded(m.indices, shape[1]), shape)
    indices = xp.asarray(m.indices)
    rows, columns = (padded(indices[..., axis], shape[axis]) for axis in (0, 1))
    return CSRPattern.from_coo(rows, columns, shape)
