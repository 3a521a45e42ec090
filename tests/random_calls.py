"""Seeded calls of `attention`.

A *program* is all that decides what is compiled. Its *cases* differ in everything that is traced,
so one compilation serves them all. A new keyword joins with an entry in `KEYWORDS`, and its
mathematics in `keyword_oracle.py`; a new pattern, in `random_patterns.KINDS`; a new transform, in
`call_transforms.TRANSFORMS`.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from call_transforms import TRANSFORMS
from random_patterns import KINDS, Dice

import jax_sparse_attn as jsa

# The oracle takes about this many pairs of a case. A larger one is checked on some of its rows.
MOST_PAIRS = 80_000
MOST_ENTRIES = 500_000  # of a value layout, over all heads, where each is visited
_MOST_NUMBERS = 130_000  # tokens times heads times head size

_EDGES = [n + step for n in (16, 32, 48, 64, 96, 128, 192, 256, 384, 512) for step in (-1, 0, 1)]
_HEAD_SIZES = (1, 2, 7, 8, 20, 24, 33, 40, 72, 96, 129, 160, 192, 256, 257, 320, 512, 576)


@dataclass
class Call:
    inputs: list  # query, key and value, then cotangents for out and lse
    pattern: object
    has_layout: bool
    counts: np.ndarray  # how often the pattern keeps each pair
    rows: np.ndarray  # the queries to check; the others' cotangents are 0
    keywords: dict = field(default_factory=dict)
    operands: dict = field(default_factory=dict)  # what is traced
    directions: dict = field(default_factory=dict)  # for what is differentiated
    notes: list = field(default_factory=list)
    functions: dict = field(default_factory=dict)  # from the array that stands for each keyword


class Program:
    """Draws whatever is not given. `names` are the keywords, and `sizes` is (T, S)."""

    def __init__(
        self, seed, backend, *, dtype=None, kind=None, names=None, sizes=None, transform=None
    ):
        self.seed, self.backend, dice = seed, backend, Dice(seed, "program")
        self.on_gpu = backend.platform == "gpu"
        kinds = {name: x.share for name, x in KINDS.items() if x.suits(backend)}
        self.kind_name = kind or dice.weighted(kinds)
        self.kind = KINDS[self.kind_name]
        transforms = {name: x.share for name, x in TRANSFORMS.items() if x.suits(self)}
        self.transform_name = transform or dice.weighted(transforms)
        self.transform = TRANSFORMS[self.transform_name]
        half = 3 if self.on_gpu else 1.5
        dtypes = {"bfloat16": half, "float16": half, "float32": 2, "float64": 1}
        self.dtype = dtype or dice.weighted(dtypes)
        self.wide = np.float64 if self.dtype == "float64" else np.float32
        self.x64 = self.dtype == "float64" or dice.chance(0.15)
        self.precision = "highest" if names is not None or dice.chance(0.67) else None
        self.returns_lse = names is not None or dice.chance(0.8)
        self._draw_shape(dice, sizes)
        self.returns_max, self.is_latent = (
            names is None and Dice(seed, x).chance(0.15) for x in ("return_max", "value_size")
        )
        self.Dv = min(self.Dv, self.D) if self.is_latent else self.Dv
        self.names = self._draw_names() if names is None else list(names)
        self._draw_pattern(dice, most_entries=math.inf if names else MOST_ENTRIES)
        self.edges = self._draw_edges() if names is None else []

        # Those that are not traced reach the library as NumPy arrays or Python numbers.
        self.constants = {
            name
            for name in self.names
            if KEYWORDS[name].is_static or (names is None and Dice(seed, name, "is").chance(0.15))
        }
        self.constants |= {"scale"} if names is None and dice.chance(0.4) else set()
        self._has_tame_constants = names is not None or self.transform.is_second_order
        traced = [name for name in self.names if name not in self.constants]
        self.moving = ["query", "key", "value", *(x for x in traced if KEYWORDS[x].is_smooth)]
        if names is None and dice.chance(0.3):
            self.moving = [x for x in self.moving if dice.chance(0.6)] or ["query"]
        if self.is_latent and ("key" in self.moving) != ("value" in self.moving):
            self.moving = [*dict.fromkeys((*self.moving, "key", "value"))]

    def _draw_shape(self, dice, sizes):
        decodes = dice.chance(0.15)
        most_pairs = MOST_PAIRS * (1 if self.transform.is_second_order else dice.one_of(1, 1, 1, 8))
        most_numbers = _MOST_NUMBERS * (1 + decodes) * (1 + self.on_gpu)
        if not self.on_gpu and self.backend.keyword:  # Plain XLA is slow without its optimiser.
            most_numbers /= 4
        head_size = dice.one_of(*[dice.one_of(16, 32, 64, 128)] * 3, *dice.choice(_HEAD_SIZES, 2))
        self.D = int(head_size)
        self.Dv = dice.one_of(self.D, self.D, self.D, dice.one_of(*_HEAD_SIZES))
        self.T, self.S = sizes or self._draw_lengths(dice, decodes)
        group = dice.one_of(1, 1, 1, 1, 2, 2, 3, 4, 8, 16)
        if sizes:
            self.batch, self.N, self.K = (2,), 4, 2
            self.D = self.Dv = dice.one_of(64, 128) if self.on_gpu else 32
            return
        if self.kind.lengths:
            self.batch, self.N, self.K = dice.one_of((), (1,)), min(group, 2), 1
            self.D = self.Dv = dice.one_of(8, 16, 32, *[64, 128] * self.on_gpu)
            return
        # What costs too much is drawn again: the batch and heads first, and the group last.
        for attempt in itertools.count(1):
            self.batch = dice.one_of((), (1,), (2,), (2,), (3,), (2, 1), (2, 2))
            self.K = dice.one_of(1, 1, 2, 2, 3)
            if self.transform.devices == "heads":
                self.batch, self.K = (2,), 2
            self.N = self.K * group
            heads = math.prod(self.batch) * self.N
            numbers = heads * (self.T + self.S) * max(self.D, self.Dv)
            if heads * self.T * self.S <= most_pairs and numbers <= most_numbers:
                return
            if attempt % 12 == 0:
                self.T, self.S = self._draw_lengths(dice, decodes and attempt < 120)
            if attempt % 72 == 0:
                group = max(group // 2, 1)

    def _draw_lengths(self, dice, decodes):
        if self.kind.lengths:
            S = int(dice.integers(*self.kind.lengths))
            T = dice.one_of(S, S // 128 * 128 + dice.below(3) - 1)
        elif decodes:
            S = dice.one_of(256, 512, 1024, 2048, 4096) + dice.one_of(-1, 0, 1, 100)
            T = dice.one_of(1, 1, 2, 3, 8)
        else:
            several_tiles = [n for n in _EDGES if n > 128]
            lengths = dice.one_of([*_EDGES, 1, 2, 3, 8, 1 + dice.below(300)], several_tiles)
            T, S = (dice.one_of(*lengths) for _ in range(2))
            T = dice.one_of(T, T, S)
        return (-(-n // 4) * 4 if self.transform.devices == "tokens" else n for n in (T, S))

    def _draw_names(self):
        dice = Dice(self.seed, "names")
        rate = dice.one_of(0, 0.4, 0.4, 1, 1, 2)
        return [
            name
            for name in KEYWORDS
            if Dice(self.seed, name, "has").chance(rate * KEYWORDS[name].share)
        ]

    def _draw_pattern(self, dice, most_entries):
        self.height = self.T
        if "query_offset" in self.names:
            taller = dice.one_of(self.T, min(self.S, 600), self.T + dice.below(200))
            self.height = taller if self.kind.has_layout else self.S
        self.leading = ()
        if dice.chance(0.6):
            batch = (dice.one_of(n, 1) for n in self.batch)
            self.leading = (*batch, dice.one_of(1, self.K, self.N))
        is_closed_over = self.transform.devices == "tokens"
        is_dynamic = self.kind.can_be_dynamic and not is_closed_over and dice.chance(0.6)
        ways = ["argument"] * (self.kind.has_layout and not is_closed_over) + ["constant"]
        self.pattern_way = dice.one_of(*(["dynamic", "traced"] if is_dynamic else ways))
        self.is_dynamic = is_dynamic
        self.drawn = self._pattern_of("first")
        self.pattern = self._built(self.drawn)
        self.layout = ()
        if self.kind.has_layout:
            coords = jax.eval_shape(self.pattern.coords)[0]
            self.layout = coords.shape[len(self.pattern.batch_shape) :]
        self.entries = math.prod((*self.batch, self.N, *self.layout))
        if "sparse_bias" in self.names and not (self.layout and 0 < self.entries < most_entries):
            self.names.remove("sparse_bias")

    def _draw_edges(self):
        """The inputs of which half travels as edge features, so that the truth stays the same."""
        dice, heads = Dice(self.seed, "edges"), (1, *self.leading)[-1]
        is_listed = isinstance(self.pattern, (jsa.CSRPattern, jsa.TopKPattern))
        fits = 0 < self.entries * max(self.D, self.Dv) < 8 * MOST_ENTRIES and heads <= self.K
        if not (is_listed and fits and dice.chance(0.5)) or self.transform.devices:
            return []
        both = ["key", "value"]
        return both if self.is_latent else dice.one_of(both, both, ["key"], ["value"])

    def _pattern_of(self, case):
        dice = Dice(self.seed, "pattern"), Dice(self.seed, "pattern", case)
        return self.kind.draw(*dice, self.leading, (self.height, self.S), self.is_dynamic)

    def _built(self, drawn):
        with jax.enable_x64(self.x64), jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(drawn.build(*drawn.arrays))

    def __str__(self):
        names = "batch", "T", "S", "N", "K", "D", "Dv"
        sizes = " ".join(f"{name}={getattr(self, name)}" for name in names)
        return (
            f"{self.transform_name} in {', '.join(self.moving)}; {self.dtype} {sizes} "
            f"x64={self.x64} precision={self.precision} return_lse={self.returns_lse} "
            f"return_max={self.returns_max} value_size={self.Dv if self.is_latent else None} "
            f"edges={self.edges}\n"
            f"pattern: {self.drawn.text}, {self.pattern_way}, {self.drawn.counts.shape}"
        )

    def call(self, case, all_rows=False):
        """Case 0 has ordinary data, as have all cases of a second derivative."""
        is_tame = case in (0, "other") or self.transform.is_second_order
        drawn = self._pattern_of(case) if self.is_dynamic else self.drawn
        pattern = self._built(drawn) if self.is_dynamic else self.pattern
        dice = Dice(self.seed, "inputs", case)
        count = max(MOST_PAIRS // (math.prod(self.batch) * self.N * self.S), 4)
        rows = np.arange(self.T)
        if count < self.T and not (all_rows or self.transform.is_second_order):
            rows = np.unique([0, self.T - 1, *dice.choice(self.T, count - 2, replace=False)])
        call = Call([], pattern, self.kind.has_layout, drawn.counts, rows)
        self._draw_inputs(call, dice, is_tame)

        for name in self.names:
            is_constant = name in self.constants
            data = Dice(self.seed, name, "constant" if is_constant else case)
            tame = self._has_tame_constants if is_constant else is_tame
            draw = Draw(self, call, Dice(self.seed, name), data, is_constant, tame)
            call.keywords[name] = KEYWORDS[name].draw(draw)
        call.operands |= dict(zip(("query", "key", "value"), call.inputs, strict=False))
        call.operands |= {x: call.keywords[x] for x in self.names if x not in self.constants}
        if self.pattern_way != "constant":
            call.operands["pattern"] = drawn.arrays if self.pattern_way == "traced" else pattern
        if self.transform.has_directions:
            call.directions = {name: self._direction(name, call, dice) for name in self.moving}
            if self.is_latent and "key" in self.moving:
                call.directions["value"] = call.directions["key"][..., : self.Dv]
        return call

    def _draw_inputs(self, call, dice, is_tame):
        T, S, N, K = self.T, self.S, self.N, self.K
        shapes = [(T, N, self.D), (S, K, self.D), (S, K, self.Dv), (T, N, self.Dv), (T, N)]
        q, k, v, d_out, d_lse = (dice.standard_normal(self.batch + x, self.wide) for x in shapes)
        largest = 4e3 if self.dtype == "float16" else 1e5
        size = (
            1
            if is_tame
            else dice.weighted({1: 8, 3: 2, 30: 1, 1e3: 2, largest: 2, 1e-3: 1, 1e-6: 1})
        )
        form = (
            "random" if is_tame else dice.weighted({"random": 6, "tied": 2, "rising": 1, "low": 1})
        )
        mean = 0 if is_tame else dice.weighted({0: 4, 2: 1, 100: 1})
        if form == "tied":  # With so few bits, a dot product is exact in any order.
            k = k[..., dice.integers(min(dice.one_of(1, 3, 20), S), size=S), :, :]
            q, k, size = np.round(4 * q) / 4, np.round(4 * k) / 4, 2.0 ** round(math.log2(size))
        elif form == "rising":  # The running maximum keeps moving.
            q, k = q + 1, k + np.linspace(-4, 4, S, dtype=self.wide)[:, None, None]
        elif form == "low":  # Every score is far below 0.
            q, k = q + 3, k - 3
        unchecked = np.setdiff1d(np.arange(T), call.rows)
        d_out[..., unchecked, :, :] = d_lse[..., unchecked, :] = 0
        call.inputs = [
            x.astype(jnp.dtype(self.dtype)) for x in (q * size, k * size, v + mean, d_out)
        ]
        if self.is_latent:
            call.inputs[2] = call.inputs[1][..., : self.Dv]
        call.inputs.append(d_lse * self.returns_lse)
        call.notes.append(f"{form} scores, q and k times {size:g}, values with mean {mean}")

    def _direction(self, name, call, dice):
        x = np.asarray(call.operands[name])
        if self.transform.is_second_order:
            factors = dice.uniform(-1, 1, x.shape)
            return (np.nan_to_num(x.astype(np.float64), neginf=0) * factors).astype(x.dtype)
        # Small enough that the logits' tangents fit in float16.
        sizes = {
            "scale": 1 / self.D / max(float(abs(call.inputs[0]).max()), 1),
            "alibi_slopes": 1
            / (self.S + abs(np.float64(call.keywords.get("query_offset", 0))).max()),
        }
        return np.asarray(dice.standard_normal(x.shape) * sizes.get(name, 1)).astype(x.dtype)


class Draw(NamedTuple):
    """A keyword draws from `form` what decides the compiled program, and from `data` the rest."""

    program: Program
    call: Call
    form: Dice
    data: Dice
    is_constant: bool
    is_tame: bool

    def among(self, ordinary, extreme):
        return self.data.one_of(*(ordinary if self.is_tame or self.data.chance(0.55) else extreme))

    def some_axes(self, shape):
        """A shape that broadcasts to it, and is not too large to draw."""
        shape = [self.form.one_of(n, n, n, 1) for n in shape][self.form.below(len(shape)) :]
        if math.prod(shape) > 6 * MOST_PAIRS:
            shape[-2] = 1
        return tuple(shape)

    @property
    def integer(self):
        """The widest type that reaches the library whole."""
        return np.int64 if self.is_constant or self.program.x64 else np.int32


def query_offset(draw):
    p, data = draw.program, draw.data
    shape = draw.form.one_of((), p.batch)
    room = (p.S if p.pattern is None or p.height == p.T else p.height) - p.T
    offsets = np.asarray(data.integers(-2, max(room, 0) + 4, shape))
    if data.chance(0.3):
        offsets = np.full(shape, max(room, 0))
    far = [
        3 * 2**29,
        2**31 - 1,
        2**24 + 1,
        -(2**31),
        *[2**32 + 5, 2**40] * (draw.integer is np.int64),
    ]
    if position := draw.among([0], [0, data.one_of(*far)]):
        offsets = np.where(data.random(shape) < 0.7, position, offsets)
    if draw.is_constant and p.pattern is not None:  # A concrete offset past the last row raises.
        offsets = np.minimum(offsets, p.height - 1)
    return np.asarray(offsets, draw.integer)


def segment_ids(draw):
    p, data = draw.program, draw.data
    # Some agree in one half, and some in a weighted sum of the two.
    wide = [0, 2**32, 0x1E3779B1, 2**33, 2**32 + 1, 1, -1, 2**32 - 1, -(2**63), 2**63 - 1]
    extreme = wide if draw.integer is np.int64 else [0, -1, 2**31 - 1, -(2**31), 2**24, 2**24 + 1]
    labels = data.permutation(np.array(draw.among([range(-5, 35)], [extreme]), draw.integer))
    longest = max(p.T, p.S)
    starts = data.random((*p.batch, longest)) < data.one_of(2 / longest, 6 / longest, 0.5)
    ids = labels[np.cumsum(starts, axis=-1) % len(labels)]
    return ids if p.T == p.S and draw.form.chance(0.5) else (ids[..., -p.T :], ids[..., : p.S])


def key_range(draw):
    p, data = draw.program, draw.data
    # A bound with one axis is refused where it could be read for each example too.
    shapes = [(), (*p.batch, 1), (*p.batch, p.T), *[(p.T,)] * (p.T not in p.batch)]
    start = data.integers(-20, p.S // 2 + 1, draw.form.one_of(*shapes))
    stop = data.integers(p.S // 3, p.S + 50, draw.form.one_of(*shapes))
    limits = np.iinfo(draw.integer)
    start, stop = draw.among(
        [(start, stop)], [(start * 0 + limits.min, stop), (start, stop * 0 + limits.max)]
    )
    return np.asarray(start, draw.integer), np.asarray(stop, draw.integer)


def key_mask(draw):
    p, data = draw.program, draw.data
    lengths = data.integers(p.S + 1, size=(*p.batch, 1))
    scattered = data.random((*p.batch, p.S)) < 0.9
    used = data.one_of(scattered, np.arange(p.S) < lengths, np.arange(p.S) >= lengths)
    if poison := draw.among([0], [np.nan, np.nan, np.inf]):
        draw.call.inputs[1][~used] = draw.call.inputs[2][~used] = poison
        draw.call.notes.append(f"{poison} under key_mask")
    return used.astype(draw.form.one_of(bool, np.int32, np.float32))


def mask(draw):
    p = draw.program
    kept = random_kept(draw.data, draw.some_axes((*p.batch, p.N, p.T, p.S)))
    return kept.astype(draw.form.one_of(bool, np.float32))


def random_kept(dice, shape):
    """Scattered or as left padding leaves it, and perhaps with rows that keep nothing."""
    kept = dice.random(shape) < dice.one_of(0.85, 0.85, 0.1)
    if dice.chance(0.3):
        kept = np.broadcast_to(np.arange(shape[-1]) >= dice.below(shape[-1]), shape)
    return kept & (dice.random((*shape[:-1], 1)) >= dice.one_of(0, 0.2))


def additive(draw, name, shape, dtype, may_be_lowest=True):
    """Ordinary biases, or a mask written as one."""
    lowest = float(jnp.finfo(dtype).min)
    fills = [-1e4, max(-1e9, lowest), -np.inf, *[lowest] * may_be_lowest]
    fill = draw.among([None, None, -np.inf], fills)
    values = draw.data.standard_normal(shape) * draw.among([1], [0, 0, 1, 20])
    if fill is not None:
        draw.call.notes.append(f"{name} masks with {fill:g}")
        values = np.where(random_kept(draw.data, shape), values, fill)
    return values.astype(dtype)


def bias(draw):
    p = draw.program
    dtype = draw.form.one_of(p.wide, p.wide, jnp.dtype(p.dtype))
    return additive(draw, "bias", draw.some_axes((*p.batch, p.N, p.T, p.S)), dtype)


def sparse_bias(draw):
    p = draw.program
    shape = draw.form.one_of((), (p.N,), (*p.batch, 1), (*p.batch, p.N)) + p.layout
    return additive(draw, "sparse_bias", shape, p.wide, may_be_lowest="bias" not in p.names)


def scale(draw):
    value = draw.among([0.7, 1.1, -1.3], [0.0, 1e-3, 0.7, 3.0]) / math.sqrt(draw.program.D)
    return value if draw.is_constant else draw.program.wide(value)


def alibi_slopes(draw):
    size = draw.among([0.05], [1, -0.01, 0, 2**-30, 2**-30])
    return (size * draw.data.random(draw.program.N)).astype(draw.program.wide)


def sinks(draw):
    values = 3 * draw.data.standard_normal(draw.program.N)
    extreme = draw.among([None], [100, -100, 2e4, -2e4, 1e30, -1e30, 1e-30, -np.inf])
    if extreme is not None:
        values[draw.data.random(values.shape) < 0.7] = extreme
    return values.astype(draw.program.wide)


def softcap(draw):
    return draw.among([1.5, 30.0, 50.0], [1e-20, 1e-3, 1e4, 1e20, 1e37, 1e38, 1e39])


def dropout_rate(draw):
    call = draw.call
    # The key is traced, so it changes with the rest of the case.
    words = np.frombuffer(call.inputs[3].tobytes(), np.uint8).sum(), draw.form.below(2**32)
    call.keywords["dropout_rng"] = call.operands["dropout_rng"] = np.array(words, np.uint32)
    call.keywords["broadcast_dropout"] = draw.form.chance(0.5)
    return draw.form.one_of(0.1, 0.6)


# For NumPy and JAX alike. These are linear, as the oracle needs: see random_programs.py for others.
_COLUMNS = {
    "i - j": lambda i, j: i - j,
    "(i - j) // 16": lambda i, j: (i - j) // 16,
    "i": lambda i, j: i,
    "j": lambda i, j: j,
    "0": lambda i, j: 0,
    "3 * i + j * j": lambda i, j: 3 * i + j * j,
}
_KEEPS = {
    "documents": lambda x, b, h, i, j: x[b, i % x.shape[1]] == x[b, j],
    "a window for each head": lambda x, b, h, i, j: abs(i - j) < 40 + 90 * h + x[b, 0],
    "a prefix": lambda x, b, h, i, j: (j <= i) | (x[b, j] == 0),
    "stripes": lambda x, b, h, i, j: (i - j) % (2 + x[b, -1]) == 0,
}


def score_mod(draw):
    p, name = draw.program, draw.form.one_of(*_COLUMNS)
    examples, heads = (draw.form.one_of(n, 1) for n in (math.prod(p.batch), p.N))
    table = draw.data.standard_normal((examples, heads, 37)) * draw.among([1], [0, 20])
    table[draw.data.random(table.shape) < draw.data.one_of(0, 0, 0.2)] = -np.inf

    def term(x, b, h, i, j):
        return x[b % examples, h % heads, _COLUMNS[name](i, j) % 37]

    draw.call.functions["score_mod"] = term
    draw.call.notes.append(f"score_mod adds a table by {name}")
    return table.astype(p.wide)


def mask_mod(draw):
    p, name = draw.program, draw.form.one_of(*_KEEPS)
    starts = draw.data.random((math.prod(p.batch), p.S)) < 3 / p.S
    draw.call.functions["mask_mod"] = _KEEPS[name]
    draw.call.notes.append(f"mask_mod keeps {name}")
    return np.cumsum(starts, axis=-1, dtype=np.int32)


class Keyword(NamedTuple):
    draw: Callable
    share: float = 0.25
    is_static: bool = False
    is_smooth: bool = False


KEYWORDS = {
    "is_causal": Keyword(lambda _: True, 0.35, is_static=True),
    "query_offset": Keyword(query_offset, 0.35),
    "segment_ids": Keyword(segment_ids),
    "key_range": Keyword(key_range),
    "key_mask": Keyword(key_mask),
    "mask": Keyword(mask),
    "scale": Keyword(scale, 0.35, is_smooth=True),
    "bias": Keyword(bias, 0.35, is_smooth=True),
    "sparse_bias": Keyword(sparse_bias, is_smooth=True),
    "alibi_slopes": Keyword(alibi_slopes, is_smooth=True),
    "sinks": Keyword(sinks, is_smooth=True),
    "softcap": Keyword(softcap, is_static=True),
    "score_mod": Keyword(score_mod, is_smooth=True),
    "mask_mod": Keyword(mask_mod, 0.2),
    "dropout_rate": Keyword(dropout_rate, 0.15, is_static=True),
    "reproducible": Keyword(lambda _: True, is_static=True),
}
