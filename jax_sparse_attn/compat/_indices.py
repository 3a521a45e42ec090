"""Checks concrete indices. Out of range, one is an error in the originals, but padding here."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa
from jax_sparse_attn._inputs import integer_array, is_traced
from jax_sparse_attn._patterns.indices import require_in_range


def check_indices(name: str, indices: Any, count: int, what: str) -> None:
    if not is_traced(indices):
        require_in_range(name, integer_array(name, indices), count, what)


def csr_pattern(offsets: ArrayLike, columns: ArrayLike, shape: tuple[int, int]) -> "jsa.CSRPattern":
    """A dynamic CSRPattern. Columns past a matrix's last offset may hold anything."""
    pattern = jsa.CSRPattern(offsets, columns, shape, dynamic=True)
    if not is_traced(offsets, columns):
        covered = np.arange(pattern.nnz) < np.asarray(offsets)[..., -1:]
        check_indices(
            "indices", np.where(covered, np.asarray(columns, np.int64), -1), shape[1], "keys"
        )
    return pattern
