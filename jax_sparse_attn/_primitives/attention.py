"""Attention as three primitives.

`forward`'s JVP is `tangent`, and `tangent` and `backward` are each other's transposes. So `grad`
runs one forward and one backward kernel, and keeps only the inputs, the output and two
numbers for each query.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from .._backends.compiled import attention_calls, delta, nvrtc
from .._backends.merging import by_head, merge_parts
from .._backends.operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    gradient_types,
    leading_rank,
    lowest,
    output_types,
    tangent_types,
)
from .._backends.plain import xla
from .shared_gradients import summed_in_turns
from .tree_primitive import Rule, TreePrimitive, any_empty, filled, is_sought, leaves_like

_CHECKPOINT_NAME = "jax_sparse_attn.attention"
checkpoint_policy = jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME)

forward = TreePrimitive("sparse_attention", output_types, leading_rank)
tangent = TreePrimitive("sparse_attention_tangent", tangent_types, leading_rank)
backward = TreePrimitive("sparse_attention_backward", gradient_types, leading_rank)


def as_residuals(outputs: Outputs) -> Outputs:
    """Names them for the policy, which saves them if the derivative reads these very arrays."""
    return Outputs(*(checkpoint_name(x, _CHECKPOINT_NAME) for x in outputs))


def attend(options: Options, inputs: Inputs, structure: Structure) -> tuple[Outputs, Any]:
    """`forward`, and with `takes_maximum` each row's largest logit, sinks aside.

    `checkpoint_policy` can save the outputs. `jax_remat3` applies a policy before it
    differentiates, so they are named outside any JVP rule, and the derivative is taken anew from
    the named arrays.
    """
    late = inputs.sinks if options.takes_maximum else None
    outputs = forward(options, inputs if late is None else inputs._replace(sinks=None), structure)
    largest = outputs.largest if options.takes_maximum else None
    outputs = as_residuals(outputs if late is None else merge_parts([outputs], by_head(late)))
    options = replace(options, is_differentiated=True)
    return _with_tangent(options, inputs, structure, outputs), largest


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_tangent(_: Options, inputs: Inputs, structure: Structure, outputs: Outputs) -> Outputs:
    return outputs


@partial(_with_tangent.defjvp, symbolic_zeros=True)
def _with_tangent_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
    outputs = _with_tangent(options, *primals)
    zeros = Outputs(*(SymbolicZero(jax.typeof(x)) for x in outputs))
    d_inputs = jax.tree.map(lambda x: None if type(x) is SymbolicZero else x, tangents[0])
    if not jax.tree.leaves(d_inputs):
        return outputs, zeros
    d_outputs = tangent(options, *primals[:2], outputs, d_inputs)
    return outputs, d_outputs._replace(row_max=zeros.row_max)


def _forward_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
    options = replace(options, is_differentiated=True)
    outputs, d_inputs = forward(options, *primals), tangents[0]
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

    point, structure_of_point = jax.tree.flatten((inputs, outputs))
    direction = leaves_like((inputs, outputs), (d_inputs, d_outputs))
    moving = [index for index, dx in enumerate(direction) if dx is not None]

    def as_function_of_point(*moved: jax.Array) -> Any:
        replaced = dict(zip(moving, moved, strict=True))
        leaves = [replaced.get(index, fixed) for index, fixed in enumerate(point)]
        moved_inputs, moved_outputs = jax.tree.unflatten(structure_of_point, leaves)
        trees = moved_inputs, structure, moved_outputs, linear
        return primitive.on_shards(formula, options, *trees)

    if moving:
        at, along = [point[i] for i in moving], [direction[i] for i in moving]
        terms.append(jax.jvp(as_function_of_point, at, along)[1])
    if not terms:
        return results, jax.tree.map(lambda _: None, results)
    return results, terms[0] if len(terms) == 1 else jax.tree.map(jnp.add, *terms)


def _empty_forward(options: Options, inputs: Inputs, *rest: Any) -> Outputs | None:
    if not any_empty(inputs, rest):
        return None
    out, statistic, _ = output_types(options, inputs, *rest)
    empty = filled(inputs.query, statistic, lowest(statistic))
    return Outputs(filled(inputs.query, out), empty, empty)


def _zeros_if_empty(types: Rule, options: Options, inputs: Inputs, *rest: Any) -> Any:
    if not any_empty(inputs, rest):
        return None
    return jax.tree.map(partial(filled, inputs.query), types(options, inputs, *rest))


def _whole_backward(rule: Rule, *operands: Any) -> Inputs:
    """`rule`, extended to cotangents that are None."""
    outputs, given = operands[-2:]
    pairs = zip(outputs[:2], given[:2], strict=True)
    d_outputs = Outputs(*(jnp.zeros_like(x) if dx is None else dx for x, dx in pairs))
    gradients: Inputs = rule(*operands[:-1], d_outputs)
    return gradients


def _plain_backward(options: Options, *trees: Any) -> Inputs:
    return summed_in_turns(partial(xla.backward, forward), options, *trees)


def _kernel_backward(platform: str, options: Options, *trees: Any) -> Inputs:
    if options.reproducible:  # Only then do kernels keep each example's gradients apart.
        return summed_in_turns(partial(delta.backward, platform), options, *trees)
    return delta.backward(platform, options, *trees)


def unless_nvrtc_is_missing(kernel: Rule, plain: Rule) -> Rule:
    def rule(platform: str, options: Options, *trees: Any) -> Any:
        if platform == "cuda" and options.needs_nvrtc and nvrtc.is_missing_on_a_gpu():
            return plain(replace(options, backend="xla"), *trees)
        return kernel(platform, options, *trees)

    return rule


def _define_linear_map(primitive: TreePrimitive, types: Rule, plain: Rule, kernel: Rule) -> None:
    when_empty = partial(_zeros_if_empty, types)
    primitive.define_backends(plain, unless_nvrtc_is_missing(kernel, plain), when_empty)
    primitive.define_jvp(
        partial(_linear_map_jvp, primitive, lambda *x: when_empty(*x) or plain(*x))
    )


def _tangent_transpose(options: Options, *trees: Any) -> Any:
    *point, d_inputs, d_outputs = trees
    tables = *d_inputs.tables, d_inputs.sinks
    wanted = tuple(tuple(n == 1 for n in x.shape[:-2]) if is_sought(x) else None for x in tables)
    return backward(replace(options, wanted=wanted, only_tables=False), *point, d_outputs)


forward.define_jvp(_forward_jvp)
forward.define_backends(
    xla.forward, unless_nvrtc_is_missing(attention_calls.forward, xla.forward), _empty_forward
)
_define_linear_map(tangent, tangent_types, partial(xla.tangent, forward), attention_calls.tangent)
_define_linear_map(
    backward,
    gradient_types,
    partial(_whole_backward, _plain_backward),
    partial(_whole_backward, _kernel_backward),
)
tangent.define_transpose(_tangent_transpose)
backward.define_transpose(lambda *x: tangent(*x[:-2], x[-1]))
