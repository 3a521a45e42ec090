"""Small calls that reach every kernel, for the sanitizers; and leaks and deadlocks."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from oracle import assert_near, coin_flips, make_inputs, normal
from paged_calls import in_16_bits
from test_steps import in_three_steps

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

# Neither is a multiple of any tile.
T, S = 150, 333


def lists(*shape, count):
    return np.random.default_rng(0).integers(-1, count, shape)


def listed_blocks(height, width, each=2):
    chosen = lists(-(-T // height), each, count=-(-S // width))
    return BlockPattern.from_indices(chosen, (height, width), (T, S), dynamic=True)


def all_keywords():
    return {
        "key_mask": coin_flips(0, (1, S), 0.9),
        "segment_ids": (np.arange(T)[None] // 100, np.arange(S)[None] // 200),
        "softcap": 5.0,
        "alibi_slopes": np.float32([0.1, 0.01]),
        "dropout_rate": 0.1,
        "dropout_rng": jax.random.key(0),
        "reproducible": True,
    }


def masking(T=T, S=S):
    return {
        "key_mask": coin_flips(0, (1, S), 0.9),
        "segment_ids": (np.arange(T)[None] // 100, np.arange(S)[None] // 200),
        "key_range": (np.arange(T)[None] - 99, np.arange(T)[None] + S // 2),
        "mask": coin_flips(1, (T, S), 0.9),
    }


def functions(exact=False):
    return {"mask_mod": lambda b, h, i, j: (i + j) % 5 > 0, "reproducible": exact}


def with_tables(attention):
    """With a `score_mod` that reads a table of each kind. It is the key's, so it has a gradient."""

    def attend(query, key, value, **keywords):
        x = key[0, :, 0, 0].astype(np.float32) / 4

        def score_mod(s, b, h, i, j):
            return s * (1 + x[i]) + x[j] + x[(i - j) % S] + x[i * j % 7]

        return attention(query, key, value, score_mod=score_mod, **keywords)

    return attend


def large(heads=2):
    """Such a sink makes its head's rows read their statistics apart."""
    return {"sinks": np.float32([0] * (heads - 1) + [300])}


def shared_top_k():
    return TopKPattern(lists(T, 5, count=S), S, dynamic=True)


