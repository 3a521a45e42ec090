"""How calls are timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

Call = Callable[[], Any]
# The seconds that so many calls take, queued back to back.
Clock = Callable[[Call, int], float]


def milliseconds(call: Call, clock: Clock, calls: int, rounds: int = 5) -> float:
    """The median over `rounds` of the time per call."""
    times = []
    for _ in range(rounds):
        # A GPU that is never idle slows its clock, which would favour whoever is timed first.
        time.sleep(0.05)
        # Waking from that pause can take milliseconds.
        clock(call, 1)
        times.append(clock(call, calls) / calls)
    return 1e3 * statistics.median(times)


def jax_wall_seconds(call: Call, calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - began


def torch_device_seconds(call: Call, calls: int) -> float:
    """The GPU idles while the calls are queued, so that PyTorch's Python time does not count."""
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    torch.cuda._sleep(3_000_000 * calls)
    events[0].record()
    for _ in range(calls):
        call()
    events[1].record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) / 1e3
