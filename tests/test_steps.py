"""sddmm, softmax and spmm against dense NumPy, and against fused attention under each transform."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import DTYPES, coin_flips, count_listed, make_inputs, normal, way_of
from test_transforms import TRANSFORMS, grad, squared

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

SHAPE = (70, 90)


def blocks(size, shape=SHAPE, mask=None):
    grid = -(-np.array(shape) // size)
    return BlockPattern.from_layout(coin_flips(0, (2, *grid), 0.6), size, shape=shape, mask=mask)


@cache
def hubs(dynamic):
    kept = coin_flips(1, (2, 1300, 5000), 0.001)
    kept[0, 7] = kept[1, -1] = kept[1, :, 3] = True
    padded = CSRPattern.from_dense(kept)
    return CSRPattern(padded.indptr, padded.indices, padded.shape, dynamic=dynamic)


def lists(*shape):
    return np.random.default_rng(2).integers(-1, shape[-1], shape[:-1])


PATTERNS = {
    "csr": lambda: CSRPattern.from_dense(coin_flips(0, (2, *SHAPE), [[[0.05]], [[0.6]]])),
    "coo": lambda: CSRPattern.from_coo(*lists(2, 300, 70), SHAPE),
    "dynamic coo": lambda: CSRPattern.from_coo(*lists(2, 2, 300, 70), SHAPE, dynamic=True),
    "top-k": lambda: TopKPattern(lists(3, 1, 70, 11, 90), 90, dynamic=True),
    "hubs": lambda: hubs(False),
    "dynamic hubs": lambda: hubs(True),
    "blocks of 8": lambda: blocks(8),
    "masked blocks of 16": lambda: blocks(16, mask=masks.causal() | masks.strided(3)),
    "masked blocks of 1 by 8": lambda: blocks((1, 8), mask=masks.strided(2)),
    "masked blocks of 1 by 2": lambda: blocks((1, 2), mask=masks.strided(3)),
    "masked blocks of 1 by 1": lambda: blocks((1, 1), mask=masks.causal()),
    "masked blocks of 256 by 32": lambda: blocks((256, 32), (300, 70), masks.window(200)),
    "long rows of blocks": lambda: blocks((8, 16), (20, 4100)),
    "listed blocks": lambda: BlockPattern.from_indices(lists(3, 4, 2), (32, 64), SHAPE),
}
# Every pattern, and every size of team, with each dtype.
CASES = [(name, "float32", 24) for name in PATTERNS] + [("coo", "float16", 5)]
CASES += [
    pytest.param(*case, marks=pytest.mark.kernels_only)
    for case in (
        *((name, "bfloat16", 24) for name in PATTERNS),
        *((name, dtype, 70) for name in ("coo", "masked blocks of 16") for dtype in DTYPES),
        *(("csr", dtype, width) for dtype in ("float16", "float32") for width in (3, 60, 128, 300)),
    )
]


def assert_rounds_to(result, exact, magnitude, name):
    """Within the dtype's rounding, plus a few roundings of a sum of terms this large."""
    wide = np.float64 if result.dtype == np.float64 else np.float32
    limits = jnp.finfo(result.dtype)
    bound = float(limits.eps) / 2 * (np.abs(exact) + float(limits.tiny))
    bound += 16 * np.finfo(wide).eps * magnitude
    assert result.shape == exact.shape, name
    assert (np.abs(result.astype(np.float64) - exact) <= bound).all(), name


