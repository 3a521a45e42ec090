"""Which kernels run a call, and on what plan. `route` decides, and everything else follows it.

It reads neither the masking nor the score program, so those keywords never change the answer.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._inputs import Shape
from .._plans.fill import Fill
from .._plans.rows import RowPlan
from .._plans.shortcuts import WORTHWHILE
from .._plans.small_blocks import SmallBlocks, pair_cost
from .._plans.subplans import Subplan
from ..masks._boxes import TILE
from . import kernel_families, list_scratch
from .call import LATENT_HEAD_SIZE, ROW_MULTIPLE, Call, Direction
from .kernel_families import Kernels, padded_head_size
from .operands import Inputs
from .paged_operands import PagedOptions
from .split_scratch import BLOCK_ROWS, split_scratch

# About two work items for each multiprocessor of a large GPU.
_ENOUGH_WORK_ITEMS = 256
# Split-K takes two more launches. To repay them, a block row needs as many tiles as the call has
# work items, within these bounds.
_TILES_TO_SPLIT = 16, 64
# It is slower for each pair, so it needs this few work items: in 16 bits, and in wider types.
_FEW_WORK_ITEMS = {True: 64, False: 16}
# As in cuda/gathered/decode.cuh.
_ROWS_IN_DECODING, _WIDEST_IN_DECODING = 16, 128
# A block row is split once it is this fraction of a call's work: about twice a multiprocessor's.
_LARGEST_BLOCK_ROW = 1 / 80
# A gathered list is one thread block's work, so none may be longer than both this many tokens and
# this fraction of the call's.
_SHORT_LIST, _LARGEST_LIST = 4096, 1 / 256
# With fewer rows to a list, the row kernels are as quick as the gathering ones.
_FEWEST_ROWS_GATHERED = 8
# Gathering a query for a block of keys, and merging its result, costs this many pairs on tiles.
_COST_OF_AN_ENTRY = 400
# A pass by key over narrower blocks would leave most of each product empty.
_NARROWEST_BY_KEY = 8
# Workspace::kNumbersPerQuery in cuda/workspace.h.
_NUMBERS_PER_QUERY = 5


@dataclass(frozen=True)
class Route:
    call: Call
    way: str
    kernels: Kernels
    # Lowering does not know the GPU. The handler takes these in place of `kernels` on Hopper.
    hopper_kernels: Kernels
    # On tiles: custom calls that run in turn, each merging its results with the earlier ones. With
    # none, it is one call on the pattern's own tiles.
    subplans: tuple[Subplan, ...] = ()
    blocks: SmallBlocks | None = None  # the lists that the row or gathering kernels walk
    chunks: Shape = (0, 0)  # at how many points a head's lists may be split, by query and by key
    packs_heads: bool = False  # GQA packing: a group's heads become further rows of one tile
    splits_keys: bool = False  # split-K: see cuda/gathered/split_keys.cuh
    group_splits: int = 1  # of each key head's query heads, whose gradients XLA then adds up
    corrects_delta: bool = False  # see compiled/delta.py
    # These kernels round logits otherwise than the forward pass's, so they first repeat that pass.
    renews: bool = False
    scratch: int = 0  # in elements of the accumulators' dtype
    whole_scratch: int = 0  # further scratch, which each device needs whole

    @property
    def is_compiled(self) -> bool:
        return self.kernels.by_query != "plain XLA"

    @property
    def is_prebuilt(self) -> bool:
        """Whether its kernels exist without NVRTC, if there is no score program."""
        call = self.call
        is_built = call.direction in ("forward", "backward") or self.kernels.by_query == "mma"
        return call.platform != "cuda" or (is_built and not call.options.has_edges)

    @property
    def rounds_weights(self) -> bool:
        """Whether tile kernels round the weights, and their derivatives, for the tensor cores."""
        is_narrow = self.call.dtype.itemsize == 2 or self.call.uses_tf32
        return self.call.platform == "cuda" and self.blocks is None and is_narrow

    @property
    def shares_delta(self) -> bool:
        """Whether XLA makes delta once, for several kernels or for the sinks' gradient too."""
        call, has_sinks = self.call, any(x is not None for x in self.call.options.wanted[-1:])
        prepares = call.platform == "cuda" and self.blocks is None and call.direction == "backward"
        is_shared = self.corrects_delta or len(self.subplans) > 1 or has_sinks
        return prepares and is_shared and self.kernels.by_query != "short"

    def for_pass(self, direction: Direction) -> "Route":
        """The same way and kernels, for a route that `renews`."""
        return replace(self, call=replace(self.call, direction=direction), renews=False)

    @property
    def key_gradient_dtype(self) -> np.dtype[Any]:
        """A split of a group could overflow float16 where the whole group's sum does not."""
        is_wide = self.call.dtype == np.float16 and self.group_splits > 1
        return np.dtype(np.float32) if is_wide else self.call.dtype

    @property
    def value_width(self) -> int:
        """The value's head size, as padded for the kernels."""
        return self.call.value_width + -self.call.value_width % self.call.row_multiple

    @property
    def gathers(self) -> bool:
        return self.way.startswith("gathered")

    @property
    def gathers_queries(self) -> bool:
        return self.way == "gathered queries"

    @property
    def knows_places(self) -> bool:
        """Whether the kernels walk the pattern's value layout, and tell a program their place."""
        return self.way == "rows" or (self.gathers and _has_thin_entries(self.call))

    @property
    def is_by_row(self) -> bool:
        """Whether a few queries take their rows of the pattern as a bit matrix, not as tiles."""
        is_few = self.call.has_offset and self.call.queries <= TILE
        return self.packs_heads or (is_few and not self.subplans and self.blocks is None)


