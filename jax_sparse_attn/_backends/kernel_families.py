"""Which kernels can take a dtype and a head size: on any GPU, and on Hopper."""

from typing import Any, NamedTuple

import numpy as np

from .call import LATENT_HEAD_SIZE, WIDEST_ON_TENSOR_CORES, Call, has_latent_heads
from .operands import Options

# As in cuda/hopper/general.cu. In second order at full precision, it is half of this.
_WIDEST_IN_FLOAT32 = 128
# As in cuda/mma/short.cu.
SHORT_SEQUENCE, _WIDEST_IF_SHORT = 64, 64


class Kernels(NamedTuple):
    """The kernel families of a call's passes.

    On a GPU: "wgmma", "mma", "short", "general", "general_wgmma" or "rows", and for gathered blocks
    "mma16", "mma32" or "latent"; 8-bit pages add "decoding". By key, "atomics" says that the pass
    by query makes the keys' gradients too, and "none" that they are not wanted.
    """

    by_query: str
    by_key: str  # the backward pass's second kernel
    head_size: int = 0  # that the tensor cores pad to


def on_tiles(call: Call) -> tuple[Kernels, Kernels]:
    name = "general" if call.platform == "cuda" else call.options.cpu_kernels
    general, is_second = Kernels(name, name), call.direction == "second_order"
    has_wgmma = call.platform == "cuda" and call.options.cuda_kernels != "mma"
    if call.fits_tensor_cores and not is_second:
        size = padded_head_size(call.head_size, smallest=32)
        mma = Kernels("mma", "mma", size)
        return mma, Kernels("wgmma", "wgmma", _on_wgmma(call, size)) if has_wgmma else mma
    widest = _WIDEST_IN_FLOAT32 // (1 + (is_second and not call.uses_tf32))
    fits = call.fits_tensor_cores or (call.dtype == np.float32 and call.head_size <= widest)
    size = padded_head_size(call.head_size, smallest=128 // call.dtype.itemsize)
    return general, Kernels(
        "general_wgmma", "general_wgmma", size
    ) if has_wgmma and fits else general


def _on_wgmma(call: Call, power_of_two: int) -> int:
    """Hopper's forward and backward kernels have two further head sizes."""
    if call.direction == "tangent":
        return power_of_two
    if 64 < call.head_size <= 96:
        return 96
    return 192 if 128 < call.width <= 192 and call.value_width <= 128 else power_of_two


def for_short_sequences(call: Call) -> Kernels | None:
    """None unless one fragment holds all keys of a softmax, and one thread block all queries."""
    is_short = max(call.queries, call.keys) <= SHORT_SEQUENCE and not call.options.is_partial
    has_kernels = call.direction in ("forward", "backward") and not call.options.only_tables
    if is_short and has_kernels and call.fits_tensor_cores and call.head_size <= _WIDEST_IF_SHORT:
        return Kernels("short", "short", padded_head_size(call.head_size, smallest=32))
    return None


def on_split_keys(
    options: Options, dtype: np.dtype[Any], width: int, value_width: int
) -> tuple[Kernels, Kernels]:
    general, size = Kernels("general", "none"), max(width, value_width)
    if has_latent_heads(options, dtype, width):
        return general, Kernels("latent", "none", LATENT_HEAD_SIZE)
    if dtype.itemsize > 2 or size > WIDEST_ON_TENSOR_CORES:
        return general, general
    mma = Kernels("mma32", "none", padded_head_size(size, smallest=64))
    return mma, mma if options.cuda_kernels == "mma" else mma._replace(by_query="wgmma")


def padded_head_size(size: int, smallest: int) -> int:
    return max(1 << (size - 1).bit_length(), smallest)
