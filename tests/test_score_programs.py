"""`score_mod` and `mask_mod`, against the dense reference."""

import gc
import weakref
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs
from oracle import assert_near, coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import CSRPattern, masks

T, S = 140, 170
PATTERNS = [None, masks.window(90, 60), lambda: CSRPattern.from_dense(coin_flips(0, (T, S), 0.03))]


def derivatives(attend, moving, cotangent, with_tangent=True):
    """The result, its gradients, and its tangent along the inputs themselves."""
    out, pull_back = jax.vjp(attend, moving)
    tangent = jax.jvp(attend, (moving,), (moving,))[1] if with_tangent else None
    return out, pull_back(cotangent), tangent


def has_own_tangent(backend):
    """The CPU's is plain XLA's, which is slow to compile."""
    return backend.platform == "gpu" or backend.keyword == "xla"


def with_random_program(attention, seed, dtype, with_tangent):
    *inputs, d_out, d_lse = make_inputs(dtype, T, S, batch=(2,), N=2, K=1 + seed % 2, D=16)
    floats, others = random_programs.arrays_for(seed, 2, 2, T, S, np.promote_types(dtype, "f4"))
    pattern = PATTERNS[seed % 3]
    pattern = pattern if seed % 3 < 2 else jax.device_get(pattern())

    def attend(moving):
        keywords = random_programs.functions(seed, moving[1] | others)
        return attention(*moving[0], pattern, precision="highest", return_lse=True, **keywords)

    with jax.enable_x64(dtype == "float64"):
        return jax.device_get(
            jax.jit(partial(derivatives, attend, with_tangent=with_tangent))(
                (inputs, floats), (d_out, d_lse)
            )
        )


@cache
def expected_of(*arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return with_random_program(jsa.reference.attention, *arguments)


@pytest.mark.parametrize("seed", range(random_programs.COUNT))
def test_random_programs(backend, seed):
    dtype = "float64" if seed % 4 == 3 else "float32"
    arguments = seed, dtype, has_own_tangent(backend)
    assert_near(
        with_random_program(backend.attention, *arguments), expected_of(*arguments), "float32"
    )


def agree(backend, keywords_of, arrays, pattern=None, dtype="float32", **sizes):
    """Holds attention with `keywords_of(*arrays)` against the reference."""
    *inputs, d_out, _ = make_inputs(dtype, **{"T": T, "S": S, "batch": (2,), "D": 16} | sizes)

    def run(attention, moving, d_out):
        def attend(x):
            return attention(*x[0], pattern, precision="highest", **keywords_of(*x[1]))

        return jax.jit(partial(derivatives, attend, with_tangent=has_own_tangent(backend)))(
            moving, d_out
        )

    results = run(backend.attention, (inputs, arrays), d_out)
    with jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: x.astype(np.float32), ((inputs, arrays), d_out))
        assert_near(results, run(jsa.reference.attention, *wide), dtype)
    return results


def test_the_reference_gives_the_functions_what_the_manual_says():
    q, k, v, *_ = make_inputs("float32", 5, 7, batch=(2, 3), N=4, K=2, D=8)
    b, h, t, j = np.ogrid[:6, :4, :5, :7]
    offsets, bias = np.array([[0, 1, 2], [2, 0, -1]]), normal(0, (5, 7))
    i = t + offsets.reshape(6, 1, 1, 1)
    extra = (b * 0.1 + h * i - j * j * 0.2).reshape(2, 3, 4, 5, 7)
    kept = np.broadcast_to((i + j + b + h) % 3 != 0, (6, 4, 5, 7)).reshape(extra.shape)
    scale = 8**-0.5
    expected = jsa.reference.attention(q, k, v, scale=2 * scale, bias=2 * bias + extra, mask=kept)
    result = jsa.reference.attention(
        *(q, k, v),
        bias=bias,
        query_offset=offsets,
        score_mod=lambda s, b, h, i, j: 2 * s + (b * 0.1 + h * i - j * j * 0.2),
        mask_mod=lambda b, h, i, j: (i + j + b + h) % 3 != 0,
    )
    assert_near(result, expected, "float32")


