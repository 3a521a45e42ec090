"""Times the keywords that drop pairs on each of a GPU's routes, beside the plain call.

Some rows of each forward result are checked against NumPy first. Times are the device's, all
planning included.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa

from .block_cases import CASES
from .cpu import with_gradients
from .keywords import check, normal
from .timing import gpu_delay, jax_device_milliseconds
from .workers import Turns, print_markdown, run_together

NAMES = ("window", "causal_d64", "random64", "random16", "bigbird", "fixed", "strided", "image")


def _padding(batch: int, length: int) -> dict[str, Any]:
    return {"key_mask": np.arange(length) < np.linspace(0.88, 1, batch)[:, None] * length}


def _scattered(batch: int, length: int) -> dict[str, Any]:
    return {"key_mask": np.random.default_rng(0).random((batch, length)) < 0.9}


def _segments(batch: int, length: int) -> dict[str, Any]:
    second = np.arange(length) >= np.linspace(0.03, 0.12, batch)[:, None] * length
    return {"segment_ids": second.astype(np.int32)}


def _ranges(batch: int, length: int) -> dict[str, Any]:
    tokens = np.tile(np.arange(length, dtype=np.int32), (batch, 1))
    return {"key_range": (tokens - length * 7 // 8, tokens + length * 7 // 8)}


def _dense(batch: int, length: int) -> dict[str, Any]:
    """As Flax's `make_attention_mask` gives for padding."""
    used = jnp.asarray(_padding(batch, length)["key_mask"])
    return {"mask": used[:, None, :, None] & used[:, None, None, :]}


# Each drops few pairs, so that skipped work hides little of its cost.
KEYWORDS: dict[str, Callable[[int, int], dict[str, Any]]] = {
    "plain": lambda *_: {},
    "padding": _padding,
    "scattered keys": _scattered,
    "segments": _segments,
    "ranges": _ranges,
    "dense mask": _dense,
}


def _kept_by(keywords: dict[str, Any], rows: np.ndarray, length: int) -> Any:
    """The pairs that one keyword keeps in these rows of the first example."""
    keys = np.arange(length)
    match jax.tree.map(lambda x: np.asarray(x[0]), keywords):
        case {"key_mask": used}:
            return used
        case {"segment_ids": ids}:
            return ids[rows, None] == ids
        case {"key_range": (start, stop)}:
            return (start[rows, None] <= keys) & (keys < stop[rows, None])
        case {"mask": mask}:
            return mask[0, rows]
    return True


def _dense_rows(q: np.ndarray, k: np.ndarray, v: np.ndarray, kept: np.ndarray) -> np.ndarray:
    weights = kept * np.exp(q @ k.T * q.shape[-1] ** -0.5)
    return weights @ v / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)


def calls_of(name: str) -> dict[str, list[Callable[[], Any]]]:
    case, calls = CASES[name](), {}
    arrays, (batch, length, *_) = normal(4, *case.shape), case.shape
    q, k, v = (np.asarray(x[0, :, 0], np.float32) for x in arrays[:3])
    rows = np.arange(0, length, 37)
    pattern = case.first_head()[rows]

    def attend(keywords: dict[str, Any], *x: Any) -> Any:
        return jsa.attention(*x, case.mask, **keywords)

    def both(keywords: dict[str, Any], *x: Any) -> Any:
        return with_gradients(partial(attend, keywords))(*x)

    for label, make in KEYWORDS.items():
        keywords = jax.device_put(make(batch, length))
        calls[label] = [
            partial(jax.jit(attend), keywords, *arrays[:3]),
            partial(jax.jit(both), keywords, *arrays),
        ]
        expected = _dense_rows(q[rows], k, v, pattern & _kept_by(keywords, rows, length))
        check(f"{name} with {label}", np.asarray(calls[label][0]()[0, :, 0])[rows], expected)
    return calls


def run_case(name: str, turns: Turns) -> dict[str, list[float]]:
    with turns.preparing():
        gpu_delay()()
        calls = calls_of(name)
        jax.block_until_ready([pair[1]()[0] for pair in calls.values()])
    with turns.gpu:
        times = jax_device_milliseconds([x for pair in calls.values() for x in pair], 5, 3)
    return {label: times[2 * i : 2 * i + 2] for i, label in enumerate(calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=NAMES, help=f"of: {', '.join(CASES)}")
    names = parser.parse_args().cases
    rows = []
    for name, times in zip(names, run_together(run_case, names), strict=True):
        plain = times.pop("plain")
        ratios = (" / ".join(f"{x:.2f}" for x in np.divide(ms, plain)) for ms in times.values())
        rows.append([name, " / ".join(f"{ms:.3g}" for ms in plain), *ratios])
    print(
        "bfloat16; forward / forward and backward: milliseconds, then times over the plain call's"
    )
    print_markdown(["case", *KEYWORDS], rows)


if __name__ == "__main__":
    main()