@pytest.mark.parametrize(("name", "dtype", "width"), CASES)
def test_each_step_against_dense(backend, name, dtype, width):
    pattern = jax.device_get(PATTERNS[name]())
    (T, S), scale = pattern.shape, -0.7
    rows, columns = (
        np.broadcast_to(x, (3, 2, *x.shape[len(pattern.batch_shape) :])) for x in pattern.coords()
    )
    kept = rows >= 0
    a, b = normal(0, (3, 1, T, width), dtype), normal(1, (2, S, width), dtype)
    values, direction = (normal(seed, rows.shape, dtype) for seed in (2, 3))
    values[~kept] = direction[~kept] = np.nan
    scores = np.where(coin_flips(4, rows.shape, 0.2) | (rows == 1), -np.inf, values).astype(dtype)

    @jax.jit
    def run(pattern, a, b, values, scores, direction):
        options = {"precision": "highest", "backend": backend.keyword}
        return (
            jsa.sddmm(a, b, pattern, **options),
            jsa.spmm(values, b, pattern, **options),
            jsa.spmm(values, a, pattern, transpose=True, **options),
            *jax.jvp(
                lambda x: jsa.softmax(x, pattern, scale=scale, backend=backend.keyword),
                (scores,),
                (direction,),
            ),
        )

    with jax.enable_x64(dtype == "float64"):
        results = jax.device_get(run(pattern, a, b, values, scores, direction))
    assert all(x.dtype == a.dtype for x in results)

    batch = np.nonzero(kept)[:2]
    row, column = (*batch, rows[kept]), (*batch, columns[kept])
    a, b = (np.broadcast_to(x, (3, 2, *x.shape[-2:])).astype(np.float64) for x in (a, b))
    values, scores, direction, rounded = (
        x[kept].astype(np.float64) for x in (values, scores, direction, results[3])
    )

    def stored(entries):
        array = np.zeros(kept.shape)
        array[kept] = entries
        return array

    def sums(terms, index=row, length=T):
        total = np.zeros((3, 2, length, *terms.shape[1:]))
        np.add.at(total, index, terms)
        return total

    def check(step, result, add_up, terms):
        assert_rounds_to(result, add_up(terms), add_up(np.abs(terms)), step)

    check("sddmm", results[0], lambda x: stored(x.sum(axis=-1)), a[row] * b[column])
    check("spmm", results[1], sums, values[:, None] * b[column])
    check("transposed", results[2], lambda x: sums(x, column, S), values[:, None] * a[row])
    powers = np.exp(np.where(np.isneginf(scores), -np.inf, scale * scores))
    check("softmax", results[3], stored, powers / np.maximum(sums(powers), 1e-300)[row])
    tangent = scale * rounded * (direction - sums(rounded * direction)[row])
    assert_rounds_to(results[4], stored(tangent), stored(4 * rounded), "tangent")


@cache
def same_pairs():
    """As each class of pattern, on each engine."""
    chosen = np.random.default_rng(0).random((120, 120)).argsort(axis=-1)[:, :60]
    chosen[5] = -1
    kept = count_listed(chosen, 120) > 0
    rows, columns = np.nonzero(kept.T)[::-1]
    return kept, {
        "blocks": BlockPattern.from_dense(kept, 16),
        "csr": CSRPattern.from_dense(kept),
        "coo on rows": CSRPattern.from_coo(rows, columns, kept.shape, dynamic=True),
        "top-k": TopKPattern(chosen, 120),
        "top-k on rows": TopKPattern(chosen, 120, dynamic=True),
    }


def in_three_steps(q, k, v, pattern, backend=None):
    q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
    scores = jsa.sddmm(q, k, pattern, backend=backend)
    weights = jsa.softmax(scores, pattern, scale=q.shape[-1] ** -0.5, backend=backend)
    return jsa.spmm(weights, v, pattern, backend=backend).swapaxes(-2, -3)


def transformed(transform, attention, pattern, **options):
    def loss(q, k, v):
        return jnp.sin(attention(q, k, v, pattern, **options)).sum()

    inputs = make_inputs("float64", 120, batch=(), N=2, K=1, D=4, Dv=3)[:3]
    return jax.tree.leaves(jax.jit(transform(loss))(*inputs))


def assert_all_close(results, expected):
    for result, truth in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, truth, atol=1e-10 * np.abs(truth).max(), equal_nan=False)


@pytest.mark.usefixtures("float64")
def test_every_class_and_engine_agrees_fused_and_in_three_steps(kernels):
    def up_to_second_order(f):
        return lambda *x: (f(*x), TRANSFORMS["grad"](f)(*x), TRANSFORMS["jvp of grad"](f)(*x))

    _, patterns = same_pairs()
    expected = transformed(up_to_second_order, jsa.reference.attention, patterns["csr"])
    for name, pattern in patterns.items():
        assert way_of(pattern) == ("rows" if "rows" in name else "tiles")
        for attention in (jsa.attention, in_three_steps):
            assert_all_close(transformed(up_to_second_order, attention, pattern), expected)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "name",
    [
        "grad of value only",
        "jvp in key only",
        "linearize and its transpose",
        "transpose of vjp",
        "grad of grad",
        "third order",
        "hessian",
        "checkpoint in scan",
    ],
)
def test_transform(kernels, name):
    pattern = same_pairs()[1]["coo on rows"]
    expected = transformed(TRANSFORMS[name], jsa.reference.attention, pattern)
    assert_all_close(transformed(TRANSFORMS[name], in_three_steps, pattern), expected)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 0)])
