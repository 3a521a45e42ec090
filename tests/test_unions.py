"""`a | b` keeps each pair that either keeps, once."""

import functools
import operator

import jax
import numpy as np
import pytest
from oracle import (
    assert_near,
    coin_flips,
    count_listed,
    exact_results,
    make_inputs,
    normal,
    plain_results,
    results_of,
)

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._patterns import top_k

T, S = 150, 300


def lists(seed, *shape, below=S):
    return np.random.default_rng(seed).integers(-1, below, shape)


SIDES = {
    "window": lambda: masks.window(20, 140),
    "masks by head": lambda: masks.per_head([masks.strided(3), masks.window(5)]),
    "top-k": lambda: TopKPattern(lists(0, T, 40), S),
    "traced top-k": lambda: TopKPattern(lists(1, 2, 2, T, 70), S, dynamic=True),
    "traced csr": lambda: CSRPattern.from_coo(
        lists(2, 3000, below=T), lists(3, 3000), (T, S), dynamic=True
    ),
    "dense csr": lambda: CSRPattern.from_dense(coin_flips(4, (T, S), 0.4)),
    "blocks": lambda: BlockPattern.from_layout(coin_flips(5, (5, 10), 0.3), 32, shape=(T, S)),
    "cut traced blocks": lambda: BlockPattern.from_layout(
        coin_flips(6, (2, 1, 3, 19)), (64, 16), mask=masks.strided(2), shape=(T, S), dynamic=True
    ),
    "chosen blocks": lambda: BlockPattern.from_indices(
        lists(7, 2, 2, T, 5, below=19), (1, 16), (T, S), dynamic=True
    ),
}


def kept_by(side):
    kept = np.asarray(side.to_dense((T, S)) if isinstance(side, masks.Mask) else side.to_dense())
    kept = np.broadcast_to(kept, (2, 2, T, S))
    return kept.repeat(2, axis=1)


@pytest.mark.parametrize(
    "names",
    [
        ("traced top-k", "window"),
        ("masks by head", "chosen blocks"),
        ("cut traced blocks", "traced csr"),
        ("traced csr", "traced top-k"),
        ("top-k", "chosen blocks"),
        ("blocks", "window", "dense csr", "masks by head"),
    ],
    ids=" | ".join,
)
def test_each_pair_counts_once(lowering, names):
    sides, inputs = [SIDES[x]() for x in names], make_inputs("float32", T, S, batch=(2,), N=4, K=2)
    union, kept = (functools.reduce(operator.or_, x) for x in (sides, map(kept_by, sides)))
    exact = exact_results(inputs, kept)
    assert_near(
        results_of(lowering.attention, inputs, union, precision="highest"), exact, "float32"
    )
    if lowering.keyword is None:
        assert_near(plain_results(inputs, union), exact, "float32")
        np.testing.assert_array_equal(kept_by(union), kept)
        assert jsa.explain(*inputs[:3], union).kept_pairs == kept.sum()