def test_the_functions_come_after_every_keyword(lowering):
    def keywords(table, bias, slopes, sinks):
        return {
            "score_mod": lambda s, b, h, i, j: jnp.sin(s) * table[b, h, i % 7],
            "mask_mod": lambda b, h, i, j: (i + j + b) % 5 > 0,
            "bias": jnp.where(coin_flips(0, (T, S), 0.9), bias, -jnp.inf),
            "alibi_slopes": slopes,
            "sinks": sinks,
            "softcap": 3.0,
            "query_offset": np.array([30, -4]),
            "is_causal": True,
            "dropout_rate": 0.2,
            "dropout_rng": jax.random.key(0),
        }

    arrays = normal(0, (2, 2, 7)), normal(1, (T, S)), np.float32([0.01, 0.02]), normal(2, 2)
    agree(lowering, keywords, arrays)


def test_indices_that_are_negative_or_out_of_range_act_as_in_jax(lowering):
    table, (q, k, v, *_) = normal(0, 30), make_inputs("float32", T, S, D=16)
    i, j = np.ogrid[:T, :S]
    index = i - j * j % 200
    nearest = np.where(index < 0, index + 30, index).clip(0, 29)

    def by_function(table):
        return lowering.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: s + table[i - j * j % 200]
        )

    def by_bias(table):
        return jsa.reference.attention(q, k, v, bias=table[nearest])

    with jax.default_matmul_precision("highest"):
        results = (jax.jit(partial(derivatives, f))(table, q) for f in (by_function, by_bias))
        assert_near(*results, "float32")


@pytest.mark.parametrize("pattern", [masks.full(), masks.strided(60)], ids=["tiles", "rows"])
def test_what_dropped_pairs_give_reaches_nothing(lowering, pattern):
    """Each term is NaN, or has no finite derivative, on pairs that something drops."""
    used = np.arange(S) % 9 != 4

    def keywords(by_key, gate, rate):
        def score_mod(s, b, h, i, j):
            by_pair = s * jnp.sqrt(rate[h] * (i - j + s * s / 1e3 + 1))
            return (
                by_pair / 9
                + jnp.sqrt(by_key[j])
                + jnp.log(gate[j])
                + jnp.log(rate[h] * (i - j + 1))
            )

        return {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: j <= i, "key_mask": used}

    by_key = np.where(used, abs(normal(0, S)) + 1, np.arange(S) % 2 * -1).astype(np.float32)
    gate = np.where(np.arange(S) % 7 == 3, 0, 0.5).astype(np.float32)
    results = agree(lowering, keywords, (by_key, gate, np.float32([1, 2])), pattern)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_inputs_and_tables(kernels, dtype):
    def keywords(table, grid):
        def score_mod(s, b, h, i, j):
            return s + table[h, i - j] + grid[i % 5, j % 6] * jnp.bfloat16(0.5)

        return {"score_mod": score_mod}

    agree(
        kernels,
        keywords,
        (normal(0, (2, 400), dtype), normal(1, (5, 6), jnp.bfloat16)),
        dtype=dtype,
    )


def test_second_derivatives_keep_a_custom_rule(lowering):
    q, k, v, d_out, _ = make_inputs("float32", 40, 50, D=8)

    def product(attention):
        def loss(x):
            def score_mod(s, b, h, i, j):
                return random_programs.sharper(jnp.tanh(s), x[1][h, j]) + x[1][h, i - j] ** 2

            out = attention(x[0], k, v, is_causal=True, score_mod=score_mod, precision="highest")
            return (out * d_out).sum()

        point = q, normal(0, (2, 60))
        forward = jax.jvp(jax.grad(loss), (point,), (point,))[1]
        return forward, jax.vjp(jax.grad(loss), point)[1](point)

    expected = jax.jit(partial(product, jsa.reference.attention))()
    assert_near(jax.jit(partial(product, lowering.attention))(), expected, "float32")


def test_vmap_maps_a_closed_over_array_and_b_is_the_inner_calls(lowering):
    q, k, v, *_ = make_inputs("float32", 40, 50, batch=(3, 2), D=8)

    def mapped(attention, tables):
        def one(q, k, v, table):
            return attention(
                *(q, k, v),
                score_mod=lambda s, b, h, i, j: s * table[b, (i * j) % 11],
                mask_mod=lambda b, h, i, j: table[b, j % 11] > -1,
                precision="highest",
            )

        return jax.vmap(one)(q, k, v, tables)

    results = (
        jax.jit(partial(derivatives, partial(mapped, f)))(normal(0, (3, 2, 11)), q)
        for f in (lowering.attention, jsa.reference.attention)
    )
    assert_near(*results, "float32")


