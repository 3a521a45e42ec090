"""Seeded random pairs come unchanged through every constructor, conversion and a file."""

import os

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse
from oracle import expand_layout

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks
from jax_sparse_attn._patterns.picture import densities_by_square

SEEDS = range(int(os.environ.get("JSA_TEST_SEEDS", 3)))
INDEX_TYPES = ("int16", "int32", "int64")


def shuffled_lists(rng, kept):
    """Each row's kept columns, with -1 anywhere among them."""
    order = np.argsort(~kept, axis=-1, kind="stable")[..., : kept.sum(axis=-1).max() + 2]
    lists = np.where(np.take_along_axis(kept, order, axis=-1), order, -1)
    return rng.permuted(lists, axis=-1).astype(rng.choice(INDEX_TYPES))


def random_pairs(rng):
    """A rectangle of whole blocks, cut off at its edges."""
    block = int(rng.choice([1, 8, 32, 256])), int(rng.choice([8, 16, 128]))
    shape = tuple(map(int, rng.integers(1, 300, 2)))
    grid = [-(-n // side) for n, side in zip(shape, block, strict=True)]
    layout = rng.random(grid) < rng.uniform(0.1, 0.9)
    return block, shape, layout, expand_layout(layout, block, shape)


def constructors(rng, block, shape, layout, kept):
    rows, columns = rng.permutation(np.argwhere(kept)).astype(rng.choice(["uint16", "int64"])).T
    flags = (kept * rng.integers(1, 9, shape)).astype(rng.choice(["bool", "int8", "float32"]))
    matrix, dynamic = scipy.sparse.csr_array(flags), bool(rng.integers(2))
    distinct, groups = np.unique(kept, axis=0, return_inverse=True)
    other_block = int(rng.choice([8, 64, 512]))
    yield BlockPattern.from_layout(layout.tolist(), block, shape=shape, dynamic=dynamic)
    yield BlockPattern.from_indices(shuffled_lists(rng, layout), block, shape, dynamic=dynamic)
    yield BlockPattern.from_dense(np.asfortranarray(flags), other_block)
    yield BlockPattern.from_mask(masks.blocks(layout, block), shape, other_block)
    yield CSRPattern(matrix.indptr, matrix.indices, shape, dynamic=dynamic)
    yield CSRPattern.from_coo(rows, columns, shape, dynamic=not dynamic)
    yield CSRPattern.from_dense(flags)
    yield CSRPattern.from_mask(masks.from_function(lambda i, j: kept[i, j]), shape)
    yield CSRPattern.from_sparse(matrix.asformat(rng.choice(["coo", "csc", "lil", "dok"])))
    yield CSRPattern.from_sparse(sparse.BCOO.from_scipy_sparse(matrix))
    yield CSRPattern.from_sparse(sparse.BCSR.from_scipy_sparse(matrix))
    yield TopKPattern(shuffled_lists(rng, kept), shape[1], dynamic=dynamic)
    yield TopKPattern(shuffled_lists(rng, distinct), shape[1], groups=groups.ravel())


@jax.jit
def conversions(pattern, values):
    return pattern.to_dense(), pattern.to_dense(pattern.take(values)), pattern.coords()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_constructor_conversion_and_file_keeps_the_pairs(seed, tmp_path):
    rng = np.random.default_rng(seed)
    *_, kept = drawn = random_pairs(rng)
    values = rng.random(kept.shape, np.float32)
    for made in constructors(rng, *drawn):
        jsa.save(tmp_path / "x", made)
        for pattern in (made, jsa.load(tmp_path / "x")):
            dense, placed, (rows, columns) = jax.device_get(conversions(pattern, values))
            assert np.array_equal(dense, kept), pattern
            assert np.array_equal(placed, values * kept), pattern
            assert np.array_equal(
                np.sort((rows * kept.shape[1] + columns)[rows >= 0]), np.flatnonzero(kept)
            )
            assert pattern.density == pytest.approx(kept.mean())
            assert np.array_equal(densities_by_square(jax.device_get(pattern._stored))[0], kept), (
                pattern
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_packing_and_a_file_keep_a_matrix(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, [3, 40, 700])[seed % 2 :]
    w = rng.standard_normal(shape) * (rng.random(shape) < rng.random())
    w = w.astype(jax.numpy.dtype(("bfloat16", "float16", "float32")[seed % 3]))
    jsa.save(tmp_path / "x", jsa.pack(w))
    assert np.array_equal(jsa.load(tmp_path / "x").unpack(), w)
