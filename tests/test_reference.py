"""The other tests trust `jsa.reference`. These hold it against JAX, Flax and SciPy."""

import ast
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from flax import linen, nnx
from oracle import coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

B, T, S, N = 2, 9, 13, 4
reference = jsa.reference.attention

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def assert_same_with_gradients(ours, theirs, arrays, tolerance):
    def with_gradients(function, *arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(normal(9, out.shape, out.dtype))

    both = jax.jit(lambda *x: [with_gradients(f, *x) for f in (ours, theirs)])(*arrays)
    for result, truth in zip(*jax.device_get(both), strict=True):
        assert (result.shape, result.dtype) == (truth.shape, truth.dtype)
        result, truth = np.float64(result), np.float64(truth)
        assert abs(result - truth).max() <= tolerance * abs(truth).max()


def kept_pairs(shape):
    """Every row keeps its first key: the others give an empty row the mean of all values."""
    return coin_flips(0, shape) | (np.arange(S) == 0)


MASK, QUERY_LENGTHS, KEY_LENGTHS = kept_pairs((B, 1, T, S)), np.int32([T, 4]), np.int32([7, S])
IDS = np.arange(T)[None] % 3, np.arange(S)[None] % 3
# Our keywords, and those of jax.nn that mean the same.
LIKE_JAX = {
    "plain": ({}, {}),
    "scale": ({"scale": -0.7},) * 2,
    "mask": ({"mask": MASK},) * 2,
    "is_causal": ({"is_causal": True},) * 2,
    "causal mask": ({"pattern": masks.causal()}, {"is_causal": True}),
    "window": ({"pattern": masks.window(3, 1)}, {"local_window_size": (3, 1)}),
    "even window": ({"pattern": masks.window(2, 2)}, {"local_window_size": 2}),
    "key_mask": (
        {"key_mask": np.arange(S) < KEY_LENGTHS[:, None]},
        {"key_value_seq_lengths": KEY_LENGTHS},
    ),
    "both lengths": (
        {"key_range": (0, KEY_LENGTHS[:, None] * (np.arange(T) < QUERY_LENGTHS[:, None]))},
        {"query_seq_lengths": QUERY_LENGTHS, "key_value_seq_lengths": KEY_LENGTHS},
    ),
    "segment_ids": ({"segment_ids": IDS}, {"mask": IDS[1] == IDS[0].T}),
    "query_offset": ({"is_causal": True, "query_offset": 4}, {"local_window_size": (S, 4)}),
    "together": (
        {"pattern": masks.window(S, 2), "mask": MASK, "is_causal": True, "scale": 0.2},
        {"local_window_size": (S, 2), "mask": MASK, "is_causal": True, "scale": 0.2},
    ),
}


@pytest.mark.parametrize("name", LIKE_JAX)
def test_keywords_mean_what_they_do_in_jax(name):
    """With two query heads to a key head, and a bias."""
    ours, theirs = LIKE_JAX[name]
    arrays = *make_inputs("float32", T, S, batch=(B,), N=N, K=2, D=8)[:3], normal(5, (1, N, T, S))
    assert_same_with_gradients(
        lambda q, k, v, bias: reference(q, k, v, bias=bias, **ours),
        partial(jax.nn.dot_product_attention, **theirs),
        arrays,
        2e-6,
    )


@pytest.mark.parametrize(
    ("dtype", "batch", "key_heads"),
    [("bfloat16", (B,), N), ("bfloat16", (), 1), ("float32", (), N)],
)
def test_shapes_and_dtypes_are_those_of_jax(dtype, batch, key_heads):
    arrays = make_inputs(dtype, T, S, batch=batch, N=N, K=key_heads, D=8)[:3]
    tolerance = 2e-6 if dtype == "float32" else float(jnp.finfo(dtype).eps)
    assert_same_with_gradients(reference, jax.nn.dot_product_attention, arrays, tolerance)


@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min])
def test_a_row_that_is_all_additive_mask_is_as_in_jax(fill):
    bias = np.where(MASK & (np.arange(T) > 2)[:, None], 0, fill).astype(np.float32)
    assert_same_with_gradients(
        lambda q, k, v, bias: reference(q, k, v, bias=bias),
        jax.nn.dot_product_attention,
        (*make_inputs("float32", T, S, batch=(B,), N=N, D=8)[:3], bias),
        2e-6,
    )


def test_the_lse_is_the_residual_of_jax():
    arrays = make_inputs("float32", T, S, batch=(B,), N=N, K=2, D=8)[:3]
    options = {"bias": normal(5, (B, 1, T, S)), "mask": MASK, "is_causal": True}
    ours = jax.jit(partial(reference, return_lse=True, **options))
    theirs = jax.jit(partial(jax.nn.dot_product_attention, return_residual=True, **options))
    np.testing.assert_allclose(ours(*arrays)[1], theirs(*arrays)[1], atol=2e-6, strict=True)


@pytest.mark.parametrize(
    ("theirs", "batch", "key_heads", "options"),
    [
        (linen.dot_product_attention, (B,), N, {}),
        (linen.dot_product_attention, (3, B), N, {}),
        (nnx.dot_product_attention, (3, B), N, {}),
        (nnx.dot_product_attention, (B,), 2, {"is_causal": True}),
    ],
    ids=["linen", "linen, two batch axes", "nnx, two batch axes", "nnx, grouped and causal"],
)
def test_it_agrees_with_flax(theirs, batch, key_heads, options):
    """Flax's masks are floats."""
    options = {"mask": kept_pairs((*batch, 1, T, S)).astype(np.float32), **options}
    arrays = make_inputs("float32", T, S, batch=batch, N=N, K=key_heads, D=8)[:3]
    assert_same_with_gradients(
        lambda q, k, v, bias: reference(q, k, v, bias=bias, **options),
        partial(theirs, **options),
        (*arrays, normal(5, (*batch, N, T, S))),
        2e-6,
    )


