"""How calls are timed."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

Call = Callable[[], Any]
# The seconds that so many calls take, queued back to back.
Clock = Callable[[Call, int], float]

# Before each round. A GPU that is never idle slows its clock, which would favour whoever is first.
REST_SECONDS = 0.05


def milliseconds(
    call: Call, clock: Clock, calls: int, rounds: int = 5, pause: float = REST_SECONDS
) -> float:
    """The median over `rounds` of the time per call."""
    times = []
    for _ in range(rounds):
        time.sleep(pause)
        # Waking from that pause can take milliseconds.
        if pause or not times:
            clock(call, 1)
        times.append(clock(call, calls) / calls)
    return 1e3 * statistics.median(times)


def milliseconds_in_turns(calls: Sequence[Call], rounds: int = 7) -> list[float]:
    """Median wall times on a CPU. The calls take turns, so that a busy spell slows them alike.

    Each is waited for, since independent ones would overlap. One over a second runs once.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            if min(own, default=0) > 1:
                continue
            time.sleep(REST_SECONDS)  # for the other library's threads to stop spinning
            began = time.perf_counter()
            while time.perf_counter() < began + REST_SECONDS:
                last = jax_wall_seconds(call, 1)
            own.append(last)
    return [1e3 * statistics.median(own) for own in times]


def jax_wall_seconds(call: Call, calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - began


@functools.cache
def gpu_delay() -> Call:
    """About 5 ms of a GPU's time. Zeros draw little power, so they do not slow its clock."""
    zeros = jax.device_put(np.zeros((5120, 5120), np.float32))
    square = jax.jit(
        lambda x: jax.lax.dot(x, x, precision="highest"),
        compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
    )
    return functools.partial(square, zeros)


def jax_device_milliseconds(
    calls: Sequence[Call], repeats: int, rounds: int, pause: float = REST_SECONDS
) -> list[float]:
    """Each call's median time on the GPU, the gaps between its kernels included.

    Every round is queued between two delays, so that dispatch does not count, and the profiler
    tells how far apart those ran.
    """
    gpu_delay()().block_until_ready()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            gpu_delay()().block_until_ready()  # to learn its kernel's name
            for call in calls:
                for _ in range(rounds):
                    time.sleep(pause)
                    jax.block_until_ready(call())
                    gpu_delay()()
                    for _ in range(repeats):
                        call()
                    gpu_delay()().block_until_ready()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    device = profile.find_plane_with_name("/device:GPU:0")
    streams = (line for line in device.lines if line.name.startswith("Stream"))
    events = sorted((x.start_ns, x.duration_ns, x.name) for line in streams for x in line.events)
    delay = next(name for _, duration, name in events if duration > 1e6)
    spans = np.array([x[:2] for x in events if x[2] == delay][1:]).reshape(len(calls), rounds, 2, 2)
    gaps = spans[:, :, 1, 0] - spans[:, :, 0].sum(axis=-1)
    return list(np.median(gaps, axis=1) / repeats / 1e6)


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
