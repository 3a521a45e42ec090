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
    milliseconds,
    milliseconds_in_turns,
    torch_device_seconds,
)
from .workers import print_markdown

K, N = 4096, 14336
# Several times the last-level cache of a large CPU or GPU.
ROTATED_BYTES = 2**29
CALLS = 20
TORCH = "PyTorch, dense"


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


def jax_calls(
    function: Callable[..., Any], xs: list[jax.Array], weight: Any, w: jax.Array
) -> list[Call]:
    weights = copies(weight, weight.nbytes, partial(jax.tree.map, jnp.copy))
    calls = [rotating(jax.jit(function), x, weights) for x in xs]
    for call, x in zip(calls, xs, strict=True):
        check(call(), x, w)
    return calls


def torch_calls(xs: list[jax.Array], w: jax.Array) -> list[Call]:
    import torch

    place = "cuda" if jax.default_backend() == "gpu" else "cpu", getattr(torch, str(w.dtype))
    weight, *vectors = (torch.tensor(np.asarray(x, np.float32)).to(*place) for x in (w, *xs))
    weights = copies(weight, w.nbytes, torch.clone)
    calls = [rotating(torch.nn.functional.linear, x, weights) for x in vectors]
    for call, x in zip(calls, xs, strict=True):
        check(call().float().cpu(), x, w)
    return calls


def time_all(contestants: dict[str, list[Call]]) -> dict[str, list[float]]:
    if jax.default_backend() == "gpu":
        return {
            name: [milliseconds(call, torch_device_seconds, CALLS) for call in calls]
            if name == TORCH
            else jax_device_milliseconds(calls, CALLS, 5)
            for name, calls in contestants.items()
        }
    by_size = map(milliseconds_in_turns, zip(*contestants.values(), strict=True))
    return dict(zip(contestants, np.transpose([*by_size]).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1, 4, 8, 16, 32, 64], metavar="M")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    sizes, dtype, random = arguments.sizes, arguments.dtype, np.random.default_rng(0)
    w = jnp.asarray(0.02 * random.standard_normal((N, K), np.float32), dtype)
    xs = [jnp.asarray(random.standard_normal((size, K)), dtype) for size in sizes]

    calls = {"JAX, dense": jax_calls(lambda x, w: x @ w.T, xs, w, w)}
    calls["JAX, dense `[K, N]`"] = jax_calls(jnp.matmul, xs, w.T, w)
    if importlib.util.find_spec("torch"):
        calls[TORCH] = torch_calls(xs, w)
    dense, stored = [*calls], dict.fromkeys(calls, w.nbytes)
    for sparsity, quantize in ((0.5, None), (0.9, None), (0.5, "int8")):
        name, pruned = f"{sparsity:.0%} zeros, {quantize or dtype}", jsa.prune(w, sparsity)
        packed = jsa.pack(pruned, quantize=quantize)
        calls[name], stored[name] = jax_calls(jsa.packed_matmul, xs, packed, pruned), packed.nbytes
    times = time_all(calls)
    best = np.min([times[name] for name in dense], axis=0)
    rows = [
        [
            name,
            f"{8 * stored[name] / w.size:.3g}",
            *(f"{ms:.3g} ({theirs / ms:.2f})" for ms, theirs in zip(own, best, strict=True)),
        ]
        for name, own in times.items()
    ]
    print(f"{jax.devices()[0].device_kind}, K = {K}, N = {N}; milliseconds (speed-up)")
    print_markdown(["", "bits an entry", *(f"M = {size}" for size in sizes)], rows)


if __name__ == "__main__":
    main()
