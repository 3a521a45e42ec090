"""The kernels for forward mode and second order, past what the transforms and the fuzzer reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import TopKPattern, masks

T = 140


def lists(tokens=T, count=5):
    return TopKPattern(np.random.default_rng(0).integers(-1, tokens, (tokens, count)), tokens)


PATTERNS = {"tiles": masks.causal, "rows": lists}


@jax.custom_jvp
def crooked(s, x):
    return s * x


@crooked.defjvp
def crooked_jvp(point, direction):
    """No function has this gradient, so the second derivative is not symmetric."""
    (s, x), (ds, dx) = point, direction
    return crooked(s, x), jnp.sin(x) * ds + s**2 * dx


def tangent(f, x, t):
    return jax.jvp(f, (x,), (t,))[1]


def gradient(f, x, c):
    return jax.vjp(f, x)[1](c)[0]


def transposed(linear, like, cotangent):
    return jax.linear_transpose(linear, like)(cotangent)[0]


# Of the function, a point, two tangents of it, and a cotangent of the result.
FORMS = {
    "jvp of vjp": lambda f, x, t, u, c: tangent(lambda y: gradient(f, y, c), x, u),
    "vjp of vjp": lambda f, x, t, u, c: gradient(lambda y: gradient(f, y, c), x, u),
    "vjp of jvp": lambda f, x, t, u, c: gradient(lambda y: tangent(f, y, t), x, c),
    "jvp of vjp, transposed in the cotangent": lambda f, x, t, u, c: transposed(
        lambda d: FORMS["jvp of vjp"](f, x, t, u, d), c, t
    ),
    "vjp of vjp, transposed in the cotangent": lambda f, x, t, u, c: transposed(
        lambda d: FORMS["vjp of vjp"](f, x, t, u, d), c, t
    ),
    "jvp of jvp, transposed in the first tangent": lambda f, x, t, u, c: transposed(
        lambda s: tangent(lambda y: tangent(f, y, s), x, u), t, c
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_with_a_rule_that_is_not_a_gradient(float64, lowering, name):
    x = (*make_inputs("float64", 40, N=2, K=1, D=4)[:3], normal(4, (7,), "float64"))
    t, u = (tuple(normal(seed, a.shape, a.dtype) for a in x) for seed in (5, 6))

    def run(attention):
        def f(y):
            score_mod = lambda s, b, h, i, j: crooked(s, y[3][(i - j) % 7])  # noqa: E731
            return attention(*y[:3], is_causal=True, score_mod=score_mod, sinks=y[3][:2])

        return jax.tree.leaves(jax.jit(partial(FORMS[name], f))(x, t, u, t[0]))

    for a, b in zip(run(lowering.attention), run(jsa.reference.attention), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-10 * abs(b).max())


@pytest.mark.parametrize("name", PATTERNS)
def test_there_are_kernels_for_both(kernels, name):
    x, attend = make_inputs("float32", T, D=8)[:3], partial(jsa.attention, pattern=PATTERNS[name]())
    loss = jax.grad(lambda x: jnp.sin(attend(*x)).sum())
    for form in (tangent, gradient):
        text = jax.jit(partial(form, loss)).lower(x, x).compile().as_text()
        calls = [text.count(f'"jsa_{name[:-1]}_{kind}"') for kind in ("tangent", "second_order")]
        assert calls == [1, 1]
        assert " while(" not in text


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_scratch_follows_the_tokens(kernels, name, dtype):
    x = (jax.ShapeDtypeStruct((4096, 4, 32), dtype),) * 3
    pattern = masks.causal() if name == "tiles" else lists(4096, 64)
    loss = jax.grad(lambda x: jsa.attention(*x, pattern).astype(np.float32).var())
    for form in (tangent, gradient):
        memory = jax.jit(partial(form, loss)).lower(x, x).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 30 * x[0].size * x[0].dtype.itemsize


@pytest.mark.parametrize("name", PATTERNS)
def test_where_one_key_has_all_the_weight(kernels, name):
    """The logits' tangent is huge, and must cancel exactly."""
    q, k, v = make_inputs("float32", T, D=16)[:3]
    x, pattern = (q * 1e5, k * 1e5, v), PATTERNS[name]()
    moved = tangent(lambda y: jsa.attention(*y, pattern), x, (k, q, v))
    np.testing.assert_array_equal(moved, jsa.attention(*x, pattern))


@pytest.mark.parametrize("name", PATTERNS)
def test_16_bits_with_a_tangent_that_moves_whole_rows(kernels, name):
    """It changes nothing, though the output that the kernels subtract has been rounded."""
    x, pattern = make_inputs("bfloat16", T, D=16)[:3], PATTERNS[name]()
    attend = lambda shift, x: jsa.attention(*x, pattern, bias=shift)  # noqa: E731
    pulled = lambda shift: gradient(partial(attend, shift), x, x[0])  # noqa: E731
    for f in (partial(attend, x=x), pulled):
        changes = jax.jit(partial(tangent, f))(np.float32(0), np.float32(100))
        assert max(float(abs(y).max()) for y in jax.tree.leaves(changes)) < 1e-3


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("size", [24, 64, 128])
def test_float32_tiles_of_each_size_and_precision(kernels, size, precision):
    if kernels.platform == "cpu":
        pytest.skip("only a GPU has a kernel for each")
    x = make_inputs("float32", 300, 333, N=4, K=2, D=size)[:3]

    def run(attention):
        f = lambda y: attention(*y, masks.window(200, 50), precision=precision)  # noqa: E731
        both = lambda y: (f(y), gradient(f, y, x[0]))  # noqa: E731
        return jax.jit(lambda y: jax.jvp(both, (y,), (jax.tree.map(jnp.flip, y),)))(x)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(jsa.reference.attention)
    # TF32 has the bits of float16.
    bound = 1e-5 if precision == "highest" else 4 * np.finfo(np.float16).eps
    for a, b in zip(*map(jax.tree.leaves, (run(jsa.attention), expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=bound * abs(b).max())
