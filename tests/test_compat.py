"""The acceptance cases of the ported systems. The CPU runs the larger ones with a smaller batch."""

from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse
from oracle import coin_flips, exact_results, expand_layout, normal, positions

from benchmarks.sparse_cases import SDDMM_CASES, random_pairs
from jax_sparse_attn import CSRPattern, load, pack, save
from jax_sparse_attn.compat import fast_transformers, paddle, xformers
from jax_sparse_attn.compat.blocksparse import BlocksparseTransformer
from jax_sparse_attn.compat.sparamx import SparseLinear


def with_gradients(function, arrays, cotangent, *others):
    @jax.jit
    def run(arrays, cotangent, others):
        result, pull_back = jax.vjp(lambda *x: function(*x, *others), *arrays)
        return result, *pull_back(cotangent)

    return jax.device_get(run(arrays, cotangent, others))


def gathered(x, topk):
    return jax.vmap(jax.vmap(lambda rows, lists: rows[lists]))(x, topk)


def gather_dot_product(q, k, topk):
    return (q[..., None, :] * gathered(k, topk)).sum(axis=-1)


def gather_average(weights, v, topk):
    return (weights[..., None] * gathered(v, topk)).sum(axis=-2)


@pytest.mark.parametrize(("N", "H", "L", "E", "k"), [(2, 4, 3000, 32, 32), (5, 2, 100, 32, 5)])
def test_fast_transformers(kernels, N, H, L, E, k):
    scores = np.random.default_rng(0).random((N, H, L, L), np.float32)
    topk = jax.lax.top_k(scores, k)[1]
    q, keys, weights = normal(0, (N, H, L, E)), normal(1, (N, H, L, E)), normal(2, (N, H, L, k))
    for ours, plain, arrays, cotangent in [
        (fast_transformers.sparse_dot_product, gather_dot_product, (q, keys), weights),
        (fast_transformers.sparse_weighted_average, gather_average, (weights, keys), q),
    ]:
        results, expected = (with_gradients(f, arrays, cotangent, topk) for f in (ours, plain))
        jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-4), results, expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_clusters_with_repeats_and_groups_out_of_range(kernels, wrap):
    rng = np.random.default_rng(0)
    topk, groups = rng.integers(0, 6, (2, 3, 4, 5)), rng.integers(-2, 6, (2, 3, 20))
    inside = ((groups >= 0) & (groups < 4))[..., None]
    lists = np.take_along_axis(topk, groups.clip(0, 3)[..., None], axis=2)
    q, k, w = normal(0, (2, 3, 20, 8)), normal(1, (2, 3, 6, 8)), normal(2, (2, 3, 20, 5))
    dots = wrap(fast_transformers.clustered_sparse_dot_product)(q, k, topk, groups, None, None)
    np.testing.assert_allclose(dots, inside * gather_dot_product(q, k, lists), atol=1e-5)
    average = wrap(fast_transformers.clustered_sparse_weighted_average)(w, k, topk, groups, None)
    np.testing.assert_allclose(average, inside * gather_average(w, k, lists), atol=1e-5)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("L", "D", "masked"),
    [(128, 16, True), (512, 16, True), (512, 64, True), (128, 32, False), (512, 32, False)],
)
def test_paddle(kernels, L, D, masked):
    B, H = (16, 16) if kernels.platform == "gpu" or L == 128 else (2, 2)
    kept = coin_flips(0, (B * H, L, L))
    counts = kept.sum(axis=-1)
    offsets = np.pad(counts.cumsum(axis=-1), [(0, 0), (1, 0)])
    columns = np.zeros((B * H, offsets.max()), np.int32)
    columns[np.arange(offsets.max()) < offsets[:, -1:]] = np.nonzero(kept)[2]
    kept, cuts = kept.reshape(B, H, L, L), ()
    if masked:
        cuts = coin_flips(1, (B, L)).astype(np.float64), coin_flips(2, (L, L)).astype(np.float64)
        cuts[1][3] = 0
        kept = kept & (cuts[0][:, None, None] * cuts[1] != 0)
    *arrays, d_out = (normal(seed, (B, H, L, D), "float64") for seed in range(4))
    inputs = [x.swapaxes(1, 2) for x in (*arrays, d_out)]
    out, _, *gradients = exact_results([*inputs, np.zeros((B, L, H))], kept)

    by_head = offsets.reshape(B, H, -1), columns.reshape(B, H, -1)
    for function, structure in [
        (paddle.attention, [CSRPattern(offsets, columns, (L, L), dynamic=True)]),
        (paddle.sparse_attention, by_head),
    ]:
        results = with_gradients(function, arrays, d_out, *structure, *cuts)
        for result, truth in zip(results, (out, *gradients), strict=True):
            np.testing.assert_allclose(result, truth.swapaxes(1, 2), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("leading", [(), (1,), (6,)])
def test_paddle_takes_bcsr_with_one_matrix_or_one_for_each_head(kernels, leading):
    kept = coin_flips(0, (*leading, 20, 20))
    matrix = sparse.BCSR.fromdense(kept * 3.0, n_batch=len(leading))
    arrays = [normal(seed, (2, 3, 20, 8)) for seed in range(4)]
    kept = kept.reshape(2, 3, 20, 20) if leading == (6,) else kept
    expected = exact_results([*(x.swapaxes(1, 2) for x in arrays), np.zeros((2, 20, 3))], kept)[0]
    result = paddle.attention(*arrays[:3], matrix)
    np.testing.assert_allclose(result, expected.swapaxes(1, 2), atol=1e-5)


def causal_callback(shape, head, query, key, block):
    return np.tri(*shape, dtype=bool) if query == key else np.ones(shape, bool)


def uniform(seed, shape, dtype):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(jnp.dtype(dtype))


def assert_near(result, truth, tolerance, like):
    assert (result.shape, result.dtype) == (truth.shape, like.dtype)
    tolerance *= 2 if like.dtype == jnp.bfloat16 else 1
    assert np.linalg.norm(np.asarray(result, np.float64) - truth) <= tolerance * np.linalg.norm(
        truth
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [8, 16, 32, 64])
def test_blocksparse(kernels, size, dtype):
    length, layout = 16 * size, np.tri(16, dtype=int)
    triangle = BlocksparseTransformer(layout, size, heads=2, mask_callback=causal_callback)
    arrays = q, k, v, d_out = [uniform(seed, (2, length, 128), dtype) for seed in range(4)]
    w, d_w = (uniform(seed, (2, 2, triangle.blocks, size, size), dtype) for seed in (4, 5))
    rows, columns = np.nonzero(layout)
    assert [triangle.block_coord(i, 1) for i in range(triangle.blocks)] == [
        *zip(rows, columns, strict=True)
    ]

    def by_head(x):
        return x.astype(np.float64).reshape(2, length, 2, 64).swapaxes(1, 2)

    def joined(x):
        return x.swapaxes(1, 2).reshape(2, length, 128)

    def to_blocks(x):
        return x.reshape(2, 2, 16, size, 16, size).swapaxes(3, 4)[:, :, rows, columns]

    def to_dense(x):
        dense = np.zeros((2, 2, 16, 16, size, size))
        dense[:, :, rows, columns] = x
        return dense.swapaxes(3, 4).reshape(2, 2, length, length)

    products = jax.jit(
        lambda q, k, v, w: (triangle.nt_op(q, k), triangle.nn_op(w, v), triangle.tn_op(w, v))
    )
    nt, nn, tn = products(q, k, v, w)
    assert_near(nt, to_blocks(by_head(q) @ by_head(k).mT), 5e-3, q)
    assert_near(nn, joined(to_dense(w) @ by_head(v)), 5e-3, q)
    assert_near(tn, joined(to_dense(w).mT @ by_head(v)), 5e-3, q)

    causal = np.tri(length, dtype=bool)
    weights = causal * np.exp(to_dense(w) / 8)
    weights /= weights.sum(axis=-1, keepdims=True)
    centred = to_dense(d_w) - (weights * to_dense(d_w)).sum(axis=-1, keepdims=True)
    result, gradient = with_gradients(partial(triangle.masked_softmax, scale=1 / 8), [w], d_w)
    assert_near(result, to_blocks(weights), 5e-3, q)
    assert_near(gradient, to_blocks(weights * centred / 8), 1e-2, q)

    full = BlocksparseTransformer(np.ones((2, 16, 16)), size)
    inputs = [*(x.reshape(2, length, 2, 64) for x in arrays), np.zeros((2, length, 2))]
    for ops, softmax, kept in [
        (full, full.softmax, True),
        (triangle, triangle.masked_softmax, causal),
    ]:

        def chain(q, k, v, ops=ops, softmax=softmax):
            return ops.weight_value_op(softmax(ops.query_key_op(q, k), scale=1 / 8), v)

        out, _, *gradients = (x.reshape(2, length, -1) for x in exact_results(inputs, kept))
        results = with_gradients(chain, (q, k, v), d_out)
        for result, truth, tolerance in zip(
            results, (out, *gradients), (5e-3, 1e-2, 1e-2, 1e-2), strict=True
        ):
            assert_near(result, truth, tolerance, q)


def test_blocksparse_masks_only_in_masked_softmax(kernels):
    layout = np.array([[[1, 1], [0, 1]], [[1, 0], [0, 1]]])
    ops = BlocksparseTransformer(
        layout, 8, mask_callback=lambda shape, head, *_: np.indices(shape)[1] % 2 == head
    )
    i, j = positions(16)
    stored = expand_layout(layout, 8, (16, 16))
    asked = stored & (j % 2 == np.arange(2)[:, None, None])
    zeros, identity = jnp.zeros((1, 2, 3, 8, 8)), np.tile(np.eye(16, dtype=np.float32), (1, 1, 2))
    for weights, kept in [
        (ops.softmax(zeros), stored),
        (ops.masked_softmax(zeros), asked),
        (jax.jit(ops.masked_softmax)(zeros, 1.0, 5), asked & ((j < 5) | (j <= i))),
    ]:
        dense = ops.nn_op(weights, identity).reshape(16, 2, 16).swapaxes(0, 1)
        np.testing.assert_allclose(
            dense, kept / kept.sum(axis=-1, keepdims=True).clip(1), atol=1e-6
        )


def test_blocksparse_takes_the_originals_keywords(kernels):
    ops = BlocksparseTransformer(np.ones((1, 1)), 8, 2, causal_callback, name="layer")
    assert (ops.heads, ops.blk_size, ops.blk_shape) == (2, 8, (8, 8))
    x, w = uniform(0, (1, 8, 6), "bfloat16"), uniform(1, (1, 2, 1, 8, 8), "bfloat16")

    @jax.jit
    def run(x, w):
        named = (
            ops.nt_op(a=x, b=-x, name="nt", bench=3),
            ops.query_key_op(q=x, k=-x, name="qk", bench=3),
            ops.nn_op(a=w, b=x, name="nn", bench=3),
            ops.weight_value_op(w=w, v=x, name="wv", bench=3),
            ops.tn_op(a=w, b=x, name="tn", bench=3),
        )
        plain = *[ops.nt_op(x, -x)] * 2, *[ops.nn_op(w, x)] * 2, ops.tn_op(w, x)
        softmaxes = ops.softmax(w, dtype=np.float32), ops.masked_softmax(w, 1, None, "float32")
        return named, plain, softmaxes, ops.softmax(w, dtype=jnp.float16)

    text = run.lower(x, w).as_text(debug_info=True)
    assert all(f"layer/{name}/" in text for name in ("nt", "qk", "nn", "wv", "tn"))
    named, plain, softmaxes, narrow = jax.device_get(run(x, w))
    jax.tree.map(np.testing.assert_array_equal, named, plain)
    for result, kept in zip(softmaxes, (1, np.tri(8)), strict=True):
        weights = kept * np.exp(w.astype(np.float64))
        np.testing.assert_allclose(result, weights / weights.sum(-1, keepdims=True), atol=1e-6)
    np.testing.assert_array_equal(narrow, softmaxes[0].astype(np.float16), strict=True)


@pytest.mark.parametrize("case", SDDMM_CASES, ids=str)
def test_xformers_sddmm(kernels, case):
    check_sddmm(kernels.platform, case if kernels.platform == "gpu" else case._replace(batch=1))


@cache
def check_sddmm(_platform, case):
    """Cases that differ in their batch alone are one case on the CPU."""
    rows, columns, offsets = random_pairs(case)
    a, b = normal(0, (2, case.batch, case.length, case.head_size))

    @jax.jit
    def run(a, b, offsets, columns):
        coo = xformers.csr_to_coo(case.length, case.length, offsets, columns)
        by_rows = xformers.sddmm_sputnik(a, b, None, offsets, columns)
        return coo, by_rows, xformers.coo_sddmm(a, b, None, *coo)

    coo, *results = jax.device_get(run(a, b, offsets, columns))
    np.testing.assert_array_equal(coo, (rows, columns))
    expected = np.array([(x @ y.T)[rows, columns] for x, y in zip(a, b, strict=True)])
    for result in results:
        assert np.abs(result - expected).max() < 1e-4


@pytest.mark.parametrize("batched", [False, True])
def test_sparse_cs(kernels, batched):
    kept = coin_flips(0, (2, 9, 13), 0.3) if batched else coin_flips(0, (1, 9, 13), 0.3)
    dense = kept * normal(0, kept.shape) if batched else kept.astype(np.float32)
    matrix, kept = xformers.SparseCS(dense if batched else kept[0]), kept.any(axis=0)
    a, b, v = normal(1, (2, 9, 4)), normal(2, (2, 4, 13)), normal(3, (2, 13, 5))
    assert matrix.shape == (9, 13)
    assert (np.diff(kept.sum(axis=1)[matrix.row_indices]) <= 0).all()
    np.testing.assert_array_equal(matrix.to_dense(), dense)

    transposed = jax.jit(xformers.SparseCS.transpose)(matrix)
    np.testing.assert_array_equal(transposed.to_dense(), dense.mT)
    np.testing.assert_array_equal(transposed.values, dense.mT[:, kept.T])
    structure = matrix.row_offsets, matrix.column_indices
    product = xformers.spmm_sputnik(v, matrix.row_indices, matrix.values, *structure, 9)
    np.testing.assert_allclose(product, dense @ v, atol=1e-5)

    weights = kept * np.exp(a @ b)
    result = jax.jit(lambda m: m.matmul_with_mask(a, b).softmax().spmm(v))(matrix)
    np.testing.assert_allclose(result, weights / weights.sum(axis=-1, keepdims=True) @ v, atol=1e-5)


DENSE = coin_flips(0, (5, 7)) * normal(0, (2, 5, 7))


def test_sparse_cs_arithmetic(kernels):
    matrix, twin, other = (xformers.SparseCS(x) for x in (DENSE, 2 * DENSE, DENSE[..., ::-1]))
    assert (matrix.ndim, matrix.dtype, matrix.is_sparse) == (3, np.float32, True)
    structure = matrix.row_indices, matrix.row_offsets, matrix.column_indices, matrix._transp_info
    wrapped = xformers.SparseCS.wrap(matrix.shape, -matrix.values, *structure)
    add = jax.jit(lambda a, b: a + b)
    for result, factor in [
        (matrix * 3, 3),
        (np.float64(0.5) * matrix, 0.5),
        (matrix + twin, 3),
        (twin + wrapped, 1),
        (add(matrix, twin), 3),
    ]:
        np.testing.assert_allclose(result.to_dense(), factor * DENSE, rtol=1e-6)
    for call in (lambda: matrix + other, jax.jit(lambda: matrix + other)):
        with pytest.raises(ValueError, match="same shape and stored entries"):
            call()
    assert np.isnan(add(matrix, other).values).all()


@pytest.mark.parametrize("shape", [(5, 7), (2, 5, 7), (2, 1, 7)])
def test_sparse_cs_and_a_dense_mask(kernels, shape):
    matrix, mask = xformers.SparseCS(DENSE), coin_flips(1, shape)
    for result in (matrix & mask, jax.jit(lambda: matrix.logical_and(mask))()):
        np.testing.assert_array_equal(result.to_dense(), DENSE * mask)
        assert result.values.shape == (2, (DENSE * mask).any(axis=0).sum())


def test_sparse_cs_moves_between_devices():
    first, last = jax.devices("cpu")[0], jax.devices("cpu")[-1]
    matrix = xformers.SparseCS(DENSE, "cpu")
    for moved in (matrix.to(last), matrix.to(f"cpu:{last.id}")):
        assert (matrix.device, moved.device, moved.column_indices.device) == (first, last, last)
        np.testing.assert_array_equal(moved.values, matrix.values)


W, BIAS = DENSE[0], normal(1, 5)


def test_sparamx_takes_the_originals_arguments(kernels):
    linear = nnx.Linear(7, 5, rngs=nnx.Rngs(0))
    linear.kernel[...], linear.bias[...] = jnp.asarray(W.T), jnp.asarray(BIAS)
    as_in_torch = (SimpleNamespace(detach=x.copy) for x in (W, BIAS))
    for layer, bias in [
        (SparseLinear.from_weights(W, 4, True), 0),
        (SparseLinear.from_weights(W, num_threads=4, shallow=False, bias=BIAS), BIAS),
        (SparseLinear.from_batched_weights(W[None, None], 4, False), 0),
        (SparseLinear.from_linear(linear, 4, shallow=False), BIAS),
        (SparseLinear.from_linear(SimpleNamespace(weight=W)), 0),
        (
            SparseLinear.from_linear(
                SimpleNamespace(weight=next(as_in_torch), bias=next(as_in_torch))
            ),
            BIAS,
        ),
    ]:
        np.testing.assert_allclose(layer(np.eye(7, dtype=np.float32)).reshape(7, 5), W.T + bias)


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float32"])
def test_sparamx_saves_its_state(dtype, tmp_path):
    path, bias = tmp_path / "new" / "layer.pt", dtype and BIAS.astype(jnp.dtype(dtype))
    SparseLinear.from_weights(W, bias=bias).save_state(path)
    loaded = SparseLinear.load_from_file(path)
    np.testing.assert_array_equal(loaded.weight.unpack(), W)
    np.testing.assert_array_equal(jax.device_get(loaded.bias), bias, strict=True)


def test_a_layers_file_is_not_taken_for_another_kind(tmp_path):
    SparseLinear(pack(W), BIAS).save_state(tmp_path / "layer")
    with pytest.raises(ValueError, match="load_from_file"):
        load(tmp_path / "layer")
    save(tmp_path / "pattern", CSRPattern.from_dense(W))
    with pytest.raises(ValueError, match="holds a pattern"):
        SparseLinear.load_from_file(tmp_path / "pattern")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SparseLinear.from_weights(W, BIAS), "bias=b"),
        (lambda: SparseLinear.from_weights(W[:1], np.array([3])), "bias=b"),
        (lambda: SparseLinear.from_linear(W), "use from_weights"),
        (lambda: xformers.SparseCS(DENSE) * DENSE, "one number"),
        (lambda: xformers.SparseCS(DENSE) + 1, "unsupported operand"),
        (lambda: jax.jit(xformers.SparseCS(DENSE).logical_and)(DENSE > 0), "outside jit"),
        (
            lambda: BlocksparseTransformer([[[1]]], 8).softmax(np.ones((1, 8, 8)), 1, int),
            "dtype must",
        ),
    ],
)
def test_arguments_of_the_wrong_type(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BlocksparseTransformer(np.ones((2, 2))), "pass heads="),
        (lambda: BlocksparseTransformer(np.ones((2, 2, 2)), heads=3), "layout must"),
        (lambda: BlocksparseTransformer(np.ones((1, 2, 2)), 128), "block_size must"),
        (lambda: BlocksparseTransformer([[[1]]], 8, 1, lambda *_: True), "mask_callback must"),
        (
            lambda: paddle.attention(
                *np.ones((3, 2, 2, 4, 1)), CSRPattern.from_dense(np.ones((2, 4, 4)))
            ),
            r"B \* H = 4",
        ),
        (lambda: xformers.csr_to_coo(2, 2, [0, 1, 2], [0, 2]), r"indices\[1\] is 2"),
        (lambda: xformers.coo_sddmm(DENSE, DENSE, None, [5], [0]), r"row_coo\[0\] is 5"),
        (
            lambda: paddle.sparse_attention(*np.ones((3, 1, 1, 1, 2)), [[[0, 1]]], [[[1, 9]]]),
            "is 1",
        ),
        (lambda: xformers.SparseCS(DENSE) & np.ones((3, 5, 7), bool), "other must broadcast"),
        (lambda: xformers.SparseCS.wrap((1, 2), [1.0], None, [0, 1], [1], None), "values, row_"),
        (
            lambda: fast_transformers.sparse_dot_product(*np.ones((2, 1, 1, 1, 2)), [[[[1]]]]),
            "is 1",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
