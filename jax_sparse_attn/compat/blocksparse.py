"""`BlocksparseTransformer` of openai/blocksparse. Results keep their input's dtype."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jax_sparse_attn as jsa

__all__ = ["BlocksparseTransformer"]

_BLOCK_SIZES = (8, 16, 32, 64)


class BlocksparseTransformer:
    """The products and softmaxes of one block layout.

    Dense arrays are `[batch, length, heads * state]`, and sparse ones
    `[batch, heads, blocks, block_size, block_size]`. A product's `name` is a `jax.named_scope`,
    and its `bench` is ignored. A softmax's `dtype` is that of its result.

    Args:
      layout: `[Qb, Kb]`, `[1, Qb, Kb]` or `[heads, Qb, Kb]`; nonzero keeps a block.
      block_size: 8, 16, 32 or 64.
      heads: needed unless the layout gives it.
      mask_callback: `(blk_shape, head_idx, qry_idx, key_idx, blk_idx)`, in blocks, to bool
        `[block_size, block_size]`; True keeps. Only `masked_softmax` applies it.
      name: a `jax.named_scope` around every operation.

    Attributes:
      blocks: the number of blocks of each head. Heads with fewer are padded at the end.
      heads: the number of heads.
      blk_size, blk_shape: `block_size`, and `(block_size, block_size)`.
    """

    def __init__(
        self,
        layout: ArrayLike,
        block_size: int = 64,
        heads: int | None = None,
        mask_callback: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        kept = np.asarray(layout) != 0
        if block_size not in _BLOCK_SIZES:
            raise ValueError(f"block_size must be one of {_BLOCK_SIZES}, got {block_size!r}")
        if kept.ndim == 2 and heads is None:
            raise ValueError("a layout of shape [Qb, Kb] does not give the heads: pass heads=")
        kept = kept[None] if kept.ndim == 2 else kept
        if kept.ndim != 3 or len(kept) not in (1, heads or len(kept)):
            raise ValueError(
                f"layout must be [Qb, Kb], [1, Qb, Kb] or [heads, Qb, Kb] with heads={heads}, "
                f"got {kept.shape}"
            )
        self.name, self.heads = name, heads or len(kept)
        self.blk_size, self.blk_shape = block_size, (block_size, block_size)
        self._coords = [np.argwhere(matrix) for matrix in kept]
        self.blocks = max(map(len, self._coords))
        self._pattern = jsa.BlockPattern.from_layout(kept, block_size)
        self._mask = None if mask_callback is None else self._ask(mask_callback)

    def block_coord(self, block: int, head: int = 0) -> tuple[int, int]:
        """A block's (query block, key block)."""
        query, key = self._coords[head if len(self._coords) > 1 else 0][block]
        return int(query), int(key)

    def nt_op(
        self, a: ArrayLike, b: ArrayLike, name: str | None = None, bench: int = 0
    ) -> jax.Array:
        """The layout's blocks of `a @ b.T`, neither scaled nor masked."""
        with self._scope(name):
            return jsa.sddmm(self._split(a), self._split(b), self._pattern, precision="highest")

    def nn_op(
        self, a: ArrayLike, b: ArrayLike, name: str | None = None, bench: int = 0
    ) -> jax.Array:
        """Sparse times dense."""
        with self._scope(name):
            return self._join(jsa.spmm(a, self._split(b), self._pattern, precision="highest"))

    def tn_op(
        self, a: ArrayLike, b: ArrayLike, name: str | None = None, bench: int = 0
    ) -> jax.Array:
        """Sparse, transposed, times dense."""
        with self._scope(name):
            return self._join(
                jsa.spmm(a, self._split(b), self._pattern, transpose=True, precision="highest")
            )

    def query_key_op(
        self, q: ArrayLike, k: ArrayLike, name: str | None = None, bench: int = 0
    ) -> jax.Array:
        """`nt_op`, for the scores."""
        return self.nt_op(q, k, name)

    def weight_value_op(
        self, w: ArrayLike, v: ArrayLike, name: str | None = None, bench: int = 0
    ) -> jax.Array:
        """`nn_op`, for the output."""
        return self.nn_op(w, v, name)

    def softmax(
        self, x: ArrayLike, scale: ArrayLike = 1.0, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """The softmax over all stored blocks of a row."""
        with self._scope():
            if dtype is None:
                return jsa.softmax(x, self._pattern, scale=scale)
            if not jnp.issubdtype(dtype, jnp.floating):
                raise TypeError(f"dtype must be a floating dtype or None, got {dtype!r}")
            # Widened first, so that the result is not rounded to the input's dtype on the way.
            wide = jnp.asarray(x).astype(jnp.result_type(x, dtype))
            return jsa.softmax(wide, self._pattern, scale=scale).astype(dtype)

    def masked_softmax(
        self,
        x: ArrayLike,
        scale: ArrayLike = 1.0,
        autoregress_at_key: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """The softmax over the pairs that the callback keeps.

        With `autoregress_at_key` as a, which may be traced, only those with `k < a or k <= q`.
        """
        kept: Any = np.True_ if self._mask is None else self._mask
        if autoregress_at_key is not None:
            rows, columns = self._pattern.coords()
            kept = ((columns < autoregress_at_key) | (columns <= rows)) & kept
        if np.shape(x)[-3:] != (self.blocks, *self.blk_shape):
            return self.softmax(x, scale)  # raises, and says what is wrong
        x = jnp.asarray(x)
        with self._scope():
            masked = jnp.where(jnp.broadcast_to(kept, x.shape), x, -jnp.inf)
        return self.softmax(masked, scale, dtype)

    def _scope(self, name: str | None = None) -> AbstractContextManager[Any]:
        path = "/".join(filter(None, (self.name, name)))
        return jax.named_scope(path) if path else nullcontext()

    def _ask(self, callback: Callable[..., Any]) -> np.ndarray:
        shape = self.blk_shape
        mask = np.zeros((len(self._coords), self.blocks, *shape), bool)
        for head, coords in enumerate(self._coords):
            for block, (query, key) in enumerate(coords.tolist()):
                answer = np.asarray(callback(shape, head, query, key, block))
                if answer.shape != shape:
                    raise ValueError(f"mask_callback must return {shape}, got {answer.shape}")
                mask[head, block] = answer
        return mask

    def _split(self, dense: ArrayLike) -> jax.Array:
        x = jnp.asarray(dense)
        if x.ndim != 3 or x.shape[-1] % self.heads:
            raise ValueError(
                f"expected [batch, length, heads * state] with {self.heads} heads, got {x.shape}"
            )
        return x.reshape(*x.shape[:2], self.heads, x.shape[-1] // self.heads).swapaxes(1, 2)

    @staticmethod
    def _join(x: jax.Array) -> jax.Array:
        batch, heads, length, state = x.shape
        return x.swapaxes(1, 2).reshape(batch, length, heads * state)
