"""What `mask_mod` is found to do to whole tiles: never wrong, and exact for the usual functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import coin_flips, normal

from jax_sparse_attn._scores import derivatives
from jax_sparse_attn._scores.bounds import bounds_over_blocks
from jax_sparse_attn._scores.hoisting import Tables
from jax_sparse_attn._scores.nodes import KEY, QUERY
from jax_sparse_attn._scores.program import Program
from jax_sparse_attn._scores.tracing import trace

LINES, SIDE = 12, 8
LENGTH = LINES * SIDE
documents = jnp.asarray(np.repeat(np.arange(4), [20, 36, 7, 33]))
image = jnp.asarray((np.arange(LENGTH) >= 30) & (np.arange(LENGTH) < 70))
layout = jnp.asarray(coin_flips(0, (LINES, LINES)))
x = jnp.asarray(np.cumsum(abs(normal(0, LENGTH))))
wild = jnp.asarray(np.where(coin_flips(1, LENGTH, 0.05), np.nan, normal(1, LENGTH) * 1e38))
huge = jnp.asarray(np.sort(np.random.default_rng(0).integers(-(2**31), 2**31, LENGTH, np.int32)))

USUAL = {
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: abs(i - j) < 20,
    "causal window": lambda i, j: (i - j >= 0) & (i - j < 30),
    "prefix": lambda i, j: (j <= i) | (j < 24),
    "documents": lambda i, j: documents[i] == documents[j],
    "causal documents": lambda i, j: (j <= i) & (documents[i] == documents[j]),
    "image tokens": lambda i, j: (j <= i) | (image[i] & image[j]),
    "chunks": lambda i, j: i // 24 == j // 24,
    "blocks": lambda i, j: layout[i // SIDE, j // SIDE],
    "stripes": lambda i, j: (i - j) % 40 < 18,
    "radius": lambda i, j: (x[i] - x[j]) ** 2 < 300,
    "negated": lambda i, j: ~(documents[i] != documents[j]),
}
OTHERS = {
    "NaN": lambda i, j: wild[i] - wild[j] <= jnp.inf,
    "NaN, negated": lambda i, j: ~(wild[i] * wild[j] > 0),
    "a root": lambda i, j: jnp.sqrt(x[i] - x[j]) < 1e9,
    "a sum that wraps": lambda i, j: huge[i] + huge[j] > 0,
    "a square that wraps": lambda i, j: (i * 999 - j * 998) ** 2 >= 0,
    "unsigned": lambda i, j: i.astype(np.uint32) - 2 * j.astype(np.uint32) < 40,
    "a quotient": lambda i, j: jax.lax.div(i * 9, j - 44) < 7,
    "a float quotient": lambda i, j: x[i] / (x[j] - 30) < 2,
    "a remainder": lambda i, j: jax.lax.rem(i - 2 * j, np.int32(50)) < 9,
    "a shift": lambda i, j: (i - 2 * j) >> (j % 3) < -9,
    "a choice": lambda i, j: jnp.where(image[i], i + j, i - 3 * j) > 60,
    "a table of numbers": lambda i, j: x[(i + j) // 2] > 30,
    "a cast": lambda i, j: (x[i] * 1e8 - x[j] * 1e7).astype(np.int32) > 2**30,
    "relu": lambda i, j: jax.nn.relu(x[i] - x[j]) > 9,
    "a sine": lambda i, j: jnp.sin(x[i] / 20 + x[j] / 30) > 0,
}


def verdicts_and_truth(function):
    """Whether each tile keeps all of its pairs, and any."""
    arrays, tables = [], Tables((1,), (LENGTH, LENGTH), reproducible=False)
    (keeps,) = trace(function, (QUERY, KEY), arrays, "mask_mod")

    @jax.jit
    def verdicts():
        hoisted = derivatives.without_rules(Program(tables.hoist(keeps, arrays, None))).logit
        own, places = [table[0] for table in tables.arrays], jnp.indices((LINES, LINES), np.int32)
        return bounds_over_blocks(hoisted, own, (LINES, LINES), (SIDE, SIDE), *places)

    kept = jax.jit(jax.vmap(function))(*np.indices((LENGTH, LENGTH), np.int32).reshape(2, -1))
    tiles = np.asarray(kept).reshape(LINES, SIDE, LINES, SIDE)
    return np.array(verdicts()), np.array([tiles.all(axis=(1, 3)), tiles.any(axis=(1, 3))])


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_functions_are_judged_exactly(name):
    np.testing.assert_array_equal(*verdicts_and_truth(USUAL[name]))


@pytest.mark.parametrize("name", OTHERS)
def test_no_verdict_is_wrong(name):
    (every, some), (all_kept, any_kept) = verdicts_and_truth(OTHERS[name])
    assert not (every & ~all_kept).any()
    assert not (any_kept & ~some).any()
