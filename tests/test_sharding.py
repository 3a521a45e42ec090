"""The batch and the heads split over four CPU devices: values, gradients and collectives."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from oracle import coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from benchmarks.programs import gathered_floats, kernel_results
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._primitives import tree_primitive

B, T, N = 4, 160, 4
WINDOW = masks.window(40)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}
DENSE, BY_EXAMPLE, BY_HEAD, BOTH = P("x", None, "y"), P("x"), P("y"), P("x", "y")

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("x", "y"), MESHES[kind], devices=jax.devices("cpu")[:4])


def place(mesh, specs, trees):
    return jax.device_put(trees, jax.tree.map(partial(jax.NamedSharding, mesh), specs))


def inputs(batch=(B,), heads=N, key_heads=2):
    return tuple(make_inputs("float32", T, batch=batch, N=heads, K=key_heads, D=8)[:3])


def with_gradients(function):
    def run(arrays, *others):
        out, pull_back = jax.vjp(lambda x: function(*x, *others), arrays)
        return out, pull_back(jnp.cos(out))

    return run


def assert_close(results, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(initial=1))


def assert_splits(function, specs, operands, shards=4, kinds=("auto", "explicit")):
    """The results are those of one device, and our kernels each make one shard of them."""
    whole = jax.jit(function).lower(*operands).compile()
    expected, sizes = whole(*operands), sorted(kernel_results(whole.as_text()))
    for kind in kinds:
        placed = place(mesh_of(kind), specs, operands)
        split = jax.jit(function).lower(*placed).compile()
        assert_close(split(*placed), expected)
        assert gathered_floats(split.as_text()) == [], kind
        assert sorted(kernel_results(split.as_text())) == [n // shards for n in sizes], kind


def random_indices(*shape, count=T):
    return np.random.default_rng(0).integers(-1, count, shape, np.int32)


def as_given(x):
    return x


# What is passed into jit, how it is split, and how it becomes a pattern there.
PATTERNS = {
    "mask": (lambda: None, P(), lambda _: WINDOW),
    "mask for each head": (
        lambda: None,
        P(),
        lambda _: masks.per_head([masks.window(30 * head + 20) for head in range(N)]),
    ),
    "blocks for each example": (
        lambda: BlockPattern.from_dense(coin_flips(0, (B, 1, T, T))),
        BY_EXAMPLE,
        as_given,
    ),
    "shared graph": (lambda: CSRPattern.from_dense(coin_flips(0, (T, T), 0.01)), P(), as_given),
    "graph for each key head": (
        lambda: CSRPattern.from_dense(coin_flips(0, (2, T, T), 0.01)),
        BY_HEAD,
        as_given,
    ),
    "traced top-k": (lambda: random_indices(B, N, T, 3), BOTH, lambda x: TopKPattern(x, T)),
    "traced groups": (
        lambda: random_indices(B, 1, T, 3),
        BY_EXAMPLE,
        lambda x: TopKPattern(x[:, :, :5], T, groups=x[..., 0] % 5),
    ),
    "traced edges": (
        lambda: random_indices(B, 1, 2, 300),
        BY_EXAMPLE,
        lambda x: CSRPattern.from_coo(x[..., 0, :], x[..., 1, :], (T, T)),
    ),
    "traced block lists": (
        lambda: random_indices(B, 2, 5, 2, count=5),
        BOTH,
        lambda x: BlockPattern.from_indices(x, 32, (T, T)),
    ),
    "traced layout": (
        lambda: coin_flips(0, (B, N, 5, 5)),
        BOTH,
        lambda x: BlockPattern.from_layout(x, 32, mask=masks.causal()),
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_jit_splits_attention(name):
    make, spec, finish = PATTERNS[name]
    attend = with_gradients(lambda q, k, v, x: jsa.attention(q, k, v, finish(x)))
    assert_splits(attend, (DENSE, spec), (inputs(), make()))


def test_keywords_and_dropout_do_not_depend_on_the_split():
    def attend(q, k, v, bias, slopes, sinks, scale, ids, key_mask, mask):
        return jsa.attention(
            *(q, k, v, WINDOW),
            **{"bias": bias, "alibi_slopes": slopes, "sinks": sinks, "scale": scale},
            **{"segment_ids": ids, "key_mask": key_mask, "mask": mask},
            key_range=(3, ids + 100),
            dropout_rate=0.3,
            dropout_rng=jax.random.key(0),
        )

    floats = normal(0, (1, N, T, T)), normal(1, N) / 50, normal(2, N), np.float32(0.3)
    ids = np.sort(random_indices(B, T, count=2))
    operands = (*inputs(), *floats), ids, coin_flips(0, (B, T), 0.9), coin_flips(1, (T, T), 0.9)
    specs = (*[DENSE] * 3, P(None, "y"), BY_HEAD, BY_HEAD, P()), BY_EXAMPLE, P(), P()
    assert_splits(with_gradients(attend), specs, operands, kinds=MESHES)


@pytest.mark.parametrize("keys", [0, 16])
@pytest.mark.parametrize("specs", [None, (P("x"), P("x"), P("y"))], ids=["host", "crosswise"])
def test_far_alibi_and_sinks_follow_the_querys_explicit_split(keys, specs):
    @jax.jit
    @with_gradients
    def attend(slopes, sinks, offsets, q, k, v):
        keywords = {"alibi_slopes": slopes, "sinks": sinks, "query_offset": offsets}
        out, lse = jsa.attention(q, k[:, :keys], v[:, :keys], **keywords, return_lse=True)
        return out + lse[..., None]

    mesh, arrays = mesh_of("explicit"), inputs()
    tables = abs(normal(1, N)) / 50, normal(2, N), np.int32([0, 3, 40, -200])
    given = tables if specs is None else place(mesh, specs, tables)
    results = attend(given[:2], given[2], *place(mesh, DENSE, arrays))
    assert_close(results, attend(tables[:2], tables[2], *arrays))


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_spec"),
    [(8, 1, P()), (8, 2, P(None, None, "x")), (8, 4, P(None, None, ("x", "y")))],
)
def test_query_heads_may_be_split_further_than_key_heads(heads, key_heads, key_spec):
    attend = with_gradients(partial(jsa.attention, pattern=WINDOW))
    specs = ((P(None, None, ("x", "y")), key_spec, key_spec),)
    assert_splits(attend, specs, (inputs((1,), heads, key_heads),))


def test_decoding_is_split():
    def decode(q, k, v, at):
        return jsa.attention(q[:, :1], k, v, WINDOW, query_offset=at)

    operands = *inputs(), np.int32([3, 50, 100, 159])
    assert_splits(decode, (DENSE, DENSE, DENSE, BY_EXAMPLE), operands)


def test_vmap_over_a_split_axis_that_the_keys_lack():
    attend = jax.vmap(partial(jsa.attention, pattern=WINDOW), (0, None, None))
    q, (_, k, v) = inputs((8,))[0], inputs(())
    specs = ((DENSE, P(None, "y"), P(None, "y")),)
    assert_splits(with_gradients(attend), specs, ((q, k, v),), kinds=MESHES)


def test_second_derivatives_and_plain_xla_are_split():
    def attend(q, k, v):
        gradient = jax.grad(lambda q: jnp.sin(jsa.attention(q, k, v, WINDOW)).sum())(q)
        return gradient + jsa.attention(q, k, v, WINDOW, backend="xla")

    assert_splits(with_gradients(attend), (DENSE,), (inputs(),))


@pytest.mark.parametrize("name", ["shared graph", "blocks for each example", "traced top-k"])
def test_jit_splits_the_three_steps(name):
    make, spec, finish = PATTERNS[name]

    def attend(q, k, v, x):
        pattern = finish(x)
        return jsa.spmm(jsa.softmax(jsa.sddmm(q, k, pattern), pattern), v, pattern)

    arrays = normal(0, (B, N, T, 8)), normal(1, (B, 1, T, 8)), normal(2, (N, T, 8))
    specs = (BOTH, BY_EXAMPLE, BY_HEAD), spec
    assert_splits(with_gradients(attend), specs, (arrays, make()))


def test_jit_splits_packed_products():
    def multiply(x, nonzeros, packed):
        return jsa.packed_matmul(x, packed.with_nonzeros(nonzeros))

    x, packed = normal(0, (B, N, 3, 70)), jsa.pack(jsa.prune(normal(1, (B, N, 9, 70)), 0.5))
    operands = (x, packed.nonzeros), packed
    assert_splits(with_gradients(multiply), ((BOTH, BOTH), BOTH), operands)
    one = jsa.pack(normal(1, (9, 70)))
    assert_splits(jsa.packed_matmul, (BY_EXAMPLE, P()), (x[:, 0], one), shards=2)


@pytest.mark.parametrize("spec", [P(None, "x"), P("x", "y"), P(("x", "y")), P(None, None, "x")])
def test_any_automatic_split_gives_the_right_numbers(spec):
    """Split tokens are gathered, and neither 6 examples nor 3 key heads split evenly."""
    mesh = mesh_of("auto")

    def attend(q, k, v, bias, constrain=as_given):
        return jsa.attention(*constrain((q, k, v)), WINDOW, bias=bias)

    arrays = *inputs((6,), 6, 3), normal(0, (T, T))
    constrain = partial(jax.lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, spec))
    split = jax.jit(with_gradients(partial(attend, constrain=constrain)))
    assert_close(split(place(mesh, P(), arrays)), jax.jit(with_gradients(attend))(arrays))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_heads_that_do_not_split_along_their_groups(kind):
    attend, arrays = (
        jax.jit(with_gradients(partial(jsa.attention, pattern=WINDOW))),
        inputs((), 12, 3),
    )
    placed = place(mesh_of(kind), (P(None, ("x", "y")), P(), P()), arrays)
    assert_close(attend(placed), attend(arrays))


def test_explicitly_split_tokens_are_refused():
    with pytest.raises(ValueError, match=r"query has its tokens split.*sequence_parallel"):
        jsa.attention(*place(mesh_of("explicit"), P(None, "x"), inputs()))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_outside_jit_and_under_set_mesh(kind):
    attend, mesh = with_gradients(partial(jsa.attention, pattern=WINDOW)), mesh_of(kind)
    expected = attend(inputs())
    assert_close(attend(place(mesh, DENSE, inputs())), expected)
    with jax.default_device(None), jax.set_mesh(mesh):
        results = jax.jit(attend)(place(mesh, DENSE, inputs()))
    assert_close(results, expected)
    assert math.prod(results[0].sharding.shard_shape(results[0].shape)) == results[0].size // 4


@pytest.mark.parametrize("backend", [None, "xla"])
def test_shard_map(backend):
    """With keys that the devices share, keywords, and lists that are transposed on the device."""

    def attend(q, k, v, chosen):
        options = {"key_mask": np.arange(T) % 7, "query_offset": 0, "backend": backend}
        listed = jsa.attention(q, k, v, TopKPattern(chosen, T), backend=backend)
        return listed + jsa.attention(q, k, v, WINDOW, **options)

    specs = (DENSE, BY_EXAMPLE, BY_EXAMPLE), BOTH
    operands = inputs(key_heads=1), random_indices(B, N, T, 3)
    expected = jax.jit(with_gradients(attend))(*operands)
    for kind, manual in itertools.product(["auto", "explicit"], [{"x", "y"}, {"x"}]):
        mesh = mesh_of(kind)
        own = (*specs[0], specs[1]) if "y" in manual else BY_EXAMPLE
        mapped = jax.shard_map(
            attend,
            mesh=mesh,
            in_specs=own,
            out_specs=own[0] if "y" in manual else own,
            axis_names=manual,
        )
        split = jax.jit(with_gradients(mapped)).lower(*place(mesh, specs, operands)).compile()
        assert_close(split(*place(mesh, specs, operands)), expected)
        # JAX 0.10 itself gathers inside a shard_map over only some of a mesh's Explicit axes.
        if jax.__version_info__ >= (0, 11) or (kind, manual) != ("explicit", {"x"}):
            assert gathered_floats(split.as_text()) == [], (kind, manual)


def test_pmap_keeps_dropouts_indices_local():
    def attend(q, k, v, pattern):
        dropout = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)}
        weights = jsa.softmax(jsa.sddmm(q[:, 0], k[:, 0], pattern), pattern)
        stepwise = jsa.spmm(weights, v[:, 0], pattern)
        return jsa.attention(q, k, v, pattern, **dropout) + stepwise[:, None]

    operands = inputs(), CSRPattern.from_dense(coin_flips(0, (B, T, T), 0.02))
    mapped = jax.pmap(with_gradients(attend), devices=jax.devices("cpu")[:B])
    assert_close(mapped(*operands), jax.jit(jax.vmap(with_gradients(attend)))(*operands))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_one_device_runs_the_calls_that_are_made_for_four(kernels, monkeypatch, dtype):
    """The only way to run their layouts, copies and scratch memory on a machine with one GPU."""

    def attend(q, k, v, bias, chosen):
        top_k = TopKPattern(chosen, T)
        scores = jsa.sddmm(q.swapaxes(1, 2), k[:, None, :, 0], top_k)
        long_cache = (jnp.tile(x, (1, 16, 1, 1)) for x in (k, v))
        return (
            jsa.attention(q, k, v, WINDOW)
            + jsa.attention(q, k, v, WINDOW, bias=bias)
            + jsa.attention(q, k, v, top_k)
            + jsa.spmm(jsa.softmax(scores, top_k), v[:, None, :, 0], top_k).swapaxes(1, 2)
            + jsa.attention(*jax.lax.stop_gradient((q[:, :1], *long_cache)))
        )

    def run():
        arrays = [x.astype(dtype) for x in (*inputs((8,)), normal(0, (N, T, T)))]
        with jax.default_device(jax.devices(kernels.platform)[0]):
            results = jax.jit(with_gradients(attend))(arrays, random_indices(8, 1, T, 9))
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(results)]

    with jax.default_matmul_precision("highest"):
        expected = run()
        monkeypatch.setattr(tree_primitive, "_automatic_devices", lambda _: 4)
        assert_close(run(), expected, 1e-5 if dtype == "float32" else 2e-2)


def test_threads_call_at_once_on_every_device():
    devices = jax.devices() * 8
    graph = jax.device_get(CSRPattern.from_dense(coin_flips(0, (T, T), 0.01)))

    @jax.jit
    @with_gradients
    def attend(q, k, v):
        return sum(jsa.attention(q, k, v, x, precision="highest") for x in (WINDOW, graph))

    def run(number):
        arrays = jax.device_put([x * (1 + number % 3) / 3 for x in inputs()], devices[number])
        results = attend(arrays)
        assert results[0].devices() == {devices[number]}
        return jax.device_get(results)

    expected = [run(number) for number in range(3)]
    with ThreadPoolExecutor(8) as pool:
        for number, results in enumerate(pool.map(run, range(len(devices)))):
            assert_close(results, expected[number % 3])


def test_devices_add_up_a_narrow_bias_gradient_before_it_is_rounded():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    *inputs, d_out, _ = make_inputs("float32", 20, 30, batch=(2,), D=8)
    inputs, d_out = jax.device_put((inputs, d_out), jax.NamedSharding(mesh, P("x")))

    @jax.jit
    def gradient(inputs, d_out, bias):
        return jax.vjp(lambda x: jsa.attention(*inputs, bias=x), bias)[1](d_out)[0]

    narrow, wide = (gradient(inputs, d_out, np.zeros((20, 30), x)) for x in (jnp.bfloat16, "f4"))
    np.testing.assert_array_equal(narrow, wide.astype(jnp.bfloat16))
