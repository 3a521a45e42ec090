"""Compiles for four GPUs on a machine that has one, and prints what each program holds, as JSON."""

import json
import os
from functools import partial

# Otherwise it waits for the other three to share their tuning.
os.environ["XLA_FLAGS"] = "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0"

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType

import jax_sparse_attn as jsa
from benchmarks.programs import bytes_received, gathered_floats, kernel_results
from jax_sparse_attn import masks

jax.config.update("jax_mock_gpu_topology", "1x4x1")
SHAPE = (4, 8192, 8, 128)
WINDOW = masks.window(1023)


def with_gradients(function):
    def run(q, k, v, d_out):
        out, pull_back = jax.vjp(function, q, k, v)
        return out, pull_back(d_out)

    return run


def top_k(q, k, v):
    return jsa.attention(q, k, v, jsa.TopKPattern(q[..., :8].astype(int).swapaxes(1, 2), SHAPE[1]))


def decode(q, k, v, _):
    return jsa.attention(q[:, :1], k, v, masks.causal(), query_offset=jnp.int32(8000))


def three_steps(*arrays):
    q, k, v = (x.swapaxes(1, 2) for x in arrays)
    pattern = jsa.BlockPattern.from_mask(masks.window(63), SHAPE[1:2] * 2, 32)
    return jsa.spmm(jsa.softmax(jsa.sddmm(q, k, pattern), pattern), v, pattern).swapaxes(1, 2)


def describe(function, mesh, spec):
    x = jax.ShapeDtypeStruct(SHAPE, "bfloat16", sharding=jax.NamedSharding(mesh, spec))
    compiled = jax.jit(function).lower(x, x, x, x).compile()
    return {
        "gathered": gathered_floats(compiled.as_text()),
        "kernel results": kernel_results(compiled.as_text()),
        "received": bytes_received(compiled.as_text(), 4),
        "temporary bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


programs, dense = {}, P("x", None, "y")
window = partial(jsa.attention, pattern=WINDOW)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    mapped = jax.shard_map(window, mesh=mesh, in_specs=dense, out_specs=dense)
    line = jax.make_mesh((4,), ("tokens",), (kind,))
    split = partial(jsa.sequence_parallel_attention, pattern=WINDOW, mesh=line, axis="tokens")
    programs[kind.name] = {
        "window": describe(with_gradients(window), mesh, dense),
        "shard_map": describe(with_gradients(mapped), mesh, dense),
        "top-k": describe(with_gradients(top_k), mesh, dense),
        "decoding": describe(decode, mesh, dense),
        "three steps": describe(with_gradients(three_steps), mesh, dense),
        "sequence": describe(with_gradients(split), line, P(None, "tokens")),
    }
print(json.dumps(programs))
