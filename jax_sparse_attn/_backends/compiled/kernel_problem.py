"""An attention call in the kernels' terms: one plan, and the keywords as tables by place.

A *place* is a row or a column of the plan. A kernel loads the token at a place from its *address*,
and masks a pair by those tables.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape
from ..._plans.engines import cached_tiles
from ..._plans.rows import RowPlan
from ..._plans.subplans import BOX_PLACES, BOX_REACH, Box, Order, Subplan
from ..._plans.tiles import TilePlan
from ..._scores.program import Program
from ...masks import full
from ...masks._boxes import TILE
from ..indexing import at
from ..operands import Inputs, Options, Structure
from ..route import Route
from .bit_matrices import WHOLE, BitMatrix, plan_rows_at
from .by_matrix import for_each_matrix
from .device_tiles import block_rows_reached, count_block_rows_reached, restrict_to_mask
from .placed_program import PlacedProgram

Array = jax.Array


@dataclass(frozen=True)
class KernelProblem:
    options: Options
    program: Program | None
    inputs: Inputs
    structure: Structure
    plan: TilePlan | RowPlan
    matrices: tuple[BitMatrix, ...] = ()
    layout: BitMatrix | None = None  # a dynamic pattern's blocks
    # Of the queries and the keys: None, or tables `[..., 1, 2, places]` as in Order.
    addresses: tuple[Any, Any] = (None, None)
    boxes: tuple[Box, Box] = (Box(), Box())  # of the addresses
    key_positions: Any = None  # for the ranges, if they are not the keys' places

    @staticmethod
    def of(
        route: Route,
        subplan: Subplan | None,
        program: Program | None,
        inputs: Inputs,
        structure: Structure,
    ) -> "KernelProblem":
        options, plan = route.call.options, structure.plan
        if route.call.has_sparse_bias and not route.knows_places and program is not None:
            program, tables = PlacedProgram(program, inputs.tables).by_block(
                plan.rows, structure.offsets
            )
            inputs = inputs._replace(tables=tables)
        given = options, program, inputs, structure
        if route.blocks is not None:
            return KernelProblem(*given, route.blocks.rows)._with_mask_as_bits()
        shape = route.call.queries, route.call.keys
        tiles = subplan.tiles if subplan else plan.tiles
        problem = KernelProblem(*given, tiles or _all_tiles(shape, inputs))
        if plan.rows_mask_tiles:
            problem = replace(problem, layout=BitMatrix.of_blocks(plan.rows))
        if route.is_by_row:
            problem = problem._by_row(tiles)._with_mask_as_bits()
            return problem._with_heads_as_rows() if route.packs_heads else problem
        if subplan is not None:
            by_query, by_key = (x.box if x else Box() for x in (subplan.queries, subplan.keys))
            addresses = _addresses(subplan.queries), _addresses(subplan.keys)
            problem = replace(problem, addresses=addresses, boxes=(by_query, by_key))
        if structure.offsets is not None:
            problem = problem._at_offset(tiles)
        if route.call.examples * max(shape) >= BOX_REACH:
            problem = replace(problem, boxes=(Box(), Box()))
        return problem._by_place()

    @property
    def all_matrices(self) -> tuple[BitMatrix, ...]:
        return self.matrices if self.layout is None else (*self.matrices, self.layout)

    @property
    def has_plain_pairs(self) -> bool:
        """Whether the plan lists single pairs, which only is_causal and the program may drop."""
        plan, keywords = self.plan, (self.structure.masking, self.structure.offsets)
        is_plain = isinstance(plan, RowPlan) and plan.block == (1, 1) and plan.bits is None
        return is_plain and not jax.tree.leaves(keywords)

    @property
    def places(self) -> Shape:
        queries, keys = (
            dense.shape[-3] if table is None else table.shape[-1]
            for dense, table in zip(self.inputs[:2], self.addresses, strict=True)
        )
        return queries, keys

    def _with_program(self, change: Callable[[PlacedProgram], PlacedProgram]) -> "KernelProblem":
        if self.program is None:
            return self
        program, tables = change(PlacedProgram(self.program, self.inputs.tables))
        return replace(self, program=program, inputs=self.inputs._replace(tables=tables))

    def _with_mask_as_bits(self) -> "KernelProblem":
        if (mask := self.structure.masking.mask) is None:
            return self
        return replace(self, matrices=(*self.matrices, BitMatrix.broadcasting(mask)))

    def _by_row(self, tiles: TilePlan | None) -> "KernelProblem":
        """Moves all that the plan says into bit matrices with a row for each query."""
        if not self.options.pattern_has_rows:
            return self
        shape = self.inputs.query.shape[-3], self.inputs.key.shape[-3]
        rows = count_up(self.inputs.query, self.structure.offsets)
        matrices = () if tiles is None else (plan_rows_at(tiles, rows.mT, shape[1]),)
        layout = self._layout_at(rows, height=1)
        return replace(self, plan=_all_tiles(shape, self.inputs), matrices=matrices, layout=layout)

    def _layout_at(self, rows: Array, height: int) -> BitMatrix | None:
        """The layout with a row of bits for each of `rows`. Each stands for `height` places."""
        if self.layout is None:
            return None
        exists = (rows >= 0) & (rows < self.structure.plan.rows.shape[0])
        words = jnp.where(exists.mT, self.layout.at_rows(rows).words, 0)
        return BitMatrix(words, (height, self.layout.block[1]), self.layout.columns)

    def _at_offset(self, tiles: TilePlan | None) -> "KernelProblem":
        """Each query takes the place of its row of the pattern."""
        queries, offsets, problem = self.inputs.query.shape[-3], self.structure.offsets, self
        exists: Any = True
        if (order := self.addresses[0]) is not None:
            rows, exists = _tokens(order), order[..., :1, :] >= 0
        else:
            places = TILE * count_block_rows_reached(queries)
            rows = (
                offsets // TILE * TILE
                + np.arange(places, dtype=np.int32)[(None,) * (offsets.ndim - 1)]
            )
            if tiles is None:
                plan = _all_tiles((places, self.inputs.key.shape[-3]), self.inputs)
            else:
                plan = block_rows_reached(tiles, offsets, queries)
            height = min(self.layout.block[0], TILE) if self.layout else TILE
            problem = replace(self, plan=plan, layout=self._layout_at(rows[..., ::height], height))
            if self.layout is not None and self.structure.plan.rows.shape[0] % height:
                problem = replace(problem, structure=self._within_rows())
        nearest = (rows - offsets).clip(0, queries - 1)
        tokens = jnp.where(exists & (nearest == rows - offsets), nearest, ~nearest)
        box = Box(1, BOX_PLACES[0]) if order is None and queries >= BOX_PLACES[0] else Box()
        addresses = jnp.repeat(tokens, 2, axis=-2), self.addresses[1]
        return replace(problem, addresses=addresses, boxes=(box, self.boxes[1]))

    def _within_rows(self) -> Structure:
        """Masks the queries past the pattern's rows, which a layout's last block may reach."""
        rows = count_up(self.inputs.query, self.structure.offsets)
        stops = jnp.where(rows < self.structure.plan.rows.shape[0], np.iinfo(np.int32).max, 0)
        masking = self.structure.masking.within(jnp.zeros_like(rows), stops.astype(np.int32))
        return self.structure._replace(masking=masking)

    def _by_place(self) -> "KernelProblem":
        """Puts the tables by token in the order of the addresses."""
        problem, queries, keys = self, *map(_tokens, self.addresses)
        mask, plan = self.structure.masking.mask, self.plan
        assert isinstance(plan, TilePlan)
        if queries is not None or keys is not None:
            problem = self._with_moved_masking(queries, keys)
            problem = problem._with_program(lambda x: x.with_tokens(queries, keys))
            if self.structure.offsets is not None:
                problem = problem._with_program(lambda x: x.only_where(self.addresses[0]))
        if mask is None:
            return problem
        # Heads with plans of their own would read the same tiles of the mask many times over.
        is_shared = math.prod(plan.batch_shape) <= math.prod(mask.shape[:-2])
        if min(mask.shape[-2:]) > 1 and (is_shared or keys is not None):
            return replace(problem, plan=restrict_to_mask(plan, mask, queries, keys))
        bits = BitMatrix.broadcasting(mask if mask.shape[-1] == 1 else _take(mask, keys))
        return replace(problem, matrices=(bits if queries is None else bits.at_rows(queries),))

    def _with_moved_masking(self, queries: Array | None, keys: Array | None) -> "KernelProblem":
        masking = self.structure.masking
        if self.options.is_causal:
            masking = masking.up_to(count_up(self.inputs.query))
        moved = masking._replace(
            ranges=_take(masking.ranges, queries),
            query_ids=_take(masking.query_ids, queries),
            key_ids=_take(masking.key_ids, keys),
            key_mask=_take(masking.key_mask, keys),
        )
        return replace(
            self,
            options=replace(self.options, is_causal=False),
            structure=self.structure._replace(masking=moved),
            key_positions=None if masking.ranges is None else keys,
        )

    def _with_heads_as_rows(self) -> "KernelProblem":
        """GQA packing: a group's heads as further queries, which share the loads of their keys.

        The problem must come from `_by_row`, and have no sinks.
        """
        *batch, queries, heads, width = self.inputs.query.shape
        keys, key_heads = self.inputs.key.shape[-3:-1]
        group = heads // key_heads

        def rows(table: Any) -> Any:
            if table is None or (table.shape[-3] < heads and table.shape[-2] == 1):
                return table
            *leading, count, _, columns = table.shape
            groups = table.reshape(*leading, min(count, key_heads), -1, *table.shape[-2:])
            whole = jnp.broadcast_to(groups, (*groups.shape[:-3], group, queries, columns))
            return whole.swapaxes(-2, -3).reshape(*groups.shape[:-3], -1, columns)

        def tokens(table: Any) -> Any:
            if table is None:
                return None
            packed = rows(table.mT).mT
            return jnp.broadcast_to(packed, (*packed.shape[:-1], queries * group))

        def bits(matrix: BitMatrix) -> BitMatrix:
            words = rows(matrix.words)
            block = WHOLE if words.shape[-2] == 1 else 1, matrix.block[1]
            return BitMatrix(words, block, matrix.columns)

        masking = self.structure.masking
        if self.options.is_causal:
            masking = masking.up_to(count_up(self.inputs.query))
        query = self.inputs.query.reshape(*batch, queries, key_heads, group, width).swapaxes(-2, -3)
        masking = masking._replace(
            ranges=tokens(masking.ranges), query_ids=tokens(masking.query_ids)
        )
        packed = self._with_program(lambda x: x.with_heads_as_rows(heads, group))
        return KernelProblem(
            replace(self.options, is_causal=False),
            packed.program,
            packed.inputs._replace(query=query.reshape(*batch, -1, key_heads, width)),
            self.structure._replace(masking=masking),
            _all_tiles((queries * group, keys), self.inputs),
            tuple(map(bits, self.all_matrices)),
        )


def count_up(dense: Array, first: Array | None = None) -> Array:
    """The index of each of `dense`'s tokens, plus `first`, as a table `[..., 1, 1, tokens]`."""
    shape = (1,) * (dense.ndim - 1) + dense.shape[-3:-2]
    tokens = jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    return tokens if first is None else tokens + first


def _addresses(order: Order | None) -> Array | None:
    if order is None:
        return None
    first: Array = jnp.asarray(order.addresses)[(slice(1),) * (order.addresses.ndim - 2)]
    return first


def _tokens(addresses: Array | None) -> Any:
    """The token at each place, `[..., 1, 1, places]`. A place with none gets its neighbour's."""
    return None if addresses is None else jnp.maximum(addresses[..., :1, :], ~addresses[..., :1, :])


def _take(table: Any, tokens: Array | None) -> Any:
    if table is None or tokens is None:
        return table
    return for_each_matrix(lambda x, at_: at(x.T, at_[0]).T, table.ndim - 2, table, tokens)


def _all_tiles(shape: Shape, inputs: Inputs) -> TilePlan:
    tiles = cached_tiles(full(), shape).reshape((1,) * (inputs.query.ndim - 2)).tiles
    assert tiles is not None
    return tiles
