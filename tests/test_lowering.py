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
from jax_sparse_attn._backends.compiled import kernel_call

FORWARD, BACKWARD = "jsa_tile_forward", "jsa_tile_backward"
ROW_CALLS = ["jsa_row_backward", "jsa_row_forward"]


def arrays(length, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct((2, length, 4, 64), dtype)] * 3


def loss(q, k, v, pattern=masks.window(255), **options):  # noqa: B008 (masks are immutable)
    return jsa.attention(q, k, v, pattern, **options).astype(jnp.float32).sum()


def custom_calls(function, platform, dtype=None):
    operands = arrays(1024, dtype or (jnp.float32 if platform == "cpu" else jnp.bfloat16))
    text = jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    return sorted(re.findall(r"custom_call @(\w+)", text))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_grad_is_one_forward_and_one_backward_call(platform):
    gradient = jax.grad(loss, (0, 1, 2))
    assert custom_calls(loss, platform) == [FORWARD]
    assert custom_calls(gradient, platform) == [BACKWARD, FORWARD]
    assert custom_calls(jax.vmap(gradient), platform) == [BACKWARD, FORWARD]


def test_delta_is_measured_only_where_its_rounding_would_show():
    def biased(q, k, v):
        return loss(q, k, v, bias=q[0, :, 0, 0], precision="highest")

    measured = [BACKWARD, BACKWARD, FORWARD]
    assert custom_calls(jax.grad(loss), "cpu", jnp.bfloat16) == measured
    assert custom_calls(jax.grad(biased), "cuda") == measured
    assert custom_calls(jax.grad(biased, 1), "cuda") == [BACKWARD, FORWARD]
    assert custom_calls(jax.grad(biased), "cuda", jnp.float32) == [BACKWARD, FORWARD]


def scattered(share, repeats=1):
    rows, columns = np.tile(np.nonzero(coin_flips(0, (1024, 1024), share)), repeats)
    return jsa.CSRPattern.from_coo(rows, columns, (1024, 1024))


@pytest.mark.parametrize(
    ("build", "on_tiles"),
    [
        (lambda: scattered(0.002), []),
        (lambda: scattered(0.06), ["cuda"]),
        (lambda: scattered(0.1), ["cpu", "cuda"]),
        (lambda: scattered(0.1, repeats=2), []),
        (lambda: jsa.BlockPattern.from_dense(scattered(0.002).to_dense()), []),
        (lambda: jsa.BlockPattern.from_layout(coin_flips(0, (128, 128), 0.005), 8), ["cpu"]),
        (lambda: masks.strided(200), []),
        (lambda: masks.strided(2), ["cpu", "cuda"]),
    ],
)
def test_the_engine_follows_the_fill_whatever_the_class(build, on_tiles):
    pattern = build()
    for platform in ("cpu", "cuda"):
        expected = [BACKWARD, FORWARD] if platform in on_tiles else ROW_CALLS
        assert custom_calls(jax.grad(lambda *x: loss(*x, pattern)), platform) == expected


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_three_steps_and_their_gradients_are_our_own_calls(platform):
    def total(q, k, v):
        pattern = jsa.TopKPattern(q[0, :, 0, :5].astype(int), 1024)
        weights = jsa.softmax(jsa.sddmm(q[:, :, 0], k[:, :, 0], pattern), pattern)
        return jsa.spmm(weights, v[:, :, 0], pattern).astype(jnp.float32).sum()

    names = ["sddmm", "softmax", "softmax_tangent", "spmm", "transpose"]
    calls = custom_calls(jax.grad(total, (0, 1, 2)), platform)
    assert set(calls) == {f"jsa_{name}" for name in names}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graphs_peak_memory_is_within_twice_its_operands(dynamic):
    nodes, heads = 32768, 2
    edges = np.random.default_rng(0).integers(0, nodes, (2, nodes**2 // 1000))
    graph = jax.device_get(jsa.CSRPattern.from_coo(*edges, (nodes, nodes), dynamic=dynamic))
    array = jax.ShapeDtypeStruct((nodes, heads, 64), jnp.float32)

    def step(graph, d_out, *inputs):
        out, pull_back = jax.vjp(lambda *x: jsa.attention(*x, graph), *inputs)
        return out, pull_back(d_out)

    with jax.default_device(jax.devices("cpu")[0]):
        used = jax.jit(step).lower(graph, *[array] * 4).compile().memory_analysis()
    peak = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    assert peak <= 2 * 4 * (8 * array.size + edges.shape[1] + nodes + 1)


@pytest.mark.parametrize(("examples", "has_boxes"), [(2**16 - 1, True), (2**16, False)])
def test_reordered_tokens_come_in_boxes_as_far_as_tma_can_number_them(examples, has_boxes):
    image = masks.neighborhood((128, 128), 6)
    x = jax.ShapeDtypeStruct((examples, 128 * 128, 1, 8), jnp.bfloat16)
    traced = jax.jit(lambda x: jsa.attention(x, x, x, image)).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    rows = re.findall(r"(?:query|key)_rows = (\d+)", text)
    assert [int(n) > 0 for n in rows] == [has_boxes] * 2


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


def test_a_call_of_another_version_says_so(kernels, monkeypatch):
    monkeypatch.setattr("jax_sparse_attn._backends.compiled.custom_call.CALL_VERSION", 1000)
    x = np.ones((3, 1, 8), np.float32)
    with pytest.raises(Exception, match=r"another release.*version 1000.*Export it again"):
        jsa.attention(x, x, x, scale=0.321).block_until_ready()


def test_an_operand_that_no_kernel_reads_is_an_error(kernels, monkeypatch):
    tables, x = kernel_call._keyword_tables, np.ones((3, 1, 8), np.float32)
    monkeypatch.setattr(
        kernel_call, "_keyword_tables", lambda p: tables(p) | {"new": jnp.ones((1, 1, 1))}
    )
    with pytest.raises(Exception, match="an operand that they do not read"):
        jsa.attention(x, x, x, scale=0.654).block_until_ready()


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
    assert set(module.handlers()) == set(extensions.cpu_module().handlers())
    assert all("prepare" in stages for stages in module.handlers().values())
