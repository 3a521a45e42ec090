"""One suite for every backend: out, lse and all gradients against a float64 dense result."""

import functools
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest
from oracle import (
    DTYPES,
    NAMES,
    assert_as_accurate,
    assert_conforms,
    coin_flips,
    count_listed,
    exact_results,
    expand_layout,
    make_inputs,
    plain_results,
    positions,
    results_of,
    way_of,
)

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

TENSOR_CORE_AND_GENERAL = ("bfloat16", "float32")


@dataclass
class Case:
    sizes: dict
    kept: object = True
    pattern: object = None
    options: dict = field(default_factory=dict)


CASES = {}
IN_PLAIN_XLA = set()
IN_FURTHER_DTYPES = set()


def case(dtypes, **variants):
    """Registers a builder of cases, for each dtype and each value of its one parameter."""

    def register(build):
        parameter, values = next(iter(variants.items()), (None, [None]))
        for value in values:
            name = build.__name__ + (f"-{value}".replace(" ", "") if variants else "")
            for dtype in dtypes:
                CASES[f"{name}-{dtype}"] = dtype, build, (value,) if variants else ()
            IN_FURTHER_DTYPES.update(f"{name}-{dtype}" for dtype in dtypes[:-1])
            if value == values[0] or parameter not in ("head_size", "sizes"):
                IN_PLAIN_XLA.add(f"{name}-{dtypes[len(IN_PLAIN_XLA) % len(dtypes)]}")
        return build

    return register


@case(DTYPES, head_size=[32, 64, 128, 256])
def window_and_prefix(head_size):
    i, j = positions(600)
    pattern = masks.causal() & (masks.window(299) | masks.prefix(4))
    return Case({"T": 600, "D": head_size}, (j <= i) & ((i - j < 300) | (j < 4)), pattern)


@case(DTYPES, sizes=[(1, 1), (20, 7), (96, 96), (192, 128), (40, 200), (264, 16), (576, 512)])
def odd_head_sizes(sizes):
    i, j = positions(150, 270)
    shape = {"T": 150, "S": 270, "D": sizes[0], "Dv": sizes[1]}
    return Case(shape, j <= i + 140, masks.window(1000, 140))


@case(("bfloat16",), sizes=[(24, 24), (64, 64), (128, 128), (192, 128), (256, 256)])
def reproducible(sizes):
    return Case({"T": 150, "D": sizes[0], "Dv": sizes[1]}, options={"reproducible": True})


@case(TENSOR_CORE_AND_GENERAL, lengths=[(1, 300), (300, 5), (128, 128), (129, 511)])
def all_pairs(lengths):
    return Case({"T": lengths[0], "S": lengths[1], "batch": (), "D": 128})


@case(TENSOR_CORE_AND_GENERAL, lengths=[(200, 450), (450, 200)])
def is_causal_alone(lengths):
    i, j = positions(*lengths)
    return Case({"T": lengths[0], "S": lengths[1]}, j <= i, options={"is_causal": True})


