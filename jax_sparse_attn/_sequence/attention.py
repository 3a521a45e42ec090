"""The public function for sequences that are split over a mesh axis."""

import functools
import inspect
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backends.compiled.kernel_problem import query_positions
from .._backends.merging import by_head, merge_parts
from .._backends.operands import Inputs, Options, Outputs, Structure, leading_rank
from .._frontend.arguments import check_arguments
from .._frontend.attention import NO_PATTERN, attention
from .._frontend.memo import memo_of
from .._frontend.problem import Problem
from .._inputs import Shape, is_traced
from .._patterns.pattern import Pattern
from .._patterns.top_k import TopKPattern
from .._plans.engines import Plan
from .._primitives.tree_primitive import any_empty
from ..masks import Mask
from .exchange import map_inputs, map_outputs, map_structure, rebalance
from .schedule import Schedule, make_schedule
from .shards import map_over_tokens
from .steps import attend_in_steps

_UNSUPPORTED = ("query_offset", "mask", "bias", "sparse_bias", "alibi_slopes")


def sequence_parallel_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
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
      **options: those of `attention`, except `query_offset`, `mask`, `bias`, `sparse_bias` and
        `alibi_slopes`. They have the same effect, dropout's draws included.

    Returns:
      What `attention` does, in natural order, with the tokens split over `axis`.
    """
    given = inspect.signature(attention).bind(q, k, v, pattern, **options)
    given.apply_defaults()
    if refused := [name for name in _UNSUPPORTED if given.arguments[name] is not None]:
        raise ValueError(
            f"sequence_parallel_attention does not take {' or '.join(refused)}: use attention, "
            "with the batch or the heads split over the devices"
        )
    checked = check_arguments(**given.arguments)
    shape = checked.query.shape[-3], checked.key.shape[-3]
    devices = _checked_devices(mesh, axis, shape)
    if any_empty(checked.query, checked.key):
        return attention(q, k, v, pattern, **options)

    problem, source = Problem.of(checked), NO_PATTERN if pattern is None else pattern
    layout = shape, devices, checked.query.shape[-2] // checked.key.shape[-2]
    memo, key = memo_of(source), (*layout, checked.is_causal)
    if key not in memo:
        plan = _plan_of(source, problem, shape)
        schedule = make_schedule(plan, *layout, problem.options.is_causal)
        # A new function, so that its compiled programs are freed with the schedule.
        memo[key] = schedule, jax.jit(functools.partial(_across_devices), static_argnums=(0, 1))
    schedule, across_devices = memo[key]
    outputs = across_devices(mesh, axis, replace(problem, source=None), schedule)
    return (outputs.out, outputs.lse) if checked.return_lse else outputs.out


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


def _plan_of(pattern: Mask | Pattern, problem: Problem, shape: Shape) -> Plan:
    if isinstance(pattern, Mask):
        return problem.plan_of(pattern, shape)
    if is_traced(pattern) or pattern._is_dynamic:
        raise TypeError(
            "sequence_parallel_attention plans its messages on the host, so the pattern must be "
            "concrete: make it outside jit, without dynamic=True, and close over it"
        )
    on_host: Any = jax.device_get(pattern)
    if pattern._is_grouped:
        on_host = jax.device_get(TopKPattern(on_host._grouped.by_query(), shape[1]))
    plan: Plan = on_host._plan
    return plan


def _across_devices(mesh: Any, axis: str, problem: Problem, schedule: Schedule) -> Outputs:
    options, inputs, structure = problem.operands()
    masking, rank = structure.masking, leading_rank(inputs)
    if options.is_causal:
        masking = masking.up_to(query_positions(inputs, structure))
    if masking.key_mask is None and not schedule.keys.is_aligned:
        # A unit that two devices share is padded with zeros on each.
        masking = masking._replace(
            key_mask=jnp.ones((1,) * (rank + 1) + (schedule.keys.length,), bool)
        )
    operands = Inputs(*inputs[:3]), structure._replace(masking=masking)
    local = functools.partial(_on_device, replace(options, is_causal=False), axis)
    outputs = map_over_tokens(local, mesh, axis, *operands, schedule)
    if inputs.sinks is None:
        return outputs
    return merge_parts([outputs], by_head(inputs.sinks))


def _on_device(
    options: Options, axis: str, inputs: Inputs, structure: Structure, schedule: Schedule
) -> Outputs:
    by_query, by_key = (
        functools.partial(rebalance, axis, x) for x in (schedule.queries, schedule.keys)
    )
    operands = map_inputs(by_query, by_key, inputs), map_structure(by_query, by_key, structure)
    return map_outputs(by_query, attend_in_steps(options, axis, *operands, schedule))
