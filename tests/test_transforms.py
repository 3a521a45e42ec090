"""Each JAX transform gives what it gives for the dense reference, in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import BACKENDS
from oracle import coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

T, S = 140, 150
# Row 0 keeps nothing.
MASK = masks.window(40) & ~masks.window(0)

pytestmark = pytest.mark.usefixtures("float64")


def inputs(batch=(), dtype="float64", lengths=(T, S)):
    return make_inputs(dtype, *lengths, batch=batch, N=2, K=1, D=4, Dv=3)[:3]


def assert_same(lowering, transform, *arguments, tolerance=1e-10):
    """`transform(attention)(*arguments)` for our attention and for the reference."""
    result = jax.jit(transform(lowering.attention))(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(transform(jsa.reference.attention))(*jax.device_get(arguments))
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(initial=1), equal_nan=False)


def loss_of(attention):
    def loss(q, k, v, pattern=MASK, key_mask=None):
        out, lse = attention(q, k, v, pattern, key_mask=key_mask, return_lse=True)
        return jnp.sin(out).sum() + jnp.cos(jnp.where(lse > -jnp.inf, lse, 0)).sum()

    return loss


def grad(f):
    return jax.grad(f, (0, 1, 2))


def along(f):
    """The derivative in a fixed direction."""
    return lambda *x: jax.jvp(f, x, tuple(normal(9, a.shape, a.dtype) for a in x))[1]


def squared(f):
    return lambda *x: sum((y**2).sum() for y in jax.tree.leaves(f(*x)))


def linearized(f):
    def run(*x):
        _, linear = jax.linearize(f, *x)
        return linear(*x), jax.linear_transpose(linear, *x)(1.0)

    return run


def transposed_pull_back(f):
    return lambda *x: jax.linear_transpose(jax.vjp(f, *x)[1], 1.0)(x)


def scanned(f):
    def run(q, k, v):
        return jax.lax.scan(
            lambda c, s: (c + f(q * s + c / 1e3, k, v), None), 0.0, jnp.arange(3.0)
        )[0]

    return run


TRANSFORMS = {
    "grad": grad,
    "grad of query only": lambda f: jax.grad(f, 0),
    "grad of value only": lambda f: jax.grad(f, 2),
    "jvp": along,
    "jvp in key only": lambda f: lambda q, k, v: along(lambda k: f(q, k, v))(k),
    "jvp in value only": lambda f: lambda q, k, v: along(lambda v: f(q, k, v))(v),
    "linearize and its transpose": linearized,
    "transpose of vjp": transposed_pull_back,
    "grad of grad": lambda f: grad(squared(grad(f))),
    "jvp of grad": lambda f: along(grad(f)),
    "grad of jvp": lambda f: grad(along(f)),
    "jvp of jvp": lambda f: along(along(f)),
    "third order": lambda f: along(grad(along(f))),
    "hessian": lambda f: (
        lambda q, k, v: jax.hessian(lambda s: f(q * s[0], k + s[1], v * s[2]))(jnp.ones(3))
    ),
    "checkpoint": lambda f: grad(jax.checkpoint(f)),
    "scan": lambda f: grad(scanned(f)),
    "checkpoint in scan": lambda f: grad(scanned(jax.checkpoint(f))),
    "cond": lambda f: grad(lambda *x: jax.lax.cond(x[0].sum() < 1e9, f, lambda *_: 0.0, *x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(kernels, name):
    assert_same(kernels, lambda attention: TRANSFORMS[name](loss_of(attention)), *inputs())


@pytest.mark.parametrize("name", ["jvp", "grad of grad", "checkpoint in scan"])
def test_transform_in_plain_xla(name):
    """The rules are the same for every backend, so a few that reach each lowering will do."""
    assert_same(BACKENDS["xla"], lambda f: TRANSFORMS[name](loss_of(f)), *inputs())


@pytest.mark.parametrize("name", ["jvp", "jvp of grad", "grad of grad"])
def test_16_bit_derivatives(kernels, name):
    def transform(attention):
        return TRANSFORMS[name](lambda *x: (attention(*x, MASK).astype(jnp.float32) ** 2).sum())

    assert_same(kernels, transform, *inputs(dtype="float16"), tolerance=1e-2)


def test_cotangent_of_lse_only(kernels):
    assert_same(kernels, lambda f: grad(lambda *x: f(*x, return_lse=True)[1].sum()), *inputs((2,)))


def test_without_jit(kernels):
    expected = grad(loss_of(jsa.reference.attention))(*inputs())
    for jit_disabled in (False, True):
        with jax.disable_jit(jit_disabled):
            results = grad(loss_of(kernels.attention))(*inputs())
        for result, truth in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, truth, atol=1e-10)


def mapped_operands(axes):
    """Query, key, value, pattern and key mask, with an axis of 3 where `axes` maps one."""
    sizes = [() if axis is None else (3,) for axis in axes]
    arrays = [inputs((*size, 2))[i] for i, size in enumerate(sizes[:3])]
    arrays = [np.moveaxis(x, 0, axis or 0) for x, axis in zip(arrays, axes, strict=False)]
    pattern = BlockPattern.from_dense(coin_flips(0, (*sizes[3], T, S), 0.1), 16)
    return *arrays, pattern, coin_flips(1, (*sizes[4], 2, S))


AXES = [
    (0, None, None, None, None),
    (None, 2, None, None, None),
    (None, None, 1, None, None),
    (None, None, None, 0, None),
    (None, None, None, None, 0),
    (0, 0, 0, 0, 0),
]


@pytest.mark.parametrize("axes", AXES)
def test_vmap_inside_and_outside_grad(lowering, axes):
    def transform(attention):
        loss = loss_of(attention)
        return lambda *x: (
            jax.vmap(grad(loss), axes)(*x),
            grad(squared(jax.vmap(loss, axes)))(*x),
        )

    assert_same(lowering, transform, *mapped_operands(axes))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_nested_vmaps_that_share_different_operands(backend, dtype):
    q, k, v = inputs((3, 2), dtype, lengths=(20, 30))

    def transform(attention):
        def pull_back(q, k, v):
            out, pull = jax.vjp(partial(attention, is_causal=True), q, k, v)
            return out, jax.vmap(pull)(jnp.stack([out, jnp.ones_like(out)]))

        inner = jax.vmap(pull_back, (None, 0, None))
        return jax.vmap(jax.vmap(inner, (0, None, None)), (None, None, 0))

    assert_same(
        backend, transform, q[:2], k, v[:2], tolerance=1e-10 if dtype == "float64" else 2e-2
    )


@pytest.mark.parametrize("name", ["grad", "jvp", "jvp of grad", "grad of grad"])
def test_keys_chosen_inside_jit(kernels, name):
    def transform(attention):
        def loss(q, k, v):
            chosen = jax.lax.top_k(jnp.einsum("tnd,sd->nts", q, k[:, 0]), 5)[1]
            return loss_of(attention)(q, k, v, TopKPattern(chosen, k.shape[0]))

        return TRANSFORMS[name](loss)

    assert_same(kernels, transform, *inputs(lengths=(20, 30)))


def test_vmap_over_a_graphs_edges(lowering):
    rows, columns = np.random.default_rng(0).integers(-1, 20, (2, 3, 50))

    def transform(attention):
        def loss(q, k, v, columns):
            return loss_of(attention)(q, k, v, CSRPattern.from_coo(rows[0], columns, (20, 30)))

        return grad(squared(jax.vmap(loss, (None, None, None, 0))))

    assert_same(lowering, transform, *inputs(lengths=(20, 30)), columns)


def test_vmap_over_nothing(lowering):
    q, k, v = inputs((0,))
    gradients = jax.vmap(grad(loss_of(lowering.attention)))(q, k, v)
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


def test_scan_over_patterns(lowering):
    patterns = BlockPattern.from_dense(coin_flips(0, (3, T, S), 0.1))

    def transform(attention):
        def total(q, k, v, patterns):
            return jax.lax.map(lambda pattern: loss_of(attention)(q, k, v, pattern), patterns).sum()

        return grad(total)

    assert_same(lowering, transform, *inputs(), patterns)


def test_integer_operands_may_be_differentiated_along(kernels):
    pattern = BlockPattern.from_mask(MASK, (T, S))
    q, k, v = inputs()
    d_query, _ = jax.grad(loss_of(kernels.attention), (0, 3), allow_int=True)(q, k, v, pattern)
    expected = jax.grad(loss_of(jsa.reference.attention))(q, k, v)
    np.testing.assert_allclose(d_query, expected, atol=1e-10)


def test_masks_pass_through_jit_and_patterns_are_made_inside_it(lowering):
    q, k, v = inputs()
    expected = jsa.reference.attention(q, k, v, MASK)
    passed = jax.jit(lowering.attention)(q, k, v, MASK)
    made = jax.jit(lambda q: lowering.attention(q, k, v, BlockPattern.from_mask(MASK, (T, S))))(q)
    np.testing.assert_allclose(passed, expected, atol=1e-12)
    np.testing.assert_allclose(made, expected, atol=1e-12)
