"""A pattern as a file's arrays: its stored entries in compressed rows, and nothing of its plan."""

from typing import Any

import numpy as np

from .._inputs import Shape, block_grid, is_block_size
from .._patterns.block import BlockPattern, from_stored
from .._patterns.csr import CSRPattern
from .._patterns.pattern import Pattern
from .._patterns.top_k import TopKPattern
from .._plans.rows import BlockBits, RowLists, entry_rows
from .._progress import announced
from ..masks._hints import read_hints
from .fields import Fields

KINDS = {"block": BlockPattern, "csr": CSRPattern, "top_k": TopKPattern}
# The memory that a hint's order takes for each token.
_BYTES_TO_REORDER = 16


def pattern_arrays(pattern: Pattern) -> dict[str, Any]:
    contents = pattern._contents
    stored, list_length = contents.stored, contents.list_length
    arrays = {
        "kind": next(name for name, kind in KINDS.items() if isinstance(pattern, kind)),
        "shape": np.array(pattern.batch_shape + stored.shape, np.int64),
        "block_size": np.array(stored.block, np.int64),
        "dynamic": pattern._is_dynamic,
        "unclear_axes": contents.unclear_axes,
        "groups": contents.groups,
        "hints": contents.hints,
        "list_length": None if list_length is None else np.int64(list_length),
        "indptr": stored.by_query.offsets,
        "indices": stored.by_query.indices,
        "places": stored.by_query.places,
    }
    if stored.bits is not None:
        masks = np.ascontiguousarray(stored.bits.table).view(np.uint8)
        arrays |= {
            "mask_numbers": stored.bits.slots,
            "masks": masks[..., : _bytes_of(stored.block)],
        }
    return {name: x for name, x in arrays.items() if x is not None}


@announced("planning a pattern from a file")
def pattern_from(fields: Fields) -> Pattern:
    *leading, queries, keys = fields.sizes("shape")
    kind, batch, shape = fields.text("kind"), tuple(leading), (queries, keys)
    height, width = map(int, fields.array("block_size", np.int64, (2,)))
    is_block = is_block_size(height, width)
    fields.require(is_block if kind == "block" else height == width == 1, "its block_size is wrong")
    block, grid = (height, width), block_grid(shape, (height, width))
    lists, dynamic = _lists(fields, batch, grid), bool(fields.array("dynamic", bool, ()))
    unclear = bool(fields.array("unclear_axes", bool, ())) if "unclear_axes" in fields else dynamic
    if kind == "csr":
        return object.__new__(CSRPattern)._store_lists(lists, shape, dynamic, unclear)

    fields.require(lists.places is None, "it has places")
    if kind == "top_k" or "list_length" in fields:
        indices = _as_lists(fields, lists, fields.number("list_length"))
        if kind == "top_k":
            return TopKPattern(indices, keys, groups=_groups(fields, indices), dynamic=dynamic)
        return BlockPattern.from_indices(indices, block, shape, dynamic=dynamic)
    if dynamic:
        indices = _as_lists(fields, lists, grid[1])
        fields.require(
            (indices < 0) | (indices == np.arange(grid[1])), "its blocks are out of order"
        )
    else:
        _require_row_major(fields, lists, grid)
    hints = read_hints(fields.text("hints")) if "hints" in fields else []
    fields.claim("reordering", _BYTES_TO_REORDER * len(hints) * (queries + keys))
    return from_stored(lists, _bits(fields, lists, block), block, shape, dynamic, unclear, hints)


def _lists(fields: Fields, batch: tuple[int, ...], grid: Shape) -> RowLists:
    offsets = fields.array("indptr", np.int32, (*batch, grid[0] + 1))
    indices = fields.array("indices", np.int32, (*batch, None))
    count = indices.shape[-1]
    fields.require(np.diff(offsets, prepend=0, append=count) >= 0, "its indptr falls")
    fields.require((indices >= -1) & (indices < grid[1]), "its indices are out of range")
    if "places" not in fields:
        return RowLists(offsets, indices)
    places = fields.array("places", np.int32, indices.shape)
    fields.require(np.sort(places) == np.arange(count), "its places repeat")
    return RowLists(offsets, indices, places)


def _as_lists(fields: Fields, lists: RowLists, length: int) -> np.ndarray:
    rows = lists.offsets.shape[-1] - 1
    is_even = (np.diff(lists.offsets) == length).all() and lists.indices.shape[-1] == rows * length
    fields.require(is_even and length >= 0, f"its lists are not all {length} long")
    return lists.indices.reshape(*lists.indices.shape[:-1], rows, length)


def _groups(fields: Fields, lists: np.ndarray) -> np.ndarray | None:
    if "groups" not in fields:
        return None
    groups = fields.array("groups", np.int32, (*lists.shape[:-2], None))
    fields.require((groups >= -1) & (groups < lists.shape[-2]), "its groups are out of range")
    return groups


def _require_row_major(fields: Fields, lists: RowLists, grid: Shape) -> None:
    block_rows = entry_rows(lists)
    is_stored = np.arange(block_rows.shape[-1]) < lists.offsets[..., -1:]
    numbers = block_rows.astype(np.int64) * grid[1] + lists.indices
    fields.require((block_rows >= 0) == is_stored, "its blocks have gaps")
    fields.require((np.diff(numbers) > 0) | ~is_stored[..., 1:], "its blocks are out of order")


def _bytes_of(block: Shape) -> int:
    return -(-block[0] * block[1] // 8)


def _bits(fields: Fields, lists: RowLists, block: Shape) -> BlockBits | None:
    if "masks" not in fields:
        return None
    masks = fields.array("masks", np.uint8, (*lists.indices.shape[:-1], None, _bytes_of(block)))
    numbers = fields.array("mask_numbers", np.int32, lists.indices.shape)
    fields.require(
        (numbers >= -1) & (numbers < masks.shape[-2]), "its mask_numbers are out of range"
    )
    padded = np.pad(masks, [(0, 0)] * (masks.ndim - 1) + [(0, -masks.shape[-1] % 4)])
    return BlockBits(numbers, np.ascontiguousarray(padded).view("<u4"))
