"""The terms of a rule as JSON, from which a loaded pattern finds its orders of tokens again.

A hint is a list such as `["&", ["strided", 64], ["window", 255, 0]]`. It only sorts a pattern's
pairs into terms, so a wrong one costs speed and never changes a result.
"""

import contextlib
import functools
import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._inputs import Shape
from .._numpy import Flags, Ints
from ._arithmetic import Chunked, Prefix, Strided, Window
from ._boxes import Boxes, TileBits, Verdict
from ._constructors import chunked, global_tokens, natten, neighborhood, prefix, strided, window
from ._grid import GridWindows
from ._mask import MOST_TERMS, Complement, Intersection, Mask, Union, intersect
from ._natten import Natten
from ._neighborhood import Neighborhood
from ._tables import GlobalTokens

# Limits on one hint. They bound the time that a file can make the planner spend on each pair.
_MOST_CHARACTERS, _MOST_RULES, _MOST_AXES = 2**16, 64, 8

# The public constructors check the arguments that a file gives them.
_MAKERS: dict[str, Callable[..., Mask]] = {
    "window": window,
    "strided": strided,
    "chunked": chunked,
    "prefix": prefix,
    "neighborhood": lambda grid, radius, start, edge: neighborhood(
        grid, radius, start=start, edge=edge
    ),
    "natten": lambda grid, kernel_size, stride, dilation, is_causal, start: natten(
        grid, kernel_size, stride=stride, dilation=dilation, is_causal=is_causal, start=start
    ),
    "global_tokens": global_tokens,
    "global_queries": lambda positions: global_tokens(positions)._terms()[0],
    "global_keys": lambda positions: global_tokens(positions)._terms()[1],
}
_JOINS: dict[str, Callable[[Mask, Mask], Mask]] = {"&": operator.and_, "|": operator.or_}
_UNREADABLE = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Hinted(Mask):
    """Keeps what `pairs` keeps. Its terms are `pairs & hint` for each hint, and then `rest`."""

    pairs: Mask
    hints: tuple[Mask, ...]
    rest: Mask | None  # None if the hints cover every pair

    def _keeps(self, i: Ints, j: Ints) -> Flags:
        return self.pairs._keeps(i, j)

    def _judge(self, boxes: Boxes) -> Verdict:
        return self.pairs._judge(boxes)

    def _tile_bits(self, tiles: Boxes) -> TileBits:
        return self.pairs._tile_bits(tiles)

    def _terms(self) -> list[Mask]:
        terms = [intersect(hint, self.pairs) for hint in self.hints]
        return terms if self.rest is None else [*terms, self.rest]


def write_hints(rule: Mask, shape: Shape) -> str | None:
    """The hints of `rule` as JSON, or None if it has no term that can be written."""
    hints = rule.hints if isinstance(rule, Hinted) else _hints_of(rule, shape)
    return json.dumps([_described(hint) for hint in hints]) if hints else None


def read_hints(text: str) -> list[Mask]:
    """Leaves out what it cannot read, such as a later release's kinds of mask."""
    hints = []
    with contextlib.suppress(*_UNREADABLE):
        listed = json.loads(text) if len(text) <= MOST_TERMS * (_MOST_CHARACTERS + 2) else []
        hints = [_checked(description) for description in listed[:MOST_TERMS]]
    return [hint for hint in hints if hint is not None]


def _hints_of(rule: Mask, shape: Shape) -> Sequence[Mask]:
    """Each term, without the factors that hold a user's function or table."""
    terms = [x.parts if isinstance(x, Intersection) else (x,) for x in rule._terms()]
    shared = set(terms[0]).intersection(*terms)
    hints = []
    for factors in terms:
        known = [x for x in factors if _checked(_described(x)) is not None]
        if (hint := _checked(["&", *map(_described, known)])) is None:
            continue
        # A hint that has lost a factor which other terms lack also takes some of their pairs.
        # That is worthwhile only if it offers a better order of tokens.
        if shared.issuperset(set(factors) - set(known)) or hint._layout(shape) is not None:
            hints.append(hint)
    return hints


def _described(mask: Mask) -> Any:
    """`mask` as nested lists, with None in place of each rule that cannot be described."""
    match mask:
        case Window(left, right):
            return ["window", left, right]
        case Strided(n):
            return ["strided", n]
        case Chunked(n):
            return ["chunked", n]
        case Prefix(n):
            return ["prefix", n]
        case Natten(grid, start, kernel_size, stride, dilation, is_causal):
            return ["natten", grid, kernel_size, stride, dilation, is_causal, start]
        case Neighborhood(grid, start, radius, edge):
            return ["neighborhood", grid, radius, start, edge]
        case GlobalTokens(_queries=queries, _keys=keys, _positions=positions):
            side = "tokens" if len(queries) == len(keys) else "queries" if len(queries) else "keys"
            return [f"global_{side}", positions.tolist()]
        case Complement(inner):
            return ["~", _described(inner)]
        case Intersection(operands):
            return ["&", *map(_described, operands)]
        case Union(operands):
            return ["|", *map(_described, operands)]
    return None


def _checked(description: Any) -> Mask | None:
    with contextlib.suppress(*_UNREADABLE):
        if len(json.dumps(description)) <= _MOST_CHARACTERS:
            mask = _made(description)
            return mask if mask._extent[1] <= _MOST_RULES else None
    return None


def _made(description: Any) -> Mask:
    kind, *arguments = description
    if kind == "~":
        return ~_made(*arguments)
    if kind in _JOINS:
        return functools.reduce(_JOINS[kind], map(_made, arguments))
    mask = _MAKERS[kind](*arguments)
    if isinstance(mask, GridWindows) and len(mask.grid) > _MOST_AXES:
        raise ValueError(f"a hint's grid has at most {_MOST_AXES} axes")
    return mask
