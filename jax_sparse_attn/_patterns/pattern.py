"""What all patterns share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._inputs import Shape, integer, is_traced
from .._plans.fill import Fill, measure
from .._plans.groups import GroupedLists
from .._plans.plan import Plan
from .._plans.rows import RowPlan, entry_rows, kept_in_blocks, pairs_in_entries, without_repeats
from .._plans.shortcuts import Shortcuts
from .._plans.tiles import TilePlan, reshape_leading
from ..masks import Mask
from .export import register_for_export
from .picture import draw
from .union import PatternUnion


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Contents:
    stored: RowPlan  # the value layout; with `groups`, the lists that it is made from
    tiles: TilePlan | None
    rows: RowPlan | None  # a plan by rows, if it is not `stored`
    shortcuts: Shortcuts
    groups: Any  # int32 [..., T] if a list for every query would be large, and else None
    fill: Fill | None = field(metadata={"static": True})
    rows_mask_tiles: bool = field(metadata={"static": True})
    # n, if the pattern was made from lists of n indices.
    list_length: int | None = field(metadata={"static": True})
    # Whether it was made from arrays whose leading axes could mean either examples or heads.
    unclear_axes: bool = field(metadata={"static": True})
    # For `save`, if the plan reorders tokens: the terms of the rule, from `write_hints`.
    hints: str | None = field(metadata={"static": True})


register_for_export(Contents)


class Pattern(ABC):
    """An immutable pytree of kept pairs, with a value layout: one place for each stored entry.

    A constructor checks its arguments and calls `_store`; transforms bypass both.
    """

    _contents: Contents

    def __init_subclass__(cls) -> None:
        def assemble(_: None, children: tuple[Contents]) -> Pattern:
            pattern = object.__new__(cls)
            vars(pattern).update(_contents=children[0])
            return pattern

        jax.tree_util.register_pytree_node(cls, lambda x: ((x._contents,), None), assemble)
        register_for_export(cls)

    def _store(
        self,
        stored: RowPlan,
        plan: Plan | None = None,
        list_length: int | None = None,
        *,
        groups: Any = None,
        unclear_axes: bool = False,
        hints: str | None = None,
    ) -> Self:
        plan = plan or Plan(None, stored)
        rows = None if plan.rows is stored else plan.rows
        contents = Contents(
            stored,
            plan.tiles,
            rows,
            plan.shortcuts,
            groups,
            plan.fill,
            plan.rows_mask_tiles,
            list_length,
            unclear_axes,
            hints,
        )
        # NumPy leaves move now, so that passing a pattern into jit copies nothing.
        with jax.ensure_compile_time_eval():
            vars(self)["_contents"] = jax.tree.map(
                lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, contents
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __or__(self, other: "Pattern | PatternUnion | Mask") -> PatternUnion:
        """Keeps each pair that either keeps, once. `attention` runs each on its own route."""
        return self._as_union() | other

    __ror__ = __or__

    def _as_union(self) -> PatternUnion:
        contents, stored = self._contents, self._contents.stored
        # Blocks never repeat, and nor do entries that were planned as tiles.
        is_tiled = contents.tiles is not None or contents.shortcuts.subplans
        if stored.block != (1, 1) or stored.bits is not None or is_tiled:
            return PatternUnion((self,))
        if (distinct := without_repeats(stored, contents.list_length)) is stored:
            return PatternUnion((self,))
        same = object.__new__(type(self))
        rest = {"groups": contents.groups, "unclear_axes": contents.unclear_axes}
        return PatternUnion((same._store(distinct, None, contents.list_length, **rest),))

    @property
    def _stored(self) -> RowPlan:
        return self._contents.stored if self._grouped is None else self._grouped.rows()

    @property
    def _grouped(self) -> GroupedLists | None:
        stored, groups = self._contents.stored, self._contents.groups
        if groups is None:
            return None
        shape = (*self.batch_shape, stored.shape[0], self._contents.list_length)
        return GroupedLists(stored.by_query.indices.reshape(shape), groups, stored.shape[1])

    @property
    def _is_grouped(self) -> bool:
        return self._contents.groups is not None

    @property
    def _is_dynamic(self) -> bool:
        return self._contents.stored.by_key is None

    @property
    def _plan(self) -> Plan:
        tiles, fill = self._contents.tiles, self._contents.fill
        only_tiles = tiles is not None and fill is None
        rows = None if only_tiles else self._contents.rows or self._stored
        return Plan(tiles, rows, fill, self._contents.rows_mask_tiles, self._contents.shortcuts)

    @property
    def _plan_with_places(self) -> Plan:
        """A plan from which kernels can find each pair's place in the value layout.

        Tiles find it in a table of all blocks, which would be too large for small blocks.
        """
        if math.prod(self._stored.block) < 64:
            return Plan(None, self._stored)
        return replace(self._plan, rows=self._stored)

    @property
    @abstractmethod
    def _value_layout(self) -> tuple[int, ...]: ...

    @property
    def shape(self) -> Shape:
        """`(T, S)`: the numbers of queries and keys."""
        (queries, keys), groups = self._contents.stored.shape, self._contents.groups
        return queries if groups is None else groups.shape[-1], keys

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which broadcast against (batch, heads)."""
        return self._contents.stored.batch_shape

    @property
    def density(self) -> float | jax.Array:
        """Kept pairs over all pairs, repeats counted: a float, or a scalar array where traced."""
        traced = is_traced(self)
        if not self._is_grouped:
            stored = self._stored if traced else jax.device_get(self._stored)
            kept = pairs_in_entries(stored).sum(dtype=float)
        else:
            whole: Any = self if traced else jax.device_get(self)
            kept = whole._grouped.count_pairs()
        density = kept / float(max(math.prod(self.batch_shape + self.shape), 1))
        return density if traced else float(density)

    def coords(self) -> tuple[jax.Array, jax.Array]:
        """Rows and columns, int32 `[*batch_shape, *value layout]`; -1 where nothing is kept."""
        rows, columns = _coords(self._stored)
        shape = self.batch_shape + self._value_layout
        return rows.reshape(shape), columns.reshape(shape)

    def plot(self, axes: Any = None, *, index: int | tuple[int, ...] | None = None) -> Any:
        """Draws a `[T, S]` matrix, on the matplotlib `axes` or on new ones, and returns those.

        Past 512 tokens, a pixel shows the density in a square of pairs. `index` picks among the
        leading axes; by default the first matrix is drawn.
        """
        if is_traced(self):
            raise TypeError("a traced pattern cannot be drawn: return it from jit first")
        chosen = (0,) * len(self.batch_shape) if index is None else tuple(np.atleast_1d(index))
        pairs = zip(chosen, self.batch_shape, strict=False)
        if len(chosen) != len(self.batch_shape) or not all(-n <= i < n for i, n in pairs):
            raise ValueError(
                f"index must name one matrix of batch_shape {self.batch_shape}, got {index}"
            )
        return draw(jax.tree.map(lambda x: np.asarray(x[chosen]), self._stored), axes)

    def __repr__(self) -> str:
        stored, groups = self._contents.stored, self._contents.groups
        # Transforms also build patterns around leaves that are not arrays.
        has_arrays = isinstance(stored.by_query.indices, (jax.Array, np.ndarray))
        shape = self.shape if has_arrays or groups is None else f"(T, {stored.shape[1]})"
        text = f"{type(self).__name__}(shape={shape}"
        if stored.block != (1, 1):
            text += f", block_size={stored.block}"
        if has_arrays:
            unit = "entries" if stored.block == (1, 1) else "blocks"
            count = math.prod(self._value_layout) // math.prod(stored.block)
            text += f", batch_shape={self.batch_shape}, {unit}={count}"
            if isinstance(density := self.density, float):
                text += f", density={density:.3g}"
                if self._contents.tiles is not None and not self._contents.rows_mask_tiles:
                    fill = measure(jax.device_get(self._contents.tiles), self.shape)[1]
                    text += f", tile_fill={fill.of_tiles:.3g}"
            size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))
            text += f", memory={size / 2**20:.3g} MiB"
        return text + ", with reordered tiles" * bool(self._contents.shortcuts.subplans) + ")"

    def to_dense(self, values: ArrayLike | None = None) -> jax.Array:
        """The kept pairs as bool `[..., T, S]`, or `values` `[..., *value layout]` put in place.

        The values of a repeated pair are added.
        """
        rows, columns = self.coords()
        layout = self._value_layout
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
        layout = self._value_layout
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


@jax.jit
def _coords(stored: RowPlan) -> tuple[jax.Array, jax.Array]:
    if stored.batch_shape:
        return jax.vmap(_coords)(stored)
    lists, (height, width) = stored.by_query, stored.block
    rows, columns = entry_rows(lists), lists.indices
    if lists.places is not None:
        rows, columns = (x.at[lists.places].set(x) for x in (rows, columns))
    kept = kept_in_blocks(stored, rows, columns, jnp.arange(len(rows), dtype=np.int32))
    down, across = (jax.lax.broadcasted_iota(np.int32, kept.shape, axis) for axis in (1, 2))
    return (
        jnp.where(kept, rows[:, None, None] * height + down, -1),
        jnp.where(kept, columns[:, None, None] * width + across, -1),
    )


def checked_mask(mask: Any) -> Mask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a Mask from jax_sparse_attn.masks, got {type(mask).__name__}; "
            "for an array, use from_dense"
        )
    return mask
