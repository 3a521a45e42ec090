"""`BlocksparseTransformer` of openai/blocksparse. Results keep their input's dtype."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_sparse_attn as jsa

__all__ = ["BlocksparseTransformer"]

_BLOCK_SIZES = (8, 16, 32, 64)


class BlocksparseTransformer:
    """The products and softmaxes of one block layout.

    Dense arrays are `[batch, length, heads * state]`, and sparse ones
    `[batch, heads, blocks, block_size, block_size]`.

    Args:
      layout: `[Qb, Kb]`, `[1, Qb, Kb]` or `[heads, Qb, Kb]`; nonzero keeps a block.
      block_size: 8, 16, 32 or 64.
      heads: needed unless the layout gives it.
      mask_callback: `(blk_shape, head_idx, qry_idx, key_idx, blk_idx)`, in blocks, to bool
        `[block_size, block_size]`; True keeps. Only `masked_softmax` applies it.

    Attributes:
      blocks: the number of blocks of each head. Heads with fewer are padded at the end.
    """

    def __init__(
        self,
        layout: ArrayLike,
        block_size: int = 64,
        heads: int | None = None,
        mask_callback: Callable[..., Any] | None = None,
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
        self.block_size, self.heads = block_size, heads or len(kept)
        self._coords = [np.argwhere(matrix) for matrix in kept]
        self.blocks = max(map(len, self._coords))
        self._pattern = jsa.BlockPattern.from_layout(kept, block_size)
        self._mask = None if mask_callback is None else self._ask(mask_callback)

    def block_coord(self, block: int, head: int = 0) -> tuple[int, int]:
        """A block's (query block, key block)."""
        query, key = self._coords[head if len(self._coords) > 1 else 0][block]
        return int(query), int(key)

    def query_key_op(self, q: ArrayLike, k: ArrayLike) -> jax.Array:
        """The layout's blocks of `q @ k.T`, neither scaled nor masked."""
        return jsa.sddmm(self._split(q), self._split(k), self._pattern, precision="highest")

    def softmax(self, x: ArrayLike, scale: ArrayLike = 1.0) -> jax.Array:
        """Over all stored blocks of a row."""
        return jsa.softmax(x, self._pattern, scale=scale)

    def masked_softmax(
        self, x: ArrayLike, scale: ArrayLike = 1.0, autoregress_at_key: ArrayLike | None = None
    ) -> jax.Array:
        """Over the pairs that the callback keeps.

        With `autoregress_at_key` as a, which may be traced, only those with `k < a or k <= q`.
        """
        kept: Any = np.True_ if self._mask is None else self._mask
        if autoregress_at_key is not None:
            rows, columns = self._pattern.coords()
            kept = ((columns < autoregress_at_key) | (columns <= rows)) & kept
        if np.shape(x)[-3:] != (self.blocks, self.block_size, self.block_size):
            return self.softmax(x, scale)  # which says what is wrong
        x = jnp.asarray(x)
        return self.softmax(jnp.where(jnp.broadcast_to(kept, x.shape), x, -jnp.inf), scale)

    def weight_value_op(self, w: ArrayLike, v: ArrayLike) -> jax.Array:
        """Sparse times dense."""
        return self._join(jsa.spmm(w, self._split(v), self._pattern, precision="highest"))

    def tn_op(self, w: ArrayLike, x: ArrayLike) -> jax.Array:
        """Sparse, transposed, times dense."""
        product = jsa.spmm(w, self._split(x), self._pattern, transpose=True, precision="highest")
        return self._join(product)

    nt_op = query_key_op
    nn_op = weight_value_op

    def _ask(self, callback: Callable[..., Any]) -> np.ndarray:
        shape = self.block_size, self.block_size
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
