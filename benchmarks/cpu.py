"""Times float32 attention on the CPU beside what JAX offers for the same job."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .timing import jax_wall_seconds, milliseconds

LENGTH, HEADS, HEAD_SIZE, WINDOW = 4096, 8, 64, 256
MATRIX_SIDE = 2048
GRAPH_NODES, GRAPH_HEADS, GRAPH_SHARE = 32768, 2, 0.001


def with_gradients(attend: Callable[..., Any]) -> Callable[..., Any]:
    def run(q: Any, k: Any, v: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    return run


def timed(function: Callable[..., Any], arguments: list[Any]) -> tuple[float, Any]:
    call = partial(jax.jit(function), *arguments)
    return milliseconds(call, jax_wall_seconds, calls=1, rounds=5), call()


def compare(label: str, ours: Any, dense: Any, arguments: list[Any]) -> float:
    (our_ms, result), (dense_ms, expected) = timed(ours, arguments), timed(dense, arguments)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), result, expected)
    print(f"| {label} | {our_ms:.1f} | {dense_ms:.0f} | {dense_ms / our_ms:.1f} |")
    return our_ms


def gather_attention(q: Any, k: Any, v: Any, rows: Any, columns: Any, **hints: bool) -> jax.Array:
    """Attention over a sorted list of edges, `[tokens, heads, size]`, by segment sums."""
    segments = {"segment_ids": rows, "num_segments": len(q), **hints}
    scores = (q[rows] * k[columns]).sum(axis=-1, keepdims=True) / q.shape[-1] ** 0.5
    weights = jnp.exp(scores - jax.ops.segment_max(scores, **segments)[rows])
    total = jax.ops.segment_sum(weights, **segments)
    return jax.ops.segment_sum(weights * v[columns], **segments) / total


def compare_on_a_graph() -> None:
    pairs = GRAPH_NODES**2
    edges = np.unique(np.random.default_rng(0).integers(0, pairs, round(GRAPH_SHARE * pairs)))
    rows, columns = np.divmod(edges, GRAPH_NODES)
    graph = jsa.CSRPattern.from_coo(rows, columns, (GRAPH_NODES, GRAPH_NODES))
    arrays = list(jax.random.normal(jax.random.key(5), (3, GRAPH_NODES, GRAPH_HEADS, HEAD_SIZE)))
    compare(
        f"CSR, {GRAPH_SHARE:.1%} of {GRAPH_NODES} tokens, forward",
        lambda q, k, v, graph, *_: jsa.attention(q, k, v, graph),
        lambda q, k, v, _, *edges: gather_attention(q, k, v, *edges, indices_are_sorted=True),
        [*arrays, graph, *graph.coords()],
    )


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    shape = (1, LENGTH, HEADS, HEAD_SIZE)
    arrays = [jax.random.normal(jax.random.key(seed), shape) for seed in range(4)]
    print("| case | ours, ms | JAX, ms | JAX / ours |\n|---|---|---|---|")

    ours = partial(jsa.attention, pattern=masks.window(WINDOW - 1))
    dense = partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(WINDOW - 1, 0))
    compare(f"window of {WINDOW}, forward", ours, dense, arrays[:3])
    compare(
        f"window of {WINDOW}, with backward", with_gradients(ours), with_gradients(dense), arrays
    )

    ours, dense = (
        partial(f, is_causal=True) for f in (jsa.attention, jax.nn.dot_product_attention)
    )
    causal_ms = compare("causal, forward", ours, dense, arrays[:3])

    compare_on_a_graph()

    matrix = jax.random.normal(jax.random.key(4), (MATRIX_SIDE, MATRIX_SIDE))
    matmul_rate = 2 * MATRIX_SIDE**3 / timed(jnp.matmul, [matrix, matrix])[0] / 1e6
    causal_rate = 4 * HEADS * HEAD_SIZE * LENGTH * (LENGTH + 1) / 2 / causal_ms / 1e6
    print(
        f"\ncausal, kept pairs only: {causal_rate:.0f} GFLOP/s, "
        f"{causal_rate / matmul_rate:.0%} of jnp.matmul's {matmul_rate:.0f}"
    )


if __name__ == "__main__":
    main()