@case(TENSOR_CORE_AND_GENERAL, size=[8, 16, 32, 64, 128, 256, 512, (1, 64), (8, 256), (512, 16)])
def random_blocks(size):
    shape, (bq, bk) = (530, 700), np.broadcast_to(size, 2)
    layout = coin_flips(0, (2, -(-shape[0] // bq), -(-shape[1] // bk)), 0.4)
    pattern = BlockPattern.from_layout(layout, size, shape=shape)
    return Case({"T": 530, "S": 700, "D": 32}, expand_layout(layout, size, shape), pattern)


@case(TENSOR_CORE_AND_GENERAL, leading=[(), (2,), (6,), (3, 1), (3, 2), (2, 1, 1), (2, 3, 6)])
def grouped_heads_and_leading_axes(leading):
    kept = coin_flips(1, (*leading, 140, 260), 0.2)
    kept[..., 128:256] &= coin_flips(2, (*leading, 1, 1))
    by_query_head = kept.repeat(3, axis=-3) if leading[-1:] == (2,) else kept
    sizes = {"T": 140, "S": 260, "batch": (2, 3), "N": 6, "K": 2, "D": 16}
    return Case(sizes, by_query_head, BlockPattern.from_dense(kept))


@case(DTYPES, head_size=[64, 128, 256])
def pattern_cut_by_keywords(head_size):
    i, j = positions(520)
    layout = coin_flips(3, (2, 5, 5), 0.7)
    key_mask = coin_flips(4, (2, 520), 0.8)
    key_mask[0, :128], key_mask[1, 128:256] = True, False
    kept = expand_layout(layout, 128, (520, 520)) & (j <= i) & key_mask[:, None, None]
    pattern = BlockPattern.from_layout(layout, 128, shape=(520, 520))
    sizes = {"T": 520, "batch": (2,), "K": 1, "D": head_size}
    return Case(sizes, kept, pattern, {"is_causal": True, "key_mask": key_mask})


@case(TENSOR_CORE_AND_GENERAL, scale=[-0.3, 0.0, 1.0])
def any_scale(scale):
    i, j = positions(300)
    return Case({"T": 300}, (i - j) % 3 == 0, masks.strided(3), {"scale": scale})


@case(["bfloat16"], head_size=[64, 128, 256])
def more_work_than_multiprocessors(head_size):
    # A persistent block then runs many lists in a row, empty ones among them. There are also
    # enough key heads for each to sum its whole group, with a layout for each query head.
    layout = coin_flips(5, (16, 2, 3), 0.45)
    pattern = BlockPattern.from_layout(layout, 128, shape=(140, 260))
    sizes = {"T": 140, "S": 260, "batch": (11,), "N": 16, "K": 8, "D": head_size, "Dv": 32}
    return Case(sizes, expand_layout(layout, 128, (140, 260)), pattern)


@case(TENSOR_CORE_AND_GENERAL)
def long_lists():
    i, j = positions(2200)
    return Case({"T": 2200, "N": 1, "D": 128}, j <= i, masks.causal())


@case(DTYPES, sizes=[(5, 3), (64, 40), (128, 128), (200, 576)])
def lists_with_padding_and_repeats(sizes):
    lists = np.random.default_rng(6).integers(-1, 50, (2, 2, 70, 37))
    lists[:, :, 3] = -1
    shape = {"T": 70, "S": 50, "batch": (2,), "N": 4, "K": 2, "D": sizes[0], "Dv": sizes[1]}
    return Case(shape, count_listed(lists, 50).repeat(2, axis=1), TopKPattern(lists, 50))


@case(TENSOR_CORE_AND_GENERAL, dynamic=[False, True])
def graph_with_hubs(dynamic):
    # Rows and columns long enough to be cut into pieces, of which a keyword empties some.
    i, j = positions(1300, 1200)
    kept = coin_flips(7, (2, 1300, 1200), 0.002)
    kept[0, [0, 1250, 1251]] = kept[0, :, 5] = kept[1, -1] = kept[1, :, [0, 1]] = True
    key_mask = (j < 100) | (j > 1150)
    padded = CSRPattern.from_dense(kept)
    pattern = CSRPattern(padded.indptr, padded.indices, padded.shape, dynamic=dynamic)
    assert way_of(pattern) == way_of(pattern, "sm_90", "bfloat16") == "rows"
    options = {"is_causal": True, "key_mask": key_mask} if dynamic else {}
    sizes = {"T": 1300, "S": 1200, "K": 1, "D": 32}
    return Case(sizes, kept & (j <= i) & key_mask if dynamic else kept, pattern, options)


@case(TENSOR_CORE_AND_GENERAL, size=[(1, 8), (8, 8)])
def scattered_blocks_on_rows(size):
    # With one line of blocks each way that is long enough to be cut into pieces.
    shape = (1500, 1490)
    layout = coin_flips(9, tuple(-(-np.array(shape) // size)), 0.002)
    layout[-1] = layout[:, 2] = True
    pattern = BlockPattern.from_layout(layout, size, shape=shape)
    assert way_of(pattern, "sm_90") == "rows"
    sizes = {"T": shape[0], "S": shape[1], "K": 1, "D": 32}
    return Case(sizes, expand_layout(layout, size, shape), pattern)


@case(TENSOR_CORE_AND_GENERAL)
def scattered_rule():
    i, j = positions(700)
    return Case({"T": 700}, (i - j) % 150 == 0, masks.strided(150))


@case(TENSOR_CORE_AND_GENERAL, share=[0.04, 0.5])
def random_pairs(share):
    kept = coin_flips(8, (250, 380), share)
    return Case({"T": 250, "S": 380, "batch": (2,)}, kept, CSRPattern.from_dense(kept))


@functools.lru_cache(maxsize=1)
def prepared(name):
    dtype, build, arguments = CASES[name]
    found = build(*arguments)
    inputs, options = make_inputs(dtype, **found.sizes), {"precision": "highest", **found.options}
    exact = exact_results(inputs, found.kept, options.get("scale"))
    # The reference is slow to scatter a pattern's entries, and does it alike in every dtype.
    is_stored = isinstance(found.pattern, (BlockPattern, CSRPattern))
    if is_stored and name in IN_FURTHER_DTYPES:
        plain = plain_results(inputs, mask=found.kept, **options)
    else:
        plain = plain_results(inputs, found.pattern, **options)
    return inputs, found.pattern, options, plain, exact


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(x, marks=() if x in IN_PLAIN_XLA else pytest.mark.kernels_only) for x in CASES
    ],
)
def name(request):
    """Module scope runs a case on all backends in a row, so that it is prepared once."""
    return request.param


def test_conforms(name, backend):
    inputs, pattern, options, plain, exact = prepared(name)
    assert_as_accurate(results_of(backend.attention, inputs, pattern, **options), plain, exact)


@pytest.mark.parametrize(("T", "D"), [(64, 32), (200, 64)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_that_rise_along_the_row(backend, dtype, T, D):
    """The running maximum moves at every step, by less and by more than kernels put up with."""
    inputs = make_inputs(dtype, T, 900, D=D)
    inputs[0][..., 0] = np.linspace(-8, 8, T)[None, :, None]
    inputs[1][..., 0] = np.linspace(-16, 16, 900)[None, :, None]
    # Multiples of 1/8 make the products exact, so that their order of summation plays no part.
    inputs[:2] = ((np.round(8 * x) / 8).astype(x.dtype) for x in inputs[:2])
    options = {"precision": "highest"}
    assert_as_accurate(
        results_of(backend.attention, inputs, **options),
        plain_results(inputs, **options),
        exact_results(inputs, True),
    )


@pytest.mark.parametrize("dtype", TENSOR_CORE_AND_GENERAL)
def test_few_queries_against_many_keys(kernels, dtype):
    """With no gradient, a GPU splits the keys and merges the parts."""
    inputs = make_inputs(dtype, 3, 9000, N=8, K=2)
    results = jax.device_get(kernels.attention(*inputs[:3], return_lse=True, precision="highest"))
    assert_as_accurate(
        results, plain_results(inputs)[:2], exact_results(inputs, True)[:2], NAMES[:2]
    )


@pytest.mark.parametrize("dtype", TENSOR_CORE_AND_GENERAL)
@pytest.mark.parametrize("queries", [1, 300])
def test_a_single_key(backend, dtype, queries):
    inputs = make_inputs(dtype, queries, 1, D=128)
    # The scores' gradient is here the difference of two equal dot products, which a dense softmax
    # cancels exactly and a tiled one to rounding. Small integers take that rounding away.
    inputs[2:4] = (np.round(x).astype(x.dtype) for x in inputs[2:4])
    assert_conforms(backend, inputs, True)


def test_default_precision_is_as_good_as_this_device_gives_jnp(backend):
    i, j = positions(400)
    inputs = make_inputs("float32", 400)
    assert_as_accurate(
        results_of(backend.attention, inputs, is_causal=True),
        results_of(jsa.reference.attention, inputs, is_causal=True),
        exact_results(inputs, j <= i),
    )


def test_precision_follows_the_default_matmul_precision(backend):
    inputs = make_inputs("float32", 200)
    with jax.default_matmul_precision("float32"):
        results = results_of(backend.attention, inputs)
    assert_as_accurate(results, plain_results(inputs), exact_results(inputs, True))


def test_reference_agrees_with_jax_nn():
    q, k, v = make_inputs("float32", 50, 70, batch=(2,), N=4, K=2, D=16)[:3]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.nn.dot_product_attention(q, k, v, local_window_size=(9, 3), scale=0.4)
        result = jsa.reference.attention(q, k, v, masks.window(9, 3), scale=0.4)
    np.testing.assert_allclose(result, expected, atol=2e-6)
