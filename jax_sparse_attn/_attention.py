"""The public attention function."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from ._arguments import check_arguments
from ._backends.kernel_problem import query_positions
from ._backends.operands import Cuts, Inputs, Options, Outputs, Structure
from ._backends.parts import by_head
from ._dropout import draws
from ._keywords import Keywords, Sizes
from ._patterns.pattern import Pattern
from ._plans.engines import Plan, cached_plan, cached_tiles
from ._primitives.attention import forward
from ._primitives.tree_primitive import any_empty
from .masks import Mask, causal, full

# Kernels hold the scale in float32, and divide by it.
_SMALLEST_SCALE = 2.0**-60


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    pattern: Mask | Pattern | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    key_mask: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    sparse_bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    precision: PrecisionLike = None,
    reproducible: bool = False,
    backend: str | None = None,
) -> Any:
    """`softmax(scale * query @ key.T) @ value` over the kept pairs, at the cost of those pairs.

    A pair is kept if the pattern and every keyword keep it. A query with no kept key gives output
    0, lse -inf (or its sink) and zero gradients. Array keywords may change without a recompile.
    Differentiable in query, key, value, scale, both biases, the slopes and the sinks, in forward
    and reverse mode, to any order. Below, B is the batch axes, i a query's position and j a key's.

    Args:
      query: `[..., T, N, D]`, in bfloat16, float16, float32 or float64.
      key: `[..., S, K, D]`. N is a multiple of K; query head n reads key head `n // (N // K)`.
      value: `[..., S, K, Dv]`. D and Dv are at most 576.
      pattern: a mask, a pattern of shape `(T, S)`, or None for all pairs. Its leading axes
        broadcast against `(..., N)`; a head axis of size K serves each group of query heads.
      scale: a number of any sign, or a traced scalar; by default `1 / sqrt(D)`.
      is_causal: keep `j <= i`.
      query_offset: an int or `[B]`: query t stands at position `offset + t`, for the pattern's
        rows, `is_causal`, ALiBi and dropout. A mask is then compiled for `(S, S)`, a pattern may
        have any number of rows, and a position outside them keeps nothing.
      segment_ids: ints `[B, T]`, or a tuple of `[B, T]` and `[B, S]`: keep equal ids.
      key_range: `(start, stop)`, each broadcasting to `[B, T]`: keep `start <= j < stop`.
      key_mask: `[B, S]`, nonzero keeps. What the excluded keys and values hold, NaN included,
        reaches no result.
      mask: broadcasts to `[B, N, T, S]`; nonzero keeps.
      bias: broadcasts to `[B, N, T, S]`, and is added to the scores; -inf masks.
      sparse_bias: the same for each stored entry: broadcasts to `[B, N, *value layout]`.
      alibi_slopes: `[N]`: adds `-slope * abs(i - j)`.
      softcap: scores become `softcap * tanh(score / softcap)`, before those three are added.
      sinks: `[N]`: one more logit in each softmax's denominator, with no value.
      dropout_rate: the share of weights that is dropped; the rest are divided by `1 - rate`.
      dropout_rng: a JAX key. What is dropped depends only on it and on (example, head, i, j).
      broadcast_dropout: drop the same pairs in all examples and heads.
      return_lse: also return the log of each softmax's denominator.
      precision: as in `jnp.matmul`: float32 may use TF32 on a GPU unless this is "highest".
      reproducible: make gradients bit-identical from run to run.
      backend: None for the compiled kernels on CPU and CUDA and plain XLA elsewhere, or "xla"
        for plain XLA anywhere.

    Returns:
      `out` `[..., T, N, Dv]` in the inputs' dtype, or with `return_lse`, `(out, lse)`, where
      `lse` is `[..., T, N]` in float32 (float64 for float64 inputs).
    """
    checked = check_arguments(**locals())
    query, keywords, factor = checked.query, checked.keywords, checked.scale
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
    arrays = query, checked.key, checked.value
    out, lse = _sparse_attention(options, checked.broadcast_dropout, *arrays, source, keywords)
    return (out, lse) if checked.return_lse else out


@partial(jax.jit, static_argnums=(0, 1))
def _sparse_attention(
    options: Options,
    broadcast_dropout: bool,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    source: Mask | Plan,
    keywords: Keywords,
) -> Outputs:
    sizes, offsets, scale = Sizes.of(query, key), keywords.offsets, None
    if keywords.scale is not None:
        query, scale = _take_out_scale(query, keywords.scale)
    inputs = Inputs(
        query, key, value, keywords.bias, keywords.sparse_bias, keywords.slopes, keywords.sinks
    )

    plan = source if isinstance(source, Plan) else _plan_mask(source, sizes, options, offsets)
    plan = plan.reshape((1,) * (query.ndim - 2 - len(plan.batch_shape)) + plan.batch_shape)
    cuts = Cuts(keywords.key_mask, keywords.mask, None, keywords.query_ids, keywords.key_ids)
    if keywords.starts is not None:
        starts = jnp.broadcast_to(keywords.starts, (*keywords.starts.shape[:-1], sizes.queries))
        cuts = cuts.within(starts, keywords.stops)
    dropout: Any = None, None
    if options.dropout_rate:
        dropout = draws(keywords.dropout_rng, sizes, offsets, broadcast_dropout)
    structure = Structure(plan, cuts, offsets, scale, *dropout)
    if options.is_causal and offsets is not None:
        structure = structure._replace(cuts=cuts.up_to(query_positions(inputs, structure)))
        options = replace(options, is_causal=False)

    outputs: Outputs = forward(options, inputs, structure)
    if inputs.sinks is not None and any_empty(inputs, structure):
        return outputs._replace(lse=jnp.broadcast_to(by_head(inputs.sinks), outputs.lse.shape))
    return outputs


def _plan_mask(mask: Mask, sizes: Sizes, options: Options, offsets: jax.Array | None) -> Plan:
    if offsets is None:
        return cached_plan(mask, (sizes.queries, sizes.keys))
    if options.pattern_has_rows:
        return cached_plan(mask, (sizes.keys, sizes.keys))
    return cached_tiles(mask, (sizes.queries, sizes.keys))  # Rows would move with the offset.


def _take_out_scale(query: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A query and a positive constant with the same product.

    The query's factor is exactly 1 or -1, so it rounds nothing, yet it carries every derivative.
    """
    fixed = jax.lax.stop_gradient(scale)
    is_tiny = abs(fixed) < _SMALLEST_SCALE
    size = jnp.where(is_tiny, 1, abs(fixed))
    factor = jnp.where(is_tiny, fixed, jnp.sign(fixed)) + (scale - fixed) / size
    return (query.astype(factor.dtype) * factor).astype(query.dtype), size
