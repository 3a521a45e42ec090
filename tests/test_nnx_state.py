"""A Flax NNX module can hold a pattern, and its state has no plan."""

import os
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from oracle import coin_flips, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

X = normal(0, (16, 1, 8)).astype(np.float32)


def indices(seed, *shape):
    return np.random.default_rng(seed).integers(0, 16, shape)


# With the names that each has in a state.
PATTERNS = {
    "blocks": (lambda _: BlockPattern.from_mask(masks.window(3), (16, 16), 8), set()),
    "top-k": (lambda _: TopKPattern(indices(0, 16, 3), 16), set()),
    "dynamic edges": (
        lambda seed: CSRPattern.from_coo(*indices(seed, 2, 40), (16, 16), dynamic=True),
        {"indptr", "indices", "places"},
    ),
    "dynamic layout": (
        lambda seed: BlockPattern.from_layout(
            coin_flips(seed, (16, 2)), (1, 8), mask=masks.causal(), dynamic=True
        ),
        {"indptr", "indices"},
    ),
}


class Layer(nnx.Module):
    def __init__(self, pattern, gain=1.0):
        self.gain, self.pattern = nnx.Param(jax.numpy.float32(gain)), pattern

    def __call__(self, x):
        return jsa.attention(x, x, x, self.pattern) * self.gain[...]


@pytest.mark.parametrize("name", PATTERNS)
def test_the_state_is_stored_and_restored(name, tmp_path):
    build, names = PATTERNS[name]
    layer, traces = Layer(build(0), 2.0), []

    @nnx.jit
    def call(layer):
        traces.append(None)
        return layer(X)

    expected = 2 * jsa.attention(X, X, X, build(0))
    nnx.update(layer, nnx.state(layer))
    state = nnx.to_pure_dict(nnx.state(layer))
    assert set(state.get("pattern", ())) == names

    from_bytes = Layer(build(1))
    nnx.update(from_bytes, serialization.from_bytes(state, serialization.to_bytes(state)))
    graph, abstract = nnx.split(nnx.eval_shape(lambda: Layer(build(1))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(layer))
        checkpointer.wait_until_finished()
        from_orbax = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    for each in (layer, from_bytes, from_orbax, nnx.clone(layer)):
        np.testing.assert_allclose(call(each), expected, atol=1e-6)
    assert len(traces) == 1

    layer.pattern = build(2)
    np.testing.assert_allclose(call(layer), 2 * jsa.attention(X, X, X, build(2)), atol=1e-6)
    assert len(traces) == 1


def test_a_module_made_under_jit_takes_a_pattern_as_an_argument():
    pattern = PATTERNS["blocks"][0](0)
    layer = nnx.jit(Layer)(pattern)
    assert set(nnx.state(layer)) == {"gain"}
    gradient = nnx.jit(nnx.grad(lambda layer: layer(X).sum()))(layer)
    np.testing.assert_allclose(gradient["gain"][...], jsa.attention(X, X, X, pattern).sum(), 1e-5)


def test_a_concrete_pattern_refuses_state():
    state = nnx.state(Layer(PATTERNS["dynamic edges"][0](0)))
    with pytest.raises(ValueError, match="dynamic=True"):
        nnx.update(Layer(PATTERNS["top-k"][0](0)), state)


FLAX_LAST = """
import sys
import jax_sparse_attn as jsa
pattern = jsa.TopKPattern([[0]], 1)
print("flax" in sys.modules)
from flax import nnx
module = nnx.Module()
module.pattern = pattern
print(len(nnx.state(module)))
"""


def test_flax_may_be_imported_after_the_pattern_is_made():
    command = [sys.executable, "-c", FLAX_LAST]
    output = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert output.split() == ["False", "0"]
