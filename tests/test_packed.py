"""Packing, pruning and the packed product, against NumPy in float64."""

import dataclasses
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import coin_flips, normal

import jax_sparse_attn as jsa
from jax_sparse_attn.compat.sparamx import SparseLinear

DTYPES = ("bfloat16", "float16", "float32")


def sparse(shape, dtype="float32", zeros=0.5, seed=1):
    return np.where(coin_flips(seed, shape, zeros), 0, normal(seed, shape)).astype(jnp.dtype(dtype))


def assert_product(result, x, w, rtol=None):
    """Within the result's rounding, and that of a float32 sum."""
    x, w = (np.asarray(a, np.float64) for a in (x, w))
    exact, sizes = x @ w.mT, abs(x) @ abs(w).mT
    rtol = rtol or float(jnp.finfo(result.dtype).eps)
    assert result.shape == exact.shape
    assert (
        abs(np.asarray(result, np.float64) - exact) <= rtol * abs(exact) + 2**-21 * sizes + 2**-24
    ).all()


def multiply(backend):
    return partial(jsa.packed_matmul, backend=backend.keyword)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("M", "K", "N", "zeros"),
    [
        (1, 1, 1, 0),
        (1, 2500, 203, 0.9),
        (2, 4099, 40, 0.95),
        (3, 9000, 19, 0.9),
        (3, 65, 9, 0.5),
        (6, 777, 100, 0),
        (19, 256, 31, 0.5),
        (2, 300, 5, 1),
        (9, 1, 1, 0),
        (33, 1101, 130, 0.5),
        (52, 513, 65, 0.9),
        (70, 2100, 2300, 0.5),
    ],
)
def test_any_size(backend, dtype, M, K, N, zeros):
    x, w = normal(0, (M, K), dtype), sparse((N, K), dtype, zeros)
    result = multiply(backend)(x, jsa.pack(w))
    assert result.dtype == dtype
    assert_product(result, x, w)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "quantize"),
    [
        *(("float32", dtype, None) for dtype in DTYPES[:2]),
        ("float16", "bfloat16", None),
        ("bfloat16", "float32", None),
        ("int32", "float16", None),
        *((dtype, dtype, "int8") for dtype in DTYPES),
    ],
)
@pytest.mark.parametrize(("M", "K", "zeros"), [(1, 700, 0.5), (11, 700, 0.5), (4, 2700, 0.9)])
def test_mixed_dtypes(backend, x_dtype, w_dtype, quantize, M, K, zeros):
    x, w = (3 * normal(0, (M, K))).astype(jnp.dtype(x_dtype)), sparse((50, K), w_dtype, zeros)
    packed = jsa.pack(w, quantize=quantize)
    if quantize:
        scales = np.asarray(packed.scales, np.float64)[:, None]
        w = scales * np.round(w.astype(np.float32) / scales.astype(np.float32))
    result = multiply(backend)(x, packed)
    assert result.dtype == jnp.result_type(x, packed.dtype)
    assert_product(result, x, w)


