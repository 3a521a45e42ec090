"""Attention and its gradients in NumPy float64, and the accuracy rule that every backend meets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa

NAMES = ("out", "lse", "d_query", "d_key", "d_value")
DTYPES = ("bfloat16", "float16", "float32", "float64")

# In units of the dtype's epsilon times the largest entry. In float64 the oracle rounds too.
FLOORS = {"bfloat16": 0.5, "float16": 0.5, "float32": 8, "float64": 32}


def normal(seed, shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def make_inputs(dtype, T, S=None, *, batch=(1,), N=2, K=None, D=64, Dv=None):
    """Query, key and value, then cotangents for out and lse."""
    S, K, Dv = T if S is None else S, K or N, Dv or D
    shapes = [(T, N, D), (S, K, D), (S, K, Dv), (T, N, Dv), (T, N)]
    dtypes = [dtype] * 4 + ["float64" if dtype == "float64" else "float32"]
    return [normal(i, batch + shapes[i], dtypes[i]) for i in range(5)]


def exact_results(inputs, kept, scale=None):
    """`kept` broadcasts to [..., N, T, S], and may count a pair more than once."""
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(-2, -3) for x in inputs[:4])
    d_lse = np.asarray(inputs[4], np.float64).mT[..., None]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    key_heads = k.shape[-3]
    k, v = (np.repeat(x, q.shape[-3] // key_heads, axis=-3) for x in (k, v))

    scores = np.where(kept, scale * (q @ k.mT), -np.inf)
    top = scores.max(axis=-1, keepdims=True)
    empty = np.isneginf(top)
    weights = kept * np.exp(scores - np.where(empty, 0, top))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    weights /= total
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True) + d_lse)

    def by_key(x):
        return x.reshape(*x.shape[:-3], key_heads, -1, *x.shape[-2:]).sum(axis=-3).swapaxes(-2, -3)

    return (
        (weights @ v).swapaxes(-2, -3),
        (top + np.log(total))[..., 0].mT,
        (scale * d_scores @ k).swapaxes(-2, -3),
        by_key(scale * d_scores.mT @ q),
        by_key(weights.mT @ d_out),
    )


def results_of(attention, inputs, pattern=None, key_mask=None, **options):
    """Out, lse and the three gradients, with the pattern and key mask traced."""

    @jax.jit
    def run(q, k, v, d_out, d_lse, pattern, key_mask):
        attend = partial(attention, pattern=pattern, key_mask=key_mask, return_lse=True, **options)
        outputs, pull_back = jax.vjp(attend, q, k, v)
        return *outputs, *pull_back((d_out, d_lse))

    with jax.enable_x64(inputs[0].dtype == np.float64):
        return jax.device_get(run(*inputs, jax.device_get(pattern), key_mask))


def plain_results(inputs, pattern=None, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return results_of(jsa.reference.attention, inputs, pattern, **options)


def assert_as_accurate(results, plain, exact, names=NAMES):
    """At most twice the error of plain jnp attention in the same dtype, plus a small floor."""
    for name, result, baseline, truth in zip(names, results, plain, exact, strict=True):
        assert (result.shape, result.dtype) == (truth.shape, baseline.dtype), name
        finite = np.isfinite(truth)
        np.testing.assert_array_equal(result[~finite], truth[~finite], err_msg=name)
        error, plain_error = (
            np.abs(x[finite].astype(np.float64) - truth[finite]).max(initial=0)
            for x in (result, baseline)
        )
        floor = FLOORS[str(result.dtype)] * float(jnp.finfo(result.dtype).eps)
        floor *= np.abs(truth[finite]).max(initial=1)
        # A wrong baseline would excuse anything.
        assert plain_error <= 0.05 * np.abs(truth[finite]).max(initial=1), name
        assert error <= 2 * plain_error + floor, f"{name}: {error=:.3g}, {plain_error=:.3g}"


def assert_conforms(backend, inputs, kept, pattern=None, **options):
    options.setdefault("precision", "highest")
    results = results_of(backend.attention, inputs, pattern, **options)
    exact = exact_results(inputs, kept, options.get("scale"))
    assert_as_accurate(results, plain_results(inputs, pattern, **options), exact)
    return results


def assert_near(results, expected, dtype):
    tolerance = 1e-4 if dtype == "float32" else 3e-2
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        largest = abs(b).max(where=np.isfinite(b), initial=0)
        np.testing.assert_allclose(a, b, atol=tolerance * largest, equal_nan=False)


def way_of(pattern, device="cpu", dtype="float32"):
    """For heads of size 64."""
    *batch, heads = pattern.batch_shape or (1,)
    q, k = (jax.ShapeDtypeStruct((*batch, n, heads, 64), dtype) for n in pattern.shape)
    return jsa.explain(q, k, k, pattern, device=device).route.split(",")[0]


def positions(T, S=None):
    return np.arange(T)[:, None], np.arange(T if S is None else S)[None]


def coin_flips(seed, shape, share=0.5):
    return np.random.default_rng(seed).random(shape) < share


def expand_layout(layout, block_size, shape):
    bq, bk = np.broadcast_to(block_size, 2)
    return layout.repeat(bq, axis=-2).repeat(bk, axis=-1)[..., : shape[0], : shape[1]]


def pooled(weights, pool):
    """The sums over blocks of the last two axes."""
    for side in np.broadcast_to(pool, 2):
        weights, side = weights.mT, min(int(side), weights.shape[-2])
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % side)]
        weights = jnp.pad(weights, padding).reshape(*weights.shape[:-1], -1, side).sum(-1)
    return weights


def count_listed(lists, num_keys):
    """How often each list `[..., T, n]` names each key."""
    return (lists[..., None] == np.arange(num_keys)).sum(axis=-2)
