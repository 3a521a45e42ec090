"""One custom call for attention. `common/attention_call.h` decodes what is passed here."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.rows import RowLists, RowPlan
from ..._plans.tiles import TilePlan
from ...masks._boxes import TILE
from ..operands import accumulator_dtype
from ..route import Route
from .bit_matrices import WHOLE, BitMatrix, stored_blocks
from .buffers import ByToken, Grid, Scratch
from .call_operands import broadcast_together, pad_to, row_operands
from .custom_call import custom_call
from .kernel_problem import KernelProblem, query_positions
from .verdicts import Conditions, has_quarters, masked_indices, quarter_bits, tile_codes

# Room for the counter from which thread blocks draw work, keeping what follows aligned.
_COUNTER_WORDS = 64


def call_kernels(
    route: Route,
    problem: KernelProblem,
    more: Sequence[jax.Array],
    types: Sequence[jax.ShapeDtypeStruct],
    sums: dict[str, jax.ShapeDtypeStruct],
    earlier: Sequence[jax.Array],
) -> list[jax.Array]:
    """`more` are a derivative's operands. Returns arrays of `types` and then of `sums`.

    The former are joined with `earlier`, if there are any. Under split-K they have a further batch
    axis.
    """
    call, inputs, rank = route.call, problem.inputs, problem.inputs.query.ndim - 3
    assert call.platform is not None
    call.options.kernels(call.platform)  # Raises if they were not built.
    batch, matrices = types[0].shape[:rank], _matrices(problem)
    lists, tables = _plan_operands(route, problem, matrices)
    tables = {name: x for name, x in (_keyword_tables(problem) | tables).items() if x is not None}
    operands = [*map(ByToken, inputs[:3]), *lists, *map(ByToken, more), *tables.values()]
    names = [*tables]
    if route.splits > 1:
        operands = jax.tree.map(lambda x: jax.lax.expand_dims(x, [rank]), operands)
        types = [x.update(shape=(*batch, route.splits, *x.shape[rank:])) for x in types]
    for name, table in zip(("query_addresses", "key_addresses"), problem.addresses, strict=True):
        if table is not None:  # Kernels take one table for all examples, or one for each.
            table = jax.lax.expand_dims(table, [rank] * (route.splits > 1))
            is_shared = table.size == 2 * table.shape[-1]
            operands.append(
                table
                if is_shared
                else jnp.broadcast_to(table, (*types[0].shape[:-3], *table.shape[-3:]))
            )
            names.append(name)
    results: list[Any] = [*map(ByToken, types), *sums.values()]
    if call.platform == "cuda":
        results.append(Scratch(route.scratch, accumulator_dtype(call.dtype), _COUNTER_WORDS))
    return custom_call(
        f"{'tile' if route.blocks is None else 'row'}_{call.direction}",
        Grid(call.options.devices, batch, inputs.key.shape[-2], whole_axes=int(route.splits > 1)),
        [*operands, *map(ByToken, earlier)],
        results,
        len(earlier),
        operands="".join(f"{name} " for name in names + ["earlier"] * len(earlier)),
        results="".join(f"{name} " for name in sums),
        **_attributes(route, problem, matrices),
    )


def _matrices(problem: KernelProblem) -> list[BitMatrix]:
    return [x for x in (*problem.matrices, problem.layout) if x is not None]


def _attributes(route: Route, problem: KernelProblem, matrices: list[BitMatrix]) -> dict[str, Any]:
    options, stored = problem.options, problem.structure.plan.rows
    if isinstance(problem.plan, RowPlan):
        stored = problem.plan
    heavy = route.blocks.heavy if route.blocks else (0, 0)
    sizes = {
        "plan_rows": stored.shape[0] if stored else 0,
        "block_queries": stored.block[0] if stored else 1,
        "block_keys": stored.block[1] if stored else 1,
        "query_run": problem.runs[0][0],
        "query_run_stride": problem.runs[0][1],
        "key_run": problem.runs[1][0],
        "key_run_stride": problem.runs[1][1],
        "num_matrices": len(matrices),
        "head_size": route.kernels.head_size,
        "hopper_head_size": route.hopper_kernels.head_size,
        "splits": route.splits,
        "query_pieces": route.pieces[0],
        "key_pieces": route.pieces[1],
        "heavy_queries": heavy[0],
        "heavy_keys": heavy[1],
    }
    shifts = bytes(side.bit_length() - 1 for matrix in matrices for side in matrix.block)
    return {name: np.int32(size) for name, size in sizes.items()} | {
        "scale": np.float64(options.scale),
        "softcap": np.float64(options.softcap),
        "dropout_rate": np.float64(options.dropout_rate),
        "is_causal": options.is_causal,
        "allow_tf32": options.precision != jax.lax.Precision.HIGHEST,
        "reproducible": options.reproducible,
        "shifts": np.int64(int.from_bytes(shifts, "little")),
        "kernels": route.kernels.by_query,
        "key_kernels": route.kernels.by_key,
        "hopper_kernels": route.hopper_kernels.by_query,
        "hopper_key_kernels": route.hopper_kernels.by_key,
    }


def _keyword_tables(problem: KernelProblem) -> dict[str, Any]:
    inputs, structure, masking = problem.inputs, problem.structure, problem.structure.masking
    first, queries, keys = structure.query_positions, None, structure.key_positions
    if inputs.slopes is None:
        first = None
    elif keys is not None or (first is not None and first.shape[-1] > 1):
        is_moved = problem.addresses[0] is not None
        first, queries = None, first if is_moved else query_positions(inputs, structure)
        places = inputs.key.shape[-3]
        keys = (
            np.arange(places, dtype=np.int32)[(None,) * (inputs.key.ndim - 1)]
            if keys is None
            else keys
        )
    by_place = {
        "ranges": masking.ranges,
        "query_ids": masking.query_ids,
        "key_ids": masking.key_ids,
        "query_positions": queries,
        "key_positions": keys,
        "query_draws": structure.query_draws,
        "key_draws": structure.key_draws,
    }
    is_narrow = inputs.bias is not None and inputs.bias.dtype == jnp.bfloat16
    reads_offsets = isinstance(problem.plan, RowPlan) or inputs.sparse_bias is not None
    return {name: pad_to(x, TILE) for name, x in by_place.items() if x is not None} | {
        "scale": structure.scale,
        "offsets": structure.offsets if reads_offsets else None,
        "first_position": first,
        "slopes": inputs.slopes,
        "sinks": inputs.sinks,
        "bfloat16_bias" if is_narrow else "bias": inputs.bias,
        "sparse_bias": inputs.sparse_bias,
    }


def _plan_operands(
    route: Route, problem: KernelProblem, matrices: list[BitMatrix]
) -> tuple[list[jax.Array], dict[str, Any]]:
    """The lists of each side that the kernels walk, and the tables that say what is masked."""
    call, plan, structure, masking = (
        route.call,
        problem.plan,
        problem.structure,
        problem.structure.masking,
    )
    assert call.platform is not None
    sides = {"": False, "_by_key": True} if call.direction == "backward" else {"": False}
    lists: list[jax.Array] = []
    tables: dict[str, Any] = {}
    judged, quartered = list(matrices), None
    if problem.layout is not None and has_quarters(problem.layout):
        quartered = judged.pop()
        tables["quarters"] = quarter_bits()[(None,) * len(plan.batch_shape)]
    key_mask = None if masking.key_mask is None else BitMatrix.of(masking.key_mask, (WHOLE, 1))
    tables["key_mask"] = key_mask and key_mask.words
    conditions = Conditions(
        tuple(judged),
        key_mask,
        masking.ranges,
        structure.key_positions,
        masking.query_ids,
        masking.key_ids,
    )

    if isinstance(plan, TilePlan):
        for suffix, by_key in sides.items():
            *arrays, bits = side = plan.by_key if by_key else plan.by_query
            lists += [
                *broadcast_together(arrays, len(plan.batch_shape)),
                jax.lax.collapse(bits, -2),
            ]
            if conditions.drop_pairs or quartered:
                tables[f"codes{suffix}"] = tile_codes(
                    conditions, quartered, side, plan.max_tiles, by_key
                )
        if problem.inputs.sparse_bias is not None:
            tables["entries"] = stored_blocks(structure.plan.rows, numbered=True)
        bit_sides = [*sides.values()]
    else:
        assert route.blocks is not None
        gathers = route.way == "gathered blocks"
        for suffix, by_key in sides.items():
            lists += (arrays := row_operands(call.platform, call.options.devices, plan, by_key))
            if gathers and route.kernels[by_key] != "rows":
                tables[f"lines{suffix}"] = route.blocks.orders[by_key]
                if conditions.drop_pairs:
                    tables[f"indices{suffix}"] = masked_indices(
                        conditions, plan, RowLists(*arrays[:2]), by_key
                    )
        # A lane of the gathering kernels has one streamed token, and reads its row of bits.
        bit_sides = [not by_key for by_key in sides.values()] if gathers else [False]
    for i, matrix in enumerate(matrices):
        for by_key in bit_sides:
            tables[f"matrix{i}{'_by_key' * by_key}"] = (
                matrix.transposed() if by_key else matrix
            ).words
    return lists, tables
