"""Every keyword, alone and in seeded random combinations, against NumPy float64."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import HAS_GPU
from keyword_oracle import DIFFERENTIABLE, PATTERN_KINDS, STATIC, assert_near, exact, random_call
from oracle import DTYPES, make_inputs, normal
from test_transforms import squared

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, TopKPattern, masks

CUTS = ("is_causal", "query_offset", "segment_ids", "key_range", "key_mask", "mask")
EVERYTHING = (*CUTS, *DIFFERENTIABLE, "softcap", "dropout_rate")
SEEDS = range(int(os.environ.get("JSA_TEST_SEEDS", 120 if HAS_GPU else 21)))


def as_function(attention, call):
    """A function of what is differentiable and what is not, and those two."""
    keywords = dict(call.keywords)
    static = {name: keywords.pop(name) for name in STATIC if name in keywords}
    moving = dict(zip(("query", "key", "value"), call.inputs, strict=False))
    moving |= {name: keywords.pop(name) for name in DIFFERENTIABLE if name in keywords}

    def attend(moving, fixed):
        return attention(**moving, **fixed, **static, return_lse=True, precision="highest")

    return attend, moving, {"pattern": call.pattern, **keywords}


def pulled_back(attend, moving, fixed, cotangents):
    (out, lse), pull_back = jax.vjp(lambda x: attend(x, fixed), moving)
    return {"out": out, "lse": lse, **pull_back(cotangents)[0]}


def forward_only(attend, moving, fixed, _):
    return dict(zip(("out", "lse"), attend(moving, fixed), strict=True))


def twice(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x]), tree)


def vmapped(attend, moving, fixed, cotangents):
    """Over the inputs that are not differentiated, and over the query."""

    def one(query, fixed):
        return pulled_back(attend, {**moving, "query": query}, fixed, cotangents)

    return jax.tree.map(lambda x: x[1], jax.vmap(one)(*twice((moving["query"], fixed))))


def through_vmap(attend, moving, fixed, cotangents):
    def last_of_two(moving, fixed):
        outputs = jax.vmap(lambda query: attend({**moving, "query": query}, fixed))(
            twice(moving["query"])
        )
        return tuple(x[1] for x in outputs)

    return pulled_back(last_of_two, moving, fixed, cotangents)


def checkpointed_in_a_scan(attend, moving, fixed, cotangents):
    def scanned(moving, fixed):
        layer = jax.checkpoint(lambda _: attend(moving, fixed), policy=jsa.checkpoint_policy)
        return tuple(x[0] for x in jax.lax.map(layer, jnp.zeros(1)))

    return pulled_back(scanned, moving, fixed, cotangents)


TRANSFORMS = (pulled_back, vmapped, forward_only, through_vmap, checkpointed_in_a_scan)


def assert_matches_numpy(attention, call, transform=pulled_back):
    dtype = str(call.inputs[0].dtype)
    attend, moving, fixed = as_function(attention, call)
    with jax.enable_x64(dtype == "float64"):
        results = jax.jit(partial(transform, attend))(moving, fixed, tuple(call.inputs[3:]))
        expected = exact(call)
    for name, result in jax.device_get(results).items():
        coarsest = max(dtype, str(result.dtype), key=lambda x: float(jnp.finfo(x).eps))
        assert_near(name, result, *expected[name], coarsest)


@pytest.mark.kernels_only
@pytest.mark.parametrize("seed", SEEDS)
def test_random_combinations(backend, seed):
    dtype = (*DTYPES, "bfloat16", "float16")[seed % 6]
    call = random_call(seed, dtype, PATTERN_KINDS[seed % 7])
    assert_matches_numpy(backend.attention, call, TRANSFORMS[seed % 5])


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_random_combinations_in_plain_xla(seed):
    call = random_call(1000 + seed, DTYPES[seed // 4 % 4], PATTERN_KINDS[seed % 7])
    assert_matches_numpy(partial(jsa.attention, backend="xla"), call, TRANSFORMS[seed % 5])


@pytest.mark.parametrize("kind", ["mask", "blocks", "top-k"])
def test_the_reference_with_everything(kind):
    call = random_call(0, "float64", kind, EVERYTHING, sizes=(150, 270))
    assert_matches_numpy(jsa.reference.attention, call)


@pytest.mark.parametrize("kind", ["traced lists", "top-k"])
def test_everything_at_once(lowering, kind):
    assert_matches_numpy(
        lowering.attention, random_call(1, "float32", kind, EVERYTHING, (150, 270))
    )


@pytest.mark.parametrize("name", [*EVERYTHING, "reproducible"])
def test_each_keyword_alone(kernels, name):
    """In 16 bits, and with whole tiles, which take the shortest paths."""
    kind = "blocks" if name == "sparse_bias" else "none"
    assert_matches_numpy(kernels.attention, random_call(2, "bfloat16", kind, [name], (400, 530)))


@pytest.mark.parametrize("kind", PATTERN_KINDS)
def test_decoding(kernels, kind):
    names = ["query_offset", "key_mask", "sinks", "softcap"]
    assert_matches_numpy(
        kernels.attention, random_call(3, "float16", kind, names, (2, 4200)), forward_only
    )


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("order", ["jvp", "jvp of grad", "grad of grad"])
def test_other_derivatives_with_everything(kernels, order):
    call = random_call(4, "float64", "top-k", EVERYTHING, sizes=(12, 150))

    def derivative(attention):
        attend, moving, fixed = as_function(attention, call)
        direction = jax.tree.map(lambda x: normal(5, np.shape(x), x.dtype), moving)

        def loss(moving):
            return sum(jnp.sin(x).sum() for x in attend(moving, fixed))

        function = {
            "jvp": lambda x: jax.jvp(loss, (x,), (direction,)),
            "jvp of grad": lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)),
            "grad of grad": jax.grad(squared(jax.grad(loss))),
        }[order]
        return jax.jit(function)(moving)

    same = partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-8, equal_nan=False)
    jax.tree.map(same, derivative(kernels.attention), derivative(jsa.reference.attention))


def dropped_weights(attention, rng, pattern=None, queries=slice(None), **options):
    """With equal scores and the identity as values, the output shows which weights survive."""
    zeros = jnp.zeros((2, 256, 3, 8))
    values = jnp.broadcast_to(jnp.eye(256)[None, :, None], (2, 256, 3, 256))
    out = attention(
        zeros[:, queries], zeros, values, pattern, dropout_rate=0.3, dropout_rng=rng, **options
    )
    return np.asarray(out).swapaxes(1, 2) * 256


def test_dropout_keeps_its_share_with_no_pattern_to_it(kernels):
    weights = dropped_weights(kernels.attention, jax.random.key(0), precision="highest")
    np.testing.assert_allclose(weights[weights != 0], 1 / 0.7, rtol=1e-5)
    noise = ((weights != 0) - 0.7) / np.sqrt(0.21)
    other_key = ((dropped_weights(kernels.attention, jax.random.key(1)) != 0) - 0.7) / np.sqrt(0.21)
    neighbours = [noise * np.roll(noise, 1, axis) for axis in (2, 3)]
    others = [noise[0] * noise[1], noise[:, 0] * noise[:, 1], noise * other_key]
    squares = neighbours[0] * np.roll(neighbours[0], 1, axis=3)
    for sample in (noise, *neighbours, *others, squares):
        assert abs(sample.mean()) < 4.5 / np.sqrt(sample.size)
    for axis in (2, 3):  # Each row and column has a binomial count.
        assert 0.85 < 256 * noise.mean(axis).var() < 1.15


def test_dropout_depends_on_positions_alone(lowering):
    drop = partial(dropped_weights, lowering.attention, jax.random.key(0))
    whole = dropped_weights(jsa.reference.attention, jax.random.key(0)) != 0
    on_rows = TopKPattern(np.tile(np.arange(256)[::-1], (256, 1)), 256, dynamic=True)
    np.testing.assert_array_equal(drop(on_rows) != 0, whole)
    np.testing.assert_array_equal(
        drop(None, slice(200, 203), query_offset=200) != 0, whole[:, :, 200:203]
    )
    shared = drop(broadcast_dropout=True) != 0
    assert (shared == shared[0, 0]).all()


@pytest.mark.usefixtures("float64")
def test_dropouts_gradient_agrees_with_finite_differences(kernels):
    *inputs, d_out, _ = make_inputs("float64", 140, D=8)
    options = {"dropout_rate": 0.4, "dropout_rng": jax.random.key(0), "is_causal": True}
    loss = jax.jit(lambda *x: (kernels.attention(*x, **options) * d_out).sum())
    for index, gradient in enumerate(jax.jit(jax.grad(loss, (0, 1, 2)))(*inputs)):
        step = 1e-5 * normal(9, gradient.shape, "float64")
        ends = [
            loss(*inputs[:index], inputs[index] + x, *inputs[index + 1 :]) for x in (step, -step)
        ]
        np.testing.assert_allclose((ends[0] - ends[1]) / 2, (gradient * step).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "names"), [("none", []), ("blocks", DIFFERENTIABLE), ("csr", DIFFERENTIABLE)]
)
def test_reproducible_gradients_repeat_bit_for_bit(kernels, kind, names):
    call = random_call(5, "bfloat16", kind, ["reproducible", *names], sizes=(700, 900))
    attend, moving, fixed = as_function(kernels.attention, call)
    run = partial(jax.jit(partial(pulled_back, attend)), moving, fixed, tuple(call.inputs[3:]))
    first = jax.device_get(run())
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(run()), first)


def test_a_huge_finite_bias_masks(backend):
    q, k, v = make_inputs("float16", 40, 300)[:3]
    kept = np.arange(300) >= 200
    result = backend.attention(q, k, v, bias=np.where(kept, 0, -1e9).astype(np.float32))
    expected = jsa.reference.attention(q, k, v, mask=kept)
    np.testing.assert_allclose(np.float32(result), np.float32(expected), atol=2e-3)


def test_wide_integers_mean_what_they_say(kernels):
    q, k, v = make_inputs("float32", 6, batch=(), D=8)[:3]
    ids = np.array([0, 0, 1, 1, 2, 2]) << 32
    result = kernels.attention(q, k, v, segment_ids=ids, key_range=(-(2**40), 2**40))
    np.testing.assert_allclose(result, kernels.attention(q, k, v, masks.chunked(2)), atol=5e-3)


def test_sinks_with_no_keys():
    q, k, v = make_inputs("float32", 3, 0)[:3]
    out, lse = jsa.attention(q, k, v, sinks=[0.5, -1], return_lse=True)
    assert not out.any()
    np.testing.assert_array_equal(lse, [[[0.5, -1]] * 3])


@pytest.mark.parametrize("block", [(32, 32), (1, 32)], ids=["for each block", "for each query"])
def test_blocks_chosen_inside_jit_compile_once(lowering, block):
    traces = []

    def loss(attention, q, k, v):
        traces.append(attention)
        pooled = [
            x.reshape(1, -1, side, 2, 8).mean(axis=2) for x, side in zip((q, k), block, strict=True)
        ]
        chosen = jax.lax.top_k(jnp.einsum("btnd,bsnd->bnts", *pooled), 2)[1]
        pattern = BlockPattern.from_indices(chosen, block, (160, 160))
        return jnp.sin(attention(q, k, v, pattern, is_causal=True, precision="highest")).sum()

    ours, dense = (
        jax.jit(jax.grad(partial(loss, f), (0, 1, 2)))
        for f in (lowering.attention, jsa.reference.attention)
    )
    for seed in range(3):
        inputs = normal(seed, (3, 1, 160, 2, 8))
        np.testing.assert_allclose(ours(*inputs), dense(*inputs), atol=2e-5)
    assert len(traces) == 2


def test_dynamic_block_patterns_have_the_stated_value_layout():
    layout, lists = np.array([[0, 1], [1, 1]]), np.array([[1, 1, 7], [-1, 0, 1]])
    by_layout = jax.jit(lambda x: BlockPattern.from_layout(x, 8, mask=masks.causal()))(layout)
    by_lists = jax.jit(lambda x: BlockPattern.from_indices(x, 8, (16, 16)))(lists)
    assert (by_layout.coords()[0] >= 0).sum(axis=(1, 2)).tolist() == [0, 0, 64, 36]
    assert by_lists.coords()[1][:, 0, 0].tolist() == [8, -1, -1, -1, 0, 8]


@pytest.mark.usefixtures("float64")
def test_merge_equals_attention_over_all_parts(kernels):
    *inputs, d_out, d_lse = make_inputs("float64", 20, 30, D=8)
    rule = masks.causal() & ~masks.window(0)  # The first query keeps nothing in any part.

    def in_parts(*x):
        ranges = [(0, 7), (7, 7), (7, 30)]
        return jsa.merge(
            *zip(
                *(jsa.attention(*x, rule, key_range=r, return_lse=True) for r in ranges),
                strict=True,
            )
        )

    def results(function):
        outputs, pull_back = jax.vjp(function, *inputs)
        return *outputs, *pull_back((d_out, d_lse))

    whole = partial(jsa.attention, pattern=rule, return_lse=True)
    for result, truth in zip(
        *(jax.jit(partial(results, f))() for f in (in_parts, whole)), strict=True
    ):
        np.testing.assert_allclose(result, truth, atol=1e-12, equal_nan=False)


def test_the_checkpoint_policy_saves_the_second_forward_call():
    def calls(policy):
        layer = jax.checkpoint(lambda x: jnp.sin(jsa.attention(x, x, x)).sum(), policy=policy)
        return str(jax.make_jaxpr(jax.grad(layer))(jnp.ones((4, 1, 8)))).count("sparse_attention[")

    assert (calls(None), calls(jsa.checkpoint_policy)) == (2, 1)


def test_a_shared_bias_has_no_gradient_for_each_example():
    q = jax.ShapeDtypeStruct((32, 512, 4, 8), jnp.float32)
    gradient = jax.grad(lambda bias, q: jsa.attention(q, q, q, bias=bias).sum())
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(gradient).lower(jnp.zeros((4, 512, 512)), q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 4 * 512**2 / 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"query_offset": 1.5}, "query_offset must hold integers"),
        ({"query_offset": [1, 2, 3]}, r"query_offset must broadcast to \[B\] = \(2,\)"),
        ({"segment_ids": np.zeros((2, 5), int)}, "must be a tuple"),
        ({"segment_ids": (np.zeros((2, 5), int),) * 2}, r"\[B, S\] = \(2, 7\), got \(2, 5\)"),
        ({"key_range": 3}, r"tuple \(start, stop\)"),
        ({"key_range": (0, np.zeros(7, int))}, "key_range's stop must broadcast"),
        ({"mask": np.ones((2, 5, 7, 1))}, r"mask must broadcast to \[B, N, T, S\]"),
        ({"bias": np.ones((5, 7), bool)}, "see mask="),
        ({"sparse_bias": np.ones(3)}, "needs a pattern"),
        ({"alibi_slopes": np.ones(3)}, r"alibi_slopes must broadcast to \[N\] = \(4,\)"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"scale": jnp.ones(4)}, "scale must be one real number"),
        ({"dropout_rate": 1}, "below 1"),
        ({"dropout_rate": 0.1}, "needs dropout_rng"),
        ({"dropout_rate": 0.1, "dropout_rng": 0}, "needs dropout_rng"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jsa.attention(*make_inputs("float32", 5, 7, batch=(2,), N=4)[:3], **keywords)
