"""Keywords at the ends of their ranges, and those that can be read in two ways."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_conforms, make_inputs, normal, positions

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

Q, K, V = (normal(seed, (4, 1, 8)) for seed in range(3))


def close(actual, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float64(x), np.float64(y), tolerance, tolerance)


def dense(kept, q=Q, scores=0):
    """Out and lse of one head, in NumPy."""
    scores = np.where(kept, np.float64(q[:, 0]) @ K[:, 0].T / np.sqrt(8) + scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    return (np.exp(scores - lse) @ V[:, 0])[:, None], lse


@pytest.fixture
def attend(lowering):
    return partial(lowering.attention, return_lse=True, precision="highest")


@pytest.mark.parametrize(
    ("softcap", "dtype"),
    [(1e18, "bfloat16"), (1e18, "float32"), (1e37, "float32"), (1e39, "bfloat16")],
)
def test_a_huge_softcap_caps_nothing(lowering, softcap, dtype):
    assert_conforms(lowering, make_inputs(dtype, 20, D=8), True, softcap=softcap)


@pytest.mark.parametrize("scale", [None, 1e30])
def test_a_tiny_softcap_flattens_the_scores(attend, scale):
    q = Q * np.float32([1, 0, 1, 1])[:, None, None]
    close(attend(q, K, V, softcap=1e-300, scale=scale), dense(True, 0 * Q))


@pytest.mark.parametrize("scale", [2.0**127, jnp.float32(-(2.0**127)), 2.0**130])
def test_a_huge_scale_on_tiny_inputs(attend, scale):
    q, k = Q * np.float32(2.0**-60), K * np.float32(2.0**-55)
    close(attend(q, k, V, scale=scale), dense(True, Q * (float(scale) * 2.0**-115 * np.sqrt(8))))


@pytest.mark.parametrize(("scale", "key"), [(0, 2e4), (1e-9, 2e4), (1e-9, 1)])
def test_a_tiny_scales_gradient_in_float16(scale, key):
    q, k, v = (np.float16(x)[:, None, None] for x in ([1], [key, -key], [9, -9]))
    gradient = jax.jit(jax.grad(lambda x: jsa.attention(q, k, v, scale=x).sum().astype(float)))
    close(gradient(np.float32(scale)), 9 * key, 2e-3)


@pytest.mark.parametrize("scale", [0, 1e-9, -1e-9])
def test_a_scales_gradient_in_float16_outlives_the_querys(scale):
    """Unscaled, the query's gradient would be 1e8."""
    q, k, v = (jnp.float16(x).reshape(1, -1, 1, 1) for x in ([1], [2e4, 0], [2e4, 0]))
    total = lambda q, x: jsa.attention(q, k, v, scale=x).astype(float).sum()  # noqa: E731
    d_query, d_scale = jax.jit(jax.grad(total, (0, 1)))(q, np.float32(scale))
    assert float(d_scale) == pytest.approx(1e8, rel=2e-3)
    assert d_query.item() == pytest.approx(1e8 * scale, rel=0.02)


def test_a_scale_of_zero_leaves_the_query_no_gradient_in_float16():
    q, k, v = (np.float16(x)[:, None, None] for x in ([1], [2e4, -2e4], [9, -9]))
    assert jax.jit(jax.grad(lambda q: jsa.attention(q, k, v, scale=0.0).sum()))(q) == 0


@pytest.mark.parametrize("attention", [jsa.attention, jsa.reference.attention])
def test_a_repeated_key_counts_twice_at_large_scores(attention):
    k, v = np.full((2, 1, 1), 1e4, np.float32), np.float32([0, 1])[:, None, None]
    close(jax.jit(attention)(k[:1], k, v, TopKPattern([[0, 1, 1]], 2)), 2 / 3, 1e-3)