@pytest.mark.kernels_only
@pytest.mark.parametrize(("M", "N"), [(400, 1100), (13, 9000)])
def test_threads_that_go_on_to_other_rows_vectors_and_matrices(backend, M, N):
    x, w = normal(0, (3, M, 70), "bfloat16"), sparse((3, N, 70), "bfloat16")
    assert_product(multiply(backend)(x, jsa.pack(w)), x, w)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((2, 3, 5), ()),
        ((2, 3, 1), (2, 3)),
        ((2, 6, 2), (2, 3)),
        ((2, 6, 2), (2,)),
        ((2, 6, 2), (2, 1)),
        ((4,), (2, 3)),
        ((3, 1, 2), (2,)),
        ((0, 2), ()),
        ((0, 2), (0,)),
    ],
)
def test_batches_and_grouped_heads(lowering, x_shape, w_shape):
    x, w = normal(0, (*x_shape, 270), "bfloat16"), sparse((*w_shape, 13, 270), "bfloat16")
    w[..., 0, :7] = 0
    result = multiply(lowering)(x, jsa.pack(w))
    if w_shape and len(x_shape) > 1 and x_shape[-2] > w_shape[-1]:
        w = w.repeat(x_shape[-2] // w_shape[-1], axis=-3)
    assert_product(result, x, w)


def test_a_vector_and_empty_matrices(lowering):
    x, w = normal(0, 40), sparse((3, 7, 40))
    assert_product(multiply(lowering)(x, jsa.pack(w)), x, w)
    for shape in ((0, 5), (5, 0)):
        packed = jsa.pack(np.ones(shape, np.float32))
        assert packed.unpack().shape == shape
        assert np.array_equal(
            multiply(lowering)(np.ones((2, shape[1])), packed), np.zeros((2, shape[0]))
        )


def test_neither_the_dense_matrix_nor_a_groups_copy_is_formed(kernels):
    packed = jsa.pack(sparse((2, 512, 1024), "bfloat16"))
    compiled = (
        jax.jit(jsa.packed_matmul).lower(normal(0, (8, 1, 1024), "bfloat16"), packed).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < packed.nbytes / 20


@pytest.mark.parametrize("dtype", DTYPES)
def test_unpack_returns_every_bit(dtype):
    w = sparse((2, 9, 300), dtype)
    w[0, 0, :5] = [np.nan, np.inf, -np.inf, jnp.finfo(dtype).smallest_subnormal, -0.0]
    traced = jax.jit(partial(jsa.pack, capacity=2000))(w)
    for packed in (
        jsa.pack(w),
        jsa.pack(np.asfortranarray(w)),
        traced,
        pickle.loads(pickle.dumps(traced)),
    ):
        assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
        result = np.array(packed.unpack())
        assert not np.signbit(result[0, 0, 4])
        result[0, 0, 4] = -0.0
        np.testing.assert_array_equal(result.astype(np.float64), w.astype(np.float64))
        np.testing.assert_array_equal(packed.nonzeros[1, :9], w[1][w[1] != 0][:9])


@pytest.mark.parametrize("density", [0.1, 0.5])
def test_size(density):
    w = np.tile(coin_flips(0, (1024, 4096), density).astype(jnp.bfloat16), (14, 1))
    assert 8 * jsa.pack(w).nbytes / w.size <= 1.25 + 16 * density


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_is_accurate_on_weights_of_ordinary_size(kernels, dtype):
    w = (0.02 * sparse((64, 4096)) * np.geomspace(1, 30, 64)[:, None]).astype(jnp.dtype(dtype))
    w[5] = 0
    x = normal(0, (4, 4096), dtype)
    exact = x.astype(np.float64) @ w.astype(np.float64).T
    for packed in (
        jsa.pack(w, quantize="int8"),
        jax.jit(partial(jsa.pack, quantize="int8", capacity=w.size))(w),
    ):
        assert (packed.nonzeros.dtype, packed.unpack().dtype) == (np.int8, dtype)
        error = np.asarray(jsa.packed_matmul(x, packed), np.float64) - exact
        assert np.linalg.norm(error) < 0.012 * np.linalg.norm(exact)
        steps = abs(np.asarray(packed.unpack(), np.float64) - w) / (
            abs(w.astype(float)).max(axis=1, keepdims=True) + 1e-30
        )
        assert steps.max() <= 0.5 / 127 + float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_traced_matrix_past_its_capacity_is_nan(kernels, quantize):
    w = np.stack([np.eye(8, dtype=np.float32), np.ones((8, 8), np.float32)])
    packed = jax.jit(partial(jsa.pack, quantize=quantize, capacity=8))(w)
    result = jsa.packed_matmul(np.ones((1, 8), np.float32), packed)
    np.testing.assert_allclose(result[0], 1, rtol=1e-6)
    assert np.isnan(result[1]).any()


def squares(f):
    return lambda *x: sum((y**2).sum() for y in jax.tree.leaves(f(*x)))


TRANSFORMS = {
    "grad": lambda f: jax.grad(squares(f), (0, 1)),
    "jvp": lambda f: lambda *x: jax.jvp(f, x, tuple(map(jnp.cos, x))),
    "grad of grad": lambda f: jax.grad(squares(jax.grad(squares(f), (0, 1))), (0, 1)),
    "transpose": lambda f: lambda x, v: jax.linear_transpose(lambda x: f(x, v), x)(f(x, v)),
    "vmap of grad over x": lambda f: (
        lambda x, v: jax.vmap(jax.grad(squares(f), (0, 1)), (0, None))(jnp.stack([x, -2 * x]), v)
    ),
    "grad of vmap over nonzeros": lambda f: jax.grad(
        squares(lambda x, v: jax.vmap(f, (None, 0))(x, jnp.stack([v, v * v]))), (0, 1)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kernels, name):
    packed, x = jsa.pack(sparse((2, 11, 270))), normal(0, (3, 4, 2, 270))

    def dense(x, nonzeros):
        return jnp.matmul(
            x,
            packed.with_nonzeros(nonzeros).unpack().repeat(2, axis=0).mT[None],
            precision="highest",
        )

    results, expected = (
        jax.jit(TRANSFORMS[name](f))(x, packed.nonzeros)
        for f in (lambda x, nonzeros: jsa.packed_matmul(x, packed.with_nonzeros(nonzeros)), dense)
    )
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * abs(b).max())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_in_slabs_through_pack_and_of_scales(kernels, dtype, monkeypatch):
    monkeypatch.setattr("jax_sparse_attn._backends.plain.xla_packed._ENTRIES_PER_SLAB", 1000)
    x, w = normal(0, (3, 100), dtype), (0.02 * sparse((37, 100))).astype(jnp.dtype(dtype))

    def total(x, packed):
        return jsa.packed_matmul(x, packed).astype(np.float32).sum()

    d_w = jax.jit(jax.grad(lambda w: total(x, jsa.pack(w, capacity=w.size))))(w)
    wide = partial(np.asarray, dtype=np.float64)
    np.testing.assert_allclose(wide(d_w), (w != 0) * wide(x).sum(axis=0), rtol=1e-2)
    packed = jsa.pack(w, quantize="int8")
    d_x, d_packed = jax.jit(jax.grad(total, (0, 1), allow_int=True))(x, packed)
    rounded = wide(packed.unpack())
    np.testing.assert_allclose(wide(d_x), np.tile(rounded.sum(axis=0), (3, 1)), atol=3e-3)
    np.testing.assert_allclose(
        d_packed.scales * packed.scales, rounded @ wide(x).sum(axis=0), atol=3e-3
    )


def test_a_program_that_takes_a_packed_matrix_is_exported(kernels):
    x, w = normal(0, (2, 70)), sparse((5, 70))
    platform = {"gpu": "cuda"}.get(kernels.platform, kernels.platform)
    export = jax.export.export(
        jax.jit(jsa.packed_matmul), platforms=[platform], disabled_checks=jsa.export_checks()
    )
    restored = jax.export.deserialize(export(x, jsa.pack(w)).serialize())
    assert_product(restored.call(x, jsa.pack(-w)), x, -w)


def test_packed_matrices_pass_through_vmap_and_scan(kernels):
    x, w = normal(0, (2, 70)), sparse((3, 5, 70))
    for over in (jax.vmap, lambda f: partial(jax.lax.map, f)):
        assert_product(over(partial(jsa.packed_matmul, x))(jsa.pack(w)), x, w)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("spacing", "M"), [(1, 1), (8, 1), (1, 17)])
def test_garbage_offsets_stay_inside_the_buffers(kernels, dtype, spacing, M):
    """The sanitizers see a stray read. The matrix beside it must not be disturbed."""
    w = np.zeros((2, 20, 600 * spacing), jnp.dtype(dtype))
    w[..., ::spacing] = 1
    packed, random = jsa.pack(w), np.random.default_rng(0)
    offsets = random.choice(
        [-(2**31), -1, 0, 11999, 12000, 2**31 - 1], packed._bitmap.offsets.shape
    )
    offsets[0] = packed._bitmap.offsets[0]
    bitmap = dataclasses.replace(packed._bitmap, offsets=offsets.astype(np.int32))
    x = np.ones((M, 600 * spacing), jnp.dtype(dtype))
    assert (jsa.packed_matmul(x, dataclasses.replace(packed, _bitmap=bitmap))[0] == 600).all()


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.usefixtures("float64")
def test_prune_zeroes_the_smallest_of_each_matrix(dtype):
    w = (
        np.round(4 * normal(0, (2, 20, 30))).astype(jnp.dtype(dtype))
        * np.array([1, 9], dtype)[:, None, None]
    )
    order = np.argsort(abs(w.astype(float)).reshape(2, -1), kind="stable")
    for sparsity in (0, 0.37, 1):
        expected = w.reshape(2, -1).copy()
        np.put_along_axis(expected, order[:, : round(600 * sparsity)], 0, axis=1)
        np.testing.assert_array_equal(jsa.prune(w, sparsity), expected.reshape(w.shape))


def test_prunes_gradient_reaches_what_stays():
    w = normal(0, (5, 8))
    np.testing.assert_array_equal(
        jax.grad(lambda w: jsa.prune(w, 0.5).sum())(w), jsa.prune(w, 0.5) != 0
    )


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_layer_trains_and_keeps_its_zeros(quantize):
    w, bias, x = sparse((6, 40)), normal(2, 6), normal(0, (5, 3, 40))
    layer = jsa.flax.PackedLinear(jsa.pack(w, quantize=quantize), bias)
    np.testing.assert_allclose(layer(x), x @ np.asarray(layer.packed.unpack()).T + bias, atol=1e-5)
    optimizer = nnx.Optimizer(layer, optax.adam(2e-4 if quantize else 0.03), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: (layer(x) ** 2).mean())(layer)
        optimizer.update(layer, gradients)
        return loss

    losses = [step(layer, optimizer) for _ in range(40)]
    assert losses[-1] < 0.5 * losses[0]
    assert not np.asarray(layer.packed.unpack())[w == 0].any()


W = np.eye(4, 6, dtype=np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jsa.pack(W[0]), ValueError, r"\[..., N, K\]"),
        (lambda: jsa.pack(W.astype(int)), TypeError, "cast with"),
        (lambda: jsa.pack(W, quantize="int4"), ValueError, "quantize must be"),
        (lambda: jsa.pack(W, capacity=3), ValueError, "4 nonzeros"),
        (lambda: jsa.pack(W + np.inf, quantize="int8"), ValueError, "infinity"),
        (lambda: jax.jit(jsa.pack)(W), TypeError, "give pack a capacity"),
        (lambda: jsa.prune(W, 50), ValueError, "from 0 to 1"),
        (lambda: jsa.packed_matmul(W, W), TypeError, "PackedMatrix from pack"),
        (lambda: jsa.packed_matmul(W.T, jsa.pack(W)), ValueError, "pack its transpose"),
        (lambda: jsa.packed_matmul([W] * 3, jsa.pack([W] * 2)), ValueError, "must broadcast"),
        (lambda: jsa.packed_matmul(W * 1j, jsa.pack(W)), TypeError, "x must have a dtype"),
        (lambda: jsa.pack(W).with_nonzeros(W), ValueError, r"shape \(4,\)"),
        (
            lambda: jsa.flax.PackedLinear(jsa.pack(W), W[0]),
            ValueError,
            r"bias must have shape \(4,\)",
        ),
        (lambda: SparseLinear.from_batched_weights(W), ValueError, r"\[B, H, N, K\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


SPARAMX_SIZES = [(16, 16, 16), (32, 32, 32), (128, 128, 128), (32, 128, 32), (32, 1024, 32)]
SPARAMX_SIZES += [(32, 128, 64), (32, 128, 1024), (1024, 128, 16)]


@pytest.mark.parametrize(
    ("size", "zeros"),
    [(x, 0.5) for x in SPARAMX_SIZES] + [((1024,) * 3, x) for x in (0, 0.01, 0.2, 0.5, 0.9)],
)
def test_sparamx_linear(kernels, size, zeros):
    M, K, N = size
    x, w = normal(0, (M, K), "bfloat16"), sparse((N, K), "bfloat16", zeros)
    assert_product(SparseLinear.from_weights(w)(x), x, w, rtol=1.6e-2)


@pytest.mark.parametrize("tokens", [2, 16, 128, 256, 512, 1024])
def test_sparamx_scores(kernels, tokens):
    q, dense = (normal(seed, (1, 32, tokens, 128), "bfloat16") for seed in range(2))
    draws = np.random.default_rng(2).random(q.shape)
    for zeros in np.arange(10) / 10 if tokens <= 128 else (0, 0.5, 0.9):
        k = np.where(draws < zeros, dense.dtype.type(0), dense)
        scores = SparseLinear.from_batched_weights(k).matmul(q)
        assert_product(scores[:, ::15], q[:, ::15], k[:, ::15], rtol=1.6e-2)


def test_sparamx_adds_its_bias_and_packs_inside_jit(kernels):
    x, w, bias = normal(0, (2, 3, 5, 20)), sparse((2, 3, 7, 20)), normal(2, 7)
    assert_product(jax.jit(SparseLinear.batched_matmul)(x, w.mT), x, w)
    result = jax.jit(SparseLinear.__call__)(SparseLinear.from_weights(w[0, 0], bias=bias), x)
    np.testing.assert_allclose(result, x @ w[0, 0].T + bias, atol=1e-5)
