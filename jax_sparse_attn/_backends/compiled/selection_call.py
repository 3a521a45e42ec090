"""The custom call that chooses keys. `common/selection_call.h` decodes what is passed here."""

import math
from typing import Any

import jax

from ..operands import Inputs
from ..result_types import accumulator_dtype
from ..selection_operands import Criteria, SelectionOptions, chosen_type
from .buffers import ByToken, Grid, Scratch
from .call_operands import pad_rows
from .custom_call import custom_call

# A GPU scores a tile of queries against all keys, and as many tiles at once as fit in its scratch.
_TILE_HEIGHT, _SCORES_AT_ONCE = 64, 2**26


def select(
    platform: str, options: SelectionOptions, inputs: Inputs, criteria: Criteria
) -> jax.Array:
    like, dense = chosen_type(options, inputs, criteria), inputs[:2]
    results: list[Any] = [like]
    if platform == "cuda":
        (queries, heads, _), (keys, key_heads, _) = (x.shape[-3:] for x in dense)
        per_tile = min(queries, _TILE_HEIGHT) * (keys + 2 * heads // key_heads)
        tiles = math.prod(like.shape[:-2]) * -(-queries // _TILE_HEIGHT)
        size = per_tile * min(max(_SCORES_AT_ONCE // per_tile, 1), tiles)
        results.append(Scratch(0, accumulator_dtype(inputs.query.dtype), fixed=size))
        dense = pad_rows(inputs.query), pad_rows(inputs.key)
    (chosen,) = custom_call(
        "select_keys",
        Grid(options.devices, like.shape[:-3], like.shape[-3]),
        [*map(ByToken, dense), *criteria],
        results,
        allow_tf32=options.precision != jax.lax.Precision.HIGHEST,
        activation=options.activation or "",
        kernels=options.kernels(platform),
    )
    return chosen
