"""`jsa.dot_product_attention`, against the function that it stands in for."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_near, coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, masks

T, S = 140, 150
LENGTHS = {"query_seq_lengths": np.int32([T, 90]), "key_value_seq_lengths": np.int32([133, S])}


@pytest.fixture(autouse=True)
def as_jax_expects(kernels):
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def with_gradients(function, inputs, **keywords):
    def loss(*x):
        results = function(*x, **keywords)
        return sum(jnp.sin(y.astype(np.float32)).sum() for y in jax.tree.leaves(results)), results

    return jax.jit(jax.grad(loss, range(len(inputs)), has_aux=True))(*inputs)


def test_the_signature_is_jaxs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (jsa.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("dtype", "batch", "keywords"),
    [
        ("float32", (2,), LENGTHS | {"is_causal": True, "scale": 0.2}),
        ("float32", (2,), {"local_window_size": (20, 3), "implementation": "xla"}),
        ("bfloat16", (), {"local_window_size": 30, "return_residual": True}),
        ("float32", (), {"mask": coin_flips(0, (T, S)), "key_value_seq_lengths": np.int32([99])}),
    ],
)
def test_it_gives_jaxs_results(dtype, batch, keywords):
    inputs = *make_inputs(dtype, T, S, batch=batch, N=4, K=2, D=16)[:3], normal(9, (1, 4, T, S))
    ours, theirs = (
        with_gradients(f, inputs, **keywords)
        for f in (jsa.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_near(ours, theirs, dtype)


@pytest.mark.parametrize("is_mask", [True, False], ids=["a mask", "a pattern"])
def test_jaxs_keywords_join_ours(is_mask):
    q, k, v, *_ = make_inputs("float32", T, S, batch=(2,), D=8)
    pattern = masks.strided(2) if is_mask else BlockPattern.from_mask(masks.strided(2), (S, S))
    ours = {"query_offset": np.int32([10, 0]), "softcap": 2.0, "return_max": True}
    results = jsa.dot_product_attention(
        *(q, k, v),
        pattern=pattern,
        local_window_size=(2**40, 5),
        key_range=(7, 140),
        implementation="cudnn",
        **LENGTHS | ours,
    )
    t, j = np.ogrid[:T, :S]
    i = t + ours["query_offset"][:, None, None]
    queries, keys = (x[:, None, None] for x in LENGTHS.values())
    kept = ((i - j) % 2 == 0) & (j <= i + 5) & (j >= 7) & (j < keys.clip(max=140)) & (t < queries)
    assert_near(results, jsa.reference.attention(q, k, v, mask=kept[:, None], **ours), "float32")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"query_seq_lengths": [1, 2, 3]}, r"query_seq_lengths must have the batch's shape \(2,\)"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, "key_value_seq_lengths must hold integers"),
        ({"local_window_size": (1, 2, 3)}, r"an int or \(left, right\)"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jsa.dot_product_attention(*[jnp.ones((2, 5, 1, 4))] * 3, **keywords)