def route(call: Call) -> Route:
    """The first way that suits the call, of: plain XLA, gathering, reordered tiles, rows, tiles."""
    if call.platform is None:
        return _in_plain_xla(call)
    shortcuts, blocks = call.plan.shortcuts, _blocks_to_gather(call)
    if blocks is None and _is_worth_reordering(call):
        found = _on_tiles(
            call,
            "reordered tiles",
            tuple(_with_long_rows_split(call, x) for x in shortcuts.subplans),
        )
    elif blocks is not None:
        found = _gathering(call, blocks)
    elif not runs_on_tiles(call):
        assert call.plan.rows is not None
        name = "rows" if call.platform == "cuda" else call.options.cpu_kernels
        rows = Kernels(name, name)
        found = _on_lists(call, "rows", rows, rows, SmallBlocks(call.plan.rows))
    elif shortcuts.split and _has_long_row(call, shortcuts.split.fractions):
        found = _on_tiles(call, "tiles with long rows split", (shortcuts.split.subplan,))
    else:
        found = _on_tiles(call, "tiles", ())
    found = replace(found, corrects_delta=_corrects_delta(found), renews=_renews(found))
    # Repeating the forward pass, and taking a row's mean out of a table's tangent, both need all of
    # the row's keys.
    needs_all = found.renews or (found.rounds_weights and call.moves_tables)
    if call.direction == "tangent" and call.options.is_partial and needs_all:
        return _in_plain_xla(call)
    return found


def paged_route(options: PagedOptions, inputs: Inputs, rows: int) -> tuple[Kernels, Kernels] | None:
    """The kernels of `paged_attention` on any GPU and on Hopper, or None for plain XLA.

    `rows` is the most that share their keys. Pages are read where they lie, and never padded.
    """
    widths = inputs.key.shape[-1], options.value_width(inputs), inputs.value.shape[-1]
    if any(x % ROW_MULTIPLE for x in widths):
        return None
    kernels = kernel_families.on_split_keys(options, inputs.query.dtype, *widths[:2])
    has_bytes = inputs.key.dtype == inputs.value.dtype and inputs.key.dtype.itemsize == 1
    fits = rows <= _ROWS_IN_DECODING and all(
        x % 16 == 0 and x <= _WIDEST_IN_DECODING for x in widths
    )
    if has_bytes and fits and inputs.query.dtype.itemsize == 2:
        return (kernels[0]._replace(by_query="decoding"),) * 2
    return kernels


