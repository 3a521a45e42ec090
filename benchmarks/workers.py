"""Prepares cases in parallel processes, and then lets one at a time use the GPU."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from threading import Barrier, Lock
from typing import Any, NamedTuple


class Turns(NamedTuple):
    all_prepared: Barrier
    gpu: Lock

    @contextmanager
    def preparing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.all_prepared.wait()


def run_together(work: Callable[[Any, Turns], Any], shares: Sequence[Any]) -> list[Any]:
    """`work(share, turns)` for each share, in a process of its own."""
    os.environ.setdefault("JAX_PLATFORMS", "cuda")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for variable in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        turns = Turns(manager.Barrier(len(shares)), manager.Lock())
        return [job.result() for job in [pool.submit(work, share, turns) for share in shares]]


def print_markdown(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for cells in rows:
        print("| " + " | ".join(cells) + " |")
