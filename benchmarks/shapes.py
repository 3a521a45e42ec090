"""Times forward mode, long sequences and rows, video, and heads of other sizes or that share lists.

Each case is first checked on a few queries, against plain `jnp` on their own keys.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .block import TOLERANCE
from .floors import Shape
from .timing import jax_wall_seconds, milliseconds
from .workers import Turns, print_markdown, run_together


class Case(NamedTuple):
    shape: Shape
    keys_of: Callable[[int], Any]  # a query's, in the first head
    pattern: Callable[[Any], Any]  # from `lists`, inside jit
    lists: Any = None
    has_jvp: bool = False
    is_latent: bool = False  # the values are the keys' first channels


def window(shape: Any, keys: int, first: int = 0, has_jvp: bool = False) -> Case:
    mask = masks.window(keys - 1) | masks.causal() & masks.prefix(first)

    def keys_of(i: int) -> Any:
        return np.union1d(np.arange(max(i + 1 - keys, 0), i + 1), np.arange(min(first, i + 1)))

    return Case(shape, keys_of, lambda _: mask, has_jvp=has_jvp)


def video(shape: Any, grid: tuple[int, ...], radii: tuple[int, ...]) -> Case:
    mask = masks.neighborhood(grid, radii, edge="shift")
    radius, tokens = np.array(radii), np.arange(shape[1]).reshape(grid)

    def keys_of(i: int) -> Any:
        centre = np.clip(np.unravel_index(i, grid), radius, np.subtract(grid, radius + 1))
        return tokens[*map(slice, centre - radius, centre + radius + 1)].ravel()

    return Case(shape, keys_of, lambda _: mask)


def chosen(shape: Any, count: int, block: int, all_choose_0: bool = False) -> Case:
    """Each query's own keys or blocks of keys, the same for a group of heads."""
    batch, tokens, _, key_heads = shape[:4]
    random, spacing = np.random.default_rng(0), tokens // block // count
    lists = random.integers(0, spacing, (batch, key_heads, tokens, count), np.int32)
    lists += spacing * np.arange(count, dtype=np.int32)
    lists[..., 0] *= not all_choose_0

    def pattern(lists: Any) -> Any:
        if block == 1:
            return jsa.TopKPattern(lists, tokens)
        return jsa.BlockPattern.from_indices(lists, (1, block), (tokens, tokens))

    def keys_of(i: int) -> Any:
        return (block * lists[0, 0, i, :, None] + np.arange(block)).ravel()

    return Case(shape, keys_of, pattern, lists, is_latent=shape[4] > 256)


CASES: dict[str, Callable[[], Case]] = {
    "causal": partial(window, (2, 8192, 16, 16, 128, 128), 8192, has_jvp=True),
    "causal_d64": partial(window, (2, 8192, 32, 32, 64, 64), 8192, has_jvp=True),
    "window": partial(window, (2, 16384, 16, 16, 128, 128), 1024, has_jvp=True),
    "causal_256": partial(window, (2, 8192, 16, 16, 256, 256), 8192, has_jvp=True),
    **{f"window_{n}": partial(window, (1, n, 8, 8, 128, 128), 1024) for n in (2**16, 2**18, 2**20)},
    "window_512": partial(window, (1, 2**16, 4, 4, 128, 128), 512),
    "window_512_and_first_4": partial(window, (1, 2**16, 4, 4, 128, 128), 512, first=4),
    "video": partial(video, (1, 115200, 8, 8, 128, 128), (30, 48, 80), (8, 11, 11)),
    "top_512_of_16_heads": partial(chosen, (1, 8192, 32, 2, 128, 128), 512, 1),
    "top_512_of_64_heads": partial(chosen, (1, 8192, 64, 1, 128, 128), 512, 1),
    "top_512_with_key_0": partial(chosen, (1, 8192, 32, 2, 128, 128), 512, 1, all_choose_0=True),
    "top_2048_of_a_latent": partial(chosen, (1, 8192, 128, 1, 576, 512), 2048, 1),
    "16_blocks_of_16_heads": partial(chosen, (1, 16384, 32, 2, 128, 128), 16, 64),
    "16_blocks_with_block_0": partial(
        chosen, (1, 16384, 32, 2, 128, 128), 16, 64, all_choose_0=True
    ),
    "16_blocks_of_4_heads": partial(chosen, (1, 16384, 32, 8, 128, 128), 16, 64),
    "8_blocks_of_1_head": partial(chosen, (1, 65536, 16, 16, 128, 128), 8, 128),
}


