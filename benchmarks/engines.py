"""Measures the fill at which tiles and rows cost the same, on the default device.

`jax_sparse_attn/_plans/fill.py` holds the result. It then measures what a tile costs with its
tokens in an irregular order, for `_plans/reorder.py`.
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


def irregular_tile_cost(length: int, heads: int, head_size: int, calls: int) -> float:
    """Two graphs with the same tiles: eight communities that lie in order, or are shuffled."""
    rng, labels = np.random.default_rng(0), np.arange(length) * 8 // length
    kept = (labels[:, None] == labels) & (rng.random((length, length)) < 0.5)
    order = rng.permutation(length)
    graphs = [jsa.CSRPattern.from_dense(x) for x in (kept, kept[order][:, order])]
    shape = (4, 1, length, heads, head_size)
    arrays = list(jax.random.normal(jax.random.key(0), shape, "bfloat16"))
    reports = [jsa.explain(*arrays[:3], graph) for graph in graphs]
    assert reports[1].route.startswith("reordered")
    assert reports[0].computed_pairs == reports[1].computed_pairs
    in_order, shuffled = (step_ms(graph, arrays, calls) for graph in graphs)
    return shuffled / in_order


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

    print("\n| head size | bfloat16 tiles in an irregular order, over in order |\n|---|---|")
    for head_size in (64, 128):
        print(f"| {head_size} | {irregular_tile_cost(4 * length, heads, head_size, calls):.2f} |")


if __name__ == "__main__":
    main()
