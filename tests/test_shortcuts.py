"""The planner's quicker routes: each is taken where it should be, and changes no result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import (
    assert_as_accurate,
    assert_conforms,
    assert_near,
    coin_flips,
    count_listed,
    exact_results,
    expand_layout,
    make_inputs,
    normal,
    plain_results,
    results_of,
    way_of,
)

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._backends import route
from jax_sparse_attn._plans import reorder
from jax_sparse_attn._plans.engines import cached_plan
from jax_sparse_attn._plans.tile_blocks import touched_blocks

needs_a_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="only a GPU gathers")


def cuda_program(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def gathers(inputs, pattern, **options):
    return "gathered" in jsa.explain(*inputs[:3], pattern, device="sm_90", **options).backward_route


def is_summary(i, j):
    return j % 100 >= 85


REORDERED = {
    "strided": (masks.causal() & (masks.window(31) | masks.strided(29)), (3900, 3900)),
    "strided, wide": (masks.strided(17), (1000, 3001)),
    "summaries": (masks.chunked(100) | masks.from_function(is_summary), (2700, 2700)),
    "image": (masks.neighborhood((30, 130), (8, 2), start=3), (3903, 3903)),
    "wrapped video": (masks.neighborhood((24, 12, 20), (7, 1, 1), edge="wrap"), (5760, 5700)),
    "shifted image": (masks.neighborhood((28, 136), (7, 3), edge="shift"), (3808, 3808)),
    "global tokens": (
        masks.window(9, 9) | masks.global_tokens(np.arange(5, 3000, 97)),
        (3000,) * 2,
    ),
}


def pairs_of(subplan, shape):
    """The pairs that a subplan keeps, as indices into the flattened matrix."""
    places = [
        n if x is None else x.addresses.shape[-1]
        for x, n in zip((subplan.queries, subplan.keys), shape, strict=True)
    ]
    rows, columns = touched_blocks(subplan.tiles.matrices()[0], tuple(places), (1, 1)).T
    rows = rows if subplan.queries is None else subplan.queries.addresses[0, rows]
    columns = columns if subplan.keys is None else subplan.keys.addresses[0, columns]
    return rows * np.int64(shape[1]) + columns


def assert_keep_each_pair_once(subplans, mask, shape):
    pairs = np.concatenate([pairs_of(subplan, shape) for subplan in subplans])
    assert np.array_equal(np.sort(pairs), np.flatnonzero(mask.to_dense(shape)))


@pytest.mark.parametrize("name", REORDERED)
def test_reordered_subplans_keep_each_pair_once(name):
    mask, shape = REORDERED[name]
    subplans = cached_plan(mask, shape).shortcuts.subplans
    assert subplans
    assert_keep_each_pair_once(subplans, mask, shape)


@pytest.mark.parametrize("name", ["strided, wide", "summaries", "global tokens"])
def test_reordered_subplans_conform(kernels, name):
    mask, shape = REORDERED[name]
    inputs = make_inputs("bfloat16", *shape, N=1, D=16)
    assert_conforms(kernels, inputs, mask.to_dense(shape), mask)


def assert_like_plain_xla(mask, shape, dtype, tolerance):
    """With the keywords that change scores, in both modes."""
    arrays = make_inputs(dtype, *shape, batch=(2,), N=2, K=1, D=16)[:3]
    arrays += [np.float32([0.002, 0.01]), normal(6, (1, 1, 1, shape[1]))]
    keywords = {
        "segment_ids": tuple(np.arange(2 * n).reshape(2, n) % 3 for n in shape),
        "key_mask": coin_flips(0, (2, shape[1]), 0.9),
        "softcap": 3.0,
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(0),
        "sinks": normal(5, 2),
    }

    @partial(jax.jit, static_argnums=0)
    def run(backend, *x):
        def attend(q, k, v, slopes, bias):
            scores = {"alibi_slopes": slopes, "bias": bias, "precision": "highest"}
            return jsa.attention(
                q, k, v, mask, return_lse=True, backend=backend, **scores, **keywords
            )

        outputs, linear = jax.linearize(attend, *x)
        tangents = linear(*map(jnp.cos, x))
        return outputs, tangents, jax.linear_transpose(linear, *x)(jax.tree.map(jnp.sin, outputs))

    for a, b in zip(*(jax.tree.leaves(run(x, *arrays)) for x in (None, "xla")), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, atol=tolerance * abs(b).max())


def test_reordered_subplans_take_keywords(kernels):
    assert_like_plain_xla(*REORDERED["strided, wide"], "float32", 1e-5)


def nearest(shape=(2000, 2000), count=60):
    """Each query's nearest keys, among random points of a square."""
    queries, keys = (np.random.default_rng(0).random((n, 2)) @ [1, 1j] for n in shape)
    return np.argpartition(abs(queries[:, None] - keys), count)[:, :count]


