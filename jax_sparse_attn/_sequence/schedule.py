"""Decides, on the host, where tokens are worked on and which keys travel.

In step n, each device attends to keys of the device n places before it. Tokens are scheduled in
*units* of whole tiles and blocks. Only units with pairs in common take part, and a step that has
none is left out.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints, count_between, stack_padded
from .._plans.plan import Plan
from .._plans.selection import Spans, select, spans_of, unit_of
from .._progress import announced
from .entries import Entries, plan_entries

# Moving a token's key and value, or its query and output, takes as long as attending this many
# pairs. That is 600 TFLOP/s against a link of 300 GB/s, in 16 bits.
_PAIRS_PER_MOVE = 2000
# Messages of one step are padded to one length, unless that would lengthen one by over a third.
_LEAST_FILL = 0.75


class Request(NamedTuple):
    """All of a call, besides its plan, that its schedule depends on."""

    shape: Shape
    devices: int
    group: int = 1  # how many query heads share a key head
    rows: int | None = None  # the plan's, if `query_offset` moves along them
    offsets: tuple[int, int] = (0, 0)  # bounds on `query_offset`
    is_causal: bool = False
    has_entries: bool = False
    tables: float = 0.0  # the bytes of a dense mask and bias, for each byte of query and output


class Message(NamedTuple):
    """A stretch of a step's keys, and the devices that receive it."""

    first: int
    stop: int
    receivers: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """Arrays have a leading axis for devices. Lists of units rise, and are padded with -1."""

    plan: Any  # a Plan
    entries: Any  # for a sparse bias: where each of the plan's entries is kept
    queries: Any
    keys: Any
    sent: Any  # the keys of the device that this one serves
    shift: int = field(metadata={"static": True})
    messages: tuple[Message, ...] = field(metadata={"static": True})
    # Whether the step's queries, and its keys, are the device's whole shard, in order.
    whole: tuple[bool, bool] = field(metadata={"static": True})
    # Whether they follow each other with no gap, on every device.
    contiguous: tuple[bool, bool] = field(metadata={"static": True})


