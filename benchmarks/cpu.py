"""Times float32 attention on the CPU beside `jax.nn.dot_product_attention` and `jnp.matmul`."""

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


def with_gradients(attend: Callable[..., Any]) -> Callable[..., Any]:
    def run(q: Any, k: Any, v: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    return run


def timed(function: Callable[..., Any], arguments: list[jax.Array]) -> tuple[float, Any]:
    call = partial(jax.jit(function), *arguments)
    return milliseconds(call, jax_wall_seconds, calls=1, rounds=9), call()


def compare(label: str, ours: Any, dense: Any, arguments: list[jax.Array]) -> float:
    (our_ms, result), (dense_ms, expected) = timed(ours, arguments), timed(dense, arguments)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), result, expected)
    print(f"| {label} | {our_ms:.1f} | {dense_ms:.0f} | {dense_ms / our_ms:.1f} |")
    return our_ms


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    shape = (1, LENGTH, HEADS, HEAD_SIZE)
    arrays = [jax.random.normal(jax.random.key(seed), shape) for seed in range(4)]
    print("| case | ours, ms | jax.nn, ms | jax.nn / ours |\n|---|---|---|---|")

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

    matrix = jax.random.normal(jax.random.key(4), (MATRIX_SIDE, MATRIX_SIDE))
    matmul_rate = 2 * MATRIX_SIDE**3 / timed(jnp.matmul, [matrix, matrix])[0] / 1e6
    causal_rate = 4 * HEADS * HEAD_SIZE * LENGTH * (LENGTH + 1) / 2 / causal_ms / 1e6
    print(
        f"\ncausal, kept pairs only: {causal_rate:.0f} GFLOP/s, "
        f"{causal_rate / matmul_rate:.0%} of jnp.matmul's {matmul_rate:.0f}"
    )


if __name__ == "__main__":
    main()
