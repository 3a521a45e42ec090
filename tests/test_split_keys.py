"""Split-K in `attention` on a GPU: every kernel with every keyword, and caches of any lengths."""

from functools import partial

import jax
import numpy as np
import pytest
from conftest import BACKENDS
from oracle import assert_near, make_inputs
from test_routes import KEYWORDS, in_dtype, listed_blocks, spoil_excluded_keys

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

AT_THE_END = {"query_offset": np.array([2190, 900])}
# By the route on Hopper: a pattern, keywords, the queries and keys, and other sizes.
CALLS = {
    "GQA packing, split-K, wgmma": (masks.causal, AT_THE_END, 3, 2200, {"N": 10, "K": 2}),
    "GQA packing, split-K, general": (
        masks.causal,
        AT_THE_END,
        3,
        2200,
        {"dtype": "float32", "N": 4, "K": 2, "D": 136},
    ),
    "split-K, latent": (
        masks.causal,
        AT_THE_END | {"value_size": 512},
        2,
        2200,
        {"N": 72, "K": 1, "D": 576},
    ),
    "split-K, wgmma: a chunk": (
        partial(masks.window, 2100, 200),
        {"query_offset": np.array([2300, -37])},
        200,
        2500,
        {"dtype": "float16", "N": 3, "K": 1, "D": 72},
    ),
    "split-K, wgmma: few heads": (lambda: None, {}, 300, 2100, {"N": 1, "D": 200}),
    "split-K, wgmma: traced blocks": (
        partial(listed_blocks, (64, 64), (2200, 2200), 25),
        AT_THE_END,
        5,
        2200,
        {},
    ),
}
on_cuda = pytest.mark.parametrize("backend", [x for x in BACKENDS if "cuda" in x], indirect=True)


def case(name):
    build, keywords, T, S, sizes = CALLS[name]
    q, k, v = make_inputs(**{"dtype": "bfloat16"} | sizes, T=T, S=S, batch=(2,))[:3]
    return [q, k, None if "value_size" in keywords else v], build(), keywords


def assert_as_reference(inputs, pattern, keywords):
    def run(attention, inputs):
        attend = partial(attention, return_lse=True, precision="highest", **keywords)
        return jax.jit(attend)(*inputs, jax.device_get(pattern))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(jsa.reference.attention, in_dtype(inputs, np.float32))
    if "key_mask" in keywords:
        spoil_excluded_keys(inputs, keywords)
    assert_near(run(jsa.attention, inputs), expected, str(inputs[0].dtype))


@pytest.mark.parametrize("name", CALLS)
def test_the_routes(name):
    inputs, pattern, keywords = case(name)
    report = jsa.explain(*inputs, pattern, device="sm_90", **keywords)
    assert report.route == f"tiles, {name.partition(':')[0]}"
    assert "split-K" not in report.backward_route


@on_cuda
@pytest.mark.parametrize("keyword", KEYWORDS)
@pytest.mark.parametrize("name", CALLS)
def test_every_keyword(backend, name, keyword):
    inputs, pattern, keywords = case(name)
    (T, heads), S = inputs[0].shape[1:3], inputs[1].shape[1]
    assert_as_reference(inputs, pattern, keywords | keyword(heads, T, S))


@on_cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("examples", [1, 7, 700])
def test_one_long_cache_among_short_ones(backend, dtype, examples):
    """With 700, the scheduler's threads each have several units, and most are not split."""
    keys = 60_000 if examples < 700 else 8200
    inputs = make_inputs(dtype, 1, keys, batch=(examples,), N=4, K=2, D=8)[:3]
    lengths = np.random.default_rng(0).choice([0, 1, 129, 300], (examples, 1))
    lengths[examples // 2] = keys - 5
    assert_as_reference(inputs, None, {"key_range": (0 * lengths, lengths)})