def flags_of(lists, keys):
    """`[..., T, S]`, for lists with no repeats."""
    kept = np.zeros((*lists.shape[:-1], keys + 1), bool)
    np.put_along_axis(kept, lists, True, axis=-1)
    return kept[..., :keys]


def mesh(shape=(2000, 2000)):
    return flags_of(nearest(shape), shape[1])


def shuffled(kept):
    rng = np.random.default_rng(1)
    return kept[rng.permutation(len(kept))][:, rng.permutation(kept.shape[1])]


def mesh_with_hubs_and_isolated_nodes():
    kept = np.pad(mesh(), (0, 300))
    kept[7, :2000] = kept[:2000, 11] = True
    return shuffled(kept)


def communities():
    labels = np.repeat(np.arange(12), np.arange(70, 190, 10))
    return shuffled((labels[:, None] == labels) & coin_flips(0, (len(labels),) * 2, 0.4))


GRAPHS = {
    "mesh": mesh,
    "bipartite": partial(mesh, (2500, 1700)),
    "hubs and isolated nodes": mesh_with_hubs_and_isolated_nodes,
    "communities": communities,
    "directed chain": lambda: shuffled(masks.window(50).to_dense((2000, 2000))),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_clusters_keep_each_edge_once_in_few_tiles(name):
    kept = GRAPHS[name]()
    pattern = CSRPattern.from_dense(kept)
    assert way_of(pattern) == way_of(pattern, "sm_90", "bfloat16") == "reordered tiles"
    (subplan,) = jax.device_get(pattern._plan.shortcuts.subplans)
    assert np.array_equal(np.sort(pairs_of(subplan, kept.shape)), np.flatnonzero(kept))
    assert subplan.tiles.max_tiles < 0.5 * np.prod(subplan.tiles.block_rows)


def test_graphs_that_cannot_gain_are_not_searched_for_clusters(monkeypatch):
    monkeypatch.setattr(reorder, "clustered_orders", lambda *_: pytest.fail("searched"))
    for kept in (coin_flips(0, (2000, 2000), x) for x in (0.01, 0.2)):
        CSRPattern.from_dense(kept)
    CSRPattern.from_mask(masks.window(50), (2000, 2000))
    lists = nearest()
    lists[700, 0] = lists[700, -1]
    assert way_of(TopKPattern(lists, 2000)) == "rows"


def test_examples_with_different_graphs_keep_their_order():
    pattern = CSRPattern.from_dense(np.stack([mesh(), shuffled(mesh()), shuffled(mesh().T)]))
    assert not pattern._plan.shortcuts.subplans


def test_clusters_leave_lists_that_many_heads_share_to_the_gathering_kernels():
    pattern = TopKPattern(nearest(), 2000)
    for heads, way in ((2, "reordered tiles"), (64, "gathered blocks")):
        q, k = (jax.ShapeDtypeStruct((1, 2000, n, 64), "bfloat16") for n in (heads, 1))
        assert jsa.explain(q, k, k, pattern, device="sm_90").route.startswith(way)


def test_clusters_conform_with_a_padded_graph_for_each_head(kernels):
    lists = np.stack([nearest((1500, 1900))] * 2)[None]
    lists[0, 0, :, ::3] = lists[0, :, 200:400] = -1
    pattern, inputs = TopKPattern(lists, 1900), make_inputs("float32", 1500, 1900, D=16)
    assert way_of(pattern) == "reordered tiles"
    kept = flags_of(lists, 1900) & np.tri(1500, 1900, dtype=bool)
    assert_conforms(kernels, inputs, kept, pattern, is_causal=True)


def test_clusters_keep_positions_and_edge_values_in_the_given_order(kernels, tmp_path):
    edges = np.random.default_rng(0).permutation(np.argwhere(mesh()))
    jsa.save(tmp_path / "graph", CSRPattern.from_coo(*edges.T, (2000, 2000)))
    pattern, (q, k, v, *_) = jsa.load(tmp_path / "graph"), make_inputs("bfloat16", 2000, D=16)
    by_position = {
        "query_offset": 40,
        "key_mask": coin_flips(0, (1, 2000), 0.9),
        "score_mod": lambda score, b, h, i, j: score + (i % 7) * (j % 5) / 8,
        "mask_mod": lambda b, h, i, j: (i + 2 * j) % 11 > 0,
    }
    by_edge = {"sparse_bias": normal(0, len(edges))}
    for way, keywords in (("reordered tiles", by_position), ("rows", by_edge)):
        assert jsa.explain(q, k, v, pattern, **keywords).route.startswith(way)
        attend = (partial(x, **keywords) for x in (kernels.attention, jsa.reference.attention))
        assert_near(*(jax.jit(x)(q, k, v, pattern) for x in attend), "bfloat16")


LONG_ROWS = (
    masks.window(60, 60) | masks.blocks(np.eye(1, 44) + np.eye(44, 1, -43), 128),
    (5600,) * 2,
)


def test_long_rows_are_split_into_chunks_that_keep_each_pair_once():
    mask, shape = LONG_ROWS
    split = cached_plan(mask, shape).shortcuts.split
    assert_keep_each_pair_once([split.subplan], mask, shape)
    assert split.subplan.tiles.longest <= 16 < cached_plan(mask, shape).tiles.longest
    arrays = make_inputs("bfloat16", *shape, N=1)[:3]
    assert "long rows split" in jsa.explain(*arrays, mask, device="sm_90").route


def test_long_rows_conform(kernels, monkeypatch):
    if kernels.platform == "cpu":  # which has no use for them
        monkeypatch.setattr(route, "_has_long_row", lambda *_: True)
    assert_like_plain_xla(*LONG_ROWS, "float16", 4e-3)


def small_blocks(block, shape=(1100, 1250), heads=2, share=0.08, mask=None):
    grid = [-(-n // side) for n, side in zip(shape, block, strict=True)]
    layout = coin_flips(0, (heads, *grid), share)
    layout[:, 1] = False
    kept = expand_layout(layout, block, shape) & (True if mask is None else mask.to_dense(shape))
    return kept, BlockPattern.from_layout(layout, block, shape=shape, mask=mask)


def listed_blocks(block, shape=(300, 1000), heads=2):
    grid = [-(-n // side) for n, side in zip(shape, block, strict=True)]
    lists = np.random.default_rng(0).integers(-3, grid[1], (1, heads, grid[0], 5)).clip(-1)
    kept = expand_layout(count_listed(lists, grid[1]) > 0, block, shape)
    return kept, BlockPattern.from_indices(lists, block, shape, dynamic=True)


def top_k(shape=(70, 900)):
    lists = np.random.default_rng(0).integers(-1, shape[1], (1, 1, shape[0], 75))
    return count_listed(lists, shape[1]), TopKPattern(lists, shape[1], dynamic=True)


BAND = masks.window(900, 700)
GATHERED = {
    "64": (partial(small_blocks, (64, 64)), {"D": 128}),
    "64, narrow heads": (partial(small_blocks, (64, 64)), {"D": 40, "Dv": 64, "batch": (2,)}),
    "64, wide heads": (partial(small_blocks, (64, 64)), {"D": 256, "Dv": 136}),
    "64, cut": (partial(small_blocks, (64, 64), mask=BAND), {"N": 4, "K": 2}),
    "32": (partial(small_blocks, (32, 32)), {}),
    "32, cut": (partial(small_blocks, (32, 32), mask=BAND), {"D": 128, "N": 2, "K": 1}),
    "16": (partial(small_blocks, (16, 16)), {"D": 32}),
    "16, wide heads": (partial(small_blocks, (16, 16)), {"D": 192, "Dv": 128}),
    "16, grouped": (partial(small_blocks, (16, 16), mask=BAND), {"N": 6, "K": 2, "D": 128}),
    "narrow keys": (partial(small_blocks, (128, 16)), {}),
    "traced 64": (partial(listed_blocks, (64, 64), (300, 2000)), {}),
    "traced 8": (partial(listed_blocks, (8, 8)), {}),
    "each query's blocks": (partial(listed_blocks, (1, 32)), {"N": 32, "K": 2}),
    "top-k, 16 heads": (top_k, {"N": 16, "K": 1, "D": 128}),
    "top-k, 72 heads": (top_k, {"N": 72, "K": 1}),
}


def gathered_case(name, dtype="bfloat16"):
    build, sizes = GATHERED[name]
    kept, pattern = build()
    inputs = make_inputs(dtype, *pattern.shape, **sizes)
    return inputs, kept.repeat(inputs[0].shape[-2] // kept.shape[-3], axis=-3), pattern


@pytest.mark.parametrize("name", GATHERED)
def test_small_blocks_and_shared_lists_are_gathered(name):
    inputs, _, pattern = gathered_case(name)
    assert gathers(inputs, pattern)
    assert gathers(inputs, pattern, softcap=5.0)


def test_whole_tiles_and_unshared_lists_are_not_gathered():
    assert not gathers(make_inputs("bfloat16", 1100, 1250), small_blocks((128, 128))[1])
    assert not gathers(make_inputs("bfloat16", 70, 900, N=16), top_k()[1])


@needs_a_gpu
@pytest.mark.parametrize("name", GATHERED)
def test_gathered_blocks_conform(backend, name):
    if backend.platform != "gpu" or backend.keyword:
        pytest.skip("only the CUDA kernels gather")
    assert_conforms(backend, *gathered_case(name, ("bfloat16", "float16")[len(name) % 2]))


@needs_a_gpu
@pytest.mark.parametrize("name", ["64", "32, cut", "each query's blocks", "top-k, 16 heads"])
def test_gathered_blocks_take_is_causal_and_sinks(kernels, name):
    inputs, kept, pattern = gathered_case(name)
    assert gathers(inputs, pattern, is_causal=True)
    results = results_of(kernels.attention, inputs, pattern, is_causal=True)
    exact = exact_results(inputs, kept * np.tri(*pattern.shape, dtype=int))
    assert_as_accurate(results, plain_results(inputs, pattern, is_causal=True), exact)

    sinks = 3 * normal(0, inputs[0].shape[-2])
    lse = kernels.attention(*inputs[:3], pattern, is_causal=True, sinks=sinks, return_lse=True)[1]
    np.testing.assert_allclose(lse, np.logaddexp(exact[1], sinks[None, None]), atol=1e-3)


@pytest.mark.parametrize(("D", "Dv"), [(24, 32), (64, 64), (128, 128), (256, 200)])
def test_forward_mode_in_16_bits(backend, D, Dv):
    if backend.platform == "cpu" and (backend.keyword is None or D > 24):
        pytest.skip("only a GPU has a kernel")
    arrays = make_inputs("bfloat16", 300, 410, batch=(2,), N=4, K=2, D=D, Dv=Dv)[:3]
    directions = [x[..., ::-1].copy() for x in arrays]
    mask = masks.window(150, 140) & ~masks.global_tokens([7])

    def tangents(attention, dtype):
        attend = partial(attention, pattern=mask, return_lse=True, precision="highest")
        both = ([x.astype(dtype) for x in xs] for xs in (arrays, directions))
        return jax.device_get(jax.jit(lambda *x: jax.jvp(attend, *x)[1])(*both))

    assert "jsa_tile_tangent" in cuda_program(lambda *x: jax.jvp(jsa.attention, x, x), *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        plain, exact = (tangents(jsa.reference.attention, x) for x in (jnp.bfloat16, np.float32))
    assert_as_accurate(tangents(backend.attention, jnp.bfloat16), plain, exact, ("out", "lse"))
