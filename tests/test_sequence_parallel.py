"""Tokens split over four CPU devices: the results of one device, and the bytes that move."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from oracle import coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from benchmarks.programs import bytes_received, gathered_floats, instructions
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._frontend.memo import memo_of
from jax_sparse_attn._sequence import schedule, steps

T = 1024
TOKENS = P(None, "tokens")

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def line_of(devices, kind=AxisType.Auto):
    return jax.make_mesh((devices,), ("tokens",), (kind,), devices=jax.devices("cpu")[:devices])


def split_attention(mesh):
    return partial(jsa.sequence_parallel_attention, mesh=mesh, axis="tokens")


def inputs(queries=T, keys=None, heads=2, key_heads=1, dtype="float32"):
    return tuple(make_inputs(dtype, queries, keys, batch=(2,), N=heads, K=key_heads, D=8)[:3])


def loss_of(attention, pattern, **options):
    def loss(q, k, v, terms, **more):
        out, lse = attention(q, k, v, pattern, return_lse=True, **options, **terms, **more)
        total = jnp.sin(out.astype(lse.dtype)).sum() + jnp.cos(jnp.maximum(lse, -9)).sum()
        return total, (out, lse)

    return loss


def gradients(loss):
    return jax.grad(loss, (0, 1, 2, 3), has_aux=True)


def assert_close(results, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        atol = tolerance * np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, atol=atol, equal_nan=False)


def assert_as_on_one_device(
    pattern, arrays, mesh=None, spec=TOKENS, transform=gradients, backend=None, **options
):
    """Biases, slopes and sinks are differentiated too."""
    mesh, names = mesh or line_of(4), ("bias", "sparse_bias", "alibi_slopes", "sinks")
    terms = {name: options.pop(name) for name in names if name in options}
    # XLA would take long to fold constants.
    traced = {x: options.pop(x) for x in ("mask", "key_mask", "segment_ids") if x in options}
    placed = *jax.device_put(arrays, jax.NamedSharding(mesh, spec)), terms
    split = jax.jit(transform(loss_of(split_attention(mesh), pattern, backend=backend, **options)))
    compiled = split.lower(*placed, **traced).compile()
    # Both take second derivatives in plain XLA, but the dense one compiles much sooner.
    whole = jsa.reference.attention if transform is hessian_along_inputs else jsa.attention
    expected = jax.jit(transform(loss_of(whole, pattern, **options)))(*arrays, terms, **traced)
    assert_close(compiled(*placed, **traced), expected)
    # The gradient of a bias that is not split may be gathered. Tokens, whose heads hold 8, may not.
    gathered = gathered_floats(compiled.as_text())
    assert [x for x in gathered if not terms or x[1][-1] == 8] == []
    return compiled.as_text()


def entry_biases(pattern, *leading):
    return normal(7, leading + pattern._value_layout)


PATTERNS = {
    "none": lambda: None,
    "nothing": lambda: ~masks.full(),
    "no entries": lambda: CSRPattern.from_dense(np.zeros((T, T), bool)),
    "window and prefix": lambda: masks.window(150, 20) | masks.prefix(4),
    "for each head": lambda: masks.per_head([masks.window(9), masks.causal() & ~masks.window(600)]),
    "blocks for each example": lambda: BlockPattern.from_layout(
        coin_flips(0, (2, 1, 16, 16), 0.1), 64
    ),
    "wide blocks on rows": lambda: BlockPattern.from_layout(coin_flips(0, (T, 4), 0.002), (1, 256)),
    "unordered graph": lambda: CSRPattern.from_coo(
        *np.random.default_rng(0).integers(T, size=(2, 1001)), (T, T)
    ),
    "top-k with repeats": lambda: TopKPattern(
        np.random.default_rng(0).integers(-1, 300, (T, 9)), T
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    pattern = PATTERNS[name]()
    has_entries = name in ("no entries", "blocks for each example", "unordered graph")
    terms = {"sparse_bias": entry_biases(pattern, 2)} if has_entries else {}
    # These test the leading axes or the blocks, and more devices would only add steps to compile.
    devices = (
        2 if name in ("for each head", "blocks for each example", "wide blocks on rows") else 4
    )
    assert_as_on_one_device(pattern, inputs(), line_of(devices), **terms)


@pytest.mark.parametrize("name", ["edge_key", "edge_value"])
@pytest.mark.parametrize("backend_name", [None, "xla"])
def test_the_features_of_no_edges(name, backend_name):
    pattern = PATTERNS["no entries"]()

    def loss(x, edges):
        keywords = {name: edges, "backend": backend_name}
        return split_attention(line_of(2))(*x, pattern, **keywords).sum()

    operands = inputs(), np.zeros((0, 8), np.float32)
    total, found = jax.jit(jax.value_and_grad(loss, (0, 1)))(*operands)
    assert total == 0
    assert_close(found, jax.tree.map(np.zeros_like, operands))


@pytest.fixture
def short_rounds(monkeypatch):
    """Two steps then make a loop, and compile in half the time of four."""
    monkeypatch.setattr(steps, "_STEPS_PER_ROUND", 1)


@pytest.fixture
def swaps(monkeypatch):
    """Tokens are then swapped whatever it costs."""
    monkeypatch.setattr(schedule, "_time", lambda _, queries, *rest: not queries.balanced)


@pytest.mark.usefixtures("swaps")
@pytest.mark.parametrize(
    ("devices", "queries", "keys", "bias", "backend_keyword"),
    [
        (4, 1000, 1000, (2, 1000, 1), None),
        (2, 2, 700, (2, 700), None),
        (2, 132, 2, (2, 1, 1, 2), "xla"),
    ],
)
def test_shards_that_end_inside_a_tile(devices, queries, keys, bias, backend_keyword):
    """In plain XLA, a bias this large overflows the weights of padding that keeps any key."""
    options = {"bias": 90 + normal(0, bias), "backend": backend_keyword}
    arrays = inputs(queries, keys)
    text = assert_as_on_one_device(masks.window(900), arrays, line_of(devices), **options)
    assert devices == 2 or "source_target_pairs={{0,3},{1,2},{2,1},{3,0}}" in text


def keywords(pattern, heads, length):
    ids = np.sort(np.random.default_rng(0).integers(0, 3, (2, length)))
    return {
        "is_causal": True,
        "segment_ids": ids,
        "key_mask": coin_flips(1, (2, length), 0.9),
        "key_range": (ids * 7, length - 24),
        "mask": coin_flips(2, (2, 1, length, length), 0.9),
        "bias": normal(3, (heads, length, length)),
        "sparse_bias": entry_biases(pattern),
        "scale": jnp.float32(-0.4),
        "softcap": 3.0,
        "sinks": normal(0, heads),
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(0),
    }


@pytest.mark.usefixtures("swaps", "short_rounds")
def test_keywords_on_swapped_tokens():
    pattern = BlockPattern.from_dense(coin_flips(0, (512, 512)))
    assert_as_on_one_device(pattern, inputs(512), line_of(2), **keywords(pattern, 2, 512))


def test_a_latent_value_travels_as_its_key_and_the_largest_logit_is_of_all_devices():
    mesh, (q, k, _) = line_of(4), inputs()
    options = {"value_size": 5, "sinks": np.float32([9, -9]), "return_max": True}

    def run(attention, q, k):
        def loss(q, k):
            out, largest = attention(q, k, None, masks.window(200), **options)
            return jnp.sin(out).sum(), (out, largest)

        return jax.grad(loss, (0, 1), has_aux=True)(q, k)

    placed = jax.device_put((q, k), jax.NamedSharding(mesh, TOKENS))
    results = jax.jit(partial(run, split_attention(mesh)))(*placed)
    assert_close(results, jax.jit(partial(run, jsa.reference.attention))(q, k))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_heads_split_over_another_axis(kind):
    mesh = jax.make_mesh((2, 2), ("heads", "tokens"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    by_key_head = masks.per_head([masks.window(300 - 50 * head) for head in range(4)])
    pattern, arrays = BlockPattern.from_mask(by_key_head, (512, 512), 64), inputs(512, None, 8, 4)
    options = keywords(pattern, 8, 512) if kind == AxisType.Explicit else {"key_range": (5, 400)}
    options["alibi_slopes"] = normal(4, 8) / 50
    assert_as_on_one_device(pattern, arrays, mesh, P(None, "tokens", "heads"), **options)


@pytest.mark.usefixtures("swaps")
@pytest.mark.parametrize("backend_keyword", [None, "xla"])
def test_alibi_on_swapped_tokens(backend_keyword):
    """Queries and keys have gaps, so each needs a position of its own."""
    assert_as_on_one_device(
        masks.window(9, 0) | masks.prefix(20),
        tuple(make_inputs("float32", 512, 1024, N=1, D=8)[:3]),
        line_of(2),
        alibi_slopes=np.float32([0.004]),
        query_offset=384,
        key_range=(np.arange(512) // 50, 890),
        backend=backend_keyword,
    )


WINDOW = masks.window(150, 0)
OFFSETS = {
    "known, inside a tile": lambda: (WINDOW, {"query_offset": 300, "alibi_slopes": normal(0, 2)}),
    "unknown, off both ends": lambda: (
        (
            pattern := BlockPattern.from_layout(
                np.eye(64)[np.arange(75) * 7 % 64], 8, shape=(597, 512)
            )
        ),
        {"query_offset": jnp.array([-70, 450]), "sparse_bias": entry_biases(pattern)},
    ),
    "far past the keys": lambda: (
        None,
        {
            "query_offset": np.array([100, 2**33]),
            "is_causal": True,
            "alibi_slopes": np.float32([1e-9, 2e-10]),
            "sinks": normal(0, 2),
        },
    ),
}


@pytest.mark.parametrize("name", OFFSETS)
def test_query_offset(name):
    pattern, options = OFFSETS[name]()
    assert_as_on_one_device(pattern, inputs(256, 512), line_of(2), **options)


def test_an_offset_past_a_pattern_that_ends_inside_a_block():
    pattern = BlockPattern.from_layout(np.ones((1, 1)), 8, shape=(5, 8))
    options = {"query_offset": 0, "sparse_bias": entry_biases(pattern), "backend": "xla"}
    out = split_attention(line_of(1))(*inputs(128, 8), pattern, **options)
    assert np.array_equal(np.any(out, axis=(0, 2, 3)), np.arange(128) < 5)


def test_an_offset_that_is_a_jax_array_changes_without_a_new_schedule():
    arrays, mask = inputs(256, 512), masks.window(41)
    for offset in jnp.array([3, 250]):
        attend = partial(split_attention(line_of(2)), pattern=mask, query_offset=offset)
        jax.eval_shape(attend, *arrays)
    assert len([x for x in memo_of(mask) if isinstance(x, schedule.Request)]) == 1


@pytest.mark.parametrize("backend_keyword", [None, "xla"])
def test_steps_that_compute_in_float32_do_not_round(backend_keyword):
    """Their shares of a derivative largely cancel, and would leave their rounding behind."""
    mesh = line_of(2)
    q, k, v = inputs(256, dtype="bfloat16")
    q, k, v = jax.device_put((q, k - 3, v + 3), jax.NamedSharding(mesh, TOKENS))

    @partial(jax.jit, static_argnums=0)
    def derivative(attention, q, k, v):
        def attend(q):
            return attention(q, k, v, None, backend=backend_keyword)

        return jax.jvp(attend, [q], [q])[1] if backend_keyword else jax.vjp(attend, q)[1](q)[0]

    result = derivative(split_attention(mesh.abstract_mesh if backend_keyword else mesh), q, k, v)
    exact = derivative(jsa.reference.attention, *map(np.float32, (q, k, v)))
    np.testing.assert_allclose(np.float32(result), exact, rtol=2**-8, atol=1e-4)


def test_steps_in_bfloat16_correct_delta_for_a_bias():
    """A mesh that names no devices takes the GPUs' way, on which steps round their results."""
    mesh = line_of(4)
    q, k, v, d_out, _ = make_inputs("bfloat16", 512, D=8)
    arrays, terms = (q, k, v + 3), {"bias": normal(5, (2, 512, 512)), "sinks": 4 + normal(6, 2)}

    @partial(jax.jit, static_argnums=0)
    def results(attention, arrays, terms):
        out, pull_back = jax.vjp(lambda x, y: attention(*x, masks.causal(), **y), arrays, terms)
        d_arrays, d_terms = pull_back(d_out)
        return (out, d_arrays), d_terms

    placed = jax.device_put(arrays, jax.NamedSharding(mesh, TOKENS))
    narrow, wide = results(split_attention(mesh.abstract_mesh), placed, terms)
    expected = results(jsa.attention, arrays, terms)
    assert_close(narrow, expected[0], tolerance=1e-2)
    assert_close(wide, expected[1])


