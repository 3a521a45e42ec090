"""The lists that the kernels walk, and the tables that say what the masking does to them."""

from typing import Any

import jax

from ..._plans.rows import RowLists, RowPlan
from ..._plans.tiles import TilePlan
from ..route import Route
from .bit_matrices import WHOLE, BitMatrix
from .call_operands import broadcast_together, row_operands
from .kernel_problem import KernelProblem
from .verdicts import Conditions, MaskMod, has_quarters, masked_indices, quarter_bits, tile_codes

# Lists, and named tables, which may be None.
Operands = tuple[list[jax.Array], dict[str, Any]]


def plan_operands(route: Route, problem: KernelProblem) -> Operands:
    masking, positions = problem.structure.masking, problem.key_positions
    key_mask = None if masking.key_mask is None else BitMatrix.of(masking.key_mask, (WHOLE, 1))
    ids = masking.query_ids, masking.key_ids
    mask_mod = MaskMod.of(problem.program, problem.inputs.tables, problem.places)
    conditions = Conditions(
        problem.all_matrices, key_mask, masking.ranges, positions, *ids, mask_mod
    )
    sides: tuple[bool, ...] = (False, True) if route.call.makes_gradients else (False,)
    if route.kernels.by_key in ("atomics", "none"):
        sides = (False,)
    if isinstance(problem.plan, TilePlan):
        lists, tables = _of_tiles(problem, problem.plan, conditions, sides)
    else:
        lists, tables = _of_rows(route, problem, conditions, sides)
        # A lane of the gathering kernels has one streamed token, and reads its row of bits.
        sides = tuple(not x for x in sides) if route.gathers else (False,)
        if route.gathers_queries:
            sides = (False,)
        elif route.kernels.by_query == "rows":
            sides = tuple({*sides, False})
    for by_key in sides:
        for i, matrix in enumerate(problem.all_matrices):
            tables[_name(f"matrix{i}", by_key)] = (matrix.transposed() if by_key else matrix).words
    return lists, tables | {"key_mask": key_mask and key_mask.words}


def _name(table: str, by_key: bool) -> str:
    return f"{table}_by_key" if by_key else table


def _of_tiles(
    problem: KernelProblem, plan: TilePlan, conditions: Conditions, sides: tuple[bool, ...]
) -> Operands:
    lists, rank, quartered = [], len(plan.batch_shape), None
    tables: dict[str, Any] = {}
    if problem.layout is not None and has_quarters(problem.layout):
        conditions, quartered = conditions._replace(matrices=problem.matrices), problem.layout
        tables["quarters"] = quarter_bits()[(None,) * rank]
    for by_key in sides:
        side = plan.by_key if by_key else plan.by_query
        lists += [*broadcast_together(side[:3], rank), jax.lax.collapse(side.bits, -2)]
        if conditions.drop_pairs or quartered:
            codes = tile_codes(conditions, quartered, side, plan.max_tiles, by_key)
            tables[_name("codes", by_key)] = codes
    return lists, tables


def _of_rows(
    route: Route, problem: KernelProblem, conditions: Conditions, sides: tuple[bool, ...]
) -> Operands:
    plan, has_sums = problem.plan, problem.program is not None and bool(problem.program.sums)
    assert isinstance(plan, RowPlan)
    assert route.blocks is not None
    assert route.call.platform is not None
    lists, tables = [], {}
    for by_key in sides:
        arrays = row_operands(route.call.platform, route.call.options.devices, plan, by_key)
        lists += arrays
        if route.gathers and not (by_key and route.kernels.by_key == "rows"):
            tables[_name("block_rows", by_key)] = route.blocks.orders[by_key]
            if conditions.drop_pairs:
                indices = masked_indices(conditions, plan, RowLists(*arrays[:2]), by_key, has_sums)
                tables[_name("indices", by_key)] = indices
    if route.gathers_queries and True not in sides:
        lists += row_operands(route.call.platform, route.call.options.devices, plan, by_key=True)
    return lists, tables