WINDOW = partial(masks.window, 40, 150)
MANY_HEADS = {"T": 130, "S": 140, "N": 55, "K": 5, "D": 8, "batch": (16,)}
SHORT = {"T": 49, "S": 61}
# In two parts each: with boxes of tokens, and without.
IN_BOXES = (
    (lambda: masks.window(7, 7) | masks.strided(10)),
    "bfloat16",
    {"T": 1270, "S": 1280, "N": 1, "D": 8},
)
SCATTERED = (
    (lambda: masks.causal() & masks.global_tokens(np.flatnonzero(coin_flips(2, 1270, 0.09)))),
    *IN_BOXES[1:],
)
BLOCKS_64 = partial(listed_blocks, 64, 64), "bfloat16", {"D": 72}
TOP_K = shared_top_k, "bfloat16", {"D": 8, "N": 9, "K": 1}
LATENT = partial(listed_blocks, 1, 32, 7), "bfloat16", {"D": 296, "Dv": 264, "N": 9, "K": 1}
ONE_BLOCK_EACH = (
    lambda: BlockPattern.from_indices(lists(T, 5, count=7), (1, 64), (T, 4000), dynamic=True),
    "bfloat16",
    {"S": 4000, "D": 40, "N": 3, "K": 1},
)
# By the backward route on Hopper and what else is special: a pattern, a dtype, sizes, and keywords.
CALLS = {
    "tiles, wgmma": (WINDOW, "bfloat16", {"D": 72}, dict),
    "tiles, wgmma: 192": (WINDOW, "float16", {"D": 192, "Dv": 128}, dict),
    "tiles, wgmma: keywords": (WINDOW, "bfloat16", {"D": 24}, all_keywords),
    "tiles, wgmma: an offset": (
        WINDOW,
        "bfloat16",
        {"D": 24},
        lambda: masking() | {"query_offset": 70},
    ),
    "tiles, wgmma: a bias": (
        WINDOW,
        "bfloat16",
        {"D": 24},
        lambda: {"bias": normal(0, (T, S), "bfloat16")},
    ),
    "tiles, wgmma: functions": (WINDOW, "bfloat16", {"D": 24}, functions),
    # These two make every ring of buffers go round.
    "tiles, wgmma: long lists": (masks.causal, "bfloat16", {"T": 1300, "S": 1300, "D": 8}, dict),
    "tiles, wgmma: many lists": (WINDOW, "bfloat16", {"N": 150, "D": 8}, dict),
    # At this size, forward mode's rings have a single stage.
    "tiles, wgmma: many lists, 256": (WINDOW, "bfloat16", {"N": 75, "D": 200}, dict),
    # The scheduler repeats a short block row's steps for further heads.
    "tiles, wgmma: many heads": (
        WINDOW,
        "bfloat16",
        MANY_HEADS,
        lambda: masking(130, 140) | {"sinks": np.linspace(-2, 2, 55, dtype=np.float32)},
    ),
    "tiles, wgmma: many heads, a program": (
        WINDOW,
        "bfloat16",
        MANY_HEADS,
        lambda: {"alibi_slopes": np.linspace(0, 0.1, 55, dtype=np.float32), "reproducible": True},
    ),
    "tiles, wgmma: large scores": (WINDOW, "bfloat16", {"D": 72}, large),
    "tiles, wgmma: blocks": (partial(listed_blocks, 32, 32, 15), "bfloat16", {"D": 40}, dict),
    "tiles, wgmma: 128": (WINDOW, "bfloat16", {"D": 104}, dict),
    "tiles, short": (WINDOW, "float16", SHORT | {"D": 40, "K": 1}, partial(masking, 49, 61)),
    # Here a thread block takes several examples, and carries the bias's gradient through them.
    "tiles, short: functions": (
        WINDOW,
        "bfloat16",
        SHORT | {"D": 8, "N": 3, "batch": (540,)},
        dict,
    ),
    "tiles, general_wgmma": (
        WINDOW,
        "float32",
        {"D": 9},
        lambda: {"bias": normal(0, (1, 1, T, S))},
    ),
    "tiles, general_wgmma: 128": (WINDOW, "float32", {"D": 72}, masking),
    "tiles, general": (WINDOW, "bfloat16", {"D": 264}, dict),
    "reordered tiles, wgmma": (*IN_BOXES, partial(masking, 1270, 1280)),
    # Its boxes lack rows and columns at every edge of the grid.
    "reordered tiles, wgmma: a grid": (
        partial(masks.neighborhood, (26, 85), (6, 2)),
        "bfloat16",
        {"T": 2210, "S": 2210, "N": 1, "D": 72, "batch": (2,)},
        dict,
    ),
    "reordered tiles, wgmma: no boxes": (*SCATTERED, lambda: {"alibi_slopes": np.float32([0.01])}),
    "gathered blocks, wgmma": (*BLOCKS_64, dict),
    "gathered blocks, wgmma: masking": (*BLOCKS_64, masking),
    "gathered blocks, wgmma: functions": (*BLOCKS_64, partial(functions, exact=True)),
    "gathered blocks, wgmma: large scores": (*BLOCKS_64, large),
    "gathered blocks, mma32": (partial(listed_blocks, 32, 32, 2), "bfloat16", {"D": 40}, dict),
    "gathered blocks, mma16": (partial(listed_blocks, 16, 16), "float16", {"D": 8}, dict),
    "gathered blocks, mma32 and mma16: pieces": (
        lambda: BlockPattern.from_indices(np.zeros((T, 1), int), (1, 16), (T, S), dynamic=True),
        "bfloat16",
        {"D": 8, "N": 32, "K": 1},
        dict,
    ),
    "gathered queries, wgmma": (*ONE_BLOCK_EACH, dict),
    "gathered queries, wgmma: masking": (
        *ONE_BLOCK_EACH,
        lambda: masking(S=4000) | large(3) | {"is_causal": True},
    ),
    "gathered blocks, mma16 and atomics": (*TOP_K, masking),
    "gathered blocks, mma16 and atomics: functions": (*TOP_K, functions),
    "gathered blocks, wgmma and atomics": (
        shared_top_k,
        "float16",
        {"D": 8, "N": 33, "K": 1},
        dict,
    ),
    "gathered blocks, mma16 and rows": (
        *TOP_K,
        lambda: masking() | large(9) | {"reproducible": True},
    ),
    "gathered blocks, mma16 and rows: functions": (*TOP_K, partial(functions, exact=True)),
    "gathered blocks, latent and atomics": (*LATENT, lambda: {"value_size": 264}),
    "gathered blocks, latent and atomics: masking": (
        *LATENT,
        lambda: masking() | large(9) | {"value_size": 264},
    ),
    # A GPU transposes these with a radix sort, and lists of fewer keys with a counting sort.
    "rows, rows: many keys": (
        lambda: TopKPattern(lists(1, 2, T, 5, count=4000), 4000, dynamic=True),
        "float32",
        {"S": 4000, "D": 9},
        dict,
    ),
    "rows, rows: a hub": (
        lambda: CSRPattern.from_coo(np.zeros(1500, int), lists(1500, count=S), (T, S)),
        "float32",
        {"D": 9},
        dict,
    ),
}


