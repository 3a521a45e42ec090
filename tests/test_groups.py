"""Top-k lists that queries share, where a list for every query would be too large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import coin_flips, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import TopKPattern

B, T, S, N, K, D, LENGTH = 2, 11, 13, 4, 2, 8, 5


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("jax_sparse_attn._patterns.top_k.ENTRIES_AT_ONCE", 0)
    monkeypatch.setattr("jax_sparse_attn._frontend.in_chunks.ENTRIES_AT_ONCE", 60)
    monkeypatch.setattr("jax_sparse_attn._frontend.in_chunks._ENTRIES_PER_KEY", 0)


def floats(seed, *shape):
    return normal(seed, shape).astype(np.float32)


def patterns(rows=T, leading=(B, K), **how):
    """A grouped pattern, and the same with a list for every query."""
    rng = np.random.default_rng(0)
    lists, groups = (
        rng.integers(-1, S, (*leading, 3, LENGTH)),
        rng.integers(-1, 3, (*leading, rows)),
    )
    each = np.where(groups[..., None] < 0, -1, np.take_along_axis(lists, groups[..., None], -2))
    grouped = TopKPattern(lists, S, groups=groups, **how)
    assert grouped._grouped is not None
    return grouped, TopKPattern(each, S, **how)


QKV = {"query": floats(0, B, T, N, D), "key": floats(1, B, S, K, D), "value": floats(2, B, S, K, D)}
# The pattern's rows, the keywords that are differentiated, and the others.
CASES = {
    "scores": (
        T,
        {
            "bias": floats(3, N, T, S),
            "sparse_bias": floats(4, B, 1, T, LENGTH),
            "alibi_slopes": floats(5, N),
            "sinks": floats(6, N),
            "scale": np.float32(0.4),
        },
        {"is_causal": True, "softcap": 3.0, "dropout_rate": 0.3, "dropout_rng": jax.random.key(0)},
    ),
    "cuts, and biases that queries share": (
        T,
        {"bias": floats(3, S), "sparse_bias": floats(4, N, 1, LENGTH)},
        {
            "mask": coin_flips(0, (T, S), 0.9),
            "key_mask": coin_flips(1, (B, S), 0.9),
            "key_range": (1, np.arange(T) + 5),
            "query_offset": 2,  # The pattern still has a row for each query as given.
            "is_causal": True,
            "segment_ids": (np.arange(T) // 9, np.arange(S) // 9),
        },
    ),
    "rows by position": (
        S,
        {"sparse_bias": floats(4, N, S, 1), "alibi_slopes": floats(5, N)},
        {"query_offset": np.array([-2, 5]), "is_causal": True},
    ),
}


def derivatives(attention, pattern, moving, fixed):
    def both(moving):
        out, lse = attention(
            pattern=pattern, **moving, **fixed, return_lse=True, precision="highest"
        )
        return out, jnp.where(jnp.isfinite(lse), lse, 0)

    results, pull_back = jax.vjp(both, moving)
    return results, pull_back(results), jax.jvp(both, (moving,), (moving,))[1]


def assert_close(actual, expected):
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, rtol=1e-4, atol=1e-4), actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_chunks_give_what_a_list_for_every_query_does(kernels, name):
    rows, moving, fixed = CASES[name]
    grouped, each = patterns(rows, dynamic=rows == S)
    run = jax.jit(lambda *x: derivatives(kernels.attention, *x, fixed))
    assert_close(run(grouped, QKV | moving), run(each, QKV | moving))


def test_many_chunks_lose_no_more_in_16_bits_than_one(kernels):
    queries = 6000
    pattern = TopKPattern([[0, 1]], 2, groups=np.zeros(queries, int))
    q, k = (jnp.zeros((n, 1, 8), jnp.bfloat16) for n in (queries, 2))
    gradient = jax.jit(jax.grad(lambda v: jsa.attention(q, k, v, pattern).sum()))(k)
    np.testing.assert_allclose(gradient.astype(np.float32), queries / 2, rtol=2**-7)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_chunks_split_over_devices(kind):
    def loss(inputs, offsets, pattern):
        bias = floats(3, S, LENGTH)
        return jsa.attention(
            **inputs, pattern=pattern, query_offset=offsets, sparse_bias=bias
        ).sum()

    (grouped, each), by_example = patterns(S, (), dynamic=True), (QKV, np.array([0, 1]))
    run = jax.jit(jax.grad(loss))
    expected = run(*by_example, each)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        assert_close(
            run(*jax.device_put(by_example, jax.P("x")), jax.device_get(grouped)), expected
        )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_value_layout_has_a_list_for_every_query(dynamic, tmp_path):
    grouped, each = patterns(dynamic=dynamic)
    jsa.save(tmp_path / "pattern", grouped)
    loaded = jsa.load(tmp_path / "pattern")
    assert jax.tree.structure(loaded) == jax.tree.structure(grouped)
    assert (loaded.shape, loaded.batch_shape, loaded.density) == ((T, S), (B, K), each.density)
    assert f"entries={T * LENGTH}," in repr(loaded)
    run = jax.jit(lambda p: (p.coords(), p.density, jsa.sddmm(floats(0, T, D), floats(1, S, D), p)))
    assert_close(run(loaded), run(each))


def test_concrete_groups_run_in_sequence_parallel():
    lists, groups = np.array([[0, 5], [7, 2]]), np.array([0, 1, -1, 1, 0, 0, 1, 1])
    pattern, x = TopKPattern(lists, 8, groups=groups), floats(0, 8, 1, D)
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    out = jsa.sequence_parallel_attention(x, x, x, pattern, mesh=mesh, axis="x")
    with jax.default_matmul_precision("highest"):
        assert_close(out, jax.jit(jsa.reference.attention)(x, x, x, pattern))
