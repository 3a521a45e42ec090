"""The custom call for paged attention. `common/paged_call.h` decodes what is passed here."""

import jax
import jax.numpy as jnp
import numpy as np

from ..operands import Inputs, Outputs
from ..paged_operands import PagedOptions, Paging, Queries, Runs
from ..paged_schedule import item_height, work_items
from ..plain import xla_paged
from ..result_types import accumulator_dtype, output_types
from .buffers import ByToken, Grid
from .by_matrix import for_each_matrix
from .custom_call import custom_call
from .program_code import encode

# An item's queries times its heads: enough to pay for loading its keys, and few enough for L2.
_ROWS_IN_ITEM = 256


def attend(platform: str, options: PagedOptions, inputs: Inputs, paging: Paging) -> Outputs:
    if platform == "cuda":  # There is no CUDA kernel for pages.
        return xla_paged.attend(options, inputs, paging)
    types, rank = output_types(options, inputs, paging), inputs.query.ndim - 3
    height = item_height(options, _ROWS_IN_ITEM // paging.heads_together(inputs))

    def items_of(queries: Queries) -> jax.Array:
        vectors = Queries(*(x[0] for x in queries))
        return jnp.stack(work_items(options, height, paging.page_table.shape[-2], vectors), axis=-1)

    def table(x: jax.Array | None, otherwise: float) -> jax.Array:
        shape, dtype = (1,) * (rank + 3), accumulator_dtype(inputs.query.dtype)
        return jnp.full(shape, otherwise, dtype) if x is None else x

    code, tables = encode(options.program, inputs.tables)
    dense = *inputs[:3], *(table(x, 1) for x in paging.page_scales[1:3])
    sizes = {
        "page_size": options.page_size,
        "value_width": options.value_width(inputs),
        "item_height": height,
        "entry_width": options.entry_width,
        "listed_keys": options.listed_keys,
        "num_tables": len(tables),
    }
    results = custom_call(
        "paged_forward",
        Grid(options.devices, types.out.shape[:rank], inputs.key.shape[-2]),
        [
            *map(ByToken, dense),
            table(paging.scale, options.scale),
            table(inputs.sinks, -np.inf),
            paging.page_table,
            for_each_matrix(items_of, rank + 1, paging.queries),
            *(paging.pattern if isinstance(paging.pattern, Runs) else [paging.pattern]),
            *tables,
        ],
        [*map(ByToken, types)],
        is_causal=options.is_causal,
        program=code,
        kernels=options.kernels(platform),
        **{name: np.int32(size) for name, size in sizes.items()},
    )
    return Outputs(*results)
