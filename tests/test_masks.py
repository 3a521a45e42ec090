"""Each mask against its definition, evaluated densely and through the planner."""

import copy
import pickle
import tracemalloc
from functools import partial, reduce
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_near, coin_flips, exact_results, expand_layout, make_inputs, positions

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, masks
from jax_sparse_attn._plans.subplans import Order
from jax_sparse_attn._plans.tiles import plan_tiles

SHAPES = [(1, 1), (128, 256), (700, 1100), (1153, 300)]


def planned_pairs(lists, shape):
    """What one direction of an unbatched plan keeps."""
    kept = np.zeros([-(-n // 128) * 128 for n in shape], int)
    table = np.unpackbits(lists.bits.view(np.uint8), axis=-1, bitorder="little")
    lengths, listed = [], 0
    for line in range(len(lists.order)):
        runs = lists.runs[lists.offsets[line] : lists.offsets[line + 1]]
        lengths.append(runs[:, 1].sum())
        for first, count, slot, number in runs:
            assert number == listed
            listed += count
            tile = np.ones((128, 128), int) if slot < 0 else table[slot]
            assert tile.any()
            assert slot < 0 or not tile.all()
            kept[128 * line : 128 * (line + 1), 128 * first : 128 * (first + count)] += np.tile(
                tile, count
            )
    assert sorted(lists.order) == list(range(len(lengths)))
    assert (np.diff(np.array(lengths)[lists.order]) <= 0).all()
    assert kept.sum() == kept[: shape[0], : shape[1]].sum()
    return kept[: shape[0], : shape[1]]


def assert_keeps(mask, expected, shape):
    expected = np.broadcast_to(expected, shape)
    np.testing.assert_array_equal(mask.to_dense(shape), expected, strict=True, err_msg=repr(mask))
    plan = plan_tiles(mask, shape)
    np.testing.assert_array_equal(planned_pairs(plan.by_query, shape), expected, err_msg=repr(mask))
    np.testing.assert_array_equal(planned_pairs(plan.by_key, shape[::-1]), expected.T)


def neighbours(shape, grid, radius, start, edge):
    i, j = (x - start for x in positions(*shape))
    kept = (np.minimum(i, j) >= 0) & (np.maximum(i, j) < np.prod(grid))
    queries, keys = (np.unravel_index(x % np.prod(grid), grid) for x in (i, j))
    for a, b, size, r in zip(queries, keys, grid, np.broadcast_to(radius, len(grid)), strict=True):
        centre = np.minimum(np.maximum(a, r), size - 1 - r) if edge == "shift" else a
        distance = abs(centre - b)
        if edge == "wrap":
            distance = np.minimum(distance, size - distance)
        kept &= (distance <= r) | (edge == "shift" and size <= 2 * r + 1)
    return kept


def natten_axis(size, kernel, stride, dilation, is_causal):
    kept = np.zeros((size, size), bool)
    for line in (np.arange(first, size, dilation) for first in range(dilation)):
        for x, query in enumerate(line):
            first, last = x // stride * stride, len(line) - 1
            start = np.clip(min(first + stride // 2, last) - kernel // 2, 0, len(line) - kernel)
            behind = max(min(first + stride - 1, last) - kernel + 1, 0)
            kept[query, line[behind : x + 1] if is_causal else line[start : start + kernel]] = True
    return kept


def natten_rule(shape, grid, kernel, stride, dilation, is_causal, start=0):
    kept = reduce(np.kron, map(natten_axis, grid, kernel, stride, dilation, is_causal))
    keywords = {"stride": stride, "dilation": dilation, "is_causal": is_causal, "start": start}
    mask = masks.natten(grid, kernel, **keywords)
    return mask, np.pad(kept, (start, max(shape)))[: shape[0], : shape[1]]


def random_rule(rng, shape, kind):
    i, j = positions(*shape)
    n, m = (int(rng.choice([1, 2, 7, 64, 128, 129, 256, 500, 10**12])) for _ in range(2))
    if kind == "full":
        return masks.full(), np.True_
    if kind == "causal":
        return masks.causal(), j <= i
    if kind == "window":
        return masks.window(n - 1, m - 1), (i - n < j) & (j < i + m)
    if kind == "strided":
        return masks.strided(n), (i - j) % n == 0
    if kind == "chunked":
        return masks.chunked(n), i // n == j // n
    if kind == "prefix":
        return masks.prefix(n), j < n
    if kind == "global_tokens":
        chosen = np.r_[rng.integers(0, 1200, 3), 128 : 128 + min(n, 300)]
        return masks.global_tokens(chosen), np.isin(i, chosen) | np.isin(j, chosen)
    if kind == "segments":
        ids = rng.integers(-3, 3, 1200).repeat(rng.integers(1, min(n, 600) + 1, 1200))[: max(shape)]
        return masks.segments(ids), ids[i] == ids[j]
    if kind == "neighborhood":
        grid = [(900,), (32, 32), (60, 16), (4, 260), (7, 9, 13), (3, 2, 128), (5, 7, 29)][
            rng.integers(7)
        ]
        radius = rng.choice([0, 1, 3, 200], len(grid)).tolist()
        start, edge = int(rng.choice([0, 1, 128])), str(rng.choice(["clip", "shift", "wrap"]))
        mask = masks.neighborhood(grid, radius, start=start, edge=edge)
        return mask, neighbours(shape, grid, radius, start, edge)
    if kind == "natten":
        grid = [(1100,), (31, 33), (4, 260), (7, 9, 13), (70, 16)][rng.integers(5)]
        dilation = np.minimum(rng.choice([1, 1, 1, 2, 3, 130], len(grid)), grid)
        kernel = rng.integers(1, np.minimum(grid // dilation, rng.choice([9, 400])) + 1)
        stride = np.minimum(rng.choice([1, 1, 2, 3, 128], len(grid)), kernel)
        is_causal, start = rng.random(len(grid)) < 0.3, int(rng.choice([0, 1, 128]))
        return natten_rule(shape, grid, kernel, stride, dilation, is_causal, start)
    if kind == "blocks":
        size = int(rng.choice([1, 8, 64, 128, 512])), int(rng.choice([8, 32, 128, 256]))
        grid = -(-shape[0] // size[0]), -(-shape[1] // size[1])
        layout = rng.random(grid) < rng.choice([0.01, 0.5, 0.999])
        return masks.blocks(layout, size), expand_layout(layout, size, shape)
    return masks.from_function(lambda i, j: (i * j) % n < 3), (i * j) % n < 3


KINDS = [name for name in masks.__all__ if name not in ("Mask", "per_head")]


@pytest.mark.parametrize("kind", KINDS)
def test_each_mask_and_its_complement(kind):
    rng = np.random.default_rng(0)
    for shape in SHAPES * (12 if kind in ("natten", "neighborhood") else 4):
        mask, expected = random_rule(rng, shape, kind)
        assert_keeps(mask, expected, shape)
        assert_keeps(~mask, ~expected, shape)


@pytest.mark.parametrize("seed", range(24))
def test_random_combinations(seed):
    rng, shape = np.random.default_rng(seed), SHAPES[seed % 3 + 1]
    (a, x), (b, y), (c, z), (d, w) = (random_rule(rng, shape, k) for k in rng.choice(KINDS, 4))
    assert_keeps(a & (b | ~c), x & (y | ~z), shape)
    assert_keeps(~(a | b) | (c & d), ~(x | y) | (z & w), shape)


@pytest.mark.parametrize(
    "rule",
    [
        ((3001,), (100,), (1,), (17,), (True,)),
        ((40, 131), (18, 14), (2, 1), (2, 3), (False, True), 5),
        ((8, 16, 32), (4, 8, 8), (2, 8, 8), (1, 1, 1), (False,) * 3),
    ],
    ids=["dilated", "strided and dilated", "sliding tiles"],
)
def test_nattens_windows_are_reordered_into_patches_even_from_a_file(rule, tmp_path):
    shape = (np.prod(rule[0]) + 5,) * 2
    mask, kept = natten_rule(shape, *rule)
    jsa.save(tmp_path / "pattern.npz", BlockPattern.from_mask(mask, shape))
    q, k, v, *_ = inputs = make_inputs("float32", *shape, N=1, D=4)
    for pattern in (mask, jsa.load(tmp_path / "pattern.npz")):
        assert jsa.explain(q, k, v, pattern, device="cpu").route.startswith("reordered tiles")
        out = jsa.attention(q, k, v, pattern, precision="highest")
        assert_near(out, exact_results(inputs, kept)[0], "float32")


@pytest.mark.parametrize(
    "mask",
    [
        masks.neighborhood((26, 85), (6, 2), start=3),
        masks.neighborhood((3, 21, 43), (1, 3, 2)),
        masks.neighborhood((16, 32, 32), 3),
        masks.natten((40, 131), (18, 14), dilation=(2, 3)),
    ],
    ids=repr,
)
def test_a_grids_tokens_lie_in_the_boxes_that_tma_loads(mask):
    length = mask.start + np.prod(mask.grid)
    layout = mask._layout((length, length))
    for tokens in (layout.queries, layout.keys):
        rows, columns, *strides = Order.of(tokens, length).box
        assert rows * columns == 32
        offsets = np.tensordot(strides, np.indices((rows, columns)), 1).ravel()
        for group in tokens.reshape(-1, 32):
            assert len({*(group - offsets)[group >= 0]}) <= 1


def test_natten_with_an_odd_kernel_is_a_shifted_neighborhood():
    np.testing.assert_array_equal(
        masks.natten((9, 20), (3, 7)).to_dense((180, 180)),
        masks.neighborhood((9, 20), (1, 3), edge="shift").to_dense((180, 180)),
    )


def test_leading_axes_broadcast():
    i, j = positions(40)
    layout = coin_flips(0, (3, 1, 5, 5))
    mask = masks.per_head([masks.causal(), masks.strided(2)]) & ~masks.blocks(layout, 8)
    expected = np.stack([j <= i, (i - j) % 2 == 0]) & ~expand_layout(layout, 8, (40, 40))
    np.testing.assert_array_equal(mask.to_dense((40, 40)), expected, strict=True)


def test_a_long_chain():
    mask = masks.prefix(0)
    for position in range(1200):
        mask |= masks.global_tokens([2 * position])
    i, j = positions(9)
    assert_keeps(mask, (i % 2 == 0) | (j % 2 == 0), (9, 9))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (None, 1),
        (200, None),
        (None, None),
        (3, -2),
        (-130, 300),
        (None, -1),
        (-5, 2),
        (None, -(10**30)),
    ],
)
def test_open_and_negative_windows(left, right):
    i, j = positions(300, 500)
    before, after = (np.inf if side is None else float(side) for side in (left, right))
    assert_keeps(masks.window(left, right), (i - before <= j) & (j <= i + after), (300, 500))


def nested(steps):
    mask = masks.strided(64)
    for n in range(steps):
        mask = (mask | masks.prefix(n % 5)) & masks.causal()
    return mask


def test_the_deepest_mask_works_everywhere():
    i, j = positions(700)
    expected = (j <= i) & (((i - j) % 64 == 0) | (j < 4))
    assert_keeps(nested(64), expected, (700, 700))
    assert pickle.loads(pickle.dumps(nested(64))) == copy.deepcopy(nested(64))
    assert repr(nested(64)).count("causal") == 64
    q = jax.ShapeDtypeStruct((2048, 1, 8), "float32")
    for _ in range(2):
        jax.eval_shape(lambda q: jsa.attention(q, q, q, nested(64), is_causal=True), q)


def test_masks_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="depth of 128 levels"):
        nested(150)

    def doubled(mask, times):
        return doubled(~mask & mask, times - 1) if times else mask

    with pytest.raises(ValueError, match="131,072 rules"):
        doubled(masks.causal(), 17)


def test_equal_masks_hash_alike():
    def build(ids, block):
        return masks.window(3) & masks.segments(ids) | masks.blocks(np.eye(2), block)

    assert len({build([1, 1, 2], 8), build(np.array([1, 1, 2], np.uint8), (8, 8))}) == 1
    assert len({build([1, 1, 2], 8), build([1, 2, 2], 8), build([1, 1, 2], 16)}) == 3
    assert masks.causal() & masks.prefix(1) != masks.causal() | masks.prefix(1)
    assert masks.strided(4) != masks.chunked(4)
    assert masks.from_function(np.less) == masks.from_function(np.less)
    assert masks.from_function(lambda i, j: i < j) != masks.from_function(lambda i, j: i < j)


def test_a_mask_keeps_its_own_copy_of_the_data():
    ids, layout = np.array([0, 0, 1]), np.ones((1, 1), bool)
    mask = masks.segments(ids) & masks.blocks(layout, 8)
    ids[:], layout[:] = 0, False
    assert mask.to_dense((3, 3)).sum() == 5


def through_a_closure(keep):
    return lambda i, j: keep[i, j]


def through_a_global(keep):
    return eval("lambda i, j: np.equal(keep[i, j], True)", {"keep": keep, "np": np})


def through(holder):
    return lambda i, j: holder.keep[i, j]


def through_a_module(keep):
    settings = ModuleType("settings")
    settings.keep = keep
    return through(settings)


def look_up(keep, i, j):
    return keep[i, j]


COPIED_RULES = {
    "closure": through_a_closure,
    "global": through_a_global,
    "default": lambda keep: lambda i, j, keep=keep: keep[i, j],
    "helper": lambda keep: lambda i, j: look_up(keep, i, j),
    "partial": lambda keep: partial(look_up, keep),
}
OTHER_RULES = {
    "object": lambda keep: through(SimpleNamespace(keep=keep)),
    "module": through_a_module,
    "list": lambda keep: partial(lambda held, i, j: held[0][i, j], [keep]),
}


@pytest.mark.parametrize("name", COPIED_RULES | OTHER_RULES)
def test_a_rule_made_anew_sees_changed_data(name):
    keep, q = np.eye(4, dtype=bool), np.zeros((4, 1, 8), np.float32)
    v = np.arange(32, dtype=np.float32).reshape(q.shape)
    rule = (COPIED_RULES | OTHER_RULES)[name](keep)
    attend = jax.jit(lambda mask: jsa.attention(q, q, v, mask))
    first = masks.from_function(rule)
    np.testing.assert_array_equal(attend(first), v)
    assert (masks.from_function(rule) == first) == (name in COPIED_RULES)
    keep[:] = keep[::-1].copy()
    np.testing.assert_array_equal(attend(masks.from_function(rule)), v[::-1])
    if name in COPIED_RULES:
        np.testing.assert_array_equal(first.to_dense((4, 4)), np.eye(4))


def test_a_rule_keeps_the_numbers_of_its_making():
    made = [masks.from_function(lambda i, j: j < n) for n in (1, 2, 1)]  # noqa: B023
    assert [mask.to_dense((1, 3)).sum() for mask in made] == [1, 2, 1]
    assert made[0] == made[2] != made[1]


def test_a_rule_with_state_is_called_as_given_and_planned_once():
    calls, q = 0, jax.ShapeDtypeStruct((4, 1, 8), "float32")

    def rule(i, j):
        nonlocal calls
        calls += 1
        return j <= i

    mask, counts = masks.from_function(rule), []
    for _ in range(2):
        jax.eval_shape(lambda q: jsa.attention(q, q, q, mask), q)
        counts.append(calls)
    assert counts[0] == counts[1] > 0


def is_before(i, j):
    return j < i


def test_a_rule_can_be_pickled():
    mask = masks.from_function(is_before)
    assert pickle.loads(pickle.dumps(mask)) == mask


@pytest.mark.parametrize(
    "ids",
    [
        np.array([2**32, 0x1E3779B1, 0]),
        np.array([2**64 - 1, 2**64 - 2, 2**32 - 1], np.uint64),
        [2**63 + 1, 2**63, 1],
    ],
)
def test_wide_ids_stay_apart(ids):
    assert_keeps(masks.segments(ids), np.eye(3, dtype=bool), (3, 3))


def test_a_function_sees_only_positions_in_range_and_may_use_jnp():
    table = coin_flips(0, (130, 300))
    assert_keeps(masks.from_function(lambda i, j: table[i, j]), table, table.shape)
    with_jnp = masks.from_function(lambda i, j: jnp.abs(i - j) < 2)
    density = jax.jit(lambda: BlockPattern.from_mask(with_jnp, (4, 4)).density)()
    assert density == 10 / 16


MILLION = 2**20
LONG = {
    "causal": lambda: masks.causal(),
    "window and prefix": lambda: masks.causal() & (masks.window(1023) | masks.prefix(4)),
    "documents": lambda: masks.causal() & masks.segments(np.arange(MILLION) // 32771 * 7919 % 101),
    "chunks and globals": lambda: masks.chunked(1000) | masks.global_tokens([0, 77777]),
    "strided": lambda: masks.causal() & (masks.window(127) | masks.strided(128)),
    "image": lambda: masks.neighborhood((1024, 1024), 6),
}


@pytest.mark.parametrize("name", LONG)
def test_a_million_tokens_plan_without_quadratic_memory(name):
    mask = LONG[name]()
    tracemalloc.start()
    plan = plan_tiles(mask, (MILLION, MILLION))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (MILLION // 128) ** 2  # one byte for each tile
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(plan)) < 10 * MILLION