def test_long_lists_are_searched_for_whole_tiles(kernels):
    layouts = coin_flips(0, (1, 300)), coin_flips(1, (16, 300))
    first, second = (BlockPattern.from_layout(x, (16 // len(x), 8), dynamic=True) for x in layouts)
    q, k, v, *_ = inputs = make_inputs("float32", 16, 2400, D=8)
    exact = exact_results(inputs, np.logical_or(*layouts).repeat(8, axis=1))
    assert_near(jsa.attention(q, k, v, first | second, precision="highest"), exact[0], "float32")


def test_lists_that_queries_share_stay_shared(kernels, monkeypatch):
    monkeypatch.setattr(top_k, "ENTRIES_AT_ONCE", 0)
    inputs, kept = make_inputs("float32", T, S), False
    given = [(lists(n, 3, 50), lists(9 + n, T, below=3)) for n in (0, 1)]
    for chosen, groups in given:
        kept |= (count_listed(chosen, S)[groups] > 0) & (groups >= 0)[:, None]

    def attend(q, k, v, pattern, **keywords):
        first, second = (TopKPattern(x, S, groups=groups) for x, groups in pattern)
        assert first._is_grouped
        return jsa.attention(q, k, v, first | second, precision="highest", **keywords)

    assert_near(results_of(attend, inputs, given), exact_results(inputs, kept), "float32")


@pytest.mark.parametrize("rows", [T, S], ids=["a row for each query", "a row for each position"])
def test_a_union_takes_every_keyword(lowering, rows):
    q, k, _, d_out, _ = make_inputs("float32", T, S, batch=(2,), N=2, K=1, D=16, Dv=9)
    chosen = BlockPattern.from_indices(lists(0, rows, 4, below=38), (1, 8), (rows, S), dynamic=True)

    def run(attention, *moving):
        def attend(q, k, table, sinks):
            *outputs, largest = attention(
                *(q, k, None, masks.window(30) | chosen),
                value_size=9,
                query_offset=np.array([170, -10]),
                is_causal=True,
                key_mask=coin_flips(0, (2, S), 0.8),
                alibi_slopes=np.float32([0.01, 0.02]),
                score_mod=lambda s, b, h, i, j: s + table[j],
                mask_mod=lambda b, h, i, j: j % 7 != b,
                sinks=sinks,
                dropout_rate=0.2,
                dropout_rng=jax.random.key(0),
                return_lse=True,
                return_max=True,
                precision="highest",
            )
            return outputs[0], (outputs, largest)

        _, pull_back, results = jax.vjp(attend, *moving, has_aux=True)
        return results, pull_back(d_out)

    moving = q, k, normal(0, S), normal(1, 2)
    functions = lowering.attention, jsa.reference.attention
    assert_near(*(jax.jit(functools.partial(run, f))(*moving) for f in functions), "float32")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_union_of_traced_lists_is_split_over_devices(on_the_cpu, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    inputs = make_inputs("float32", T, S, batch=(2,), N=4, K=2, D=8)[:3]
    chosen = lists(0, 2, 2, T, 9), lists(1, 2, 2, T, 3, below=19)

    def attend(attention, inputs, chosen):
        union = TopKPattern(chosen[0], S) | BlockPattern.from_indices(chosen[1], (1, 16), (T, S))
        return attention(*inputs, union | masks.window(3))

    expected = attend(jsa.reference.attention, inputs, chosen)
    inputs = jax.device_put(inputs, jax.NamedSharding(mesh, jax.P("x", None, "y")))
    chosen = jax.device_put(chosen, jax.NamedSharding(mesh, jax.P("x", "y")))
    result = jax.jit(functools.partial(attend, jsa.attention))(inputs, chosen)
    assert_near(result, expected, "float32")


def test_each_side_keeps_its_route():
    q, k = (jax.ShapeDtypeStruct((1, 4096, heads, 128), "bfloat16") for heads in (32, 2))
    chosen = lists(0, 1, 2, 4096, 4, below=64)
    sides = masks.window(511), BlockPattern.from_indices(chosen, (1, 64), (4096,) * 2, dynamic=True)
    *alone, both = (jsa.explain(q, k, k, x, device="sm_90") for x in (*sides, sides[0] | sides[1]))
    assert (
        both.route == " | ".join(x.route for x in alone) == "tiles, wgmma | gathered blocks, mma16"
    )
    assert both.backward_route == " | ".join(x.backward_route for x in alone)
    assert both.computed_pairs == sum(x.computed_pairs for x in alone)


def test_what_needs_a_value_layout_refuses_a_union(tmp_path):
    pattern, x = SIDES["top-k"](), np.ones((T, 1, 4), np.float32)
    union, keys = pattern | masks.causal(), np.ones((S, 1, 4), np.float32)
    with pytest.raises(TypeError, match="a union has none"):
        jsa.attention(x, keys, keys, union, sparse_bias=0.0)
    with pytest.raises(TypeError, match="A union has no value layout"):
        jsa.softmax(np.ones((T, 40)), union)
    with pytest.raises(TypeError, match="save its patterns"):
        jsa.save(tmp_path / "union.npz", union)
    with pytest.raises(TypeError, match="joins only with a pattern or a Mask, got ndarray"):
        pattern | np.ones((T, S), bool)
    with pytest.raises(ValueError, match="one shape"):
        pattern | TopKPattern(lists(0, T, 1), S + 1)
