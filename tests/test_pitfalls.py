"""Kinds of input that have broken other attention libraries."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import (
    assert_as_accurate,
    assert_conforms,
    coin_flips,
    exact_results,
    expand_layout,
    make_inputs,
    normal,
    plain_results,
    positions,
    results_of,
)

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, _cpu, masks

both_kinds_of_kernel = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])


@both_kinds_of_kernel
def test_empty_row(backend, dtype):
    i, j = positions(4)
    key_mask = np.array([[1, 1, 0, 0]])
    kept = (i - 1 <= j) & (j <= i) & (j < 2)
    out, lse, d_query, *_ = assert_conforms(
        backend, make_inputs(dtype, 4), kept, masks.window(1), key_mask=key_mask
    )
    assert not out[0, 3].any()
    assert not d_query[0, 3].any()
    assert np.isneginf(lse[0, 3]).all()


@both_kinds_of_kernel
def test_an_empty_rows_lse_takes_any_cotangent(backend, dtype):
    inputs = make_inputs(dtype, 100)  # One tile: on a GPU, XLA adds a row's entries in any order.
    pattern = ~masks.causal()
    expected = results_of(backend.attention, inputs, pattern)
    inputs[4][:, -1] = np.nan
    np.testing.assert_equal(results_of(backend.attention, inputs, pattern), expected)


@both_kinds_of_kernel
def test_empty_tiles_after_a_call_that_left_infinities(backend, dtype):
    inputs = make_inputs(dtype, 384)
    results_of(backend.attention, [np.full_like(x, np.inf) for x in inputs])
    layout = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 0]], bool)
    out, _, d_query, d_key, d_value = assert_conforms(
        backend,
        inputs,
        expand_layout(layout, 128, (384, 384)),
        BlockPattern.from_layout(layout, 128),
    )
    assert not any(x[:, 128:256].any() for x in (out, d_query, d_key, d_value))


@pytest.mark.parametrize(
    ("batch", "T", "S"), [((1,), 200, 200), ((1,), 0, 9), ((1,), 9, 0), ((0,), 9, 9)]
)
def test_empty_pattern(backend, batch, T, S):
    inputs = make_inputs("bfloat16", T, S, batch=batch, Dv=24)
    pattern = BlockPattern.from_dense(np.zeros((*batch, 1, T, S)))
    out, lse, *gradients = results_of(backend.attention, inputs, pattern)
    assert [x.shape for x in (*gradients, out, lse)] == [x.shape for x in inputs]
    assert not any(x.any() for x in (out, *gradients))
    assert np.isneginf(lse).all()


def test_padding_and_repeats_in_a_list(backend):
    pattern = BlockPattern.from_indices([[2, -1, 0], [1, 1, -1], [-1, -1, -1]], 64, (192, 192))
    layout = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]], bool)
    kept = expand_layout(layout, 64, (192, 192))
    assert_conforms(backend, make_inputs("bfloat16", 192), kept, pattern)


@both_kinds_of_kernel
def test_garbage_in_the_unused_part_of_a_cache(backend, dtype):
    short = make_inputs(dtype, 5, 150)
    padding = [(0, 0), (0, 250), (0, 0), (0, 0)]
    inputs = list(short)
    inputs[1:3] = (np.pad(x, padding, constant_values=np.nan) for x in short[1:3])
    *results, d_key, d_value = results_of(
        backend.attention, inputs, key_mask=np.arange(400)[None] < 150, precision="highest"
    )
    results += [d_key[:, :150], d_value[:, :150]]
    assert_as_accurate(results, plain_results(short), exact_results(short, True))
    assert not d_key[:, 150:].any()
    assert not d_value[:, 150:].any()


def test_nan_in_one_example_stays_there(backend):
    inputs = make_inputs("bfloat16", 200, batch=(40,), N=4)
    layout = np.array([[1, 0], [0, 0]])
    pattern = BlockPattern.from_layout(layout, 128, shape=(200, 200))
    expected = results_of(backend.attention, inputs, pattern)
    for x in inputs:
        x[::2] = np.nan
    for result, clean in zip(results_of(backend.attention, inputs, pattern), expected, strict=True):
        np.testing.assert_array_equal(result[1::2], clean[1::2])
        assert np.isnan(result[::2, :128].astype(np.float32)).all()


@both_kinds_of_kernel
def test_packed_documents_with_unsorted_ids(backend, dtype):
    ids = np.repeat([7, 2, 7, -5], [70, 100, 31, 99])
    assert_conforms(backend, make_inputs(dtype, 300), ids[:, None] == ids, masks.segments(ids))


@both_kinds_of_kernel
def test_causal_attention_given_as_block_lists(backend, dtype):
    i, j = positions(512)
    lists = np.where(np.tri(8), np.arange(8), -1)
    pattern = BlockPattern.from_indices(lists, 64, (512, 512))
    assert_conforms(backend, make_inputs(dtype, 512), j <= i, pattern, is_causal=True)


@pytest.mark.parametrize(("T", "S"), [(3, 40_000), (40_000, 3)])
def test_a_row_or_column_that_holds_every_token(backend, T, S):
    assert_conforms(backend, make_inputs("bfloat16", T, S, N=1, D=32), True)


def test_new_key_masks_and_equally_shaped_patterns_compile_once(lowering):
    q, k, v = make_inputs("float32", 256)[:3]

    @jax.jit
    def attend(pattern, key_mask):
        traces.append(None)
        return lowering.attention(q, k, v, pattern, key_mask=key_mask, precision="highest")

    traces = []
    for seed, layout in enumerate([np.eye(2), 1 - np.eye(2)]):
        pattern, key_mask = BlockPattern.from_layout(layout, 128), coin_flips(seed, (1, 256))
        expected = jsa.reference.attention(q, k, v, pattern, key_mask=key_mask, precision="highest")
        np.testing.assert_allclose(attend(pattern, key_mask), expected, atol=1e-5)
    assert len(traces) == 1


def test_runs_on_the_device_that_holds_the_inputs():
    device = jax.devices("cpu")[1]
    inputs = make_inputs("float32", 100)[:3]
    for pattern in (masks.causal(), BlockPattern.from_mask(masks.causal(), (100, 100))):
        out = jsa.attention(*jax.device_put(inputs, device), pattern)
        assert out.devices() == {device}
        expected = jsa.reference.attention(*inputs, pattern, precision="highest")
        np.testing.assert_allclose(out, expected, atol=1e-5)


def test_a_broadcast_mask_is_never_expanded(kernels):
    mask, small = coin_flips(0, (4, 1, 1, 32)), make_inputs("float32", 20, 32, batch=(4,))
    out = kernels.attention(*small[:3], mask=mask, precision="highest")
    np.testing.assert_allclose(out, exact_results(small, mask)[0], atol=1e-5)
    q, wide = jax.ShapeDtypeStruct((4, 8192, 1, 8), "float32"), np.ones((4, 1, 1, 8192), bool)
    program = jax.jit(lambda q, x: kernels.attention(q, q, q, mask=x)).lower(q, wide).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8192**2 / 64


def test_new_segment_ids_lengths_and_top_k_lists_compile_once(kernels):
    def attend(attention, ids, length, chosen):
        traces.append(attention)
        keywords = {"segment_ids": ids, "key_range": (0, length), "precision": "highest"}
        return attention(q, k, v, jsa.TopKPattern(chosen, 50), **keywords)

    (q, k, v), traces = make_inputs("float32", 50)[:3], []
    compiled = jax.jit(attend, static_argnums=0)
    for rng in map(np.random.default_rng, range(3)):
        step = (
            rng.integers(0, 2, (1, 50)),
            rng.integers(30, 50, (1, 1)),
            rng.integers(0, 50, (50, 9)),
        )
        expected = compiled(jsa.reference.attention, *step)
        np.testing.assert_allclose(compiled(jsa.attention, *step), expected, atol=1e-5)
    assert traces.count(jsa.attention) == 1


def test_a_damaged_plan_stays_inside_its_buffers(backend):
    rng = np.random.default_rng(0)
    inputs = make_inputs("bfloat16", 300)
    pattern = BlockPattern.from_dense(coin_flips(0, (300, 300)))
    for bound in (5, 2**31):
        damaged = jax.tree.map(
            lambda x, bound=bound: rng.integers(-bound, bound, x.shape).astype(x.dtype), pattern
        )
        results_of(backend.attention, inputs, damaged)
    assert_conforms(backend, inputs, np.asarray(pattern.to_dense()), pattern)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda x: x * np.int64(2**32),
        lambda x: x * np.uint8(7),
        lambda x: x * 0.25,
        lambda x: x * np.int8(-3),
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: x[0],
    ],
)
def test_key_mask_as_users_have_it(convert):
    inputs, key_mask = make_inputs("float32", 20)[:3], coin_flips(0, (1, 20))
    np.testing.assert_array_equal(
        jsa.attention(*inputs, key_mask=convert(key_mask)),
        jsa.attention(*inputs, key_mask=key_mask),
    )


def test_a_dense_mask_of_more_than_two_billion_pairs():
    length, rows = 46_341, 100
    dense = np.zeros((length, length), bool)
    dense[-rows:, -300:] = coin_flips(0, (rows, 300))
    q, k, v = make_inputs("float32", length, N=1, D=8)[:3]
    out = jsa.attention(q, k, v, BlockPattern.from_dense(dense), precision="highest")
    alone = BlockPattern.from_dense(dense[-rows:, -300:])
    expected = jsa.reference.attention(
        q[:, -rows:], k[:, -300:], v[:, -300:], alone, precision="highest"
    )
    np.testing.assert_allclose(out[:, -rows:], expected, atol=1e-5)
    assert not out[:, :-rows].any()


@pytest.mark.kernels_only
@pytest.mark.parametrize("long_axis", ["queries", "keys"])
def test_more_than_two_billion_elements(backend, long_axis):
    widest = _cpu.instruction_sets()[0]
    if backend.keyword == "xla" or backend.environment.get("JSA_CPU_KERNELS", widest) != widest:
        pytest.skip("needs 9 GB, and plain XLA far more; all instruction sets share their indexing")
    heads, width, length, tail = 64, 256, 2**17 + 256, 128
    inputs = make_inputs("bfloat16", tail, N=heads, D=width, Dv=8)
    grown = (0, 3, 4) if long_axis == "queries" else (1, 2)
    layout = np.arange(length // tail)[:, None] == length // tail - 1
    pattern = BlockPattern.from_layout(layout if long_axis == "queries" else layout.T, tail)

    # The suite turns optimisation off, and XLA would then take most of a minute to pad.
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})
    def last_rows(*inputs):
        q, k, v, *cotangents = (
            jnp.pad(x, [(0, 0), (length - tail, 0)] + [(0, 0)] * (x.ndim - 2)) if i in grown else x
            for i, x in enumerate(inputs)
        )
        outputs, pull_back = jax.vjp(
            lambda *x: backend.attention(*x, pattern, return_lse=True), q, k, v
        )
        return [x[:, -tail:] for x in (*outputs, *pull_back(tuple(cotangents)))]

    assert length * heads * width > 2**31
    np.testing.assert_equal(
        jax.device_get(last_rows(*inputs)), results_of(backend.attention, inputs)
    )


def test_inputs_may_be_lists_and_views():
    q = normal(0, (6, 2, 8))
    expected = jsa.attention(q, q, q)
    np.testing.assert_array_equal(jsa.attention(q.tolist(), np.asfortranarray(q), q), expected)
