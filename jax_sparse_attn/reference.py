"""Dense `jax.numpy` versions of the library's operations, to check results against."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from ._frontend.arguments import Arguments, check_arguments
from ._frontend.dropout import draws
from ._frontend.keywords import Sizes
from ._inputs import Shape
from ._patterns.pattern import Pattern
from ._patterns.union import PatternUnion, sides_of
from .masks import Mask

__all__ = ["attention"]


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
    """`jax_sparse_attn.attention`, with the same shapes, through a dense `[..., N, T, S]` softmax.

    As in `jax.nn.dot_product_attention`, scores and softmax are float32 or wider, and the weights
    are rounded to the inputs' dtype before they meet the values. `reproducible` and `backend`
    have no effect.
    """
    checked = check_arguments(**locals())
    q, k, given = checked.query, checked.key, checked.keywords
    v = k[..., : checked.value_size] if checked.value is None else checked.value
    sizes, wide = Sizes.of(q, k), jnp.promote_types(q.dtype, np.float32)
    if given.key_mask is not None:
        k, v = (jnp.where(given.key_mask[..., 0, 0, :, None, None], x, 0) for x in (k, v))
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))

    def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(spec, a, b, precision=checked.precision, preferred_element_type=wide)

    t, j = (
        jax.lax.broadcasted_iota(np.int32, (1,) * (q.ndim - 2) + shape, q.ndim - 2 + axis)
        for axis, shape in enumerate([(sizes.queries, 1), (1, sizes.keys)])
    )
    offset, excess, low_bits = given.offsets or (jnp.zeros_like(t[..., :1, :]), 0, None)
    conditions = _conditions(checked, j - t <= offset, j)

    def with_keywords(products: jax.Array, pick: Callable[[Any], jax.Array]) -> jax.Array:
        """`pick` brings a table over all pairs to the shape of `products`."""
        scores = products * (checked.scale if given.scale is None else given.scale)
        if checked.softcap:
            scores = _capped(scores, checked.softcap)
        if given.bias is not None:
            scores += pick(given.bias.astype(wide))
        if given.slopes is not None:
            scores -= given.slopes * pick(abs(offset.astype(wide) - (j - t).astype(wide)) + excess)
        for condition in conditions:
            scores = jnp.where(pick(condition), scores, -jnp.inf)
        return scores

    products = product("...tnd,...snd->...nts", q, k)
    counts: Any = 1
    first = 0 if low_bits is None else low_bits.astype(np.int32)
    has_edges = given.edge_key is not None or given.edge_value is not None
    if has_edges or (checked.score_mod is not None and given.sparse_bias is not None):
        entries = _Entries.of(checked, sizes, offset)
        is_kept = functools.reduce(jnp.logical_and, map(entries.pick, conditions), entries.t >= 0)
        own = entries.pick(products)
        if given.edge_key is not None:
            queries = entries.rows_of(q.swapaxes(-2, -3))
            edges = entries.features(given.edge_key, is_kept)
            own += product("...ed,...ed->...e", queries, edges)[..., None, :]
        own = jnp.where(is_kept, with_keywords(own, entries.pick), -jnp.inf)
        own = own if given.sparse_bias is None else own + given.sparse_bias
        own = _modified(checked, own, entries.t + first, entries.j)
        top, counts = _by_pair(products.shape[-2:], *(x[..., 0, :] for x in (*entries[:2], own)))
        scores = jnp.where(counts == 0, -jnp.inf, top)
    else:
        scores = with_keywords(products, lambda x: x)
        if checked.pattern is not None:
            sides = [
                [_at_rows(x, checked, t, offset) for x in _pattern_terms(checked, side, sizes)]
                for side in sides_of(checked.pattern)
            ]
            logits, counts = sides[0]
            if len(sides) > 1:
                counts = jnp.minimum(sum(x for _, x in sides), 1)
            scores = jnp.where(counts > 0, scores + logits, -jnp.inf)
        scores = _modified(checked, scores, t + first, j)

    sink = -jnp.inf if given.sinks is None else given.sinks
    if given.misread is not None:
        sink = jnp.where(given.misread, np.nan, sink).astype(wide)
    maximum = jnp.maximum(scores.max(axis=-1, keepdims=True, initial=-jnp.inf), sink)
    is_empty = jnp.isneginf(maximum)
    shift = jax.lax.stop_gradient(jnp.where(is_empty, 0, maximum))
    exponentials = counts * jnp.exp(scores - shift)
    total = jnp.where(is_empty, 1, exponentials.sum(axis=-1, keepdims=True) + jnp.exp(sink - shift))
    weights, dropout = exponentials / total, jnp.ones_like(total)
    if rate := checked.dropout_rate:
        by_query, by_key = draws(given.dropout_rng, sizes, low_bits, checked.broadcast_dropout)
        survives = by_query.mT * by_key >= np.uint32(rate * 2**32)
        weights, dropout = (jnp.where(survives, x / (1 - rate), 0) for x in (weights, dropout))

    out = product("...nts,...snd->...tnd", weights.astype(q.dtype), v)
    if given.edge_value is not None:
        entry_weights = jnp.exp(own - entries.pick(shift)) * entries.pick(dropout / total)
        terms = entry_weights.mT * entries.features(given.edge_value, is_kept).astype(wide)
        out += entries.summed_by_query(terms).swapaxes(-2, -3)
    out = out.astype(q.dtype)
    lse = jnp.where(is_empty, -jnp.inf, shift + jnp.log(total))
    largest = jax.lax.stop_gradient(scores).max(axis=(-2, -1), initial=-jnp.inf)
    more = [lse[..., 0].mT] * checked.return_lse + [largest] * checked.return_max
    return (out, *more) if more else out


def _capped(scores: jax.Array, cap: float) -> jax.Array:
    """Safe from a cap that the scores' dtype cannot hold, or that they underflow beside."""
    limits = jnp.finfo(scores.dtype)
    cap = min(max(cap, float(limits.tiny) / float(limits.eps)), float(limits.max) / 8)
    return jnp.where(abs(scores) < cap * float(limits.eps), scores, cap * jnp.tanh(scores / cap))


