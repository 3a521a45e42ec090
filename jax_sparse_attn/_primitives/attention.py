"""Attention as three primitives.

`forward`'s JVP is `tangent`, and `tangent` and `backward` are each other's transposes. So `grad`
runs one forward and one backward kernel, and keeps only the inputs, the output and the lse.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._backends import custom_calls, xla
from .._backends.operands import Inputs, Options, Outputs, gradient_types, output_types
from .tree_primitive import Rule, TreePrimitive

forward = TreePrimitive("sparse_attention", output_types, Outputs)
tangent = TreePrimitive("sparse_attention_tangent", output_types, Outputs)
backward = TreePrimitive("sparse_attention_backward", gradient_types, Inputs)


def _forward_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
    outputs = forward(options, *primals)
    d_inputs = tangents[0]
    if not jax.tree.leaves(d_inputs):
        return outputs, Outputs(None, None)
    return outputs, tangent(options, *primals, outputs, d_inputs)


def _linear_map_jvp(
    primitive: TreePrimitive, formula: Rule, options: Options, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """The product rule: the map itself on the last operand's tangent, plus the map's own change."""
    inputs, structure, outputs, linear = primals
    d_inputs, _, d_outputs, d_linear = tangents
    results = primitive(options, *primals)
    terms = []
    if jax.tree.leaves(d_linear):
        terms.append(primitive(options, inputs, structure, outputs, d_linear))

    point, direction = [*inputs, *outputs], [*d_inputs, *d_outputs]
    moving = [index for index, dx in enumerate(direction) if dx is not None]

    def as_function_of_point(*moved: jax.Array) -> Any:
        replaced = dict(zip(moving, moved, strict=True))
        x = [replaced.get(index, fixed) for index, fixed in enumerate(point)]
        return formula(options, Inputs(*x[:3]), structure, Outputs(*x[3:]), linear)

    if moving:
        at, along = [point[i] for i in moving], [direction[i] for i in moving]
        terms.append(jax.jvp(as_function_of_point, at, along)[1])
    if not terms:
        return results, [None] * len(results)
    return results, terms[0] if len(terms) == 1 else jax.tree.map(jnp.add, *terms)


def _total_forward(rule: Rule, options: Options, inputs: Inputs, *rest: Any) -> Any:
    """`rule`, extended to empty arrays."""
    if not _any_empty(inputs, rest):
        return rule(options, inputs, *rest)
    out, lse = output_types(inputs, *rest)
    return Outputs(_full(inputs, out, 0), _full(inputs, lse, -jnp.inf))


def _total_tangent(options: Options, inputs: Inputs, *rest: Any) -> Any:
    if not _any_empty(inputs, rest):
        return xla.tangent(options, inputs, *rest)
    return Outputs(*(_full(inputs, x, 0) for x in output_types(inputs, *rest)))


def _total_backward(rule: Rule, options: Options, inputs: Inputs, *rest: Any) -> Any:
    """`rule`, extended to empty arrays and to cotangents that are None."""
    if _any_empty(inputs, rest):
        return Inputs(*(_full(inputs, x, 0) for x in gradient_types(inputs, *rest)))
    structure, outputs, d_outputs = rest
    filled = (
        jnp.zeros_like(x) if dx is None else dx for x, dx in zip(outputs, d_outputs, strict=True)
    )
    return rule(options, inputs, structure, outputs, Outputs(*filled))


def _any_empty(*trees: Any) -> bool:
    return any(x.size == 0 for x in jax.tree.leaves(trees))


def _full(inputs: Inputs, like: jax.ShapeDtypeStruct, value: float) -> jax.Array:
    # Made from an operand so that it varies over the same mesh axes under shard_map.
    return jnp.full_like(inputs.query, value, like.dtype, like.shape)


def _unless_xla_is_asked(kernel: Rule, plain: Rule, options: Options, *operands: Any) -> Any:
    return (plain if options.backend == "xla" else kernel)(options, *operands)


_xla_backward = partial(_total_backward, xla.backward)

forward.define_jvp(_forward_jvp)
tangent.define_jvp(partial(_linear_map_jvp, tangent, _total_tangent))
backward.define_jvp(partial(_linear_map_jvp, backward, _xla_backward))
tangent.define_transpose(backward)
backward.define_transpose(tangent)

forward.define_lowering(partial(_total_forward, xla.forward))
tangent.define_lowering(_total_tangent)
backward.define_lowering(_xla_backward)
for _platform, _forward_call, _backward_call in (
    ("cpu", custom_calls.cpu_forward, custom_calls.cpu_backward),
    ("cuda", custom_calls.cuda_forward, custom_calls.cuda_backward),
):
    _forward_rule = partial(_unless_xla_is_asked, _forward_call, xla.forward)
    _backward_rule = partial(_unless_xla_is_asked, _backward_call, xla.backward)
    forward.define_lowering(partial(_total_forward, _forward_rule), _platform)
    backward.define_lowering(partial(_total_backward, _backward_rule), _platform)
