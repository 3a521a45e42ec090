"""From checked arguments to the operands of the attention primitives."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.merging import by_head
from .._backends.operands import (
    Inputs,
    Masking,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    lowest,
)
from .._inputs import Shape
from .._patterns.pattern import Pattern
from .._plans.engines import Plan, cached_plan
from .._plans.groups import GroupedLists
from .._primitives.explicit_mesh import split_like
from ..masks import Mask, causal
from ..masks._mask import intersect
from .arguments import Arguments
from .keywords import Keywords, Sizes
from .scores import Scoring

# Kernels multiply the scale by log2(e), and divide by it. These limits keep that in range.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-60, 2.0**120


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    query: jax.Array
    key: jax.Array
    value: jax.Array
    source: Plan | GroupedLists | None  # None for a mask, which jit's caches would keep alive
    keywords: Keywords
    scoring: Scoring
    options: Options = field(metadata={"static": True})
    pattern_rows: int | None = field(metadata={"static": True})  # as in Arguments
    causal_in_plan: bool = field(metadata={"static": True})

    @staticmethod
    def of(checked: Arguments) -> "Problem":
        pattern, keywords = checked.pattern, checked.keywords
        query, scale = _fold_scale(checked.query, checked.scale)
        source: Plan | GroupedLists | None = None
        if isinstance(pattern, Pattern):
            source = pattern._grouped or (
                pattern._plan if keywords.sparse_bias is None else pattern._plan_with_places
            )
        has_rows = pattern is not None or (checked.is_causal and keywords.offsets is None)
        # A mask takes the cut into its plan, which then orders its rows by their true cost.
        in_plan = source is None and checked.is_causal and has_rows
        options = Options(
            scale=scale,
            is_causal=checked.is_causal and not in_plan,
            pattern_has_rows=has_rows,
            dropout_rate=checked.dropout_rate,
            reproducible=checked.reproducible,
            precision=checked.precision,
            backend=checked.backend,
        )
        rest = Scoring.of(checked), options, checked.pattern_rows, in_plan
        return Problem(query, checked.key, checked.value, source, keywords, *rest)

    def plan_of(self, mask: Mask, shape: Shape) -> Plan:
        return cached_plan(intersect(mask, causal()) if self.causal_in_plan else mask, shape)

    def operands(self) -> tuple[Options, Inputs, Structure]:
        """With no plan yet. Pass the outputs on them through `finish`."""
        query, given, options, scale = self.query, self.keywords, self.options, None
        sizes = Sizes.of(query, self.key)
        if given.scale is not None:
            query, scale = _take_out_scale(query, given.scale)
        sinks, common = self._sinks_and_common_alibi(Inputs(query, self.key, self.value))
        if sinks is not None and common is not None:
            sinks += common

        masking = Masking(given.key_mask, given.mask, None, given.query_ids, given.key_ids)
        if given.starts is not None:
            starts = jnp.broadcast_to(given.starts, (*given.starts.shape[:-1], sizes.queries))
            masking = masking.within(starts, given.stops)
        rows = near = beyond = None
        if given.offsets is not None:
            near = self._near_offsets()
            if self.scoring.score_mod is not None:  # It sees the whole score.
                beyond = self._distance_past_near_offsets()
            if self.pattern_rows is not None:
                rows = given.offsets.nearest.clip(-sizes.queries, self.pattern_rows)
            if options.is_causal:
                tokens = jnp.arange(sizes.queries, dtype=np.int32)[(None,) * (query.ndim - 1)]
                # The last key bounds the sum, which might otherwise overflow.
                last = tokens + jnp.minimum(near, sizes.keys - tokens)
                options, masking = replace(options, is_causal=False), masking.up_to(last)
        program, tables = self.scoring.program(options, given, sizes, near, beyond)
        inputs = Inputs(query, self.key, self.value, tables, sinks)
        return replace(options, program=program), inputs, Structure(None, masking, rows, scale)

    def finish(self, outputs: Outputs) -> Outputs:
        """Takes the part of ALiBi that `operands` left out from the lse."""
        sinks, table = self._sinks_and_common_alibi(outputs)
        if table is None:
            return outputs
        common, nothing = by_head(table), lowest(table)
        fixed = jax.lax.stop_gradient(common)
        row_max = jnp.where(outputs.is_empty, nothing, (outputs.row_max - fixed).clip(nothing))
        log_sum = jnp.where(outputs.is_empty, nothing, outputs.log_sum - (common - fixed))
        if sinks is not None:
            # A sink that leads its row is put back as it was given, since the sum has rounded it.
            sink = jax.lax.stop_gradient(by_head(sinks))
            row_max = jnp.where(outputs.row_max == sink + fixed, sink, row_max)
        return Outputs(outputs.out, log_sum, row_max)

    def _sinks_and_common_alibi(self, lead: Inputs | Outputs) -> tuple[Any, Any]:
        """Tables that are split over devices as `lead` is, or None.

        The second is what ALiBi takes from all of a head's scores for the way past `_near_offsets`.
        """
        given, slopes, distance = self.keywords, None, None
        if given.offsets and given.slopes is not None and self.scoring.score_mod is None:
            slopes, distance = given.slopes, self._distance_past_near_offsets()
        tables = split_like(lead, (given.sinks, given.misread, slopes, distance))
        sinks, misread, slopes, distance = tables
        if misread is not None:
            # A NaN sink spoils all of its head's results, at no cost to the others.
            absent = np.array(-np.inf, accumulator_dtype(self.query.dtype))
            sinks = jnp.where(misread, np.nan, absent if sinks is None else sinks)
        return sinks, None if slopes is None else _rounded(slopes * distance)

    def _distance_past_near_offsets(self) -> Any:
        offsets = self.keywords.offsets
        assert offsets is not None
        cut_off = abs(offsets.nearest - self._near_offsets())
        return offsets.excess + cut_off.astype(offsets.excess.dtype)

    def _near_offsets(self) -> jax.Array:
        """No farther out than puts all queries before, or after, all keys.

        Going on from there adds the same to all of a query's distances. Left in the scores, that
        term would round them away.
        """
        assert self.keywords.offsets is not None
        near: jax.Array = self.keywords.offsets.nearest.clip(
            -self.query.shape[-3], self.key.shape[-3]
        )
        return near


def _rounded(product: jax.Array) -> jax.Array:
    """Keeps XLA from fusing a product with a sum, which an `optimization_barrier` does not.

    XLA repeats the sum for each of its uses. Fused in only some, a large one would differ from
    itself by whole units, and those go into an exponent.
    """
    return jnp.maximum(product, lowest(product))


def _fold_scale(query: jax.Array, scale: float) -> tuple[jax.Array, float]:
    """A query and a positive scale within the limits, with the same product."""
    if abs(scale) < _SMALLEST_SCALE:
        # With 1 in its place, the query's gradient could overflow before it is scaled down.
        return query * (scale / _SMALLEST_SCALE), _SMALLEST_SCALE
    halvings = max(math.frexp(scale / _LARGEST_SCALE)[1], 0)
    factor = math.copysign(2.0**halvings, scale)  # rounds nothing
    return (query if factor == 1 else query * factor), scale / factor


def _take_out_scale(query: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for a traced scale.

    The query's factor is a power of two, so it rounds nothing, yet it carries every derivative.
    """
    fixed = jax.lax.stop_gradient(scale)
    # The scale's gradient comes from the query's, which must not leave float16's narrow range.
    smallest, in_its_place = (2.0**-8,) * 2 if query.dtype == np.float16 else (_SMALLEST_SCALE, 0.5)
    is_tiny, mantissa = abs(fixed) < smallest, jnp.maximum(jnp.frexp(abs(fixed))[0], 0.5)
    is_huge = abs(fixed) > _LARGEST_SCALE
    size = jnp.where(is_huge, abs(fixed) / 256, abs(fixed))
    size = jnp.where(is_tiny, 2 * mantissa * in_its_place, size)
    power = jnp.where(is_huge, 256, 1)
    factor = jnp.where(is_tiny, fixed / size, jnp.sign(fixed) * power) + (scale - fixed) / size
    return (query.astype(factor.dtype) * factor).astype(query.dtype), size
