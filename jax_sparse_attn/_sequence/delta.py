"""Corrects delta, the row sum of `out * d_out`, which the derivatives take from a rounded output.

Moving all of a query's logits alike should not move its output. It does, by the output's rounding
error. `drift` gives one step's term of that movement. Its transpose is the row sums of the logits'
gradient, from the pass with which `_backends/compiled/delta.py` corrects a call on one device.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._backends.call import Call
from .._backends.compiled import attention_calls
from .._backends.merging import cotangent_through_merge, tangent_through_merge
from .._backends.operands import Inputs, Options, Outputs, Structure
from .._backends.result_types import leading_rank, output_types
from .._backends.route import route
from .._primitives.attention import as_routed, forward, zeros_if_empty
from .._primitives.tree_primitive import Rule, TreePrimitive


def needs_correction(options: Options, inputs: Inputs, d_inputs: Inputs) -> bool:
    """Only the tables' gradients are precise enough to show the error of a rounded output."""
    dtype, is_exact = inputs.query.dtype, options.precision == jax.lax.Precision.HIGHEST
    uses_tf32 = dtype == "float32" and not is_exact and options.backend is None
    return bool(jax.tree.leaves(d_inputs.tables)) and (dtype.itemsize == 2 or uses_tf32)


def _drift_types(options: Options, *trees: Any) -> Outputs:
    out, log_sum, _ = output_types(options, *trees)
    return Outputs(out.update(dtype=log_sum.dtype), None)


def _sum_types(options: Options, *trees: Any) -> Outputs:
    return Outputs(None, output_types(options, *trees).log_sum)


def _drift(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, moves: Outputs
) -> Outputs:
    own = forward(options, inputs, structure)
    return Outputs(tangent_through_merge(own, outputs, moves._replace(out=0)).out, None)


def _row_sums(
    platform: str | None,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Outputs:
    d_outputs = Outputs(d_outputs.out.astype(outputs.out.dtype), jnp.zeros_like(outputs.log_sum))
    if platform is None:
        own = forward(options, inputs, structure)
        return Outputs(None, cotangent_through_merge(own, outputs, d_outputs).log_sum)
    point = inputs, structure, outputs, d_outputs
    chosen = route(Call.of(platform, "backward", options, *point))
    return Outputs(None, attention_calls.row_sums(chosen, *point))


def _linear_map(name: str, types: Rule, plain: Rule, kernel: Rule) -> TreePrimitive:
    """A primitive that is linear in its last operand.

    The other operands' tangents are left out, since the total over the steps is always 0.
    """
    primitive = TreePrimitive(f"sparse_attention_{name}", types, leading_rank)

    def jvp(options: Options, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
        results = primitive(options, *primals)
        if not jax.tree.leaves(tangents[-1]):
            return results, Outputs(None, None)
        return results, primitive(options, *primals[:-1], tangents[-1])

    primitive.define_backends(
        plain, as_routed("backward", kernel, plain), partial(zeros_if_empty, types)
    )
    primitive.define_jvp(jvp)
    return primitive


drift = _linear_map("drift", _drift_types, _drift, lambda _, *x: _drift(*x))
_sums = _linear_map("row_sums", _sum_types, partial(_row_sums, None), _row_sums)
drift.define_transpose(lambda *x: _sums(*x[:-2], x[-1]))
_sums.define_transpose(lambda *x: drift(*x[:-2], x[-1]))