def hessian_along_inputs(loss):
    return lambda *x: jax.jvp(gradients(loss), x, x)


def mapped_and_rematerialised(loss):
    def total(q, k, v, terms):
        def with_factor(factor):
            return remade(q * factor, k, v, jax.tree.map(lambda x: x * factor, terms))[0]

        remade = jax.checkpoint(loss, policy=jsa.checkpoint_policy)
        return jax.vmap(with_factor)(jnp.arange(2.0)).sum()

    return jax.grad(total, (0, 1, 2, 3))


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("transform", [hessian_along_inputs, mapped_and_rematerialised])
def test_transforms(transform):
    terms = {"bias": normal(0, (256, 256)), "sinks": normal(1, 2)}
    assert_as_on_one_device(
        masks.window(200), inputs(256), line_of(2), transform=transform, **terms
    )


def test_outside_jit_from_one_device():
    out = split_attention(line_of(4))(*inputs(), masks.window(40))
    assert out.sharding.shard_shape(out.shape) == (2, T // 4, 2, 8)
    np.testing.assert_allclose(out, jsa.attention(*inputs(), masks.window(40)), atol=1e-5)


def compiled(function, length, mesh):
    x = jax.ShapeDtypeStruct(
        (1, length, 2, 64), "float32", sharding=jax.NamedSharding(mesh, TOKENS)
    )
    return jax.jit(function).lower(x, x, x).compile()


def test_a_window_receives_only_its_halo():
    mesh, key_and_value = line_of(4), 2 * 2 * 64 * 4
    text = compiled(
        partial(split_attention(mesh), pattern=masks.window(1023)), 65536, mesh
    ).as_text()
    assert not [
        x for name in ("all-gather", "all-to-all", "all-reduce") for x in instructions(text, name)
    ]
    received = bytes_received(text, 4)
    assert received == [0] + [1024 * key_and_value] * 3
    assert max(received) <= 0.1 * (65536 * 3 // 4 * key_and_value)


@pytest.mark.parametrize(("offset", "tiles"), [(-128, 2), (-100, 2), (0, 1), (100, 2)])
def test_a_known_offset_receives_only_what_it_reaches(offset, tiles):
    plan = jax.device_get(BlockPattern.from_mask(masks.window(127, 0), (4096, 4096))._plan)
    made = schedule.make_schedule(plan, schedule.Request((4096, 4096), 4, 1, 4096, (offset,) * 2))
    assert sum(step.keys.shape[-1] for step in made.steps if step.shift) == tiles


def test_a_split_mask_and_split_biases_stay_split():
    mesh, length = line_of(4), 2048
    pattern = BlockPattern.from_layout(np.eye(16) + np.roll(np.eye(16), 1, axis=0), 128)

    def split(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    x, pairs = split((1, length, 1, 8), "float32", TOKENS), (length, length)
    terms = {
        "bias": split(pairs, "float32", P("tokens")),
        "sparse_bias": split(pattern._value_layout, "float32", P("tokens")),
    }
    run = jax.jit(gradients(loss_of(split_attention(mesh), pattern)))
    text = run.lower(x, x, x, terms, mask=split(pairs, bool, P("tokens"))).compile().as_text()
    assert not instructions(text, "all-gather") + instructions(text, "all-reduce")
    shapes = set(re.findall(r"(?:f32|pred)\[([\d,]+)\]", text))
    assert max(np.prod(np.int64(x.split(","))) for x in shapes) == length * length // 4


@pytest.mark.parametrize(("rows", "offsets"), [(None, (0, 0)), (4096, (-4096, 4096))])
def test_a_device_keeps_only_its_part_of_a_sparse_bias(rows, offsets):
    plan = jax.device_get(BlockPattern.from_mask(masks.causal(), (4096, 4096))._plan_with_places)
    request = schedule.Request((4096, 4096), 4, rows=rows, offsets=offsets, has_entries=True)
    # Of 528 blocks: those of the last queries, or of the first keys.
    assert schedule.make_schedule(plan, request).entries.kept == sum(range(25, 33))


def test_a_device_is_not_sent_what_only_another_needs():
    mesh = line_of(4)
    pattern = masks.window(127) | masks.from_function(lambda i, j: (i == 4095) & (j >= 2048))
    text = compiled(partial(split_attention(mesh), pattern=pattern), 4096, mesh).as_text()
    assert np.array_equal(bytes_received(text, 4), np.array([0, 128, 128, 1024]) * 2 * 2 * 64 * 4)


@pytest.mark.parametrize(
    ("mask", "length", "tables", "balanced"),
    [
        (masks.causal(), 65536, 0, True),
        (masks.causal(), 65536, 512, False),
        (masks.causal(), 1024, 0, False),
        (masks.window(4095), 65536, 0, False),
    ],
)
def test_work_is_rebalanced_where_it_pays(mask, length, tables, balanced):
    plan = jax.device_get(BlockPattern.from_mask(mask, (length, length))._plan)
    made = schedule.make_schedule(plan, schedule.Request((length, length), 4, tables=tables))
    assert made.queries.balanced == balanced
    if balanced:
        tiles = np.array(
            [step.plan.tiles.by_query.runs[..., 1].sum(axis=-1) for step in made.steps]
        )
        assert (tiles == tiles[:, :1]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"axis": "rows"}, ValueError, "one of the mesh's"),
        ({"mesh": 4}, TypeError, "mesh must be"),
        ({"q": inputs(1022)[0]}, ValueError, "Pad them"),
        ({"bias": np.zeros((T // 4, T))}, ValueError, "bias must broadcast"),
        ({"causal": True}, TypeError, "causal"),
        ({"pattern": TopKPattern(np.zeros((T, 1), int), T, dynamic=True)}, TypeError, "concrete"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(
        zip("qkv", inputs(), strict=True), pattern=None, mesh=line_of(4), axis="tokens"
    )
    with pytest.raises(error, match=message):
        jsa.sequence_parallel_attention(**arguments | change)
