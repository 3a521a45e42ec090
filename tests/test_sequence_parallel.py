"""Tokens split over four CPU devices: the results of one device, and the bytes that move."""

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
from jax_sparse_attn._sequence import schedule

T = 1024
TOKENS = P(None, "tokens")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def line_of_four(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("tokens",), (kind,), devices=jax.devices("cpu")[:4])


def split_attention(mesh):
    return partial(jsa.sequence_parallel_attention, mesh=mesh, axis="tokens")


def inputs(queries=T, keys=None, dtype="float32", heads=2, key_heads=1):
    return tuple(make_inputs(dtype, queries, keys, batch=(2,), N=heads, K=key_heads, D=8)[:3])


def loss_of(attention, pattern, **options):
    def loss(q, k, v, **more):
        out, lse = attention(q, k, v, pattern, return_lse=True, **options, **more)
        total = jnp.sin(out.astype(lse.dtype)).sum() + jnp.cos(jnp.maximum(lse, -9)).sum()
        return total, (out, lse)

    return loss


def gradients(loss):
    return jax.grad(loss, (0, 1, 2), has_aux=True)


def assert_as_on_one_device(
    pattern, arrays, mesh=None, spec=TOKENS, transform=gradients, tolerance=1e-5, **options
):
    mesh = mesh or line_of_four()
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, spec))
    split = jax.jit(transform(loss_of(split_attention(mesh), pattern, **options)))
    compiled = split.lower(*placed).compile()
    expected = jax.jit(transform(loss_of(jsa.attention, pattern, **options)))(*arrays)
    for a, b in zip(jax.tree.leaves(compiled(*placed)), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))
    assert gathered_floats(compiled.as_text()) == []
    return compiled.as_text()


PATTERNS = {
    "none": lambda: None,
    "nothing": lambda: ~masks.full(),
    "window and prefix": lambda: masks.window(150, 20) | masks.prefix(4),
    "for each head": lambda: masks.per_head([masks.window(9), masks.causal() & ~masks.window(600)]),
    "blocks for each example": lambda: BlockPattern.from_layout(
        coin_flips(0, (2, 1, 16, 16), 0.1), 64
    ),
    "wide blocks on rows": lambda: BlockPattern.from_layout(coin_flips(0, (T, 4), 0.002), (1, 256)),
    "graph": lambda: CSRPattern.from_dense(coin_flips(0, (T, T), 0.001)),
    "top-k with repeats": lambda: TopKPattern(
        np.random.default_rng(0).integers(-1, 300, (T, 9)), T
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    assert_as_on_one_device(PATTERNS[name](), inputs())


@pytest.fixture
def free_moves(monkeypatch):
    """Tokens are then swapped at any length."""
    monkeypatch.setattr(schedule, "_PAIRS_PER_MOVE", 0)


@pytest.mark.usefixtures("free_moves")
@pytest.mark.parametrize(("queries", "keys"), [(1000, 1000), (36, 700), (1032, 4)])
def test_shards_that_end_inside_a_tile(queries, keys):
    assert_as_on_one_device(masks.window(900), inputs(queries, keys))


@pytest.mark.usefixtures("free_moves")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_keywords(kind):
    ids = np.sort(np.random.default_rng(0).integers(0, 3, (2, T)))
    text = assert_as_on_one_device(
        BlockPattern.from_dense(coin_flips(0, (T, T))),
        inputs(),
        line_of_four(kind),
        is_causal=True,
        segment_ids=ids,
        key_mask=coin_flips(1, (2, T), 0.9),
        key_range=(ids * 7, 1000),
        scale=jnp.float32(-0.4),
        softcap=3.0,
        sinks=normal(0, 2),
        dropout_rate=0.2,
        dropout_rng=jax.random.key(0),
    )
    assert "source_target_pairs={{0,3},{1,2},{2,1},{3,0}}" in text


def test_bfloat16_and_plain_xla():
    assert_as_on_one_device(masks.causal(), inputs(dtype="bfloat16"), tolerance=1e-2)
    assert_as_on_one_device(masks.window(99), inputs(), backend="xla")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_heads_split_over_another_axis(kind):
    mesh = jax.make_mesh((2, 2), ("heads", "tokens"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    pattern = masks.per_head([masks.window(50 * head) for head in range(4)])
    assert_as_on_one_device(
        pattern, inputs(heads=4, key_heads=2), mesh, P(None, "tokens", "heads"), key_range=(5, 900)
    )


def hessian_along_inputs(loss):
    return lambda *x: jax.jvp(gradients(loss), x, x)


def mapped_and_rematerialised(loss):
    def total(q, k, v):
        remade = jax.checkpoint(loss, policy=jsa.checkpoint_policy)
        return jax.vmap(lambda factor: remade(q * factor, k, v)[0])(jnp.arange(2.0)).sum()

    return jax.grad(total, (0, 1, 2))


@pytest.mark.parametrize("transform", [hessian_along_inputs, mapped_and_rematerialised])
def test_transforms(transform):
    assert_as_on_one_device(masks.window(200), inputs(512), transform=transform)


def test_outside_jit_from_one_device():
    out = split_attention(line_of_four())(*inputs(), masks.window(40))
    assert out.sharding.shard_shape(out.shape) == (2, T // 4, 2, 8)
    np.testing.assert_allclose(out, jsa.attention(*inputs(), masks.window(40)), atol=1e-5)


def compiled(function, length, mesh):
    x = jax.ShapeDtypeStruct(
        (1, length, 2, 64), "float32", sharding=jax.NamedSharding(mesh, TOKENS)
    )
    return jax.jit(function).lower(x, x, x).compile()


def test_a_window_receives_only_its_halo():
    mesh, key_and_value = line_of_four(), 2 * 2 * 64 * 4
    text = compiled(
        partial(split_attention(mesh), pattern=masks.window(1023)), 65536, mesh
    ).as_text()
    assert not [
        x for name in ("all-gather", "all-to-all", "all-reduce") for x in instructions(text, name)
    ]
    received = bytes_received(text, 4)
    assert received == [0] + [1024 * key_and_value] * 3
    assert max(received) <= 0.1 * (65536 * 3 // 4 * key_and_value)


def test_a_device_is_not_sent_what_only_another_needs():
    mesh = line_of_four()
    pattern = masks.window(127) | masks.from_function(lambda i, j: (i == 4095) & (j >= 2048))
    text = compiled(partial(split_attention(mesh), pattern=pattern), 4096, mesh).as_text()
    assert np.array_equal(bytes_received(text, 4), np.array([0, 128, 128, 1024]) * 2 * 2 * 64 * 4)


@pytest.mark.parametrize(
    ("mask", "length", "balanced"),
    [
        (masks.causal(), 65536, True),
        (masks.causal(), 1024, False),
        (masks.window(4095), 65536, False),
    ],
)
def test_work_is_rebalanced_where_it_pays(mask, length, balanced):
    plan = jax.device_get(BlockPattern.from_mask(mask, (length, length))._plan)
    made = schedule.make_schedule(plan, (length, length), 4, group=1, is_causal=False)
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
        ({"bias": np.zeros((1, 1))}, ValueError, "does not take bias"),
        ({"causal": True}, TypeError, "causal"),
        ({"pattern": TopKPattern(np.zeros((T, 1), int), T, dynamic=True)}, TypeError, "concrete"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(
        zip("qkv", inputs(), strict=True), pattern=None, mesh=line_of_four(), axis="tokens"
    )
    with pytest.raises(error, match=message):
        jsa.sequence_parallel_attention(**arguments | change)
