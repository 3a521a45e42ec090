"""Chooses each query's keys by their scores, as sparse attention's indexers do."""

import inspect
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from .._backends.operands import Inputs, accumulator_dtype
from .._backends.selection_operands import Criteria, SelectionOptions
from .._inputs import MAX_LENGTH, integer
from .._primitives.explicit_mesh import resharded, split_like
from .._primitives.selection import select
from .arguments import check_arguments
from .attention import attention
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
    names = ("scale", "is_causal", "query_offset", "segment_ids", "key_range", "key_mask")
    values = scale, is_causal, query_offset, segment_ids, key_range, key_mask
    keywords = dict(zip(names, values, strict=True), precision=precision, backend=backend)
    given = inspect.signature(attention).bind(query, key, None, value_size=1, **keywords)
    given.apply_defaults()
    checked, count = check_arguments(**given.arguments), integer("count", count, 0)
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
    options, (query, key, *_), (_, masking, _, scale) = problem.operands()
    one = (1,) * query.ndim
    tokens = jax.lax.broadcasted_iota(np.int32, (*one[1:], query.shape[-3]), query.ndim - 1)
    masking = masking.within(np.zeros(one, np.int32), np.full(one, key.shape[-3], np.int32))
    if problem.causal_in_plan:
        masking = masking.up_to(tokens)
    key_mask = np.ones(one, bool) if masking.key_mask is None else masking.key_mask
    if (misread := problem.keywords.misread) is not None:
        key_mask &= ~misread
    criteria = Criteria(
        np.full(one, options.scale, accumulator_dtype(query.dtype)) if scale is None else scale,
        weights,
        masking.ranges,
        *(np.zeros(one, np.int32) if x is None else x for x in masking[-2:]),
        key_mask,
    )
    # A group's heads are added up, so they stay on one device.
    inputs = Inputs(resharded(query, jax.typeof(key).sharding), key, None)
    if jax.typeof(key).sharding.spec[-2] is None:
        spec = jax.typeof(weights).sharding
        criteria = criteria._replace(
            weights=resharded(weights, spec.update(spec=jax.P(*spec.spec[:-3], None, None, None)))
        )
    settings = SelectionOptions(
        precision=options.precision, backend=options.backend, count=count, activation=activation
    )
    return select(settings, inputs, split_like(inputs, criteria))