def _in_plain_xla(call: Call) -> Route:
    plain, on_tiles = Kernels("plain XLA", "plain XLA"), runs_on_tiles(replace(call, platform=None))
    return Route(call, "tiles" if on_tiles else "rows", plain, plain)


def runs_on_tiles(call: Call) -> bool:
    """Whether the pattern's own tiles beat its rows."""
    plan = call.plan
    if call.platform is None and (plan.rows_mask_tiles or call.has_sparse_bias):
        return False
    if plan.fill is None:
        return plan.tiles is not None
    # Decoding is bound by memory, and tiles load a key once for its whole group.
    decodes = call.platform == "cuda" and call.dtype.itemsize == 2 and _is_decoding(call)
    return (decodes and plan.fill.of_keys >= 0.5) or _suits_tiles(call, plan.fill)


def _is_decoding(call: Call) -> bool:
    return call.queries * call.group <= TILE


def _packs_heads(call: Call) -> bool:
    return call.group > 1 and _is_decoding(call) and call.key_repeats == 1


def _suits_tiles(call: Call, fill: Fill) -> bool:
    return fill.suits_tiles(call.platform, call.dtype, call.head_size)


def _renews(found: Route) -> bool:
    call = found.call
    if call.platform != "cuda" or call.direction in ("forward", "backward"):
        return False
    forward = route(replace(call, direction="forward"))
    if found.blocks is not None:
        return forward.gathers
    return (forward.hopper_kernels.by_query, found.hopper_kernels.by_query) == (
        "general_wgmma",
        "general",
    )


def _is_worth_reordering(call: Call) -> bool:
    """Subplans cover all rows of the pattern, however few of them an offset's queries reach."""
    plan, shortcuts, reached = call.plan, call.plan.shortcuts, 1.0
    if shortcuts.subplans and call.has_offset:
        reached = min(call.queries / plan.padded_rows, 1)
    fill = Fill(shortcuts.subplans_fill * reached, shortcuts.subplans_fill_on_cpu * reached)
    return shortcuts.subplans_cost <= WORTHWHILE * reached and _suits_tiles(call, fill)


def _has_long_row(call: Call, fractions: tuple[float, float]) -> bool:
    """Whether a block row is too much of a GPU's work. `fractions` are by query and by key."""
    fraction = fractions[call.makes_gradients] / call.for_each_device(call.heads)
    return call.platform == "cuda" and not call.has_offset and fraction >= _LARGEST_BLOCK_ROW


def _with_long_rows_split(call: Call, subplan: Subplan) -> Subplan:
    return (
        subplan.split.subplan
        if subplan.split and _has_long_row(call, subplan.split.fractions)
        else subplan
    )


