"""Attention as five primitives.

`forward`'s JVP is `tangent`, and `tangent` and `backward` are each other's transposes. So `grad`
runs one forward and one backward kernel, and keeps only the inputs, the output and two
numbers for each query. As the inputs move, `tangent` changes by `second_tangent`, and `backward`
by `second_order`. Those two are bilinear, and transpose to each other and to themselves.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from .._backends.call import Call, Direction
from .._backends.compiled import attention_calls, delta, nvrtc, tangent_calls
from .._backends.merging import (
    by_head,
    cotangent_through_merge,
    merge_states,
    tangent_through_merge,
)
from .._backends.operands import Inputs, Options, Outputs, Structure, lowest
from .._backends.plain import xla, xla_second_order
from .._backends.result_types import gradient_types, leading_rank, output_types, tangent_types
from .._backends.route import route
from .product_rule import by_formula, product_rule
from .shared_gradients import summed_in_turns
from .tree_primitive import Rule, TreePrimitive, any_empty, filled, is_sought

_CHECKPOINT_NAME = "jax_sparse_attn.attention"
checkpoint_policy = jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME)

# The derivatives take the inputs, the structure and the outputs, and then their linear operands:
# a tangent of the inputs, or a cotangent of the outputs. The last two also take a direction.
forward = TreePrimitive("sparse_attention", output_types, leading_rank)
tangent = TreePrimitive("sparse_attention_tangent", tangent_types, leading_rank)
backward = TreePrimitive("sparse_attention_backward", gradient_types, leading_rank)
second_tangent = TreePrimitive("sparse_attention_second_tangent", tangent_types, leading_rank)
second_order = TreePrimitive("sparse_attention_second_order", gradient_types, leading_rank)


def as_residuals(outputs: Outputs) -> Outputs:
    """Names the outputs for `checkpoint_policy`. The derivative must read these very arrays."""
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
    outputs = as_residuals(outputs if late is None else merge_states([outputs], by_head(late)))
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


def _empty_forward(options: Options, inputs: Inputs, *rest: Any) -> Outputs | None:
    if not any_empty(inputs, rest):
        return None
    out, statistic, _ = output_types(options, inputs, *rest)
    empty = filled(inputs.query, statistic, lowest(statistic))
    return Outputs(filled(inputs.query, out), empty, empty)


def zeros_if_empty(types: Rule, options: Options, inputs: Inputs, *rest: Any) -> Any:
    if not any_empty(inputs, rest):
        return None
    return jax.tree.map(partial(filled, inputs.query), types(options, inputs, *rest))


def _with_zeros(rule: Rule, options: Options, *trees: Any) -> Inputs:
    """A rule for gradients, extended to cotangents that are None."""
    pairs = zip(trees[2][:2], trees[3][:2], strict=True)
    d_outputs = Outputs(*(jnp.zeros_like(x) if dx is None else dx for x, dx in pairs))
    gradients: Inputs = rule(options, *trees[:3], d_outputs, *trees[4:])
    return gradients


def _kernel_gradients(rule: Rule, platform: str, options: Options, *trees: Any) -> Inputs:
    on_platform = partial(rule, platform)
    # Only in these cases do kernels make a shared table's gradient for each example.
    if options.reproducible or options.has_edges:
        on_platform = partial(summed_in_turns, on_platform)
    return _with_zeros(on_platform, options, *trees)


_plain_tangent = partial(xla.tangent, forward)
_plain_backward = partial(_with_zeros, partial(summed_in_turns, partial(xla.backward, forward)))


def _plain_second_order(options: Options, *trees: Any) -> Any:
    if not options.is_transposed:
        return xla_second_order.along(_plain_backward, options, *trees)
    rule = partial(xla_second_order.gradient_of_tangent, _plain_tangent)
    return _with_zeros(rule, options, *trees)


def as_routed(direction: Direction, kernel: Rule, plain: Rule) -> Rule:
    """A rule that runs `kernel` where the route has compiled kernels, and `plain` elsewhere."""

    def rule(platform: str, options: Options, *trees: Any) -> Any:
        chosen = route(Call.of(platform, direction, options, *trees))
        needs_nvrtc = platform == "cuda" and (options.needs_nvrtc or not chosen.is_prebuilt)
        if needs_nvrtc and chosen.is_compiled and nvrtc.is_missing_on_a_gpu():
            return plain(replace(options, backend="xla"), *trees)
        if chosen.is_compiled:
            return kernel(platform, options, *trees)
        return plain(options, *trees)

    return rule


def _tangent_of_partial(options: Options, *trees: Any) -> Outputs:
    """A partial call's tangent, from that of its own attention state."""
    (inputs, structure, merged, d_inputs), options = trees, replace(options, is_partial=False)
    own = forward(options, inputs, structure)
    moved = tangent_through_merge(own, merged, tangent(options, inputs, structure, own, d_inputs))
    return moved._replace(out=moved.out.astype(own.out.dtype))


