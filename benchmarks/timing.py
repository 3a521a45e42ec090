"""How calls are timed."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Call = Callable[[], Any]
# The seconds that so many calls take, queued back to back.
Clock = Callable[[Call, int], float]


def milliseconds(
    call: Call, clock: Clock, calls: int, rounds: int = 5, pause: float = 0.05
) -> float:
    """The median over `rounds` of the time per call."""
    times = []
    for _ in range(rounds):
        # A GPU that is never idle slows its clock, which would favour whoever is timed first.
        time.sleep(pause)
        # Waking from that pause can take milliseconds.
        if pause or not times:
            clock(call, 1)
        times.append(clock(call, calls) / calls)
    return 1e3 * statistics.median(times)


def jax_wall_seconds(call: Call, calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - began


@functools.cache
def _delay() -> Call:
    """About 5 ms of a GPU's time. Zeros draw little power, so they do not slow its clock."""
    zeros = jax.device_put(np.zeros((5120, 5120), np.float32))
    return functools.partial(jax.jit(lambda x: jax.lax.dot(x, x, precision="highest")), zeros)


def jax_device_seconds(call: Call, calls: int) -> float:
    """The GPU is kept busy while the calls are queued, so that their dispatch does not count."""
    delay = _delay()()
    for _ in range(calls):
        result = call()
    if delay.is_ready():  # It was too short, and then the start is not known.
        jax.block_until_ready(result)
        return jax_wall_seconds(call, calls)
    delay.block_until_ready()
    began = time.perf_counter()
    jax.block_until_ready(result)
    return time.perf_counter() - began


def torch_device_seconds(call: Call, calls: int) -> float:
    """The GPU idles while the calls are queued, so that PyTorch's Python time does not count."""
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    torch.cuda._sleep(1_000_000 * calls)
    events[0].record()
    for _ in range(calls):
        call()
    events[1].record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) / 1e3
