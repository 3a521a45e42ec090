"""Attention on lists that queries share, a chunk of queries at a time.

Kernels read a list for each query. Only one chunk's lists exist at once, in the backward pass too.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backends.operands import Inputs, Masking, Options, Outputs, Structure
from .._backends.result_types import accumulator_dtype, leading_rank
from .._plans.groups import ENTRIES_AT_ONCE, GroupedLists, rows_of_lists
from .._plans.plan import Plan
from .._plans.tiles import reshape_leading
from .._primitives.attention import attend, checkpoint_policy
from .._scores.nodes import INT, KEY, QUERY, ZERO, load, op

# Each chunk gives a gradient for all keys. With this many entries to a key, that costs little.
_ENTRIES_PER_KEY = 16
# The query axis of each operand that has one. The program's tables are added to these later.
_QUERY_AXES = {
    "query": -3,
    "mask": -2,
    "ranges": -1,
    "query_ids": -1,
    "groups": -2,
    "tokens": -2,
}


def attend_in_chunks(options: Options, inputs: Inputs, structure: Structure) -> tuple[Outputs, Any]:
    """`attend`, with GroupedLists for a plan, and a sparse bias `[..., N, rows or 1, n or 1]`."""
    grouped = structure.plan
    rank, leading, queries = leading_rank(inputs), grouped.groups.shape[:-1], inputs.query.shape[-3]
    grouped = reshape_leading(grouped, len(leading), (1,) * (rank - len(leading)) + leading)
    tokens = jax.lax.broadcasted_iota(np.int32, (1,) * rank + (queries, 1), rank)
    program, tables = options.program, {f"table{n}": x for n, x in enumerate(inputs.tables)}
    stored = None if program is None else f"table{program.sparse_bias}"
    groups, sparse_bias = grouped.groups[..., None], tables.get(stored or "")
    if structure.offsets is not None and queries:
        rows = tokens + structure.offsets
        exists = (rows >= 0) & (rows < groups.shape[-2])
        groups = jnp.where(exists, _take_rows(groups, rows), -1)
        grouped = replace(grouped, lists=_broadcast_like(grouped.lists, groups))
        if sparse_bias is not None and sparse_bias.shape[-2] > 1:
            sparse_bias = _take_rows(sparse_bias, rows)
    named = inputs._asdict() | structure._asdict() | structure.masking._asdict()
    named |= tables | {"groups": groups, "tokens": tokens}
    axes = _QUERY_AXES | {
        name: -2 for n, name in enumerate(tables) if program and program.token_axes(n)[0]
    }
    if stored and sparse_bias is not None:
        named[stored], axes[stored] = sparse_bias, -2

    matrices = groups.shape[:-2]
    if sparse_bias is not None:
        matrices = tuple(map(max, matrices, sparse_bias.shape))
    entries = math.prod(matrices) * queries * grouped.lists.shape[-1]
    per_key = min(_ENTRIES_PER_KEY, inputs.key.shape[-1] // 2)  # A chunk is smaller than the keys.
    most = max(ENTRIES_AT_ONCE, per_key * math.prod(inputs.key.shape[:-1]))
    count = max(min(-(-entries // most), queries), 1)
    chunks = {
        name: _split(named[name], axis, count, fill=-1 if name == "groups" else 0)
        for name, axis in axes.items()
        if named[name] is not None and named[name].shape[axis] == queries
    }
    # The chunks' gradients of a shared operand are summed in its dtype, so that is widened.
    shared = {
        name: x.astype(accumulator_dtype(x.dtype))
        for name in ("key", "value", "sinks", *tables)
        if (x := named[name]) is not None and name not in chunks
        if jnp.issubdtype(x.dtype, jnp.floating)
    }

    @partial(jax.checkpoint, policy=checkpoint_policy, prevent_cse=False)
    def one_chunk(chunk: dict[str, Any]) -> tuple[Outputs, Any]:
        narrow = {name: x.astype(named[name].dtype) for name, x in shared.items()}
        return _attend(options, grouped, named | narrow | chunk)

    outputs, largest = jax.lax.map(one_chunk, chunks)
    *statistics, largest = jax.tree.map(lambda x: _join(x, -2, queries), (*outputs[1:], largest))
    return Outputs(_join(outputs.out, -3, queries), *statistics), largest


def _attend(options: Options, grouped: GroupedLists, named: dict[str, Any]) -> tuple[Outputs, Any]:
    def from_named(like: Any) -> Any:
        return like(*(named[name] for name in like._fields))

    keys = replace(grouped, groups=named["groups"][..., 0]).by_query()
    if options.is_causal:
        keys = jnp.where(keys <= named["tokens"], keys, -1)
    tables = [named[f"table{n}"] for n in range(len(named["tables"]))]
    if (program := options.program) is not None:
        if (stored := program.sparse_bias) is not None:
            biases = jnp.broadcast_to(tables[stored], tables[stored].shape[:-2] + keys.shape[-2:])
            tables[stored] = jax.lax.collapse(biases, -2)[..., None, :]
        first = load(len(tables), INT, ZERO, ZERO)
        program = program.for_some_tokens(op("add", QUERY, first), KEY)
        tables.append(named["tokens"][..., :1, :])
    inputs = from_named(Inputs)._replace(tables=tuple(tables))
    structure = from_named(Structure)._replace(
        plan=Plan(None, rows_of_lists(keys, grouped.num_keys)),
        masking=from_named(Masking),
        offsets=None,
    )
    return attend(replace(options, is_causal=False, program=program), inputs, structure)


def _take_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    table, rows = _broadcast_like(table, rows), _broadcast_like(rows, table)
    return jnp.take_along_axis(table, rows.clip(0, table.shape[-2] - 1), axis=-2)


def _broadcast_like(table: jax.Array, other: jax.Array) -> jax.Array:
    """`table` with the leading axes of `other` too, and their sharding, as a gather needs."""
    return table + jnp.zeros_like(other[..., :1, :1], table.dtype)


def _split(x: jax.Array, axis: int, count: int, fill: int) -> jax.Array:
    """`count` equal chunks of `axis`, along a new first axis."""
    axis, size = axis % x.ndim, -(-x.shape[axis] // count)
    widths = [(0, count * size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    padded = jnp.pad(x, widths, constant_values=np.array(fill, x.dtype))
    return jnp.moveaxis(padded.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)


def _join(chunks: jax.Array, axis: int, length: int) -> jax.Array:
    axis %= chunks.ndim - 1
    whole = jax.lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)
    return jax.lax.slice_in_dim(whole, 0, length, axis=axis)
