"""From checked arguments to the operands of the attention primitives."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from .._backends.operands import Cuts, Inputs, Options, Structure
from .._patterns.pattern import Pattern
from .._plans.engines import Plan
from ..masks import Mask, causal, full
from .arguments import Arguments
from .dropout import draws
from .keywords import Keywords, Sizes

# Kernels hold the scale in float32, and divide by it.
_SMALLEST_SCALE = 2.0**-60


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    query: jax.Array
    key: jax.Array
    value: jax.Array
    source: Mask | Plan
    keywords: Keywords
    options: Options = field(metadata={"static": True})
    broadcast_dropout: bool = field(metadata={"static": True})

    @staticmethod
    def of(checked: Arguments) -> "Problem":
        query, pattern, keywords, factor = (
            checked.query,
            checked.pattern,
            checked.keywords,
            checked.scale,
        )
        # Kernels take a positive scale. Negating the query instead is exact.
        if abs(factor) < _SMALLEST_SCALE:
            query, factor = query * factor, 1.0
        elif factor < 0:
            query, factor = -query, -factor

        source: Mask | Plan
        if isinstance(pattern, Pattern):
            source = pattern._plan if keywords.sparse_bias is None else pattern._plan_with_places
        else:
            source = full() if pattern is None else pattern
        has_rows = pattern is not None or (checked.is_causal and keywords.offsets is None)
        # A mask takes the cut into its plan, which then orders its rows by their true cost.
        if in_plan := isinstance(source, Mask) and checked.is_causal and has_rows:
            assert isinstance(source, Mask)
            source &= causal()
        options = Options(
            scale=factor,
            is_causal=checked.is_causal and not in_plan,
            pattern_has_rows=has_rows,
            softcap=checked.softcap,
            dropout_rate=checked.dropout_rate,
            reproducible=checked.reproducible,
            precision=checked.precision,
            backend=checked.backend,
        )
        return Problem(
            query, checked.key, checked.value, source, keywords, options, checked.broadcast_dropout
        )

    def operands(self) -> tuple[Inputs, Structure]:
        """With no plan yet."""
        query, given, scale = self.query, self.keywords, None
        sizes = Sizes.of(query, self.key)
        if given.scale is not None:
            query, scale = _take_out_scale(query, given.scale)
        scores = given.bias, given.sparse_bias, given.slopes, given.sinks

        cuts = Cuts(given.key_mask, given.mask, None, given.query_ids, given.key_ids)
        if given.starts is not None:
            starts = jnp.broadcast_to(given.starts, (*given.starts.shape[:-1], sizes.queries))
            cuts = cuts.within(starts, given.stops)
        query_draws = key_draws = None
        if self.options.dropout_rate:
            query_draws, key_draws = draws(
                given.dropout_rng, sizes, given.offsets, self.broadcast_dropout
            )
        structure = Structure(None, cuts, given.offsets, scale, query_draws, key_draws)
        return Inputs(query, self.key, self.value, *scores), structure


def _take_out_scale(query: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A query and a positive constant with the same product.

    The query's factor is exactly 1 or -1, so it rounds nothing, yet it carries every derivative.
    """
    fixed = jax.lax.stop_gradient(scale)
    is_tiny = abs(fixed) < _SMALLEST_SCALE
    size = jnp.where(is_tiny, 1, abs(fixed))
    factor = jnp.where(is_tiny, fixed, jnp.sign(fixed)) + (scale - fixed) / size
    return (query.astype(factor.dtype) * factor).astype(query.dtype), size
