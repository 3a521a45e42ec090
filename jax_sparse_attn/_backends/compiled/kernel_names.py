"""Which CUDA kernels NVRTC compiles for a call, and what C++ calls them.

A call carries each as "kind,dtype,size,flag,edges". Like the program, that holds no source code.
"""

from typing import Any

from ..._scores.program import Program
from ..kernel_families import Kernels, padded_head_size
from ..operands import Options
from ..route import Route

_UNUSED = "-"
CUDA_FLOATS = {
    "bfloat16": "__nv_bfloat16",
    "float16": "__half",
    "float32": "float",
    "float64": "double",
}

_HOPPER = "hopper::{0}::{1}_kernel<hopper::{0}::Config<{{T}}, {{size}}{2}>>"
_MMA = "mma::{0}_pass::{0}_kernel<mma::{0}_pass::Config<{{T}}, {{size}}>{1}>"
_ENGINES = {
    "general": ("general/{}", "general::Engine<{T}, {flag}"),
    "general_wgmma": ("hopper/general", "hopper::Engine<{T}, {size}, {flag}"),
}
_PAGES = "false, gathered::SplitSchedule, gathered::PageLoader"
_AXES = {"by_query": "Axis::kQuery", "by_key": "Axis::kKey"}
_PASSES = {"by_query": "kByQuery", "by_key": "kByKey", "scatter": "kScatter"}
_ENTRIES = "false, gathered::EntrySchedule"
_GATHERING = {
    "wgmma": ("hopper/gathered", "hopper::Mma<{T}, {size}>"),
    "mma16": ("gathered/mma_sync", "gathered::Of16Rows<{T}, {size}>"),
    "mma32": ("gathered/mma_sync", "gathered::Of32Rows<{T}, {size}>"),
}


def _templates() -> dict[str, tuple[str, str]]:
    """Each kind's header under `cuda`, and its kernel in `jsa::cuda`."""
    variant, latent = ", hopper::with_masking({flag})", "gathered::latent::forward_pass"
    found = {
        "wgmma_forward": ("hopper/forward", _HOPPER.format("forward_pass", "forward", variant)),
        "wgmma_tangent": ("hopper/tangent", _HOPPER.format("tangent_pass", "tangent", "")),
        "wgmma_by_query": (
            "hopper/query_gradient",
            _HOPPER.format("query_pass", "query_gradient", ""),
        ),
        "wgmma_by_key": ("hopper/backward", _HOPPER.format("backward_pass", "backward", variant)),
        "mma_forward": ("mma/forward", _MMA.format("forward", "")),
        "mma_tangent": ("mma/tangent", _MMA.format("tangent", "")),
        "short_forward": (
            "mma/forward",
            "mma::forward_pass::forward_kernel<mma::forward_pass::ShortConfig<{T}, {size}>>",
        ),
        "short_by_query": (
            "mma/short_backward",
            "mma::short_pass::backward_kernel<mma::short_pass::Config<{T}, {size}>>",
        ),
        "paged_general_forward": (
            "general/paged",
            "general::paged_kernel<general::Products<{T}, {flag}>>",
        ),
        "paged_latent_forward": (
            "hopper/latent_forward",
            f"{latent}::forward_kernel<{{T}}, {_PAGES}<{latent}::Shape<{{T}}>>>",
        ),
    }
    for step, stored in {"float8_e4m3fn": "kFloat8", "int8": "kInt8"}.items():
        config = f"gathered::decoding::Config<{{T}}, PageType::{stored}, {{size}}>"
        kernel = f"gathered::decoding::decode_kernel<{config}>"
        found[f"paged_decoding_{step}"] = "gathered/decode", kernel
    for name, (header, mma) in _GATHERING.items():
        found[f"gathered_{name}_forward"] = header, f"gathered::forward_kernel<{mma}, {{flag}}>"
        found[f"entries_{name}_forward"] = header, f"gathered::forward_kernel<{mma}, {_ENTRIES}>"
        on_pages = f"{_PAGES}<{mma}>"
        found[f"paged_{name}_forward"] = header, f"gathered::forward_kernel<{mma}, {on_pages}>"
        kernel = f"gathered::backward_kernel<{mma}, gathered::Pass::kByQuery, {_ENTRIES}>"
        found[f"entries_{name}_by_query"] = header, kernel
        for step, kind in _PASSES.items():
            kernel = f"gathered::backward_kernel<{mma}, gathered::Pass::{kind}, {{flag}}>"
            found[f"gathered_{name}_{step}"] = header, kernel
    for step, name in (("forward", "forward"), ("by_query", "backward"), ("scatter", "backward")):
        kernel = f"gathered::latent::{name}_pass::{name}_kernel<{{T}}, {{flag}}>"
        found[f"gathered_latent_{step}"] = f"hopper/latent_{name}", kernel
    for side, axis in _AXES.items():
        found[f"mma_{side}"] = "mma/backward", _MMA.format("backward", f", {axis}")
    return {
        kind: x
        for kind, x in found.items()
        if not kind.startswith(("entries_mma16", "paged_mma16"))
    }


