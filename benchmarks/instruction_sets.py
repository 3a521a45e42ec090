"""Times bfloat16 attention on the instruction sets that are named, or on this CPU's newest two."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import _cpu, masks

from .cpu import HEADS, LENGTH, WINDOW, with_gradients
from .timing import Call, milliseconds_in_turns
from .workers import print_markdown

CASES = {"causal": masks.causal(), f"a window of {WINDOW}": masks.window(WINDOW - 1)}


def compiled_for(name: str, function: Callable[..., Any], arrays: list[jax.Array]) -> Call:
    os.environ["JSA_CPU_KERNELS"] = name
    jax.clear_caches()  # The variable is read while tracing.
    return partial(jax.jit(function).lower(*arrays).compile(), *arrays)


def times(names: list[str], function: Callable[..., Any], arrays: list[jax.Array]) -> list[float]:
    calls = [compiled_for(name, function, arrays) for name in names]
    first, *others = (np.asarray(call(), np.float32) for call in calls)
    if not all(np.linalg.norm(x - first) < 0.01 * np.linalg.norm(first) for x in others):
        raise ArithmeticError("the instruction sets disagree")
    return milliseconds_in_turns(calls)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_cpu.instruction_sets()[:2])
    names, rows = [*parser.parse_args().names], []
    for case, pattern in CASES.items():
        for size in (64, 128):
            arrays = [*jax.random.normal(jax.random.key(0), (4, LENGTH, HEADS, size), "bfloat16")]
            attend = partial(jsa.attention, pattern=pattern)
            passes = times(names, attend, arrays[:3]), times(names, with_gradients(attend), arrays)
            cells = (f"{x:.1f} / {y:.1f}" for x, y in zip(*passes, strict=True))
            rows.append([case, str(size), *cells])
    print_markdown(["ms, forward / with backward", "head size", *names], rows)


if __name__ == "__main__":
    main()
