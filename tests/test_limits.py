"""Input past a limit is refused before it takes memory, and below them cost follows the pairs."""

import tracemalloc
from functools import partial

import jax
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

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
    assert repr(CSRPattern.from_dense(kept)).endswith("runs on rows)")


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