def _generic_templates() -> dict[str, tuple[str, str]]:
    """The same for the general and the row kernels, which have every pass."""
    # For each step: the header and the class of the general kernels, those of the row kernels, and
    # the owned axis if there are two.
    steps = {
        "forward": ("forward", "Forward", "forward", "Forward", ""),
        "tangent": ("tangent", "Tangent", "tangents", "Tangent", ""),
    }
    for side, axis in _AXES.items():
        steps[side] = "backward", "Backward", "backward", "Backward", axis
        steps[f"second_{side}"] = (
            "second_order",
            "SecondOrderPass",
            "tangents",
            "BackwardTangent",
            axis,
        )
    found = {}
    for step, (name, operands, row_header, row_pass, axis) in steps.items():
        arguments = f"general::{operands}<{axis}>>, {axis}" if axis else f"general::{operands}>"
        for family, (header, engine) in _ENGINES.items():
            kernel = f"general::{name}_kernel<{engine}, {arguments}>"
            found[f"{family}_{step}"] = header.format(name), kernel
        subwarp = f"rows::GeneralSubwarp<{{T}}, {{size}}, {{flag}}>, {axis or _AXES['by_query']}"
        kernel = f"rows::gather_kernel<rows::{row_pass}<{subwarp}, {{edges}}>>"
        found[f"rows_{step}"] = f"rows/{row_header}", kernel
    return found


KINDS = _templates() | _generic_templates()


def kernels_to_compile(
    route: Route, kernels: Kernels, program: Program | None, is_general: bool
) -> str:
    """A name for each `Slot` of cuda/launch.h.

    With `is_general`, tiles have addresses or earlier results, gathered blocks have
    `masked_indices`, and rows have blocks or keywords.
    """
    call = route.call
    if call.platform != "cuda" or (program is None and route.is_prebuilt):
        return ""
    if route.splits_keys:
        return paged_kernel(kernels, call.dtype, call.dtype, call.options)

    def named(family: str, step: str) -> str:
        size, flag = kernels.head_size, False
        if family == "rows":
            size = max(1 << (-(-call.head_size * call.dtype.itemsize // 16) - 1).bit_length(), 8)
            flag = is_general or route.is_prebuilt
        elif family in _ENGINES:
            flag = route.rounds_weights
        elif route.gathers_queries and step != "by_key":
            family = f"entries_{family}"
        elif route.gathers:
            family, flag = f"gathered_{family}", is_general
        elif step == "by_query":
            size = padded_head_size(size, smallest=32)
        elif family == "wgmma" and step != "tangent":
            flag = is_general
        return f"{family}_{step},{call.dtype},{size},{flag:d},{call.options.has_edges:d}"

    if not call.makes_gradients:
        return named(kernels.by_query, call.direction)
    order = "second_" * (call.direction == "second_order")
    by_query = named(kernels.by_query, f"{order}by_query")
    by_key = named(kernels.by_key, f"{order}by_key")
    if kernels.by_key == "short" or (program is not None and program.only_measures):
        return by_query
    if kernels.by_key == "atomics":
        return named(kernels.by_query, "scatter")
    if kernels.by_key == "rows" and kernels.by_query != "rows":
        return f"{by_query} {by_key} {named('rows', 'forward')}"
    sums_queries = kernels.by_key == "wgmma" and not (route.gathers or call.options.reproducible)
    return f"{_UNUSED if sums_queries else by_query} {by_key}"


def paged_kernel(kernels: Kernels, dtype: Any, stored: Any, options: Options) -> str:
    is_tf32 = dtype.itemsize == 2 or (dtype.itemsize == 4 and options.allows_tf32)
    step = str(stored) if kernels.by_query == "decoding" else "forward"
    return f"paged_{kernels.by_query}_{step},{dtype},{kernels.head_size},{is_tf32:d},0"


def parse(name: str) -> tuple[str, str, str] | None:
    """A kernel's header, C++ expression and dtype, or None for a slot that is not used."""
    if name == _UNUSED:
        return None
    kind, dtype, size, *flags = name.split(",")
    header, kernel = KINDS[kind]
    flag, edges = (str(bool(int(x))).lower() for x in flags)
    values = {"T": CUDA_FLOATS[dtype], "size": int(size), "flag": flag, "edges": edges}
    return f"cuda/{header}.cuh", kernel.format(**values), dtype
