"""The public function for sequences that are split over a mesh axis."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._backends.operands import Inputs, Masking, Options, Outputs, Structure
from .._backends.result_types import accumulator_dtype
from .._frontend.arguments import Arguments
from .._frontend.attention import NO_PATTERN, attention, checked_call
from .._frontend.memo import memo_of
from .._frontend.problem import Problem
from .._inputs import Shape, is_traced
from .._patterns.indices import integers, saturate
from .._patterns.pattern import Pattern
from .._patterns.top_k import TopKPattern
from .._patterns.union import PatternUnion
from .._plans.plan import Plan
from .._primitives.tree_primitive import any_empty
from .._scores.program import Program
from ..masks import Mask
from ..masks._boxes import TILE
from .exchange import PairTable, map_inputs, map_outputs, map_structure, rebalance
from .schedule import Request, Schedule, make_schedule
from .shards import map_over_tokens
from .steps import attend_in_steps


def sequence_parallel_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    pattern: Mask | Pattern | None,
    *,
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
    axis: str,
    **options: Any,
) -> Any:
    """`attention` over tokens that are split across the devices along one axis of a mesh.

    A device receives only the blocks of keys that its queries keep, from one other device at a
    time. Where that pays, as for a long causal mask, the devices first swap tokens to even out
    their work. The batch and the heads may be split over the mesh's other axes.

    Args:
      q: `[..., T, N, D]`, the whole array, in natural order.
      k: `[..., S, K, D]`. T and S are multiples of the axis's size.
      v: `[..., S, K, Dv]`.
      pattern: a mask, None, or a concrete pattern; under jit, close over it.
      mesh: with Auto or Explicit axes.
      axis: the name of the one that splits the tokens.
      **options: those of `attention`, with the same effect, dropout's draws included. A
        `query_offset` on the host is planned for, so fewer keys travel; one that is a JAX array
        may change without a recompile.

    Returns:
      What `attention` does, in natural order, with the tokens split over `axis`.
    """
    checked = checked_call(q, k, v, pattern, **options)
    if isinstance(pattern, PatternUnion):
        raise TypeError(
            "sequence_parallel_attention takes no union of patterns: list its pairs in one pattern"
        )
    shape = checked.query.shape[-3], checked.key.shape[-3]
    devices = _checked_devices(mesh, axis, shape)
    if any_empty(checked.query, checked.key):
        return attention(q, k, v, pattern, **options)

    problem, source = Problem.of(checked), NO_PATTERN if pattern is None else pattern
    request, memo = _request(checked, devices, options.get("query_offset")), memo_of(source)
    if request not in memo:
        schedule = make_schedule(_plan_of(source, problem, request), request)
        # A new function, so that its compiled programs are freed with the schedule.
        memo[request] = schedule, jax.jit(functools.partial(_across_devices), static_argnums=(0, 1))
    schedule, across_devices = memo[request]
    return across_devices(mesh, axis, replace(problem, source=None), schedule)


def _checked_devices(mesh: Any, axis: Any, shape: Shape) -> int:
    if not isinstance(mesh, (jax.sharding.Mesh, jax.sharding.AbstractMesh)):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if axis not in mesh.axis_names:
        raise ValueError(f"axis must be one of the mesh's {mesh.axis_names}, got {axis!r}")
    devices: int = mesh.shape[axis]
    if any(length % devices for length in shape):
        raise ValueError(
            f"q and k have lengths {shape}, which the {devices} devices of {axis!r} do not "
            "divide. Pad them, and exclude the added keys with key_mask"
        )
    return devices


def _request(checked: Arguments, devices: int, offsets: Any) -> Request:
    query, keywords, rows = checked.query, checked.keywords, checked.pattern_rows[0]
    (queries, heads), (keys, key_heads) = query.shape[-3:-1], checked.key.shape[-3:-1]
    low = high = 0
    if offsets is not None and (checked.is_causal or rows is not None):
        low, high = -queries, keys if rows is None else rows
        if not isinstance(offsets, jax.Array) and not is_traced(offsets):
            known = saturate(integers("query_offset", offsets)).clip(low, high)
            low, high = int(known.min()), int(known.max())
    tables = [x for x in map(PairTable.of, (keywords.mask, keywords.bias)) if x.is_full]
    by_entry = keywords.sparse_bias, keywords.edge_key, keywords.edge_value
    return Request(
        shape=(queries, keys),
        devices=devices,
        group=heads // key_heads,
        rows=rows,
        offsets=(low // TILE * TILE, -(-high // TILE) * TILE),  # Nearby ones share a program.
        is_causal=checked.is_causal,
        has_entries=any(x is not None and x.size > 0 for x in by_entry),
        tables=sum(x.values.nbytes for x in tables) / (2 * query.nbytes),
    )


def _plan_of(pattern: Mask | Pattern, problem: Problem, request: Request) -> Plan:
    queries, keys = request.shape
    if isinstance(pattern, Mask):
        return problem.plan_of(pattern, (queries if request.rows is None else request.rows, keys))
    if is_traced(pattern) or pattern._is_dynamic:
        raise TypeError(
            "sequence_parallel_attention plans its messages on the host, so the pattern must be "
            "concrete: make it outside jit, without dynamic=True, and close over it"
        )
    on_host: Any = jax.device_get(pattern)
    if pattern._is_grouped:
        on_host = jax.device_get(TopKPattern(on_host._grouped.by_query(), keys))
    plan: Plan = on_host._plan_with_places if request.has_entries else on_host._plan
    return plan


def _across_devices(mesh: Any, axis: str, problem: Problem, schedule: Schedule) -> Any:
    (options, inputs, structure), sinks = problem.operands(splits_tokens=True), None
    if options.takes_maximum:
        sinks, inputs = inputs.sinks, inputs._replace(sinks=None)
    if options.value_size:  # Only the key travels.
        inputs = inputs._replace(value=None)
    masking = _masking(problem, options, structure, schedule)
    structure = structure._replace(masking=masking._replace(mask=PairTable.of(masking.mask)))
    options, dtype = replace(options, is_causal=False), inputs.query.dtype
    # Plain XLA and the CPU's kernels work in float32 anyway, so no step need round its results.
    on_cpu = isinstance(mesh, jax.sharding.Mesh) and mesh.devices.flat[0].platform == "cpu"
    if on_cpu:
        options = replace(options, precision=jax.lax.Precision.HIGHEST)
    if on_cpu or options.backend == "xla":
        dtype = accumulator_dtype(dtype)
    local = functools.partial(_on_device, options, axis, dtype)
    inputs = _with_tables_to_split(options, inputs, schedule)
    outputs = map_over_tokens(local, mesh, axis, options, inputs, structure, schedule)
    return problem.results([(outputs, outputs.largest if options.takes_maximum else None)], sinks)


def _masking(
    problem: Problem, options: Options, structure: Structure, schedule: Schedule
) -> Masking:
    """The masking, plus what a step cannot tell from its own tokens: causality, and padding."""
    masking, queries, keys = structure.masking, schedule.queries, schedule.keys
    leading = (1,) * (problem.query.ndim - 1)
    tokens = jnp.arange(queries.length, dtype=np.int32).reshape(*leading, -1)
    if options.is_causal:
        masking = masking.up_to(tokens)
    # A unit that two devices share is padded with zeros on each. So is a query's row maximum
    # there, which would let the program overflow its weights unless its range of keys is empty.
    if masking.key_mask is None and not keys.is_aligned:
        masking = masking._replace(key_mask=jnp.ones((*leading, keys.length), bool))
    if masking.ranges is None and not queries.is_aligned and options.program is not None:
        masking = masking.within(jnp.zeros_like(tokens), jnp.full_like(tokens, keys.length))
    # A step's plan ends with a whole unit, even where the pattern ends inside a block.
    if problem.pattern_rows is not None and problem.pattern_rows % queries.unit:
        exists = structure.offsets < problem.pattern_rows - tokens
        masking = masking.within(jnp.zeros_like(tokens), exists * np.int32(keys.length))
    return masking


def _with_tables_to_split(options: Options, inputs: Inputs, schedule: Schedule) -> Inputs:
    program = options.program or Program.identity(np.float32)

    def to_split(number: int, values: jax.Array | None) -> PairTable:
        if values is None:
            return PairTable.of(None)
        if not values.size:
            # The pattern has no entries. XLA crashes on an empty operand of shard_map.
            stand_in = jnp.pad(values, [(0, int(n == 0)) for n in values.shape])
            return PairTable(stand_in, False, False)
        is_edges = number in options.edges
        if schedule.entries is not None and (is_edges or number == program.sparse_bias):
            width = values.shape[-1] if is_edges else math.prod(schedule.steps[0].plan.rows.block)
            flat = jax.lax.collapse(values, -2)[..., None, :]
            missing = schedule.keys.devices * schedule.entries.per_device * width - flat.shape[-1]
            padded = jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, missing)])
            return PairTable(padded, False, False, is_stored=True, has_vectors=is_edges)
        table = PairTable(values, *program.token_axes(number))
        # Unless a table has both token axes, its gradient is summed over the steps, so widen it.
        is_narrow = values.dtype == jnp.bfloat16 and not table.is_full
        return replace(table, values=values.astype(np.float32)) if is_narrow else table

    return inputs._replace(tables=tuple(itertools.starmap(to_split, enumerate(inputs.tables))))


def _on_device(
    options: Options,
    axis: str,
    dtype: Any,
    inputs: Inputs,
    structure: Structure,
    schedule: Schedule,
) -> Outputs:
    """The steps compute in `dtype`, but tokens travel in their own."""
    by_query, by_key = (
        functools.partial(rebalance, axis, x) for x in (schedule.queries, schedule.keys)
    )
    inputs = map_inputs(by_query, by_key, inputs)
    structure = map_structure(by_query, by_key, structure)
    if schedule.entries is not None:
        deliver = functools.partial(schedule.entries.deliver, axis)
        tables = (replace(x, values=deliver(x.values)) if x.is_stored else x for x in inputs.tables)
        inputs = inputs._replace(tables=tuple(tables))
    widened = inputs._replace(query=inputs.query.astype(dtype))
    outputs = attend_in_steps(options, axis, widened, structure, schedule)
    return map_outputs(by_query, outputs._replace(out=outputs.out.astype(inputs.query.dtype)))
