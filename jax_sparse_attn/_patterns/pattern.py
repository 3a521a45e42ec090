"""What all patterns share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._inputs import Shape, integer
from .._plans.engines import Plan
from .._plans.tiles import reshape_leading
from ..masks import Mask

T = TypeVar("T")


class Pattern(ABC):
    """An immutable pytree of kept pairs, with a value layout: one place for each stored entry."""

    _plan: Plan
    _shape: Shape
    # Whether leading axes must be all of (batch, heads) or none.
    _from_index_lists: bool

    @property
    def shape(self) -> Shape:
        """`(T, S)`: the numbers of queries and keys."""
        return self._shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which broadcast against (batch, heads)."""
        return self._plan.batch_shape

    @abstractmethod
    def coords(self) -> tuple[jax.Array, jax.Array]:
        """Rows and columns, int32 `[*batch_shape, *value layout]`; -1 where nothing is kept."""

    def to_dense(self, values: ArrayLike | None = None) -> jax.Array:
        """The kept pairs as bool `[..., T, S]`, or `values` `[..., *value layout]` put in place.

        The values of a repeated pair are added.
        """
        rows, columns = self.coords()
        layout = rows.shape[len(self.batch_shape) :]
        entries = rows >= 0 if values is None else jnp.asarray(values)
        batch_shape = self._broadcast_with("values", entries, layout)
        dense = jnp.zeros(batch_shape + self.shape, entries.dtype)
        if dense.size == 0:
            return dense
        index = _batch_indices(batch_shape, len(layout))
        rows = jnp.where(rows >= 0, rows, self.shape[0])
        places = dense.at[*index, rows, columns]
        return (places.max if entries.dtype == bool else places.add)(entries, mode="drop")

    def take(self, dense: ArrayLike) -> jax.Array:
        """The entries of `dense` `[..., T, S]` in the value layout; 0 where nothing is kept."""
        matrices = jnp.asarray(dense)
        batch_shape = self._broadcast_with("dense", matrices, self.shape)
        rows, columns = self.coords()
        layout = rows.shape[len(self.batch_shape) :]
        if matrices.size == 0:
            return jnp.zeros(batch_shape + layout, matrices.dtype)
        taken = matrices[*_batch_indices(matrices.shape[:-2], len(layout)), rows, columns]
        return jnp.where(jnp.broadcast_to(rows >= 0, taken.shape), taken, jnp.zeros_like(taken))

    def reshape(self, batch_shape: int | Sequence[int]) -> Self:
        """The same matrices under other leading axes; one axis may be -1."""
        sizes = [integer("batch_shape", size, -1) for size in np.array(batch_shape, object).flat]
        try:
            target = np.empty(self.batch_shape, bool).reshape(sizes).shape
        except ValueError:
            raise ValueError(
                f"cannot reshape a pattern with batch_shape {self.batch_shape} "
                f"({math.prod(self.batch_shape)} matrices) to {batch_shape}"
            ) from None
        return reshape_leading(self, len(self.batch_shape), target)

    def _broadcast_with(
        self, name: str, array: jax.Array, trailing: tuple[int, ...]
    ) -> tuple[int, ...]:
        leading = array.shape[: max(array.ndim - len(trailing), 0)]
        message = (
            f"{name} must have shape [..., {', '.join(map(str, trailing))}] with leading axes "
            f"that broadcast against {self.batch_shape}, got {array.shape}"
        )
        if leading + trailing != array.shape:
            raise ValueError(message)
        try:
            return np.broadcast_shapes(leading, self.batch_shape)
        except ValueError:
            raise ValueError(message) from None


def _batch_indices(batch_shape: tuple[int, ...], trailing_rank: int) -> tuple[np.ndarray, ...]:
    indices = np.indices(batch_shape, np.int32, sparse=True)
    return tuple(index.reshape(index.shape + (1,) * trailing_rank) for index in indices)


def on_device(tree: T) -> T:
    """Moves NumPy leaves, so that passing a pattern into jit copies nothing."""
    with jax.ensure_compile_time_eval():
        moved: T = jax.tree.map(
            lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree
        )
    return moved


def checked_mask(mask: Any) -> Mask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a Mask from jax_sparse_attn.masks, got {type(mask).__name__}; "
            "for an array, use from_dense"
        )
    return mask
