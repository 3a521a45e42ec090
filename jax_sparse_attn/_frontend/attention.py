"""The public attention function."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from .._patterns.pattern import Pattern
from .._patterns.union import PatternUnion, sides_of
from .._plans.groups import GroupedLists
from .._primitives.attention import attend
from .._primitives.tree_primitive import any_empty
from ..masks import Mask, full
from .arguments import Arguments, check_arguments
from .in_chunks import attend_in_chunks
from .memo import jit_for
from .problem import Problem, operands_of_sides

# Held here so that `memo` never evicts the programs that were compiled for it.
NO_PATTERN = full()


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    pattern: Mask | Pattern | PatternUnion | None = None,
    *,
    value_size: int | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    key_mask: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    sparse_bias: ArrayLike | None = None,
    edge_key: ArrayLike | None = None,
    edge_value: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    precision: PrecisionLike = None,
    reproducible: bool = False,
    backend: str | None = None,
) -> Any:
    """`softmax(scale * query @ key.T) @ value` over the kept pairs, at the cost of those pairs.

    A pair is kept if the pattern and every keyword keep it. A query with no kept key gives output
    0, lse -inf (or its sink) and zero gradients. Array keywords may change without a recompile.
    Differentiable in query, key, value, scale, both biases, the edge features, the slopes, the
    sinks and what `score_mod` closes over, in forward and reverse mode, to any order. Below, B is
    the batch axes, i a query's position and j a key's.

    Args:
      query: `[..., T, N, D]`, in bfloat16, float16, float32 or float64.
      key: `[..., S, K, D]`. N is a multiple of K; query head n reads key head `n // (N // K)`.
      value: `[..., S, K, Dv]`. D and Dv are at most 576. None with `value_size`.
      pattern: a mask, a pattern of shape `(T, S)`, a union `a | b` of those, or None for all pairs.
        Its leading axes broadcast against `(..., N)`; a head axis of size K serves each group of
        query heads.
      value_size: the value is this many leading channels of the key, as in multi-head latent
        attention. They are read in place, with no copy.
      scale: a number of any sign, or a traced scalar; by default `1 / sqrt(D)`.
      is_causal: keep `j <= i`.
      query_offset: an int or `[B]`: query t stands at position `offset + t`, for the pattern's
        rows, `is_causal`, ALiBi, dropout and both functions. A mask is then compiled for `(S, S)`,
        a pattern may have any number of rows, and a position outside them keeps nothing. But a
        pattern of T rows, with T < S, has a row for each query as given.
      segment_ids: ints `[B, T]`, or a tuple of `[B, T]` and `[B, S]`: keep equal ids.
      key_range: `(start, stop)`, each broadcasting to `[B, T]`: keep `start <= j < stop`.
      key_mask: `[B, S]`, nonzero keeps. What the excluded keys and values hold, NaN included,
        reaches no result.
      mask: broadcasts to `[B, N, T, S]`; nonzero keeps. An additive mask is a `bias`: negative
        floats here, or in `key_mask`, raise, or give NaN where they are traced.
      bias: broadcasts to `[B, N, T, S]`, and is added to the scores; -inf masks.
      sparse_bias: a bias for each stored entry, which broadcasts to `[B, N, *value layout]`.
      edge_key: a vector for each entry of a CSRPattern or TopKPattern, which then sees
        `key[j] + edge_key[entry]`. It broadcasts to `[B, K, *value layout, D]`.
      edge_value: like `edge_key`, but added to `value[j]`, and with Dv channels.
      alibi_slopes: `[N]`: adds `-slope * abs(i - j)`.
      softcap: scores become `softcap * tanh(score / softcap)`, before biases and ALiBi are added.
      score_mod: a JAX function of the scalars `(score, b, h, i, j)`, applied after all of those.
        It returns the pair's logit, or -inf to drop it. `b` counts through the batch axes, and `h`
        is the query head. It may index arrays that it closes over.
      mask_mod: like `score_mod`, but of `(b, h, i, j)`, and returns whether to keep the pair. The
        tiles that it empties are skipped.
      sinks: `[N]`: one more logit in each softmax's denominator, with no value.
      dropout_rate: the fraction of weights that is dropped; the rest are divided by `1 - rate`.
      dropout_rng: a JAX key. What is dropped depends only on it and on (example, head, i, j).
      broadcast_dropout: drop the same pairs in all examples and heads.
      return_lse: also return the log of each softmax's denominator.
      return_max: also return each head's largest kept logit, sinks aside, or -inf if it has none.
        It has no gradient.
      precision: as in `jnp.matmul`: float32 may use TF32 on a GPU unless this is "highest".
      reproducible: make gradients bit-identical from run to run.
      backend: None for the compiled kernels on CPU and CUDA and plain XLA elsewhere, or "xla"
        for plain XLA anywhere.

    Returns:
      `out` `[..., T, N, Dv]` in the inputs' dtype. With `return_lse` or `return_max`, a tuple of
      that, `lse` `[..., T, N]` and `max` `[..., N]`, in this order, and in float32 (float64 for
      float64 inputs).
    """
    checked = check_arguments(**locals(), in_chunks=True)
    return compiled_for(pattern, _sparse_attention)(Problem.of_sides(checked))


def checked_call(*arguments: Any, **keywords: Any) -> Arguments:
    """Checks the arguments of a function that takes some of `attention`'s, with its defaults."""
    given = inspect.signature(attention).bind(*arguments, **keywords)
    given.apply_defaults()
    return check_arguments(**given.arguments)


def compiled_for(pattern: Any, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` of `function`, whose first argument is the mask in `pattern`, if it has one."""
    first = sides_of(pattern)[0]
    return jit_for(first if isinstance(first, Mask) else NO_PATTERN, function, **options)


def _sparse_attention(mask: Mask, problems: list[Problem]) -> Any:
    states, sinks = [], None
    for options, inputs, structure in operands_of_sides(mask, problems):
        if len(problems) > 1 or any_empty(inputs, structure):
            sinks, inputs = inputs.sinks, inputs._replace(sinks=None)
        run = attend_in_chunks if isinstance(structure.plan, GroupedLists) else attend
        states.append(run(options, inputs, structure))
    return problems[0].results(states, sinks)
