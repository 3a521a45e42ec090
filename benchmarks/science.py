"""Times forward mode, second derivatives, meshes in any order and edge features, in float32.

Results are checked first. On a GPU, times are the device's.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .selected import compiled, require
from .timing import Call, jax_device_milliseconds, milliseconds_in_turns
from .workers import print_markdown

Function = Callable[..., Any]
GRAPHS, NODES, EDGES, HEADS, HEAD_SIZE = 32, 128, 2048, 8, 32


def normal(seed: int, *shapes: tuple[int, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jax.random.normal, jax.random.split(jax.random.key(seed), 9), shapes))


def milliseconds(calls: Sequence[Call]) -> list[float]:
    on_gpu = jax.default_backend() == "gpu"
    return jax_device_milliseconds(calls, 5, 3) if on_gpu else milliseconds_in_turns(calls)


def are_close(results: Any, expected: Any) -> bool:
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    return all(abs(a - b).max() < 1e-2 * abs(b).max() for a, b in pairs)


def all_orders(attend: Function, shape: tuple[int, ...], *fixed: Any) -> list[str]:
    x, direction = normal(0, *[shape] * 3), normal(1, *[shape] * 3)

    def forward(x: Any, *fixed: Any) -> Any:
        return attend(*x, *fixed)

    gradient = jax.grad(lambda *y: (forward(*y) ** 2).sum())

    def along(function: Function, x: Any, direction: Any, *fixed: Any) -> Any:
        return jax.jvp(lambda y: function(y, *fixed), (x,), (direction,))

    def pulled_back(x: Any, direction: Any, *fixed: Any) -> Any:
        return jax.vjp(lambda y: gradient(y, *fixed), x)[1](direction)[0]

    second = partial(along, forward), lambda *y: along(gradient, *y)[1], pulled_back
    calls = [compiled(f, x, *fixed) for f in (forward, gradient)]
    calls += [compiled(f, x, direction, *fixed) for f in second]
    require(are_close(calls[3](), calls[4]()), "the Hessian's symmetry")
    times = milliseconds(calls)
    ratios = (
        f"{ms / first:.1f}" for ms, first in zip(times[2:], (*times[:2], times[1]), strict=True)
    )
    return [f"{times[0]:.3g}", f"{times[1]:.3g}", *ratios]


def nearest_on_a_sphere(nodes: int, count: int) -> np.ndarray:
    """`[nodes, count]`, among random points in random order."""
    points = np.random.default_rng(0).standard_normal((nodes, 3))
    points /= np.linalg.norm(points, axis=-1, keepdims=True)
    return np.sort(KDTree(points).query(points, count, workers=-1)[1]).astype(np.int32)


def shuffled_mesh(nodes: int, count: int) -> list[str]:
    """A dynamic pattern is never reordered."""
    lists, seconds = nearest_on_a_sphere(nodes, count), []
    arguments = np.arange(nodes + 1) * count, lists.ravel(), (nodes, nodes)
    for _ in range(3):
        start = time.perf_counter()
        planned = jax.block_until_ready(jsa.CSRPattern(*arguments))
        seconds.append(time.perf_counter() - start)
    x, patterns = normal(0, *[(1, nodes, 2, 64)] * 3), [planned]
    patterns.append(jsa.CSRPattern(*arguments, dynamic=True))
    calls = [compiled(jsa.attention, *x, pattern) for pattern in patterns]
    require(are_close(calls[0](), calls[1]()), "a reordered mesh")
    fill = lists.size * 2 / jsa.explain(*x, planned).computed_pairs
    times = (f"{ms:.3g}" for ms in milliseconds(calls))
    return [f"{nodes:,} x {count}", f"{np.median(seconds):.2f}", f"{fill:.0%}", *times]


def transformer_conv() -> list[str]:
    """Each takes the edge features in the layout that suits it. The last edges are padding."""
    rng = np.random.default_rng(0)
    is_real = np.arange(EDGES) < rng.integers(EDGES * 7 // 8, EDGES, (GRAPHS, 1))
    ends = jnp.asarray(np.where(is_real, rng.integers(NODES, size=(2, GRAPHS, EDGES)), -1))
    nodes = (GRAPHS, NODES, HEADS, HEAD_SIZE)
    *dense, edges = normal(0, nodes, nodes, nodes, (GRAPHS, EDGES, HEADS, HEAD_SIZE))

    def ours(q: Any, k: Any, v: Any, edges: Any, ends: Any) -> Any:
        graphs = jsa.CSRPattern.from_coo(*ends[:, :, None], (NODES, NODES))
        return jsa.attention(q, k, v, graphs, edge_key=edges, edge_value=edges)

    @partial(jax.vmap, in_axes=(0, 0, 0, 0, 1))
    def by_segments(q: Any, k: Any, v: Any, edges: Any, ends: Any) -> Any:
        (rows, columns), segments = ends, {"segment_ids": ends[0], "num_segments": NODES}
        scores = (q[rows] * (k[columns] + edges)).sum(axis=-1, keepdims=True) / HEAD_SIZE**0.5
        top = jax.lax.stop_gradient(jax.ops.segment_max(scores, **segments))
        weights = jnp.exp(scores - top[rows])
        total = jax.ops.segment_sum(weights, **segments)
        return jax.ops.segment_sum(weights * (v[columns] + edges), **segments) / total

    def gradient(layer: Function, edges: Any) -> Call:
        return compiled(jax.grad(lambda *x: (layer(*x) ** 2).sum(), range(4)), *dense, edges, ends)

    calls = gradient(ours, edges.swapaxes(1, 2)), gradient(by_segments, edges)
    *results, d_edges = calls[0]()
    require(are_close((*results, d_edges.swapaxes(1, 2)), calls[1]()), "TransformerConv")
    times = milliseconds(calls)
    return [*(f"{ms:.3g}" for ms in times), f"{times[1] / times[0]:.1f}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tokens = 16384 if jax.default_backend() == "gpu" else 4096
    window, nodes = masks.window(255), 4 * tokens
    nearest = jsa.TopKPattern(nearest_on_a_sphere(nodes, 32), nodes)
    shape, of_graph = (1, tokens, 8, 64), (1, nodes, 8, 32)
    cases = {
        "causal": (partial(jsa.attention, is_causal=True), shape),
        "a window of 256": (jsa.attention, shape, window),
        "the window, with softcap": (partial(jsa.attention, softcap=30.0), shape, window),
        "32 nearest neighbours": (jsa.attention, of_graph, nearest),
        "the neighbours, with softcap": (partial(jsa.attention, softcap=30.0), of_graph, nearest),
    }
    header = ["forward, ms", "gradient, ms", "`jvp`", "`jvp` of `grad`", "`grad` of `grad`"]
    print_markdown(["case", *header], [[name, *all_orders(*x)] for name, x in cases.items()])
    header = ["nodes x edges", "planning, s", "fill", "forward, ms", "in the given order, ms"]
    meshes = (10242, 800), (40962, 800), (163842, 800), (163842, 100)
    print_markdown(header, [shuffled_mesh(*x) for x in meshes])
    header = ["gradient of", "ours, ms", "segment sums, ms", "ratio"]
    print_markdown(header, [["TransformerConv", *transformer_conv()]])


if __name__ == "__main__":
    main()
