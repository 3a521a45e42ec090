"""The models of docs/recipes.md, each beside a dense version that is written another way."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_near, normal
from scipy import sparse
from scipy.spatial import ConvexHull

import jax_sparse_attn as jsa

recipes = SimpleNamespace()
page = (Path(__file__).parent.parent / "docs/recipes.md").read_text()
exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), vars(recipes))

T, N = 150, 4
i, j = np.ogrid[:T, :T]
documents = np.stack([np.repeat([0, 1, 2], [40, 3, 107]), np.repeat([0, 1], [131, 19])])
same_document = (documents[:, :, None] == documents[:, None])[:, None]
is_token = np.arange(T) < np.array([[T], [110]])


def qkv(*tokens, key_heads=N, seed=0):
    return [normal(seed + n, (2, *tokens, x, 8)) for n, x in enumerate([N, key_heads, key_heads])]


def dense(q, k, v, kept, bias=0, scale=8**-0.5):
    k, v = (jnp.repeat(x, N // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.where(kept, scale * jnp.einsum("btnd,bsnd->bnts", q, k) + bias, -jnp.inf)
    return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), v)


def assert_same(recipe, dense_version, arrays, *fixed):
    """In the result and the gradients of `arrays`. The recipe gets `fixed` traced."""

    def results(function, arrays, *fixed):
        out, pull_back = jax.vjp(lambda x: function(*x, *fixed), arrays)
        return out, pull_back(jnp.cos(out))

    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        expected = jax.jit(partial(results, dense_version))(arrays)
        assert_near(jax.jit(partial(results, recipe))(arrays, *fixed), expected, "float32")


@pytest.mark.parametrize("window", [32, None])
def test_gemma3(window):
    image, kept = np.zeros((2, T), int), np.tile((j <= i) & (i - j < (window or T)), (2, 1, 1, 1))
    for number, (example, first) in enumerate([(0, 5), (0, 21), (1, 120)], 1):
        image[example, first : first + 16] = number
        kept[example, 0, first : first + 16, first : first + 16] = True
    recipe = partial(recipes.gemma3, scale=0.2, window=window, image_tokens=16)
    assert_same(recipe, partial(dense, kept=kept, scale=0.2), qkv(T, key_heads=2), image)


@pytest.mark.parametrize("window", [16, None])
def test_gpt_oss(window):
    def with_one_more_key(q, k, v, sinks):
        k, v = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (k, v))
        kept = (j <= i) & (i - j < (window or T)) & same_document
        kept = np.pad(kept, [(0, 0)] * 3 + [(0, 1)], constant_values=True)
        return dense(q, k, v, kept, sinks[:, None, None] * (np.arange(T + 1) == T))

    arrays = [*qkv(T, key_heads=1), normal(3, N)]
    assert_same(partial(recipes.gpt_oss, window=window), with_one_more_key, arrays, documents)


def test_llama4():
    positions = (same_document & (j < i)).sum(axis=-1)[:, 0]
    same_chunk = positions[:, None, :, None] // 32 == positions[:, None, None] // 32
    expected = partial(dense, kept=(j <= i) & same_document & same_chunk)
    assert_same(partial(recipes.llama4, chunk=32), expected, qkv(T, key_heads=2), positions)


def test_longformer():
    chosen = np.array([[0, 70, 71], [9, -1, -1]])
    is_global = (np.arange(T)[:, None] == chosen[:, None]).any(axis=-1)

    def twice(local_qkv, global_qkv):
        keys = is_token[:, None, None]
        local = dense(*local_qkv, ((abs(i - j) <= 8) | is_global[:, None, None]) & keys)
        return jnp.where(is_global[..., None, None], dense(*global_qkv, keys), local)

    arrays = [qkv(T), qkv(T, seed=3)]
    assert_same(partial(recipes.longformer, window=16), twice, arrays, chosen, is_token)


def test_bigbird():
    pattern = recipes.bigbird(96, N, block=8, random_blocks=2)
    kept = np.array(pattern.to_dense())
    blocks = kept[0, :, ::8, ::8]
    assert blocks[:, [0, -1]].all()
    assert blocks[..., [0, -1]].all()
    assert all(blocks.diagonal(offset, 1, 2).all() for offset in (-1, 0, 1))
    assert (blocks.sum(axis=-1) == [12, 6, *[7] * 8, 6, 12]).all()
    assert (blocks[0] != blocks[1]).any()
    assert_same(jsa.attention, partial(dense, kept=kept), qkv(96), pattern)


@pytest.mark.parametrize("shift", [2, 0])
def test_swin(shift):
    def on_the_whole_image(q, k, v, table):
        places = np.divmod(np.arange(8 * 12), 12)
        kept = np.logical_and(*((x[:, None] - shift) // 4 == (x - shift) // 4 for x in places))
        down, across = ((x[:, None] - x + 3).clip(0, 6) for x in places)
        tokens = (x.reshape(2, -1, N, 8) for x in (q, k, v))
        return dense(*tokens, kept, table[:, down, across]).reshape(q.shape)

    arrays = [*qkv(8, 12), normal(3, (N, 7, 7))]
    assert_same(partial(recipes.swin, side=4, shift=shift), on_the_whole_image, arrays)


def test_sliding_tiles():
    grid, tile, reach = np.array([[4, 8, 10], [2, 2, 2], [0, 1, 1]])
    tiles = np.stack(np.unravel_index(np.arange(320), grid), axis=-1) // tile
    centres = tiles.clip(reach, grid // tile - 1 - reach)
    kept = np.pad((abs(centres[:, None] - tiles) <= reach).all(axis=-1), (0, 5), constant_values=1)
    mask = recipes.sliding_tiles(5, (4, 8, 10), (2, 6, 6), (2, 2, 2))
    assert_same(partial(jsa.attention, pattern=mask), partial(dense, kept=kept), qkv(325))


def test_atom_attention():
    def with_a_square_bias(q, k, v, pair_bias):
        centre = i // 32 * 32 + 15.5
        bias = pair_bias[:, :, i // 32, i % 32, (j - centre + 63.5).astype(int).clip(0, 127)]
        return dense(q, k, v, (abs(j - centre) < 64) & is_token[:, None, None], bias)

    arrays = [*qkv(T), normal(3, (2, N, 5, 32, 128))]
    assert_same(recipes.atom_attention, with_a_square_bias, arrays, is_token)


def test_gencast():
    points = normal(0, (T, 3))
    faces = ConvexHull(points / np.linalg.norm(points, axis=1, keepdims=True)).simplices
    adjacent = np.zeros((T, T))
    adjacent[faces[:, :, None], faces[:, None]] = 1
    kept = sparse.csgraph.shortest_path(adjacent) <= 3
    assert_same(jsa.attention, partial(dense, kept=kept), qkv(T), recipes.gencast(faces, 3))


def padded_graphs():
    """Senders and receivers of distinct edges, and each edge's pair as a one-hot matrix."""
    rng = np.random.default_rng(0)
    others = np.flatnonzero(1 - np.eye(12))
    pairs = np.stack([[*13 * np.arange(12), *rng.permutation(others)[:48]] for _ in range(2)])
    pairs[0, 50:] = -1
    receivers, senders = (np.where(pairs < 0, -1, x) for x in np.divmod(pairs, 12))
    return senders, receivers, np.float32(pairs[..., None] == np.arange(144)).reshape(2, -1, 12, 12)


