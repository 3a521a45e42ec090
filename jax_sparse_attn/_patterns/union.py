"""What `a | b` makes of patterns."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from .._inputs import Shape
from ..masks import Mask


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PatternUnion:
    """Keeps each pair that any of its sides keeps, once. It is a pytree, with no value layout."""

    _patterns: tuple[Any, ...]  # none of which lists a pair twice
    _mask: Mask | None = field(default=None, metadata={"static": True})

    def __or__(self, other: Any) -> "PatternUnion":
        if isinstance(other, Mask):
            return PatternUnion(self._patterns, other if self._mask is None else self._mask | other)
        if not hasattr(other, "_as_union"):
            raise TypeError(
                f"a pattern joins only with a pattern or a Mask, got {type(other).__name__}; "
                "wrap an array in BlockPattern.from_dense, or indices in TopKPattern"
            )
        added = other._as_union()
        if added.shape != self.shape:
            raise ValueError(
                f"patterns must have one shape to be joined, got {self.shape} and {added.shape}"
            )
        joined = PatternUnion(self._patterns + added._patterns, self._mask)
        return joined if added._mask is None else joined | added._mask

    __ror__ = __or__

    def _as_union(self) -> "PatternUnion":
        return self

    @property
    def _sides(self) -> list[Any]:
        """The sides in the order they run. Each searches those before it, so the quickest lead."""

        def cost(pattern: Any) -> tuple[bool, bool, int]:
            contents = pattern._contents
            entries = contents.stored.num_entries
            return pattern._is_grouped, contents.tiles is None or contents.rows_mask_tiles, entries

        return [*([] if self._mask is None else [self._mask]), *sorted(self._patterns, key=cost)]

    @property
    def shape(self) -> Shape:
        """`(T, S)`: the numbers of queries and keys."""
        shape: Shape = self._patterns[0].shape
        return shape

    def to_dense(self) -> jax.Array:
        """The kept pairs as bool `[..., T, S]`. The sides' leading axes must broadcast."""
        kept = jnp.asarray(False if self._mask is None else self._mask.to_dense(self.shape))
        for pattern in self._patterns:
            kept, own = _with_equal_ranks(kept, pattern.to_dense())
            kept |= own
        return kept

    def __repr__(self) -> str:
        return " | ".join(repr(x) for x in (*self._patterns, self._mask) if x is not None)


def sides_of(pattern: Any) -> list[Any]:
    """What runs in turn: the sides of a union, or else the pattern itself."""
    return pattern._sides if isinstance(pattern, PatternUnion) else [pattern]


def _with_equal_ranks(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.array(x, ndmin=max(y.ndim for y in arrays), copy=False) for x in arrays]