WIDE_IDS = [
    np.array([2**32, 0x1E3779B1, 0, 2**32]),
    np.array([2**63 + 5, 5, 2**64 - 1, 2**63 + 5], np.uint64),
    (np.array([-1, 7, -1, 0], np.int32), np.array([2**32 - 1, 7, 0, 7], np.uint32)),
    (np.array([-1, 2**60, 2**60 + 1, 0]), np.array([2**64 - 1, 2**60, 0, 2**60 + 1], np.uint64)),
]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("ids", WIDE_IDS)
def test_only_equal_segment_ids_meet(ids, traced):
    query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
    kept = np.array([[int(i) == int(j) for j in key_ids] for i in query_ids])

    def weights(ids):
        return jsa.attention(0 * Q, K, np.eye(4, dtype=np.float32)[:, None], segment_ids=ids)

    with jax.enable_x64(traced):
        np.testing.assert_array_equal(
            (jax.jit(weights) if traced else weights)(ids)[:, 0] > 0, kept
        )


@pytest.mark.parametrize("offset", [3 * 2**29, -3 * 2**29, 2**31 - 2, 2**40, -(2**40)])
@pytest.mark.parametrize("sink", [None, 0.5])
def test_alibi_at_far_positions(attend, offset, sink):
    i, j = positions(4)
    for slope in (2.0**-30, 0.25):
        distances = abs(offset + i - j)
        nearest = distances.min(axis=-1, keepdims=True)
        out, lse = dense(True, scores=-slope * (distances - nearest))
        lse -= slope * nearest
        if sink is not None:
            share = np.exp(lse - np.logaddexp(lse, sink))
            out, lse = out * share[..., None], np.logaddexp(lse, sink)
        sinks = None if sink is None else [sink]
        close(attend(Q, K, V, query_offset=offset, alibi_slopes=[slope], sinks=sinks), (out, lse))


@pytest.mark.parametrize("offset", [2**24 + 1, -(2**31)])
def test_sinks_take_the_whole_gradient_at_far_positions(attend, offset):
    """ALiBi leaves the keys no weight, so each lse is its sink."""
    q, k, v = make_inputs("float32", 65, 16, N=16, K=2, D=8)[:3]
    slopes, sinks = np.linspace(0.01, 0.3, 16, dtype=np.float32), normal(0, 16)

    @jax.jit
    @partial(jax.grad, argnums=(0, 1), has_aux=True)
    def gradients(slopes, sinks, offsets):
        lse = attend(q, k, v, query_offset=offsets, alibi_slopes=slopes, sinks=sinks)[1]
        return lse.sum(), lse

    (d_slopes, d_sinks), lse = gradients(slopes, sinks, np.full(len(q), offset, np.int32))
    close((lse, d_sinks), (np.broadcast_to(sinks, lse.shape), lse.size / 16))
    # It is the difference of two sums over the rows, each times the offset.
    close(d_slopes / abs(float(offset)) / (lse.size / 16), 0, 1e-6)


def test_causal_attention_and_dropout_at_far_positions():
    drops = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "is_causal": True}
    close(jsa.attention(Q, K, V, is_causal=True, query_offset=2**31 - 2), jsa.attention(Q, K, V))
    assert not jsa.attention(Q, K, V, is_causal=True, query_offset=-(2**40)).any()
    whole = jsa.attention(Q, K, V, query_offset=2**40, **drops)
    close(jsa.attention(Q[2:], K, V, query_offset=2**40 + 2, **drops), whole[2:])


