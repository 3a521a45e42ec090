"""`attention_weights`, against the weights that the dense reference gives one-hot values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_near, coin_flips, make_inputs, normal, pooled

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

T, S = 150, 170


def dense_weights(q, k, pattern, **keywords):
    one_hot = jnp.eye(k.shape[-3], dtype=k.dtype)[:, None]
    values = jnp.broadcast_to(one_hot, (*k.shape[:-1], k.shape[-3]))
    out = jsa.reference.attention(q, k, values, pattern, precision="highest", **keywords)
    return out.swapaxes(-2, -3)


def weights_of(backend, *arguments, **keywords):
    return jsa.attention_weights(
        *arguments, precision="highest", backend=backend.keyword, **keywords
    )


def lists(*shape):
    return np.random.default_rng(0).integers(-1, S, shape)


PATTERNS = {
    "csr": lambda: CSRPattern.from_coo(*np.argwhere(coin_flips(0, (T, S), 0.05))[::-1].T, (T, S)),
    "top-k by key head": lambda: TopKPattern(lists(2, 2, T, 20), S, dynamic=True),
    "blocks": lambda: BlockPattern.from_mask(masks.window(40, 9), (T, S), 32),
    "chosen blocks": lambda: BlockPattern.from_indices(
        lists(2, 1, T, 3) // 16, (1, 16), (T, S), dynamic=True
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_weights_of_a_pattern_have_its_value_layout(lowering, name):
    (q, k, *_), pattern = make_inputs("float32", T, S, batch=(2,), N=4, K=2, D=8), PATTERNS[name]()
    layout = pattern.coords()[0].shape[len(pattern.batch_shape) :]
    keywords = {"sparse_bias": normal(0, layout), "sinks": normal(1, 4), "is_causal": True}

    @jax.jit
    def run(q, k):
        def lse(bias):
            given = keywords | {"sparse_bias": bias, "precision": "highest", "return_lse": True}
            return jsa.reference.attention(q, k, k, pattern, **given)[1].sum()

        expected = jax.grad(lse)(jnp.broadcast_to(keywords["sparse_bias"], (2, 4, *layout)))
        both = (weights_of(lowering, q, k, pattern, sum_heads=x, **keywords) for x in (False, True))
        return expected, *both

    expected, weights, summed = run(q, k)
    assert_near(weights, expected, "float32")
    assert not np.asarray(weights)[np.asarray(expected) == 0].any()
    heads = (1, *pattern.batch_shape)[-1]
    assert summed.shape == (2, heads, *layout)
    assert_near(summed, expected.reshape(2, heads, -1, *layout).sum(2), "float32")


@pytest.mark.parametrize(
    ("pool", "dtype"),
    [
        (None, "bfloat16"),
        ((T, 1), "float32"),
        (64, "float16"),
        ((7, 1000), "float64"),
        ((3, 50), "float32"),
    ],
)
def test_pooled_weights(backend, pool, dtype):
    q, k, *_ = make_inputs(dtype, T, S, batch=(2,), N=4, K=2, D=8)
    mask = masks.per_head([masks.window(60), masks.causal()])
    keywords = {"query_offset": np.array([20, -9]), "key_mask": coin_flips(0, (2, S), 0.8)}
    expected = dense_weights(*(x.astype(np.float32) for x in (q, k)), mask, **keywords)
    k[~keywords["key_mask"]] = np.nan
    keywords |= {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    with jax.enable_x64(dtype == "float64"):
        weights = weights_of(backend, q, k, mask, pool=pool, sum_heads=pool == 64, **keywords)
    assert weights.dtype == np.promote_types(dtype, np.float32)
    expected = expected.reshape(2, 2, 2, T, S).sum(2) if pool == 64 else expected
    assert_near(weights, pooled(expected, pool or 1), "float32")


def test_the_lse_changes_no_derivative(lowering):
    q, k, *_ = make_inputs("float32", 40, 50, batch=(2,), N=2, K=1, D=8)
    moving = q, k, normal(0, (2, 90)), normal(1, 2), np.float32([0.01, 0.1])

    def keywords(table, sinks, slopes):
        return {
            "score_mod": lambda s, b, h, i, j: jnp.tanh(s) * jnp.asarray(table)[h, i - j],
            "sinks": sinks,
            "alibi_slopes": slopes,
            "is_causal": True,
        }

    def derivatives(function):
        result, pull_back = jax.vjp(function, *moving)
        return result, pull_back(normal(2, result.shape)), jax.jvp(function, moving, moving)[1]

    _, lse = jsa.attention(q, k, k, return_lse=True, precision="highest", **keywords(*moving[2:]))

    def ours(q, k, *rest):
        return weights_of(lowering, q, k, None, lse=lse, pool=(8, 4), **keywords(*rest))

    def dense(q, k, *rest):
        return pooled(dense_weights(q, k, None, **keywords(*rest)), (8, 4))

    assert_near(*(jax.jit(partial(derivatives, f))() for f in (ours, dense)), "float32")


@pytest.mark.parametrize(
    "keywords",
    [
        {"bias": np.where(np.arange(20)[:, None] < 3, np.float32(-1e9), 0)},
        {"alibi_slopes": np.float32([0.5, 0.25]), "query_offset": 300},
        {"key_range": (0, np.arange(20))},
    ],
    ids=["too coarse", "far past the keys", "an empty row"],
)
def test_an_lse_that_cannot_be_used_as_it_is(kernels, keywords):
    q, k, *_ = make_inputs("float32", 20, 30, D=8)
    _, lse = jsa.attention(q, k, k, return_lse=True, precision="highest", **keywords)
    weights = weights_of(kernels, q, k, lse=lse, **keywords)
    assert_near(weights, dense_weights(q, k, None, **keywords), "float32")


def test_weights_from_a_large_lse_add_up_to_one(kernels):
    q, k, *_ = make_inputs("float32", 20, 30, D=8)
    keywords = {"bias": np.float32(-600), "precision": "highest"}
    _, lse = jsa.attention(q, k, k, return_lse=True, **keywords)
    weights = jsa.attention_weights(q, k, lse=lse, **keywords)
    np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=4e-6)


@pytest.mark.parametrize("D", [16, 32, 64, 128])
def test_large_scores_on_rows_are_rounded_as_in_the_forward_pass(kernels, D):
    q, k = (1e5 * x for x in make_inputs("float32", 15, 47, D=D)[:2])
    lists = np.random.default_rng(0).integers(0, 47, (15, 9))
    weights = jsa.attention_weights(q, k, jsa.TopKPattern(lists, 47, dynamic=True))
    np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)


def test_the_weights_of_a_union(lowering):
    q, k, *_ = make_inputs("float32", T, S, batch=(2,), N=4, K=2, D=8)
    union, sinks = PATTERNS["top-k by key head"]() | masks.window(9), normal(0, 4)

    def with_gradient(function):
        result, pull_back = jax.vjp(function, q, sinks)
        return result, pull_back(normal(2, result.shape))

    functions = (
        lambda q, sinks: weights_of(lowering, q, k, union, sinks=sinks, pool=(1, 2)),
        lambda q, sinks: pooled(dense_weights(q, k, union, sinks=sinks), (1, 2)),
    )
    assert_near(*(jax.jit(partial(with_gradient, f))() for f in functions), "float32")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_heads_are_summed_across_devices_and_under_vmap(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    q, k, *_ = make_inputs("float32", 30, 40, batch=(3, 2), N=4, K=2, D=8)
    expected = pooled(dense_weights(q, k, masks.causal()), (16, 3)).sum(2, keepdims=True)

    def weights(q, k):
        _, lse = jsa.attention(q, k, k, masks.causal(), return_lse=True)
        return jsa.attention_weights(q, k, masks.causal(), lse=lse, pool=(16, 3), sum_heads=True)

    split = jax.device_put((q, k), jax.NamedSharding(mesh, jax.P(None, "x", None, "y")))
    assert_near(jax.jit(jax.vmap(weights))(*split), expected, "float32")


@pytest.mark.parametrize("backend_name", [None, "xla"])
def test_pooling_stores_no_pairs_weight_even_for_its_gradient(backend_name):
    def loss(q, k):
        return (
            jsa.attention_weights(q, k, is_causal=True, pool=64, backend=backend_name) ** 2
        ).sum()

    q = jax.ShapeDtypeStruct((1, 131072, 1, 16), "bfloat16")
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(q, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (3, 0)])
def test_nothing_to_weigh(queries, keys):
    weights = jsa.attention_weights(jnp.ones((queries, 2, 4)), jnp.ones((keys, 1, 4)), pool=2)
    assert weights.shape == (2, -(-queries // 2), -(-keys // 2))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"pool": 0}, ValueError, "pool must be at least 1"),
        ({"pool": (1, 2, 3)}, ValueError, r"pool must be an int or \(bq, bk\)"),
        ({"pool": 1.5}, TypeError, "pool must be an integer"),
        ({"lse": np.ones((2, 5))}, ValueError, r"lse must have shape \[..., T, N\] = \(5, 2\)"),
        ({"return_lse": True}, TypeError, "does not take return_lse"),
        ({"causal": True}, TypeError, "causal"),
        ({"pattern": TopKPattern(np.eye(5, 1, dtype=int), 5) | masks.causal()}, TypeError, "pool"),
    ],
)
def test_bad_arguments(given, error, message):
    with pytest.raises(error, match=message):
        jsa.attention_weights(jnp.ones((5, 2, 4)), jnp.ones((5, 1, 4)), **given)
