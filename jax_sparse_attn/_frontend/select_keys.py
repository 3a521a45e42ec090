"""Chooses each query's keys by their scores, as sparse attention's indexers do."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from .._backends.operands import Inputs, Structure
from .._backends.selection_operands import Criteria, SelectionOptions
from .._inputs import MAX_LENGTH, integer
from .._primitives.explicit_mesh import replicated, resharded, split_like, split_over
from .._primitives.selection import select
from .attention import checked_call
from .keywords import head_weights_table
from .problem import Problem

_ACTIVATIONS = (None, "relu", "softmax")


def select_keys(
    query: ArrayLike,
    key: ArrayLike,
    count: int,
    *,
    head_weights: ArrayLike | None = None,
    activation: str | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    key_range: tuple[ArrayLike, ArrayLike] | None = None,
    key_mask: ArrayLike | None = None,
    precision: PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """The `count` best kept keys of each query, in memory that does not grow with T x S.

    A key's score is the sum, over the query heads of its group, of
    `head_weights * activation(scale * dot(query, key))`. Ties go to the lower index, and NaN ranks
    with infinity. With pooled keys it chooses blocks. It has no gradient. The keywords that are
    not listed here are as in `attention`.

    Args:
      query: `[..., T, N, D]`.
      key: `[..., S, K, D]`.
      count: how many keys to list for each query.
      head_weights: broadcasts to `[..., T, N]`; by default ones.
      activation: None, "relu", or "softmax" over the kept keys.

    Returns:
      int32 `[..., K, T, count]`: keys in rising order, then -1 where too few are kept.
      `TopKPattern` and `BlockPattern.from_indices` take it as it is.
    """
    checked = checked_call(
        *(query, key, None),
        value_size=1,
        scale=scale,
        is_causal=is_causal,
        query_offset=query_offset,
        segment_ids=segment_ids,
        key_range=key_range,
        key_mask=key_mask,
        precision=precision,
        backend=backend,
    )
    count = integer("count", count, 0)
    if not isinstance(activation, str | None) or activation not in _ACTIVATIONS:
        raise ValueError(f'activation must be None, "relu" or "softmax", got {activation!r}')
    if max(checked.query.shape[-3], 4) * count > MAX_LENGTH:
        raise ValueError(f"T x count is past the limit of {MAX_LENGTH} entries in a matrix")
    weights = head_weights_table(1 if head_weights is None else head_weights, checked.query)
    chosen: jax.Array = _select(Problem.of(checked), weights, count, activation)
    return chosen


@partial(jax.jit, static_argnums=(2, 3))
def _select(problem: Problem, weights: jax.Array, count: int, activation: str | None) -> Any:
    problem, weights = jax.lax.stop_gradient((problem, weights))
    options, (query, key, *_), structure = problem.operands()
    # A group's heads are added up, so they are split over devices only as its key is.
    inputs = Inputs(resharded(query, jax.typeof(key).sharding), key, None)
    if split_over(weights, -3) not in ((), split_over(key, -2)):
        weights = replicated(weights)
    criteria = split_like(inputs, _criteria(problem, structure, options.scale, weights))
    settings = SelectionOptions(
        precision=options.precision, backend=options.backend, count=count, activation=activation
    )
    return select(settings, inputs, criteria)


def _criteria(problem: Problem, structure: Structure, scale: float, weights: jax.Array) -> Criteria:
    """The selection's operands. A keyword that was left out gets a table that changes nothing."""
    zero = jnp.zeros((1,) * problem.query.ndim, np.int32)
    masking = structure.masking.within(zero, zero + problem.key.shape[-3])
    if problem.causal_in_plan:
        tokens = jnp.arange(problem.query.shape[-3], dtype=np.int32)
        masking = masking.up_to(tokens.reshape(*zero.shape[1:], len(tokens)))
    key_mask = zero == 0 if masking.key_mask is None else masking.key_mask
    # Indices cannot be NaN, so an additive mask drops every key instead.
    if (misread := problem.keywords.misread) is not None:
        key_mask &= ~misread
    return Criteria(
        zero.astype(weights.dtype) + scale if structure.scale is None else structure.scale,
        weights,
        masking.ranges,
        zero if masking.query_ids is None else masking.query_ids,
        zero if masking.key_ids is None else masking.key_ids,
        key_mask,
    )
