"""Times the keywords that change scores, and users' functions, beside the plain call.

The last rows of one head are checked against the reference first. On a GPU, times are the device's.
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

from .block_cases import CASES, Case
from .keywords import check
from .timing import gpu_delay, jax_device_milliseconds, jax_wall_seconds, milliseconds
from .workers import Turns, print_markdown, run_together

NAMES = ("window", "causal_d64", "random64", "random16", "image")
CPU_CASE = Case((1, 4096, 8, 64), masks.causal(), causal=True)
_CHECKED_ROWS = 64


class Scoring(NamedTuple):
    """`keywords(x, heads)` makes the call's from an array, of `shape(batch, length, heads)`."""

    keywords: Callable[[Any, int], dict[str, Any]]
    shape: Callable[[int, int, int], tuple[int, ...]] = lambda batch, length, heads: (heads,)
    is_learned: bool = False


def _mod(function: Callable[..., Any]) -> Callable[[Any, int], dict[str, Any]]:
    return lambda x, _: {"score_mod": partial(function, x)}


def _t5(table: Any, score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    distance = abs(j - i)
    far = 8 + (jnp.log(jnp.maximum(distance, 8) / 8) / np.log(16) * 8).astype(np.int32)
    return score + table[16 * (j > i) + jnp.where(distance < 8, distance, jnp.minimum(far, 15)), h]


SCORINGS = {
    "plain": Scoring(lambda *_: {}),
    "softcap": Scoring(lambda *_: {"softcap": 30.0}),
    "as score_mod": Scoring(_mod(lambda x, s, *_: 30 * jnp.tanh(s / 30))),
    "ALiBi": Scoring(lambda x, heads: {"alibi_slopes": x[:heads] / 64}),
    "also as score_mod": Scoring(_mod(lambda x, s, b, h, i, j: s - x[h] / 64 * abs(i - j))),
    "dropout": Scoring(lambda *_: {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}),
    "T5": Scoring(_mod(_t5), lambda batch, length, heads: (32, heads), is_learned=True),
    "gate": Scoring(
        _mod(lambda x, s, b, h, i, j: s - x[b, j, h]), lambda *sizes: sizes, is_learned=True
    ),
}


def calls_of(case: Case, dtype: str) -> dict[str, list[Callable[[], Any]]]:
    """Forward, and with backward."""
    (batch, length, heads, _), calls = case.shape, {}
    *inputs, d_out = jax.random.normal(jax.random.key(0), (4, *case.shape), dtype)
    q, k, v = (x[:1, :, :1].astype(np.float32) for x in inputs)
    last = {"mask": case.first_head()[-_CHECKED_ROWS:], "query_offset": length - _CHECKED_ROWS}

    def attend(scoring: Scoring, x: Any, *inputs: Any) -> Any:
        x = x if scoring.is_learned else jax.lax.stop_gradient(x)
        return jsa.attention(*inputs, case.mask, **scoring.keywords(x, heads))

    def both(scoring: Scoring, d_out: Any, *moving: Any) -> Any:
        out, pull_back = jax.vjp(partial(attend, scoring), *moving)
        return out, *pull_back(d_out)

    for label, scoring in SCORINGS.items():
        x = jax.random.uniform(jax.random.key(1), scoring.shape(batch, length, heads))
        calls[label] = [
            partial(jax.jit(partial(attend, scoring)), x, *inputs),
            partial(jax.jit(partial(both, scoring)), d_out, x, *inputs),
        ]
        expected = jsa.reference.attention(
            q[:, -_CHECKED_ROWS:], k, v, precision="highest", **last, **scoring.keywords(x, 1)
        )
        check(label, calls[label][0]()[:1, -_CHECKED_ROWS:, :1], expected)
    return calls


def run_case(name: str, turns: Turns) -> list[float]:
    with turns.preparing():
        gpu_delay()()
        calls = [x for pair in calls_of(CASES[name](), "bfloat16").values() for x in pair]
        jax.block_until_ready([x() for x in calls])
    with turns.gpu:
        return jax_device_milliseconds(calls, 5, 3)


def run_on_the_cpu() -> list[float]:
    jax.config.update("jax_platforms", "cpu")
    calls = (x for pair in calls_of(CPU_CASE, "float32").values() for x in pair)
    return [milliseconds(x, jax_wall_seconds, calls=1, rounds=7) for x in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=NAMES, help=f"cpu, or of: {', '.join(CASES)}")
    names = parser.parse_args().cases
    times = [run_on_the_cpu()] if names == ["cpu"] else run_together(run_case, names)
    rows = []
    for name, (plain, *others) in zip(names, np.reshape(times, (len(names), -1, 2)), strict=True):
        ratios = (" / ".join(f"{x:.2f}" for x in ms / plain) for ms in others)
        rows.append([name, " / ".join(f"{ms:.3g}" for ms in plain), *ratios])
    print("Forward / forward and backward: milliseconds, then times over the plain call's")
    print_markdown(["case", *SCORINGS], rows)


if __name__ == "__main__":
    main()