def by_example(weights, ids):
    return {
        "score_mod": lambda s, b, h, i, j: (
            s * weights[b, h, j] + weights[b, 0, (i * j) % S] + b - h * i / 50
        ),
        "mask_mod": lambda b, h, i, j: ids[b, i] >= ids[b, j],
    }


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("split", ["batch and heads", "tokens"])
def test_b_h_i_and_j_are_the_users_however_devices_split_the_call(on_the_cpu, kind, split):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    *inputs, d_out, _ = make_inputs("float32", 260, batch=(2,), N=4, K=2, D=8)
    weights, ids = normal(0, (2, 4, 260)), np.int32(coin_flips(0, (2, 260)))
    attention, spec = jsa.attention, jax.P("x", None, "y")
    if split == "tokens":
        attention, spec = (
            partial(jsa.sequence_parallel_attention, mesh=mesh, axis="y"),
            jax.P("x", "y"),
        )

    def run(attention, moving, d_out, ids):
        def attend(x):
            return attention(*x[0], masks.causal(), **by_example(x[1], ids))

        return derivatives(attend, moving, d_out, kind == jax.sharding.AxisType.Explicit)

    expected = jax.jit(partial(run, jsa.reference.attention))((inputs, weights), d_out, ids)
    inputs, d_out = jax.device_put((inputs, d_out), jax.NamedSharding(mesh, spec))
    # Before 0.11, JAX itself refuses to index an Explicit axis that is split.
    is_split = kind == jax.sharding.AxisType.Auto or jax.__version_info__ >= (0, 11)
    spec = jax.P("x" if is_split else None)
    weights, ids = jax.device_put((weights, ids), jax.NamedSharding(mesh, spec))
    assert_near(
        jax.jit(partial(run, attention))((inputs, weights), d_out, ids), expected, "float32"
    )


def test_under_shard_map_b_is_the_inner_calls(on_the_cpu):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    q, k, v, *_ = make_inputs("float32", 40, batch=(4,), D=8)

    def attend(attention, q, k, v, own, shared):
        def score_mod(s, b, h, i, j):
            return jax.nn.softplus(s * own[b, j]) + shared[h, i - j]

        return attention(q, k, v, score_mod=score_mod)

    specs = (jax.P("x"),) * 4 + (jax.P(),)
    split = jax.shard_map(
        partial(attend, jsa.attention), mesh=mesh, in_specs=specs, out_specs=specs[0]
    )
    results = (
        jax.jit(partial(derivatives, lambda x, f=f: f(q, k, v, *x)))(
            (normal(0, (4, 40)), normal(1, (2, 80))), q
        )
        for f in (split, partial(attend, jsa.reference.attention))
    )
    assert_near(*results, "float32")


def test_lists_that_queries_share_take_functions_in_every_chunk(kernels, monkeypatch):
    monkeypatch.setattr("jax_sparse_attn._frontend.in_chunks.ENTRIES_AT_ONCE", 500)
    rng = np.random.default_rng(0)
    pattern = jsa.TopKPattern(rng.integers(S, size=(3, 90)), S, groups=rng.integers(3, size=T))
    ids = jnp.asarray(coin_flips(0, (2, S)), np.int32)
    agree(kernels, partial(by_example, ids=ids), (normal(0, (2, 2, S)),), pattern)


