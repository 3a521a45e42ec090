"""Says what a call of `attention` would run, from the route that its lowering follows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from .._backends.call import Call
from .._backends.kernel_families import SHORT_SEQUENCE, Kernels
from .._backends.result_types import accumulator_dtype
from .._backends.route import Route, route
from .._inputs import is_traced
from .._patterns.pattern import Pattern
from .._patterns.union import PatternUnion, sides_of
from .._plans.engines import cached_tiles
from .._plans.fill import measure
from .._primitives.attention import forward
from ..masks import Mask, causal
from ..masks._boxes import TILE
from ..masks._mask import intersect
from .attention import NO_PATTERN, attention


@dataclass(frozen=True)
class Report:
    """What `explain` found. It prints as a few lines.

    Attributes:
      route, backward_route: the way and the kernels, such as "reordered tiles, wgmma". Those of
        a union's sides are joined by " | ".
      kept_pairs: the pattern's, over all examples and heads; None if it is traced.
      computed_pairs: the most that the forward kernels evaluate, before keywords skip any.
      scratch_bytes: what the kernels take beside their operands and results, with backward.
      notes: what costs speed here, and what to write instead.
    """

    route: str
    backward_route: str
    kept_pairs: int | None
    computed_pairs: int
    scratch_bytes: int
    notes: tuple[str, ...]

    def __str__(self) -> str:
        kept = "an unknown number" if self.kept_pairs is None else f"{self.kept_pairs:,}"
        lines = [
            f"forward:  {self.route}",
            f"backward: {self.backward_route}",
            f"pairs:    {kept} kept, at most {self.computed_pairs:,} computed",
            f"scratch:  {self.scratch_bytes / 2**20:,.1f} MiB",
        ]
        return "\n".join(lines + [f"note:     {note}" for note in self.notes])


def explain(
    query: Any,
    key: Any,
    value: Any,
    pattern: Mask | Pattern | PatternUnion | None = None,
    *,
    device: Any = None,
    **keywords: Any,
) -> Report:
    """Which kernels `attention` would run with these arguments, and why. It runs none.

    Any array may be a `jax.ShapeDtypeStruct`. The answer is for one device, and the backward pass
    is that of the gradients of query, key and value.

    Args:
      device: a `jax.Device`, or "cpu", "sm_80" or "sm_90", which need not be present. By default,
        JAX's first device.
      **keywords: those of `attention`.
    """
    platform, is_hopper = _platform(jax.devices()[0] if device is None else device)
    leaves, tree = jax.tree.flatten((query, key, value, pattern, keywords))
    abstract = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}

    def attend(traced: dict[int, Any]) -> Any:
        *arguments, named = jax.tree.unflatten(tree, map(traced.get, range(len(leaves)), leaves))
        return attention(*arguments, **named)

    calls = [*_calls(jax.make_jaxpr(attend)(abstract).jaxpr)]
    sides = [
        _of_one_call(platform, is_hopper, side, keywords, *call)
        for side, call in zip(sides_of(pattern), calls, strict=True)
    ]
    if len(sides) == 1:
        return sides[0]
    kept = None
    if all(x.kept_pairs is not None for x in sides):
        kept = _kept_by_union(pattern, keywords, Call.of(None, "forward", *calls[0][0]))
    return Report(
        " | ".join(x.route for x in sides),
        " | ".join(x.backward_route for x in sides),
        kept,
        sum(x.computed_pairs for x in sides),
        max(x.scratch_bytes for x in sides),
        tuple(dict.fromkeys(note for x in sides for note in x.notes)),
    )


def _of_one_call(
    platform: str | None,
    is_hopper: bool,
    pattern: Any,
    keywords: dict[str, Any],
    operands: Any,
    turns: int,
) -> Report:
    call = Call.of(platform, "forward", *operands)
    if any(0 in x.shape for x in jax.tree.leaves(operands[1:])):
        return Report("nothing to compute", "nothing to compute", 0, 0, 0, ())
    options = replace(call.options, is_differentiated=True)
    ahead, back = route(call), route(replace(call, direction="backward", options=options))
    kept, computed = _kept_pairs(pattern, keywords, call), turns * _computed_pairs(ahead)
    return Report(
        _describe(ahead, is_hopper),
        _describe(back, is_hopper),
        kept,
        computed,
        max(map(_scratch_bytes, (ahead, back))),
        tuple(_notes(ahead, kept, computed)),
    )


def _platform(device: Any) -> tuple[str | None, bool]:
    """The platform of `device`, and whether it is a Hopper GPU."""
    if isinstance(device, jax.Device):
        capability = str(getattr(device, "compute_capability", ""))
        is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
        return "cuda" if is_cuda else {"cpu": "cpu"}.get(device.platform), capability == "9.0"
    if device not in ("cpu", "sm_80", "sm_90"):
        raise ValueError(f'device must be a jax.Device, "cpu", "sm_80" or "sm_90", got {device!r}')
    return "cpu" if device == "cpu" else "cuda", device == "sm_90"


def _calls(jaxpr: Jaxpr, turns: int = 1) -> Iterator[tuple[Any, int]]:
    """The types of each forward call's operands, and how often a loop runs it."""
    for equation in jaxpr.eqns:
        if (operands := forward.operands_of(equation)) is not None:
            yield operands, turns
        for inner in jaxprs_in_params(equation.params):
            yield from _calls(inner, turns * equation.params.get("length", 1))


