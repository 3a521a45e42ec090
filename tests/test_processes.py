"""What crosses from one process to another: jax.distributed, the compilation cache, exports."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import HAS_GPU
from oracle import coin_flips, make_inputs

import jax_sparse_attn as jsa
from benchmarks.programs import gathered_floats, kernel_results
from examples import long_context
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

ROOT = Path(__file__).parent.parent
T = 160


def python(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_learn_as_one_does():
    output = python(long_context.__file__, "--length", 1024, "--lag", 20, "--steps", 80)
    reports = np.float64(re.findall(r"step +(\d+) +loss (\S+) +accuracy (\S+)%", output))
    with jax.default_matmul_precision("highest"):
        alone = np.array(list(long_context.train(1024, 20, 80)))
    np.testing.assert_allclose(reports[:, 1], alone[reports[:, 0].astype(int) - 1, 0], atol=2e-3)
    # The first 20 of each half can be told only from the other process, or not at all.
    assert reports[-1, 2] > 100 * (1 - 30 / 1024)


CACHED_PROGRAM = """
import jax, jax_sparse_attn as jsa
jax.monitoring.register_event_listener(lambda name, **_: print(name))
mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((4, 512, 2, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
rule = jsa.masks.window(9) | jsa.masks.from_function(lambda i, j: i == 2 * j)
jax.jit(jax.grad(lambda x: jsa.attention(x, x, x, rule).sum())).lower(x).compile()
"""


def test_the_persistent_cache_hits_in_a_new_process(tmp_path):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (python("-c", CACHED_PROGRAM, **settings) for _ in range(2))
    assert ("cache_misses" in first, "cache_hits" in first) == (True, False)
    assert ("cache_misses" in second, "cache_hits" in second) == (False, True)


def loss(q, k, v, pattern):
    return jnp.sin(jsa.attention(q, k, v, pattern, precision="highest")).sum()


def exported(function, *arguments):
    export = jax.export.export(jax.jit(function), disabled_checks=jsa.export_checks())
    return export(*arguments).serialize(vjp_order=1)


def test_an_export_runs_and_differentiates_in_a_new_process(tmp_path):
    arrays, function = make_inputs("float32", T, D=8)[:3], partial(loss, pattern=masks.window(9))
    (tmp_path / "program").write_bytes(exported(function, *arrays))
    np.save(tmp_path / "inputs", arrays)
    program = """
import pathlib, sys, jax, numpy, jax_sparse_attn
folder = pathlib.Path(sys.argv[1])
loss = jax.export.deserialize((folder / "program").read_bytes()).call
numpy.save(folder / "gradient", jax.grad(loss)(*numpy.load(folder / "inputs.npy")))
"""
    python("-c", program, tmp_path)
    np.testing.assert_allclose(
        np.load(tmp_path / "gradient.npy"), jax.grad(function)(*arrays), atol=1e-6
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: BlockPattern.from_mask(masks.window(9), (T, T), 16),
        lambda: CSRPattern.from_dense(coin_flips(0, (T, T), 0.05)),
        lambda: TopKPattern(np.arange(2 * T).reshape(T, 2) % T, T, dynamic=True),
    ],
)
def test_an_export_takes_and_returns_patterns(make):
    arguments = *make_inputs("float32", T, D=8)[:3], make()
    restored = jax.export.deserialize(exported(lambda *x: (loss(*x), x[3]), *arguments))
    total, pattern = restored.call(*arguments)
    np.testing.assert_allclose(total, loss(*arguments), rtol=1e-6)
    assert repr(pattern) == repr(arguments[3])


def test_an_export_stays_split():
    devices = jax.devices("cpu")[:4]
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=devices)
    arrays = make_inputs("float32", T, batch=(4,), D=8)[:3]
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x")))
    attend = partial(jsa.attention, pattern=masks.window(40), precision="highest")
    export = jax.export.export(
        jax.jit(attend), platforms=["cpu"], disabled_checks=jsa.export_checks()
    )
    restored = jax.export.deserialize(export(*placed).serialize())
    compiled = jax.jit(restored.call).lower(*placed).compile()
    np.testing.assert_allclose(compiled(*placed), attend(*arrays), atol=1e-5)
    assert gathered_floats(compiled.as_text()) == []
    assert kernel_results(compiled.as_text()) == [arrays[0].size // 4]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_cuda_programs_are_split_over_four_mock_gpus():
    shard = 4 * 8192 * 8 * 128 // 4
    for programs in json.loads(python(ROOT / "tests/mock_gpus.py").splitlines()[-1]).values():
        for name, program in programs.items():
            assert program["gathered"] == [], name
            assert 0 < max(program["kernel results"]) <= shard, name
        assert programs["window"] == programs["shard_map"] | {
            "temporary bytes": pytest.approx(programs["shard_map"]["temporary bytes"], rel=0.05)
        }
        assert programs["decoding"]["kernel results"][0] % (shard // 8192) == 0
        # Keys and values for each pass, and their gradients.
        assert max(programs["sequence"]["received"]) == 3 * 2 * 2 * shard // 2


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_cuda_kernels_run_under_pmap():
    arrays = make_inputs("float32", T, batch=(jax.local_device_count(),))[:3]
    gradients = jax.grad(partial(loss, pattern=masks.window(40)), (0, 1, 2))
    for a, b in zip(jax.pmap(gradients)(*arrays), gradients(*arrays), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


MEMORY_PROGRAM = """
import jax, jax_sparse_attn as jsa
for devices in (6, 12):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "x")
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    x = jax.ShapeDtypeStruct((512 * devices, 4, 64), "float32", sharding=sharding)
    total = lambda *x: jsa.sequence_parallel_attention(*x, None, mesh=mesh, axis="x").sum()
    compiled = jax.jit(jax.value_and_grad(total, (0, 1, 2))).lower(x, x, x).compile()
    print(compiled.memory_analysis().temp_size_in_bytes)
"""


def test_a_device_holds_no_more_shards_when_there_are_more():
    few, many = map(
        int, python("-c", MEMORY_PROGRAM, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="12").split()
    )
    assert many < 1.05 * few
