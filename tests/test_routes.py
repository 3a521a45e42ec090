"""Every keyword, on every route: the results are right, and the route stays."""

import tempfile
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import BACKENDS, DEFAULT_KERNELS
from oracle import assert_near, coin_flips, make_inputs, normal, plain_results, pooled, results_of

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

STRIDED = masks.window(7, 7) | masks.strided(10)
GLOBAL = masks.window(60, 60) | masks.blocks(np.eye(1, 44) + np.eye(44, 1, -43), 128)


def saved_and_loaded(pattern):
    with tempfile.TemporaryDirectory() as folder:
        jsa.save(f"{folder}/pattern.npz", pattern)
        return jsa.load(f"{folder}/pattern.npz")


def stored_blocks(block, shape=(1100, 1250), mask=None):
    layout = coin_flips(0, (2, *(-(-n // block) for n in shape)), 0.08)
    return BlockPattern.from_layout(layout, block, shape=shape, mask=mask)


def listed_blocks(block, shape, each, first=None):
    lines, others = (-(-n // side) for n, side in zip(shape, block, strict=True))
    lists = np.random.default_rng(0).integers(-1, others, (2, 1, lines, each))
    if first is not None:
        lists[..., 0] = first
    return BlockPattern.from_indices(lists, block, shape, dynamic=True)


def top_k():
    return TopKPattern(np.random.default_rng(0).integers(-1, 900, (70, 75)), 900, dynamic=True)


def route(on_hopper, build, T, S, dtype="bfloat16", offset=None, on_cpu=None, size=None, **sizes):
    """`on_cpu` is the way there, for the routes that a CPU has too. `size` is a `value_size`."""
    given = {} if offset is None else {"query_offset": np.array(offset)}
    if size:
        given, sizes = given | {"value_size": size}, sizes | {"Dv": size}
    return on_hopper, on_cpu, cache(build), {"dtype": dtype, "T": T, "S": S, "D": 32} | sizes, given


WINDOW = partial(masks.window, 140, 150)
ROUTES = {
    "tiles": route("tiles, wgmma", WINDOW, 300, 333, on_cpu="tiles"),
    "float32 tiles": route("tiles, general_wgmma", WINDOW, 300, 333, "float32", D=72, K=1),
    "short": route("tiles, short", partial(masks.window, 20, 45), 49, 61),
    "short, at an offset": route(
        "tiles, short", WINDOW, 64, 57, "float16", offset=[-9, 30], D=40, Dv=64, N=6, K=2
    ),
    "an offset": route("tiles, wgmma", WINDOW, 200, 700, offset=[-37, 512], on_cpu="tiles"),
    "traced blocks": route(
        "tiles, wgmma", partial(listed_blocks, (64, 64), (300, 333), 5), 300, 333, D=184, Dv=128
    ),
    "traced blocks at an offset": route(
        "tiles, wgmma",
        partial(listed_blocks, (32, 32), (500, 333), 9),
        200,
        333,
        offset=[5, 330],
        on_cpu="tiles",
    ),
    "decoding": route(
        "tiles, GQA packing, split-K, wgmma",
        masks.causal,
        3,
        2200,
        offset=[2190, 900],
        on_cpu="tiles",
        N=4,
        K=2,
    ),
    "reordered": route(
        "reordered tiles, wgmma", lambda: STRIDED, 1280, 1280, on_cpu="reordered tiles", N=1
    ),
    "reordered, 128": route(
        "reordered tiles, wgmma", lambda: STRIDED, 1270, 1280, "float16", D=128, N=4, K=2
    ),
    "reordered, 256": route("reordered tiles, wgmma", lambda: STRIDED, 1280, 1280, D=256, Dv=200),
    "reordered, wide": route(
        "reordered tiles, general",
        lambda: masks.window(127, 127) | masks.strided(8),
        3072,
        3072,
        "float32",
        D=136,
        N=1,
    ),
    "reordered at an offset": route(
        "reordered tiles, wgmma", lambda: STRIDED, 1250, 1280, offset=[30, -9], N=1
    ),
    "some keys": route(
        "reordered tiles, wgmma",
        lambda: masks.global_tokens(np.flatnonzero(coin_flips(5, 1500, 0.08))) & masks.causal(),
        1500,
        1500,
        D=72,
    ),
    "an image": route(
        "reordered tiles, wgmma",
        partial(masks.neighborhood, (30, 130), (8, 2), start=3),
        3903,
        3903,
        N=1,
        D=64,
    ),
    "a video": route(
        "reordered tiles, wgmma",
        partial(masks.neighborhood, (3, 21, 43), (1, 3, 2)),
        2709,
        2709,
        N=1,
        D=128,
    ),
    "saved and loaded": route(
        "reordered tiles, wgmma",
        lambda: saved_and_loaded(BlockPattern.from_mask(STRIDED, (1280, 1280))),
        1280,
        1280,
        D=96,
    ),
    "long rows": route("tiles with long rows split, wgmma", lambda: GLOBAL, 5600, 5600, N=1),
    "blocks of 64": route("gathered blocks, wgmma", partial(stored_blocks, 64), 1100, 1250, D=64),
    "blocks of 32": route(
        "gathered blocks, mma32",
        partial(stored_blocks, 32, mask=masks.window(900, 700)),
        1100,
        1250,
    ),
    "blocks of 16": route("gathered blocks, mma16", partial(stored_blocks, 16), 1100, 1250, D=128),
    "blocks of 8": route(
        "gathered blocks, mma16", partial(listed_blocks, (8, 8), (300, 1000), 5), 300, 1000, K=1
    ),
    "each query's blocks": route(
        "gathered blocks, wgmma",
        partial(listed_blocks, (1, 32), (100, 1000), 3),
        100,
        1000,
        N=40,
        K=1,
    ),
    "each query's pairs of keys": route(
        "gathered blocks, mma16",
        partial(listed_blocks, (1, 2), (100, 999), 30),
        100,
        999,
        N=16,
        K=1,
    ),
    "shared top-k": route("gathered blocks, mma16", top_k, 70, 900, N=12, K=1),
    "top-k of 32 heads": route(
        "gathered blocks, mma32", top_k, 70, 900, "float16", N=48, K=2, D=72
    ),
    "top-k of 64 heads": route("gathered blocks, wgmma", top_k, 70, 900, N=40, K=1, D=128),
    "latent top-k": route("gathered blocks, latent", top_k, 70, 900, N=72, K=1, D=576, size=512),
    "latent blocks": route(
        "gathered blocks, latent",
        partial(listed_blocks, (8, 16), (100, 999), 5),
        100,
        999,
        "float16",
        N=6,
        K=2,
        D=300,
        size=270,
    ),
    "one head's blocks": route(
        "gathered queries, wgmma", partial(listed_blocks, (1, 128), (300, 5000), 5), 300, 5000, D=72
    ),
    "three heads' blocks": route(
        "gathered queries, wgmma",
        partial(listed_blocks, (1, 32), (333, 2010), 3, 0),
        333,
        2010,
        "float16",
        N=6,
        K=2,
        D=200,
    ),
    "a block that all keep": route(
        "gathered blocks, mma16",
        partial(listed_blocks, (1, 64), (700, 999), 2, 0),
        700,
        999,
        N=32,
        K=2,
    ),
    "rows": route(
        "rows, rows",
        lambda: CSRPattern.from_dense(coin_flips(0, (300, 333), 0.015)),
        300,
        333,
        on_cpu="rows",
    ),
}


def key_mask(heads, T, S):
    return {"key_mask": np.stack([np.arange(S) < 0.7 * S, coin_flips(1, S, 0.8)])}


def segment_ids(heads, T, S):
    ids = (np.stack([np.arange(n) * 3 // n, np.arange(n) % 3]) for n in (T, S))
    return {"segment_ids": tuple(ids)}


def key_range(heads, T, S):
    starts = np.stack([np.arange(T) * S // T // 200 * 200, np.arange(T) * 37 % S - S // 2])
    return {"key_range": (starts, starts + np.array([[S // 3], [S * 3 // 4]]))}


def mask(heads, T, S):
    below = np.arange(S) * T < np.arange(1, T + 1)[:, None] * S
    return {"mask": np.stack([below, coin_flips(2, (T, S), 0.8)])[:, None]}


def mask_by_head(heads, T, S):
    return {"mask": coin_flips(3, (1, heads, T, S), 0.7)}


def mask_by_key(heads, T, S):
    return {"mask": coin_flips(4, (2, heads, 1, S), 0.7)}


def is_causal(heads, T, S):
    return {"is_causal": True}


def mask_mod(heads, T, S):
    ids = jnp.asarray(segment_ids(heads, T, S)["segment_ids"][1])
    return {"mask_mod": lambda b, h, i, j: (ids[b, i % S] == ids[b, j]) | (abs(i - j) < 9 + 70 * h)}


def scores(heads, T, S):
    return {
        "scale": jnp.float32(0.2),
        "softcap": 4.0,
        "bias": np.where(coin_flips(5, (2, 1, T, S), 0.9), normal(0, (T, S)), -np.inf),
        "alibi_slopes": np.linspace(0.002, 0.01, heads, dtype=np.float32),
        "dropout_rate": 0.1,
        "dropout_rng": jax.random.key(0),
    }


def all_of_them(*sizes):
    return (
        key_mask(*sizes)
        | segment_ids(*sizes)
        | key_range(*sizes)
        | mask(*sizes)
        | {"sinks": normal(0, sizes[0])}
    )


KEYWORDS = key_mask, segment_ids, key_range, mask, mask_by_head, mask_by_key, mask_mod
KEYWORDS += is_causal, all_of_them, scores


def case(name, keyword=None):
    _, _, build, sizes, given = ROUTES[name]
    inputs = make_inputs(**sizes, batch=(2,))
    if "value_size" in given:
        inputs[2] = None
    more = keyword(inputs[0].shape[-2], sizes["T"], sizes["S"]) if keyword else {}
    return inputs, build(), given | more


def in_dtype(arrays, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), arrays)


def spoil_excluded_keys(inputs, keywords):
    for x in jax.tree.leaves(inputs[1:3]):
        x[~keywords["key_mask"]] = np.nan


def on_this_machine(backends):
    """Each backend with the routes that it has."""
    pairs = [
        (x, name) for x in backends for name in ROUTES if x.startswith("cuda") or ROUTES[name][1]
    ]
    return [(x, name) for x, name in pairs if x != "xla"]


@pytest.mark.parametrize("keyword", KEYWORDS)
@pytest.mark.parametrize(("backend", "name"), on_this_machine(BACKENDS), indirect=["backend"])
def test_a_keyword_keeps_the_route(backend, name, keyword):
    on_hopper, on_cpu, _, sizes, given = ROUTES[name]
    inputs, pattern, keywords = case(name, keyword)
    device = jax.devices(backend.platform)[0]
    plain, report = (
        jsa.explain(*inputs[:3], pattern, device=device, **x) for x in (given, keywords)
    )
    if backend.environment.get("JSA_CUDA_KERNELS") == "mma" and "latent" in on_hopper:
        pytest.skip("without Hopper's kernels, this is the route by rows")
    assert plain.route.startswith(on_cpu if backend.platform == "cpu" else on_hopper.split(",")[0])
    if keyword is not is_causal:  # which goes into a mask's plan
        assert (report.route, report.backward_route) == (plain.route, plain.backward_route)

    expected = plain_results(in_dtype(inputs, np.float32), pattern, **keywords)
    if "key_mask" in keywords:
        spoil_excluded_keys(inputs, keywords)
    assert_near(
        results_of(jsa.attention, inputs, pattern, precision="highest", **keywords),
        expected,
        sizes["dtype"],
    )


@pytest.mark.parametrize("name", ROUTES)
def test_the_routes_on_a_gpu_that_is_not_there(name):
    inputs, pattern, keywords = case(name, lambda *x: all_of_them(*x) | scores(*x) | mask_mod(*x))
    keywords["score_mod"] = lambda s, b, h, i, j: s * i
    explain = partial(jsa.explain, *inputs[:3], pattern)
    for device in ("sm_80", "sm_90"):
        plain, report = (explain(device=device, **x) for x in (ROUTES[name][-1], keywords))
        assert (report.route, report.backward_route) == (plain.route, plain.backward_route)
        assert (
            not {"wgmma", "general_wgmma", "latent"} & {*report.route.split()} or device == "sm_90"
        )
    assert report.route == ROUTES[name][0]


@pytest.mark.parametrize(
    ("kernels", "name"), on_this_machine(DEFAULT_KERNELS), indirect=["kernels"]
)
def test_the_derivatives_of_every_kind_of_table(kernels, name):
    inputs, pattern, keywords = case(name, key_mask)
    (T, heads), S = inputs[0].shape[1:3], inputs[1].shape[1]
    shapes = {"head": heads, "query": (2, T), "key": (heads, S), "distance": T + S, "pair": (5, 7)}
    tables = {name: normal(n, shape) / 2 for n, (name, shape) in enumerate(shapes.items())}
    if not isinstance(pattern, masks.Mask):
        tables["stored"] = normal(
            9, jax.eval_shape(pattern.coords)[0].shape[len(pattern.batch_shape) :]
        )

    def run(attention, dtype, **more):
        def attend(arrays, x):
            def score_mod(s, b, h, i, j):
                by_pair = x["distance"][(i - j) % (T + S)] + x["pair"][i % 5, j % 7]
                return s * (1 + x["head"][h] / 2) + x["query"][b, i % T] * x["key"][h, j] + by_pair

            given = keywords | more | {"score_mod": score_mod, "sparse_bias": x.get("stored")}
            return attention(*arrays, pattern, precision="highest", **given)

        @jax.jit
        def both(d_out, *x):
            tangents = jax.jvp(attend, x, x) if kernels.platform == "gpu" else attend(*x)
            return tangents, jax.vjp(attend, *x)[1](d_out)

        return both(inputs[3].astype(dtype), in_dtype(inputs[:3], dtype), tables)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(jsa.reference.attention, np.float32)
    spoil_excluded_keys(inputs, keywords)
    for reproducible in (False, True)[: 1 + (kernels.platform == "gpu")]:
        results = run(jsa.attention, inputs[0].dtype, reproducible=reproducible)
        assert_near(results, expected, str(inputs[0].dtype))


@pytest.mark.parametrize("kind", ["shared", "for each example", "indexed by example"])
def test_a_bias_of_many_short_sequences(kernels, kind):
    """A GPU's thread block takes several of them, and must add up only what goes to one entry."""
    *inputs, d_out, _ = make_inputs("bfloat16", 13, 20, batch=(1201,), N=3, D=8)
    bias = normal(5, (1201 if kind == "for each example" else 1, 3, 13, 20))
    shifts = jnp.arange(1201) % 7

    def run(attention, dtype):
        def attend(arrays, bias):
            def score_mod(s, b, h, i, j):
                return s + bias[0, h, i, (j + shifts[b]) % 20]

            given = {"score_mod": score_mod} if kind == "indexed by example" else {"bias": bias}
            return attention(*in_dtype(arrays, dtype), precision="highest", **given)

        return jax.jit(lambda *x: jax.vjp(attend, *x)[1](d_out.astype(dtype)))(inputs, bias)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(jsa.reference.attention, np.float32)
    assert_near(run(jsa.attention, inputs[0].dtype), expected, "bfloat16")


@pytest.mark.parametrize(
    ("kernels", "name"),
    [x for x in on_this_machine(DEFAULT_KERNELS) if "cuda" in x[0] and ROUTES[x[1]][3]["T"] < 1300],
    indirect=["kernels"],
)
def test_second_order_on_a_gpu(kernels, name):
    inputs, pattern, keywords = case(name, all_of_them)

    def run(attention, dtype):
        attend = lambda x: attention(*x, pattern, precision="highest", **keywords)  # noqa: E731
        gradient = lambda d_out, x: jax.vjp(attend, x)[1](d_out)  # noqa: E731
        x, along = in_dtype(inputs[:3], dtype), jax.tree.map(np.flip, in_dtype(clean, dtype))
        product = jax.jit(lambda d_out, x, along: jax.jvp(partial(gradient, d_out), (x,), (along,)))
        return product(inputs[3].astype(dtype), x, along)[1]

    clean = jax.tree.map(np.copy, inputs[:3])
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(jsa.reference.attention, np.float32)
    spoil_excluded_keys(inputs, keywords)
    assert_near(run(jsa.attention, inputs[0].dtype), expected, str(inputs[0].dtype))


@pytest.mark.parametrize(
    ("kernels", "name"), on_this_machine(DEFAULT_KERNELS), indirect=["kernels"]
)
def test_a_latent_value_and_the_largest_logit(kernels, name):
    (q, k, _, d_out, _), pattern, keywords = case(name, key_mask)
    size = k.shape[-1] * 5 // 8 - 1
    # The sinks are above every logit.
    keywords |= {"value_size": size, "sinks": np.full(q.shape[-2], 7.0), "return_max": True}

    def run(attention, dtype):
        def attend(q, k):
            return attention(q, k, None, pattern, precision="highest", **keywords)

        @jax.jit
        def both(d_out, *x):
            out, pull_back, largest = jax.vjp(attend, *x, has_aux=True)
            tangents = jax.jvp(attend, x, x) if kernels.platform == "gpu" else attend(*x)
            return largest, (out, pull_back(d_out), tangents)

        return both(*(x.astype(dtype) for x in (d_out[..., :size], q, k)))

    with jax.default_device(jax.devices("cpu")[0]):
        largest, expected = run(jsa.reference.attention, np.float32)
    results = run(jsa.attention, q.dtype)
    assert_near(results[0], largest, "float32")
    assert_near(results[1], expected, str(q.dtype))


@pytest.mark.parametrize(
    ("kernels", "name"), on_this_machine(DEFAULT_KERNELS), indirect=["kernels"]
)
def test_the_weights(kernels, name):
    (q, k, *_), pattern, keywords = case(name, key_mask)
    keywords.pop("value_size", None)
    keywords["precision"], pools = "highest", [(24, 40), (q.shape[1], 1)]

    def lse(bias):
        wide = [x.astype(np.float32) for x in (q, k, k)]
        return jsa.reference.attention(*wide, pattern, bias=bias, return_lse=True, **keywords)[1]

    @jax.jit
    def expected():
        zeros = jnp.zeros((2, q.shape[2], q.shape[1], k.shape[1]))
        weights = jax.grad(lambda x: lse(x).sum())(zeros)
        return [pooled(weights, pool) for pool in pools]

    results = [jsa.attention_weights(q, k, pattern, pool=pool, **keywords) for pool in pools]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_near(results, expected(), "float32")


@pytest.mark.parametrize("sum_heads", [False, True])
@pytest.mark.parametrize("name", ["shared top-k", "each query's blocks", "latent top-k"])
def test_the_weights_of_listed_keys(kernels, name, sum_heads):
    (q, k, *_), pattern, keywords = case(name, key_mask)
    weights = partial(
        jsa.attention_weights, pattern=pattern, sum_heads=sum_heads, key_mask=keywords["key_mask"]
    )
    with jax.default_device(jax.devices("cpu")[0]):
        expected = weights(*in_dtype((q, k), np.float32), backend="xla", precision="highest")
    assert_near(weights(q, k), expected, "float32")
