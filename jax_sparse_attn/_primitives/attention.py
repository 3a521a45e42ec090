"""Attention as three primitives.

`forward`'s JVP is `tangent`, and `tangent` and `backward` are each other's transposes. So `grad`
runs one forward and one backward kernel, and keeps only the inputs, the output and the lse.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._backends import attention_calls, xla
from .._backends.operands import Inputs, Options, Outputs, gradient_types, output_types
from .tree_primitive import Rule, TreePrimitive, any_empty, filled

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


def _empty_forward(inputs: Inputs, *rest: Any) -> Outputs | None:
    if not any_empty(inputs, rest):
        return None
    out, lse = output_types(inputs, *rest)
    return Outputs(filled(inputs.query, out), filled(inputs.query, lse, -jnp.inf))


def _zeros_if_empty(types: Rule, inputs: Inputs, *rest: Any) -> Any:
    if not any_empty(inputs, rest):
        return None
    return jax.tree.map(partial(filled, inputs.query), types(inputs, *rest))


def _with_zero_cotangents(rule: Rule, *operands: Any) -> Any:
    *others, outputs, d_outputs = operands
    pairs = zip(outputs, d_outputs, strict=True)
    return rule(
        *others, outputs, Outputs(*(jnp.zeros_like(x) if dx is None else dx for x, dx in pairs))
    )


def _define_linear_map(
    primitive: TreePrimitive, types: Rule, plain: Rule, kernel: Rule, transposed: TreePrimitive
) -> None:
    when_empty = partial(_zeros_if_empty, types)
    primitive.define_backends(plain, kernel, when_empty)
    primitive.define_jvp(
        partial(
            _linear_map_jvp, primitive, lambda options, *x: when_empty(*x) or plain(options, *x)
        )
    )
    primitive.define_transpose(lambda *x: transposed(*x[:-2], x[-1]))


forward.define_jvp(_forward_jvp)
forward.define_backends(xla.forward, attention_calls.forward, _empty_forward)
_define_linear_map(tangent, output_types, xla.tangent, lambda _, *x: xla.tangent(*x), backward)
_define_linear_map(
    backward,
    gradient_types,
    partial(_with_zero_cotangents, xla.backward),
    partial(_with_zero_cotangents, attention_calls.backward),
    tangent,
)
