"""No index can make a kernel leave its buffers. These are the tests to run under a sanitizer."""

from functools import partial

import jax
import numpy as np
import pytest
from oracle import make_inputs
from paged_calls import PagedProgram
from test_steps import PATTERNS, in_three_steps

import jax_sparse_attn as jsa
from jax_sparse_attn import masks


@partial(jax.jit, static_argnums=0)
def every_kernel(backend, pattern, q, k, v, d_out):
    def with_gradients(attention):
        out, pull_back = jax.vjp(partial(attention, pattern=pattern, backend=backend), q, k, v)
        return [out, *pull_back(d_out)]

    return with_gradients(jsa.attention) + with_gradients(in_three_steps)


def damaged(pattern, rng, low, high):
    return jax.tree.map(lambda x: rng.integers(low, high, x.shape).astype(x.dtype), pattern)


def test_garbage_in_traced_indptr_and_indices_is_padding(lowering):
    rng, inputs = np.random.default_rng(0), make_inputs("float32", 2000, N=1, D=8)[:4]
    build = jax.jit(lambda *x: jsa.CSRPattern(*x, (2000, 2000)))
    for bound, is_sorted in [(3000, False), (3000, True), (2**31, False), (2**31, True)]:
        indptr, indices = (rng.integers(-bound, bound, size, np.int32) for size in (2001, 2500))
        pattern = build(np.sort(indptr) if is_sorted else indptr, indices)
        results = jax.device_get(every_kernel(lowering.keyword, pattern, *inputs))
        np.testing.assert_allclose(results[:4], results[4:], rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("dynamic hubs", "bfloat16"),
        ("coo", "float32"),
        ("masked blocks of 16", "bfloat16"),
        ("long rows of blocks", "float32"),
    ],
)
def test_leaves_that_bypass_the_constructor(kernels, name, dtype):
    """Results are then arbitrary, but a later call is unharmed."""
    pattern, rng = jax.device_get(PATTERNS[name]()), np.random.default_rng(0)
    inputs = make_inputs(dtype, *pattern.shape, D=8)[:4]
    before = jax.device_get(every_kernel(None, pattern, *inputs))
    for low, high in [(-3, 100), (-100, 20000), (-(2**31), 2**31)]:
        jax.block_until_ready(every_kernel(None, damaged(pattern, rng, low, high), *inputs))
    # All but the fused gradient of the queries repeat bit for bit.
    after = jax.device_get(every_kernel(None, pattern, *inputs))
    jax.tree.map(np.testing.assert_array_equal, after[:1] + after[2:], before[:1] + before[2:])


@pytest.mark.parametrize("name", ["coo", "long rows of blocks"])
def test_the_same_leaves_at_second_order_and_with_edge_features(kernels, name):
    pattern, rng = jax.device_get(PATTERNS[name]()), np.random.default_rng(0)
    *x, d_out = make_inputs("float32", *pattern.shape, D=8)[:4]

    @jax.jit
    def run(pattern):
        def attend(x):
            edges = x[0][0, 0, 0] if name == "coo" else None
            return jsa.attention(*x, pattern, edge_key=edges, edge_value=edges)

        return jax.jvp(lambda y: jax.vjp(attend, y)[1](d_out), (x,), (x,))[1]

    before = jax.device_get(run(pattern))
    for low, high in [(-3, 100), (-100, 20000), (-(2**31), 2**31)]:
        jax.block_until_ready(run(damaged(pattern, rng, low, high)))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), run(pattern), before)


def test_garbage_in_the_addresses_of_reordered_tokens(kernels):
    mask, rng = masks.window(7, 7) | masks.strided(10), np.random.default_rng(0)
    whole = jax.device_get(jsa.BlockPattern.from_mask(mask, (1280, 1280)))
    q, k, v, d_out = make_inputs("bfloat16", 1280, N=1, D=8)[:4]
    assert "reordered" in jsa.explain(q, k, v, whole, device="sm_90").route

    @jax.jit
    def run(pattern):
        attend = partial(jsa.attention, pattern=pattern, key_mask=np.arange(1280)[None] % 7)
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    before = np.array(run(whole)[0])
    for low, high in [(-3, 100), (-1500, 1500), (-(2**31), 2**31)]:
        jax.block_until_ready(run(damaged(whole, rng, low, high)))
    np.testing.assert_array_equal(run(whole)[0], before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["masks", "blocks"])
def test_garbage_in_page_tables_and_lengths(backend, kind, dtype):
    """Then every key that is read is a real one, so results stay within the values' range."""
    sizes = {"sequences": 7, "queries": 150, "room": 300, "is_ragged": True, "dtype": dtype}
    sizes["widths"] = 16, 16
    program = PagedProgram(
        0, kind=kind, names=["score_mod"], stored=["int8"] * 2, transform="jit", **sizes
    )
    x, run, rng = program.call(0), program.compiled(backend.keyword), np.random.default_rng(0)
    assert not program.errors(x, run(x), backend)
    for low, high in [(-3, 60), (-300, 3000), (2**31 - 9, 2**31), (-(2**31), 2**31)]:
        for names in ["page_table"], ["lengths"], ["query_lengths"], ["lengths", "query_lengths"]:
            wrong = {name: rng.integers(low, high, x[name].shape, np.int32) for name in names}
            assert (abs(run(x | wrong)[0]) < 129).all()
