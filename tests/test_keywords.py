"""Every keyword, alone and with all the others. `test_fuzz.py` has random combinations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from call_checker import Checker
from conftest import Backend
from oracle import assert_near, make_inputs, normal
from random_calls import KEYWORDS, Program
from random_patterns import KINDS

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, TopKPattern, masks

EVERYTHING = [name for name in KEYWORDS if name != "reproducible"]
DIFFERENTIABLE = [name for name, keyword in KEYWORDS.items() if keyword.is_smooth]


def checker_for(backend, seed, dtype, kind, names, sizes, transform="vjp"):
    choices = {"dtype": dtype, "kind": kind, "names": names, "sizes": sizes, "transform": transform}
    return Checker(Program(seed, backend, **choices), with_reference=False)


@pytest.mark.parametrize("kind", ["mask", "block layout", "top-k"])
def test_the_reference_with_everything(kind):
    choices = {"dtype": "float64", "kind": kind, "names": EVERYTHING, "sizes": (70, 150)}
    program = Program(0, Backend("cpu"), **choices, transform="vjp")
    with jax.default_device(jax.devices("cpu")[0]):
        Checker(program, jsa.reference.attention, with_reference=False).assert_agrees([0])


@pytest.mark.parametrize("kind", ["block lists", "top-k"])
def test_everything_at_once(lowering, kind):
    checker_for(lowering, 1, "float32", kind, EVERYTHING, (150, 270)).assert_agrees([0])


@pytest.mark.parametrize("name", KEYWORDS)
def test_each_keyword_alone(kernels, name):
    """In 16 bits, and with whole tiles, which take the shortest paths."""
    kind = "block layout" if name == "sparse_bias" else "none"
    checker = checker_for(kernels, 2, "bfloat16", kind, [name], (400, 530))
    assert checker.program.names == [name]
    checker.assert_agrees(range(2))


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if not kind.lengths])
def test_decoding(kernels, kind):
    names = ["query_offset", "key_mask", "sinks", "softcap"]
    checker_for(kernels, kind, "float16", kind, names, (2, 4200), "forward").assert_agrees(range(2))


@pytest.mark.parametrize("order", ["jvp", "jvp of vjp", "vjp of vjp"])
def test_other_derivatives_with_everything(kernels, order):
    checker_for(kernels, 4, "float64", "top-k", EVERYTHING, (12, 150), order).assert_agrees([0])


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
    ("kind", "names"), [("none", []), ("block layout", DIFFERENTIABLE), ("csr", DIFFERENTIABLE)]
)
def test_reproducible_gradients_repeat_bit_for_bit(kernels, kind, names):
    checker = checker_for(kernels, 5, "bfloat16", kind, ["reproducible", *names], (700, 900))
    call = checker.program.call(0, all_rows=True)
    first = checker.run(call)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, checker.run(call), first)


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "D", "S", "softcap"),
    [
        ("bfloat16", "bfloat16", 32, 333, None),
        ("float16", "float16", 64, 264, None),
        ("bfloat16", "float16", 128, 131, None),
        ("bfloat16", "bfloat16", 256, 200, None),
        ("bfloat16", "bfloat16", 64, 333, 5.0),
        ("bfloat16", "float32", 64, 333, None),
    ],
)
def test_a_dense_bias_that_examples_share(kernels, dtype, bias_dtype, D, S, softcap):
    *inputs, d_out, _ = make_inputs(dtype, 150, S, batch=(2,), D=D)
    inputs.append(2 * normal(7, (2, 150, S), bias_dtype))

    def run(attention, d_out, *x):
        def attend(q, k, v, bias):
            return attention(q, k, v, masks.window(140, 160), bias=bias, softcap=softcap)

        out, pull_back = jax.vjp(attend, *x)
        return out, pull_back(d_out)

    with jax.default_device(jax.devices("cpu")[0]):
        wide = (x.astype(np.float32) for x in (d_out, *inputs))
        expected = jax.jit(partial(run, jsa.reference.attention))(*wide)
    assert_near(jax.jit(partial(run, jsa.attention))(d_out, *inputs), expected, dtype)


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


# JAX 0.10 under jax_remat3 recomputes whatever a named value was made from.
@pytest.mark.parametrize("remat3", [False, True] if jax.__version_info__ >= (0, 12) else [False])
def test_the_checkpoint_policy_saves_the_second_forward_call(remat3):
    def calls(policy):
        layer = jax.checkpoint(lambda x: jnp.sin(jsa.attention(x, x, x)).sum(), policy=policy)
        return str(jax.make_jaxpr(jax.grad(layer))(jnp.ones((4, 1, 8)))).count("sparse_attention[")

    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", remat3)
    try:
        assert (calls(None), calls(jsa.checkpoint_policy)) == (2, 1)
    finally:
        jax.config.update("jax_remat3", before)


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
