"""BlockPattern's constructors, value layout and conversions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import (
    assert_near,
    coin_flips,
    exact_results,
    expand_layout,
    make_inputs,
    normal,
    positions,
    results_of,
)

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, masks

SIZES = [(8, 8), (1, 32), (64, 16), (128, 128), (512, 256), (1, 1), (1, 4), (1024, 2048)]


def expected_coords(blocks, size, kept):
    """The value layout of `blocks`, a list of (row, column) with None for padding."""
    corners = np.array([(-1, -1) if x is None else x for x in blocks]) * size
    coords = corners.T[:, :, None, None] + np.indices(size)[:, None]
    # What lies outside the matrix, on either side, falls on these zeros.
    padded = np.pad(kept, [(0, n) for n in size])
    return np.where(padded[*coords], coords, -1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("shape", [(300, 700), (700, 300)])
def test_every_constructor_gives_the_same_pairs(size, shape):
    i, j = positions(*shape)
    layout = coin_flips(0, (-(-shape[0] // size[0]), -(-shape[1] // size[1])), 0.6)
    layout[0, 0] = True
    whole = expand_layout(layout, size, shape)
    kept = whole & (j <= i)
    touched = sorted({(a // size[0], b // size[1]) for a, b in np.argwhere(kept).tolist()})
    lists = np.where(layout, np.arange(layout.shape[1]), -1)[:, ::-1]
    listed = [None if b < 0 else (a, b) for a, row in enumerate(lists) for b in row]

    for pattern, blocks, pairs in [
        (BlockPattern.from_dense(kept, size), touched, kept),
        (
            BlockPattern.from_mask(masks.blocks(layout, size) & masks.causal(), shape, size),
            touched,
            kept,
        ),
        (
            BlockPattern.from_layout(layout, size, mask=masks.causal(), shape=shape),
            np.argwhere(layout),
            kept,
        ),
        (BlockPattern.from_indices(lists, size, shape), listed, whole),
    ]:
        assert (pattern.shape, pattern.batch_shape, pattern.block_size) == (shape, (), size)
        assert pattern.density == pytest.approx(pairs.mean(), rel=1e-12)
        coords, dense = jax.jit(lambda p: (p.coords(), p.to_dense()))(pattern)
        np.testing.assert_array_equal(coords, expected_coords(blocks, size, pairs))
        np.testing.assert_array_equal(np.asarray(dense), pairs, strict=True)


def test_a_repeated_block_is_padding():
    pattern = BlockPattern.from_indices([[1, 0, 1]], 8, (8, 16))
    np.testing.assert_array_equal(pattern.coords()[1][:, 0, 0], [8, 0, -1])
    assert pattern.density == 1


def test_shorter_matrices_are_padded_at_the_end():
    pattern = BlockPattern.from_layout([[[0, 1]], [[1, 1]], [[0, 0]]], 8)
    assert (pattern.shape, pattern.batch_shape) == ((8, 16), (3,))
    np.testing.assert_array_equal(pattern.coords()[1][..., 0, 0], [[8, -1], [0, 8], [-1, -1]])
    assert pattern.density == 0.5
    assert jax.jit(lambda p: p.density)(pattern) == 0.5


def test_a_layout_broadcasts_against_its_mask():
    mask = masks.per_head([masks.causal(), masks.prefix(3)])
    pattern = BlockPattern.from_layout(np.eye(2), 8, mask=mask)
    expected = mask.to_dense((16, 16)) & expand_layout(np.eye(2, dtype=bool), 8, (16, 16))
    np.testing.assert_array_equal(pattern.to_dense(), expected)


def test_take_and_to_dense_are_inverses_and_broadcast():
    kept, dense = coin_flips(0, (2, 20, 30)), normal(1, (3, 1, 20, 30))
    pattern = BlockPattern.from_dense(kept, 8)
    values = pattern.take(dense)
    assert values.shape == (3, 2, 12, 8, 8)
    padding = np.broadcast_to(pattern.coords()[0] < 0, values.shape)
    assert not values[padding].any()
    restored = pattern.to_dense(jnp.where(padding, jnp.nan, values))
    np.testing.assert_array_equal(restored, np.where(kept, dense, 0))
    np.testing.assert_array_equal(pattern.to_dense(pattern.take(dense[0, 0])), restored[0])


def test_reshape_and_vmap_follow_the_leading_axes():
    kept = coin_flips(0, (6, 20, 30))
    pattern = BlockPattern.from_dense(kept, 16).reshape((2, -1))
    assert pattern.batch_shape == (2, 3)
    np.testing.assert_array_equal(
        jax.vmap(BlockPattern.to_dense)(pattern), kept.reshape(2, 3, 20, 30)
    )


@pytest.mark.parametrize("shape", [(5, 5), (0, 5), (5, 0), (0, 5, 5)])
def test_nothing_kept(shape):
    pattern = BlockPattern.from_dense(np.zeros(shape), 8)
    assert pattern.density == 0
    np.testing.assert_array_equal(
        np.asarray(pattern.to_dense()), np.zeros(shape, bool), strict=True
    )
    assert pattern.take(np.ones(shape)).shape == (*shape[:-2], 0, 8, 8)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        jnp.asarray,
        lambda x: x.astype(np.uint64),
        lambda x: x.astype(np.int8),
        lambda x: x.astype(">i4"),
    ],
)
def test_arrays_as_users_have_them(convert):
    lists, flags = np.array([[2, 0], [1, 127]]), coin_flips(0, (16, 24)).astype(int)
    for build, array in [
        (lambda x: BlockPattern.from_indices(x, (8, 512), (16, 128 * 512)), lists),
        (lambda x: BlockPattern.from_layout(x, 8), flags),
        (BlockPattern.from_dense, flags),
    ]:
        jax.tree.map(np.testing.assert_array_equal, build(convert(array)), build(array))


@pytest.mark.parametrize("dtype", [float, jnp.bfloat16, np.uint8])
def test_any_nonzero_keeps(dtype):
    kept = coin_flips(0, (16, 24))
    np.testing.assert_array_equal(
        BlockPattern.from_dense((3 * kept).astype(dtype)).to_dense(), kept
    )


READERS = [
    BlockPattern.from_dense,
    CSRPattern.from_dense,
    lambda x: BlockPattern.from_layout(x, 8),
    lambda x: BlockPattern.from_layout(x, 8, dynamic=True),
    lambda x: masks.blocks(x, 8),
    lambda x: masks.from_function(lambda i, j: x[i, j]).to_dense(x.shape),
]
KEPT = coin_flips(0, (6, 7))
ADDITIVE = [
    *(np.where(KEPT, 0, x) for x in (-np.inf, -1e9, -1e4, -100.0)),
    np.where(KEPT, 0, jnp.finfo(jnp.bfloat16).min).astype(jnp.bfloat16),
    np.where(KEPT, 0, np.finfo(np.float16).min).astype(np.float16),
    np.where(KEPT, normal(1, KEPT.shape), -1e9),
]
WEIGHTS = [KEPT * x for x in (-1, 1e6 * normal(1, KEPT.shape), -1e3 * abs(normal(1, KEPT.shape)))]


@pytest.mark.parametrize("read", READERS)
def test_additive_masks_are_refused_and_weights_are_not(read):
    for array in ADDITIVE:
        with pytest.raises(ValueError, match=r"additive mask.*x == 0.*bias="):
            read(array)
    for array in WEIGHTS:
        np.testing.assert_equal(*(jax.device_get(jax.tree.flatten(read(x))) for x in (array, KEPT)))


def test_a_traced_additive_layout_keeps_what_was_meant():
    kept = jax.jit(lambda x: BlockPattern.from_layout(x, 8).to_dense()[::8, ::8])
    for array in ADDITIVE + WEIGHTS:
        np.testing.assert_array_equal(kept(array.astype(np.float32)), KEPT)


def test_repeats_in_long_traced_lists_are_padding():
    lists = np.random.default_rng(0).integers(-1, 40, (2, 3, 50))
    lists[0, 0] = 7

    def columns(lists):
        return BlockPattern.from_indices(lists, (1, 8), (3, 320)).coords()[1]

    np.testing.assert_array_equal(jax.jit(columns)(lists), columns(lists))


def test_repr_gives_the_sizes():
    assert repr(BlockPattern.from_mask(masks.causal(), (256, 256), 64)) == (
        "BlockPattern(shape=(256, 256), block_size=(64, 64), batch_shape=(), blocks=10, "
        "density=0.502, tile_fill=0.669, memory=0.00471 MiB)"
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 2), (1, 8192), (1024, 4096)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_narrowest_and_the_largest_blocks_attend_and_are_saved(
    lowering, size, dynamic, tmp_path
):
    shape = (1100, 4200) if size[0] > 1 else (40, 8200 if size[1] > 2 else 333)
    layout = coin_flips(1, tuple(-(-n // side) for n, side in zip(shape, size, strict=True)), 0.6)
    mask, inputs = masks.strided(3), make_inputs("float32", *shape, N=1, D=4)
    pattern = BlockPattern.from_layout(layout, size, mask=mask, shape=shape, dynamic=dynamic)
    jsa.save(tmp_path / "pattern.npz", pattern)
    results = results_of(
        lowering.attention, inputs, jsa.load(tmp_path / "pattern.npz"), precision="highest"
    )
    kept = expand_layout(layout, size, shape) & mask.to_dense(shape)
    assert_near(results, exact_results(inputs, kept), "float32")
