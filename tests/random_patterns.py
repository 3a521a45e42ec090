"""Seeded masks and patterns, each with the pairs that it is meant to keep."""

import functools
import operator
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from oracle import expand_layout

from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks


class Dice(np.random.Generator):
    """Seeded by numbers and names, so that a new draw in one place moves none in another."""

    def __init__(self, *seeds):
        super().__init__(np.random.PCG64([zlib.crc32(str(x).encode()) for x in seeds]))

    def one_of(self, *choices):
        return choices[self.integers(len(choices))]

    def weighted(self, weights):
        shares = np.array([*weights.values()], float)
        return [*weights][self.choice(len(shares), p=shares / shares.sum())]

    def chance(self, share):
        return bool(self.random() < share)

    def below(self, stop):
        return int(self.integers(stop))


class Drawn(NamedTuple):
    text: str
    build: Callable  # takes `arrays`, traced or not
    counts: np.ndarray  # how often each pair is kept: [*leading, rows, S]
    arrays: tuple = ()


def random_rule(dice, shape, depth=2):
    """A mask, and how it is written."""
    longest = max(shape)
    if depth and dice.chance(0.5):
        (a, first), (b, second) = (random_rule(dice, shape, depth - 1) for _ in range(2))
        return dice.one_of(
            *[(a | b, f"({first} | {second})")] * 3,
            (a & b, f"({first} & {second})"),
            (a & ~b, f"({first} & ~{second})"),
        )

    def distance():
        return dice.one_of(1, 2, 7, 16, 31, 64, 127, 128, 129, 1 + dice.below(longest))

    def function():
        a, b = distance(), 1 + distance()
        return [lambda i, j: (a * i + j) % b < b // 2]

    def blocks():
        size = block_size(dice, shape)
        return [dice.random(grid_of(shape, size)) < 0.6, size]

    side = 1 + dice.below(min(longest, 24))
    arguments = {
        "full": list,
        "causal": list,
        "window": lambda: [distance() - 1, dice.one_of(0, distance())],
        "strided": lambda: [distance()],
        "chunked": lambda: [distance()],
        "prefix": lambda: [distance() - 1],
        "global_tokens": lambda: [dice.integers(longest, size=dice.below(4)).tolist()],
        "segments": lambda: [np.cumsum(dice.random(longest) < 4 / longest) % 3],
        "neighborhood": lambda: [(longest // side, side), (dice.below(4), dice.below(4))],
        "natten": lambda: [
            (longest // side, side),
            (1 + dice.below(longest // side), side // 2 + 1),
        ],
        "blocks": blocks,
        "from_function": function,
    }
    name = dice.one_of(*arguments, "window", "causal")
    given, options = arguments[name](), {}
    if name == "neighborhood":
        options = {"start": longest % side, "edge": dice.one_of("clip", "shift", "wrap")}
        given[1] = tuple(min(r, (n - 1) // 2) for n, r in zip(*given, strict=True))
    if name == "natten":
        room = given[0][0] // given[1][0]
        options = {"stride": (1, 1 + side // 4), "dilation": (1 + dice.below(room), 1)}
        options |= {"is_causal": dice.chance(0.3), "start": longest % side}
    shown = [repr(x) if isinstance(x, (int, tuple, list)) else "..." for x in given]
    shown += [f"{key}={value!r}" for key, value in options.items()]
    return getattr(masks, name)(*given, **options), f"{name}({', '.join(shown)})"


def block_size(dice, shape):
    sides = [2**n for n in range(3, 10)]
    fitting = [[x for x in sides if x < length or dice.chance(0.1)] or [8] for length in shape]
    height, width = (dice.one_of(*x) for x in fitting)
    sizes = (width, width), (height, width), (height, width), (1, width)
    return (1, dice.one_of(1, 2, 4, 1024)) if dice.chance(0.1) else dice.one_of(*sizes)


def grid_of(shape, size):
    return tuple(-(-n // side) for n, side in zip(shape, size, strict=True))


def count_pairs(rows, columns, shape):
    """From `[..., entries]`, in which -1 is padding."""
    rows, columns = np.broadcast_arrays(rows, columns)
    counts, listed = np.zeros((*rows.shape[:-1], *shape), np.int16), (rows >= 0) & (columns >= 0)
    np.add.at(counts, (*np.nonzero(listed)[:-1], rows[listed], columns[listed]), 1)
    return counts


def count_lists(lists, num_keys):
    *leading, height, length = lists.shape
    rows = np.arange(height).repeat(length)
    return count_pairs(rows, lists.reshape(*leading, -1), (height, num_keys))


def random_lists(dice, shape, stop):
    """Distinct or with repeats; some with padding, and some empty."""
    lists = dice.integers(stop, size=shape)
    if dice.chance(0.5):
        steps = dice.permutation(max(stop, shape[-1]))[: shape[-1]]
        lists = np.where(steps < stop, (lists[..., :1] + steps) % stop, -1)
    padding = dice.random(shape) < dice.one_of(0, 0.1, 0.7)
    return np.where(padding | (dice.random((*shape[:-1], 1)) < 0.05), -1, lists).astype(np.int32)


def of_rule(rule, text, shape):
    return Drawn(text, lambda: rule, rule.to_dense(shape))


# Each kind draws from `form` what decides the compiled program, and from `data` the rest.
def no_pattern(form, data, leading, shape, dynamic):
    return Drawn("None", lambda: None, np.ones((1, 1), bool))


def mask(form, data, leading, shape, dynamic):
    if not leading or leading[-1] == 1 or form.chance(0.6):
        return of_rule(*random_rule(form, shape), shape)
    rules, texts = zip(*(random_rule(form, shape, 0) for _ in range(leading[-1])), strict=True)
    return of_rule(masks.per_head(rules), f"per_head([{', '.join(texts)}])", shape)


def from_mask(form, data, leading, shape, dynamic):
    (rule, text), size = random_rule(form, shape), block_size(form, shape)
    kept = rule.to_dense(shape)
    speckled = kept & (form.random(leading + shape) < form.one_of(0.02, 0.5))
    name, build, counts = form.one_of(
        ("BlockPattern.from_mask", lambda: BlockPattern.from_mask(rule, shape, size), kept),
        ("BlockPattern.from_dense", lambda: BlockPattern.from_dense(speckled, size), speckled),
        ("CSRPattern.from_mask", lambda: CSRPattern.from_mask(rule, shape), kept),
        ("CSRPattern.from_dense", lambda: CSRPattern.from_dense(speckled), speckled),
    )
    return Drawn(f"{name} of {text}" + f" in blocks of {size}" * ("Block" in name), build, counts)


def block_layout(form, data, leading, shape, dynamic):
    cut = random_rule(form, shape, 1) if form.chance(0.4) else (None, None)
    share = data.one_of(0.1, 0.5, 0.8, 1)
    return of_layout(data, leading, shape, dynamic, block_size(form, shape), share, *cut)


def of_layout(data, leading, shape, dynamic, size, share, rule, text):
    grid = grid_of(shape, size)
    layout = data.random(leading + grid) < max(share, 1.5 / np.prod(grid))
    return Drawn(
        f"from_layout in blocks of {size}, mask={text}",
        lambda x: BlockPattern.from_layout(x, size, mask=rule, shape=shape, dynamic=dynamic),
        expand_layout(layout, size, shape) & (True if rule is None else rule.to_dense(shape)),
        (layout,),
    )


def block_lists(form, data, leading, shape, dynamic):
    size, length = block_size(form, shape), 1 + form.below(6)
    grid = grid_of(shape, size)
    lists = random_lists(data, (*leading, grid[0], length), grid[1])
    return Drawn(
        f"from_indices of {length} blocks of {size}",
        lambda x: BlockPattern.from_indices(x, size, shape, dynamic=dynamic),
        expand_layout(count_lists(lists, grid[1]) > 0, size, shape),
        (lists,),
    )


def random_entries(form, data, leading, shape):
    """Rows and columns, sometimes with most entries in one row or in one column."""
    count = 1 + form.below(shape[0] * min(form.one_of(2, 10, 60), shape[1]))
    rows, columns = (data.integers(n, size=(*leading, count), dtype=np.int32) for n in shape)
    for indices, n in zip((rows, columns), shape, strict=True):
        indices[data.random(indices.shape) < data.one_of(0, 0, 0, 0.6)] = data.below(n)
    columns[data.random(columns.shape) < data.one_of(0, 0.2)] = -1
    return rows, columns


def csr(form, data, leading, shape, dynamic):
    rows, columns = random_entries(form, data, leading, shape)
    rows = np.sort(rows)
    lengths = count_pairs(rows, 0, (shape[0], 1))[..., 0]
    indptr = np.insert(np.cumsum(lengths, axis=-1, dtype=np.int32), 0, 0, axis=-1)
    return Drawn(
        f"CSRPattern of {rows.shape[-1]} entries",
        lambda *x: CSRPattern(*x, shape, dynamic=dynamic),
        count_pairs(rows, columns, shape),
        (indptr, columns),
    )


def coo(form, data, leading, shape, dynamic):
    entries = random_entries(form, data, leading, shape)
    return Drawn(
        f"from_coo of {entries[0].shape[-1]} entries",
        lambda *x: CSRPattern.from_coo(*x, shape, dynamic=dynamic),
        count_pairs(*entries, shape),
        entries,
    )


def top_k(form, data, leading, shape, dynamic):
    length = min(form.one_of(1, 3, 16, 20, 33, 64, 75, 130), 2 * shape[1])
    lists = random_lists(data, (*leading, shape[0], length), shape[1])
    return Drawn(
        f"TopKPattern of {length} keys",
        lambda x: TopKPattern(x, shape[1], dynamic=dynamic),
        count_lists(lists, shape[1]),
        (lists,),
    )


def grouped_top_k(form, data, leading, shape, dynamic):
    count, length = form.one_of(1, 3, 8), min(form.one_of(1, 16, 33, 64, 130), 2 * shape[1])
    lists = random_lists(data, (*leading, count, length), shape[1])
    groups = data.integers(-1, count, (*leading, shape[0]), dtype=np.int32)
    groups = np.sort(groups) if data.chance(0.5) else groups
    counts = np.take_along_axis(count_lists(lists, shape[1]), groups[..., None], axis=-2)
    return Drawn(
        f"TopKPattern of {length} keys in {count} groups",
        lambda x, y: TopKPattern(x, shape[1], groups=y, dynamic=dynamic),
        counts * (groups[..., None] >= 0),
        (lists, groups),
    )


def union(form, data, leading, shape, dynamic):
    kinds = block_layout, block_lists, csr, coo, top_k, grouped_top_k
    draws = form.one_of(*kinds), form.one_of(mask, mask, mask, from_mask, *kinds)
    first, second = (draw(form, data, leading, shape, dynamic) for draw in draws)
    count = len(first.arrays)
    return Drawn(
        f"({first.text}) | ({second.text})",
        lambda *x: first.build(*x[:count]) | second.build(*x[count:]),
        (first.counts > 0) | (second.counts > 0),
        first.arrays + second.arrays,
    )


def reordered(form, data, leading, shape, dynamic):
    stride, width = form.one_of(17, 29), form.one_of(130, 136)
    grid, edge = (max(shape) // width, width), form.one_of("clip", "shift", "wrap")
    terms = form.one_of(
        [masks.strided(stride)],
        [masks.window(31), masks.strided(stride) & masks.causal()],
        [masks.chunked(100), masks.from_function(lambda i, j: j % 100 >= 90)],
        [masks.window(9, 9), masks.global_tokens(np.arange(5, min(shape), 97))],
        [masks.neighborhood(grid, (8, 2), start=max(shape) % width, edge=edge)],
    )
    rule = functools.reduce(operator.or_, terms)
    return of_rule(rule, repr(rule), shape)


def clusters(form, data, leading, shape, dynamic):
    """A shuffled ring, of which each matrix keeps other edges."""
    length, (queries, keys) = form.one_of(40, 64), map(form.permutation, shape)
    ring = keys[(queries[:, None] * shape[1] // shape[0] + np.arange(length)) % shape[1]]
    lists = np.where(data.random((*leading, *ring.shape)) < 0.1, -1, ring).astype(np.int32)
    return Drawn(
        f"TopKPattern of {length} neighbours in a shuffled ring",
        lambda: TopKPattern(lists, shape[1]),
        count_lists(lists, shape[1]),
    )


def small_blocks(form, data, leading, shape, dynamic):
    size = form.one_of((16, 16), (32, 32), (64, 64), (128, 16), (32, 64))
    rule = form.one_of(None, masks.window(900, 700))
    return of_layout(data, leading, shape, dynamic, size, form.one_of(0.05, 0.08), rule, rule)


def long_rows(form, data, leading, shape, dynamic):
    layout = np.zeros(grid_of(shape, (128, 128)), bool)
    layout[form.one_of(0, -1)] = form.chance(0.7)
    layout[:, form.one_of(0, -1)] |= form.chance(0.7) or not layout.any()
    text = f"window(60, 60) | {layout.sum()} tiles along the edges"
    return of_rule(masks.window(60, 60) | masks.blocks(layout, 128), text, shape)


class Kind(NamedTuple):
    draw: Callable
    share: float
    has_layout: bool = True
    can_be_dynamic: bool = True
    lengths: tuple | None = None  # the range in which the planner takes this kind's shortcut
    platforms: tuple = ("cpu", "gpu")

    def suits(self, backend):
        """Plain XLA takes no shortcuts."""
        return backend.platform in self.platforms and not (self.lengths and backend.keyword)


KINDS = {
    "none": Kind(no_pattern, 16, False, False),
    "mask": Kind(mask, 18, False, False),
    "from mask": Kind(from_mask, 8, True, False),
    "block layout": Kind(block_layout, 12),
    "block lists": Kind(block_lists, 10),
    "csr": Kind(csr, 6),
    "coo": Kind(coo, 6),
    "top-k": Kind(top_k, 9),
    "grouped top-k": Kind(grouped_top_k, 5),
    "union": Kind(union, 8, False),
    "reordered": Kind(reordered, 3, False, False, (3000, 3600)),
    "clusters": Kind(clusters, 3, True, False, (1700, 2100)),
    "small blocks": Kind(small_blocks, 4, True, False, (900, 1300)),
    "long rows": Kind(long_rows, 2, False, False, (5500, 5900), ("gpu",)),
}
