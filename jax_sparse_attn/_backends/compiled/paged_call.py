"""The custom call for paged attention. `common/paged_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._scores.derivatives import without_rules
from .. import paged_schedule
from ..operands import Inputs, Outputs
from ..paged_operands import PagedOptions, Paging, Queries, Runs
from ..plain import xla_paged
from ..result_types import accumulator_dtype, output_types
from ..route import Kernels, paged_route
from . import nvrtc
from .buffers import ByToken, Grid, Scratch
from .by_matrix import for_each_matrix
from .custom_call import custom_call
from .kernel_images import start_early
from .kernel_names import paged_kernel
from .program_code import encode

# An item's queries times its heads. On a CPU: enough to pay for loading its keys, and few enough
# for L2. On a GPU: the rows of a wgmma.
_ROWS_IN_ITEM = {"cpu": 256, "cuda": 64}


def attend(platform: str, options: PagedOptions, inputs: Inputs, paging: Paging) -> Outputs:
    on_gpu, chosen = platform == "cuda", paged_route(options, inputs)
    if on_gpu and (chosen is None or (options.needs_nvrtc and nvrtc.is_missing_on_a_gpu())):
        return xla_paged.attend(options, inputs, paging)
    own = Kernels(options.kernels(platform), "none")
    kernels = chosen if on_gpu and chosen else (own, own)
    types, rank = output_types(options, inputs, paging), inputs.query.ndim - 3
    *batch, tokens, heads, width = types.out.shape
    together = paging.heads_together(inputs)
    height = paged_schedule.item_height(options, _ROWS_IN_ITEM[platform] // together)
    blocks_per_task = -(-math.prod(batch) * heads // together // options.devices)

    def schedule(queries: Queries, tiles: jax.Array | None) -> list[jax.Array]:
        vectors, sequences = Queries(*(x[0] for x in queries)), paging.page_table.shape[-2]
        items = paged_schedule.work_items(options, height, sequences, vectors)
        if tiles is None:
            return [jnp.stack(items, axis=-1)]
        tasks, starts = paged_schedule.split_keys(options, items, tiles[0], blocks_per_task, tokens)
        return [jnp.stack(items, axis=-1), tasks, starts[None]]

    def table(x: jax.Array | None, otherwise: float) -> jax.Array:
        shape, dtype = (1,) * (rank + 3), accumulator_dtype(inputs.query.dtype)
        return jnp.full(shape, otherwise, dtype) if x is None else x

    tiles = paged_schedule.tiles_by_block_row(options, paging.pattern) if on_gpu else None
    items, *tasks = for_each_matrix(schedule, rank + 1, paging.queries, tiles)
    results: list[Any] = [*map(ByToken, types)]
    if on_gpu:
        partials = tokens + height * paged_schedule.most_extra_tasks(blocks_per_task)
        results.append(Scratch(math.prod(batch) * partials * heads * (width // 2 + 2), np.float32))
    code, tables = encode(options.program and without_rules(options.program), inputs.tables)
    to_compile = [
        paged_kernel(x.by_query, inputs.query.dtype, x.head_size) if on_gpu and code else ""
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
            *tasks,
        ],
        results,
        scale=np.float64(options.scale),
        is_causal=options.is_causal,
        program=code,
        kernels=kernels[0].by_query,
        hopper_kernels=kernels[1].by_query,
        to_compile=to_compile[0],
        hopper_to_compile=to_compile[1],
        **{name: np.int32(size) for name, size in sizes.items()},
    )
    return Outputs(*outputs)
