"""Times `packed_matmul` beside JAX's and PyTorch's dense products, on the default device.

Each call takes the next of several weights, which together overflow the caches.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa

from .timing import (
    Call,
    jax_device_milliseconds,
    jax_wall_seconds,
    milliseconds,
    torch_device_seconds,
)
from .workers import print_markdown

K, N = 4096, 14336
# Several times the last-level cache of a large CPU or GPU.
ROTATED_BYTES = 2**29
CALLS = 20


def rotating(function: Callable[..., Any], x: Any, weights: Sequence[Any]) -> Call:
    turns = itertools.cycle(weights)
    return lambda: function(x, next(turns))


def copies(weight: Any, size: int, copy: Callable[[Any], Any]) -> list[Any]:
    return [copy(weight) for _ in range(-(-ROTATED_BYTES // size))]


def check(result: Any, x: jax.Array, w: jax.Array) -> None:
    exact = np.asarray(x, np.float32) @ np.asarray(w[::97], np.float32).T
    error = np.linalg.norm(np.asarray(result, np.float32)[:, ::97] - exact) / np.linalg.norm(exact)
    if not error < 0.015:
        raise ArithmeticError(f"a product is off by {error:.2g}")


def time_jax(
    function: Callable[..., Any], xs: list[jax.Array], weight: Any, w: jax.Array
) -> list[float]:
    weights = copies(weight, weight.nbytes, partial(jax.tree.map, jnp.copy))
    calls = [rotating(jax.jit(function), x, weights) for x in xs]
    for call, x in zip(calls, xs, strict=True):
        check(call(), x, w)
    if jax.default_backend() == "gpu":
        return jax_device_milliseconds(calls, CALLS, 5)
    # One at a time: independent calls would overlap.
    return [
        milliseconds(lambda c=c: c().block_until_ready(), jax_wall_seconds, 10, pause=0)
        for c in calls
    ]


def time_torch(xs: list[jax.Array], w: jax.Array) -> list[float]:
    import torch

    on_gpu = jax.default_backend() == "gpu"
    weight, *vectors = (
        torch.tensor(np.asarray(x, np.float32)).to("cuda" if on_gpu else "cpu", torch.bfloat16)
        for x in (w, *xs)
    )
    weights = copies(weight, w.nbytes, torch.clone)
    calls = [rotating(torch.nn.functional.linear, x, weights) for x in vectors]
    for call, x in zip(calls, xs, strict=True):
        check(call().float().cpu(), x, w)
    if on_gpu:
        return [milliseconds(call, torch_device_seconds, CALLS) for call in calls]
    return [milliseconds(call, jax_wall_seconds, 10, pause=0) for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1, 4, 8, 16, 32, 64], metavar="M")
    sizes = parser.parse_args().sizes
    random = np.random.default_rng(0)
    w = jnp.asarray(0.02 * random.standard_normal((N, K), np.float32), "bfloat16")
    xs = [jnp.asarray(random.standard_normal((size, K)), "bfloat16") for size in sizes]

    dense = {"JAX, dense": time_jax(lambda x, w: x @ w.T, xs, w, w)}
    dense["JAX, dense `[K, N]`"] = time_jax(jnp.matmul, xs, w.T, w)
    if importlib.util.find_spec("torch"):
        dense["PyTorch, dense"] = time_torch(xs, w)
    best = np.min(list(dense.values()), axis=0)
    rows = [[name, "16", *(f"{ms:.3g}" for ms in times)] for name, times in dense.items()]
    for sparsity, quantize in ((0.5, None), (0.9, None), (0.5, "int8")):
        pruned = jsa.prune(w, sparsity)
        packed = jsa.pack(pruned, quantize=quantize)
        times = time_jax(jsa.packed_matmul, xs, packed, pruned)
        cells = [f"{ms:.3g} ({theirs / ms:.2f})" for ms, theirs in zip(times, best, strict=True)]
        rows.append(
            [
                f"{sparsity:.0%} zeros, {quantize or 'bfloat16'}",
                f"{8 * packed.nbytes / w.size:.3g}",
                *cells,
            ]
        )
    print(f"{jax.devices()[0].device_kind}, K = {K}, N = {N}; milliseconds (speed-up)")
    print_markdown(["", "bits an entry", *(f"M = {size}" for size in sizes)], rows)


if __name__ == "__main__":
    main()
