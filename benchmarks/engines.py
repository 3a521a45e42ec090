"""Measures the fill at which tiles and rows cost the same, on the default device.

`jax_sparse_attn/_plans/engines.py` holds the result.
"""

from functools import partial

import jax
import numpy as np

import jax_sparse_attn as jsa

from .cpu import with_gradients
from .timing import jax_wall_seconds, milliseconds

FILL = 0.04


def step_ms(pattern: object, arrays: list[jax.Array], calls: int) -> float:
    @jax.jit
    def step(pattern: object, *arrays: jax.Array) -> object:
        return with_gradients(partial(jsa.attention, pattern=pattern))(*arrays)

    return milliseconds(partial(step, pattern, *arrays), jax_wall_seconds, calls, rounds=3)


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    length, heads, calls = (4096, 32, 10) if on_gpu else (2048, 4, 1)
    count = round(FILL * length)
    # Drawn with replacement: repeated keys keep a pattern on rows.
    lists = np.sort(np.random.default_rng(0).integers(0, length, (length, count)))
    on_rows = jsa.TopKPattern(lists, length)
    # A tile with a bit mask costs the same at any fill, and this one is never sent to rows.
    on_tiles = jsa.BlockPattern.from_dense(np.random.default_rng(0).random((length, length)) < 0.5)

    print(f"{jax.devices()[0].device_kind}: {heads} heads, {length} tokens, {count} keys each")
    print("| dtype | head size | tiles, ms | rows, ms | even fill |\n|---|---|---|---|---|")
    for dtype in ("bfloat16", "float32"):
        for head_size in (32, 64, 128, 256) if on_gpu and dtype == "bfloat16" else (64, 128):
            shape = (4, 1, length, heads, head_size)
            arrays = list(jax.random.normal(jax.random.key(0), shape, dtype))
            tiles, rows = (step_ms(pattern, arrays, calls) for pattern in (on_tiles, on_rows))
            even = count / length * tiles / rows
            print(f"| {dtype} | {head_size} | {tiles:.3g} | {rows:.3g} | {even:.1%} |")


if __name__ == "__main__":
    main()