def _modified(checked: Arguments, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    """`scores` after the user's `score_mod` and `mask_mod`, each mapped over all pairs."""
    if (checked.score_mod is None and checked.mask_mod is None) or not scores.size:
        return scores
    *batch, heads, _, _ = scores.shape
    b = jnp.arange(math.prod(batch), dtype=np.int32).reshape(*batch, 1, 1, 1)
    h = jnp.arange(heads, dtype=np.int32).reshape(*(1,) * len(batch), heads, 1, 1)
    pairs = [x.ravel() for x in jnp.broadcast_arrays(scores, b, h, i, j)]
    kept = pairs[0] != -jnp.inf
    if checked.mask_mod is not None:
        kept &= jax.vmap(checked.mask_mod)(*pairs[1:]).astype(bool)
    logits = pairs[0]
    if checked.score_mod is not None:
        kept &= jax.vmap(checked.score_mod)(*pairs) != -jnp.inf
        # A dropped pair stands in for a kept one, since its own derivative might be NaN.
        stand_ins = (jnp.where(kept, x, jax.lax.stop_gradient(x[kept.argmax()])) for x in pairs)
        logits = jax.vmap(checked.score_mod)(*stand_ins).astype(scores.dtype)
    return jnp.where(kept, logits, -jnp.inf).reshape(scores.shape)


class _Entries(NamedTuple):
    """A pattern's entries, for calls in which each entry of a repeated pair has its own score."""

    t: jax.Array  # [..., N, 1, entries]: the query, or -1 for padding
    j: jax.Array
    sizes: Sizes

    @staticmethod
    def of(checked: Arguments, sizes: Sizes, offset: jax.Array) -> "_Entries":
        rows, j = (x[..., None, :] for x in _entries(checked.pattern, sizes))
        t = rows if checked.pattern_rows[0] is None else rows - offset.clip(-sizes.queries)
        exists = (rows >= 0) & (t >= 0) & (t < sizes.queries)
        return _Entries(jnp.where(exists, t, -1), jnp.where(exists, j, -1), sizes)

    def pick(self, table: jax.Array) -> jax.Array:
        """Each entry's element of `table`, which broadcasts to `[..., N, T, S]`; 0 for padding."""
        whole = jnp.broadcast_to(table, (*self.sizes.batch, *self.sizes[1:]))
        padded = jnp.pad(whole, [(0, 0)] * (whole.ndim - 2) + [(0, 1)] * 2)
        each = jnp.vectorize(lambda x, *at: x[at], signature="(t,s),(o,e),(o,e)->(o,e)")
        picked: jax.Array = each(padded, self.t, self.j)
        return picked

    def rows_of(self, by_query: jax.Array) -> jax.Array:
        """From `[..., N, T, D]` to `[..., N, entries, D]`."""
        padded = jnp.pad(by_query, [(0, 0)] * (by_query.ndim - 2) + [(0, 1), (0, 0)])
        return jnp.take_along_axis(padded, self.t.mT, axis=-2)

    def features(self, edges: jax.Array, is_kept: jax.Array) -> jax.Array:
        return jnp.where(is_kept.mT, _by_query_head(edges, self.sizes, 2), 0)

    def summed_by_query(self, terms: jax.Array) -> jax.Array:
        add = functools.partial(jax.ops.segment_sum, num_segments=self.sizes.queries)
        sums: jax.Array = jnp.vectorize(add, signature="(e,d),(e)->(t,d)")(terms, self.t[..., 0, :])
        return sums


def _conditions(checked: Arguments, is_past: jax.Array, j: jax.Array) -> list[jax.Array]:
    given = checked.keywords
    conditions = [x for x in (given.key_mask, given.mask) if x is not None]
    if checked.is_causal:
        conditions.append(is_past)
    if given.query_ids is not None:
        conditions.append(given.query_ids.mT == given.key_ids)
    if given.starts is not None:
        conditions += [given.starts.mT <= j, j < given.stops.mT]
    return conditions


def _pattern_terms(checked: Arguments, pattern: Any, sizes: Sizes) -> tuple[jax.Array, jax.Array]:
    """For each pair, a logit and a factor that make its entries' summed `exp(sparse_bias)`.

    As part of the logit, the factor of a repeated pair would be lost beside a large score.
    """
    given = checked.keywords
    wide = jnp.promote_types(checked.query.dtype, np.float32)
    if isinstance(pattern, Mask):
        rows = sizes.queries if given.offsets is None else sizes.keys
        # XLA would spend far longer folding a constant mask than running it.
        kept = jax.lax.optimization_barrier(jnp.asarray(pattern.to_dense((rows, sizes.keys))))
        counts = _by_query_head(kept.astype(wide), sizes, 2)
        return jnp.zeros_like(counts), counts
    rows_of, columns_of = _entries(pattern, sizes)
    biases = 0.0 if given.sparse_bias is None else given.sparse_bias[..., 0, :]
    values = jnp.where(rows_of >= 0, biases, -jnp.inf).astype(wide)
    return _by_pair(pattern.shape, rows_of, columns_of, values)


def _by_query_head(x: jax.Array, sizes: Sizes, trailing: int) -> jax.Array:
    x = jax.lax.expand_dims(x, range(len(sizes.batch) + 1 + trailing - x.ndim))
    heads = x.shape[len(sizes.batch)]
    return x.repeat(sizes.heads // heads, len(sizes.batch)) if heads > 1 else x


def _entries(pattern: Any, sizes: Sizes) -> list[jax.Array]:
    """The row and the column of each entry, `[..., N, entries]`."""
    shape = *pattern.batch_shape, math.prod(pattern._value_layout)
    return [_by_query_head(x.reshape(shape), sizes, 1) for x in pattern.coords()]


def _by_pair(shape: Any, *entries: jax.Array) -> tuple[jax.Array, jax.Array]:
    each = jnp.vectorize(functools.partial(_summed, shape), signature="(e),(e),(e)->(t,s),(t,s)")
    logits, counts = each(*jnp.broadcast_arrays(*entries))
    return logits, counts


def _at_rows(table: jax.Array, checked: Arguments, t: jax.Array, offset: jax.Array) -> jax.Array:
    """Each query's row of the pattern, and zeros where it has none."""
    (rows, keys), queries = table.shape[-2:], t.shape[-2]
    if checked.keywords.offsets is None or rows == queries < keys:
        return table
    padded = jnp.pad(table, [(0, 0)] * (table.ndim - 2) + [(0, 1), (0, 0)])
    return jnp.take_along_axis(padded, (t + offset.clip(-queries, rows)).clip(-1, rows), axis=-2)


def _summed(
    shape: Shape, rows: jax.Array, columns: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each pair's largest value, and its sum of `exp(value - largest)`.

    A spare last row and column take the padding.
    """
    lowest = jnp.full((shape[0] + 1, shape[1] + 1), -jnp.inf, values.dtype)
    top = jax.lax.optimization_barrier(lowest).at[rows, columns].max(jax.lax.stop_gradient(values))
    top = jnp.where(jnp.isneginf(top), 0, top)
    sums = jnp.zeros_like(top).at[rows, columns].add(jnp.exp(values - top[rows, columns]))
    return top[:-1, :-1], sums[:-1, :-1]
