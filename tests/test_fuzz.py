"""A short run of the fuzzer, and that it notices and reports what it is there for."""

import os
import signal
import time

import fuzz
import jax
import jax.numpy as jnp
import pytest
from call_checker import Checker
from conftest import BACKENDS, HAS_GPU, Backend
from random_calls import Program

import jax_sparse_attn as jsa

PROGRAMS = int(os.environ.get("JSA_TEST_SEEDS", 240 if HAS_GPU else 18))
KERNELS = [name for name in BACKENDS if not (HAS_GPU and name.startswith("cpu"))]
TASKS = fuzz.make_tasks(0, PROGRAMS * fuzz.CASES_PER_PROGRAM, KERNELS)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.program}-{task.backend}")
def test_random_calls(task, monkeypatch):
    for variable, value in BACKENDS[task.backend].environment.items():
        monkeypatch.setenv(variable, value)  # so that it is restored
    for case, (report, _) in enumerate(fuzz.run_task(task._replace(cases=range(8)))):
        assert report is None, f"{task.command(case)}\n{report}"


def with_a_scale_slightly_off(q, k, v, pattern, **options):
    return jsa.reference.attention(q, k, v, pattern, scale=1.00003 * q.shape[-1] ** -0.5, **options)


def without_the_last_key(q, k, v, pattern, **options):
    return jsa.attention(q, k, v, pattern, key_range=(0, k.shape[-3] - 1), **options)


def with_a_gradient_slightly_off(q, k, v, pattern, **options):
    wide, fixed = v.astype(jnp.float32), jax.lax.stop_gradient(v).astype(jnp.float32)
    return jsa.attention(q, k, (fixed + 1.02 * (wide - fixed)).astype(v.dtype), pattern, **options)


@pytest.mark.parametrize(
    ("attention", "dtype", "result"),
    [
        (with_a_scale_slightly_off, "float32", "out"),
        (without_the_last_key, "bfloat16", "out"),
        (with_a_gradient_slightly_off, "bfloat16", "gradient of value"),
    ],
)
def test_small_faults_are_noticed(attention, dtype, result):
    choices = {"dtype": dtype, "kind": "none", "names": [], "sizes": (33, 257)}
    program = Program(0, Backend("cpu"), **choices, transform="vjp")
    with jax.default_device(jax.devices("cpu")[0]):
        errors = Checker(program, attention, with_reference=False).errors(program.call(0))
    assert any(line.startswith(result) for line in errors)


def troubled(task):
    """Stands in for `run_task`: the first program is wrong once, and the second crashes."""
    for case in task.cases:
        if (task.program, case) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        yield "out is off" if (task.program, case) == (0, 5) else None, True


def stuck(task):
    time.sleep(600)


def test_failures_and_crashes_print_their_commands(capsys):
    options = ["--seed", "7", "--backend", "xla"]
    assert fuzz.main([*options, "--cases", "32", "--jobs", "1"], troubled) == 1
    command = f"FAILED: python tests/fuzz.py {' '.join(options)} --only"
    *lines, summary = capsys.readouterr().out.splitlines()
    assert lines == [
        f"{command} 0.5",
        "    out is off",
        f"{command} 1.2",
        "    the worker died with status -9",
    ]
    assert summary.startswith("19 cases in 2 programs")
    assert summary.endswith("2 failed, in 2 programs")


def test_a_hang_names_its_case(capsys):
    assert fuzz.main(["--backend", "xla", "--only", "4.3", "--timeout", "0.1"], stuck) == 1
    assert "--only 4.3\n    the worker gave no answer" in capsys.readouterr().out
