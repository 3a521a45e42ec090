"""The derivatives see the very softmax that the forward pass returned, however large its logits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import coin_flips, count_listed, expand_layout, make_inputs, normal, positions

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, TopKPattern, masks


def relative_error(actual, exact):
    return np.linalg.norm(np.float64(actual) - exact) / np.linalg.norm(exact)


def heads_first(x, heads):
    return np.float64(x[0]).swapaxes(0, 1).repeat(heads // x.shape[-2], axis=0)


def softmax(logits):
    top = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isneginf(top), 0, top))
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1)


def through_values(attend, q, k, v, d_out, with_tangent=True):
    """The output, the values' gradient, and the tangent along twice the values."""
    out, pull_back = jax.vjp(partial(attend, q, k), v)
    tangents = [jax.jvp(partial(attend, q, k), [v], [2 * v])[1]] if with_tangent else []
    return out, pull_back(d_out)[0], *tangents


def has_its_own_tangent(backend, dtype):
    """On the CPU, every set of kernels leaves it to plain XLA, which computes in float32."""
    return backend.platform == "gpu" or (backend.keyword == "xla" and dtype == "float32")


def assert_one_softmax(results, weights, v, d_out):
    """`weights` is `[N, T, S]`. All three results are linear in it."""
    heads = len(weights)
    out = (weights @ heads_first(v, heads)).swapaxes(0, 1)
    d_value = weights.mT @ heads_first(d_out, heads)
    d_value = d_value.reshape(v.shape[-2], -1, *d_value.shape[1:]).sum(axis=1).swapaxes(0, 1)
    bound = max(2 * float(jnp.finfo(v.dtype).eps), 2e-6)
    for name, result, exact in zip("OVT", results, (out, d_value, 2 * out), strict=False):
        assert abs(np.float64(result[0]) - exact).max() <= bound * abs(exact).max(), name