@dataclass(frozen=True)
class Layout:
    """A shard has two halves. When `balanced`, opposite devices swap their second halves.

    Every device then has as many early tokens as late ones, which evens out a causal mask.
    """

    devices: int
    length: int
    unit: int
    balanced: bool

    @property
    def shard(self) -> int:
        return self.length // self.devices

    @property
    def is_aligned(self) -> bool:
        return self.shard % (2 * self.unit if self.balanced else self.unit) == 0

    def halves(self, device: Any) -> list[tuple[Any, int]]:
        """The first position and the length of each half that `device` holds."""
        half = self.shard // 2
        source = self.devices - 1 - device if self.balanced else device
        return [(device * self.shard, half), (source * self.shard + half, self.shard - half)]

    def units(self, device: int) -> Ints:
        ranges = (
            np.arange(first // self.unit, -(-(first + count) // self.unit))
            for first, count in self.halves(device)
            if count
        )
        return np.union1d(next(ranges), [*next(ranges, ())]).astype(np.int32)


class Reach(NamedTuple):
    """Unit u of the queries reads the plan's rows within units `u + low` to `u + high`."""

    low: int
    high: int
    units: int  # of rows, in the plan

    @property
    def is_fixed(self) -> bool:
        """Whether the offset is one known shift. If not, steps plan all rows within reach, and the
        kernels apply the offset.
        """
        return self.low == self.high >= 0

    def rows(self, queries: Ints) -> Ints:
        if self.is_fixed or not len(queries):
            return queries + self.low
        return np.arange(
            max(queries[0] + self.low, 0), min(queries[-1] + self.high + 1, self.units)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    # A sparse bias is kept with the queries. Where their rows are not fixed, each device might need
    # all of it, so it is kept with the keys, and travels with them.
    entries: Entries | None
    queries: Layout = field(metadata={"static": True})
    keys: Layout = field(metadata={"static": True})
    reach: Reach = field(metadata={"static": True})


class _Meeting(NamedTuple):
    queries: Ints
    keys: Ints
    pairs: float


@announced("planning which devices exchange which keys")
def make_schedule(plan: Plan, request: Request) -> Schedule:
    spans, unit, devices = spans_of(plan), unit_of(plan), request.devices
    low, high = request.offsets[0] // unit, -(-request.offsets[1] // unit)
    if request.rows is None:
        reach, ahead = Reach(0, 0, -(-request.shape[0] // unit)), high
    else:
        reach, ahead = Reach(low, high, -(-request.rows // unit)), 0
    spans = spans.causal(ahead) if request.is_causal else spans
    candidates = []
    # One offset cannot place two halves that lie apart.
    for balanced in (False, True) if reach.is_fixed else (False,):
        queries, keys = (Layout(devices, length, unit, balanced) for length in request.shape)
        meetings = _meetings(spans, queries, keys, reach)
        candidates.append((_time(meetings, queries, keys, request), queries, keys, meetings))
    _, queries, keys, meetings = min(candidates, key=lambda x: x[0])
    shifts = [n for n in range(devices) if any(x.pairs for x in meetings[n])] or [0]
    steps = [_step(plan, n, meetings[n], reach, queries, keys) for n in shifts]
    entries = None
    if request.has_entries:
        assert plan.rows is not None
        used = [x.entries if reach.is_fixed else np.roll(x.entries, -x.shift, 0) for x in steps]
        entries, kept = plan_entries(used, plan.rows.num_entries)
        steps = [replace(step, entries=x) for step, x in zip(steps, kept, strict=True)]
    else:
        steps = [replace(step, entries=None) for step in steps]
    return Schedule(tuple(steps), entries, queries, keys, reach)


def _meetings(spans: Spans, queries: Layout, keys: Layout, reach: Reach) -> list[list[_Meeting]]:
    """The units that meet, and their work, for each shift and then each device."""
    devices, last = queries.devices, -(-keys.length // keys.unit)
    held = [keys.units(device) for device in range(devices)]
    meetings: list[list[_Meeting]] = [[] for _ in range(devices)]
    for device in range(devices):
        own = spans.where(np.isin(spans.query, reach.rows(queries.units(device))))
        opened, closed = (np.bincount(x, minlength=last + 1) for x in (own.first, own.stop))
        is_needed = np.cumsum(opened - closed) > 0
        for shift in range(devices):
            units = held[device - shift]
            met = count_between(units, own.first, own.stop - 1)
            active = np.unique(own.query[met > 0]) - reach.low
            if len(active) and not reach.is_fixed:
                active = queries.units(device)
            meetings[shift].append(_Meeting(active, units[is_needed[units]], met @ own.pairs))
    return meetings


def _time(meetings: list[list[_Meeting]], queries: Layout, keys: Layout, request: Request) -> float:
    """A schedule's time, counted in pairs. Every step waits for its busiest device."""
    work, group = sum(max(x.pairs for x in step) for step in meetings), request.group
    moved = keys.unit * sum(max(len(x.keys) for x in step) for step in meetings[1:]) / group
    if queries.balanced:
        moved += (queries.shard * (1 + request.tables) + keys.shard / group) / 2
    return work + _PAIRS_PER_MOVE * moved


def _step(plan: Plan, shift: int, meetings: list[_Meeting], reach: Reach, *layouts: Layout) -> Step:
    sides, whole = [], []
    for side, layout in enumerate(layouts):
        lists: list[Any] = [x[side] for x in meetings]
        is_whole = layout.is_aligned and not layout.balanced and not (side and shift)
        whole.append(is_whole and max(map(len, lists)) * layout.unit == layout.shard)
        sides.append([*map(layout.units, range(layout.devices))] if whole[-1] else lists)
    queries, keys, rows = map(_stacked, (*sides, [*map(reach.rows, sides[0])]))
    contiguous = [all((np.diff(x) == 1).all() for x in lists) for lists in sides]
    return Step(
        *select(plan, rows, keys),
        queries,
        keys,
        sent=np.roll(keys, -shift, axis=0),
        shift=shift,
        messages=_messages([len(x.keys) for x in meetings]) if shift else (),
        whole=(whole[0], whole[1]),
        contiguous=(contiguous[0], contiguous[1]),
    )


def _stacked(lists: list[Ints]) -> Ints:
    padded = [x.astype(np.int32) if len(x) else np.full(1, -1, np.int32) for x in lists]
    return stack_padded(padded, (len(lists),), -1)


def _messages(counts: list[int]) -> tuple[Message, ...]:
    stops = [max(counts)]
    for count in sorted(counts, reverse=True):
        if 0 < count < _LEAST_FILL * stops[0]:
            stops.insert(0, count)
    return tuple(
        Message(first, stop, tuple(device for device, n in enumerate(counts) if n > first))
        for first, stop in zip([0, *stops], stops, strict=False)
    )
