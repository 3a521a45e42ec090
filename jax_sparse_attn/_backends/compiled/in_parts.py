"""Runs attention through a plan's parts, where it has any that suit the call.

XLA moves the tokens. Outputs are merged, and derivatives, which are taken with the final outputs,
are added up.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..._plans.engines import Fill, Plan
from ..._plans.parts import Order, Part
from ..._plans.shortcuts import Shortcuts
from ..merging import by_head, merge_parts, merge_stacked
from ..operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    batch_shape,
    lowest,
    runs_on_tiles,
)
from . import attention_calls
from .gathering import gathering

Array = jax.Array

# A line is cut up once it is this share of a call's work: about twice a multiprocessor's.
_LARGEST_SHARE = 1 / 80
_TOKEN_AXES = (-3, -2, -2)  # of Outputs


def forward(platform: str, options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    parts = _parts_for(platform, options, inputs, structure, is_backward=False)
    if not parts:
        return attention_calls.forward(platform, options, inputs, structure)
    results = []
    for part in parts:
        moved = _move_inputs(part, inputs._replace(sinks=None)), _move_structure(part, structure)
        results.append(_merge_back(part.queries, forward(platform, options, *moved)))
    if len(results) == 1 and inputs.sinks is None:
        return results[0]
    sinks = None if inputs.sinks is None else by_head(inputs.sinks)
    return merge_parts(results, sinks)


def tangent(
    platform: str,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_inputs: Inputs,
) -> Outputs:
    parts = _parts_for(platform, options, inputs, structure, is_backward=False)
    if not parts or d_inputs.sinks is not None:
        return attention_calls.tangent(platform, options, inputs, structure, outputs, d_inputs)
    terms, options = [], replace(options, is_partial=True)
    for part in parts:
        moved = _move_inputs(part, inputs._replace(sinks=None)), _move_structure(part, structure)
        more = _move_outputs(part, outputs), _move_inputs(part, d_inputs)
        d_out, d_lse, _ = tangent(platform, options, *moved, *more)
        terms.append((_add_back(part.queries, d_out), _add_back(part.queries, d_lse, axis=-2)))
    return Outputs(*map(_total, *terms))


def backward(
    platform: str, options: Options, inputs: Inputs, structure: Structure, *outputs: Outputs
) -> Inputs:
    """From the outputs and their cotangents. All but the sinks' gradient."""
    parts = _parts_for(platform, options, inputs, structure, is_backward=True)
    if not parts:
        return attention_calls.backward(platform, options, inputs, structure, *outputs)
    terms = []
    for part in parts:
        moved = _move_inputs(part, inputs), _move_structure(part, structure)
        gradients = backward(platform, options, *moved, *(_move_outputs(part, x) for x in outputs))
        terms.append([*map(_add_back, (part.queries, part.keys, part.keys), gradients)])
    return Inputs(*map(_total, *terms))


def row_sums(
    platform: str, options: Options, inputs: Inputs, structure: Structure, *outputs: Outputs
) -> Array:
    parts = _parts_for(platform, options, inputs, structure, is_backward=True)
    if not parts:
        return attention_calls.row_sums(platform, options, inputs, structure, *outputs)
    terms = []
    for part in parts:
        moved = _move_inputs(part, inputs), _move_structure(part, structure)
        sums = row_sums(platform, options, *moved, *(_move_outputs(part, x) for x in outputs))
        terms.append(_add_back(part.queries, sums, axis=-2))
    return _total(*terms)


def _parts_for(
    platform: str, options: Options, inputs: Inputs, structure: Structure, is_backward: bool
) -> tuple[Part, ...]:
    """None take the keywords that depend on where a token stands, or on a pair."""
    by_position = inputs[3:6], structure.masking.mask, structure.masking.ranges, structure.offsets
    if options.is_causal or jax.tree.leaves(by_position):
        return ()
    plan: Plan = structure.plan
    shortcuts, head_size = plan.shortcuts, max(inputs.key.shape[-1], inputs.value.shape[-1])
    fill = Fill(shortcuts.parts_fill, shortcuts.parts_fill)
    if fill.suits_tiles(platform, inputs.query.dtype, head_size):
        return shortcuts.parts
    if platform != "cuda" or shortcuts.split is None:
        return ()
    if not runs_on_tiles(platform, inputs, structure):
        return ()
    heads = math.prod(batch_shape(inputs, structure)) * inputs.query.shape[-2] / options.devices
    if shortcuts.split.shares[is_backward] / heads < _LARGEST_SHARE:
        return ()
    return (
        ()
        if gathering(platform, options, inputs, structure, is_backward)
        else (shortcuts.split.part,)
    )