def on_the_host(function, *operands):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*jax.device_get(operands))


def derivatives(attention, with_tangent, inputs, pattern):
    attend = partial(attention, pattern=pattern)
    out, pull_back = jax.vjp(attend, *inputs[:3])
    return (
        out,
        pull_back(inputs[3]),
        jax.jvp(attend, inputs[:3], inputs[:3]) if with_tangent else (),
    )


@pytest.fixture
def compiled(backend):
    if backend.keyword:
        pytest.skip("plain XLA has no kernels of ours")
    return backend


@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_of_attention(compiled, name):
    pattern, dtype, sizes, options = CALLS[name]
    operands = make_inputs(dtype, **{"T": T, "S": S} | sizes)[:4], jax.device_get(pattern())
    with_tangent = compiled.platform == "gpu" and "gathered" not in name
    route, keywords = name.partition(":")[0], options()
    if "value_size" in keywords:
        operands[0][2] = None
    if compiled.environment.get("JSA_CUDA_KERNELS") == "mma":
        if "latent" in route:
            pytest.skip("only Hopper has these kernels")
        route = route.replace("general_wgmma", "general")
        route = route.replace("wgmma", "mma32" if "gathered" in route else "mma")
    assert (
        jsa.explain(*operands[0][:3], operands[1], device="sm_90", **keywords).backward_route
        == route
    )

    def run(attention):
        attention = with_tables(attention) if name.endswith("functions") else attention
        attend = lambda *x, **y: attention(*x, **y, precision="highest", **keywords)  # noqa: E731
        return partial(derivatives, attend, with_tangent)

    expected = on_the_host(run(jsa.reference.attention), *operands)
    assert_near(jax.jit(run(jsa.attention))(*operands), expected, dtype)


@pytest.mark.parametrize(
    "name",
    ["tiles, wgmma: an offset", "reordered tiles, wgmma", "gathered blocks, mma16 and atomics"],
)
def test_every_kernel_of_second_order(compiled, name):
    pattern, dtype, sizes, options = CALLS[name]
    *x, d_out = make_inputs(dtype, **{"T": T, "S": S} | sizes)[:4]
    pattern, keywords = jax.device_get(pattern()), options()

    def run(attention, x):
        def attend(x):
            edges = x[0][0, :, :5] if isinstance(pattern, TopKPattern) else None
            given = keywords | {"pattern": pattern, "edge_key": edges, "edge_value": edges}
            return with_tables(attention)(*x, **given)

        return jax.jvp(lambda y: jax.vjp(attend, y)[1](d_out), (x,), (x,))

    expected = on_the_host(partial(run, jsa.reference.attention), x)
    assert_near(jax.jit(partial(run, jsa.attention))(x), expected, dtype)


