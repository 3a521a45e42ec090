"""Holds random calls of `attention` and `paged_attention` against the reference, and against NumPy.

Each program is compiled once and runs 16 cases. A failure prints the command that repeats it.
"""

import argparse
import multiprocessing
import os
import sys
import textwrap
import time
import traceback
from collections import Counter, deque
from multiprocessing.connection import wait
from typing import NamedTuple

from conftest import (
    BACKENDS,
    NEAR_TWINS,
)  # It sets up the environment, so it comes before JAX.

# isort: split
import jax
from call_checker import Checker
from paged_calls import PagedProgram
from random_calls import Program
from random_patterns import Dice

CASES_PER_PROGRAM = 16
# JAX keeps what it compiles, so a worker is replaced after this many programs.
_PROGRAMS_PER_WORKER = 60


class Task(NamedTuple):
    seed: int
    program: int
    backend: str
    cases: range

    def command(self, case):
        options = f"--seed {self.seed} --backend {self.backend} --only {self.program}.{case}"
        return f"python tests/fuzz.py {options}"


def run_task(task):
    """For each case, a report of what is wrong or None, and whether the reference took part."""
    backend = BACKENDS[task.backend]
    os.environ.update(backend.environment)
    with jax.default_device(jax.devices(backend.platform)[0]):
        if task.program % 8 == 7:
            yield from run_paged(task, backend)
            return
        checker = None
        for case in task.cases:
            text = ""
            try:
                if checker is None:
                    checker = Checker(Program((task.seed, task.program), backend))
                call, before = checker.program.call(case), checker.cases_with_reference
                text = checker.describe(call)
                errors = checker.errors(call)
            except Exception:
                yield f"{text}\n{traceback.format_exc(limit=-6)}", False
                return  # The other cases would only raise it again.
            yield (
                "\n".join([text, *errors]) if errors else None,
                checker.cases_with_reference > before,
            )


def run_paged(task, backend):
    program = PagedProgram((task.seed, task.program))
    run = program.compiled(backend.keyword)
    for x in map(program.call, task.cases):
        try:
            errors = program.errors(x, run(x), backend)
        except Exception:
            yield f"{program}\n{traceback.format_exc(limit=-6)}", False
            return
        yield "\n".join([str(program), *errors]) if errors else None, False


def serve(connection, run):
    while task := connection.recv():
        for outcome in run(task):
            connection.send(outcome)
        connection.send(None)


class Worker:
    """A process of its own, so that a crash or a hang ends one case and not the run."""

    def __init__(self, run):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, run), daemon=True)
        self.process.start()
        theirs.close()
        self.programs = 0

    def start(self, task):
        self.task, self.cases, self.heard = task, deque(task.cases), time.monotonic()
        self.programs += 1
        self.connection.send(task)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_all(tasks, jobs, timeout, run=run_task):
    """Yields (task, case, report or None, whether the reference took part)."""
    tasks, busy = deque(tasks), []
    while tasks or busy:
        while tasks and len(busy) < jobs:
            busy.append(Worker(run))
            busy[-1].start(tasks.popleft())
        ready = wait([worker.connection for worker in busy], timeout=1)
        for worker in list(busy):
            try:
                if worker.connection not in ready:
                    if time.monotonic() - worker.heard > timeout:
                        raise TimeoutError
                    continue
                outcome, worker.heard = worker.connection.recv(), time.monotonic()
            except (EOFError, OSError) as error:
                worker.stop()
                busy.remove(worker)
                report = f"the worker died with status {worker.process.exitcode}"
                if isinstance(error, TimeoutError):
                    report = f"the worker gave no answer in {timeout:g} s"
                yield worker.task, (worker.cases or worker.task.cases[-1:])[0], report, False
                continue
            if outcome is not None:
                yield worker.task, worker.cases.popleft(), *outcome
            elif tasks and worker.programs < _PROGRAMS_PER_WORKER:
                worker.start(tasks.popleft())
            else:
                worker.stop()
                busy.remove(worker)


def make_tasks(seed, cases, backends):
    # Plain XLA has one path for all sizes and dtypes, and is the slowest to compile.
    distinct = [name for name in backends if name not in NEAR_TWINS] or backends
    shares = {name: 1 if name == "xla" else 2.5 for name in distinct}
    starts = range(0, cases, CASES_PER_PROGRAM)
    return [
        Task(
            seed,
            number,
            Dice(seed, number, "backend").weighted(shares),
            range(min(CASES_PER_PROGRAM, cases - start)),
        )
        for number, start in enumerate(starts)
    ]


def main(arguments=None, run=run_task):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes")
    parser.add_argument("--backend", default="", help=f"{', '.join(BACKENDS)}, or cpu or cuda")
    parser.add_argument("--only", metavar="PROGRAM.CASE", help="run this one case")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one case")
    args = parser.parse_args(arguments)
    backends = [name for name in BACKENDS if args.backend in ("", name, name.partition("_")[0])]
    if not backends:
        parser.error(f"--backend {args.backend} cannot run here; {', '.join(BACKENDS)} can")
    if min(args.cases, args.jobs) < 1:
        parser.error("--cases and --jobs must be at least 1")
    tasks = make_tasks(args.seed, args.cases, backends)
    if args.only:
        program, _, case = args.only.partition(".")
        if not (program.isdigit() and case.isdigit()):
            parser.error(f"--only takes two numbers, such as 12.3, got {args.only}")
        task = make_tasks(args.seed, (int(program) + 1) * CASES_PER_PROGRAM, backends)[-1]
        tasks = [task._replace(cases=range(int(case), int(case) + 1))]

    began, cases, failures, with_reference = time.monotonic(), Counter(), Counter(), 0
    for task, case, report, had_reference in run_all(tasks, args.jobs, args.timeout, run):
        cases[task.program] += 1
        with_reference += had_reference
        if report:
            failures[task.program] += 1
            details = textwrap.indent(report, "    ") + "\n" if failures[task.program] <= 2 else ""
            print(f"FAILED: {task.command(case)}\n{details}", end="", flush=True)
        if cases.total() % 1000 == 0:
            print(f"{cases.total()} cases, {failures.total()} failed", flush=True)
    print(
        f"{cases.total()} cases in {len(cases)} programs on {', '.join(backends)}, "
        f"{with_reference} of them against the reference too, in {time.monotonic() - began:.0f} s: "
        f"{failures.total()} failed, in {len(failures)} programs"
    )
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
