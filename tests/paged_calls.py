"""Seeded random calls of `paged_attention`, and their results in NumPy float64.

Every slot that a call must not read holds NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from oracle import DTYPES
from random_patterns import Dice, count_lists, grid_of, random_lists, random_rule
from scipy.special import logsumexp

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

KEYWORDS = "scale softcap sinks alibi_slopes score_mod mask_mod key_scale value_scale".split()


def score_mod(xp, table):
    return lambda s, b, h, i, j: (
        s * table[b, j % 7] + xp.cos((i - j) * table[0, h % 7]) + table[b, i % 7]
    )


def mask_mod(limits):
    return lambda b, h, i, j: (i + j + h) % 5 < limits[b]


def in_16_bits(seed, **choices):
    """What a GPU runs on tensor cores, with enough keys to be split."""
    dice = Dice(seed, "in 16 bits")
    defaults = {
        "dtype": dice.one_of("bfloat16", "float16"),
        "widths": dice.one_of((64, 64), (24, 72), (128, 128), (256, 136)),
        "group": dice.one_of(1, 4, 5, 70),
        "key_heads": dice.one_of(1, 2),
        "sequences": 3,
        "room": 900,
        "queries": dice.one_of(1, 5, 40),
        "transform": "jit",
    }
    return PagedProgram(seed, **defaults | choices)


class PagedProgram:
    """What is compiled once. `choices` replace draws."""

    def __init__(self, seed, **choices):
        self.seed, dice = seed, Dice(seed, "paged")
        self.dtype = dice.one_of(*DTYPES)
        self.stored = [dice.one_of(None, None, "float8_e4m3fn", "int8")] * 2
        self.stored[1] = dice.one_of(*self.stored, None, "int8")
        self.page_size = dice.one_of(1, 3, 16, 16, 64, 130)
        self.sequences, self.room = dice.one_of(1, 2, 3, 7), dice.one_of(5, 127, 129, 300, 520)
        self.key_heads, self.group = dice.one_of(1, 2, 4), dice.one_of(1, 1, 2, 5)
        self.widths = dice.one_of((1, 1), (16, 16), (20, 72), (64, 64), (130, 67))
        self.is_latent, self.is_ragged, self.is_causal = map(dice.chance, (0.2, 0.5, 0.8))
        self.queries = dice.one_of(1, 1, 2, 5, 33, 150)
        self.kind = dice.one_of("none", "mask", "mask", "masks", "top_k", "blocks")
        self.block = dice.one_of((1, 1), (1, 4), (1, 64), (8, 16), (256, 8))
        self.names = [name for name in KEYWORDS if dice.chance(0.3)]
        self.transform = dice.one_of("jit", "jit", "jit", "vmap", "Auto", "Explicit")
        vars(self).update(choices)

        self.heads, self.room = (
            self.key_heads * self.group,
            -(-self.room // self.page_size) * self.page_size,
        )
        self.shape = (
            (self.queries + 2 * self.sequences,)
            if self.is_ragged
            else (self.sequences, self.queries)
        )
        self.pages = self.sequences * self.room // self.page_size + 1
        self.leading = dice.one_of(1, self.sequences), dice.one_of(1, self.key_heads, self.heads)
        self.listed_keys, self.list_length = (
            dice.one_of(self.room, 1 + dice.below(self.room)),
            dice.one_of(1, 9, 140),
        )
        pool = self.pages, self.page_size, self.key_heads
        self.scale_shapes = [tuple(dice.one_of(1, n) for n in pool) for _ in range(2)]
        self.traced_scale, self.rule, self.rule_text = dice.chance(0.5), None, ""
        if self.kind == "mask":
            self.rule, self.rule_text = random_rule(dice, (self.room,) * 2)
        elif self.kind == "masks":
            layout = dice.random((*self.leading, *grid_of((self.room,) * 2, (32, 64)))) < 0.6
            self.rule = masks.blocks(layout, (32, 64))

    def __repr__(self):
        return str({name: x for name, x in vars(self).items() if name != "rule"})

    def call(self, case):
        """The arrays of one case."""
        dice, width = Dice(self.seed, "paged", case), self.room // self.page_size
        edges = [0, 1, 127, 128, 129, self.room, self.room, *dice.integers(self.room + 1, size=6)]
        lengths = dice.choice(edges, self.sequences).clip(max=self.room)
        table = dice.permutation(self.pages)[1:].reshape(self.sequences, width)
        table[-1, : width // 3] = table[0, : width // 3]
        lost = dice.choice([-1, -5, self.pages, 2**31 - 1], table.shape)
        table = np.where(dice.random(table.shape) < dice.one_of(0, 0, 0.3), lost, table)
        x = {
            "query": dice.normal(size=(*self.shape, self.heads, self.widths[0]))
            * dice.one_of(1, 1, 1e-3, 30),
            "page_table": table.astype(np.int32),
            "lengths": lengths.astype(np.int32),
            "sinks": dice.normal(size=self.heads),
            "alibi_slopes": dice.random(self.heads) / 8,
            "scale": np.array(dice.normal() / 4 if self.traced_scale else -0.2),
            "score_mod": dice.normal(size=(self.sequences, 7)),
        }
        wide = np.float64 if self.dtype == "float64" else np.float32
        x = {name: a.astype(wide) if a.dtype.kind == "f" else a for name, a in x.items()}
        x["query"] = x["query"].astype(jnp.dtype(self.dtype))
        x["mask_mod"] = dice.integers(6, size=self.sequences, dtype=np.int32)
        if self.is_ragged:
            shares = dice.dirichlet([0.3] * (self.sequences + 1))
            x["query_lengths"] = dice.multinomial(self.shape[0], shares)[:-1].astype(np.int32)
        if self.kind in ("top_k", "blocks"):
            grid = grid_of(
                (self.shape[-1], self.listed_keys), self.block if self.kind == "blocks" else (1, 1)
            )
            x["lists"] = random_lists(
                dice, (*self.leading[self.is_ragged :], grid[0], self.list_length), grid[1]
            )

        is_read = np.zeros((self.pages, self.page_size), bool)
        for b, _, _, counts in self._sequences(x):
            is_read[self._slots(x, b, np.flatnonzero(counts.any(axis=(0, 1))))] = True
        for name, stored, size, shape in zip(
            ("key", "value"), self.stored, self.widths, self.scale_shapes, strict=True
        ):
            entries = dice.normal(size=(*is_read.shape, self.key_heads, size)) + dice.one_of(
                0, 0, 3
            )
            if stored == "int8":
                entries = np.round(20 * entries).clip(-128, 127)
            else:
                entries[~is_read] = np.nan
            x[f"{name}_pages"] = entries.astype(jnp.dtype(stored or self.dtype))
            scales = (0.5 + dice.random(shape).astype(wide)) / (20 if stored == "int8" else 1)
            if shape[:2] == is_read.shape:
                scales[~is_read] = np.nan
            x[f"{name}_scale"] = scales
        return x

    def attend(self, backend, x):
        keywords = {name: x.get(name) for name in self.names}
        forms = {
            "softcap": lambda _: 3.0,
            "scale": lambda scale: scale if self.traced_scale else -0.2,
            "score_mod": lambda table: score_mod(jnp, table),
            "mask_mod": mask_mod,
        }
        keywords |= {name: form(keywords[name]) for name, form in forms.items() if name in keywords}
        if self.is_latent:
            keywords |= {"value_size": min(self.widths), "value_scale": None}
        pattern = self.rule
        if self.kind == "top_k":
            pattern = jsa.TopKPattern(x["lists"], self.listed_keys)
        elif self.kind == "blocks":
            pattern = jsa.BlockPattern.from_indices(
                x["lists"], self.block, (self.shape[-1], self.listed_keys)
            )
        return jsa.paged_attention(
            *(x["query"], x["key_pages"], None if self.is_latent else x["value_pages"]),
            *(x["page_table"], x["lengths"], pattern),
            query_lengths=x.get("query_lengths"),
            is_causal=self.is_causal,
            return_lse=True,
            precision="highest",
            backend=backend,
            **keywords,
        )

    def compiled(self, backend):
        def run(x):
            if self.transform != "vmap":
                return self.attend(backend, x)
            mapped = [
                name for name in sorted(x) if Dice(self.seed, name).chance(0.5) or name == "lengths"
            ]
            pairs = {name: jnp.stack([jnp.zeros_like(x[name]), x[name]]) for name in mapped}
            return [y[1] for y in jax.vmap(lambda some: self.attend(backend, x | some))(pairs)]

        def on_a_mesh(x):
            devices = jax.devices(jax.config.jax_default_device.platform)[:4]
            count = np.gcd(len(devices), self.heads)
            mesh = jax.make_mesh(
                (count,),
                ("heads",),
                (getattr(jax.sharding.AxisType, self.transform),),
                devices=devices[:count],
            )

            def placed(name, a):
                splits = name in ("query", "key_pages", "value_pages") and a.shape[-2] % count == 0
                return jax.device_put(
                    a,
                    jax.NamedSharding(
                        mesh, jax.P(*[None] * (a.ndim - 2), "heads") if splits else jax.P()
                    ),
                )

            with jax.set_mesh(mesh):
                return jitted({name: placed(name, a) for name, a in x.items()})

        jitted = jax.jit(run)
        function = jitted if self.transform in ("jit", "vmap") else on_a_mesh

        def with_its_dtypes(x):
            with jax.enable_x64(self.dtype == "float64"):
                return jax.device_get(function(x))

        return with_its_dtypes

    def _slots(self, x, b, positions):
        return x["page_table"][b, positions // self.page_size], positions % self.page_size

    def _sequences(self, x):
        """Each one's number, tokens and positions, and how often each pair `[N, T, S]` counts."""
        sizes, j = x.get("query_lengths", [self.shape[-1]] * self.sequences), np.arange(self.room)
        for b, (size, end, length) in enumerate(
            zip(sizes, np.cumsum(sizes), x["lengths"], strict=True)
        ):
            i = np.arange(max(length - size, 0), length)
            tokens, page = end - length + i, self._slots(x, b, j)[0]
            counts = np.ones((1, 1, len(i), self.room), int)
            if self.rule is not None:
                counts = np.array(self.rule.to_dense((self.room,) * 2), ndmin=4)[:, :, i]
            elif "lists" in x:
                height, width = self.block if self.kind == "blocks" else (1, 1)
                listed = np.array(count_lists(x["lists"], self.room), ndmin=4)
                counts = listed[:, :, tokens % self.shape[-1] // height][..., j // width] * (
                    j < self.listed_keys
                )
                counts = counts > 0 if self.kind == "blocks" else counts
            counts = counts[b % len(counts)].repeat(self.heads // counts.shape[1], axis=0)
            counts = counts * ((j < length) & (page >= 0) & (page < self.pages))
            yield b, tokens, i, counts * (j <= i[:, None]) if self.is_causal else counts

    def expected(self, x):
        """Out, lse, and the largest size that a logit's terms or a value had."""
        given = {name: x[name].astype(np.float64) for name in self.names if name in x}
        key, value = (
            x[f"{name}_pages"].astype(np.float64)
            * np.expand_dims(given.get(f"{name}_scale", 1), -1)
            for name in ("key", "value")
        )
        value = key[..., : min(self.widths)] if self.is_latent else value
        query = x["query"].astype(np.float64).reshape(-1, self.heads, self.widths[0])
        query *= given.get("scale", self.widths[0] ** -0.5)
        out, lse = np.zeros((*query.shape[:2], value.shape[-1])), np.full(query.shape[:2], -np.inf)
        h, largest = np.arange(self.heads)[:, None, None], 1
        for b, tokens, i, counts in self._sequences(x):
            i, j = i[:, None], np.flatnonzero(counts.any(axis=(0, 1)))
            k, v = (
                a[self._slots(x, b, j)].repeat(self.group, axis=1).swapaxes(0, 1)
                for a in (key, value)
            )
            q, counts = query[tokens].swapaxes(0, 1), counts[..., j]
            logits, sizes = q @ k.mT, abs(q) @ abs(k).mT
            if "softcap" in self.names:
                logits = 3 * np.tanh(logits / 3)
            if "alibi_slopes" in given:
                logits -= given["alibi_slopes"][h] * abs(i - j)
            if "score_mod" in given:
                logits, sizes = (
                    score_mod(np, given["score_mod"])(logits, b, h, i, j),
                    3 * sizes + abs(i - j),
                )
            if "mask_mod" in given:
                counts = counts * mask_mod(x["mask_mod"])(b, h, i, j)
            largest = max(largest, (sizes + abs(logits)).max(initial=0))
            logits = np.where(counts, logits + np.log(np.maximum(counts, 1.0)), -np.inf)
            totals = logsumexp(
                np.pad(logits, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf), -1
            )
            totals = np.logaddexp(totals, given["sinks"][:, None]) if "sinks" in given else totals
            weights = np.exp(logits - np.where(np.isinf(totals), 0, totals)[..., None])
            out[tokens], lse[tokens] = (weights @ v).swapaxes(0, 1), totals.T
        return (
            out.reshape(*self.shape, *out.shape[1:]),
            lse.reshape(*self.shape, -1),
            largest,
            np.nanmax(abs(value), initial=0),
        )

    def errors(self, x, results, backend):
        """Beyond the rounding of the result, and that of the logits in the accumulators' dtype."""
        *expected, largest_logit, largest_value = self.expected(x)
        slack = 8 * float(jnp.finfo(results[1].dtype).eps) * largest_logit
        rounded = 0
        has_kernels = backend.keyword is None and not np.any(np.mod(self.widths, 8))
        if has_kernels and backend.platform == "gpu" and "16" in self.dtype:
            # Weights, scaled weights and a split's result are each rounded. tanh is approximate.
            rounded = 1.5 * float(jnp.finfo(self.dtype).eps) * largest_value
            gain = abs(x["score_mod"]).max() if "score_mod" in self.names else 1
            slack += 3 * 2.0**-11 * gain * ("softcap" in self.names)
        found = []
        for name, result, exact, size in zip(
            ("out", "lse"), results, expected, (largest_value, 1), strict=True
        ):
            kind = jnp.finfo(result.dtype)
            atol = slack * size + rounded * (name == "out") + float(kind.smallest_subnormal)
            if result.shape != exact.shape:
                found.append(f"{name} has shape {result.shape}")
            elif (
                off := ~np.isclose(result.astype(np.float64), exact, float(kind.eps), atol)
            ).any():
                found.append(
                    f"{name} is off at {np.argwhere(off)[0]}: {result[off][0]} for {exact[off][0]}"
                )
        return found
