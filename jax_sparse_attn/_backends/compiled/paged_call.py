"""The custom call for paged attention. `common/paged_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._scores.derivatives import without_rules
from ...masks._boxes import TILE
from .. import paged_schedule
from ..kernel_families import Kernels
from ..operands import Inputs, Outputs
from ..paged_operands import PagedOptions, Paging, Queries, Runs
from ..plain import xla_paged
from ..result_types import accumulator_dtype, output_types
from ..route import paged_route
from ..split_scratch import BLOCK_ROWS, split_scratch
from . import nvrtc
from .buffers import ByToken, Grid, Scratch
from .by_matrix import for_each_matrix
from .custom_call import custom_call
from .kernel_images import start_early
from .kernel_names import paged_kernel
from .program_code import encode

# An item's queries times its heads. On a CPU: enough to pay for loading its keys, and few enough
# for L2. On a GPU: the rows of a wgmma.
_ROWS_IN_ITEM = {"cpu": 256, "cuda": BLOCK_ROWS}


def attend(platform: str, options: PagedOptions, inputs: Inputs, paging: Paging) -> Outputs:
    on_gpu, own = platform == "cuda", Kernels(options.kernels(platform), "none")
    types, rank = output_types(options, inputs, paging), inputs.query.ndim - 3
    *batch, tokens, heads, width = types.out.shape
    together = paging.heads_together(inputs)
    height = paged_schedule.item_height(options, _ROWS_IN_ITEM[platform] // together)
    kernels = paged_route(options, inputs, height * together) if on_gpu else (own, own)
    if kernels is None or (on_gpu and options.needs_nvrtc and nvrtc.is_missing_on_a_gpu()):
        return xla_paged.attend(options, inputs, paging)

    def schedule(queries: Queries) -> jax.Array:
        vectors, sequences = Queries(*(x[0] for x in queries)), paging.page_table.shape[-2]
        return jnp.stack(paged_schedule.work_items(options, height, sequences, vectors), axis=-1)

    def table(x: jax.Array | None, otherwise: float) -> jax.Array:
        shape, dtype = (1,) * (rank + 3), accumulator_dtype(inputs.query.dtype)
        return jnp.full(shape, otherwise, dtype) if x is None else x

    items = for_each_matrix(schedule, rank + 1, paging.queries)
    results: list[Any] = [*map(ByToken, types)]
    if on_gpu:
        keys = paging.page_table.shape[-1] * options.page_size
        keys = paging.pattern.shape[-1] * options.entry_width if options.entry_width else keys
        all_heads, dtype = math.prod(batch) * heads, inputs.query.dtype
        units, tiles = all_heads // together * items.shape[-2], -(-keys // TILE)
        size, fixed = split_scratch(
            units, all_heads * tokens, height * together, tiles, width, dtype
        )
        results.append(Scratch(size, accumulator_dtype(dtype), fixed))
    code, tables = encode(options.program and without_rules(options.program), inputs.tables)
    to_compile = [
        paged_kernel(x, inputs.query.dtype, inputs.key.dtype, options) if on_gpu and code else ""
        for x in kernels
    ]
    start_early(code, *to_compile)
    dense = *inputs[:3], *(table(x, 1) for x in paging.page_scales[1:3])
    sizes = {
        "page_size": options.page_size,
        "value_width": width,
        "item_height": height,
        "entry_width": options.entry_width,
        "listed_keys": options.listed_keys,
        "num_tables": len(tables),
        "head_size": kernels[0].head_size,
        "hopper_head_size": kernels[1].head_size,
    }
    outputs = custom_call(
        "paged_forward",
        Grid(options.devices, tuple(batch), inputs.key.shape[-2]),
        [
            *map(ByToken, dense),
            table(paging.scale, options.scale),
            table(inputs.sinks, -np.inf),
            paging.page_table,
            items,
            *(paging.pattern if isinstance(paging.pattern, Runs) else [paging.pattern]),
            *tables,
        ],
        results,
        scale=np.float64(options.scale),
        is_causal=options.is_causal,
        allow_tf32=options.allows_tf32,
        value_is_key=options.value_size is not None,
        program=code,
        kernels=kernels[0].by_query,
        hopper_kernels=kernels[1].by_query,
        to_compile=to_compile[0],
        hopper_to_compile=to_compile[1],
        **{name: np.int32(size) for name, size in sizes.items()},
    )
    return Outputs(*outputs)
