"""`attention_fn` in linen's and NNX's modules, against their default function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from oracle import coin_flips, normal

from jax_sparse_attn import BlockPattern, masks
from jax_sparse_attn.flax import attention_fn

LENGTH = 12
RULE = masks.window(3)
DENSE = RULE.to_dense((LENGTH, LENGTH))
X = normal(0, (2, LENGTH, 16))


@pytest.fixture(autouse=True)
def as_flax_expects(kernels):
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def assert_close(results, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), results, expected)


def in_linen(function=linen.dot_product_attention, **options):
    return linen.MultiHeadDotProductAttention(4, attention_fn=function, **options)


def in_nnx(function=nnx.dot_product_attention, **options):
    return nnx.MultiHeadAttention(
        4, 16, num_kv_heads=2, attention_fn=function, rngs=nnx.Rngs(0), **options
    )


def initialised(module):
    return jax.jit(module.init)(jax.random.key(0), X)


def test_linen_with_its_own_mask():
    mask = linen.combine_masks(coin_flips(0, (2, 1, LENGTH, LENGTH)) | np.eye(LENGTH, dtype=bool))
    params = initialised(in_linen())

    def results(module, mask):
        return jax.jit(jax.value_and_grad(lambda p: jnp.sin(module.apply(p, X, mask=mask)).sum()))(
            params
        )

    assert_close(results(in_linen(attention_fn(RULE)), mask), results(in_linen(), mask * DENSE))


def test_nnx_with_grouped_heads_and_is_causal():
    def results(module, **options):
        return nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(m(X, decode=False, **options)).sum()))(
            module
        )

    ours = results(in_nnx(attention_fn(masks.window(3, 3))), is_causal=True)
    assert_close(ours, results(in_nnx(), mask=DENSE[None, None]))


@pytest.mark.parametrize(
    "pattern", [RULE, BlockPattern.from_dense(DENSE, 8)], ids=["mask", "blocks"]
)
def test_linen_decoding(pattern):
    decoder = in_linen(attention_fn(jax.device_get(pattern)), decode=True)
    variables, outputs = initialised(decoder), []
    step = jax.jit(lambda variables, x: decoder.apply(variables, x, mutable=["cache"]))
    for position in range(LENGTH):
        out, cache = step(variables, X[:, position : position + 1])
        variables, outputs = {**variables, **cache}, [*outputs, out]
    whole = jax.jit(in_linen().apply)({"params": variables["params"]}, X, mask=DENSE[None, None])
    assert_close(np.concatenate(outputs, axis=1), whole)


def test_nnx_decoding_keeps_the_positions_of_alibi():
    function = attention_fn(is_causal=True, alibi_slopes=np.array([1, 0.5, 0.25, 0]))
    decoder = in_nnx(function, decode=True)
    decoder.init_cache(X.shape)
    step = nnx.jit(lambda module, x: module(x))
    outputs = [step(decoder, X[:, position : position + 1]) for position in range(LENGTH)]
    assert_close(np.concatenate(outputs, axis=1), step(in_nnx(function, decode=False), X))


def test_dropout_follows_the_module():
    module, same = in_linen(attention_fn(), dropout_rate=0.5), np.stack([X[0], X[0]])
    params = initialised(in_linen())
    apply = jax.jit(module.apply, static_argnames="deterministic")
    assert_close(apply(params, X, deterministic=True), jax.jit(in_linen().apply)(params, X))
    first, second = (
        apply(params, same, deterministic=False, rngs={"dropout": jax.random.key(i)})
        for i in range(2)
    )
    assert abs(first - second).max() > 0.1
    assert_close(first[0], first[1])  # broadcast_dropout is the default

    step = nnx.jit(lambda module: module(same))
    apart = in_nnx(
        attention_fn(), dropout_rate=0.5, broadcast_dropout=False, deterministic=False, decode=False
    )
    first, second = step(apart), step(apart)
    assert min(abs(first - second).max(), abs(first[0] - first[1]).max()) > 0.1


def test_the_modules_dtype_is_the_results():
    q = jnp.ones((3, 1, 8))
    assert attention_fn()(q, q, q, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert attention_fn()(q.astype(jnp.bfloat16), q, q).dtype == jnp.float32


EINSUMS = {
    f"{name}_einsum_cls": lambda: jnp.einsum for name in ("qk_attn_weights", "attn_weights_value")
}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: in_linen(attention_fn()).init(jax.random.key(0), X, sow_weights=True),
            "sow_weights",
        ),
        (lambda: in_nnx(attention_fn(), decode=False)(X, sow_weights=True), "sow_weights"),
        (lambda: initialised(in_linen(attention_fn(), **EINSUMS)), "einsums"),
        (lambda: attention_fn()(X, X, X, input_positions=np.arange(2)), "input_positions"),
        (lambda: attention_fn(dropout_rate=0.1), "the Flax module decides"),
        (lambda: attention_fn(window=3), "not a keyword"),
    ],
)
def test_what_cannot_be_honoured_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