def check(case: Case, results: list[jax.Array], arrays: list[jax.Array]) -> None:
    """The output, the queries' gradient, and the tangent along the inputs themselves."""
    for i in (0, 777, case.shape[1] // 2 + 1, case.shape[1] - 1):
        rows = i, case.keys_of(i), case.keys_of(i), i
        q, k, v, d_out = (x[0, n, 0].astype(np.float32) for x, n in zip(arrays, rows, strict=True))

        def attend(q: Any, k: Any, v: Any) -> jax.Array:
            weights = jax.nn.softmax((k * q).sum(axis=-1) / len(q) ** 0.5)
            return (weights[:, None] * v).sum(axis=0)

        out, pull_back = jax.vjp(attend, q, k, v)
        expected = out, pull_back(d_out)[0], jax.jvp(attend, (q, k, v), (q, k, v))[1]
        for result, truth in zip(results, expected, strict=False):
            error = jnp.linalg.norm(result[0, i, 0] - truth) / max(jnp.linalg.norm(truth), 0.1)
            if not error < 2 * TOLERANCE:
                raise ArithmeticError(f"query {i} is off by {error:.2g}")


def run_case(name: str, turns: Turns) -> list[str]:
    with turns.preparing():
        case = CASES[name]()
        batch, tokens, heads, key_heads, D, Dv = case.shape
        sizes = (heads, D), (key_heads, D), (key_heads, Dv), (heads, Dv)
        arrays = [
            jax.random.normal(jax.random.key(seed), (batch, tokens, *size), "bfloat16")
            for seed, size in enumerate(sizes)
        ]
        if case.is_latent:
            arrays[2] = arrays[1][..., :Dv]

        def forward(lists: Any, q: Any, k: Any, v: Any, *_: Any) -> Any:
            if case.is_latent:
                return jsa.attention(q, k, None, case.pattern(lists), value_size=Dv)
            return jsa.attention(q, k, v, case.pattern(lists))

        def both(lists: Any, *x: Any) -> Any:
            out, pull_back = jax.vjp(partial(forward, lists), *x[:3])
            return *pull_back(x[3]), out

        def jvp(lists: Any, *x: Any) -> Any:
            return jax.jvp(partial(forward, lists), x[:3], x[4:])[::-1]

        operands = jax.device_put(case.lists), *arrays
        operands += tuple(map(jnp.copy, arrays[:3])) if case.has_jvp else ()
        programs = [
            jax.jit(f).lower(*operands).compile() for f in (forward, both, jvp)[: 2 + case.has_jvp]
        ]
        calls = [partial(program, *operands) for program in programs]
        check(case, [calls[0](), *(call()[0] for call in calls[1:])], arrays)
    with turns.gpu:
        times = [milliseconds(call, jax_wall_seconds, 20, rounds=3) for call in calls]
    memory = programs[1].memory_analysis()
    size = memory.temp_size_in_bytes + memory.output_size_in_bytes
    tangent = f"{times[2]:.3g} ({times[2] / times[0]:.2f})" if case.has_jvp else ""
    return [name, f"{times[0]:.3g}", f"{times[1]:.3g}", tangent, f"{size / batch / tokens:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument(
        "--jobs", type=int, default=1, help="cases at once; the largest takes 40 GB"
    )
    arguments = parser.parse_args()
    names, rows = arguments.cases or list(CASES), []
    for start in range(0, len(names), arguments.jobs):
        rows += run_together(run_case, names[start : start + arguments.jobs])
    columns = ["case", "forward, ms", "with backward", "jvp (over forward)", "bytes a token"]
    print_markdown(columns, rows)


if __name__ == "__main__":
    main()
