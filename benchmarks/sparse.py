"""Times CSR and top-k attention, sddmm and spmm on a GPU, beside the peers that are installed.

Every result is checked before it is timed. Times are the device's: several cases take less than a
dispatch from Python does.
"""

import argparse
import statistics
import sys
import traceback
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .sparse_cases import CSR_CASES, SDDMM_CASES, TOP_K_CASES
from .sparse_contestants import Entry, csr_entries, sddmm_entries, top_k_entries
from .timing import gpu_delay, jax_device_milliseconds, milliseconds, torch_device_seconds
from .workers import Turns, print_markdown, run_together

SUITES: dict[str, tuple[list[Any], Any, list[str]]] = {
    "csr": (CSR_CASES, csr_entries, ["attention", "with backward", "sddmm", "spmm"]),
    "top-k": (TOP_K_CASES, top_k_entries, ["average", "its backward", "dot product", "attention"]),
    "sddmm": (SDDMM_CASES, sddmm_entries, ["sddmm", "COO sddmm", "CSR to COO"]),
}
# Relative error in the 2-norm, by the result's bytes. TF32 would land near 3e-4.
TOLERANCES = {2: 1e-2, 4: 1e-5}


class Time(NamedTuple):
    suite: str
    case: Any
    step: str
    contestant: str
    milliseconds: float


def check(entry: Entry) -> None:
    for result, truth in zip(jax.tree.leaves(entry.call()), entry.expected, strict=True):
        tolerance = TOLERANCES[result.dtype.itemsize]
        on_host = result if isinstance(result, jax.Array) else result.detach().float().cpu()
        last = entry.sample(np.asarray(on_host)).ravel()[-truth.size :].astype(np.float64)
        error = np.linalg.norm(last - truth.ravel()) / np.linalg.norm(truth)
        if not error < tolerance:
            raise ArithmeticError(f"{entry.contestant}'s {entry.step} is off by {error:.2g}")


def run_share(with_peers: bool, share: list[tuple[str, Any]], turns: Turns) -> list[Time]:
    ready = []
    with turns.preparing():
        gpu_delay()()
        for suite, case in share:
            for entry in SUITES[suite][1](case, with_peers):
                try:
                    check(entry)
                    ready.append((suite, case, entry))
                except Exception:
                    if entry.contestant == "ours":
                        raise
                    # One broken peer should not cost the whole table.
                    failure = traceback.format_exc(limit=-2)
                    print(f"{entry.contestant} failed on {case}:\n{failure}", file=sys.stderr)
    jax_calls = [x.call for *_, x in ready if x.is_jax]
    with turns.gpu:
        in_jax = iter(jax_device_milliseconds(jax_calls, 10, 3, pause=0))
        in_torch = partial(milliseconds, clock=torch_device_seconds, calls=10, rounds=3, pause=0)
        times = [
            Time(suite, case, *x[:2], next(in_jax) if x.is_jax else in_torch(x.call))
            for suite, case, x in ready
        ]
    for x in times:
        print(f"{x.case} {x.step}, {x.contestant}: {x.milliseconds:.3g}", file=sys.stderr)
    return times


def print_suite(suite: str, times: list[Time]) -> None:
    cases, _, steps = SUITES[suite]
    rows, speeds = [], {step: list[float]() for step in steps}
    for case in cases:
        rows.append([str(case)])
        for step in steps:
            each = {t.contestant: t.milliseconds for t in times if t[:3] == (suite, case, step)}
            ours = each.pop("ours")
            rows[-1].append(f"{ours:.3g}")
            if each:
                peer = min(each, key=each.__getitem__)
                speeds[step].append(each[peer] / ours)
                rows[-1][-1] += f" ({speeds[step][-1]:.2f}x {peer})"
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        rows.append([label, *(f"{summary(x):.2f}x" if x else "" for x in speeds.values())])
    print(f"\n{suite}: our milliseconds, and our speed over the fastest peer's")
    print_markdown(["case", *steps], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all of: {', '.join(SUITES)}")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--jobs", type=int, default=2, help="processes; each takes up to 8 GB")
    arguments = parser.parse_args()
    suites = arguments.suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    cases = [(suite, case) for suite in suites for case in SUITES[suite][0]]
    work, times, per_wave = partial(run_share, not arguments.no_peers), [], 6 * arguments.jobs
    for start in range(0, len(cases), per_wave):
        wave = cases[start : start + per_wave]
        shares = [wave[job :: arguments.jobs] for job in range(min(arguments.jobs, len(wave)))]
        times += [time for share in run_together(work, shares) for time in share]
    for suite in suites:
        print_suite(suite, times)


if __name__ == "__main__":
    main()
