"""What the compiler is handed. None of this needs a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import coin_flips

import jax_sparse_attn as jsa
from jax_sparse_attn import masks
from jax_sparse_attn._backends import extensions

FORWARD, BACKWARD = "jsa_tile_forward_v1", "jsa_tile_backward_v1"
ROW_CALLS = ["jsa_row_backward_v1", "jsa_row_forward_v1"]


def arrays(length, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct((2, length, 4, 64), dtype)] * 3


def loss(q, k, v, pattern=masks.window(255), **options):  # noqa: B008 (masks are immutable)
    return jsa.attention(q, k, v, pattern, **options).astype(jnp.float32).sum()


def custom_calls(function, platform):
    text = jax.jit(function).trace(*arrays(1024)).lower(lowering_platforms=(platform,)).as_text()
    return sorted(re.findall(r"custom_call @(\w+)", text))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_grad_is_one_forward_and_one_backward_call(platform):
    gradient = jax.grad(loss, (0, 1, 2))
    assert custom_calls(loss, platform) == [FORWARD]
    assert custom_calls(gradient, platform) == [BACKWARD, FORWARD]
    assert custom_calls(jax.vmap(gradient), platform) == [BACKWARD, FORWARD]


@pytest.mark.parametrize(
    ("share", "repeats", "on_tiles"),
    [(0.002, 1, []), (0.04, 1, ["cuda"]), (0.1, 1, ["cpu", "cuda"]), (0.1, 2, [])],
)
def test_the_engine_follows_the_fill(share, repeats, on_tiles):
    rows, columns = np.tile(np.nonzero(coin_flips(0, (1024, 1024), share)), repeats)
    pattern = jsa.CSRPattern.from_coo(rows, columns, (1024, 1024))
    for platform in ("cpu", "cuda"):
        expected = [BACKWARD, FORWARD] if platform in on_tiles else ROW_CALLS
        assert custom_calls(jax.grad(lambda *x: loss(*x, pattern)), platform) == expected


def test_other_platforms_and_the_xla_backend_use_no_custom_call():
    assert custom_calls(jax.grad(loss), "tpu") == []
    for platform in ("cpu", "cuda"):
        assert custom_calls(jax.grad(lambda *x: loss(*x, backend="xla")), platform) == []


@pytest.mark.parametrize("backend", [None, "xla"])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_first_derivatives_store_nothing_per_pair(backend, mode):
    def total(*x):
        return loss(*x, masks.causal(), backend=backend)

    def derivative(*x):
        return jax.grad(total, (0, 1, 2))(*x) if mode == "reverse" else jax.jvp(total, x, x)

    length = 16384
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(derivative).lower(*arrays(length, jnp.float32)).compile()
    kept_pairs = 2 * 4 * length**2 // 2
    assert compiled.memory_analysis().temp_size_in_bytes < kept_pairs / 2


def test_a_gpu_without_kernels_is_an_error(monkeypatch):
    monkeypatch.setattr(extensions, "cuda_module", lambda: None)
    monkeypatch.setattr(jax, "devices", lambda platform: ["a GPU"])
    with pytest.raises(RuntimeError, match="JSA_CUDA=ON"):
        custom_calls(lambda *x: loss(*x, scale=0.123), "cuda")


def test_a_source_folder_without_kernels_is_an_error(monkeypatch):
    monkeypatch.setattr(extensions, "_load", lambda *_: None)
    with pytest.raises(ImportError, match=r"pip install -e \."):
        extensions.cpu_module()


def test_the_cuda_module_has_the_targets_that_are_lowered():
    module = pytest.importorskip("jax_sparse_attn._cuda")
    assert sorted(module.handlers()) == [*ROW_CALLS, BACKWARD, FORWARD]
