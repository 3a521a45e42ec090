"""The Mask type and its algebra."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import jax
import numpy as np
from numpy.typing import NDArray

from .._inputs import Shape, matrix_shape
from .._numpy import Flags, Ints, group_equal
from ._boxes import TILE, Bits, Boxes, Layout, TileBits, Verdict, pack_bits

# Bounds the temporaries of a rule that is evaluated pair by pair.
_TILES_PER_STEP = 64
# Each term of a union is planned on its own, so their number is limited.
MOST_TERMS = 6
# Masks are walked by recursion, within Python's limit on it, and a rule is visited at each mention.
_MOST_LEVELS, _MOST_RULES = 128, 2**16


class Mask(ABC):
    """A rule that says whether query position i may attend to key position j.

    Masks have no shape, are hashable, and are joined with `&`, `|` and `~`. Make them with the
    functions of `jax_sparse_attn.masks`.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __and__(self, other: "Mask") -> "Mask":
        return _within_limits(intersect(self, other))

    def __or__(self, other: "Mask") -> "Mask":
        if hasattr(other, "_as_union"):  # A pattern, which makes the union.
            return NotImplemented
        return _within_limits(unite(self, other))

    def __invert__(self) -> "Mask":
        inverted = [
            x.inner if isinstance(x, Complement) else Complement(x) for x in self._matrices()
        ]
        return _within_limits(stack(inverted, self._batch_shape))

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError("a Mask has no truth value: write &, | and ~ for and, or and not")

    def to_dense(self, shape: Shape) -> NDArray[np.bool_]:
        """The kept pairs of `shape = (T, S)` as a bool array `[..., T, S]`."""
        shape = matrix_shape(shape)
        self._check_shape(shape)
        dense = np.zeros(self._batch_shape + shape, bool)
        rows = max(1, _TILES_PER_STEP * TILE**2 // max(1, shape[1]))
        for matrix, target in zip(self._matrices(), np.ndindex(self._batch_shape), strict=True):
            for top in range(0, shape[0] if shape[1] else 0, rows):
                i = np.arange(top, min(top + rows, shape[0]))[:, None]
                dense[target][top : top + rows] = matrix._keeps(i, np.arange(shape[1])[None])
        return dense

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return ()

    def _matrices(self) -> list["Mask"]:
        """One unbatched mask for each index of `_batch_shape`, in row-major order."""
        return [self]

    def _check_shape(self, shape: Shape) -> None:  # noqa: B027 (most masks fit any shape)
        """Raises if the mask holds data for another shape."""

    # The methods below are asked of unbatched masks only.

    @property
    def _extent(self) -> tuple[int, int]:
        """How many levels of operators the mask has, and how many rules they join."""
        return 0, 1

    @abstractmethod
    def _keeps(self, i: Ints, j: Ints) -> Flags:
        """The rule itself, on broadcast arrays of in-range positions."""

    def _judge(self, boxes: Boxes) -> Verdict:
        """Which boxes are certainly empty, full or periodic. By default nothing is known."""
        unknown = np.zeros(len(boxes), bool)
        return Verdict(empty=unknown, full=unknown)

    def _signature(self, tiles: Boxes) -> tuple[Ints, ...]:
        """Numbers that two tiles share only if they keep the same pairs."""
        return tiles.top, tiles.left

    def _terms(self) -> list["Mask"]:
        """Masks whose union is this one, and that may each want their own order of tokens."""
        return [self]

    def _layout(self, shape: Shape) -> Layout | None:
        """Orders of the tokens in which the mask touches fewer tiles, if it knows any."""
        return None

    def _evaluate(self, tiles: Boxes) -> Bits:
        return pack_bits(np.broadcast_to(self._keeps(*tiles.positions()), (len(tiles), TILE, TILE)))

    def _tile_bits(self, tiles: Boxes) -> TileBits:
        """The pairs that each tile keeps. Only one tile of each signature is evaluated."""
        verdict = self._judge(tiles)
        undecided = ~(verdict.empty | verdict.full)
        rest = tiles[undecided]
        examples, group = group_equal(
            rest.bottom - rest.top, rest.right - rest.left, *self._signature(rest)
        )
        slots = verdict.full.astype(np.int64)
        slots[undecided] = 2 + group
        table = np.empty((2 + len(examples), TILE, TILE // 8), np.uint8)
        table[0], table[1] = 0, 0xFF
        for start in range(0, len(examples), _TILES_PER_STEP):
            step = examples[start : start + _TILES_PER_STEP]
            table[2 + start : 2 + start + len(step)] = self._evaluate(rest[step])
        return TileBits(slots, table)


@dataclass(frozen=True)
class Stack(Mask):
    """Unbatched masks laid out along leading axes."""

    members: tuple[Mask, ...]
    layout: tuple[int, ...]

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.layout

    def _matrices(self) -> list[Mask]:
        return list(self.members)

    def _check_shape(self, shape: Shape) -> None:
        for member in self.members:
            member._check_shape(shape)

    def _keeps(self, i: Ints, j: Ints) -> NoReturn:
        raise AssertionError("a Stack is evaluated member by member")


def stack(members: list[Mask], batch_shape: tuple[int, ...]) -> Mask:
    return Stack(tuple(members), batch_shape) if batch_shape else members[0]


@dataclass(frozen=True, repr=False)
class Complement(Mask):
    inner: Mask

    def __repr__(self) -> str:
        return f"~{self.inner!r}"

    def _check_shape(self, shape: Shape) -> None:
        self.inner._check_shape(shape)

    @property
    def _extent(self) -> tuple[int, int]:
        levels, rules = self.inner._extent
        return levels + 1, rules

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return ~self.inner._keeps(i, j)

    def _judge(self, boxes: Boxes) -> Verdict:
        empty, full, periodic = self.inner._judge(boxes)
        return Verdict(empty=full, full=empty, periodic=periodic)

    def _tile_bits(self, tiles: Boxes) -> TileBits:
        slots, table = self.inner._tile_bits(tiles)
        return TileBits(slots, ~table)


@dataclass(frozen=True, repr=False)
class _Junction(Mask):
    """Any number of unbatched masks under one operator; flat, so that long chains stay shallow."""

    parts: tuple[Mask, ...]
    extent: tuple[int, int]

    @property
    def _extent(self) -> tuple[int, int]:
        return self.extent

    @property
    @abstractmethod
    def _operators(self) -> tuple[np.ufunc, np.ufunc]:
        """The bitwise operator that joins kept pairs, and the one that joins dropped pairs."""

    def _check_shape(self, shape: Shape) -> None:
        for operand in self.parts:
            operand._check_shape(shape)

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        kept = self.parts[0]._keeps(i, j)
        for operand in self.parts[1:]:
            kept = self._operators[0](kept, operand._keeps(i, j))
        return kept

    def _judge(self, boxes: Boxes) -> Verdict:
        join_kept, join_dropped = self._operators
        verdicts = [operand._judge(boxes) for operand in self.parts]
        return Verdict(
            empty=join_dropped.reduce([verdict.empty for verdict in verdicts]),
            full=join_kept.reduce([verdict.full for verdict in verdicts]),
            periodic=np.bitwise_and.reduce([verdict.uniform for verdict in verdicts]),
        )

    def _tile_bits(self, tiles: Boxes) -> TileBits:
        joined = self.parts[0]._tile_bits(tiles)
        for operand in self.parts[1:]:
            joined = join_tile_bits(self._operators[0], joined, operand._tile_bits(tiles))
        return joined


class Intersection(_Junction):
    _operators = (np.bitwise_and, np.bitwise_or)

    def __repr__(self) -> str:
        return "(" + " & ".join(map(repr, self.parts)) + ")"

    def _terms(self) -> list[Mask]:
        factors = [operand._terms() for operand in self.parts]
        if not 1 < math.prod(map(len, factors)) <= MOST_TERMS:
            return [self]
        return [functools.reduce(intersect, each) for each in itertools.product(*factors)]

    def _layout(self, shape: Shape) -> Layout | None:
        layouts = filter(None, (operand._layout(shape) for operand in self.parts))
        return min(layouts, key=lambda layout: layout.tiles, default=None)


class Union(_Junction):
    _operators = (np.bitwise_or, np.bitwise_and)

    def __repr__(self) -> str:
        return "(" + " | ".join(map(repr, self.parts)) + ")"

    def _terms(self) -> list[Mask]:
        terms = [term for operand in self.parts for term in operand._terms()]
        return terms if len(terms) <= MOST_TERMS else [self]


def join_tile_bits(join: Callable[..., Any], first: TileBits, second: TileBits) -> TileBits:
    examples, slots = group_equal(first.slots, second.slots)
    table = first.table[first.slots[examples]]
    join(table, second.table[second.slots[examples]], out=table)
    return TileBits(slots, table)


def broadcast_matrices(mask: Mask, batch_shape: tuple[int, ...]) -> list[Mask]:
    matrices = mask._matrices()
    indices = np.arange(len(matrices)).reshape(mask._batch_shape)
    return [matrices[index] for index in np.broadcast_to(indices, batch_shape).flat]


def intersect(first: Mask, second: Mask) -> Mask:
    """`first & second` for the library's own use, which may exceed the limits by a little."""
    return _join(Intersection, first, second)


def unite(first: Mask, second: Mask) -> Mask:
    """`first | second` for the library's own use, with no check of the limits."""
    return _join(Union, first, second)


def _within_limits(mask: Mask) -> Mask:
    for levels, rules in (matrix._extent for matrix in mask._matrices()):
        if levels > _MOST_LEVELS or rules > _MOST_RULES:
            raise ValueError(
                f"this mask joins {rules:,} rules in {levels} levels of &, | and ~, and the limits "
                f"are {_MOST_RULES:,} rules and a depth of {_MOST_LEVELS} levels. A chain of one "
                "operator is one level. Write the rule as one masks.from_function, or join the "
                "arrays from to_dense and use BlockPattern.from_dense"
            )
    return mask


def _join(junction: type[_Junction], first: Mask, second: Mask) -> Mask:
    if not isinstance(second, Mask):
        raise TypeError(
            f"a Mask joins only with another Mask, got {type(second).__name__}; "
            "see masks.blocks and masks.from_function"
        )
    try:
        batch_shape = np.broadcast_shapes(first._batch_shape, second._batch_shape)
    except ValueError:
        raise ValueError(
            f"cannot join masks whose leading axes are {first._batch_shape} and "
            f"{second._batch_shape}: they must broadcast"
        ) from None

    def operands(mask: Mask) -> tuple[Mask, ...]:
        return mask.parts if isinstance(mask, junction) else (mask,)

    def joined(*pair: Mask) -> Mask:
        levels = max(x._extent[0] + (not isinstance(x, junction)) for x in pair)
        return junction(
            operands(pair[0]) + operands(pair[1]), (levels, sum(x._extent[1] for x in pair))
        )

    pairs = zip(*(broadcast_matrices(mask, batch_shape) for mask in (first, second)), strict=True)
    return stack([joined(*pair) for pair in pairs], batch_shape)
