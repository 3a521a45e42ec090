"""A plan as a scan over steps of tiles, for plain XLA. A row plan's tiles are its entries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape
from ..._plans.arrays import count_up_to, unpack_words
from ..._plans.cover import FULL
from ..._plans.rows import BlockBits, RowPlan, entry_rows, kept_in_blocks
from ..._plans.tiles import TilePlan
from ...masks._boxes import TILE
from ..operands import Options

Array = jax.Array
Carry = TypeVar("Carry")

# Over all heads together. It makes temporaries of about 16 MiB at a head size of 64.
_TOKENS_PER_STEP = 65536
# A larger block is taken in bands of rows.
_PAIRS_PER_TILE = 2**18
_PAST_END = np.iinfo(np.int32).max


class WithEdges(NamedTuple):
    """Keys or values, and the edge features that each entry adds to them. None is zero."""

    rows: Any  # [S, width]
    edges: Any  # [entries, width]

    @property
    def is_zero(self) -> bool:
        return self.rows is None and self.edges is None


@dataclass(frozen=True)
class Tiles:
    """The tiles of one step. Padding has an index past the end: it reads 0 and adds nothing."""

    rows: Array  # [tiles, height]: the queries of each
    columns: Array  # [tiles, width]
    places: Array  # [tiles]: in the value layout, for a row plan
    kept: Array
    options: Options

    @property
    def queries(self) -> Array:
        return self.rows[:, :, None]

    @property
    def keys(self) -> Array:
        return self.columns[:, None, :]

    def restricted(self, conditions: list[Array]) -> "Tiles":
        return replace(self, kept=reduce(jnp.logical_and, conditions, self.kept))

    def at_rows(self, x: Array) -> Array:
        return x.at[self.rows].get(mode="fill", fill_value=0)

    def at_columns(self, x: Array | WithEdges) -> Array:
        if not isinstance(x, WithEdges):
            return x.at[self.columns].get(mode="fill", fill_value=0)
        terms = [] if x.rows is None else [self.at_columns(x.rows)]
        if x.edges is not None:
            terms.append(self.at_places(x.edges[:, None]))
        return reduce(jnp.add, terms)

    def by_query(self, vector: Array) -> Array:
        return self.at_rows(vector)[:, :, None]

    def by_key(self, vector: Array) -> Array:
        return self.at_columns(vector)[:, None, :]

    def by_pair(self, table: Array) -> Array:
        """Clipping is also what broadcasts an axis of size 1."""
        return table.at[self.queries, self.keys].get(mode="clip")

    def at_places(self, values: Array) -> Array:
        return jnp.where(self.kept, values.at[self.places].get(mode="clip"), 0)

    def put(self, values: Array, pairs: Array) -> Array:
        return values.at[self.places].set(jnp.where(self.kept, pairs, 0), mode="drop")

    @property
    def pair_places(self) -> Array:
        _, height, width = self.kept.shape
        within = np.arange(height * width, dtype=np.int32).reshape(1, height, width)
        return self.places[:, None, None] * (height * width) + within

    def _product(self, spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, precision=self.options.precision)

    def pair_products(self, by_query: Array, by_key: Array | WithEdges) -> Array:
        products = self._product("tid,tjd->tij", self.at_rows(by_query), self.at_columns(by_key))
        return jnp.where(self.kept, products, 0)

    def scores(self, query: Array, key: WithEdges) -> Array:
        """`pair_products`, fused with nothing, so that every scan sums them in the same order."""
        factors = jax.lax.optimization_barrier((self.at_rows(query), self.at_columns(key)))
        products = jax.lax.optimization_barrier(self._product("tid,tjd->tij", *factors))
        return jnp.where(self.kept, products, 0)

    def add_row_sums(self, total: Array, pairs: Array) -> Array:
        return total.at[self.rows].add(pairs.sum(axis=-1, keepdims=True), mode="drop")

    def add_to_rows(self, total: Array, pairs: Array, by_key: Array | WithEdges) -> Array:
        terms = self._product("tij,tjd->tid", pairs, self.at_columns(by_key))
        return total.at[self.rows].add(terms, mode="drop")

    def add_to_columns(self, total: Array, pairs: Array, by_query: Array) -> Array:
        terms = self._product("tij,tid->tjd", pairs, self.at_rows(by_query))
        return total.at[self.columns].add(terms, mode="drop")

    def add_to_edges(self, total: Array, pairs: Array, by_query: Array) -> Array:
        return total.at[self.places].add((pairs * self.at_rows(by_query))[:, 0], mode="drop")


class Walk:
    """A scan over one head's plan. `heads` is how many are walked side by side.

    With an `offset`, the first query stands at that row of the plan, and only the block rows that
    the queries can reach are walked.
    """

    def __init__(
        self,
        options: Options,
        plan: TilePlan | RowPlan,
        lengths: Shape,
        heads: int,
        offset: Array | None = None,
    ) -> None:
        self._options, self._plan, self._lengths, self._offset = options, plan, lengths, offset
        height, width = (TILE, TILE) if isinstance(plan, TilePlan) else plan.block
        self.shape = min(height, _PAIRS_PER_TILE // width), width
        self._per_step = max(_TOKENS_PER_STEP // sum(self.shape) // heads, 1)
        if isinstance(plan, TilePlan):
            self._steps = self._tile_steps(plan)
        else:
            self._steps, self._plan = self._entry_steps(plan), _in_bands(plan, self.shape[0])

    def fold(self, step: Callable[[Carry, Tiles], Carry], start: Carry) -> Carry:
        # Derivatives of derivatives then keep no weight either.
        @partial(jax.checkpoint, prevent_cse=False)
        def body(carry: Carry, indices: tuple[Array, ...]) -> tuple[Carry, None]:
            return step(carry, self._tiles(*indices)), None

        return jax.lax.scan(body, start, self._steps)[0]

    def _tiles(self, block_rows: Array, others: Array, slots: Array) -> Tiles:
        """`slots` are a tile plan's bit masks, or a row plan's places. Padding has block row -1."""
        if isinstance(self._plan, TilePlan):
            bits = unpack_words(self._plan.by_query.bits.at[slots].get(mode="clip"))
            kept = (slots == FULL)[:, None, None] | bits
        else:
            kept = kept_in_blocks(self._plan, block_rows, others, slots)
        tokens = []
        for first, side, length, shift in zip(
            (block_rows, others), self.shape, self._lengths, (self._offset, None), strict=True
        ):
            token = first[:, None] * side + np.arange(side, dtype=np.int32)[None]
            token = token if shift is None else token - shift
            tokens.append(
                jnp.where(
                    (block_rows >= 0)[:, None] & (token >= 0) & (token < length), token, _PAST_END
                )
            )
        places = jnp.where(block_rows >= 0, slots, _PAST_END)
        tiles = Tiles(tokens[0], tokens[1], places, kept, self._options)
        return tiles.restricted([tiles.queries != _PAST_END])

    def _numbers(
        self, count: int, per_block_row: int, height: int, first_of: Callable[[Array], Array]
    ) -> Array:
        """Which of the plan's `count` tiles each step takes."""
        first: Any = 0
        if self._offset is not None:
            first = first_of(jnp.maximum(self._offset, 0) // height)
            count = min(count, per_block_row * ((self._lengths[0] + 2 * height - 2) // height))
        size = max(1, min(count, self._per_step))
        numbers: Array = first + jnp.arange(-(-count // size) * size, dtype=np.int32).reshape(
            -1, size
        )
        return numbers

    def _tile_steps(self, plan: TilePlan) -> tuple[Array, ...]:
        lists = plan.by_query
        ends = lists.runs[:, 3] + lists.runs[:, 1]

        def first_of(block_row: Array) -> Array:
            return jnp.pad(ends, (1, 0))[lists.offsets.at[block_row].get(mode="clip")]

        number = self._numbers(plan.max_tiles, -(-self._lengths[1] // TILE), TILE, first_of)
        # Counted, as jnp.searchsorted fails in a shard_map that leaves mesh axes to XLA.
        run = count_up_to(
            jnp.maximum(ends - (number[0, 0] if number.size else 0), 0), number.size
        ).reshape(number.shape)
        first, _, slot, before = jnp.moveaxis(lists.runs.at[run].get(mode="clip"), -1, 0)
        block_row = count_up_to(lists.offsets, len(ends) + 1)[run] - 1
        return jnp.where(number < ends[-1], block_row, -1), first + number - before, slot

    def _entry_steps(self, plan: RowPlan) -> tuple[Array, ...]:
        lists, bands = plan.by_query, plan.block[0] // self.shape[0]
        used = min(bands, -(-plan.shape[0] // self.shape[0]))
        number, band = jnp.divmod(
            self._numbers(
                plan.num_entries * used,
                -(-plan.longest[0] // plan.block[1]) * used,
                plan.block[0],
                lambda x: lists.offsets.at[x].get(mode="clip") * used,
            ),
            used,
        )
        block_row, other = (
            x.at[number].get(mode="fill", fill_value=-1) for x in (entry_rows(lists), lists.indices)
        )
        place = number if lists.places is None else lists.places.at[number].get(mode="clip")
        return jnp.where(block_row < 0, -1, block_row * bands + band), other, place * bands + band


def _in_bands(plan: RowPlan, height: int) -> RowPlan:
    """The plan with its blocks split into bands of `height` rows. Its lists are not updated."""
    bands, bits = plan.block[0] // height, plan.bits
    if bits is not None:
        slots = bits.slots[:, None] * bands + np.arange(bands, dtype=np.int32)[None]
        bits = BlockBits(slots.ravel(), bits.table.reshape(len(bits.table) * bands, -1))
    return replace(plan, block=(height, plan.block[1]), bits=bits)