def test_vmap_inside_and_outside_grad(lowering, axes):
    shapes = [(3, 9, 4) if axes[0] == 0 else (9, 4), (7, 3, 4) if axes[1] == 1 else (7, 4)]
    a, b = (normal(i, shape, "float64") for i, shape in enumerate(shapes))
    chosen = lists(3, 9, 2, 7) if axes[2] == 0 else lists(9, 2, 7)

    def sparse(a, b, chosen):
        pattern, options = TopKPattern(chosen, 7), {"backend": lowering.keyword}
        values = jsa.sddmm(a, b, pattern, **options)
        return jsa.spmm(values, a, pattern, transpose=True, **options)

    def dense(a, b, chosen):
        return ((chosen[..., None] == jnp.arange(7)[None, None]).sum(axis=1) * (a @ b.T)).T @ a

    def both_ways(f):
        inside = jax.vmap(jax.grad(squared(f), (0, 1)), axes)
        outside = jax.grad(squared(jax.vmap(f, axes)), (0, 1))
        return jax.jit(lambda *x: inside(*x) + outside(*x))(a, b, chosen)

    assert_all_close(both_ways(sparse), both_ways(dense))


@pytest.mark.usefixtures("float64")
def test_shard_map_sums_the_gradient_of_shared_keys():
    pattern = same_pairs()[1]["top-k on rows"]
    by_head = jax.P(None, "heads")

    def sharded(q, k, v, pattern):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "heads")
        specs = {"in_specs": (by_head, jax.P(), jax.P(), jax.P()), "out_specs": by_head}
        return jax.shard_map(in_three_steps, mesh=mesh, **specs)(q, k, v, jax.device_get(pattern))

    expected = transformed(grad, jsa.reference.attention, pattern)
    assert_all_close(transformed(grad, sharded, pattern), expected)


@pytest.mark.parametrize("scale", [0.0, -2.0])
def test_a_traced_scale_equals_a_number_and_has_a_gradient(kernels, scale):
    pattern = TopKPattern([[0, 1, 2, -1]], 3)
    values = jnp.array([[1.0, -np.inf, 2.0, np.nan]])
    first = 1 / (1 + np.exp(scale))

    def weights(scale):
        return jsa.softmax(values, pattern, scale=scale)[0]

    for result in (weights(scale), jax.jit(weights)(scale)):
        np.testing.assert_allclose(result, [first, 0, 1 - first, 0], rtol=1e-6)
    np.testing.assert_allclose(
        jax.grad(lambda s: weights(s)[0])(scale), first**2 - first, rtol=1e-5
    )


def test_dtypes_are_promoted_as_in_matmul(kernels):
    pattern = TopKPattern([[1, 1]], 2)
    result = jsa.spmm([[1, 2]], jnp.array([[0.0], [1.5]], jnp.bfloat16), pattern)
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [[4.5]])
    assert (
        jsa.sddmm(np.ones((1, 3), np.float32), result[:, [0] * 3][[0, 0], :], pattern).dtype == "f4"
    )


@pytest.mark.parametrize(
    ("batch", "T", "S", "n"), [(0, 4, 5, 3), (2, 0, 5, 3), (2, 4, 5, 0), (2, 4, 0, 3)]
)
def test_nothing_kept(batch, T, S, n):
    pattern = TopKPattern(np.full((T, n), -1), S)
    q, k, v = make_inputs("float32", T, S, batch=(batch,), D=3)[:3]
    out, pull_back = jax.vjp(lambda *x: in_three_steps(*x, pattern), q, k, v)
    assert out.shape == q.shape
    assert not any(x.any() for x in (out, *pull_back(q)))


PAIR = TopKPattern(np.zeros((2, 3, 1), int), 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jsa.sddmm(np.ones((3, 2)), np.ones((4, 2)), masks.causal()), "from_mask"),
        (lambda: jsa.sddmm(np.ones((4, 2)), np.ones((4, 2)), PAIR), r"a must .*\[\.\.\., 3, D\]"),
        (lambda: jsa.sddmm(np.ones((3, 2)), np.ones((4, 5)), PAIR), "same last axis"),
        (lambda: jsa.sddmm(np.ones((5, 3, 2)), np.ones((4, 2)), PAIR), "must broadcast"),
        (lambda: jsa.softmax(np.ones(3), PAIR), r"values must .*\[\.\.\., 3, 1\]"),
        (lambda: jsa.softmax(np.ones((3, 1), int), PAIR), "cast with"),
        (lambda: jsa.softmax(np.ones((3, 1)), PAIR, scale=np.inf), "scale must"),
        (lambda: jsa.spmm(np.ones((3, 1)), np.ones((4, 2)), PAIR, transpose=True), "b must"),
        (lambda: jsa.spmm(np.ones((3, 1)), np.ones((4, 2)), PAIR, backend="cuda"), "backend"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
