"""Compiles a call's CUDA kernels for its score program. `cuda/compiled.cc` asks for them."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..._progress import announced
from ..extensions import cpu_module, cuda_module
from . import disk_cache, kernel_names, nvrtc
from .cuda_source import program_source
from .program_code import decode

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
# Exact division and square root call subroutines, and across a call ptxas serializes wgmma.
_OPTIONS_IN_16_BITS = ("--prec-div=false", "--prec-sqrt=false")
_NO_PROGRAM = "using Program = NoProgram;\n"


class Job(NamedTuple):
    """All that a kernel's binary depends on, beside the installed headers and NVRTC."""

    header: str
    kernel: str
    program: str
    target: str
    options: tuple[str, ...]

    @staticmethod
    def of(program: bytes, name: str, capability: int) -> "Job | None":
        if (parsed := kernel_names.parse(name)) is None:
            return None
        header, kernel, dtype = parsed
        is_narrow = dtype.endswith("16")
        source = program_source(decode(program), is_narrow) if program else _NO_PROGRAM
        options = _OPTIONS + _OPTIONS_IN_16_BITS * is_narrow
        return Job(header, kernel, source, nvrtc.target_for(capability), options)

    def compile(self) -> nvrtc.Compiled:
        source = f'#include "{self.header}"\nusing namespace jsa;\nusing namespace jsa::cuda;\n'
        headers = _headers() | {"generated_program.cuh": self.program}
        return nvrtc.compile_kernel(source, self.kernel, headers, self.target, self.options)


_pool = ThreadPoolExecutor(thread_name_prefix="nvrtc")
# Lowering and each device's thread ask for the same kernels.
_lock = threading.Lock()


@announced("compiling CUDA kernels for this call, which later runs find on disk")
def images(program: bytes, kernels: str, capability: int) -> list[tuple[bytes, bytes]]:
    """A binary and its kernel's name for each of `kernels`. Both are empty for an unused slot."""
    if nvrtc.version() is None:
        raise RuntimeError(nvrtc.advice())
    entries = (b"" if x is None else x.result() for x in _start(program, kernels, capability))
    return [(image, name) for name, _, image in (x.partition(b"\0") for x in entries)]


def start_early(program: bytes, kernels: str, hopper_kernels: str) -> None:
    """Starts NVRTC during lowering, so that a step's kernels all compile at once, beside XLA."""
    module = cuda_module()
    if not (kernels and module and nvrtc.local_gpus() and nvrtc.version()):
        return
    capability = int(nvrtc.local_gpus()[0].compute_capability.replace(".", ""))
    is_hopper = capability == 90 and "90a" in module.architectures
    _start(program, hopper_kernels if is_hopper else kernels, capability)


def _start(program: bytes, kernels: str, capability: int) -> list[Future[bytes] | None]:
    jobs = [Job.of(program, name, capability) for name in kernels.split()]
    with _lock:
        return [None if job is None else _started(job) for job in jobs]


@functools.cache
def _started(job: Job) -> Future[bytes]:
    return _pool.submit(_entry, job)


def _entry(job: Job) -> bytes:
    def make() -> bytes:
        compiled = job.compile()
        return compiled.name + b"\0" + compiled.image

    return disk_cache.cached(repr((job, nvrtc.version(), _headers())), make)


@functools.cache
def _headers() -> dict[str, str]:
    """The headers installed with the compiled modules, whose launchers they must agree with."""
    root = Path(cpu_module().__file__ or "").with_name("_include")
    paths = sorted(x for x in root.rglob("*") if x.is_file())
    return {x.relative_to(root).as_posix(): x.read_text() for x in paths}
