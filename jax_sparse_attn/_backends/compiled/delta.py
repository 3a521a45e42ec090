"""The backward pass, with a correction of delta (each row's mean of the weights' gradient).

Kernels take delta as `dot(d_out, out) - d_lse`, and `out` has been rounded. Each row of the logits'
gradient then misses its true sum by delta's error, which a sum over many rows, as in a gate's
gradient, adds up. An extra pass measures that error, which is then taken out of `d_lse`.
"""

from ..call import Call
from ..gradient_shapes import sum_to_sinks
from ..merging import sink_gradients
from ..operands import Inputs, Options, Outputs, Structure
from ..result_types import gradient_types
from ..route import route
from . import attention_calls


def backward(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Inputs:
    """The kernels' gradients, and the sinks', which follows from delta."""
    point = inputs, structure, outputs
    chosen = route(Call.of(platform, "backward", options, *point, d_outputs))
    if chosen.corrects_delta:
        sums = attention_calls.row_sums(chosen, *point, d_outputs)
        if inputs.sinks is not None:
            sums += sink_gradients(inputs.sinks, outputs, d_outputs)
        miss = sums - d_outputs.log_sum
        d_outputs = d_outputs._replace(log_sum=d_outputs.log_sum - miss)
    gradients = attention_calls.backward(chosen, *point, d_outputs)
    types = gradient_types(options, *point, d_outputs)
    if types.sinks is None:
        return gradients
    terms = sink_gradients(inputs.sinks, outputs, d_outputs)
    return gradients._replace(sinks=sum_to_sinks(terms, types))
