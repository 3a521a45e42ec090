"""Paged attention in plain XLA. The work items run side by side, a tile of keys at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._plans.arrays import count_up_to
from ..._scores.evaluate import evaluate
from ..._scores.nodes import KEY, QUERY, Node, node
from ...masks._boxes import TILE
from ..indexing import at, broadcasting_vmap
from ..merging import by_head, merge_states
from ..operands import Inputs, Outputs, lowest
from ..paged_operands import PagedOptions, Paging, Queries, Runs
from ..paged_schedule import Items, item_height, work_items
from ..result_types import accumulator_dtype, batch_shape

Array = jax.Array


class _Walk(NamedTuple):
    """A cursor through one item's keys."""

    start: Any
    goes_on: Callable[[Any], Array]
    # Gives a tile's positions, which of them each query keeps, and the next cursor.
    step: Callable[[Any], tuple[Array, Array, Any]]


def attend(options: PagedOptions, inputs: Inputs, paging: Paging) -> Outputs:
    one_call = partial(_attend, options)
    outputs: Outputs = broadcasting_vmap(one_call, batch_shape(inputs, paging), inputs, paging)
    return outputs


def _attend(options: PagedOptions, inputs: Inputs, paging: Paging) -> Outputs:
    (tokens, heads, _), sequences = inputs.query.shape, paging.page_table.shape[1]
    # Every item is padded to this height, so a few long prompts must not set it.
    height = item_height(options, 2 * tokens // sequences)
    items = work_items(options, height, sequences, Queries(*(x[0, 0] for x in paging.queries)))
    together = paging.heads_together(inputs)
    groups = jnp.arange(heads, dtype=np.int32).reshape(-1, 1, together)
    if paging.pattern_heads == 1:
        groups = groups.swapaxes(0, 1)
    one_item = partial(_attend_item, options, inputs, paging, height)
    results = jax.vmap(jax.vmap(one_item, (None, 0), 1), (0, None))(items, groups)

    token = jnp.arange(tokens, dtype=np.int32)
    item = count_up_to(items.first, tokens) - 1
    by_token = (x[item, token - items.first[item]] for x in results)
    outputs = Outputs(*(jax.lax.collapse(x, 1, 4) for x in by_token))
    if inputs.sinks is not None:
        outputs = merge_states([outputs], by_head(inputs.sinks))
    return outputs._replace(out=outputs.out.astype(inputs.query.dtype))


def _attend_item(
    options: PagedOptions, inputs: Inputs, paging: Paging, height: int, item: Items, heads: Array
) -> Outputs:
    """`heads` `[key heads, group]` share a pattern. Results are `[height, *heads.shape, ...]`."""
    wide, all_heads = accumulator_dtype(inputs.query.dtype), inputs.query.shape[1]
    product = partial(jnp.einsum, precision=options.precision)
    rows = jnp.arange(height, dtype=np.int32)
    tokens = item.first + rows

    def gather(x: Array, places: Array, own_heads: Array) -> Array:
        if paging.pattern_heads == 1:  # XLA then leaves split heads on their devices.
            return at(x, places).astype(wide)
        return at(x, places[:, None], own_heads[None] // (all_heads // x.shape[1])).astype(wide)

    query = gather(inputs.query, tokens, heads.ravel()).reshape(height, *heads.shape, -1)
    scale = options.scale if paging.scale is None else paging.scale[0, 0, 0]
    pattern = jax.tree.map(lambda x: x[heads[0, 0] // (all_heads // len(x))], paging.pattern)
    walk = (_walk_runs if isinstance(pattern, Runs) else _walk_lists)(options, pattern, item, rows)

    def read(x: Node, row: Any, column: Any) -> Array:
        table = inputs.tables[x.data]
        head = heads[None, ..., None] // (all_heads // len(table))
        return at(table, head, row, column).astype(x.dtype)

    def load(pages: Array, scales: Array | None, slots: Array) -> Array:
        entries = gather(pages, slots, heads[:, 0])
        if scales is None:
            return entries
        return entries * gather(scales, slots // (len(pages) // len(scales)), heads[:, 0])

    def absorb(state: Any) -> Any:
        """One step of the online softmax."""
        cursor, out, total, top = state
        positions, kept, cursor = walk.step(cursor)
        page = at(paging.page_table[0], item.sequence, positions // options.page_size)
        is_listed = (page >= 0) & (page < len(inputs.key) // options.page_size)
        kept &= (is_listed & (positions < item.length))[None] & (rows < item.count)[:, None]
        if options.is_causal:
            kept &= positions[None] <= item.position + rows[:, None]
        slots = page * options.page_size + positions % options.page_size
        key, value = (
            load(x, y, slots) for x, y in zip(inputs[1:3], paging.page_scales[1:3], strict=True)
        )
        # A weight of zero does not stop a NaN inside a matrix product.
        value = jnp.where(kept.any(axis=0)[:, None, None], value[..., : options.value_size], 0)

        logits, kept = scale * product("tkgd,skd->tkgs", query, key), kept[:, None, None]
        if (program := options.program) is not None:
            leaves = {
                node("score", wide): logits,
                QUERY: tokens[:, None, None, None],
                KEY: positions[None, None, None],
            }
            values = evaluate([x for x in program.outputs if x is not None], leaves, read)
            kept &= True if program.keeps is None else values[program.keeps]
            logits = jnp.broadcast_to(values[program.logit], logits.shape)
        logits = jnp.where(kept, logits, -jnp.inf)
        new_top = jnp.maximum(top, logits.max(axis=-1))
        weights, decay = jnp.exp(logits - new_top[..., None]), jnp.exp(top - new_top)
        out = out * decay[..., None] + product("tkgs,skd->tkgd", weights, value)
        return cursor, out, total * decay + weights.sum(axis=-1), new_top

    zeros = jnp.zeros_like(query[..., 0])
    out = jnp.broadcast_to(zeros[..., None], (*zeros.shape, options.value_width(inputs)))
    start = walk.start, out, zeros, zeros + lowest(zeros)
    _, out, total, top = jax.lax.while_loop(lambda x: walk.goes_on(x[0]), absorb, start)
    divisor = jnp.where(total == 0, 1, total)
    return Outputs(
        out / divisor[..., None], jnp.where(total == 0, lowest(top), jnp.log(divisor)), top
    )


def _walk_runs(options: PagedOptions, plan: Runs, item: Items, rows: Array) -> _Walk:
    begin, end = at(plan.offsets[0], item.block_row), at(plan.offsets[0], item.block_row + 1)
    limit = (
        jnp.minimum(item.length, item.position + item.count) if options.is_causal else item.length
    )
    columns = jnp.arange(TILE, dtype=np.int32)

    def goes_on(cursor: tuple[Array, Array]) -> Array:
        run, done = cursor
        return (item.count > 0) & (run < end) & ((at(plan.runs, run)[0] + done) * TILE < limit)

    def step(cursor: tuple[Array, Array]) -> tuple[Array, Array, Any]:
        run, done = cursor
        first, count, slot, _ = at(plan.runs, run)
        words = at(at(plan.bits, slot).reshape(TILE, -1), item.position % TILE + rows)
        bits = words.repeat(32, axis=1) >> (columns % 32).astype(np.uint32)[None] & 1
        is_last = done + 1 >= count
        following = jnp.where(is_last, run + 1, run), jnp.where(is_last, 0, done + 1)
        return (first + done) * TILE + columns, (slot < 0) | (bits != 0), following

    return _Walk((begin, jnp.zeros_like(begin)), goes_on, step)


def _walk_lists(options: PagedOptions, lists: Array, item: Items, rows: Array) -> _Walk:
    width, keys = options.entry_width, lists.shape[1] * options.entry_width

    def step(done: Array) -> tuple[Array, Array, Any]:
        numbers = done + jnp.arange(min(TILE, keys), dtype=np.int32)
        entries = at(lists, item.block_row, numbers // width)
        positions = entries * width + numbers % width
        kept = (numbers < keys) & (entries >= 0) & (positions < options.listed_keys)
        return positions, jnp.tile(kept, (len(rows), 1)), done + TILE

    return _Walk(
        jnp.zeros_like(item.block_row), lambda done: (done < keys) & (item.length > 0), step
    )
