"""Times `select_keys`, pooled weights and a union, each beside the call that it is held against.

Results are checked first. On a GPU, times are the device's.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .timing import jax_device_milliseconds, jax_wall_seconds, milliseconds
from .workers import print_markdown

Call = Callable[[], Any]


def compiled(function: Callable[..., Any], *arguments: Any) -> Call:
    return partial(jax.jit(function), *arguments)


def require(is_right: Any, name: str) -> None:
    if not is_right:
        raise ArithmeticError(f"{name} is off")


def indexer(tokens: int, dtype: str, heads: int, count: int) -> tuple[Call, Call]:
    """Beside the same in plain XLA."""
    q = jax.random.normal(jax.random.key(0), (1, tokens, heads, 128), dtype)
    k = jax.random.normal(jax.random.key(1), (1, tokens, 1, 128), dtype)
    select = partial(jsa.select_keys, count=count, activation="relu", is_causal=True)
    ours, plain = (compiled(partial(select, backend=x), q, k) for x in (None, "xla"))
    require((ours() != plain()).any(axis=-1).mean() < 0.01, "select_keys")
    return ours, plain


def pooled_weights(tokens: int, dtype: str, pool: tuple[int, int]) -> tuple[Call, Call]:
    """Given the lse, beside the forward call."""
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, tokens, 8, 128), dtype)
    forward = compiled(partial(jsa.attention, is_causal=True, return_lse=True), q, k, v)
    weigh = partial(jsa.attention_weights, is_causal=True, pool=pool)
    ours = compiled(lambda q, k, lse: weigh(q, k, lse=lse), q, k, forward()[1])
    require(jnp.allclose(ours().sum(axis=-1), pool[0], rtol=1e-3), "attention_weights")
    return ours, forward


def union(tokens: int, dtype: str) -> tuple[Call, Call]:
    """Chosen blocks and a window, beside the two calls on their own."""
    q = jax.random.normal(jax.random.key(0), (1, tokens, 16, 64), dtype)
    k, v = jax.random.normal(jax.random.key(1), (2, 1, tokens, 1, 64), dtype)
    chosen = jax.random.randint(jax.random.key(2), (1, 1, tokens, 4), 0, tokens // 64)
    sides = jsa.BlockPattern.from_indices(chosen, (1, 64), (tokens, tokens), dynamic=True)
    both = masks.window(511) | sides
    ours = compiled(jsa.attention, q, k, v, both)
    last = jsa.attention(q[:, -64:], k, v, mask=both.to_dense()[..., -64:, :])
    require(abs(ours()[:, -64:] - last).max() < 0.02, "the union")

    def apart(q: Any, k: Any, v: Any, blocks: Any) -> Any:
        return jsa.attention(q, k, v, blocks), jsa.attention(q, k, v, masks.window(511))

    return ours, compiled(apart, q, k, v, sides)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    on_gpu = jax.default_backend() == "gpu"
    sizes = tokens, _ = (32768, "bfloat16") if on_gpu else (4096, "float32")
    cases = {
        "`select_keys`, 64 heads, a sixteenth of the keys": partial(
            indexer, *sizes, 64, tokens // 16
        ),
        "`select_keys`, 1 head, 16 keys": partial(indexer, *sizes, 1, 16),
        "weights in blocks of 64 by 64": partial(pooled_weights, *sizes, (64, 64)),
        "weights for each key": partial(pooled_weights, *sizes, (tokens, 1)),
        "4 chosen blocks of 64, or a window of 512": partial(union, *sizes),
    }
    rows = []
    for name, make in cases.items():
        calls = make()
        if on_gpu:
            times = jax_device_milliseconds(calls, 5, 3)
        else:
            times = [milliseconds(x, jax_wall_seconds, calls=1, rounds=5) for x in calls]
        rows.append([name, *(f"{ms:.3g}" for ms in times), f"{np.divide(*times):.2f}"])
    print_markdown([f"{tokens} tokens", "ms", "beside, ms", "ratio"], rows)


if __name__ == "__main__":
    main()
