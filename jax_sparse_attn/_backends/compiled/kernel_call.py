"""One custom call for attention. `common/attention_call.h` decodes what is passed here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.rows import RowPlan
from ...masks._boxes import TILE
from ..operands import Inputs
from ..result_types import accumulator_dtype
from ..route import Route
from .buffers import ByToken, Grid, Scratch
from .call_operands import pad_to
from .custom_call import custom_call
from .kernel_images import start_early
from .kernel_names import kernels_to_compile
from .kernel_problem import KernelProblem
from .plan_operands import plan_operands
from .program_code import encode

# Room for the counter from which thread blocks draw work, keeping what follows aligned.
_COUNTER_WORDS = 64


class Derivative(NamedTuple):
    """What a derivative's call has beside the forward pass's."""

    operands: Sequence[jax.Array] = ()  # by query
    direction: Inputs | None = None
    sums: Sequence[jax.ShapeDtypeStruct] = ()  # the program's, and then the edges' gradients
    edge_results: tuple[int, int] = (-1, -1)  # as in TableGradients


def call_kernels(
    route: Route,
    problem: KernelProblem,
    types: Sequence[jax.ShapeDtypeStruct],
    derivative: Derivative,
    earlier: Sequence[jax.Array],
) -> list[jax.Array]:
    """Returns arrays of `types`, and then the derivative's sums.

    The former are merged with the `earlier` subplans' results, if there are any.
    """
    call, inputs, rank = route.call, problem.inputs, problem.inputs.query.ndim - 3
    more, direction, sums, edge_results = derivative
    assert call.platform is not None
    call.options.kernels(call.platform)  # Raises if they were not built.
    batch, (lists, tables) = types[0].shape[:rank], plan_operands(route, problem)
    on_gpu = call.platform == "cuda"
    in_order = on_gpu and route.blocks is None and not route.splits_keys
    code, read = encode(problem.program, inputs.tables, on_gpu, in_order)
    tables = {f"table{n}": x for n, x in enumerate(read)} | _keyword_tables(problem) | tables
    tables |= _edges(route, inputs, "")
    if direction is not None:
        dense = zip(direction._fields[:3], direction, strict=False)
        tables |= {f"{name}_tangent": ByToken(x) for name, x in dense if x is not None}
        tables |= _edges(route, direction, "_tangent")
    tables = {name: x for name, x in tables.items() if x is not None}
    operands = [*map(ByToken, inputs[:3]), *lists, *map(ByToken, more), *tables.values()]
    addresses = dict(zip(("query_addresses", "key_addresses"), problem.addresses, strict=True))
    names = [*tables]
    for name, table in addresses.items():
        if table is not None:  # Kernels take one table for all examples, or one for each.
            leading = table.shape[:-3] if table.size == 2 * table.shape[-1] else types[0].shape[:-3]
            operands.append(jnp.broadcast_to(table, leading + table.shape[-3:]))
            names.append(name)
    results: list[Any] = [*map(ByToken, types), *sums]
    if on_gpu:
        fixed = _COUNTER_WORDS + route.whole_scratch
        results.append(Scratch(route.scratch, accumulator_dtype(call.dtype), fixed))
    if route.blocks is None:
        is_general = bool(earlier or jax.tree.leaves(problem.addresses))
    else:
        is_general = "indices" in tables if route.gathers else not problem.has_plain_pairs
    portable, hopper = (
        kernels_to_compile(route, kernels, problem.program, is_general)
        for kernels in (route.kernels, route.hopper_kernels)
    )
    start_early(code, portable, hopper)
    return custom_call(
        f"{'tile' if route.blocks is None else 'row'}_{call.direction}",
        Grid(call.options.devices, batch, inputs.key.shape[-2]),
        [*operands, *map(ByToken, earlier)],
        results,
        len(earlier),
        operands="".join(f"{name} " for name in names + ["earlier"] * len(earlier)),
        program=code,
        num_tables=np.int32(len(read)),
        num_sums=np.int32(len(sums) - 1 - max(edge_results)),
        edge_key_result=np.int32(edge_results[0]),
        edge_value_result=np.int32(edge_results[1]),
        to_compile=portable,
        hopper_to_compile=hopper,
        **_attributes(route, problem),
    )


def _attributes(route: Route, problem: KernelProblem) -> dict[str, Any]:
    options, stored, matrices = problem.options, problem.structure.plan.rows, problem.all_matrices
    if isinstance(problem.plan, RowPlan):
        stored = problem.plan
    program = problem.program
    heavy = route.blocks.heavy if route.blocks else (0, 0)
    sizes = {
        "plan_rows": stored.shape[0] if stored else 0,
        "block_queries": stored.block[0] if stored else 1,
        "block_keys": stored.block[1] if stored else 1,
        **{f"query_{name}": size for name, size in problem.boxes[0]._asdict().items()},
        **{f"key_{name}": size for name, size in problem.boxes[1]._asdict().items()},
        "value_width": route.value_width,
        "num_matrices": len(matrices),
        "head_size": route.kernels.head_size,
        "hopper_head_size": route.hopper_kernels.head_size,
        "query_chunks": route.chunks[0],
        "key_chunks": route.chunks[1],
        "heavy_queries": heavy[0],
        "heavy_keys": heavy[1],
    }
    shifts = bytes(side.bit_length() - 1 for matrix in matrices for side in matrix.block)
    return {name: np.int32(size) for name, size in sizes.items()} | {
        "scale": np.float64(options.scale),
        "dropout_rate": np.float64(options.dropout_rate),
        "is_causal": options.is_causal,
        "allow_tf32": options.allows_tf32,
        "reproducible": options.reproducible,
        "has_delta": route.shares_delta,
        "splits_keys": route.splits_keys,
        "gathers_queries": route.gathers_queries,
        "value_is_key": options.value_size is not None,
        # Under a bias such as ALiBi, a softmax that meets the nearest keys first keeps its maximum.
        "keys_fall": program is not None and "key" in program.logit.depends,
        "shifts": np.int64(int.from_bytes(shifts, "little")),
        "kernels": route.kernels.by_query,
        "key_kernels": route.kernels.by_key,
        "hopper_kernels": route.hopper_kernels.by_query,
        "hopper_key_kernels": route.hopper_kernels.by_key,
    }


def _edges(route: Route, given: Inputs, suffix: str) -> dict[str, Any]:
    pairs = zip(("key", "value"), route.call.options.edges_of(given), strict=True)
    return {
        f"edge_{name}{suffix}": pad_to(x.astype(route.call.dtype), route.call.row_multiple)
        for name, x in pairs
        if x is not None
    }


def _keyword_tables(problem: KernelProblem) -> dict[str, Any]:
    structure, masking = problem.structure, problem.structure.masking
    by_place = {
        "ranges": masking.ranges,
        "query_ids": masking.query_ids,
        "key_ids": masking.key_ids,
        "key_positions": problem.key_positions,
    }
    return {name: pad_to(x, TILE) for name, x in by_place.items() if x is not None} | {
        "scale": structure.scale,
        "offsets": structure.offsets if isinstance(problem.plan, RowPlan) else None,
        "sinks": problem.inputs.sinks,
    }
