"""`attention_fn` in linen's and NNX's modules, against their default function."""

from functools import partial, wraps

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from oracle import coin_flips, normal

from jax_sparse_attn import BlockPattern, attention, masks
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


@pytest.mark.parametrize(
    "pattern", [RULE, BlockPattern.from_dense(DENSE, 8)], ids=["mask", "blocks"]
)
@pytest.mark.filterwarnings("ignore:Using .Module.sow... outside")  # as Flax's own function warns
def test_the_weights_are_sown_where_flax_sows_them(pattern):
    params, function = initialised(in_linen()), attention_fn(jax.device_get(pattern))

    def sown(by_linen, by_nnx, mask):
        apply = partial(by_linen.apply, mask=mask, sow_weights=True, mutable="intermediates")
        by_nnx(X, mask=mask, decode=False, sow_weights=True)
        return apply(params, X)[1], nnx.state(by_nnx, nnx.Intermediate)

    ours = sown(in_linen(function), in_nnx(function), None)
    assert [x.shape for x in jax.tree.leaves(ours)] == [(2, 4, LENGTH, LENGTH)] * 2
    assert_close(ours, sown(in_linen(), in_nnx(), DENSE[None, None]))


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


# Two tokens in a row are dropped from the first example, and one of them from both.
PRESENT = ~np.stack([np.isin(np.arange(LENGTH), dropped) for dropped in ([4, 5], [5, 9])])[
    :, None, None
]


def linen_decoder(function):
    """Its variables, a step, and what the default function gives for all tokens at once."""
    module = in_linen(function, decode=True)
    variables = initialised(in_linen(decode=True))

    def step(variables, x, mask):
        out, cache = module.apply(variables, x, mask=mask, mutable=["cache"])
        return out, variables | cache

    return variables, step, partial(in_linen().apply, {"params": variables["params"]})


def nnx_decoder(function):
    module = in_nnx(function, decode=True)
    module.init_cache(X.shape)
    graph, state = nnx.split(module)

    def step(state, x, mask):
        module = nnx.merge(graph, state)
        return module(x, mask=mask), nnx.state(module)

    return state, step, in_nnx(decode=False)


def decoded(state, step, x, mask):
    def scanned(state, token):
        return step(state, token[:, None], mask)[::-1]

    state, outputs = jax.lax.scan(scanned, state, x.swapaxes(0, 1))
    return state, np.asarray(outputs)[:, :, 0].swapaxes(0, 1)


@pytest.mark.parametrize("decoder", [linen_decoder, nnx_decoder])
def test_decoding_with_dropped_tokens_zero_tokens_and_a_rewound_cache(decoder):
    state, step, default = decoder(attention_fn(RULE))
    x = X * (np.arange(LENGTH) != 5)[:, None].astype(np.float32)
    expected = jax.jit(lambda: default(x, mask=PRESENT & DENSE))()
    for _ in range(2):
        state, outputs = decoded(state, step, x, PRESENT)
        assert_close(outputs, expected)
        state = jax.tree.map(lambda leaf: leaf if leaf.ndim else 0 * leaf, state)  # the index


def test_a_wrapped_function_is_right_or_nan():
    function = attention_fn(RULE)
    state, step, default = nnx_decoder(lambda *x, **keywords: function(*x, **keywords))
    x = X * (np.arange(LENGTH) != 9)[:, None].astype(np.float32)
    expected = jax.jit(lambda: default(x, mask=PRESENT & DENSE))()
    assert_close(
        decoded(state, step, x, PRESENT)[1], np.where(PRESENT[:, 0, 0, :, None], expected, np.nan)
    )


def test_a_doubtful_position_is_refused_only_where_it_matters():
    key, kept = normal(1, (LENGTH, 1, 8)), np.arange(LENGTH) < 5
    arrays, mask = (key[:1], key, key), kept[None, None]
    with pytest.raises(ValueError, match="query_offset=position"):
        attention_fn(RULE)(*arrays, mask=mask)
    default = jax.jit(nnx.dot_product_attention, static_argnames="is_causal")
    for function, keywords, pairs in [
        (attention_fn(RULE, query_offset=6), {}, mask & DENSE[6]),
        (attention_fn(), {}, mask),
        (attention_fn(), {"is_causal": True}, mask),
    ]:
        assert_close(
            function(*arrays, mask=mask, **keywords), default(*arrays, mask=pairs, **keywords)
        )


@pytest.mark.parametrize("additive", ["module", "option"])
def test_joining_masks_does_not_hide_an_additive_one(additive, monkeypatch):
    monkeypatch.setattr(
        "jax_sparse_attn.flax.attention", wraps(attention)(lambda *_, mask, **__: mask)
    )
    given = {"module": np.float32([[0, 1, 1, 0]]), "option": np.array([0, 0, 2**32, 1])}
    joined = attention_fn(mask=given["option"])(X, X, X, mask=given["module"])
    np.testing.assert_array_equal(joined, [[0, 0, 1, 0]])
    given[additive] = np.float32([-np.inf, -1e-9, 0, 0])
    joined = attention_fn(mask=given["option"])(X, X, X, mask=given["module"])
    np.testing.assert_array_equal(np.sign(joined).ravel(), [-1, -1, 0, 0])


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
        (lambda: initialised(in_linen(attention_fn(), **EINSUMS)), "einsums"),
        (lambda: attention_fn()(X, X, X, input_positions=np.arange(2)), "input_positions"),
        (lambda: attention_fn(dropout_rate=0.1), "the Flax module decides"),
        (lambda: attention_fn(window=3), "not a keyword"),
    ],
)
def test_what_cannot_be_honoured_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
