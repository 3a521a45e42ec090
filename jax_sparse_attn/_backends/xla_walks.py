"""A plan as a scan over steps of tiles, for plain XLA. A plan by rows has its entries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import Shape
from .._plans.cover import FULL
from .._plans.rows import RowPlan, entry_lines, kept_in_blocks, unpack_words
from .._plans.tiles import TilePlan
from ..masks._boxes import TILE
from .operands import Inputs, Options, accumulator_dtype

Array = jax.Array
Carry = TypeVar("Carry")

# Over all heads together. It makes temporaries of about 16 MiB at a head size of 64.
_TOKENS_PER_STEP = 65536
_PAST_END = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Tiles:
    """The tiles of one step. Padding has an index past the end: it reads 0 and adds nothing."""

    rows: Array
    columns: Array
    places: Array | None  # in the value layout, for a plan by rows
    kept: Array
    options: Options

    def at_rows(self, x: Array) -> Array:
        return x.at[self.rows].get(mode="fill", fill_value=0)

    def at_columns(self, x: Array) -> Array:
        return x.at[self.columns].get(mode="fill", fill_value=0)

    def at_places(self, values: Array) -> Array:
        return jnp.where(self.kept, values.at[self.places].get(mode="clip"), 0)

    def put(self, values: Array, pairs: Array) -> Array:
        return values.at[self.places].set(jnp.where(self.kept, pairs, 0), mode="drop")

    def _product(self, spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, precision=self.options.precision)

    def pair_products(self, by_query: Array, by_key: Array) -> Array:
        products = self._product("tid,tjd->tij", self.at_rows(by_query), self.at_columns(by_key))
        return jnp.where(self.kept, products, 0)

    def scores(self, query: Array, key: Array) -> Array:
        return self.pair_products(query, key) * self.options.scale

    def weights(self, inputs: Inputs, shift: Array) -> Array:
        shifted = self.scores(inputs.query, inputs.key) - self.at_rows(shift)
        return jnp.exp(jnp.where(self.kept, shifted, -jnp.inf))

    def add_row_sums(self, total: Array, pairs: Array) -> Array:
        return total.at[self.rows].add(pairs.sum(axis=-1, keepdims=True), mode="drop")

    def add_to_rows(self, total: Array, pairs: Array, by_key: Array) -> Array:
        terms = self._product("tij,tjd->tid", pairs, self.at_columns(by_key))
        return total.at[self.rows].add(terms, mode="drop")

    def add_to_columns(self, total: Array, pairs: Array, by_query: Array) -> Array:
        terms = self._product("tij,tid->tjd", pairs, self.at_rows(by_query))
        return total.at[self.columns].add(terms, mode="drop")


def tile_shape(plan: TilePlan | RowPlan) -> Shape:
    return (TILE, TILE) if isinstance(plan, TilePlan) else plan.block


def to_tiles(x: Array, side: int) -> Array:
    """`[..., tokens, width]` to `[..., tiles, side, width]`, in full precision."""
    x = x.astype(accumulator_dtype(x.dtype))
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % side), (0, 0)])
    return x.reshape(*x.shape[:-2], -1, side, x.shape[-1])


def broadcasting_vmap(function: Callable[..., Any], sizes: tuple[int, ...], *operands: Any) -> Any:
    """Maps over leading axes of these sizes. An operand's axis of size 1 is not copied."""
    if not sizes:
        return function(*operands)
    axes = jax.tree.map(lambda x: 0 if len(x) == sizes[0] else None, operands)
    operands = jax.tree.map(lambda x: x if len(x) == sizes[0] else x[0], operands)
    inner = partial(broadcasting_vmap, function, sizes[1:])
    return jax.vmap(inner, in_axes=axes, axis_size=sizes[0])(*operands)


class Walk:
    """One head's plan. `heads` is how many are walked side by side."""

    def __init__(
        self, options: Options, plan: TilePlan | RowPlan, key_bits: Array | None, heads: int
    ) -> None:
        self._options, self._plan, self._key_bits = options, plan, key_bits
        per_step = _TOKENS_PER_STEP // sum(tile_shape(plan)) // heads
        if isinstance(plan, TilePlan):
            self._steps = _tile_steps(plan, per_step)
        else:
            self._steps = _entry_steps(plan, per_step)

    def fold(self, step: Callable[[Carry, Tiles], Carry], start: Carry) -> Carry:
        def body(carry: Carry, indices: tuple[Array, ...]) -> tuple[Carry, None]:
            return step(carry, self._tiles(*indices)), None

        return jax.lax.scan(body, start, self._steps)[0]

    def _tiles(self, rows: Array, columns: Array, slots: Array) -> Tiles:
        """`slots` are a tile plan's bit masks, or a row plan's places."""
        plan, present = self._plan, rows != _PAST_END
        queries, keys = (
            first[:, None] * side + np.arange(side, dtype=np.int32)[None]
            for first, side in zip((rows, columns), tile_shape(plan), strict=True)
        )
        if isinstance(plan, TilePlan):
            bits = unpack_words(plan.by_query.bits.at[slots].get(mode="clip"))
            kept = present[:, None, None] & ((slots == FULL)[:, None, None] | bits)
        else:
            kept = kept_in_blocks(plan, jnp.where(present, rows, -1), columns, slots)
        if self._key_bits is not None:
            words = self._key_bits.ravel().at[keys // 32].get(mode="clip")
            kept &= ((words >> (keys % 32).astype(np.uint32)) & 1 != 0)[:, None]
        if self._options.is_causal:
            kept &= keys[:, None] <= queries[..., None]
        return Tiles(
            rows, columns, slots if isinstance(plan, RowPlan) else None, kept, self._options
        )


def _numbered_steps(count: int, most_per_step: int) -> Array:
    size = max(1, min(count, most_per_step))
    return jnp.arange(-(-count // size) * size, dtype=np.int32).reshape(-1, size)


def _tile_steps(plan: TilePlan, most_per_step: int) -> tuple[Array, ...]:
    lists, number = plan.by_query, _numbered_steps(plan.max_tiles, most_per_step)
    ends = jnp.cumsum(lists.runs[:, 1], dtype=np.int32)
    run = jnp.searchsorted(ends, number, side="right")
    first, count, slot = jnp.moveaxis(lists.runs.at[run].get(mode="clip"), -1, 0)
    row = jnp.searchsorted(lists.offsets, run, side="right") - 1
    column = first + count - (ends.at[run].get(mode="clip") - number)
    return *(jnp.where(number < ends[-1], x, _PAST_END) for x in (row, column)), slot


def _entry_steps(plan: RowPlan, most_per_step: int) -> tuple[Array, ...]:
    lists = plan.by_query
    number = _numbered_steps(len(lists.indices), most_per_step)
    row, column = (
        x.at[number].get(mode="fill", fill_value=-1) for x in (entry_lines(lists), lists.indices)
    )
    place = number if lists.places is None else lists.places.at[number].get(mode="clip")
    return tuple(jnp.where(row >= 0, x, _PAST_END) for x in (row, column, place))
