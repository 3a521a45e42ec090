"""Masks that look their answer up in the user's arrays, or ask the user's function."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from .._inputs import Shape, block_grid, concrete_array, refuse_additive, refuse_traced
from .._numpy import Flags, Ints, count_between, digest, expand_ranges
from ._arithmetic import judge_equal_labels
from ._boxes import TILE, Bits, Boxes, Verdict, pack_bits
from ._mask import Mask
from ._snapshot import snapshot


class ComparedByContent(Mask):
    def __init__(self, *content: Any) -> None:
        self._digest = digest(*content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)


class GlobalTokens(ComparedByContent):
    def __init__(self, positions: Ints, as_queries: bool = True, as_keys: bool = True) -> None:
        self._positions = np.unique(positions).astype(np.int64)
        self._queries, self._keys = (
            self._positions[: None if x else 0] for x in (as_queries, as_keys)
        )
        super().__init__(self._queries, self._keys)

    def __repr__(self) -> str:
        return f"global_tokens({np.array2string(self._positions, separator=', ', threshold=8)})"

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return np.isin(i, self._queries) | np.isin(j, self._keys)

    def _terms(self) -> list[Mask]:
        return [
            GlobalTokens(self._queries, as_keys=False),
            GlobalTokens(self._keys, as_queries=False),
        ]

    def _counts(self, boxes: Boxes) -> tuple[Ints, Ints]:
        rows = count_between(self._queries, boxes.top, boxes.bottom)
        return rows, count_between(self._keys, boxes.left, boxes.right)

    def _judge(self, boxes: Boxes) -> Verdict:
        rows, columns = self._counts(boxes)
        return Verdict(
            empty=rows + columns == 0,
            full=(rows > boxes.bottom - boxes.top) | (columns > boxes.right - boxes.left),
        )

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        rows, columns = self._counts(tiles)
        return np.where(rows, tiles.top, -1), np.where(columns, tiles.left, -1)


class Segments(ComparedByContent):
    def __init__(self, ids: Ints) -> None:
        # Labelled by first position, contiguous segments have rising labels whatever their ids.
        _, first_position, group = np.unique(ids, return_index=True, return_inverse=True)
        self._labels = first_position[group].astype(np.int32)
        self._ranges_by_side: dict[int, tuple[Ints, Ints]] = {}
        super().__init__(self._labels)

    def __repr__(self) -> str:
        return f"segments(<{len(self._labels)} ids>)"

    def _check_shape(self, shape: Shape) -> None:
        if len(self._labels) != max(shape):
            raise ValueError(
                f"masks.segments has {len(self._labels)} ids, but (queries, keys) is {shape}: "
                f"give it {max(shape)}"
            )

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return np.equal(self._labels[i], self._labels[j])

    def _label_range(self, first: Ints, side: int) -> tuple[Ints, Ints]:
        if side not in self._ranges_by_side:
            starts = np.arange(0, len(self._labels), side)
            self._ranges_by_side[side] = (
                np.minimum.reduceat(self._labels, starts),
                np.maximum.reduceat(self._labels, starts),
            )
        least, most = self._ranges_by_side[side]
        return least[first // side], most[first // side]

    def _judge(self, boxes: Boxes) -> Verdict:
        return judge_equal_labels(
            *self._label_range(boxes.top, boxes.side), *self._label_range(boxes.left, boxes.side)
        )

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        def along(first: Ints) -> Ints:
            least, most = self._label_range(first, TILE)
            return np.where(least == most, -1 - least, first)

        return along(tiles.top), along(tiles.left)


class Blocks(ComparedByContent):
    """A set of distinct blocks, held as coordinates so that its size follows the kept blocks."""

    def __init__(self, rows: Ints, columns: Ints, grid: Shape, block_size: Shape) -> None:
        self._numbers = np.sort(rows.astype(np.int64) * grid[1] + columns)
        self._grid, self._block_size = grid, block_size
        # A cell is the part of a block that lies in one tile.
        self._cell = min(block_size[0], TILE), min(block_size[1], TILE)
        super().__init__(self._numbers, grid, block_size)

    def __repr__(self) -> str:
        return f"blocks(<{len(self._numbers)} of {self._grid}>, {self._block_size})"

    def _check_shape(self, shape: Shape) -> None:
        needed = block_grid(shape, self._block_size)
        if needed != self._grid:
            covered = self._grid[0] * self._block_size[0], self._grid[1] * self._block_size[1]
            raise ValueError(
                f"a layout of {self._grid} blocks of {self._block_size} covers {covered}, but "
                f"(queries, keys) is {shape}, which takes a layout of {needed}"
            )

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        numbers = i // self._block_size[0] * self._grid[1] + j // self._block_size[1]
        return np.isin(numbers, self._numbers)

    @cached_property
    def _cells(self) -> tuple[Ints, Ints, Ints]:
        """Each kept cell's (tile code, top, left), sorted by code."""
        rows, columns = np.divmod(self._numbers, max(self._grid[1], 1))
        (height, width), (cell_height, cell_width) = self._block_size, self._cell
        down, across = np.mgrid[0:height:cell_height, 0:width:cell_width].reshape(2, -1)
        top = (rows[:, None] * height + down).ravel()
        left = (columns[:, None] * width + across).ravel()
        codes = _z_order(top // TILE, left // TILE)
        order = np.argsort(codes, kind="stable")
        return codes[order], top[order], left[order]

    def _cell_ranges(self, boxes: Boxes) -> tuple[Ints, Ints]:
        """Where each box's cells start in `_cells`, and how many it has."""
        codes, first_code = self._cells[0], _z_order(boxes.top // TILE, boxes.left // TILE)
        starts = np.searchsorted(codes, first_code)
        return starts, np.searchsorted(codes, first_code + (boxes.side // TILE) ** 2) - starts

    def _judge(self, boxes: Boxes) -> Verdict:
        _, counts = self._cell_ranges(boxes)
        capacity = boxes.side**2 // (self._cell[0] * self._cell[1])
        return Verdict(empty=counts == 0, full=counts == capacity)

    def _evaluate(self, tiles: Boxes) -> Bits:
        (_, top, left), (height, width) = self._cells, self._cell
        tile, cell = expand_ranges(*self._cell_ranges(tiles))
        kept = np.zeros((len(tiles), TILE // height, TILE // width), bool)
        kept[tile, top[cell] % TILE // height, left[cell] % TILE // width] = True
        return pack_bits(kept.repeat(width, axis=2)).repeat(height, axis=1)


def _z_order(rows: Ints, columns: Ints) -> Ints:
    """Interleaves the bits of two indices, which makes every aligned square a range of codes."""

    def spread(index: Ints) -> Ints:
        for shift in (16, 8, 4, 2, 1):
            every_other_group = (2**64 - 1) // (2**shift + 1)
            index = (index | index << shift) & every_other_group
        return index

    return spread(rows) << 1 | spread(columns)


class Dense(ComparedByContent):
    def __init__(self, kept: Flags) -> None:
        self._tiles = block_grid((kept.shape[0], kept.shape[1]), (TILE, TILE))
        self._bits = np.zeros((self._tiles[0] * TILE, self._tiles[1] * TILE // 8), np.uint8)
        packed = pack_bits(kept)
        self._bits[: packed.shape[0], : packed.shape[1]] = packed
        super().__init__(self._bits)

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return np.not_equal(self._bits[i, j // 8] >> j % 8 & 1, 0)

    def _evaluate(self, tiles: Boxes) -> Bits:
        by_tile = self._bits.reshape(self._tiles[0], TILE, self._tiles[1], TILE // 8)
        return by_tile[tiles.top // TILE, :, tiles.left // TILE]


class Function(Mask):
    def __init__(self, rule: Callable[[Any, Any], Any]) -> None:
        self._given = rule
        self._rule, self._key = snapshot(rule)

    def __repr__(self) -> str:
        return f"from_function({self._given!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a function by its name, which leads to the user's and not to the copy."""
        return Function, (self._given,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        # A rule written with jax.numpy must give values even while jit traces the caller.
        with jax.ensure_compile_time_eval():
            result = self._rule(i, j)
        name = "the result of masks.from_function's fn"
        refuse_traced(name, result, "give attention a bool array as mask=")
        kept = concrete_array(name, result)
        # Integers are exempt: far from the diagonal, a result such as j - i would look additive.
        if not np.issubdtype(kept.dtype, np.integer):
            refuse_additive(name, kept)
        shape = np.broadcast_shapes(i.shape, j.shape)
        try:
            return np.broadcast_to(kept.astype(bool, copy=False), shape)
        except ValueError:
            raise ValueError(
                f"masks.from_function's fn must work element by element: for positions of shapes "
                f"{i.shape} and {j.shape} it returned shape {kept.shape}"
            ) from None
