"""Loads the compiled modules and registers their handlers with XLA."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import jax

_OLDEST_JAXLIB = (0, 10, 2)
# Exported programs hold the calls' operands and attributes, and the plans' arrays. Any change to
# those raises this number, and kCallVersion in common/xla_buffers.h.
CALL_VERSION = 8


def target_name(call: str) -> str:
    return f"jsa_{call}"


@functools.cache
def _load(name: str, platform: str) -> ModuleType | None:
    qualified = f"{__name__.partition('.')[0]}.{name}"
    if importlib.util.find_spec(qualified) is None:
        return None
    # A handler built for a newer FFI than jaxlib's takes the whole backend down with it.
    if jax.__version_info__ < _OLDEST_JAXLIB:
        raise ImportError(f"jax_sparse_attn needs JAX 0.10.2 or newer, found {jax.__version__}")
    module = importlib.import_module(qualified)
    for call, stages in module.handlers().items():
        jax.ffi.register_ffi_target(target_name(call), stages, platform=platform)
    return module


def cpu_module() -> ModuleType:
    module = _load("_cpu", "cpu")
    if module is None:
        raise ImportError(
            f"the copy of jax_sparse_attn in {os.path.dirname(os.path.dirname(__file__))} has no "
            "compiled kernels. If that is a source checkout, install it with `pip install -e .`, "
            "or start Python in another folder so that it finds the installed package"
        )
    return module


def cuda_module() -> ModuleType | None:
    return _load("_cuda", "CUDA")


def require_cuda_kernels() -> None:
    """Raises if there is a CUDA device but no kernels. With no device, lowering is harmless."""
    if cuda_module() is not None:
        return
    try:
        jax.devices("cuda")
    except RuntimeError:
        return
    raise RuntimeError(
        "jax_sparse_attn was built without its CUDA kernels. Build them with "
        "`JSA_CUDA=ON pip install --force-reinstall --no-deps .` in its source folder, "
        'or pass backend="xla" for the much slower plain XLA path'
    )


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this library's kernels.

    The process that runs the exported program must import jax_sparse_attn.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in _targets()]


def _targets() -> list[str]:
    """The names of all custom calls. CUDA's are a subset of the CPU's."""
    return [*map(target_name, cpu_module().handlers())]


def chosen_cpu_kernels() -> str:
    return _choice("JSA_CPU_KERNELS", cpu_module().instruction_sets())


def chosen_cuda_kernels() -> str:
    return _choice("JSA_CUDA_KERNELS", ["mma"])


def _choice(variable: str, available: list[str]) -> str:
    choice = os.environ.get(variable) or "auto"
    if choice not in ("auto", *available):
        raise ValueError(f"{variable} is {choice!r}; here it can be auto, {', '.join(available)}")
    return choice


# At import, so that a deserialised program finds its targets without tracing anything.
cuda_module()
for _target in _targets():
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