def assert_like_scipy(ours, with_scipy, arrays):
    """Both give (out, lse). SciPy's gradients are central differences along a random direction."""
    cotangents = [normal(i, x.shape, "float64") for i, x in enumerate(with_scipy(*arrays))]

    @jax.jit
    def run(*arrays):
        outputs, pull_back = jax.vjp(ours, *arrays)
        return outputs, pull_back(tuple(cotangents))

    def loss(index, step):
        moved = [x + step if i == index else x for i, x in enumerate(arrays)]
        pairs = zip(with_scipy(*moved), cotangents, strict=True)
        return sum((x * weights)[np.isfinite(x)].sum() for x, weights in pairs)

    with jax.enable_x64():
        outputs, gradients = jax.device_get(run(*arrays))
    for result, truth in zip(outputs, with_scipy(*arrays), strict=True):
        np.testing.assert_allclose(result, truth, rtol=0, atol=1e-13, equal_nan=False, strict=True)
    for index, gradient in enumerate(gradients):
        step = 1e-6 * normal(20 + index, gradient.shape, "float64")
        difference = (loss(index, step) - loss(index, -step)) / 2
        np.testing.assert_allclose((gradient * step).sum(), difference, rtol=1e-6)


def test_scores_and_sinks_agree_with_scipys_softmax():
    offsets, cap = np.array([4, 0]), 1.5
    distances = abs(offsets[:, None, None, None] + np.arange(T)[:, None] - np.arange(S))

    def ours(q, k, v, scale, bias, slopes, sinks):
        given = {"scale": scale, "bias": bias, "alibi_slopes": slopes, "sinks": sinks}
        return reference(q, k, v, **given, softcap=cap, query_offset=offsets, return_lse=True)

    def with_scipy(q, k, v, scale, bias, slopes, sinks):
        scores = cap * np.tanh(scale * np.einsum("btnd,bsnd->bnts", q, k) / cap)
        logits = np.empty((B, N, T, S + 1))
        logits[..., :S] = scores + bias - slopes[:, None, None] * distances
        logits[..., S] = sinks[:, None]
        weights = scipy.special.softmax(logits, axis=-1)[..., :S]
        return np.einsum("bnts,bsnd->btnd", weights, v), scipy.special.logsumexp(logits, axis=-1).mT

    more = [normal(5 + i, x, "float64") for i, x in enumerate([(T, S), N, N])]
    arrays = make_inputs("float64", T, S, batch=(B,), N=N, D=8, Dv=5)[:3]
    assert_like_scipy(ours, with_scipy, [*arrays, np.float64(0.4), *more])


def attend_over_entries(rows, columns, q, k, v, biases=0):
    """One head, with SciPy's sparse product. A pair that is listed twice counts twice."""
    scores = (q[rows, 0] * k[columns, 0]).sum(axis=-1) / np.sqrt(q.shape[-1]) + biases
    lse = np.array([scipy.special.logsumexp([-np.inf, *scores[rows == i]]) for i in range(len(q))])
    weights = scipy.sparse.coo_array(
        (np.exp(scores - lse[rows]), (rows, columns)), (len(q), len(k))
    )
    return (weights @ v[:, 0])[:, None], lse[:, None]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_sparse_matrices_keep_what_scipy_stores(layout):
    kept = coin_flips(0, (T, S), 0.3) & (np.arange(T) != 2)[:, None]
    matrix = scipy.sparse.coo_array(kept.astype(float)).asformat(layout)
    assert_like_scipy(
        partial(reference, pattern=CSRPattern.from_sparse(matrix), return_lse=True),
        partial(attend_over_entries, *matrix.tocsr().tocoo().coords),
        make_inputs("float64", T, S, batch=(), N=1, D=8)[:3],
    )


def repeated_pairs():
    entries = tuple(np.random.default_rng(0).integers(n, size=60) for n in (T - 1, S))
    return CSRPattern.from_sparse(scipy.sparse.coo_array((np.ones(60), entries), (T, S))), *entries


def top_k():
    lists = np.random.default_rng(0).integers(S, size=(T, 6))
    return TopKPattern(lists, S), np.arange(T).repeat(6).reshape(T, 6), lists


def blocks():
    layout = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1]])
    matrix = scipy.sparse.bsr_array(np.kron(layout, np.ones((8, 16))), blocksize=(8, 16))
    matrix.sort_indices()
    coords = (x.reshape(matrix.data.shape) for x in matrix.tocoo().coords)
    return BlockPattern.from_layout(layout, (8, 16)), *coords


@pytest.mark.parametrize("make", [repeated_pairs, top_k, blocks])
def test_a_sparse_bias_follows_the_order_of_scipys_entries(make):
    pattern, rows, columns = make()
    arrays = make_inputs("float64", *pattern.shape, batch=(), N=1, D=8)[:3]
    assert_like_scipy(
        lambda q, k, v, x: reference(q, k, v, pattern, sparse_bias=x, return_lse=True),
        lambda q, k, v, x: attend_over_entries(rows.ravel(), columns.ravel(), q, k, v, x.ravel()),
        [*arrays, normal(5, rows.shape, "float64")],
    )


def test_the_reference_imports_none_of_the_kernels_code():
    names = set()
    for node in ast.walk(ast.parse(Path(jsa.reference.__file__).read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for path in [getattr(node, "module", None) or "", *(x.name for x in node.names)]:
                names.update(path.split("."))
    assert "_frontend" in names
    assert not names & {"_backends", "_primitives", "_plans", "_cpu", "_cuda"}
