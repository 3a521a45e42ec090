"""`select_keys`, against sorting dense scores in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import coin_flips, make_inputs, normal

import jax_sparse_attn as jsa


def dense_scores(q, k, kept=True, weights=1, activation=None, scale=None):
    """`[..., K, T, S]`, in float64."""
    q, k = (np.asarray(x, np.float64).swapaxes(-2, -3) for x in (q, k))
    *batch, key_heads, keys, width = k.shape
    scores = q @ k.repeat(q.shape[-3] // key_heads, -3).mT * (scale or width**-0.5)
    if activation == "softmax":
        terms = np.exp(
            scores - scores.max(-1, keepdims=True, where=kept, initial=-1e9),
            where=kept,
            out=0 * scores,
        )
        scores = terms / terms.sum(-1, keepdims=True).clip(1)
    scores = scores.clip(0) if activation == "relu" else scores
    scores = scores * np.array(weights, np.float64, ndmin=2).mT[..., None]
    return scores.reshape(*batch, key_heads, -1, q.shape[-2], keys).sum(-3)


def best_of(scores, kept, count):
    kept, keys = np.broadcast_to(kept, scores.shape), scores.shape[-1]
    order = np.lexsort((-scores, ~kept))[..., :count]
    best = np.sort(np.where(np.take_along_axis(kept, order, -1), order, keys))
    padding = [(0, 0)] * (best.ndim - 1) + [(0, count - best.shape[-1])]
    return np.pad(np.where(best < keys, best, -1), padding, constant_values=-1)


def whole_numbers(dtype, *sizes, **more):
    """Every backend scores them exactly, and many tie."""
    return [(2 * x).round().astype(x.dtype) for x in make_inputs(dtype, *sizes, **more)[:2]]


@pytest.mark.parametrize(
    ("dtype", "T", "S", "N", "K", "D", "count"),
    [
        ("bfloat16", 70, 700, 6, 2, 24, 9),
        ("float16", 300, 129, 1, 1, 5, 100),
        ("float32", 3, 2100, 64, 1, 16, 300),
        ("float64", 33, 63, 4, 4, 8, 70),
        ("float32", 1, 1, 2, 1, 576, 1),
    ],
)
def test_the_best_keys_rise_and_ties_go_to_the_first(backend, dtype, T, S, N, K, D, count):
    q, k = whole_numbers(dtype, T, S, batch=(2,), N=N, K=K, D=D)
    weights = normal(7, (2, T, N)).round()
    with jax.enable_x64(dtype == "float64"):
        chosen = jsa.select_keys(
            q,
            k,
            count,
            head_weights=weights,
            activation="relu",
            scale=-0.5,
            backend=backend.keyword,
        )
    assert chosen.dtype == np.int32
    scores = dense_scores(q, k, True, weights, "relu", -0.5)
    np.testing.assert_array_equal(chosen, best_of(scores, True, count))


@pytest.mark.parametrize("activation", [None, "softmax"])
@pytest.mark.parametrize("offsets", [None, [130, -20]])
def test_only_kept_keys_are_scored_and_chosen(backend, activation, offsets):
    T, S, count = 150, 290, 12
    q, k, *_ = make_inputs("float32", T, S, batch=(2,), N=6, K=2, D=16)
    ids, key_mask = (np.arange(T) // 110, np.arange(S) // 200), coin_flips(0, (2, S), 0.7)
    starts = np.arange(T)[None] // 3 - 9
    i, j = np.arange(T)[:, None] + np.reshape(offsets or 0, (-1, 1, 1, 1)), np.arange(S)
    kept = (j <= i) & (ids[0][:, None] == ids[1]) & key_mask[:, None, None] & (j >= starts.T)
    scores = dense_scores(q, k, kept, activation=activation, scale=0.7)
    k[~key_mask] = np.nan

    @jax.jit
    def select(scale, offsets, ids, starts, key_mask):
        return jsa.select_keys(
            *(q, k, count),
            activation=activation,
            scale=scale,
            is_causal=True,
            query_offset=offsets,
            segment_ids=ids,
            key_range=(starts, 2**40),
            key_mask=key_mask,
            precision="highest",
            backend=backend.keyword,
        )

    chosen = np.asarray(select(0.7, offsets and np.array(offsets), ids, starts, key_mask))
    expected = best_of(scores, kept, count)
    # Rounding may swap two keys of nearly equal score.
    assert (chosen != expected).any(-1).mean() < 0.01
    np.testing.assert_allclose(
        *(np.sort(np.take_along_axis(scores, x, -1) * (x >= 0)) for x in (chosen, expected)),
        atol=1e-5,
    )


def test_zeros_tie_whatever_their_sign_and_no_kept_key_is_left_out(backend):
    k = np.float32([-np.inf, -0.0, 0.0, -0.0, -1, -np.nan, np.inf, np.nan])[:, None, None]
    select = partial(jsa.select_keys, np.ones((1, 1, 1), np.float32), k, backend=backend.keyword)
    assert select(2).tolist() == [[[5, 6]]]
    assert select(5).tolist() == [[[1, 2, 5, 6, 7]]]
    assert select(9).tolist() == [[[*range(8), -1]]]


def test_large_scores_under_softmax(backend):
    q, k = whole_numbers("float32", 20, 200, D=8)
    scores = dense_scores(q, k)
    chosen = jsa.select_keys(q, k, 1, activation="softmax", scale=1.1e30, backend=backend.keyword)
    taken = np.take_along_axis(scores, np.asarray(chosen), -1)[..., 0]
    np.testing.assert_allclose(taken, scores.max(-1), rtol=1e-12)


def test_it_is_mapped_and_has_no_gradient(lowering):
    q, k = whole_numbers("float32", 20, 50, batch=(3,), N=2, K=1, D=4)
    select = partial(jsa.select_keys, count=4, scale=1.0, backend=lowering.keyword)
    mapped = jax.vmap(select, (0, None))(q, k[0])
    np.testing.assert_array_equal(mapped, best_of(dense_scores(q, k[[0, 0, 0]], scale=1), True, 4))

    def loss(q, chooses_with):
        return jsa.attention(q, k, k, jsa.TopKPattern(select(chooses_with, k), 50)).sum()

    through, beside = jax.jit(jax.grad(loss, (0, 1)))(q, q)
    assert through.any()
    assert not beside.any()


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(("K", "backend_name"), [(1, None), (2, None), (1, "xla")])
def test_devices_may_split_the_heads_of_a_group(kind, K, backend_name):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    q, k = whole_numbers("float32", 20, 50, batch=(2,), N=4, K=K, D=4)
    weights = normal(0, (2, 20, 4)).round()
    expected = best_of(dense_scores(q, k, weights=weights, scale=1), np.tri(20, 50, dtype=bool), 5)
    q, weights = jax.device_put((q, weights), jax.NamedSharding(mesh, jax.P("x", None, "y")))
    k = jax.device_put(k, jax.NamedSharding(mesh, jax.P("x", None, "y" if K > 1 else None)))
    select = partial(jsa.select_keys, count=5, scale=1.0, is_causal=True, backend=backend_name)
    np.testing.assert_array_equal(jax.jit(select)(q, k, head_weights=weights), expected)


@pytest.mark.parametrize(("T", "S", "count"), [(0, 5, 2), (3, 0, 2), (3, 5, 0)])
def test_nothing_to_choose(T, S, count):
    chosen = jsa.select_keys(jnp.ones((T, 2, 4)), jnp.ones((S, 1, 4)), count, is_causal=True)
    np.testing.assert_array_equal(chosen, np.full((1, T, count), -1), strict=False)


@pytest.mark.parametrize("backend_name", [None, "xla"])
def test_memory_does_not_grow_with_the_pairs(backend_name):
    q, k = (jax.ShapeDtypeStruct((1, 131072, heads, 16), "bfloat16") for heads in (8, 1))
    select = partial(jsa.select_keys, count=64, is_causal=True, backend=backend_name)
    assert jax.jit(select).lower(q, k).compile().memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"count": -1}, ValueError, "count must be at least 0"),
        ({"count": 2.0}, TypeError, "count must be an integer"),
        ({"count": 2**30}, ValueError, "past the limit"),
        ({"activation": jax.nn.relu}, ValueError, 'activation must be None, "relu"'),
        ({"head_weights": np.ones((2, 5))}, ValueError, r"head_weights must broadcast to \[B, T"),
        ({"key": np.ones((5, 1, 3), np.float32)}, ValueError, "the same head size"),
    ],
)
def test_bad_arguments(given, error, message):
    arguments = {"query": jnp.ones((5, 2, 4)), "key": jnp.ones((5, 1, 4)), "count": 2}
    with pytest.raises(error, match=message):
        jsa.select_keys(**arguments | given)
