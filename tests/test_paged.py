"""`paged_attention`. The random calls are in paged_calls.py."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_near, normal
from paged_calls import KEYWORDS, PagedProgram, in_16_bits

import jax_sparse_attn as jsa
from jax_sparse_attn import masks
from jax_sparse_attn._backends.paged_operands import PagedOptions, Queries
from jax_sparse_attn._backends.paged_schedule import work_items
from jax_sparse_attn._frontend.paged import _locate


def assert_right(backend, program, cases=4):
    run = program.compiled(backend.keyword)
    for x in map(program.call, range(cases)):
        assert not program.errors(x, run(x), backend), program


def small(B=3, T=2, N=4, K=2, D=8):
    table = np.random.default_rng(0).permutation(5 * B).reshape(B, 5)
    pages = (normal(seed, (5 * B, 4, K, D)) for seed in (1, 2))
    return [normal(0, (B, T, N, D)), *pages, table, np.array([20, 7, 2][:B], int)]


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("kind", ["none", "mask", "masks", "top_k", "blocks"])
def test_every_pattern(backend, kind, is_ragged):
    assert_right(
        backend, PagedProgram((kind, is_ragged), kind=kind, is_ragged=is_ragged, transform="jit")
    )


@pytest.mark.kernels_only
@pytest.mark.parametrize("stored", [None, "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("kind", ["none", "mask", "masks", "top_k", "blocks"])
def test_every_pattern_in_16_bits(backend, kind, stored):
    assert_right(backend, in_16_bits((kind, stored), kind=kind, stored=[stored] * 2), cases=2)


@pytest.mark.parametrize("stored", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize(
    ("kind", "dtype", "widths", "names"),
    [
        ("none", "bfloat16", (128, 128), []),
        ("mask", "float16", (48, 64), ["key_scale", "value_scale", "sinks"]),
        ("top_k", "bfloat16", (32, 112), KEYWORDS),
    ],
)
def test_a_few_rows_on_8_bit_pages(kernels, kind, dtype, widths, names, stored):
    sizes = {"widths": widths, "queries": 2, "group": 5, "is_ragged": False, "is_latent": False}
    program = in_16_bits(kind, kind=kind, dtype=dtype, stored=[stored] * 2, names=names, **sizes)
    assert_right(kernels, program, cases=2)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_8_bit_keys_beside_queries_outside_float16s_range(kernels, size):
    q, k, v, *rest = small(D=16)
    pages = [x.astype(jnp.float8_e4m3fn) for x in (k, v)]

    def attend(x):
        return jsa.paged_attention((q * x).astype("bfloat16"), *pages, *rest, scale=0.25 / x)

    assert_near(attend(size), attend(1.0), "bfloat16")


@pytest.mark.kernels_only
@pytest.mark.parametrize("stored", [None, "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("kind", ["mask", "top_k"])
def test_latent_pages(backend, kind, stored):
    names = KEYWORDS if kind == "top_k" else ["key_scale"]
    sizes = {"widths": (576, 512), "is_latent": True, "room": 600, "queries": 2}
    program = in_16_bits((kind, stored), kind=kind, stored=[stored] * 2, names=names, **sizes)
    assert_right(backend, program, cases=2)


def test_every_keyword_in_16_bits_under_vmap(kernels):
    assert_right(kernels, in_16_bits(0, names=KEYWORDS, transform="vmap", group=4), cases=2)


def test_a_function_with_rules_for_its_derivative(lowering):
    attend = partial(jsa.paged_attention, *small(), backend=lowering.keyword)
    np.testing.assert_array_equal(
        attend(score_mod=lambda s, *_: jax.nn.relu(jax.lax.stop_gradient(s))),
        attend(score_mod=lambda s, *_: jnp.maximum(s, 0)),
    )


@pytest.mark.parametrize("transform", ["jit", "vmap", "Auto", "Explicit"])
def test_every_keyword_at_once(lowering, transform):
    sizes = {"sequences": 3, "key_heads": 2, "group": 2, "is_ragged": True, "queries": 33}
    assert_right(lowering, PagedProgram(transform, names=KEYWORDS, transform=transform, **sizes))


def test_it_is_attention_over_the_gathered_pages(lowering):
    q, k, v, table, lengths = small()
    keywords = {
        "pattern": masks.window(5),
        "softcap": 2.0,
        "sinks": normal(3, 4),
        "return_lse": True,
        "precision": "highest",
    }
    gathered = (x[table].reshape(3, 20, 2, 8) for x in (k, v))
    expected = jsa.reference.attention(q, *gathered, query_offset=lengths - 2, **keywords)
    assert_near(
        jsa.paged_attention(q, k, v, table, lengths, backend=lowering.keyword, **keywords),
        expected,
        "float32",
    )


def test_a_key_that_only_earlier_queries_have_in_their_pattern_is_not_read(lowering):
    q, k = np.ones((2, 1, 4, 1, 1), np.float32)
    v = np.float32([5, np.nan, np.nan, np.nan]).reshape(k.shape)
    out = jsa.paged_attention(
        q, k, v, [[0]], [4], masks.global_tokens([0]), backend=lowering.keyword
    )
    np.testing.assert_array_equal(out, 5 * q)


@pytest.mark.parametrize("result", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_every_byte_is_converted_exactly(backend, dtype, result):
    pages = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).reshape(1, 1, 1, 256)
    one = np.ones((1, 1, 1, 8), jnp.dtype(result))
    out = jsa.paged_attention(
        one, one, pages, [[0]], [1], value_scale=0.5, precision="highest", backend=backend.keyword
    )
    np.testing.assert_array_equal(out.astype(np.float32), pages.astype(np.float32) / 2)


def test_new_tables_lengths_and_equal_functions_compile_nothing(kernels, caplog):
    q, k, v, table, lengths = small()

    def call(n):
        gains, counts = jnp.full(3, n, "float32"), np.array([n, 1, 0])
        return jsa.paged_attention(
            q[:, 0],
            k,
            v,
            np.roll(table, n),
            lengths - n,
            masks.window(9),
            query_lengths=counts,
            score_mod=lambda s, b, h, i, j: s * gains[b],
        )

    with jax.log_compiles():
        call(1)
        assert [x for x in caplog.messages if "ompil" in x]
        caplog.clear()
        call(2)
    assert not [x for x in caplog.messages if "ompil" in x]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_devices_keep_their_own_heads_pages(lowering, axis_type):
    if len(devices := jax.devices(lowering.platform)[:2]) < 2:
        pytest.skip("it takes two devices")
    mesh = jax.make_mesh(
        (2,), ("x",), (getattr(jax.sharding.AxisType, axis_type),), devices=devices
    )
    *dense, table, lengths = small()
    split = jax.device_put(dense, jax.NamedSharding(mesh, jax.P(None, None, "x")))
    attend = jax.jit(partial(jsa.paged_attention, backend=lowering.keyword))
    compiled = attend.lower(*split, table, lengths).compile()
    assert not re.search("all-gather|all-to-all|all-reduce", compiled.as_text())
    assert_near(compiled(*split, table, lengths), attend(*dense, table, lengths), "float32")


def test_each_device_serves_its_own_sequences_under_shard_map(lowering):
    devices = jax.devices(lowering.platform)[:2]
    mesh, one = jax.make_mesh((len(devices),), ("x",), devices=devices), small()
    attend = partial(jsa.paged_attention, softcap=2.0, sinks=np.ones(4), backend=lowering.keyword)
    each = [[np.roll(x, n, axis=0) for x in one] for n in range(len(devices))]
    joined = jax.device_put(
        [*map(np.concatenate, zip(*each, strict=True))], jax.NamedSharding(mesh, jax.P("x"))
    )
    with jax.numpy_dtype_promotion("strict"):
        out = jax.jit(jax.shard_map(attend, mesh=mesh, out_specs=jax.P("x")))(*joined)
        assert_near(out, np.concatenate([attend(*x) for x in each]), "float32")


def test_memory_follows_neither_the_pool_nor_sequences_times_tokens(kernels):
    def temporary_bytes(pages, sequences):
        def attend(q, k, scale, table, lengths, gains):
            return jsa.paged_attention(
                q,
                k,
                k,
                table,
                lengths,
                masks.window(99),
                query_lengths=lengths // 9,
                key_scale=scale,
                score_mod=lambda s, b, h, i, j: s * jnp.sin(gains[b, h] * i),
            )

        types = [
            ((1024, 4, 64), "bfloat16"),
            ((pages, 16, 2, 64), "int8"),
            ((pages, 16, 2), "float32"),
            ((sequences, 64), "int32"),
            ((sequences,), "int32"),
            ((sequences, 4), "float32"),
        ]
        compiled = jax.jit(attend).lower(*(jax.ShapeDtypeStruct(*x) for x in types)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**16, 4) < 1.2 * temporary_bytes(64, 4)
    if kernels.platform == "cpu":  # Plain XLA gathers a tile of keys for each sequence.
        assert temporary_bytes(64, 512) < 2 * temporary_bytes(64, 4)


@pytest.mark.parametrize(
    "empty", ["sequences", "queries", "heads", "pages", "table", "lists", "ragged"]
)
def test_empty_arrays(lowering, empty):
    q, k, v, table, lengths = small(
        B=3 * (empty not in ("sequences", "ragged")),
        T=2 * (empty != "queries"),
        N=4 * (empty != "heads"),
    )
    keywords = {"return_lse": True, "backend": lowering.keyword}
    if empty == "pages":
        k, v = k[:0], v[:0]
    elif empty == "table":
        table = table[:, :0]
    elif empty == "lists":
        keywords["pattern"] = jsa.TopKPattern(np.zeros((2, 0), int), 20)
    elif empty == "ragged":
        q, keywords["query_lengths"] = normal(0, (5, 4, 8)), lengths
    out, lse = jsa.paged_attention(q, k, v, table, lengths, **keywords)
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
    np.testing.assert_array_equal(lse, np.full(q.shape[:-1], -np.inf, np.float32), strict=True)


@pytest.mark.parametrize("height", [1, 4, 16])
def test_work_items_hold_every_query_and_none_is_too_tall(height):
    """The kernels write no other query. An empty last sequence looks much like the padding."""
    rng, tokens = np.random.default_rng(0), 50

    @jax.jit
    def sizes(lengths, counts):
        located = _locate(lengths, counts, (tokens,), 64)
        return work_items(PagedOptions(), height, 2, Queries(*located, located.position)).count

    for lengths, counts in rng.choice([0, 0, 1, 7, 16, 21, 40], (300, 2, 2)).astype(np.int32):
        found = np.asarray(sizes(lengths, counts))
        assert found.sum() == tokens, (lengths, counts)
        assert found.max() <= height, (lengths, counts)


def test_wide_integers_do_not_wrap_into_range(kernels):
    q, k, v, table, lengths = small()
    far, evicted = (np.where(np.arange(5) == 1, x, table) for x in (table + 2**32, -1))
    np.testing.assert_array_equal(
        *(jsa.paged_attention(q, k, v, x, lengths.astype(np.uint8)) for x in (far, evicted))
    )


def test_it_has_no_derivative():
    q, *rest = small()
    with pytest.raises(TypeError, match="call attention with query_offset"):
        jax.grad(lambda q: jsa.paged_attention(q, *rest).sum())(q)


def test_it_is_exported(kernels):
    arrays, attend = small(), jax.jit(jsa.paged_attention)
    exported = jax.export.export(
        attend, platforms=["cpu", "cuda"], disabled_checks=jsa.export_checks()
    )(*arrays)
    np.testing.assert_array_equal(
        jax.export.deserialize(exported.serialize()).call(*arrays), attend(*arrays)
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.ones((6, 4, 8))}, ValueError, "or with query_lengths"),
        ({"query_lengths": [2, 2, 2]}, ValueError, r"\[tokens, N, D\]"),
        ({"query": np.ones((2, 2, 4, 8))}, ValueError, "page_table must be"),
        ({"query": np.ones((3, 2, 3, 8))}, ValueError, "a multiple of the key heads"),
        ({"query": np.ones((3, 2, 4, 7))}, ValueError, "the same head size"),
        ({"query": np.ones((3, 2, 4, 8), np.int8)}, TypeError, "query must have a dtype"),
        ({"key_pages": np.ones((15, 4, 2, 8), np.float16)}, TypeError, "key_pages must have"),
        ({"value_pages": np.ones((15, 2, 4, 8))}, ValueError, "pages, page_size, K, Dv"),
        ({"value_pages": None}, TypeError, "value_size"),
        ({"value_pages": None, "value_size": 4, "value_scale": 2}, ValueError, "leave value_scale"),
        ({"page_table": np.full((3, 5), 0.5)}, (TypeError, ValueError), "page_table"),
        ({"lengths": 5}, ValueError, r"lengths must have shape \[B\] = \(3,\)"),
        ({"key_scale": np.ones(15)}, ValueError, r"\[pages, page_size, K\] = \(15, 4, 2\)"),
        ({"sinks": np.ones(3)}, ValueError, "sinks"),
        ({"score_mod": lambda s: s}, TypeError, "score_mod must be a function of"),
        ({"pattern": masks.per_head([masks.causal()] * 3)}, ValueError, "leading axes"),
        ({"pattern": lambda: jsa.CSRPattern.from_dense(np.eye(2))}, TypeError, "got CSRPattern"),
        ({"pattern": lambda: jsa.TopKPattern(np.ones((3, 1), int), 9)}, ValueError, "each of 2"),
        ({"pattern": lambda: jsa.TopKPattern(np.ones((2, 1), int), 21)}, ValueError, "the 20 keys"),
        ({"pattern": lambda: jsa.TopKPattern(np.ones((3, 2, 1), int), 9)}, ValueError, "all of"),
    ],
)
def test_bad_arguments(change, error, message):
    given = (
        dict(zip("query key_pages value_pages page_table lengths".split(), small(), strict=True))
        | change
    )
    if callable(given.get("pattern")):
        given["pattern"] = given["pattern"]()
    with pytest.raises(error, match=message):
        jsa.paged_attention(**given)
