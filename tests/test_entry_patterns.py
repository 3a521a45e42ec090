"""CSRPattern and TopKPattern: constructors, value layouts, and indices that arrive traced."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse
from oracle import (
    coin_flips,
    make_inputs,
    normal,
    positions,
    results_of,
)

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks


def assert_coords(pattern, rows, columns):
    np.testing.assert_array_equal(jax.jit(lambda p: p.coords())(pattern), [rows, columns])


@pytest.mark.parametrize("shape", [(140, 300), (300, 140)])
def test_dense_arrays_and_masks_are_stored_row_major(shape):
    i, j = positions(*shape)
    kept = ((i - j) % 7 == 0) | (j < 130)
    for pattern in (
        CSRPattern.from_dense(kept * -0.5),
        CSRPattern.from_mask(masks.strided(7) | masks.prefix(130), shape),
    ):
        assert (pattern.shape, pattern.nnz, pattern.density) == (shape, kept.sum(), kept.mean())
        assert_coords(pattern, *np.nonzero(kept))
        np.testing.assert_array_equal(pattern.indptr, np.r_[0, kept.sum(axis=1).cumsum()])
        np.testing.assert_array_equal(pattern.indices, np.nonzero(kept)[1])


def test_shorter_matrices_are_padded_at_the_end():
    pattern = CSRPattern.from_dense([[[0, 1], [0, 0]], [[1, 0], [1, 1]]])
    assert_coords(pattern, [[0, -1, -1], [0, 1, 1]], [[1, -1, -1], [0, 0, 1]])
    assert pattern.reshape((2, 1)).batch_shape == (2, 1)
    assert_coords(CSRPattern([0, 1], np.array([1, 99], np.uint8), (1, 2)), [0, -1], [1, -1])


@pytest.mark.parametrize("build", ["concrete", "dynamic", "traced"])
def test_coo_keeps_the_order_given_and_counts_repeats(build):
    rows, columns = np.array([[2, 0, -1, 2, 1, 0], [1, 3, 0, 1, -1, 0]])

    def from_coo(rows, columns):
        return CSRPattern.from_coo(rows, columns, (3, 4), dynamic=build == "dynamic")

    pattern = (jax.jit(from_coo) if build == "traced" else from_coo)(rows, columns)
    assert_coords(pattern, [2, 0, -1, 2, -1, 0], [1, 3, -1, 1, -1, 0])
    dense = pattern.to_dense(np.array([1.0, 2, np.nan, 4, np.nan, 6]))
    np.testing.assert_array_equal(dense, [[6, 0, 0, 2], [0, 0, 0, 0], [0, 5, 0, 0]])
    np.testing.assert_array_equal(pattern.take(dense), [5, 2, 0, 5, 0, 6])
    np.testing.assert_array_equal(pattern.to_dense(), dense != 0)


@pytest.mark.parametrize("count", [2**15 - 1, 2**15, 2**15 + 1])
def test_traced_coo_where_rows_times_entries_pass_31_bits(count):
    rng, side = np.random.default_rng(0), 2**16 - 1
    ends = np.stack([rng.choice([-1, 0, 7, side - 1], count), rng.integers(side, size=count)])
    ends[0, -1] = -1
    build = partial(CSRPattern.from_coo, shape=(side, side))
    traced, concrete = jax.jit(build)(*ends), build(*ends)
    np.testing.assert_array_equal(traced.indices, concrete.indices)
    assert_coords(traced, *concrete.coords())


@pytest.mark.parametrize("layout", ["csr", "coo", "csc", "lil", "dok", "bsr"])
@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_scipy_formats(kind, layout):
    unsorted = kind(([1.0, 2, 3, 4], [4, 0, 2, 1], [0, 2, 2, 4]), shape=(3, 5))
    matrix = unsorted.asformat(layout, copy=True)
    values = matrix.data if layout == "coo" else matrix.tocsr().data
    pattern = CSRPattern.from_sparse(matrix)
    np.testing.assert_array_equal(pattern.to_dense(values), unsorted.toarray())


def test_stored_zeros_are_entries():
    assert_coords(CSRPattern.from_sparse(scipy.sparse.csr_array(([0.0], [1], [0, 1]))), [0], [1])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_jax_formats_with_their_own_padding(kind, traced):
    dense = normal(0, (2, 5, 7)) * coin_flips(0, (2, 5, 7), 0.3)
    matrix = kind.fromdense(dense, n_batch=1, nse=20)
    pattern = (jax.jit(CSRPattern.from_sparse) if traced else CSRPattern.from_sparse)(matrix)
    np.testing.assert_array_equal(pattern.to_dense(matrix.data), dense)
    np.testing.assert_array_equal(pattern.to_dense(), dense != 0)


@pytest.mark.parametrize("traced", [False, True])
def test_groups_name_each_querys_list(traced):
    def build(lists, groups):
        return TopKPattern(lists, 9, groups=groups)

    pattern = (jax.jit(build) if traced else build)(
        np.array([[8, -1], [3, 3]]), np.array([1, -1, 0])
    )
    assert (pattern.shape, pattern.density) == ((3, 9), 3 / 27)
    assert_coords(pattern, [[0, 0], [-1, -1], [2, -1]], [[3, 3], [-1, -1], [8, -1]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_traced_indices_out_of_range_are_padding(dtype):
    most = np.iinfo(dtype).max
    lists = np.array([[3, 100, most, most // 2 + 4]], dtype)
    with jax.enable_x64():
        assert_coords(
            jax.jit(lambda x: TopKPattern(x, 9))(lists), [[0, -1, -1, -1]], [[3, -1, -1, -1]]
        )


@pytest.mark.parametrize("padding", [16, 2**32 + 1, -2])
@pytest.mark.parametrize(
    "build",
    [
        lambda x, **how: CSRPattern.from_coo([0, x, 1], [1, 1, x], (16, 16), **how),
        lambda x, **how: CSRPattern([0, 2], [1, x], (1, 16), **how),
        lambda x, **how: TopKPattern([[1, x]], 16, **how),
        lambda x, **how: TopKPattern([[1]] * 16, 16, groups=[0, x], **how),
        lambda x, **how: BlockPattern.from_indices([[x, 1]], 8, (8, 128), **how),
    ],
)
def test_a_dynamic_pattern_takes_any_index_out_of_range_for_padding(build, padding):
    jax.tree.map(np.testing.assert_array_equal, *(build(x, dynamic=True) for x in (padding, -1)))
    with pytest.raises(ValueError, match=f"is {padding}.*dynamic=True"):
        build(padding)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_no_entries(shape):
    batch, queries, _ = shape
    inputs = make_inputs("float32", queries, 5, batch=(batch,))
    top_k = TopKPattern(np.zeros(shape, int)[:, None], 5)
    assert top_k.coords()[0].shape == (batch, 1, *shape[1:])
    for pattern in (top_k, CSRPattern.from_dense(np.zeros((batch, 1, queries, 5)))):
        out, lse, *gradients = results_of(jsa.attention, inputs, pattern)
        assert not any(x.any() for x in (out, *gradients))
        assert np.isneginf(lse).all()


@pytest.mark.usefixtures("float64")
def test_new_graphs_compile_once_and_stack(lowering):
    q, k, v = make_inputs("float64", 30, batch=())[:3]
    edges = np.random.default_rng(0).integers(-1, 30, (3, 2, 80))
    graphs = [CSRPattern.from_coo(*pairs, (30, 30), dynamic=True) for pairs in edges]
    traces = []

    @jax.jit
    def gradient(graph):
        traces.append(None)
        return jax.grad(lambda k: (lowering.attention(q, k, v, graph) ** 2).sum())(k)

    one_by_one = [gradient(graph) for graph in graphs]
    assert len(traces) == 1
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *graphs)
    np.testing.assert_allclose(jax.vmap(gradient)(stacked), one_by_one, atol=1e-12)


def test_patterns_are_immutable():
    with pytest.raises(AttributeError, match="immutable"):
        TopKPattern([[0]], 1).shape = (2, 2)