def _backward_of_partial(options: Options, *trees: Any) -> Any:
    (inputs, structure, merged, d_merged), options = trees, replace(options, is_partial=False)
    own = forward(options, inputs, structure)
    d_out, d_lse, _ = cotangent_through_merge(own, merged, d_merged)
    return backward(options, inputs, structure, own, Outputs(d_out.astype(own.out.dtype), d_lse))


def _first_order_jvp(first: TreePrimitive, second: TreePrimitive, of_partial: Rule) -> Rule:
    def change(options: Options, primals: Any, tangents: Any) -> Any:
        if options.is_partial:  # Its outputs are not a function of its own inputs.
            return by_formula(first, of_partial, options, primals, tangents)
        if not jax.tree.leaves(tangents[0]):
            return None
        return second(replace(options, is_transposed=False), *primals, tangents[0])

    return partial(product_rule, first, change)


def _define_second(primitive: TreePrimitive, types: Rule, plain: Rule, kernel: Rule) -> None:
    when_empty = partial(zeros_if_empty, types)
    primitive.define_backends(plain, kernel, when_empty)
    change = partial(by_formula, primitive, lambda *x: when_empty(*x) or plain(*x))
    primitive.define_jvp(partial(product_rule, primitive, change))


def _seeking(options: Options, sought: Inputs, is_transposed: bool = False) -> Options:
    """Options for a transpose rule, with `wanted` set for the tables that `sought` asks for."""
    tables = *sought.tables, sought.sinks
    wanted = tuple(tuple(n == 1 for n in x.shape[:-2]) if is_sought(x) else None for x in tables)
    return replace(options, wanted=wanted, only_tables=False, is_transposed=is_transposed)


def _second_order_in_cotangent(options: Options, *trees: Any) -> Any:
    *point, _, direction, weights = trees
    pair = (direction, weights) if options.is_transposed else (weights, direction)
    return second_tangent(options, *point, *pair)


forward.define_jvp(_forward_jvp)
forward.define_backends(
    xla.forward, as_routed("forward", attention_calls.forward, xla.forward), _empty_forward
)

tangent.define_backends(
    _plain_tangent,
    as_routed("tangent", tangent_calls.tangent, _plain_tangent),
    partial(zeros_if_empty, tangent_types),
)
tangent.define_jvp(_first_order_jvp(tangent, second_tangent, _tangent_of_partial))
tangent.define_transpose(lambda x, *y: backward(_seeking(x, y[3]), *y[:3], y[4]))

backward.define_backends(
    _plain_backward,
    as_routed("backward", partial(_kernel_gradients, delta.backward), _plain_backward),
    partial(zeros_if_empty, gradient_types),
)
backward.define_jvp(
    _first_order_jvp(backward, second_order, partial(_with_zeros, _backward_of_partial))
)
backward.define_transpose(lambda *x: tangent(*x[:-2], x[-1]))

_plain_second_tangent = partial(xla_second_order.along, _plain_tangent)
_define_second(
    second_tangent, tangent_types, _plain_second_tangent, lambda _, *x: _plain_second_tangent(*x)
)
second_tangent.define_transpose(
    lambda x, *y: second_order(_seeking(x, y[3]), *y[:3], y[5], y[4]),
    lambda x, *y: second_order(_seeking(x, y[4], is_transposed=True), *y[:3], y[5], y[3]),
)

_kernel_second_order = partial(_kernel_gradients, tangent_calls.second_order)
_define_second(
    second_order,
    gradient_types,
    _plain_second_order,
    as_routed("second_order", _kernel_second_order, _plain_second_order),
)
second_order.define_transpose(
    _second_order_in_cotangent,
    lambda x, *y: second_order(_seeking(x, y[4], not x.is_transposed), *y[:4], y[5]),
)
