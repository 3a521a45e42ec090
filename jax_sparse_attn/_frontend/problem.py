"""From checked arguments to the operands of the attention primitives."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.merging import by_head, merge_states
from .._backends.operands import Inputs, Masking, Options, Outputs, Structure, lowest
from .._backends.result_types import accumulator_dtype, leading_rank
from .._inputs import Shape
from .._patterns.pattern import Pattern
from .._patterns.union import sides_of
from .._plans.engines import cached_plan
from .._plans.groups import GroupedLists
from .._plans.plan import Plan
from .._primitives.explicit_mesh import split_like, split_over
from ..masks import Mask, causal
from ..masks._mask import intersect
from .arguments import Arguments
from .keywords import Keywords, Sizes
from .overlap import without_pairs_of
from .scores import Scoring, amended

# Kernels multiply the scale by log2(e), and divide by it. These limits keep that in range.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-60, 2.0**120


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """A call, or one side of a call on a union."""

    query: jax.Array
    key: jax.Array
    value: jax.Array | None
    # None for a mask, which is passed separately, since jit's caches would keep it alive.
    source: Plan | GroupedLists | None
    keywords: Keywords
    scoring: Scoring
    options: Options = field(metadata={"static": True})
    pattern_rows: int | None = field(metadata={"static": True})  # as in Arguments
    causal_in_plan: bool = field(metadata={"static": True})
    return_lse: bool = field(metadata={"static": True})

    @staticmethod
    def of_sides(checked: Arguments, **how: bool) -> list["Problem"]:
        return [Problem.of(checked, side, **how) for side in range(len(checked.pattern_rows))]

    @staticmethod
    def of(
        checked: Arguments, side: int = 0, in_chunks: bool = True, with_places: bool = False
    ) -> "Problem":
        """Without `in_chunks`, lists that queries share are written out for each."""
        pattern, keywords = sides_of(checked.pattern)[side], checked.keywords
        query, scale = _fold_scale(checked.query, checked.scale)
        source: Plan | GroupedLists | None = None
        edges = keywords.edge_key, keywords.edge_value
        if has_edges := any(x is not None for x in edges):
            keywords = keywords._replace(edge_value=None if edges[0] is edges[1] else edges[1])
        if isinstance(pattern, Pattern):
            with_places |= keywords.sparse_bias is not None or has_edges
            source = pattern._grouped if in_chunks and not has_edges else None
            source = source or (pattern._plan_with_places if with_places else pattern._plan)
        has_rows = pattern is not None or (checked.is_causal and keywords.offsets is None)
        # A mask takes causality into its plan, which then orders its rows by their true cost.
        in_plan = source is None and checked.is_causal and has_rows
        options = Options(
            scale=scale,
            is_causal=checked.is_causal and not in_plan,
            pattern_has_rows=has_rows,
            value_size=checked.value_size,
            # Indices into (edge_key, edge_value), until `operands` appends those to the tables.
            edges=(
                None if edges[0] is None else 0,
                None if edges[1] is None else int(edges[0] is not edges[1]),
            ),
            takes_maximum=checked.return_max,
            dropout_rate=checked.dropout_rate,
            reproducible=checked.reproducible,
            precision=checked.precision,
            backend=checked.backend,
        )
        rest = Scoring.of(checked), options, checked.pattern_rows[side], in_plan, checked.return_lse
        return Problem(query, checked.key, checked.value, source, keywords, *rest)

    def plan_of(self, mask: Mask, shape: Shape) -> Plan:
        return cached_plan(intersect(mask, causal()) if self.causal_in_plan else mask, shape)

    def operands(self, splits_tokens: bool = False) -> tuple[Options, Inputs, Structure]:
        """The primitives' operands, with no plan yet. Pass their outputs through `results`."""
        for name in ("query", "key", "value"):
            array = getattr(self, name)
            if not splits_tokens and array is not None and (names := split_over(array, -3)):
                raise ValueError(
                    f"{name} has its tokens split over the Explicit mesh axes {names}: use "
                    "sequence_parallel_attention, or gather them with jax.reshard"
                )
        value = self.key if self.value is None else self.value
        given, options, sizes = self.keywords, self.options, Sizes.of(self.query, self.key)
        query, scale, factor = take_out_scale(self.query, given.scale)
        sinks, common = self._sinks_and_common_alibi(Inputs(query, self.key, value))
        if sinks is not None and common is not None:
            sinks += common

        masking = Masking(given.key_mask, given.mask, None, given.query_ids, given.key_ids)
        if given.starts is not None:
            starts = jnp.broadcast_to(given.starts, (*given.starts.shape[:-1], sizes.queries))
            masking = masking.within(starts, given.stops)
        rows = near = beyond = None
        if given.offsets is not None:
            near = self._near_offsets()
            if self.scoring.score_mod is not None:  # It must see ALiBi's whole term.
                beyond = self._distance_past_near_offsets()
            if self.pattern_rows is not None:
                rows = given.offsets.nearest.clip(-sizes.queries, self.pattern_rows)
            if options.is_causal:
                tokens = jnp.arange(sizes.queries, dtype=np.int32)[(None,) * (query.ndim - 1)]
                # The last key bounds the sum, which might otherwise overflow.
                last = tokens + jnp.minimum(near, sizes.keys - tokens)
                options, masking = replace(options, is_causal=False), masking.up_to(last)
        program, tables = self.scoring.program(options, given, sizes, factor, near, beyond)
        of_key, of_value = (None if n is None else len(tables) + n for n in options.edges)
        if options.has_edges:
            tables = (*tables, given.edge_key, given.edge_value)
        inputs = Inputs(query, self.key, value, tables, sinks)
        options = replace(options, program=program, edges=(of_key, of_value))
        return options, inputs, Structure(None, masking, rows, scale)

    def results(self, states: Sequence[tuple[Outputs, Any]], sinks: jax.Array | None) -> Any:
        """`attention`'s results, from `attend`'s states on disjoint keys and any sinks they lack.

        An lse of -inf that nobody asked for must not leave the jit: it would trip jax.debug_infs.
        """
        softmaxes, maxima = zip(*states, strict=True)
        outputs = softmaxes[0]
        if len(states) > 1 or sinks is not None:
            outputs = merge_states(softmaxes, None if sinks is None else by_head(sinks))
        outputs = self._finish(outputs)
        results = [outputs.out, *([outputs.lse] if self.return_lse else [])]
        if self.options.takes_maximum:
            largest, (_, common) = jnp.stack(maxima), self._sinks_and_common_alibi(outputs)
            largest = largest.max(axis=(0, -2), initial=-np.inf)
            results.append(
                largest if common is None else largest - jax.lax.stop_gradient(common[..., 0, 0])
            )
        return results[0] if len(results) == 1 else tuple(results)

    def unfinished(self, lse: jax.Array, inputs: Inputs) -> jax.Array:
        """An lse from `results` as the kernels had it, before `_finish`."""
        _, common = self._sinks_and_common_alibi(inputs)
        return lse if common is None else lse + by_head(common)

    def _finish(self, outputs: Outputs) -> Outputs:
        """Subtracts from the lse the common ALiBi term, which `operands` left out."""
        sinks, table = self._sinks_and_common_alibi(outputs)
        if table is None:
            return outputs
        common, nothing = by_head(table), lowest(table)
        fixed = jax.lax.stop_gradient(common)
        row_max = jnp.where(outputs.is_empty, nothing, (outputs.row_max - fixed).clip(nothing))
        log_sum = jnp.where(outputs.is_empty, nothing, outputs.log_sum - (common - fixed))
        if sinks is not None:
            # A sink that is its row's maximum is restored as given: adding the term rounded it.
            sink = jax.lax.stop_gradient(by_head(sinks))
            row_max = jnp.where(outputs.row_max == sink + fixed, sink, row_max)
        return Outputs(outputs.out, log_sum, row_max)

    def _sinks_and_common_alibi(self, lead: Inputs | Outputs) -> tuple[Any, Any]:
        """The sinks and the common ALiBi term, as tables sharded like `lead`. Either may be None.

        ALiBi takes that term from all of a head's scores, for the distance past `_near_offsets`.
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
        clipped = abs(offsets.nearest - self._near_offsets())
        return offsets.excess + clipped.astype(offsets.excess.dtype)

    def _near_offsets(self) -> jax.Array:
        """The offsets, clipped to where all queries stand just before, or just after, all keys.

        Going farther adds the same amount to all of a query's distances. Left in the scores, that
        term would round away their differences.
        """
        assert self.keywords.offsets is not None
        near: jax.Array = self.keywords.offsets.nearest.clip(
            -self.query.shape[-3], self.key.shape[-3]
        )
        return near


def operands_of_sides(
    mask: Mask, problems: Sequence[Problem]
) -> Iterator[tuple[Options, Inputs, Structure]]:
    """Each side's operands, with its plan or GroupedLists. No two sides keep the same pair."""
    earlier: list[tuple[Plan | GroupedLists, Any]] = []
    for problem in problems:
        (options, inputs, structure), source = problem.operands(), problem.source
        if source is None:
            keys = inputs.key.shape[-3]
            rows = inputs.query.shape[-3] if structure.offsets is None else keys
            source = problem.plan_of(mask, (rows, keys))
        for other in earlier:
            options, inputs = amended(options, inputs, partial(without_pairs_of, *other))
        earlier.append((source, structure.offsets))
        plan = source.with_rank(leading_rank(inputs)) if isinstance(source, Plan) else source
        yield options, inputs, structure._replace(plan=plan)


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


def take_out_scale(query: jax.Array, scale: jax.Array | None) -> tuple[jax.Array, Any, Any]:
    """`_fold_scale` for a traced scale: the query, a positive scale, and a factor for the scores.

    What the positive scale leaves is a power of two, so it rounds only subnormal numbers, yet it
    carries every derivative. The query takes it, at no cost to the kernels. Only in float16 do the
    scores, since the query's gradient may leave that range where the scale's does not.
    """
    if scale is None:
        return query, None, None
    fixed = jax.lax.stop_gradient(scale)
    is_tiny, mantissa = abs(fixed) < _SMALLEST_SCALE, jnp.maximum(jnp.frexp(abs(fixed))[0], 0.5)
    is_huge = abs(fixed) > _LARGEST_SCALE
    size = jnp.where(is_tiny, mantissa, jnp.where(is_huge, abs(fixed) / 256, abs(fixed)))
    power = jnp.where(is_huge, 256, 1)
    factor = jnp.where(is_tiny, fixed / size, jnp.sign(fixed) * power) + (scale - fixed) / size
    if query.dtype == np.float16:
        return query, size, factor
    return (query.astype(factor.dtype) * factor).astype(query.dtype), size, None