@pytest.mark.parametrize(("dtype", "heads"), [("bfloat16", 9), ("float32", 1)])
def test_every_kernel_of_selected_keys(compiled, dtype, heads):
    def layer(backend, q, latent):
        whole = (2 * q).round(), (2 * latent).round()  # so that every backend scores them alike
        chosen = jsa.select_keys(*whole, 7, scale=1.0, is_causal=True, backend=backend)
        pairs = BlockPattern.from_indices(chosen // 2, (1, 2), (T, S))
        union = pairs | masks.window(9)
        outputs = jsa.attention(
            q, latent, None, union, value_size=11, return_max=True, backend=backend
        )
        return chosen, outputs, jsa.attention_weights(q, latent, pairs, backend=backend)

    inputs = make_inputs(dtype, T, S, N=heads, K=1, D=20)[:2]
    chosen, *results = jax.jit(partial(layer, None))(*inputs)
    expected = on_the_host(partial(layer, "xla"), *inputs)
    np.testing.assert_array_equal(chosen, expected[0])
    assert_near(results, expected[1:], "bfloat16")


@pytest.mark.parametrize(
    ("kind", "stored", "sizes"),
    [
        ("mask", None, {"widths": (128, 128)}),
        ("blocks", "float8_e4m3fn", {"widths": (24, 24)}),
        ("mask", "int8", {"widths": (48, 112), "queries": 2, "is_ragged": False}),
        ("none", "int8", {"widths": (24, 136), "dtype": "float32"}),
        ("mask", None, {"widths": (296, 264), "is_latent": True}),
        ("top_k", "float8_e4m3fn", {"widths": (296, 264), "is_latent": True}),
    ],
)
def test_every_kernel_of_pages(compiled, kind, stored, sizes):
    sizes = {"group": 4, "queries": 20, "is_ragged": True} | sizes
    program = in_16_bits(kind, kind=kind, stored=[stored] * 2, names=["key_scale"], **sizes)
    x = program.call(1)
    assert not program.errors(x, program.compiled(None)(x), compiled)


@pytest.mark.parametrize(("dtype", "queries"), [("bfloat16", T), ("float32", 3)])
def test_every_kernel_of_split_keys(compiled, dtype, queries):
    inputs = make_inputs(dtype, queries, 2100, K=1, D=24)[:3]
    keywords = masking(queries, 2100) | {"query_offset": 1900, "pattern": masks.causal()}
    assert "split-K" in jsa.explain(*inputs, device="sm_90", **keywords).route
    ours, theirs = (
        partial(f, precision="highest", **keywords)
        for f in (jsa.attention, jsa.reference.attention)
    )
    assert_near(jax.jit(ours)(*inputs), on_the_host(theirs, *inputs), dtype)


@pytest.mark.parametrize("name", ["gathered blocks, mma16", "rows, rows: a hub"])
def test_every_kernel_of_the_steps(compiled, name):
    pattern, dtype, sizes, _ = CALLS[name]
    operands = make_inputs(dtype, T, S, **sizes)[:4], jax.device_get(pattern())
    expected = on_the_host(partial(derivatives, jsa.reference.attention, False), *operands)
    steps = partial(derivatives, partial(in_three_steps, backend=None), False)
    assert_near(jax.jit(steps)(*operands), expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "M", "quantize", "density"),
    [
        ("bfloat16", 1, None, 0.5),
        ("float16", 9, "int8", 0.5),
        ("float32", 3, None, 0.5),
        ("bfloat16", 3, None, 0.05),
        ("float16", 20, None, 0.9),
        ("bfloat16", 35, None, 0.5),
        ("bfloat16", 14, "int8", 0.05),
    ],
)
def test_every_kernel_of_packed_products(compiled, dtype, M, quantize, density):
    x = normal(0, (M, 4777), dtype)
    w = normal(1, (21, 4777), dtype) * coin_flips(0, (21, 4777), density)
    exact = x.astype(np.float32) @ w.astype(np.float32).T
    assert_near(jsa.packed_matmul(x, jsa.pack(w, quantize=quantize)), exact, dtype)


def test_calls_from_many_threads(compiled):
    """More than XLA's pool has, each with independent calls that the pool may run together."""
    arrays = make_inputs("bfloat16", 300, N=4, D=16)[:3]
    arrays = jax.device_put(arrays, jax.devices(compiled.platform)[0])
    attend = jax.jit(lambda *x: [jsa.attention(*x, masks.window(50 * n)) for n in range(1, 5)])
    expected = np.array(attend(*arrays))
    with ThreadPoolExecutor(32) as pool:
        for result in pool.map(lambda _: np.array(attend(*arrays)), range(96), timeout=300):
            assert result.tobytes() == expected.tobytes()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="it takes a GPU")
def test_threads_whose_calls_need_different_amounts_of_shared_memory():
    w = normal(1, (512, 4096), "bfloat16") * coin_flips(0, (512, 4096))
    product, packed = jax.jit(jsa.packed_matmul), jax.device_put(jsa.pack(w))
    xs = [jax.device_put(normal(0, (M, 4096), "bfloat16")) for M in (1, 8, 2, 7)]
    expected = [np.array(product(x, packed)) for x in xs]

    def repeat(i):
        results = [product(xs[i % 4], packed) for _ in range(2000)]
        return np.array_equal(jax.block_until_ready(results)[-1], expected[i % 4])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, range(8), timeout=300))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="it takes a GPU")
def test_ten_thousand_steps_leak_nothing_on_cuda():
    arrays, device = make_inputs("bfloat16", T, S)[:3], jax.devices()[0]
    patterns = WINDOW(), listed_blocks(32, 32), CALLS["rows, rows: a hub"][0]()

    def loss(arrays):
        return sum((jsa.attention(*arrays, pattern) ** 2).mean() for pattern in patterns)

    step = jax.jit(lambda x: jax.tree.map(lambda x, dx: x - dx, x, jax.grad(loss)(x)))

    def memory_after(steps):
        nonlocal arrays
        for _ in range(steps):
            arrays = jax.block_until_ready(step(arrays))
        gc.collect()
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return device.memory_stats()["bytes_in_use"], peak_kib

    before, after = memory_after(500), memory_after(10_000)
    assert after[0] <= before[0]
    assert after[1] - before[1] < 1024  # about 100 bytes a step
