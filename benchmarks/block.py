"""Times block-sparse attention on a GPU beside cuDNN, FlexAttention and FlashAttention-4.

Every result is checked before it is timed. Cases compile in parallel, one process each, and are
then timed one at a time.
"""

import argparse
import json
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from .block_cases import CASES, VARIANTS
from .contestants import CONTESTANTS, Contestant, installed_peers
from .floors import floors
from .workers import Turns, print_markdown, run_together

# Relative error in the 2-norm. bfloat16 attention lands near 3e-3; a wrong mask lands far above.
TOLERANCE = 1e-2


class Row(NamedTuple):
    case: str
    device: str
    kept: float
    floors: tuple[float, float]
    times: dict[str, list[float]]  # forward, and forward with backward
    failures: dict[str, str]


def dense_results(arrays: list[np.ndarray], kept: np.ndarray) -> list[np.ndarray]:
    """One head's output and gradients in float32, a band of queries at a time."""
    q, k, v, d_out = arrays
    scale = np.float32(q.shape[-1] ** -0.5)
    out, d_q, d_k, d_v = (np.zeros_like(x) for x in arrays)
    for rows in np.array_split(np.arange(len(q)), len(q) // 256):
        keys = np.flatnonzero(kept[rows].any(axis=0))
        scores = np.where(kept[rows][:, keys], scale * q[rows] @ k[keys].T, -np.inf)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        out[rows] = weights @ v[keys]
        delta = (d_out[rows] * out[rows]).sum(axis=1, keepdims=True)
        d_scores = scale * weights * (d_out[rows] @ v[keys].T - delta)
        d_q[rows] = d_scores @ k[keys]
        d_k[keys] += d_scores.T @ q[rows]
        d_v[keys] += weights.T @ d_out[rows]
    return [out, d_q, d_k, d_v]


def check(contestant: Contestant, expected: list[np.ndarray]) -> None:
    results = [contestant.forward(), *contestant.both()]
    names = ["out", "out", "d_query", "d_key", "d_value"]
    for name, result, truth in zip(names, results, [expected[0], *expected], strict=True):
        error = np.linalg.norm(contestant.sample(result) - truth) / np.linalg.norm(truth)
        if not error < TOLERANCE:
            raise ArithmeticError(f"{name} is off by {error:.2g}")


def run_case(entrants: list[str], name: str, turns: Turns) -> Row:
    ready, failures = {}, {}
    with turns.preparing():
        case = (CASES | VARIANTS)[name]()
        arrays = [jax.random.normal(jax.random.key(i), case.shape, "bfloat16") for i in range(4)]
        kept = case.first_head()
        expected = dense_results([np.asarray(x[-1, :, 0], np.float32) for x in arrays], kept)
        for entrant in entrants:
            try:
                if contestant := CONTESTANTS[entrant](case, arrays):
                    check(contestant, expected)
                    ready[entrant] = contestant
            except Exception:  # One broken peer should not cost the whole table.
                failures[entrant] = traceback.format_exc(limit=-2)
    with turns.gpu:
        times = {entrant: c.milliseconds([c.forward, c.both]) for entrant, c in ready.items()}
    share = float((kept if case.layout is None else case.layout).mean())
    batch, tokens, heads, size = case.shape
    least = floors((batch, tokens, heads, heads, size, size), share)
    return Row(name, jax.devices()[0].device_kind, share, least, times, failures)


def print_table(rows: list[Row], peers: list[str]) -> None:
    print(f"{rows[0].device}, bfloat16; milliseconds, forward / forward and backward")
    columns = [
        "case",
        "kept",
        "floor / ours",
        "ours",
        *peers,
        *(f"{peer} / ours" for peer in peers),
    ]
    table = []
    for row in rows:
        shares = zip(row.floors, row.times.get("ours", ()), strict=False)
        cells = [row.case, f"{row.kept:.1%}", " / ".join(f"{a / b:.0%}" for a, b in shares)]
        for entrant in ["ours", *peers]:
            missing = "failed" if entrant in row.failures else ""
            cells.append(" / ".join(f"{t:.3g}" for t in row.times.get(entrant, ())) or missing)
        for peer in peers:
            pairs = zip(row.times.get(peer, ()), row.times.get("ours", ()), strict=False)
            cells.append(" / ".join(f"{theirs / ours:.2f}" for theirs, ours in pairs))
        table.append(cells)
    print_markdown(columns, table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"by default all of: {', '.join(CASES | VARIANTS)}"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=list(CONTESTANTS)[1:], default=installed_peers()
    )
    parser.add_argument("--jobs", type=int, default=2, help="cases at once; each takes up to 8 GB")
    parser.add_argument("--json", type=Path, help="also write the times here")
    arguments = parser.parse_args()
    names = arguments.cases or list(CASES | VARIANTS)
    if unknown := set(names) - set(CASES | VARIANTS):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    rows: list[Row] = []
    for start in range(0, len(names), arguments.jobs):
        wave = names[start : start + arguments.jobs]
        rows += run_together(partial(run_case, ["ours", *arguments.peers]), wave)

    for row in rows:
        for entrant, failure in row.failures.items():
            print(f"{entrant} failed on {row.case}:\n{failure}", file=sys.stderr)
    print_table(rows, arguments.peers)
    if arguments.json:
        arguments.json.write_text(json.dumps({row.case: row.times for row in rows}))
    return int(any("ours" in row.failures for row in rows))


if __name__ == "__main__":
    sys.exit(main())
