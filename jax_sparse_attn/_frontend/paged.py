"""Attention over a cache in pages, for serving."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from .._backends.operands import Inputs
from .._backends.paged_operands import PagedOptions, Paging, Queries, Runs
from .._patterns.pattern import Pattern
from .._plans.arrays import count_up_to
from .._plans.engines import cached_tiles
from .._primitives.explicit_mesh import replicated
from .._primitives.paged import attend_to_pages
from ..masks import Mask
from .attention import checked_call, compiled_for
from .keywords import Sizes
from .paged_arguments import Cache, Lists, checked_cache, checked_lengths, checked_pattern
from .problem import Problem, take_out_scale


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    pattern: Mask | Pattern | None = None,
    *,
    query_lengths: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    is_causal: bool = True,
    value_size: int | None = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    precision: PrecisionLike = None,
    backend: str | None = None,
) -> Any:
    """`attention` of each sequence's last positions, over keys and values that lie in pages.

    Key j of sequence b is `key_pages[page_table[b, j // page_size], j % page_size]`. Nothing past a
    length, or in a page that is not listed, reaches a result, even NaN. Tables and lengths may
    change without a recompile. It has no derivative. The keywords that are not listed here are as
    in `attention`; in a function, `b` is the sequence.

    Args:
      query: `[B, T, N, D]`, the last T positions of each sequence. With `query_lengths`,
        `[tokens, N, D]`: each sequence's last positions, back to back, and then padding.
      key_pages: `[pages, page_size, K, D]`, in the query's dtype, float8_e4m3fn or int8.
      value_pages: `[pages, page_size, K, Dv]`, in one of those dtypes. None with `value_size`.
      page_table: ints `[B, n]`. Sequences may share pages. An entry out of range, such as -1, is an
        evicted page, whose keys are dropped.
      lengths: ints `[B]`, which count the new tokens too.
      pattern: a mask over positions; or a `TopKPattern` or `from_indices` pattern, with a row for
        each query as it is given. Only pages that hold kept keys are read.
      query_lengths: ints `[B]`, for a ragged batch.
      key_scale: multiplies the keys, and with `value_size` the values. It broadcasts to
        `[pages, page_size, K]`.
      value_scale: multiplies the values, and broadcasts as `key_scale` does.

    Returns:
      `out`, of the query's shape but for Dv; or with `return_lse`, `(out, lse)`. Padding, and a
      position below 0, give 0 and an lse of -inf.
    """
    query, cache = checked_cache(
        query, key_pages, value_pages, page_table, key_scale, value_scale, query_lengths is not None
    )
    lists = checked_pattern(pattern, query.shape, cache)
    counts = checked_lengths(lengths, query_lengths, len(cache.page_table))
    queries = _locate(*counts, query.shape[:-2], cache.room)
    flat = query if query_lengths is not None else jax.lax.collapse(query, 0, 2)
    # The keywords are checked as for one sequence of all the queries, on a single key.
    stand_ins = (x if x is None else np.zeros((1, *x.shape[2:]), query.dtype) for x in cache[:2])
    checked = checked_call(
        flat,
        *stand_ins,
        value_size=value_size,
        scale=scale,
        is_causal=is_causal,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        return_lse=return_lse,
        precision=precision,
        backend=backend,
    )
    by_token = {
        name: _by_token(getattr(checked, name), queries) for name in ("score_mod", "mask_mod")
    }
    problem = Problem.of(checked._replace(**by_token))
    attend = compiled_for(pattern, _attend, static_argnums=0)
    return attend(query.shape[:-2], problem, cache, queries, lists)


class _Located(NamedTuple):
    """For each query: the first three fields of `Queries`, as vectors."""

    sequence: jax.Array
    position: jax.Array
    length: jax.Array


@partial(jax.jit, static_argnums=(2, 3))
def _locate(
    lengths: jax.Array, counts: jax.Array | None, shape: tuple[int, ...], room: int
) -> _Located:
    """Even for invalid lengths, `sequence` never falls, and positions rise by one within each."""
    tokens, sequences = int(np.prod(shape)), len(lengths)
    counts = jnp.full(sequences, shape[-1], np.int32) if counts is None else counts.clip(0, tokens)
    # The sum can wrap around only after it has passed the last token, so cummax hides that.
    ends = jax.lax.cummax(replicated(counts).cumsum(dtype=np.int32))
    sequence = count_up_to(ends, tokens)
    length, end = (
        jnp.append(x, np.int32(0))[sequence] for x in (replicated(lengths).clip(0, room), ends)
    )
    position = length - (end - jnp.arange(tokens, dtype=np.int32))
    return _Located(
        jnp.minimum(sequence, sequences - 1), position, jnp.where(position < 0, 0, length)
    )


def _by_token(function: Callable[..., Any] | None, queries: _Located) -> Any:
    """Adapts a user's function to the program, which numbers all sequences' queries together.

    That way no table needs an axis for the sequences.
    """

    def with_own_numbers(*scalars: Any) -> Any:
        assert function is not None
        *score, _, head, token, key = scalars
        return function(*score, queries.sequence[token], head, queries.position[token], key)

    return function and with_own_numbers


def _attend(
    mask: Mask,
    shape: tuple[int, ...],
    problem: Problem,
    cache: Cache,
    located: _Located,
    lists: Lists | None,
) -> Any:
    given = problem.keywords
    query, scale, factor = take_out_scale(problem.query, given.scale)
    (tokens, heads, _), cache = query.shape, cache.with_a_page()
    token, sizes = jnp.arange(tokens, dtype=np.int32), Sizes((), heads, tokens, cache.room)
    offsets = (located.position - token)[None, :, None]
    program, tables = problem.scoring.program(problem.options, given, sizes, factor, offsets, None)
    options = replace(
        PagedOptions(**vars(problem.options)),
        program=program,
        is_causal=problem.causal_in_plan,
        page_size=cache.key.shape[1],
        most_queries=max(shape[-1], 1),
    )
    if lists is None:
        (options, pattern), row = _runs_of(mask, options, cache.room), located.position
    else:
        (options, pattern), row = _lists_of(lists, options), token % options.most_queries

    key, value = (
        jax.lax.collapse(x, 0, 2)
        for x in (cache.key, cache.key if cache.value is None else cache.value)
    )
    queries = Queries(*(x[None, None] for x in (*located, row)))
    paging = Paging(
        replicated(cache.page_table)[None], queries, pattern, scale, cache.scales_by_slot()
    )
    outputs = attend_to_pages(options, Inputs(query, key, value, tables, given.sinks), paging)
    out = outputs.out.reshape(*shape, *outputs.out.shape[1:])
    if not problem.return_lse:
        return out
    return out, jnp.where(located.length[:, None] > 0, outputs.lse, -np.inf).reshape(*shape, heads)


def _runs_of(mask: Mask, options: PagedOptions, room: int) -> tuple[PagedOptions, Any]:
    plan = cached_tiles(mask, (room, room)).with_rank(2).tiles
    assert plan is not None
    _, offsets, runs, bits = (x.swapaxes(0, 1) for x in plan.by_query)
    heads, sequences, bounds = offsets.shape
    before = np.arange(sequences, dtype=np.int32)[:, None]
    runs = runs.copy()
    runs[..., 2] += (runs[..., 2] >= 0) * before * bits.shape[2]
    joined = Runs(
        (offsets + before * runs.shape[2]).reshape(heads, 1, -1),
        runs.reshape(heads, -1, 4),
        bits.reshape(heads, sequences * bits.shape[2], -1),
    )
    return replace(options, block_rows_per_sequence=bounds * (sequences > 1)), joined


def _lists_of(lists: Lists, options: PagedOptions) -> tuple[PagedOptions, jax.Array]:
    sequences, heads, block_rows, length = lists.indices.shape
    joined = lists.indices.swapaxes(0, 1).reshape(heads, sequences * block_rows, length)
    options = replace(
        options,
        block_row_height=lists.block[0],
        block_rows_per_sequence=block_rows * (sequences > 1),
        entry_width=lists.block[1],
        listed_keys=lists.keys,
    )
    return options, joined if length else jnp.full((*joined.shape[:2], 1), -1, np.int32)
