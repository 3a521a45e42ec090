"""Input past a limit is refused before it takes memory, and below them cost follows the pairs."""

import gc
import math
import re
import tracemalloc
import weakref
from functools import partial

import jax
import numpy as np
import pytest
from oracle import way_of

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._plans.engines import cached_plan
from jax_sparse_attn._plans.tiles import TilePlan

MILLION = (2**20, 2**20)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def traced_attention(tokens, head_size, mask=None):
    q = jax.ShapeDtypeStruct((tokens, 1, head_size), "bfloat16")
    return jax.eval_shape(lambda q: jsa.attention(q, q, q, mask), q)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BlockPattern.from_mask(masks.causal(), (2**31, 8)), "limit of 2147482624 tokens"),
        (lambda: traced_attention(2**31, 8), "2147482624"),
        (lambda: traced_attention(8, 577), "576"),
        (lambda: traced_attention(2**30, 8, masks.causal()), "runs of tiles"),
        (lambda: TopKPattern(np.broadcast_to(0, (2**16, 2**15)), 9), "entries in a matrix"),
        (lambda: CSRPattern.from_mask(masks.causal(), MILLION), "pass the mask itself"),
        (lambda: BlockPattern.from_mask(masks.full(), MILLION, 8), "larger blocks"),
    ],
)
def test_past_a_limit(call, message):
    def refused():
        with pytest.raises(ValueError, match=message):
            call()

    assert peak_bytes(refused) < 2**25


def test_too_many_different_tiles(monkeypatch):
    for module in ("cover", "engines"):
        monkeypatch.setattr(f"jax_sparse_attn._plans.{module}.MOST_BIT_MASKS", 8)
    kept = np.random.default_rng(0).random((384, 384)) < 0.5
    with pytest.raises(ValueError, match=r"different partial tiles.*CSRPattern"):
        BlockPattern.from_dense(kept)
    assert way_of(CSRPattern.from_dense(kept)) == "rows"


def graph(tokens):
    return TopKPattern(np.random.default_rng(0).integers(0, tokens, (tokens, 8)), tokens)


def with_mask(mask, tokens):
    return BlockPattern.from_mask(mask, (tokens, tokens))


@pytest.mark.parametrize(
    "build", [graph, partial(with_mask, masks.causal() & (masks.window(511) | masks.prefix(4)))]
)
def test_ten_times_the_pairs_take_ten_times_the_memory(kernels, build):
    def costs(tokens):
        pattern, q = build(tokens), jax.ShapeDtypeStruct((tokens, 2, 32), "bfloat16")
        gradient = jax.jit(jax.grad(lambda q, x: jsa.attention(q, q, q, x).sum()))
        memory = gradient.lower(q, pattern).compile().memory_analysis()
        running = memory.temp_size_in_bytes + memory.argument_size_in_bytes
        return np.array([peak_bytes(lambda: build(tokens)), running])

    assert (costs(163_840) < 12 * costs(16_384)).all()


def scratch_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("mask", "tokens", "keyword"),
    [
        (masks.window(255), 2**17, "query_offset"),
        (masks.window(255), 2**22, "key_mask"),
        (masks.window(255) | masks.prefix(4), 2**20, "segment_ids"),
    ],
)
def test_keywords_take_memory_by_the_kept_tiles(device, mask, tokens, keyword):
    """No array of the program is larger than the query, whatever XLA might fuse."""
    q = jax.ShapeDtypeStruct((1, tokens, 1, 8), "bfloat16")
    given = jax.ShapeDtypeStruct((1,) if keyword == "query_offset" else (1, tokens), "int32")
    gradient = jax.grad(lambda q, x: jsa.attention(q, q, q, mask, **{keyword: x}).sum())
    lowered = jax.jit(gradient).trace(q, given).lower(lowering_platforms=(device,))
    shapes = re.findall(r"tensor<((?:\d+x)+)", lowered.as_text())
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    # The GPU's workspace has 37 numbers for each query.
    assert largest < (40 if device == "cuda" else 9) * tokens


def test_repeats_in_long_lists_take_a_few_times_the_lists(kernels):
    lists = jax.ShapeDtypeStruct((1024, 10_240), "int32")
    build = partial(BlockPattern.from_indices, block_size=(1, 64), shape=(1024, 2**21))
    assert scratch_bytes(build, lists) < 8 * 4 * lists.size


@pytest.mark.parametrize("mode", ["forward", "gradient", "tangent"])
def test_shared_lists_are_not_copied_for_every_query(kernels, mode):
    tokens, heads, length = 327_680, 32, 1000  # A list for every query would take 39 GiB.
    q = jax.ShapeDtypeStruct((1, tokens, heads, 8), "float32")
    lists = jax.ShapeDtypeStruct((1, heads, 1, length), "int32")
    groups = jax.ShapeDtypeStruct((1, heads, tokens), "int32")

    def run(q, biases, lists, groups):
        def attend(q, biases):
            pattern = TopKPattern(lists, tokens, groups=groups)
            return jsa.attention(q, q, q, pattern, is_causal=True, sparse_bias=biases).sum()

        if mode == "tangent":
            return jax.jvp(attend, (q, biases), (q, biases))
        return (jax.grad(attend, (0, 1)) if mode == "gradient" else attend)(q, biases)

    biases = jax.ShapeDtypeStruct((length,), "float32")
    assert scratch_bytes(run, q, biases, lists, groups) < 12 * 4 * q.size


def test_concrete_shared_lists_are_not_copied_either():
    lists, groups = np.arange(1000)[None], np.zeros(327_680, np.int32)
    assert peak_bytes(lambda: repr(TopKPattern(lists, 1000, groups=groups))) < 16 * groups.nbytes


def live_plans():
    gc.collect()
    return sum(isinstance(x, TilePlan) for x in gc.get_objects())


def sequence_parallel(*arguments):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jsa.sequence_parallel_attention(*arguments, mesh=mesh, axis="x")


@pytest.mark.parametrize("attention", [jsa.attention, sequence_parallel])
def test_masks_and_their_plans_are_freed(attention):
    q = jax.ShapeDtypeStruct((128, 1, 8), "float32")

    def use(seed):
        mask = masks.blocks(np.random.default_rng(seed).random((16, 16)) < 0.5, 8)
        jax.eval_shape(lambda q: attention(q, q, q, mask), q)
        return weakref.ref(mask)

    used = [use(seed) for seed in range(40)]
    plans = live_plans()
    used += [use(seed) for seed in range(40, 80)]
    assert live_plans() <= plans
    assert sum(mask() is not None for mask in used) <= 32


def test_a_held_or_recent_mask_is_not_traced_again(monkeypatch):
    q, held, planned = jax.ShapeDtypeStruct((8, 1, 8), "float32"), masks.window(1234), []
    monkeypatch.setattr(
        "jax_sparse_attn._frontend.problem.cached_plan",
        lambda *x: planned.append(None) or cached_plan(*x),
    )
    for mask in (held, *(masks.window(2000 + n) for n in [*range(40), 39, 38]), held):
        jax.eval_shape(partial(jsa.attention, pattern=mask, is_causal=True), q, q, q)
    assert len(planned) == 41
