"""An attention call in the kernels' terms: one engine's plan, and keywords as named tables."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs import Shape, block_grid
from ..._plans.engines import cached_tiles
from ..._plans.rows import RowPlan
from ..._plans.tiles import TilePlan
from ...masks import full
from ...masks._boxes import TILE
from ..operands import Masking, Inputs, Options, Structure, runs_on_tiles
from .bit_matrices import WHOLE, BitMatrix, plan_rows_at, rows_at, stored_blocks
from .call_operands import pad_to
from .tile_codes import has_quarters, quarter_bits, tile_codes


@dataclass(frozen=True)
class KernelProblem:
    options: Options
    inputs: Inputs
    structure: Structure
    plan: TilePlan | RowPlan
    matrices: tuple[BitMatrix, ...]  # `key_mask` first, and a dynamic pattern's blocks last
    has_layout: bool = False

    @staticmethod
    def of(
        platform: str, options: Options, inputs: Inputs, structure: Structure, by_row: bool = False
    ) -> "KernelProblem":
        """`by_row` moves all that a tile plan says into bit matrices with a row for each query."""
        masking, plan = structure.masking, structure.plan
        matrices = [] if masking.key_mask is None else [BitMatrix.of(masking.key_mask, (WHOLE, 1))]
        if masking.mask is not None:
            matrices.append(BitMatrix.broadcasting(masking.mask))
        if not runs_on_tiles(platform, inputs, structure):
            assert plan.rows is not None
            return KernelProblem(options, inputs, structure, plan.rows, tuple(matrices))

        # A plan's tiles are aligned to its own rows, so queries at an offset cannot use them.
        (queries, keys), tiles = _lengths(inputs), plan.tiles
        by_row = options.pattern_has_rows and (by_row or structure.offsets is not None)
        positions = query_positions(inputs, structure).mT
        if by_row and tiles is not None:
            matrices.append(plan_rows_at(tiles, positions, keys))
        if by_row or tiles is None:
            tiles = _all_tiles((queries, keys), len(plan.batch_shape))
        if plan.rows_cut_tiles:
            assert plan.rows is not None
            layout, (height, width) = stored_blocks(plan.rows, numbered=False), plan.rows.block
            if by_row:
                layout, height = rows_at(layout, positions, height, plan.rows.shape[0]), 1
            _, columns = block_grid(plan.rows.shape, plan.rows.block)
            matrices.append(BitMatrix.of(layout, (height, width))._replace(columns=columns))
        return KernelProblem(
            options, inputs, structure, tiles, tuple(matrices), plan.rows_cut_tiles
        )

    def with_heads_as_rows(self) -> "KernelProblem":
        """Each group's query heads as further queries, so that they share the loads of their keys.

        For a problem made `by_row`, with no slopes, sinks or sparse bias.
        """
        *batch, queries, heads, width = self.inputs.query.shape
        key_heads, (_, keys) = self.inputs.key.shape[-2], _lengths(self.inputs)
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
            masking = masking.up_to(query_positions(self.inputs, self.structure))
        query = self.inputs.query.reshape(*batch, queries, key_heads, group, width).swapaxes(-2, -3)
        return KernelProblem(
            replace(self.options, is_causal=False),
            self.inputs._replace(
                query=query.reshape(*batch, -1, key_heads, width), bias=rows(self.inputs.bias)
            ),
            self.structure._replace(
                masking=masking._replace(
                    ranges=tokens(masking.ranges), query_ids=tokens(masking.query_ids)
                ),
                query_draws=tokens(self.structure.query_draws),
            ),
            _all_tiles((queries * group, keys), len(batch) + 1),
            tuple(map(bits, self.matrices)),
        )

    def tables(self, with_backward: bool) -> dict[str, Any]:
        """The optional operands, under the names that `common/attention_call.h` knows."""
        inputs, structure, masking = self.inputs, self.structure, self.structure.masking
        by_token = {
            "ranges": masking.ranges,
            "query_ids": masking.query_ids,
            "key_ids": masking.key_ids,
            "query_draws": structure.query_draws,
            "key_draws": structure.key_draws,
        }
        is_narrow = inputs.bias is not None and inputs.bias.dtype == jnp.bfloat16
        tables = {
            **{name: pad_to(x, TILE) for name, x in by_token.items() if x is not None},
            **{f"matrix{i}": matrix.words for i, matrix in enumerate(self.matrices)},
            "scale": structure.scale,
            "offsets": structure.offsets,
            "positions": structure.query_positions,
            "slopes": inputs.slopes,
            "sinks": inputs.sinks,
            "bfloat16_bias" if is_narrow else "bias": inputs.bias,
            "sparse_bias": inputs.sparse_bias,
        }
        if isinstance(self.plan, TilePlan):
            tables |= self._tile_tables(masking, with_backward)
        return {name: x for name, x in tables.items() if x is not None}

    def _tile_tables(self, masking: Masking, with_backward: bool) -> dict[str, Any]:
        tables: dict[str, Any] = {}
        if self.inputs.sparse_bias is not None:
            assert self.structure.plan.rows is not None
            tables["entries"] = stored_blocks(self.structure.plan.rows, numbered=True)
        if not self.matrices and masking.ranges is None and masking.query_ids is None:
            return tables
        matrices, quartered = list(self.matrices), None
        if self.has_layout and has_quarters(matrices[-1]):
            quartered = matrices.pop()
            tables["quarters"] = quarter_bits()[(None,) * (self.inputs.query.ndim - 2)]
        grid = block_grid(_lengths(self.inputs), (TILE, TILE))
        tables["codes"] = tile_codes(masking, matrices, quartered, grid, by_key=False)
        if with_backward:
            tables["codes_by_key"] = tile_codes(masking, matrices, quartered, grid, by_key=True)
            for i, matrix in enumerate(self.matrices):
                tables[f"matrix{i}_by_key"] = matrix.transposed().words
        return tables


def query_positions(inputs: Inputs, structure: Structure) -> jax.Array:
    """A table `[..., 1, 1, T]`."""
    shape = (1,) * (inputs.query.ndim - 1) + inputs.query.shape[-3:-2]
    tokens = jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    return tokens if structure.offsets is None else tokens + structure.offsets


def _lengths(inputs: Inputs) -> Shape:
    return inputs.query.shape[-3], inputs.key.shape[-3]


def _all_tiles(shape: Shape, rank: int) -> TilePlan:
    tiles = cached_tiles(full(), shape).reshape((1,) * rank).tiles
    assert tiles is not None
    return tiles
