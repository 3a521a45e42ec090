"""The size of a rounding in each dtype, and whether roundings explain a result's error."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# Independent, uniform roundings add up to this many times their noise once in 10^10 results.
SPREAD = 4


class Units(NamedTuple):
    """The largest relative error of one rounding."""

    wide: float  # in sums and the softmax
    narrow: float  # of weights, dS and results
    operand: float  # of what enters any product
    tanh: float
    underflow: float  # absolute, in the inputs' dtype
    truncation: float  # of a tensor core's running sum, which always leans towards 0
    whole_lse: float  # not a unit: up to this size, an lse may be rounded as one number

    @staticmethod
    def of(dtype, on_gpu=False, precision="highest"):
        info = jnp.finfo(dtype)
        wide, narrow = min(float(info.eps), 2.0**-23) / 2, float(info.eps) / 2
        if info.bits == 64:  # The oracle then rounds as much as what it checks.
            wide = narrow = math.sqrt(2) * wide
        is_tf32 = on_gpu and dtype == "float32" and precision != "highest"
        operand = 2.0**-10 if is_tf32 else 0.0  # Tensor cores truncate to TF32.
        on_cores = on_gpu and info.bits == 16
        tanh, more = (2.0**-11, (2 * wide, 256)) if on_cores else (4 * wide, (0, 16))
        return Units(wide, max(narrow, operand), operand, tanh, float(info.tiny) * narrow, *more)


class Estimate(NamedTuple):
    value: np.ndarray
    noise: np.ndarray

    def map(self, function):
        return Estimate(*map(function, self))


def disagreement(result, truth, noise):
    """Says how `result` is further from `truth` than rounding explains, or gives None."""
    if result.shape != truth.shape:
        return f"shape {result.shape}, not {truth.shape}"
    info, result = jnp.finfo(result.dtype), np.asarray(result, np.float64)
    # Weights far below the largest are flushed to 0, whatever they then multiply.
    flushed = math.sqrt(np.finfo(np.float64 if info.bits == 64 else np.float32).tiny)
    size = np.where(np.isfinite(truth), abs(truth), 0)
    noise = noise + flushed
    last_rounding = float(info.eps) / 2 * (size + float(info.tiny))
    with np.errstate(invalid="ignore", over="ignore"):
        overflows = np.isinf(result) & (size + last_rounding + SPREAD * noise > float(info.max))
        overflows &= info.bits == 16
        errors = np.maximum(abs(result - truth) - last_rounding, 0)
        ratios = np.where((result == truth) | overflows, 0, errors / noise)
    wrong = ~(ratios <= SPREAD)
    if wrong.any():
        at = np.unravel_index(np.argmax(ratios), ratios.shape)
        return (
            f"{wrong.sum()} of {wrong.size} entries are off; {list(map(int, at))} is "
            f"{result[at]:.9g}, not {truth[at]:.9g} ± {SPREAD * noise[at]:.2g}"
        )
    # Over many rows, errors that all lean one way show long before any one is too large.
    typical = math.sqrt(np.mean(ratios**2))
    if typical > 1 + (SPREAD - 1) / math.sqrt(math.prod(ratios.shape[:-1])):
        return f"the typical error is {typical:.2f} times the noise"
    return None