@pytest.mark.parametrize("attention", [jsa.attention, jsa.reference.attention])
@pytest.mark.parametrize(("name", "shape"), [("mask", (4, 4)), ("key_mask", (4,))])
@pytest.mark.parametrize("low", [-np.inf, -1e4])
def test_an_additive_mask_is_not_read_as_its_complement(attention, name, shape, low):
    additive = np.where(np.tri(4, dtype=bool)[-2 if len(shape) == 1 else ...], 0, low)
    traced = jax.jit(lambda x: attention(Q, K, V, **{name: x}))
    with pytest.raises(ValueError, match="negative entries"):
        attention(Q, K, V, **{name: jnp.asarray(additive, jnp.bfloat16)})
    for concrete in (additive, additive.tolist()):
        with pytest.raises(ValueError, match=f"{name} keeps .* Pass that as bias="):
            jax.jit(lambda q, x=concrete: attention(q, K, V, **{name: x}))(Q)
    assert np.isnan(traced(np.float32(additive))).all()
    close(traced(np.float32(additive == 0)), dense(additive == 0)[0], 2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("pattern", [None, TopKPattern(np.zeros((150, 1), int), 150)])
def test_a_traced_additive_mask_gives_nan_on_every_kernel(backend, dtype, pattern):
    additive = np.where(np.arange(150) < 100, 0, -1e9).astype(np.float32)[None]
    attend = partial(backend.attention, *make_inputs(dtype, 150, D=8)[:3], return_lse=True)
    out, lse = jax.jit(attend)(jax.device_get(pattern), key_mask=additive)
    assert np.isnan(np.float32(out)).all()
    assert np.isnan(lse).all()


def test_key_range_that_fits_the_batch_and_the_queries():
    q, k, v = (np.stack([x] * 4) for x in (Q, K, V))
    stops = np.arange(1, 5)
    with pytest.raises(ValueError, match=r"x\[..., None\] for one bound per example.*\(1, 4\)"):
        jsa.attention(q, k, v, key_range=(0, stops))
    attend = partial(jsa.attention, q, k, v, precision="highest")
    close(attend(key_range=(0, stops[:, None]))[1], dense(np.arange(4) < 2)[0])
    close(attend(key_range=(0, stops[None]))[1], dense(np.tri(4, dtype=bool))[0])


CHUNK = np.array([[1, 0, 0, 1], [0, 1, 1, 1]], bool)


@pytest.mark.parametrize(
    "pattern",
    [
        TopKPattern([[0, 3, -1], [1, 2, 3]], 4),
        TopKPattern([[0, 3, -1], [1, 2, 3]], 4, dynamic=True),
        CSRPattern.from_dense(CHUNK),
        BlockPattern.from_dense(CHUNK, 8),
    ],
    ids=["top_k", "dynamic", "csr", "block"],
)
def test_a_chunks_own_pattern_has_a_row_for_each_query(attend, pattern):
    i, j = positions(2, 4)
    expected = dense(CHUNK & (j <= i + 2), Q[2:], -0.5 * abs(i + 2 - j))
    keywords = {"query_offset": 2, "is_causal": True, "alibi_slopes": [0.5]}
    close(attend(Q[2:], K, V, pattern, **keywords), expected)
    reference = partial(jsa.reference.attention, return_lse=True, precision="highest")
    close(reference(Q[2:], K, V, pattern, **keywords), expected)


@pytest.mark.parametrize("pattern", [masks.window(1), TopKPattern([[0], [1], [2], [3]], 4)])
@pytest.mark.parametrize("offset", [4, 2**40, jnp.int32(4)])
def test_an_offset_past_every_row_raises(pattern, offset):
    with pytest.raises(ValueError, match="past all 4 rows"):
        jax.jit(lambda q: jsa.attention(q, K, V, pattern, query_offset=offset))(Q[:1])


@pytest.mark.parametrize("D", [8, 264])
def test_one_head_of_a_group_may_overflow_float16_where_their_sum_does_not(backend, D):
    q, k = np.zeros((1, 4, 2, D), np.float16), np.zeros((1, 1, 1, D), np.float16)
    d_out = np.broadcast_to(np.float16([20000, -15000])[:, None], q.shape)
    pull_back = jax.vjp(lambda v: backend.attention(q, k, v), k)[1]
    np.testing.assert_array_equal(pull_back(d_out)[0], np.full_like(k, 20000))
