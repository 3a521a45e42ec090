"""scikit-build-core, given the CUDA toolchain that `cuda_toolchain` chooses."""

from typing import Any

import cuda_toolchain
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (all other hooks are unchanged)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + cuda_toolchain.requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + cuda_toolchain.requirements()


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, _with_cuda(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    return build.build_editable(wheel_directory, _with_cuda(config_settings), metadata_directory)


def _with_cuda(config_settings: Any) -> dict[str, Any]:
    defines = {f"cmake.define.{name}": x for name, x in cuda_toolchain.cmake_defines().items()}
    return defines | (config_settings or {})
