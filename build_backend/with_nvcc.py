"""scikit-build-core, which also downloads nvcc where CUDA kernels are wanted and there is none."""

import os
import shutil
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (all other hooks are unchanged)

# nvcc leaves its own requirements unpinned.
_NVCC = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
]


def _has_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return program is not None and subprocess.run([program], capture_output=True).returncode == 0


def _has_nvcc() -> bool:
    """In the places where `cuda/toolchain.cmake` looks."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return "CUDACXX" in os.environ or any(map(shutil.which, ("nvcc", f"{home}/bin/nvcc")))


def _compiler() -> list[str]:
    choice = os.environ.get("JSA_CUDA", "").upper()
    is_wanted = choice == "ON" or (choice != "OFF" and _has_gpu())
    return _NVCC if is_wanted and sys.platform == "linux" and not _has_nvcc() else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler()
