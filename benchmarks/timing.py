"""The one clock that every contestant is timed by."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def milliseconds(
    call: Callable[[], Any], wait: Callable[[Any], Any], calls: int, rounds: int = 5
) -> float:
    """The median over `rounds` of the wall time per call, with `calls` queued back to back."""
    times = []
    for _ in range(rounds):
        # A GPU that is never idle slows its clock, which would favour whoever is timed first.
        time.sleep(0.05)
        # Waking from that pause takes milliseconds, so the clock starts after a first call.
        wait(call())
        began = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        times.append((time.perf_counter() - began) / calls)
    return 1e3 * statistics.median(times)