def _on_tiles(call: Call, way: str, subplans: tuple[Subplan, ...]) -> Route:
    short = None if subplans else kernel_families.for_short_sequences(call)
    if short and (call.makes_gradients or not _packs_heads(call)):
        splits = call.group // call.key_repeats if call.makes_gradients else 1
        return Route(call, way, short, short, group_splits=splits)
    found = Route(call, way, *kernel_families.on_tiles(call), subplans)
    block_rows = [x.tiles.block_rows for x in subplans] or [
        (-(-call.queries // TILE), -(-call.keys // TILE))
    ]
    if call.direction == "forward":
        return _forward_on_tiles(found, block_rows[0][0])
    if call.direction == "tangent" or call.platform != "cuda":
        return found

    # A thread block adds up the query heads that share its keys, unless that leaves the GPU short
    # of work.
    key_heads = call.key_heads * call.key_repeats
    work_items = call.for_each_device(key_heads) * min(keys for _, keys in block_rows)
    divisors = [n for n in range(1, call.heads + 1) if call.heads // key_heads % n == 0]
    splits = next((n for n in divisors if n * work_items >= _ENOUGH_WORK_ITEMS), divisors[-1])
    if call.direction == "second_order":
        return replace(found, group_splits=splits)
    # An offset's queries may straddle one more block row.
    places = TILE * max(
        -(-call.queries // TILE) + call.has_offset, *(rows for rows, _ in block_rows)
    )
    sums_queries = found.hopper_kernels.by_query == "wgmma" and not call.options.reproducible
    numbers = _NUMBERS_PER_QUERY + sums_queries * found.hopper_kernels.head_size
    return replace(
        found, group_splits=splits, scratch=call.examples * call.heads * places * numbers
    )


def _forward_on_tiles(found: Route, block_rows: int) -> Route:
    """Adds GQA packing and split-K."""
    call = found.call
    if found.subplans:
        return found
    packs = _packs_heads(call)
    found = replace(found, packs_heads=packs)
    if call.platform != "cuda" or call.options.is_differentiated:
        return found
    tiles, plan = -(-call.keys // TILE), call.plan.tiles
    tiles = tiles if plan is None else min(tiles, plan.longest)
    heads, rows = call.key_heads if packs else call.heads, call.queries * call.group
    work_items = call.for_each_device(heads) * block_rows
    is_few = work_items <= _FEW_WORK_ITEMS[call.dtype.itemsize == 2]
    # Decoding is bound by memory, and needs splits wherever the caches' lengths differ.
    suits = tiles >= np.clip(work_items, *_TILES_TO_SPLIT) and (is_few or rows <= BLOCK_ROWS)
    if not (suits or call.is_latent):
        return found
    # A unit has over half a block's rows, but for a head's last. An offset adds places.
    places = call.queries * call.heads // heads + 2 * TILE * call.has_offset
    scratch, whole = split_scratch(
        call.examples * heads * (2 * places // BLOCK_ROWS + 1),
        call.examples * call.heads * call.queries,
        rows,
        2 * tiles,  # `longest` is rounded down to a power of two
        found.value_width,
        call.dtype,
    )
    kernels = kernel_families.on_split_keys(call.options, call.dtype, call.width, call.value_width)
    return replace(
        Route(call, found.way, *kernels),
        packs_heads=packs,
        splits_keys=True,
        scratch=scratch,
        whole_scratch=whole,
    )


def _blocks_to_gather(call: Call) -> SmallBlocks | None:
    """The lists of small blocks to run on tensor cores, or None if gathering does not suit."""
    plan, is_backward = call.plan, call.direction == "backward"
    has_kernels = call.direction in ("forward", "backward") and not call.options.has_edges
    if not (has_kernels and (call.fits_tensor_cores or call.is_latent)):
        return None
    # The latent kernels have no backward pass but by atomics.
    if call.is_latent and call.options.reproducible and call.options.is_differentiated:
        return None
    on_tiles, fill = runs_on_tiles(call), plan.fill.of_tiles if plan.fill else None
    # The planner weighed its subplans against blocks, not knowing how many heads share a list.
    if reorders := _is_worth_reordering(call):
        if plan.rows is None or plan.rows.block != (1, 1):
            return None
        on_tiles, fill = True, plan.shortcuts.subplans_fill
    # Decoding on tiles splits the keys, and an offset's queries find their own block rows.
    if call.has_offset or (on_tiles and _is_decoding(call)):
        return None
    blocks = None if reorders or _has_thin_entries(call) else plan.shortcuts.blocks
    together = call.heads_together
    if blocks is None:
        if plan.rows is None:
            return None
        if _gathers_queries(call, plan.rows):
            cost = pair_cost(TILE) + _COST_OF_AN_ENTRY / plan.rows.block[1]
        elif plan.rows.block[0] * together >= _FEWEST_ROWS_GATHERED:
            cost = pair_cost(plan.rows.block[0] * together)
        else:
            return None
        cost = 0.4 * cost + 0.6 * pair_cost(plan.rows.block[1]) if is_backward else cost
        is_worthwhile = fill is not None and cost * fill <= WORTHWHILE
        if on_tiles and not (is_worthwhile or call.is_latent):
            return None
        blocks = SmallBlocks(plan.rows)

    # Derivatives need large logits rounded as the forward pass had them, and the row kernels round
    # differently. For single keys they recompute the statistics, which takes all of a row's keys.
    rows: RowPlan = blocks.rows
    if call.options.is_partial and rows.block[1] == 1 and not _scatters(call, rows):
        return None
    if call.options.is_differentiated and not (is_backward or on_tiles):
        return _blocks_to_gather(replace(call, direction="backward"))
    pairs = call.for_each_device(call.heads) * rows.num_entries * math.prod(rows.block)
    limit = max(pairs / min(rows.block[0] * together, 64) * _LARGEST_LIST, _SHORT_LIST)
    return blocks if rows.longest[0] <= limit or _gathers_queries(call, rows) else None


def _gathers_queries(call: Call, rows: RowPlan) -> bool:
    """Whether one query's heads cannot fill a product, but the queries that chose a block can."""
    (height, width), together = rows.block, call.heads_together
    rows_per_block = together * rows.num_entries * width / call.keys
    is_suited = height == 1 and rows.by_query.places is None and not call.is_latent
    return is_suited and together < _FEWEST_ROWS_GATHERED and min(width, rows_per_block) >= 32


def _has_thin_entries(call: Call) -> bool:
    """Whether a sparse bias's blocks have a side of 1: too many for a dense table of places."""
    return call.has_sparse_bias and call.plan.rows is not None and min(call.plan.rows.block) == 1


def _scatters(call: Call, rows: RowPlan) -> bool:
    return rows.block[1] < _NARROWEST_BY_KEY and not call.options.reproducible


def _gathering(call: Call, blocks: SmallBlocks) -> Route:
    if call.is_latent:
        latent = Kernels("latent", "atomics", LATENT_HEAD_SIZE)
        return _on_lists(call, "gathered blocks", Kernels("rows", "rows"), latent, blocks)
    size, (height, width) = padded_head_size(call.head_size, smallest=64), blocks.rows.block
    by_entry = _gathers_queries(call, blocks.rows)

    def for_rows(rows: int, has_wgmma: bool) -> str:
        # One key would fill one row of a product.
        if rows == 1:
            return "rows"
        if rows > 32 and has_wgmma:
            return "wgmma"
        return "mma16" if rows <= 16 or size == 256 else "mma32"

    portable, hopper = (
        Kernels(
            ("wgmma" if x else "mma32") if by_entry else for_rows(height * call.heads_together, x),
            "atomics" if _scatters(call, blocks.rows) else for_rows(width, x),
            size,
        )
        for x in (False, call.options.cuda_kernels != "mma")
    )
    if not by_entry:
        return _on_lists(call, "gathered blocks", portable, hopper, blocks)
    found = _on_lists(call, "gathered queries", portable, hopper, blocks)
    return replace(found, whole_scratch=list_scratch.entry_results(call, blocks.rows))


def _on_lists(
    call: Call, way: str, portable: Kernels, hopper: Kernels, blocks: SmallBlocks
) -> Route:
    if call.options.only_tables and call.platform == "cuda":
        portable, hopper = (x._replace(by_key="none") for x in (portable, hopper))
    by_key = hopper.by_key if call.makes_gradients and call.platform == "cuda" else "none"
    chunks, scratch = list_scratch.on_rows(
        call,
        blocks.rows,
        portable.by_query == "rows",
        by_key != "none" and portable.by_key == "rows",
    )
    if by_key == "atomics":
        scratch = max(scratch, list_scratch.key_sums(call))
    elif by_key not in ("rows", "none"):
        chunks, scratch = list_scratch.gathered_by_key(call, blocks.rows, hopper.head_size)
    return Route(call, way, portable, hopper, blocks=blocks, chunks=chunks, scratch=scratch)


def _corrects_delta(found: Route) -> bool:
    """On a GPU it helps only tables: query and key gradients are rounded as coarsely anyway."""
    call = found.call
    if call.direction != "backward" or call.options.is_partial or call.options.only_tables:
        return False
    if call.platform != "cuda":
        return call.dtype.itemsize == 2
    if found.kernels.by_query == "short":  # It takes delta from the weights.
        return False
    return call.moves_tables and (call.dtype.itemsize == 2 or found.rounds_weights)
