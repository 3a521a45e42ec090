"""NVIDIA's run-time compiler, which `jax[cuda12]` and `jax[cuda13]` install."""

import ctypes
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

_OLDEST = (12, 9)


class Compiled(NamedTuple):
    image: bytes  # a cubin, or PTX for a GPU that is newer than NVRTC
    name: bytes  # of the kernel in it
    log: str


@functools.cache
def version() -> tuple[int, int] | None:
    """None if there is no NVRTC that can compile the kernels."""
    try:
        found = _numbers("nvrtcVersion", 2)
    except (ImportError, OSError, RuntimeError):
        return None
    return (found[0], found[1]) if tuple(found) >= _OLDEST else None


def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


@functools.cache
def is_missing_on_a_gpu() -> bool:
    """With no GPU here, a call is being exported or inspected, and NVRTC is not needed yet."""
    if not local_gpus():
        return False
    # A driver cannot load what a later major version compiles.
    is_missing = (found := version()) is None or found[0] > _driver_version()
    if is_missing:
        warnings.warn(
            f"{advice()}. Until then they run in plain XLA, far more slowly", stacklevel=1
        )
    return is_missing


def advice() -> str:
    return (
        "on a GPU, biases, softcap, dropout, a traced scale, score_mod and mask_mod need NVRTC "
        f"{_OLDEST[0]}.{_OLDEST[1]} or newer: run `pip install --upgrade nvidia-cuda-nvrtc` for "
        "CUDA 13, or `pip install --upgrade nvidia-cuda-nvrtc-cu12` for CUDA 12"
    )


def target_for(capability: int) -> str:
    (count,) = _numbers("nvrtcGetNumSupportedArchs", 1)
    supported = (ctypes.c_int * count)()
    _call("nvrtcGetSupportedArchs", supported)
    if capability == 90:
        return "sm_90a"
    return f"sm_{capability}" if capability in supported else "compute_80"


def compile_kernel(
    source: str, kernel: str, headers: Mapping[str, str], target: str, options: Sequence[str]
) -> Compiled:
    """`kernel` is a C++ expression. `headers` has the text of each file that may be included."""
    program, name = ctypes.c_void_p(), ctypes.c_char_p()
    included = len(headers), _strings([*headers.values()]), _strings([*headers])
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", *included)
    try:
        _call("nvrtcAddNameExpression", program, kernel.encode())
        flags = [f"--gpu-architecture={target}", *options]
        has_failed = _library().nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _read(program, "ProgramLog").rstrip(b"\0").decode()
        if has_failed:
            raise RuntimeError(f"NVRTC could not compile {kernel}:\n{log}")
        _call("nvrtcGetLoweredName", program, kernel.encode(), ctypes.byref(name))
        image = _read(program, "CUBIN" if target.startswith("sm_") else "PTX")
        return Compiled(image, name.value or b"", log)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # Only Linux has it.

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _driver_version() -> int:
    number = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with NVRTC's error {status}")


def _numbers(function: str, count: int) -> list[int]:
    numbers = [ctypes.c_int() for _ in range(count)]
    _call(function, *map(ctypes.byref, numbers))
    return [x.value for x in numbers]


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, data)
    return data.raw


def _strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(x.encode() for x in texts))
