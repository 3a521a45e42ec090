"""Corrects delta, the mean of the weights' gradient, where it would be too coarse.

Kernels take it as `dot(d_out, out) - d_lse`, and `out` has been rounded. Each row of the logits'
gradient then misses its true sum by delta's error, which a sum over many rows, as in a gate's
gradient, adds up. An extra pass measures the miss, and it goes back in through `d_lse`.
"""

import jax
import jax.numpy as jnp

from ..merging import sink_gradients
from ..operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    gradient_types,
    runs_on_tiles,
    sum_to_type,
)
from . import in_parts


def backward(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Inputs:
    """The kernels' gradients, and the sinks', which follows from delta."""
    point = platform, options, inputs, structure, outputs
    if _is_worth_correcting(platform, options, inputs, structure):
        sums = in_parts.row_sums(*point, d_outputs)
        if inputs.sinks is not None:
            sums += sink_gradients(inputs.sinks, outputs, d_outputs)
        miss = sums - d_outputs.log_sum
        d_outputs = d_outputs._replace(log_sum=d_outputs.log_sum - miss)
    gradients, types = in_parts.backward(*point, d_outputs), gradient_types(*point[1:], d_outputs)
    if types.sinks is None:
        return gradients
    terms = jnp.broadcast_to(
        sink_gradients(inputs.sinks, outputs, d_outputs), types.query.shape[:-1]
    )
    return gradients._replace(sinks=sum_to_type(terms.mT[..., None], types.sinks))


def _is_worth_correcting(
    platform: str, options: Options, inputs: Inputs, structure: Structure
) -> bool:
    """On a GPU, the gradients of query and key are rounded as coarsely on their way in any case."""
    if options.is_partial:
        return False
    if platform != "cuda":
        return bool(inputs.query.dtype.itemsize == 2)
    uses_tf32 = (
        inputs.query.dtype == "float32"
        and options.precision != jax.lax.Precision.HIGHEST
        and runs_on_tiles(platform, inputs, structure)
    )
    wants_terms = any(shared is not None for shared in options.wanted[:3])
    return wants_terms and (inputs.query.dtype.itemsize == 2 or uses_tf32)
