"""The public function for sequences that are split over a mesh axis."""

import functools
import inspect
import weakref
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backends.compiled.kernel_problem import query_positions
from .._backends.merging import by_head, merge_parts
from .._backends.operands import Inputs, Options, Outputs, Structure, leading_rank
from .._frontend.arguments import check_arguments
from .._frontend.attention import attention
from .._frontend.problem import Problem
from .._inputs import Shape
from .._patterns.indices import is_traced
from .._patterns.pattern import Pattern
from .._plans.engines import cached_plan
from .._primitives.tree_primitive import any_empty
from ..masks import Mask, full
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

    problem = Problem.of(checked)
    sizes = shape, devices, checked.query.shape[-2] // checked.key.shape[-2]
    if isinstance(problem.source, Mask):
        schedule = _schedule_of_mask(problem.source, *sizes)
    else:
        assert isinstance(pattern, Pattern)
        schedule = _schedule_of_pattern(pattern, *sizes, problem.options.is_causal)
    outputs = _across_devices(mesh, axis, replace(problem, source=full()), schedule)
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


@functools.lru_cache(maxsize=32)
def _schedule_of_mask(mask: Mask, shape: Shape, devices: int, group: int) -> Schedule:
    return make_schedule(cached_plan(mask, shape), shape, devices, group, is_causal=False)


_schedules: weakref.WeakKeyDictionary[Pattern, dict[Any, Schedule]] = weakref.WeakKeyDictionary()


def _schedule_of_pattern(pattern: Pattern, *arguments: Any) -> Schedule:
    if is_traced(pattern) or pattern._stored.by_key is None:
        raise TypeError(
            "sequence_parallel_attention plans its messages on the host, so the pattern must be "
            "concrete: make it outside jit, without dynamic=True, and close over it"
        )
    known = _schedules.setdefault(pattern, {})
    if arguments not in known:
        known[arguments] = make_schedule(jax.device_get(pattern._plan), *arguments)
    return known[arguments]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _across_devices(mesh: Any, axis: str, problem: Problem, schedule: Schedule) -> Outputs:
    options, inputs, structure = problem.operands()
    cuts, rank = structure.cuts, leading_rank(inputs)
    if options.is_causal:
        cuts = cuts.up_to(query_positions(inputs, structure))
    if cuts.key_mask is None and not schedule.keys.is_aligned:
        # A unit that two devices share is padded with zeros on each.
        cuts = cuts._replace(key_mask=jnp.ones((1,) * (rank + 1) + (schedule.keys.length,), bool))
    operands = Inputs(*inputs[:3]), structure._replace(cuts=cuts)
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
