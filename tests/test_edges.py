"""Edge features: against segment sums, and with the other keywords against the reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_near, coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

T, S, E, N, K, D, Dv = 24, 40, 300, 4, 2, 20, 5


def draw(seed, high, *shape):
    return np.random.default_rng(seed).integers(-1, high, shape)


def graph(*leading, dynamic=False):
    """Unsorted, with repeated edges, padding, and a node that has more than one batch of them."""
    rows = np.where(coin_flips(2, (*leading, E), 0.3), 3, draw(0, T - 1, *leading, E))
    return CSRPattern.from_coo(rows, draw(1, S, *leading, E), (T, S), dynamic=dynamic)


def operands(dtype, leading, layout):
    q, k, v = make_inputs(dtype, T, S, batch=(2,), N=N, K=K, D=D, Dv=Dv)[:3]
    return q, k, v, *(normal(n, (*leading, *layout, n), dtype) for n in (D, Dv))


def by_segment_sums(pattern, q, k, v, edge_key, edge_value):
    """For one example, with a key head for each query head and `[N, E, channels]` of edges."""
    rows, columns = pattern.coords()
    total = partial(jax.ops.segment_sum, segment_ids=rows, num_segments=T)
    scores = (q[rows] * (k[columns] + edge_key.swapaxes(0, 1))).sum(axis=-1) * D**-0.5
    weights = jnp.exp(scores)[..., None]
    sums = total(weights)
    return total(weights * (v[columns] + edge_value.swapaxes(0, 1))) / jnp.where(sums, sums, 1)


def derivatives(f, *x):
    """The value, both first derivatives, and the three second ones that have kernels."""
    along = tuple(normal(7 + n, a.shape, a.dtype) for n, a in enumerate(x))
    loss = lambda *y: jnp.sin(f(*y).astype(jnp.promote_types(y[0].dtype, "float32"))).sum()  # noqa: E731
    gradient = jax.grad(loss, range(len(x)))
    return jax.jvp(f, x, along), jax.jvp(gradient, x, along), jax.vjp(gradient, *x)[1](along)


def with_edges(attention, pattern, **keywords):
    return lambda q, k, v, a, b: attention(q, k, v, pattern, edge_key=a, edge_value=b, **keywords)


def assert_close(results, expected):
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, atol=1e-10 * np.abs(b).max(initial=1), equal_nan=False)


def assert_as_reference(attention, function, *x):
    results, expected = (
        jax.jit(partial(derivatives, function(f)))(*x) for f in (attention, jsa.reference.attention)
    )
    assert_close(results, expected)


@pytest.mark.parametrize("which", ["kernels", "xla", "reference"])
def test_against_segment_sums(float64, which):
    attention = {"xla": partial(jsa.attention, backend="xla"), "kernels": jsa.attention}
    pattern, (q, k, v, *edges) = graph(), operands("float64", (N,), (E,))
    x = q[0], k[0].repeat(2, 1), v[0].repeat(2, 1), *edges
    ours = with_edges(attention.get(which, jsa.reference.attention), pattern)
    assert_close(
        *(jax.jit(partial(derivatives, f))(*x) for f in (ours, partial(by_segment_sums, pattern)))
    )


# A pattern, and the shape of its edges before the channels.
LAYOUTS = {
    "a graph for each example": (lambda: graph(2, 1, dynamic=True), (2, K), (E,)),
    "a graph for each query head": (lambda: graph(1, N), (K,), (E,)),
    "shared by the heads": (lambda: graph(2, K), (2, 1), (E,)),
    "by rank in a list": (lambda: TopKPattern(draw(0, S, T, 6), S), (), (6,)),
    "lists that queries share": (
        lambda: TopKPattern(draw(0, S, 3, 6), S, groups=draw(1, 3, T)),
        (2, K),
        (T, 6),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(float64, lowering, name):
    pattern, *shape = LAYOUTS[name]
    function = partial(with_edges, pattern=pattern())
    assert_as_reference(lowering.attention, function, *operands("float64", *shape))


def test_with_every_other_keyword(float64, lowering):
    def function(attention):
        def attend(q, k, v, edge_key, edge_value, bias, sinks):
            return attention(
                *(q[:, 4:], k, v, graph()),
                edge_key=edge_key,
                edge_value=edge_value,
                query_offset=np.array([4, 1]),
                key_range=(1, 36),
                key_mask=coin_flips(0, (2, S), 0.9),
                sparse_bias=bias,
                sinks=sinks,
                scale=jnp.cos(sinks[0]),
                softcap=3.0,
                score_mod=lambda s, b, h, i, j: s * jnp.sin(bias[(i + j) % E] + 2),
                mask_mod=lambda b, h, i, j: (i + j) % 7 > 0,
                dropout_rate=0.2,
                dropout_rng=jax.random.key(0),
                reproducible=True,
            )

        return attend

    more = normal(3, (E,), "float64"), normal(4, (N,), "float64")
    assert_as_reference(lowering.attention, function, *operands("float64", (2, K), (E,)), *more)


@pytest.mark.parametrize("names", [["edge_key"], ["edge_value"], ["edge_key", "edge_value"]])
def test_one_array_as_either_or_both(float64, kernels, names):
    def function(attention):
        return lambda q, k, x: attention(
            q, k, None, graph(), value_size=D, **dict.fromkeys(names, x)
        )

    q, k, _, edges, _ = operands("float64", (2, K), (E,))
    assert_as_reference(kernels.attention, function, q, k, edges)


@pytest.mark.parametrize("heads", [K, N])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dtypes(backend, dtype, heads):
    q, *others = operands(dtype, (2, K), (E,))

    def pulled_back(attention, *x):
        out, pull_back = jax.vjp(with_edges(attention, graph(), precision="highest"), *x)
        return out, pull_back(normal(5, out.shape, out.dtype))

    results, expected = (
        jax.jit(partial(pulled_back, f))(q[:, :, :heads], *others)
        for f in (backend.attention, jsa.reference.attention)
    )
    assert_near(results, expected, dtype)


def test_what_a_dropped_entry_holds_reaches_nothing(float64, lowering):
    # On a GPU, plain XLA adds in an order that varies, which float32 would show.
    dtype = "float64" if lowering.keyword else "float32"
    pattern, (*dense, edge_key, edge_value) = graph(), operands(dtype, (K,), (E,))
    rows, columns = pattern.coords()
    is_kept = ((rows >= 0) & (columns <= rows))[:, None]
    run = jax.jit(partial(derivatives, with_edges(lowering.attention, pattern, is_causal=True)))
    results, expected = (
        run(*dense, *(np.where(is_kept, x, fill) for x in (edge_key, edge_value)))
        for fill in (np.float32("nan"), np.float32(0))
    )
    assert_close(results, expected)


def test_weights_take_the_keys_features(float64, lowering):
    pattern, (q, k, v, edge_key, edge_value) = graph(), operands("float64", (2, K), (E,))
    edges = {"edge_key": edge_key, "edge_value": edge_value, "backend": lowering.keyword}
    weights = jsa.attention_weights(q, k, pattern, **edges)
    terms = weights[..., None] * edge_value.repeat(N // K, 1)
    expected = jnp.einsum("bned,et->btnd", terms, jax.nn.one_hot(pattern.coords()[0], T))
    np.testing.assert_allclose(jsa.attention(q, k, 0 * v, pattern, **edges), expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "tokens"])
def test_on_four_devices(float64, kind):
    types = (jax.sharding.AxisType["Auto" if kind == "tokens" else kind],) * 2
    mesh = jax.make_mesh((2, 2), ("x", "y"), types, devices=jax.devices("cpu")[:4])
    attention, spec = jsa.attention, jax.P("x", None, "y")
    if kind == "tokens":
        attention = partial(jsa.sequence_parallel_attention, mesh=mesh, axis="y")
        spec = jax.P("x", "y")
    x = operands("float64", (K,), (E,))
    placed = *jax.device_put(x[:3], jax.NamedSharding(mesh, spec)), *x[3:]

    def run(attention, *x):
        f = with_edges(attention, graph(1, K))
        gradient = jax.grad(lambda *y: jnp.sin(f(*y)).sum(), range(5))
        return jax.jit(lambda *y: jax.jvp(gradient, y, y))(*x)

    assert_close(run(attention, *placed), run(jsa.reference.attention, *x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nothing_else_of_their_size_is_stored(kernels, dtype):
    like = partial(jax.ShapeDtypeStruct, dtype=dtype)
    q, edges = like((8, 128, 8, 32)), like((8, 8, 128, 64, 32))

    def loss(q, edges, chosen):
        out = jsa.attention(q, q, q, TopKPattern(chosen, 128), edge_key=edges, edge_value=edges)
        return out.astype(np.float32).var()

    lowered = jax.jit(jax.grad(loss, (0, 1))).lower(q, edges, draw(0, 128, 8, 1, 128, 64))
    assert (
        lowered.compile().memory_analysis().temp_size_in_bytes < edges.size * q.dtype.itemsize / 4
    )


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
def test_they_run_on_rows_where_heads_share_a_list_or_tiles_are_full(device):
    q, k, v = make_inputs("bfloat16", T, S, N=16, K=1, D=D)[:3]
    for pattern in (CSRPattern.from_dense(np.ones((T, S))), TopKPattern(draw(0, S, T, 9), S)):
        report = jsa.explain(q, k, v, pattern, edge_key=k[0, 0, 0], device=device)
        assert {report.route, report.backward_route} <= {"rows, rows", "rows, CPU"}


def test_errors():
    q, k, v, edge_key, _ = operands("float32", (K,), (E,))
    blocks = BlockPattern.from_mask(masks.causal(), (T, S), 8)
    for pattern in (None, masks.causal(), blocks, graph() | masks.window(1)):
        with pytest.raises(TypeError, match="edge_key has a vector for each entry of a CSRPattern"):
            jsa.attention(q, k, v, pattern, edge_key=edge_key)
    with pytest.raises(
        ValueError, match=r"edge_key must broadcast to \[B, K, .* = \(2, 2, 300, 20"
    ):
        jsa.attention(q, k, v, graph(), edge_key=edge_key.swapaxes(0, 1))
    with pytest.raises(ValueError, match="edge_value must broadcast"):
        jsa.attention(q, k, v, graph(), edge_key=edge_key, edge_value=edge_key)
    with pytest.raises(TypeError, match="edge_key must hold real numbers"):
        jsa.attention(q, k, v, graph(), edge_key=edge_key > 0)
