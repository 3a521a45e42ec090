"""Says which calls go to the GPU's gathering kernels, which run lists of blocks on tensor cores."""

import math
from typing import Any, NamedTuple

import jax

from ..._inputs import Shape
from ..._plans.engines import Plan
from ..._plans.rows import RowPlan
from ...masks._boxes import TILE
from ..operands import Inputs, Options, Structure, batch_shape, fits_tensor_cores, runs_on_tiles

# A list is one thread block's work, so none may be longer than both this many tokens and this
# share of the call's.
_SHORT_LIST, _LARGEST_SHARE = 4096, 1 / 256


class Gathering(NamedTuple):
    rows: RowPlan
    orders: tuple[Any, Any] = (None, None)
    heavy: Shape = (0, 0)


def gathering(
    platform: str, options: Options, inputs: Inputs, structure: Structure, is_backward: bool
) -> Gathering | None:
    """Of the keywords, they take the scale, `is_causal` and the sinks."""
    others = inputs[3:6], structure.masking, structure.offsets, structure.query_draws
    if not fits_tensor_cores(platform, inputs) or jax.tree.leaves(others) or options.softcap:
        return None
    plan: Plan = structure.plan
    (queries, heads), key_heads = inputs.query.shape[-3:-1], inputs.key.shape[-2]
    on_tiles = runs_on_tiles(platform, inputs, structure)
    if on_tiles and queries * heads // key_heads <= TILE:
        return None  # Decoding on tiles splits the keys.
    together = math.gcd(heads // key_heads, heads // plan.batch_shape[-1])
    if (small := plan.shortcuts.blocks) is not None:
        found = Gathering(small.rows, small.orders, small.heavy)
    elif plan.rows is not None and plan.rows_are_worth_gathering(together, on_tiles, is_backward):
        found = Gathering(plan.rows)
    else:
        return None

    # Derivatives need large logits rounded as the forward pass had them, and the row kernels round
    # otherwise. For single keys they renew the statistics, which takes all of a row's keys.
    rows = found.rows
    if options.is_partial and rows.block[1] == 1:
        return None
    if options.is_differentiated and not (is_backward or on_tiles):
        return gathering(platform, options, inputs, structure, is_backward=True)
    pairs = math.prod((*batch_shape(inputs, structure), heads, rows.num_entries, *rows.block))
    limit = max(
        pairs / options.devices / min(rows.block[0] * together, 64) * _LARGEST_SHARE, _SHORT_LIST
    )
    # A traced pattern's longest column is not known, and single keys' are cut into pieces.
    by_key = is_backward and rows.by_key is not None and rows.block[1] > 1
    return found if max(rows.longest[: 1 + by_key]) <= limit else None
