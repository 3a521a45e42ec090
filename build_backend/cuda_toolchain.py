"""Chooses the nvcc and the GPU architectures of a build. CMake takes the answer as given."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_OLDEST_NVCC = (12, 5)
_OLDEST_ARCHITECTURE = 80
_CUDA_13_DRIVER = 580
# Always built, since clusters build on one kind of card and run on another.
_DEFAULT_ARCHITECTURES = ["80", "90a"]


@dataclass(frozen=True)
class _Gpu:
    architecture: int
    driver: int


def requirements() -> list[str]:
    """NVIDIA's wheels, where CUDA kernels are needed and no nvcc of the machine can build them."""
    gpus = _gpus()
    if not _is_needed(gpus) or os.environ.get("CUDACXX") or _find_nvcc(gpus)[0]:
        return []
    if sys.platform != "linux" or _lacks_cuda_13(gpus):  # There is no wheel of nvcc 12.
        return []
    # The kernels are tuned on 13.0. Headers before 13.2 contradict glibc 2.42's `rsqrt`.
    library, version = platform.libc_ver()
    release = "13.2" if library == "glibc" and _numbers(version) >= (2, 42) else "13.0"
    # nvcc leaves its own requirements unpinned.
    names = "cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl"
    return [f"nvidia-{name}=={release}.*" for name in names]


def cmake_defines() -> dict[str, str]:
    """What `cuda/CMakeLists.txt` reads. With no nvcc, only the CPU kernels are built."""
    gpus = _gpus()
    nvcc, faults = (None, ["JSA_CUDA is OFF"]) if _mode() == "OFF" else _find_nvcc(gpus)
    if nvcc is not None:
        return {"JSA_NVCC": nvcc, "JSA_CUDA_ARCHS": ";".join(_architectures(nvcc, gpus))}
    reason = "; ".join(faults) or "no nvcc was found"
    if not _is_needed(gpus):
        print(f"Building the CPU kernels only: {reason}")
        return {"JSA_NVCC": ""}
    if _lacks_cuda_13(gpus):
        remedy = f"Install a CUDA toolkit from 12.5 to 12.9, or driver {_CUDA_13_DRIVER} or later"
    else:
        remedy = "Let pip isolate the build and leave CUDACXX unset, so that it downloads nvcc"
    raise SystemExit(
        f"The CUDA kernels cannot be built: {reason}. {remedy}. CUDACXX names the nvcc to use, "
        "whatever the driver, and JSA_CUDA=OFF builds the CPU kernels only."
    )


def _mode() -> str:
    mode = os.environ.get("JSA_CUDA") or "AUTO"
    if mode.upper() not in ("ON", "OFF", "AUTO"):
        raise SystemExit(f"JSA_CUDA must be ON, OFF or AUTO, not {mode!r}")
    return mode.upper()


def _is_needed(gpus: list[_Gpu]) -> bool:
    return _mode() == "ON" or (_mode() == "AUTO" and bool(gpus or os.environ.get("CUDACXX")))


def _gpus() -> list[_Gpu]:
    """Those that can run the kernels."""
    if shutil.which("nvidia-smi") is None:
        return []
    table = _run("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
    rows = re.findall(r"^(\d+)\.(\d), *(\d+)", table.stdout, re.MULTILINE)
    gpus = [_Gpu(int(major + minor), int(driver)) for major, minor, driver in rows]
    return [gpu for gpu in gpus if gpu.architecture >= _OLDEST_ARCHITECTURE]


def _lacks_cuda_13(gpus: list[_Gpu]) -> bool:
    return any(gpu.driver < _CUDA_13_DRIVER for gpu in gpus)


def _find_nvcc(gpus: list[_Gpu]) -> tuple[str | None, list[str]]:
    """The first that can build for these GPUs, and what is wrong with those before it."""
    if named := os.environ.get("CUDACXX"):
        if (nvcc := shutil.which(named)) is None:
            return None, [f"CUDACXX is {named!r}, which is not a program"]
        # It may be meant for another machine, or for NVIDIA's forward-compatible driver library.
        candidates, gpus = [nvcc], []
    else:
        candidates = _installed_compilers()
    faults: list[str] = []
    for nvcc in candidates:
        if (fault := _fault(nvcc, gpus)) is None:
            return nvcc, faults
        faults.append(f"{nvcc} {fault}")
    return None, faults


def _installed_compilers() -> list[str]:
    home = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    # Toolkits of other versions lie beside the default one, as in /usr/local/cuda-12.9.
    toolkits = [home, *sorted(home.parent.glob("cuda-*"), key=lambda x: _numbers(x.name))[::-1]]
    if wheels := importlib.util.find_spec("nvidia"):
        toolkits += [Path(folder, "cu13") for folder in wheels.submodule_search_locations or ()]
    found = map(shutil.which, ["nvcc", *(f"{toolkit}/bin/nvcc" for toolkit in toolkits)])
    return list(dict.fromkeys(filter(None, found)))


def _fault(nvcc: str, gpus: list[_Gpu]) -> str | None:
    release = re.search(r"release (\d+\.\d+)", _run(nvcc, "--version").stdout)
    if release is None:
        return "does not report a version"
    if _numbers(release[1]) < _OLDEST_NVCC:
        return f"is version {release[1]}, and the kernels need 12.5 or later"
    if _numbers(release[1]) >= (13,) and _lacks_cuda_13(gpus):
        return f"is version {release[1]}, whose kernels driver {gpus[0].driver} cannot load"
    # Versions cannot tell whether it suits glibc and the host compiler: distributions patch it.
    host = ["-ccbin", os.environ["CUDAHOSTCXX"]] if os.environ.get("CUDAHOSTCXX") else []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.cu")
        source.touch()
        trial = _run(nvcc, *host, "-c", str(source), "-o", str(source.with_suffix(".o")))
    return f"cannot compile an empty file:\n{trial.stderr}" if trial.returncode else None


def _architectures(nvcc: str, gpus: list[_Gpu]) -> list[str]:
    known = re.findall(r"sm_(\d+)", _run(nvcc, "--list-gpu-code").stdout)
    given = re.findall(r"[^;, ]+", os.environ.get("JSA_CUDA_ARCHS", ""))
    # A GPU that is newer than nvcc runs the PTX.
    found = [str(gpu.architecture) for gpu in gpus if str(gpu.architecture) in known]
    names = set()
    for entry in given or _DEFAULT_ARCHITECTURES + found:
        name = entry.removeprefix("sm_").replace(".", "")
        parsed = re.fullmatch(r"(\d+)[af]?", name)
        if parsed is None or int(parsed[1]) < _OLDEST_ARCHITECTURE or parsed[1] not in known:
            raise SystemExit(
                f"JSA_CUDA_ARCHS takes architectures from 80 up that {nvcc} knows, as in '80;90a', "
                f"not {entry!r}"
            )
        names.add("90a" if name == "90" else name)
    return sorted(names, key=_numbers)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)