def case(name):
    """A pattern that takes one way through the kernels, the pairs that it keeps, and sizes."""
    rng = np.random.default_rng(0)
    if name == "tiles":
        return masks.causal(), np.tri(200), {}
    if name == "decoding":
        return None, np.ones((2, 1100)), {"N": 4, "K": 1}
    if name in ("rows", "shared_keys"):
        lists = np.argsort(rng.random((70, 300)))[:, :12]
        heads = {"N": 16, "K": 1} if name == "shared_keys" else {}
        return TopKPattern(lists, 300, dynamic=True), count_listed(lists, 300), heads
    if name == "reordered":
        i, j = positions(1024)
        kept = (j <= i) & ((i - j < 8) | ((i - j) % 8 == 0))
        return masks.causal() & (masks.window(7) | masks.strided(8)), kept, {"N": 1}
    side = int(name.removeprefix("blocks_of_"))
    layout = coin_flips(0, (768 // side,) * 2, 0.15) | np.eye(768 // side, dtype=bool)
    return BlockPattern.from_layout(layout, side), expand_layout(layout, side, (768, 768)), {"N": 1}


WAYS = ["tiles", "decoding", "rows", "shared_keys", "reordered", "blocks_of_16", "blocks_of_64"]


def huge_inputs(dtype, kept, factor, **sizes):
    """With each key twice, so that the largest logits tie, and the weights that must result."""
    q, k, v, d_out, _ = make_inputs(dtype, *kept.shape, D=32, **sizes)
    k[:, 1::2] = k[:, ::2]
    q, k = ((np.float32(x) * factor).astype(x.dtype) for x in (q, k))
    heads = q.shape[-2]
    scores = heads_first(q, heads) @ heads_first(k, heads).mT / np.sqrt(32)
    logits = np.where(kept, scores, -np.inf)
    # A near tie is any implementation's to break: such a query is made to tie throughout.
    gaps = logits.max(axis=-1, keepdims=True) - logits
    is_near = ((gaps > 0) & (gaps < 1e-4 * factor**2)).any(axis=-1)
    q[0][is_near.T] = 0
    return q, k, v, d_out, softmax(np.where(is_near[..., None] & (kept > 0), 0, logits))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("way", WAYS)
def test_huge_scores(backend, way, dtype):
    if way in ("shared_keys", "blocks_of_16", "blocks_of_64") and backend.environment.get(
        "JSA_CPU_KERNELS"
    ):
        pytest.skip("only a GPU gathers")
    pattern, kept, sizes = case(way)
    attend = partial(backend.attention, pattern=pattern, precision="highest")
    # A plan in parts takes each part's share from the kernels.
    with_tangent = has_its_own_tangent(backend, dtype) or (way, dtype) == ("reordered", "float32")
    run = jax.jit(partial(through_values, attend, with_tangent=with_tangent))
    for factor in (1e3, 1e5, 1e12):
        *inputs, weights = huge_inputs(dtype, kept, factor, **sizes)
        assert_one_softmax(run(*inputs), weights, *inputs[2:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_huge_scores_with_keywords(backend, dtype):
    keywords = {"scale": jnp.float32(32**-0.5), "sinks": np.zeros(2), "reproducible": True}
    q, k, v, d_out, weights = huge_inputs(dtype, np.ones((140, 200)), 1e5)
    weights *= np.where(q[0].any(axis=-1).T, 1, 200 / 201)[..., None]
    attend = partial(backend.attention, precision="highest", **keywords)
    run = partial(through_values, attend, with_tangent=has_its_own_tangent(backend, dtype))
    assert_one_softmax(jax.jit(run)(q, k, v, d_out), weights, v, d_out)


@pytest.mark.parametrize("way", ["tiles", "rows"])
@pytest.mark.parametrize(
    ("softcap", "dtype"), [(None, "float64"), (None, "float32"), (1e12, "float32")]
)
def test_weights_sum_to_one_beside_every_term(backend, way, softcap, dtype):
    pattern, kept, _ = case(way)
    q, k, v, *_ = make_inputs(dtype, *kept.shape, D=32)
    bias, slopes = 1e9 * normal(5, kept.shape), np.float32([3e7, 0.3])
    terms = {"bias": bias, "alibi_slopes": slopes, "softcap": softcap, "precision": "highest"}
    attend = partial(backend.attention, q * 1e5, k * 1e5, pattern=pattern, **terms)
    with jax.enable_x64(dtype == "float64"):
        d_value = np.float64(jax.jit(jax.grad(lambda v: attend(value=v).sum()))(v))
    np.testing.assert_allclose(d_value.sum(axis=1), len(kept), rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_huge_scores_tangents_move_only_the_lse(kernels, dtype):
    q, k, v, *_ = make_inputs(dtype, 140, 200, D=32)
    q, k = ((np.float32(x) * 4096).astype(x.dtype) for x in (q, k))
    second, first = np.sort(heads_first(q, 2) @ heads_first(k, 2).mT)[..., -2:].T
    assert (first - second).min() > 200  # so every softmax has one key
    attend = partial(kernels.attention, key=k, value=v, return_lse=True)
    (_, lse), (d_out, d_lse) = jax.jit(lambda q: jax.jvp(attend, [q], [q]))(q)
    assert abs(np.float32(d_out)).max() < 1e-3
    np.testing.assert_allclose(d_lse, lse, rtol=1e-5)


@pytest.mark.parametrize("backend_keyword", [None, "xla"])
def test_huge_scores_over_devices(backend_keyword):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "tokens")
    attend = partial(
        jsa.sequence_parallel_attention,
        pattern=None,
        mesh=mesh,
        axis="tokens",
        backend=backend_keyword,
    )
    *inputs, weights = huge_inputs("float32", np.ones((256, 256)), 1e5, N=1)
    assert_one_softmax(jax.jit(partial(through_values, attend))(*inputs), weights, *inputs[2:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("way", ["tiles", "decoding", "rows"])
def test_an_additive_mask_over_a_whole_row(backend, way, dtype):
    pattern, kept, sizes = case(way)
    q, k, v, d_out, _ = make_inputs(dtype, *kept.shape, D=32, **sizes)
    heads, (i, j) = q.shape[-2], positions(*kept.shape)
    scores = heads_first(q, heads) @ heads_first(k, heads).mT / np.sqrt(32)
    is_padding = (i % 2 == 0) | (j < 150)

    @jax.jit
    def run(bias):
        attend = partial(backend.attention, pattern=pattern, bias=bias, precision="highest")
        return through_values(attend, q, k, v, d_out, has_its_own_tangent(backend, dtype))

    for low in (-1e9, np.finfo(np.float32).min):
        # As in jax.nn, the sum is float32, which rounds the scores away.
        logits = np.where(kept, np.where(is_padding, low, scores), -np.inf)
        bias = np.where(is_padding, low, 0).astype(np.float32)
        assert_one_softmax(run(bias), softmax(logits), v, d_out)


def gated(attention, q, k, v, gates, **keywords):
    return attention(q, k, v, bias=-jnp.cumsum(jnp.log(gates))[None, None, None], **keywords)


@pytest.mark.parametrize("way", ["tiles", "rows"])
def test_a_gates_derivatives_in_bfloat16(backend, way):
    q, k, v, d_out, _ = make_inputs("bfloat16", 256, N=1, D=32)
    v = (np.float32(v) + 2).astype(v.dtype)
    gates, d_gates = 1 / (1 + np.exp(-3 - normal(5, 256))), 1 + normal(6, 256) / 4
    lists = np.maximum(np.arange(256)[:, None] - np.arange(16), -1)
    pattern = masks.causal() if way == "tiles" else TopKPattern(lists, 256, dynamic=True)

    @partial(jax.jit, static_argnums=0)
    def derivatives(attention, q, k, v, d_out):
        attend = partial(gated, attention, q, k, v, pattern=pattern, precision="highest")
        return jax.vjp(attend, gates)[1](d_out)[0], jax.jvp(attend, [gates], [d_gates])[1]

    exact = derivatives(jsa.reference.attention, *map(np.float32, (q, k, v, d_out)))
    results = derivatives(partial(backend.attention), q, k, v, d_out)
    # jax.nn.dot_product_attention's gradient is 0.4% off.
    assert max(map(relative_error, results, map(np.float64, exact))) < 0.004


@pytest.mark.parametrize("way", ["tiles", "reordered"])
def test_a_mean_of_the_keys_does_not_reach_the_queries_gradient(lowering, way):
    if lowering.platform == "gpu" and lowering.keyword is None:
        pytest.skip("tensor cores round the logits' gradient to 16 bits, which moves its sums")
    pattern, kept, _ = case(way)
    q, k, v, d_out, _ = make_inputs("bfloat16", len(kept), N=1, D=32)
    k, v = ((np.float32(x) + 4).astype(x.dtype) for x in (k, v))

    @partial(jax.jit, static_argnums=0)
    def d_query(attention, q, k, v, d_out):
        attend = partial(attention, key=k, value=v, pattern=pattern, precision="highest")
        return jax.vjp(attend, q)[1](d_out)[0]

    exact = d_query(jsa.reference.attention, *map(np.float32, (q, k, v, d_out)))
    result = d_query(partial(lowering.attention), q, k, v, d_out)
    assert relative_error(result, np.float64(exact)) < 0.004


@pytest.mark.parametrize("keywords", [{}, {"sinks": [0.5]}, {"mask": np.ones((4, 4), np.float32)}])
def test_an_empty_row_trips_no_debug_flag(lowering, keywords):
    q, k, v = (jnp.asarray(normal(seed, (4, 1, 8))) for seed in range(3))
    attend = partial(lowering.attention, pattern=~masks.causal(), **keywords)
    with jax.debug_infs(True), jax.debug_nans(True):
        out, pull_back = jax.vjp(attend, q, k, v)
        assert not attend(q, k, v)[-1].any()
        assert not pull_back(jnp.ones_like(out))[0][-1].any()


def scratch_bytes(examples, argnums, **keywords):
    def loss(q, k, v, bias):
        return jsa.attention(q, k, v, bias=bias, **keywords).sum()

    shapes = [(examples, 1024, 4, 32)] * 3 + [(1, 4, 1024, 1024)]
    on_cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    types = (jax.ShapeDtypeStruct(shape, np.float32, sharding=on_cpu) for shape in shapes)
    compiled = jax.jit(jax.grad(loss, argnums)).lower(*types).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("keywords", [{"backend": "xla"}, {"reproducible": True}])
def test_a_shared_bias_has_no_gradient_for_each_example(keywords):
    examples, query_bytes = 10240, 10240 * 1024 * 4 * 32 * 4
    without = scratch_bytes(examples, (0, 1, 2), **keywords)
    assert scratch_bytes(examples, (0, 1, 2, 3), **keywords) <= without + 1.5 * query_bytes


@pytest.mark.parametrize("keywords", [{"backend": "xla"}, {"reproducible": True}])
@pytest.mark.parametrize("shape", [(1, 1, 20, 20), (6, 1, 20, 20)])
def test_gradients_summed_in_turns(monkeypatch, keywords, shape):
    monkeypatch.setattr("jax_sparse_attn._primitives.shared_gradients._SMALLEST_BUDGET", 1)
    q, k, v, d_out, _ = make_inputs("float32", 20, batch=(6,), N=4, K=2, D=4)
    key_mask, slopes = coin_flips(0, (6, 20), 0.8), np.float32([0.1, 0.2, 0.3, 0.4])

    def gradients(attention):
        def attend(q, k, v, bias, slopes):
            given = {"bias": bias, "alibi_slopes": slopes, "sinks": slopes, "key_mask": key_mask}
            return attention(q, k, v, precision="highest", **given, **keywords)

        return jax.jit(lambda *x: jax.vjp(attend, *x)[1](d_out))(q, k, v, normal(5, shape), slopes)

    for result, exact in zip(
        *map(gradients, (jsa.attention, jsa.reference.attention)), strict=True
    ):
        assert relative_error(result, np.float64(exact)) < 1e-5
