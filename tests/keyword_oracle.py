"""Attention with every keyword in NumPy float64, and random calls to hold against it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from oracle import count_listed, expand_layout, make_inputs

from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._frontend.dropout import draws
from jax_sparse_attn._frontend.keywords import Sizes

DIFFERENTIABLE = ("scale", "bias", "sparse_bias", "alibi_slopes", "sinks")
STATIC = ("is_causal", "softcap", "dropout_rate", "broadcast_dropout", "reproducible")


@dataclass
class Call:
    inputs: list  # as from `make_inputs`, with one batch axis
    pattern: object
    counts: np.ndarray  # how often the pattern keeps each pair: broadcasts to [B, N, rows, S]
    keywords: dict


def sum_to(x, shape):
    x = x.sum(axis=tuple(range(x.ndim - len(shape))))
    return x.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def exact(call):
    """Each result and gradient, with the size of the terms that it sums where those cancel."""
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(1, 2) for x in call.inputs[:4])
    d_lse, get = np.asarray(call.inputs[4], np.float64).mT[..., None], call.keywords.get
    (B, N, T, D), (K, S) = q.shape, k.shape[1:3]
    k, v = (x.repeat(N // K, axis=1) for x in (k, v))
    offsets = np.reshape(get("query_offset", 0), (-1, 1, 1, 1))
    i, j = np.broadcast_to(offsets + np.arange(T)[:, None], (B, N, T, 1)), np.arange(S)

    counts = call.counts
    if "sparse_bias" in call.keywords:
        leading = call.pattern.batch_shape
        rows, columns = (
            by_head(x, len(leading), B, N) for x in jax.device_get(call.pattern.coords())
        )
        stored = rows >= 0
        places = (*np.nonzero(stored)[:2], rows[stored], columns[stored])
        factors = np.exp(np.broadcast_to(get("sparse_bias"), rows.shape)[stored].astype(np.float64))
        counts = np.zeros((B, N, *call.pattern.shape))
        np.add.at(counts, places, factors)
    if call.pattern is not None:
        counts = np.broadcast_to(counts, (B, N, *counts.shape[-2:]))
        inside = (i >= 0) & (i < counts.shape[2])
        whole, counts = counts, inside * np.take_along_axis(counts, i * inside, axis=2)

    kept = np.broadcast_to((counts > 0) & (np.asarray(get("mask", 1)) != 0), (B, N, T, S))
    if get("is_causal"):
        kept = kept & (j <= i)
    if "key_mask" in call.keywords:
        used = get("key_mask")[:, None, None] != 0
        kept, k, v = kept & used, np.where(used.mT, k, 0), np.where(used.mT, v, 0)
    if "segment_ids" in call.keywords:
        kept = kept & (
            get("segment_ids")[0][:, None, :, None] == get("segment_ids")[1][:, None, None]
        )
    if "key_range" in call.keywords:
        start, stop = (np.broadcast_to(x, (B, T))[:, None, :, None] for x in get("key_range"))
        kept = kept & (start <= j) & (j < stop)

    scale, cap, products = float(get("scale", D**-0.5)), get("softcap"), q @ k.mT
    scores = cap * np.tanh(scale * products / cap) if cap else scale * products
    cap_slope = 1 - (scores / cap) ** 2 if cap else 1
    slopes, sinks = (
        np.reshape(x, (-1, 1, 1)) for x in (get("alibi_slopes", 0), get("sinks", -np.inf))
    )
    scores = np.where(kept, scores + np.float64(get("bias", 0)) - slopes * abs(i - j), -np.inf)
    top = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    shift = np.where(np.isneginf(top), 0, top)
    weights, sunk = counts * np.exp(scores - shift), np.exp(sinks - shift)
    total = np.where(np.isneginf(top), 1, weights.sum(axis=-1, keepdims=True) + sunk)
    weights, dropout = weights / total, 1
    if rate := get("dropout_rate"):
        first = offsets.astype(np.int32)
        words = draws(
            get("dropout_rng"), Sizes((B,), N, T, S), first, get("broadcast_dropout", False)
        )
        by_query, by_key = (np.asarray(x).view(np.uint32) for x in words)
        dropout = (by_query.mT * by_key >= int(rate * 2**32)) / (1 - rate)

    out, d_weights = (weights * dropout) @ v, (d_out @ v.mT) * dropout
    delta = (out * d_out).sum(axis=-1, keepdims=True) - d_lse
    d_logits = weights * (d_weights - delta)
    # What rounding the inputs of `delta` or the weights can move.
    rough = weights * (
        abs(d_weights) + np.linalg.norm(out * d_out, axis=-1, keepdims=True) + abs(d_lse)
    )

    def by_key(x):
        return x.reshape(B, K, -1, *x.shape[2:]).sum(axis=2).swapaxes(1, 2)

    def reduced(terms, sizes, shape):
        rows_too = sizes.sum(axis=-1, keepdims=True) if shape[-1] == 1 else sizes
        return sum_to(terms, shape), np.sqrt(sum_to(rows_too**2, shape))

    results = {
        "out": (out.swapaxes(1, 2), 0),
        "lse": ((top + np.log(total))[..., 0].mT, 1),
        "query": ((scale * (d_logits * cap_slope) @ k).swapaxes(1, 2), abs(scale)),
        "key": (by_key(scale * (d_logits * cap_slope).mT @ q), abs(scale)),
        "value": (by_key((weights * dropout).mT @ d_out), 0),
        "scale": reduced(d_logits * cap_slope * products, rough * abs(products), (1, 1)),
        "alibi_slopes": reduced(-d_logits * abs(i - j), rough * abs(i - j), (N, 1, 1)),
        "sinks": reduced(-sunk / total * delta, sunk / total * (abs(delta) + 1), (N, 1, 1)),
    }
    if "bias" in call.keywords:
        results["bias"] = reduced(d_logits, rough, get("bias").shape)
    if "sparse_bias" in call.keywords:

        def by_entry(pairs):
            at_rows, entries = np.zeros((B, N, whole.shape[2] + 1, S)), np.zeros(rows.shape)
            np.put_along_axis(at_rows, np.where(inside, i, -1), pairs, axis=2)
            entries[stored] = at_rows[places] * factors / whole[places]
            return entries

        results["sparse_bias"] = reduced(
            by_entry(d_logits), by_entry(rough), get("sparse_bias").shape
        )
    return results


def by_head(x, leading_rank, B, N):
    """Broadcasts the leading axes to (B, N), a head axis serving each group."""
    x = x.reshape((1,) * (2 - leading_rank) + x.shape)
    return np.broadcast_to(x.repeat(N // x.shape[1], axis=1), (B, N, *x.shape[2:]))


def assert_near(name, result, truth, rough, dtype):
    """Within a few roundings of the largest entry, and fewer over the whole array."""
    result = np.asarray(result, np.float64).reshape(truth.shape)
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(result[~finite], truth[~finite], err_msg=name)
    unit = {"float32": 32, "float64": 256}.get(dtype, 1) * float(jnp.finfo(dtype).eps)
    errors, sizes = np.abs(result[finite] - truth[finite]), (np.abs(truth) + rough)[finite]
    assert errors.max(initial=0) <= 3 * unit * sizes.max(initial=0), name
    assert np.linalg.norm(errors) <= 1.5 * unit * np.linalg.norm(sizes), name


PATTERN_KINDS = ("none", "mask", "blocks", "traced layout", "traced lists", "csr", "top-k")


def random_pattern(rng, kind, leading, shape):
    """The pattern, and its counts `[*leading, *shape]`."""
    size = [8, 16, 32, 64, 128, 256, (1, 32), (64, 128), (16, 8)][rng.integers(9)]
    grid = tuple(-(-np.array(shape) // size))
    layout = rng.random(leading + grid) < rng.choice([0.03, 0.5, 0.8] if min(grid) > 8 else [0.7])
    rule = masks.window(int(rng.integers(0, 300)), 20) | masks.prefix(int(rng.integers(3)))
    if kind == "none":
        return None, np.ones((1,) * (len(leading) + 2))
    if kind == "mask":
        return rule, rule.to_dense(shape).reshape((1,) * len(leading) + shape)
    if kind in ("blocks", "traced layout"):
        cut = rule if rng.random() < 0.5 else None
        pattern = BlockPattern.from_layout(
            layout, size, mask=cut, shape=shape, dynamic=kind != "blocks"
        )
        return pattern, expand_layout(layout, size, shape) & (
            True if cut is None else rule.to_dense(shape)
        )
    if kind == "traced lists":
        lists = rng.integers(-1, grid[1], (*leading, grid[0], rng.integers(1, 6)))
        pattern = BlockPattern.from_indices(lists, size, shape, dynamic=True)
        return pattern, expand_layout(count_listed(lists, grid[1]) > 0, size, shape)
    if kind == "csr":
        kept = rng.random(leading + shape) < rng.choice([0.01, 0.4])
        return CSRPattern.from_dense(kept), kept
    lists = rng.integers(-1, shape[1], (*leading, shape[0], 20))
    return TopKPattern(lists, shape[1], dynamic=bool(rng.integers(2))), count_listed(
        lists, shape[1]
    )


def random_call(seed, dtype, kind, names=None, sizes=None):
    """With the keywords in `names`, or with each by chance."""
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def has(name, chance=0.3):
        return rng.random() < chance if names is None else name in names

    def some_axes(shape):
        return tuple(one_of(n, n, 1) for n in shape)[rng.integers(len(shape) - 1) :]

    B, (N, K) = 2, one_of((2, 2), (4, 2), (3, 1))
    T, S = sizes or one_of((1, 300), (5, 2200), (150, 270), (260, 260), (300, 140))
    D = one_of(8, 20, 64, 64, 128, 128, 160)
    inputs = make_inputs(dtype, T, S, batch=(B,), N=N, K=K, D=D, Dv=one_of(D, 24))
    keywords, rows, wide = {}, T, np.float64 if dtype == "float64" else np.float32
    if has("query_offset", 0.4):
        rows = S if kind == "mask" else T + int(rng.integers(200))
        keywords["query_offset"] = rng.integers(-2, max(rows - T, 0) + 4, one_of((), (B,)))
    leading = one_of((1, 1), (B, 1), (1, K), (B, N))
    pattern, counts = random_pattern(rng, kind, leading, (rows, S))
    if has("segment_ids"):
        labels = rng.permutation(40)[np.cumsum(rng.random((B, max(T, S))) < 0.006, axis=-1)] - 5
        keywords["segment_ids"] = labels[:, -T:], labels[:, :S]
    if has("key_range"):
        start = rng.integers(-20, S // 2, one_of((), (B, 1), (B, T)))
        keywords["key_range"] = start, rng.integers(S // 3, S + 50, one_of((B, 1), (T,)))
    if has("key_mask"):
        keywords["key_mask"] = used = (rng.random((B, S)) < 0.9) | (np.arange(S) < 128)
        used[0, 140:] = False
        inputs[1][~used] = inputs[2][~used] = np.nan
    if has("mask"):
        keywords["mask"] = (rng.random(some_axes((B, N, T, S))) < 0.85).astype(np.float32)
    if has("bias"):
        bias = rng.standard_normal(some_axes((B, N, T, S)))
        keywords["bias"] = np.where(bias < -2, -np.inf, bias).astype(one_of(wide, inputs[0].dtype))
    if has("sparse_bias") and kind not in ("none", "mask"):
        layout = pattern.coords()[0].shape[2:]
        keywords["sparse_bias"] = rng.standard_normal(one_of((), (N,), (B, 1)) + layout).astype(
            wide
        )
    for name, value in {
        "scale": wide(one_of(-1.3, 0.0, 0.7, 1.1) * D**-0.5),
        "alibi_slopes": (rng.random(N) / 20).astype(wide),
        "sinks": (3 * rng.standard_normal(N)).astype(wide),
        "is_causal": True,
        "softcap": one_of(1.5, 30.0),
        "reproducible": True,
    }.items():
        if has(name):
            keywords[name] = value
    if has("dropout_rate"):
        keywords["dropout_rate"], keywords["broadcast_dropout"] = (
            one_of(0.1, 0.6),
            one_of(False, True),
        )
        keywords["dropout_rng"] = jax.random.PRNGKey(seed)
    return Call(inputs, jax.device_get(pattern), by_head(counts, 2, B, N), keywords)
