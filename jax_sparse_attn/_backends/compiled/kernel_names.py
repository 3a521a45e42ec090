"""Which CUDA kernels a call with a score program needs, and what C++ calls them.

A call carries each as "kind,dtype,size,flag". Like the program, that holds no source code.
"""

from typing import Any

from ..._scores.program import Program
from ..route import Kernels, Route

_UNUSED = "-"
CUDA_FLOATS = {
    "bfloat16": "__nv_bfloat16",
    "float16": "__half",
    "float32": "float",
    "float64": "double",
}

_HOPPER = "hopper::{0}::{1}_kernel<hopper::{0}::Config<{{T}}, {{size}}{2}>>"
_MMA = "mma::{0}_pass::{0}_kernel<mma::{0}_pass::Config<{{T}}, {{size}}>{1}>"
_PRODUCTS = "general::Products<{T}, {flag}>"
_SUBWARP = "rows::GeneralSubwarp<{T}, {size}>"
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
    full = ", hopper::Variant::kFull"
    found = {
        "wgmma_forward": ("hopper/forward", _HOPPER.format("forward_pass", "forward", full)),
        "wgmma_tangent": ("hopper/tangent", _HOPPER.format("tangent_pass", "tangent", "")),
        "wgmma_by_query": (
            "hopper/query_gradient",
            _HOPPER.format("query_pass", "query_gradient", ""),
        ),
        "wgmma_by_key": ("hopper/backward", _HOPPER.format("backward_pass", "backward", full)),
        "mma_forward": ("mma/forward", _MMA.format("forward", "")),
        "mma_tangent": ("mma/tangent", _MMA.format("tangent", "")),
        "general_forward": ("general/forward", f"general::forward_kernel<{_PRODUCTS}>"),
        "rows_forward": ("rows/forward", f"rows::gather_kernel<rows::Forward<{_SUBWARP}>>"),
    }
    for name, (header, mma) in _GATHERING.items():
        found[f"gathered_{name}_forward"] = header, f"gathered::forward_kernel<{mma}, {{flag}}>"
        found[f"entries_{name}_forward"] = header, f"gathered::forward_kernel<{mma}, {_ENTRIES}>"
        on_pages = f"false, gathered::PagedSchedule, gathered::PageLoader<{mma}>"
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
        found[f"general_{side}"] = (
            "general/backward",
            f"general::backward_kernel<{_PRODUCTS}, {axis}>",
        )
        found[f"rows_{side}"] = (
            "rows/backward",
            f"rows::gather_kernel<rows::Backward<{_SUBWARP}, {axis}>>",
        )
    return {
        kind: x
        for kind, x in found.items()
        if not kind.startswith(("entries_mma16", "paged_mma16"))
    }


KINDS = _templates()


def kernels_to_compile(route: Route, kernels: Kernels, program: Program | None, masks: bool) -> str:
    """A name for each `Slot` of cuda/launch.h. `masks`: gathered blocks have `masked_indices`."""
    call = route.call
    if program is None or call.platform != "cuda":
        return ""

    def named(family: str, step: str) -> str:
        size, flag = kernels.head_size, False
        if family == "rows":
            size = max(1 << (-(-call.head_size * call.dtype.itemsize // 16) - 1).bit_length(), 8)
        elif family == "general":
            flag = call.dtype.itemsize == 2 or call.uses_tf32
        elif route.gathers_queries and step != "by_key":
            family = f"entries_{family}"
        elif route.gathers:
            family, flag = f"gathered_{family}", masks
        elif step == "by_query" and size == 192:
            size = 256
        return f"{family}_{step},{call.dtype},{size},{flag:d}"

    if call.direction != "backward":
        return named(kernels.by_query, call.direction)
    by_query, by_key = named(kernels.by_query, "by_query"), named(kernels.by_key, "by_key")
    if program.only_measures:
        return by_query
    if kernels.by_key == "atomics":
        return named(kernels.by_query, "scatter")
    if kernels.by_key == "rows" and kernels.by_query != "rows":
        return f"{by_query} {by_key} {named('rows', 'forward')}"
    sums_queries = kernels.by_key == "wgmma" and not (route.gathers or call.options.reproducible)
    return f"{_UNUSED if sums_queries else by_query} {by_key}"


def paged_kernel(family: str, dtype: Any, head_size: int) -> str:
    return f"paged_{family}_forward,{dtype},{head_size},0"


def parse(name: str) -> tuple[str, str, str] | None:
    """A kernel's header, C++ expression and dtype, or None for a slot that is not used."""
    if name == _UNUSED:
        return None
    kind, dtype, size, flag = name.split(",")
    header, kernel = KINDS[kind]
    values = {"T": CUDA_FLOATS[dtype], "size": int(size), "flag": str(bool(int(flag))).lower()}
    return f"cuda/{header}.cuh", kernel.format(**values), dtype