def over_neighbours(one_hot, scores, messages):
    weights = jax.nn.softmax(jnp.where(one_hot.any(axis=1)[..., None], scores, -jnp.inf), axis=2)
    return (weights[..., None] * messages).sum(axis=2)


def test_transformer_conv():
    *ends, one_hot = padded_graphs()

    def by_pair(q, k, v, edges):
        edges = jnp.einsum("bned,bets->btsnd", edges, one_hot)
        scores = (q[:, :, None] * (k[:, None] + edges)).sum(axis=-1) * 8**-0.5
        return over_neighbours(one_hot, scores, v[:, None] + edges)

    assert_same(recipes.transformer_conv, by_pair, [*qkv(12), normal(3, (2, N, 60, 8))], *ends)


def test_gatv2():
    *ends, one_hot = padded_graphs()

    def by_pair(targets, sources, edges, a):
        hidden = targets[:, :, None] + sources[:, None]
        hidden += jnp.einsum("bned,bets->btsnd", edges, one_hot)
        scores = jnp.einsum("btsnd,nd->btsn", jax.nn.leaky_relu(hidden, 0.2), a)
        return over_neighbours(one_hot, scores, sources[:, None])

    arrays = [*qkv(12)[:2], normal(3, (2, N, 60, 8)), normal(4, (N, 8))]
    assert_same(recipes.gatv2, by_pair, arrays, *ends)