def _move_inputs(part: Part, inputs: Inputs) -> Inputs:
    moved = map(_move, (part.queries, part.keys, part.keys), inputs)
    return Inputs._make((*moved, *inputs[3:]))


def _move_outputs(part: Part, outputs: Outputs) -> Outputs:
    return Outputs(*map(functools.partial(_move, part.queries), outputs, _TOKEN_AXES))


def _move_structure(part: Part, structure: Structure) -> Structure:
    by_query, by_key = (functools.partial(_move, x, axis=-1) for x in (part.queries, part.keys))
    masking = structure.masking
    return structure._replace(
        plan=Plan(part.tiles, None, shortcuts=Shortcuts(split=part.split)),
        masking=masking._replace(
            key_mask=by_key(masking.key_mask),
            query_ids=by_query(masking.query_ids),
            key_ids=by_key(masking.key_ids),
        ),
        query_draws=by_query(structure.query_draws),
        key_draws=by_key(structure.key_draws),
    )


def _move(order: Order | None, x: Any, axis: int = -3) -> Any:
    if order is None or x is None:
        return x
    # XLA's GPU threads move four elements each, so 16-bit rows go faster as 32-bit words. That
    # does not pay on the way back, where the move is fused with arithmetic.
    as_words = axis == -3 and x.dtype.itemsize == 2 and x.shape[-1] % 2 == 0
    rows = x.view(jnp.uint32) if as_words else x
    return jnp.take(rows, _first(order).tokens, axis, mode="clip").view(x.dtype)


def _add_back(order: Order | None, x: Array, axis: int = -3) -> Array:
    if order is None:
        return x
    order, joined = _first(order), None
    if order.copies is not None:
        joined = _copies(order, x, axis).sum(axis=0, dtype=accumulator_dtype(x.dtype))
    return _restore(order, x, axis, 0, joined)


def _merge_back(order: Order | None, outputs: Outputs) -> Outputs:
    if order is None:
        return outputs
    order, joined = _first(order), Outputs(None, None)
    if order.copies is not None:
        joined = merge_stacked(Outputs(*map(_copies, [order] * 3, outputs, _TOKEN_AXES)))
    absent = 0, lowest(outputs.log_sum), lowest(outputs.row_max)
    return Outputs(*map(_restore, [order] * 3, outputs, _TOKEN_AXES, absent, joined))


def _copies(order: Order, x: Array, axis: int) -> Array:
    """The repeated tokens, with a first axis for their copies."""
    return jnp.moveaxis(jnp.take(x, order.copies, axis, mode="clip"), axis, 0)


def _restore(order: Order, x: Array, axis: int, absent: float, repeated: Array | None) -> Array:
    restored = jnp.take(x, order.places, axis, mode="clip")
    if order.present is not None:
        present = order.present.reshape(*(1,) * (x.ndim + axis), -1, *(1,) * (-1 - axis))
        restored = jnp.where(present, restored, absent)
    if repeated is None:
        return restored
    index = ..., order.copies[:, 0], *[slice(None)] * (-1 - axis)
    return restored.at[index].set(repeated.astype(x.dtype))


def _first(order: Order) -> Order:
    first: Order = jax.tree.map(lambda x: x[(0,) * (order.tokens.ndim - 1)], order)
    return first


def _total(*terms: Array) -> Array:
    wide = (x.astype(accumulator_dtype(x.dtype)) for x in terms)
    total: Array = functools.reduce(jnp.add, wide).astype(terms[0].dtype)
    return total