def _kernels(chosen: Route, is_hopper: bool) -> Kernels:
    return chosen.hopper_kernels if is_hopper else chosen.kernels


def _describe(chosen: Route, is_hopper: bool) -> str:
    call, (by_query, by_key, _) = chosen.call, _kernels(chosen, is_hopper)
    if call.platform == "cpu":
        by_query = by_key = "CPU" if by_query == "auto" else f"CPU {by_query}"
    words = [
        chosen.way,
        *["GQA packing"] * chosen.packs_heads,
        *["split-K"] * chosen.splits_keys,
        by_query
        if call.direction == "forward" or by_key == by_query
        else f"{by_query} and {by_key}",
    ]
    return ", ".join(words)


def _kept_pairs(pattern: Mask | Pattern | None, keywords: dict[str, Any], call: Call) -> int | None:
    matrices = call.examples * call.heads
    if isinstance(pattern, Pattern):
        leaves = jax.tree.leaves(pattern)
        if is_traced(pattern) or any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
            return None
        return round(float(pattern.density) * math.prod(pattern.shape) * matrices)
    mask, shape = (
        NO_PATTERN if pattern is None else pattern,
        (call.keys if call.has_offset else call.queries, call.keys),
    )
    if keywords.get("is_causal") and call.options.pattern_has_rows:
        mask = intersect(mask, causal())
    tiles = cached_tiles(mask, shape).tiles
    assert tiles is not None
    return measure(tiles, shape)[0] * matrices // math.prod(tiles.batch_shape)


def _kept_by_union(union: Any, keywords: dict[str, Any], call: Call) -> int:
    """Counts by running attention on zeros: `exp(lse)` is then the number of a row's pairs."""
    leading = [x._batch_shape if isinstance(x, Mask) else x.batch_shape for x in sides_of(union)]
    batch = np.broadcast_shapes(*(x[:-1] for x in leading))
    heads = {x[-1] for x in leading if x and x[-1] > 1} or {1}
    queries, keys = union.shape
    query = np.zeros((*batch, queries, max(heads), 1), np.float32)
    key = np.zeros((*batch, keys, min(heads), 1), np.float32)
    offset = None if keywords.get("query_offset") is None else 0
    with jax.ensure_compile_time_eval():
        _, lse = attention(
            query, key, key, union, query_offset=offset, return_lse=True, backend="xla"
        )
    pairs = int(np.exp(np.asarray(lse, np.float64)).round().sum())
    return pairs * call.examples * call.heads // (math.prod(batch) * max(heads))


def _computed_pairs(chosen: Route) -> int:
    call, plan = chosen.call, chosen.call.plan
    lists = chosen.blocks.rows if chosen.blocks else plan.rows if chosen.way == "rows" else None
    block_rows, tiles = (-(-n // TILE) for n in (call.queries, call.keys))
    if lists is not None:
        pairs = lists.num_entries * math.prod(lists.block)
        pairs = min(pairs, call.queries * lists.longest[0]) if call.has_offset else pairs
    elif chosen.subplans:
        pairs = sum(subplan.tiles.max_tiles for subplan in chosen.subplans) * TILE**2
    else:
        block_rows += call.has_offset and not chosen.is_by_row
        listed = block_rows * tiles if plan.tiles is None else plan.tiles.max_tiles
        if call.has_offset and plan.tiles is not None:
            listed = min(
                listed, (block_rows + chosen.is_by_row) * 2 * plan.tiles.longest, block_rows * tiles
            )
        pairs = listed * (SHORT_SEQUENCE if chosen.kernels.by_query == "short" else TILE) ** 2
    return pairs * call.examples * (call.key_heads if chosen.packs_heads else call.heads)


def _scratch_bytes(chosen: Route) -> int:
    call, wide = chosen.call, accumulator_dtype(chosen.call.dtype).itemsize
    rows = call.examples * call.heads * call.queries
    keys = call.examples * call.key_heads * call.keys * (call.width + call.value_width)
    sizes = [
        (chosen.scratch + chosen.whole_scratch) * wide * (call.platform == "cuda"),
        (chosen.group_splits > 1) * chosen.group_splits * keys * chosen.key_gradient_dtype.itemsize,
        (chosen.blocks is not None and call.direction == "backward") * rows * 4 * wide,
    ]
    return sum(sizes)


def _notes(chosen: Route, kept: int | None, computed: int) -> Iterator[str]:
    call = chosen.call
    if not chosen.is_compiled:
        yield "Plain XLA is much slower than the CPU and CUDA kernels, which backend=None runs."
        return
    if call.platform == "cuda" and not (
        call.fits_tensor_cores or chosen.hopper_kernels.by_query == "latent"
    ):
        yield (
            "The fastest GPU kernels take bfloat16 or float16, and heads of at most 256, or of 576 "
            "with value_size, for listed keys or with no gradient."
        )
    if call.has_offset and call.queries > TILE and route(replace(call, has_offset=False)).gathers:
        yield "With no query_offset, this pattern would run as gathered blocks, which is faster."
    if call.platform == "cuda" and call.options.needs_nvrtc:
        yield "NVRTC compiles these kernels at their first call, and they are then cached on disk."
    if kept and call.queries >= TILE and computed > 4 * kept and chosen.way != "reordered tiles":
        yield (
            f"Only {kept / computed:.1%} of the computed pairs are kept. Order the tokens so "
            "that kept pairs lie together, or build the pattern from jsa.masks, whose structure "
            "the planner then uses."
        )