@pytest.mark.parametrize("pattern", [masks.causal(), masks.strided(60)], ids=["tiles", "rows"])
def test_reproducible_covers_what_a_function_closes_over(kernels, pattern):
    def keywords(table, grid, by_token):
        def score_mod(s, b, h, i, j):
            return s * by_token[i] + table[(i - j) // 9] * by_token[j] + grid[i % 3, j % 7]

        return {"score_mod": score_mod, "reproducible": True}

    arrays = normal(0, 40), normal(1, (3, 7)), normal(2, 300)
    sizes = {"T": 300, "S": 300, "batch": (3,), "N": 5}
    first = agree(kernels, keywords, arrays, pattern, **sizes)[1]
    *inputs, d_out, _ = make_inputs("float32", D=16, **sizes)

    @jax.jit
    def gradients(moving):
        def attend(x):
            return kernels.attention(*x[0], pattern, precision="highest", **keywords(*x[1]))

        return jax.vjp(attend, moving)[1](d_out)

    runs = [gradients((inputs, arrays)) for _ in range(6)]
    assert_near(runs[0], first, "float32")
    for run in runs[1:]:
        jax.tree.map(np.testing.assert_array_equal, run, runs[0])


def test_an_equal_function_compiles_nothing_and_holds_no_array(kernels):
    q, compiled = jnp.asarray(normal(0, (30, 2, 8))), []

    def call(table):
        keywords = {
            "score_mod": lambda s, b, h, i, j: jax.nn.relu(s) + table[h, i - j] * 2,
            "mask_mod": lambda b, h, i, j: table[0, j] < 1,
        }
        return jsa.attention(q, q, q, **keywords), partial(
            jsa.reference.attention, q, q, q, **keywords
        )

    first, second = (jnp.asarray(normal(seed, (2, 60))) for seed in (0, 1))
    call(first)

    def listen(event, *_, **__):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    result, reference = call(second)
    count = len(compiled)
    with jax.default_matmul_precision("highest"):
        assert_near(result, reference(), "bfloat16")
    jax.monitoring.unregister_event_duration_listener(listen)
    assert count == 0 < len(compiled)
    held = weakref.ref(first)
    del first
    gc.collect()
    assert held() is None


def test_a_function_is_traced_anew_when_what_it_reads_has_changed():
    q, settings = normal(0, (9, 1, 8)), {"factor": 1.0}

    def score_mod(s, b, h, i, j):
        return s * settings["factor"]

    jsa.attention(q, q, q, score_mod=score_mod)
    settings["factor"] = 0.0
    result = jsa.attention(q, q, q, score_mod=score_mod)
    assert_near(result, np.broadcast_to(q.mean(axis=0), q.shape), "bfloat16")


def test_custom_rules_with_equal_values_stay_apart():
    q = normal(0, (9, 1, 8))

    def gradient(factor):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, dx: (x[0], factor * dx[0]))
        return jax.grad(lambda k: jsa.attention(q, k, q, score_mod=lambda s, *_: same(s))[0, 0, 0])(
            q
        )

    assert_near(gradient(3.0), 3 * gradient(1.0), "float32")


@pytest.mark.parametrize("backend", [None, "xla"])
def test_nothing_takes_memory_for_each_pair(backend):
    length = 16384

    def loss(q, table, x, ids):
        def score_mod(s, b, h, i, j):
            return s + table[h, (i - j) // 99] - ((x[i] - x[j]) ** 2).sum()

        keywords = {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: ids[i] == ids[j]}
        return jsa.attention(q, q, q, backend=backend, **keywords).sum()

    shapes = (length, 2, 8), (2, 400), (length, 3), (length,)
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = (jax.ShapeDtypeStruct(x, np.float32) for x in shapes)
        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length**2 * (1.5 if backend else 0.1)


WIDE = np.ones((5, 17), np.float32)
REFUSED = {
    "lgamma, at .*test_score_programs.py:\\d+.*outside the function": lambda s, b, h, i, j: (
        jax.lax.lgamma(s)
    ),
    "cond.*jnp.where": lambda s, b, h, i, j: jax.lax.cond(i > j, jnp.sin, jnp.cos, s),
    "reduce_sum on 17 numbers, of 16": lambda s, b, h, i, j: jnp.asarray(WIDE)[i].sum(),
    "NumPy.*jnp.asarray": lambda s, b, h, i, j: WIDE[i, j],
    "custom_vjp_call.*custom_jvp": lambda s, b, h, i, j: _with_custom_vjp(s),
    "to complex64": lambda s, b, h, i, j: i.astype(np.complex64).real,
    "must return a scalar, got shape \\(2,\\)": lambda s, b, h, i, j: jnp.stack([s, s]),
    "must return one scalar, got 0": lambda s, b, h, i, j: None,
    "got a bool.*mask_mod": lambda s, b, h, i, j: i > j,
    "function of \\(score, b, h, i, j\\)": lambda b, h, i, j: i,
    "must be a function": WIDE,
    "takes a function, not a mask": masks.causal(),
}
_with_custom_vjp = jax.custom_vjp(jnp.sin)
_with_custom_vjp.defvjp(lambda x: (x, None), lambda _, g: (g,))


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_raises_while_tracing(message):
    q = jax.ShapeDtypeStruct((5, 1, 8), np.float32)
    with pytest.raises((TypeError, ValueError), match=f"score_mod.*{message}"):
        jax.eval_shape(partial(jsa.attention, score_mod=REFUSED[message]), q, q, q)


def test_a_mask_mod_that_returns_floats_raises():
    q = normal(0, (5, 1, 8))
    with pytest.raises(TypeError, match="mask_mod must return a bool"):
        jsa.attention(q, q, q, mask_mod=lambda b, h, i, j: jnp.where(i > j, 0.0, -jnp.inf))
