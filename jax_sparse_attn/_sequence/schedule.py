"""Decides, on the host, where tokens are worked on and which keys travel.

In step n, each device attends to keys of the device n places before it. Only the units of tokens
that meet take part, and a step in which none do is left out.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .._inputs import Shape
from .._numpy import Ints, count_between, stack_padded
from .._plans.engines import Plan
from .._plans.selection import Spans, select, spans_of, unit_of

# Moving a token's key and value, or its query and output, takes as long as attending this many
# pairs. That is 600 TFLOP/s against a link of 300 GB/s, in 16 bits.
_PAIRS_PER_MOVE = 2000
# Messages of one step are padded to one length, unless that adds more than a third to one.
_LEAST_FILL = 0.75


class Message(NamedTuple):
    """A stretch of a step's keys, and the devices that receive it."""

    first: int
    stop: int
    receivers: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """Arrays have a leading axis for devices. Lists of units rise, and end in -1."""

    plan: Any  # a Plan
    queries: Any
    keys: Any
    sent: Any  # the keys of the device that this one serves
    shift: int = field(metadata={"static": True})
    messages: tuple[Message, ...] = field(metadata={"static": True})
    # Whether the queries, and the keys, are just the shard as it lies.
    whole: tuple[bool, bool] = field(metadata={"static": True})


@dataclass(frozen=True)
class Layout:
    """Each device holds two halves. When `balanced`, its second is that of the opposite device.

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
        """The first position and the length of each."""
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    queries: Layout = field(metadata={"static": True})
    keys: Layout = field(metadata={"static": True})


class _Meeting(NamedTuple):
    queries: Ints
    keys: Ints
    pairs: float


def make_schedule(plan: Plan, shape: Shape, devices: int, group: int, is_causal: bool) -> Schedule:
    """`group` query heads share a key head."""
    spans = spans_of(plan).causal() if is_causal else spans_of(plan)
    candidates = []
    for balanced in (False, True):
        queries, keys = (Layout(devices, length, unit_of(plan), balanced) for length in shape)
        meetings = _meetings(spans, queries, keys)
        candidates.append((_time(meetings, queries, keys, group), queries, keys, meetings))
    _, queries, keys, meetings = min(candidates, key=lambda x: x[0])
    shifts = [n for n in range(devices) if any(x.pairs for x in meetings[n])] or [0]
    return Schedule(
        tuple(_step(plan, n, meetings[n], queries, keys) for n in shifts), queries, keys
    )


def _meetings(spans: Spans, queries: Layout, keys: Layout) -> list[list[_Meeting]]:
    """By shift, and then by device."""
    devices, last = queries.devices, -(-keys.length // keys.unit)
    held = [keys.units(device) for device in range(devices)]
    meetings: list[list[_Meeting]] = [[] for _ in range(devices)]
    for device in range(devices):
        own = spans.where(np.isin(spans.query, queries.units(device)))
        opened, closed = (np.bincount(x, minlength=last + 1) for x in (own.first, own.stop))
        is_needed = np.cumsum(opened - closed) > 0
        for shift in range(devices):
            units = held[device - shift]
            met = count_between(units, own.first, own.stop - 1)
            meeting = np.unique(own.query[met > 0]), units[is_needed[units]], met @ own.pairs
            meetings[shift].append(_Meeting(*meeting))
    return meetings


def _time(meetings: list[list[_Meeting]], queries: Layout, keys: Layout, group: int) -> float:
    """In pairs. Every step waits for its busiest device."""
    work = sum(max(x.pairs for x in step) for step in meetings)
    moved = keys.unit * sum(max(len(x.keys) for x in step) for step in meetings[1:]) / group
    if queries.balanced:
        moved += (queries.shard + keys.shard / group) / 2
    return work + _PAIRS_PER_MOVE * moved


def _step(plan: Plan, shift: int, meetings: list[_Meeting], *layouts: Layout) -> Step:
    sides, whole = [], []
    for side, layout in enumerate(layouts):
        lists: list[Any] = [x[side] for x in meetings]
        is_whole = layout.is_aligned and not layout.balanced and not (side and shift)
        whole.append(is_whole and max(map(len, lists)) * layout.unit == layout.shard)
        if whole[-1]:
            lists = [layout.units(device) for device in range(layout.devices)]
        padded = [x.astype(np.int32) if len(x) else np.full(1, -1, np.int32) for x in lists]
        sides.append(stack_padded(padded, (layout.devices,), -1))
    queries, keys = sides
    messages = _messages([len(x.keys) for x in meetings]) if shift else ()
    sent = np.roll(keys, -shift, axis=0)
    return Step(
        select(plan, queries, keys), queries, keys, sent, shift, messages, (whole[0], whole[1])
    )


def _messages(counts: list[int]) -> tuple[Message, ...]:
    stops = [max(counts)]
    for count in sorted(counts, reverse=True):
        if 0 < count < _LEAST_FILL * stops[0]:
            stops.insert(0, count)
    return tuple(
        Message(first, stop, tuple(device for device, n in enumerate(counts) if n > first))
        for first, stop in zip([0, *stops], stops, strict=False)
    )
