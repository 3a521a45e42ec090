"""Prints what is installed, and checks the kernels against the dense reference."""

import argparse
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jaxlib
import numpy as np

import jax_sparse_attn as jsa

from ._backends import extensions

# Relative error in the 2-norm.
_TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2}
_LENGTH = 300


def _describe() -> None:
    cuda, devices = extensions.cuda_module(), jax.devices()
    print(f"jax_sparse_attn {jsa.__version__}, in {jsa.__path__[0]}")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, jaxlib {jaxlib.__version__}")
    print(f"CPU kernels that run here: {', '.join(extensions.cpu_module().instruction_sets())}")
    print(f"CUDA kernels: {'not built' if cuda is None else f'built for {cuda.architectures}'}")
    print(f"Devices: {len(devices)} x {devices[0].device_kind}")
    if cuda is not None and devices[0].platform == "cpu":
        print('JAX found no GPU. If there is one, it needs: pip install "jax[cuda13]"')


def _error(pattern: Any, dtype: str) -> float:
    """The largest relative error of the output and the three gradients."""

    @partial(jax.jit, static_argnums=0)
    def run(attention: Callable[..., Any], *arrays: jax.Array) -> Any:
        attend = partial(attention, pattern=pattern, precision="highest")
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return out, *pull_back(arrays[3])

    arrays = jax.random.normal(jax.random.key(0), (4, _LENGTH, 2, 64), dtype)
    ours = np.array(run(jsa.attention, *arrays), np.float64).reshape(4, -1)
    exact = np.array(run(jsa.reference.attention, *arrays.astype(np.float32))).reshape(4, -1)
    return float((np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)).max())


def main() -> int:
    argparse.ArgumentParser(prog="python -m jax_sparse_attn", description=__doc__).parse_args()
    _describe()
    chosen = np.random.default_rng(0).integers(0, _LENGTH, (_LENGTH, 8))
    patterns = {"window": jsa.masks.window(99), "top-k": jsa.TopKPattern(chosen, _LENGTH)}
    passed = True
    for name, pattern in patterns.items():
        for dtype, tolerance in _TOLERANCES.items():
            error = _error(pattern, dtype)
            passed &= error < tolerance
            verdict = "ok" if error < tolerance else "WRONG"
            print(f"{name}, {dtype}, with gradients: {verdict} (relative error {error:.1e})")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
