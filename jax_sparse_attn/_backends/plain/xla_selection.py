"""Chooses keys in plain XLA, a chunk of queries at a time."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..indexing import broadcasting_vmap
from ..operands import Inputs, lowest
from ..result_types import accumulator_dtype
from ..selection_operands import Criteria, SelectionOptions, chosen_type

Array = jax.Array

# Over all examples and heads together.
_SCORES_AT_ONCE = 2**24


def select(options: SelectionOptions, inputs: Inputs, criteria: Criteria) -> Array:
    leading, key_heads = chosen_type(options, inputs, criteria).shape[:-2], inputs.key.shape[-2]

    def by_group(x: Array) -> Array:
        """From `[..., heads, rows, columns]` to `[..., key heads, rows, columns, group]`."""
        groups = x.reshape(*x.shape[:-3], min(x.shape[-3], key_heads), -1, *x.shape[-2:])
        return jnp.moveaxis(groups, -3, -1)

    query, key = (x.swapaxes(-2, -3) for x in inputs[:2])
    criteria = criteria._replace(weights=by_group(criteria.weights))
    one_matrix = partial(_of_one_key_head, options, math.prod(leading))
    chosen: Array = broadcasting_vmap(one_matrix, leading, by_group(query).mT, key, criteria)
    return chosen


def _of_one_key_head(
    options: SelectionOptions, matrices: int, query: Array, key: Array, criteria: Criteria
) -> Array:
    """`query` is `[T, group, D]`."""
    (queries, group, _), keys = query.shape, len(key)
    rows = max(_SCORES_AT_ONCE // (matrices * keys), 1)
    # Products hold every head's scores, so they take fewer queries at once than top_k does.
    per_product = min(max(rows // group, 1), queries)
    products = -(-queries // per_product)
    chunks = -(-products // max(rows // per_product, 1))
    shape = chunks, -(-products // chunks), per_product
    tokens = jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    score = jax.vmap(partial(_scores, options, query, key, criteria))

    def choose(chunk: Array) -> Array:
        best, indices = jax.lax.top_k(jax.lax.map(score, chunk), min(options.count, keys))
        rising = jnp.sort(jnp.where(jnp.isneginf(best), keys, indices), stable=False)
        return jnp.where(rising < keys, rising, -1)

    chosen = jax.lax.collapse(jax.lax.map(choose, tokens), 0, 3)[:queries]
    return jnp.pad(chosen, [(0, 0), (0, options.count - chosen.shape[1])], constant_values=-1)


def _scores(
    options: SelectionOptions, query: Array, key: Array, criteria: Criteria, token: Array
) -> Array:
    """One query's scores, which are -inf only for the keys that it drops."""

    def own(table: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(table, token, keepdims=False)

    (start, stop), j = own(criteria.ranges.T), jax.lax.iota(np.int32, len(key))
    kept = (start <= j) & (j < stop) & criteria.key_mask[0]
    kept &= own(criteria.query_ids[0]) == criteria.key_ids[0]
    wide = accumulator_dtype(key.dtype)
    scores = criteria.scale * jnp.einsum(
        "gd,sd->gs", own(query), key, precision=options.precision, preferred_element_type=wide
    )
    if options.activation == "relu":
        scores = jnp.maximum(scores, 0)
    elif options.activation == "softmax":
        scores = jax.nn.softmax(jnp.where(kept[None], scores, -jnp.inf), where=kept[None])
    totals = (own(criteria.weights).T * scores).sum(axis=0)
    # top_k would put -0.0 below 0.0, and NaN at either end by its sign.
    totals = jnp.where(totals == 0, 0, jnp.where(jnp.isnan(totals), jnp.inf, totals))
    return jnp.where(kept, jnp.maximum(totals, lowest(totals)), -jnp.inf)
