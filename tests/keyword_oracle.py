"""Attention with every keyword in NumPy float64, and how far rounding may move each result.

It reads a call's arguments itself, so it also sees the faults that `jsa.reference` shares with the
kernels. A result's *noise* is the root of the summed squares of the most that each rounding on the
way can move it. The roundings allowed are FlashAttention's: sums and the softmax in float32 or
wider; weights, dS and results in the inputs' dtype; delta from the rounded output.
"""

import math

import jax
import numpy as np
from rounding import SPREAD, Estimate

from jax_sparse_attn._frontend.dropout import draws
from jax_sparse_attn._frontend.keywords import Sizes


def squares(x):
    return (x * x).sum(axis=-1, keepdims=True)


def total(x):
    return x.sum(axis=-1, keepdims=True)


def fingerprints(x):
    """A row of numbers, which are equal for equal tokens."""
    return total(x * np.cos(np.arange(x.shape[-1]))).mT


def sum_to(x, shape):
    x = x.sum(axis=tuple(range(x.ndim - len(shape))))
    return x.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def swap_heads(x):
    return x.swapaxes(-2, -3)


_draws = jax.jit(draws, static_argnums=(1, 3))


class Oracle:
    """For the queries in `call.rows`. Tables over pairs are `[..., N, rows, S]`."""

    def __init__(self, call, units):
        self.call, self.units, self.given = call, units, call.keywords
        *batch, self.T, self.N, D = call.inputs[0].shape
        self.batch, (self.S, self.K) = tuple(batch), call.inputs[1].shape[-3:-1]
        self.shape = (*batch, self.N, len(call.rows), self.S)
        offsets = np.broadcast_to(np.int64(self.given.get("query_offset", 0)), self.batch)
        self.offsets = offsets[..., None, None, None]
        self.i, self.j = self.offsets + call.rows[:, None], np.arange(self.S)
        self.distance = abs(self.i - self.j).astype(np.float64)
        # Past all keys, ALiBi's common part moves the sinks instead, and comes off the lse again.
        # The slopes' derivative is then a difference of two terms of this size.
        self.excess = abs(self.offsets - self.offsets.clip(-self.T, self.S)) * (
            "sinks" in self.given and "score_mod" not in self.given
        )
        self.scale = float(self.given.get("scale", D**-0.5))
        self.q, self.k, self.v = self.queries(call.inputs[0]), *map(self.keys, call.inputs[1:3])
        self.twins, self.copies = self._twins()
        self.is_latent = np.array_equal(self.k[..., : self.v.shape[-1]], self.v)
        self._read_pattern()
        self.logits, added = self._logits()
        self._softmax(self.logits, added)
        self.dropout = self._dropout()
        self.dropped = self.weights.map(lambda x: x * self.dropout)
        self.out = self.product(self.dropped, self.v)

    def queries(self, x):
        return swap_heads(np.asarray(x[..., self.call.rows, :, :], np.float64))

    def keys(self, x):
        used = np.asarray(self.given.get("key_mask", 1))[..., None, None] != 0
        return self.by_head(swap_heads(np.where(used, np.asarray(x, np.float64), 0)))

    def by_head(self, x, axis=-3):
        return x.repeat(self.N // x.shape[axis], axis=axis)

    def sum_groups(self, x):
        return x.reshape(*self.batch, self.K, -1, *x.shape[-2:]).sum(axis=-3)

    def pairs(self, x):
        """From what broadcasts to `[..., N, T, S]`."""
        x = np.atleast_2d(x)
        return np.asarray(x if x.shape[-2] == 1 else x[..., self.call.rows, :], np.float64)

    def function(self, name, array):
        """What a `score_mod` adds to each pair, or a `mask_mod` gives, if it reads this array."""
        b = np.arange(math.prod(self.batch)).reshape(*self.batch, 1, 1, 1)
        at = (x.astype(np.int32) for x in (b, np.arange(self.N)[:, None, None], self.i, self.j))
        return np.broadcast_to(self.call.functions[name](array, *at), self.shape)

    def all_rows(self, x):
        whole = np.zeros((*x.shape[:-2], self.T, x.shape[-1]))
        whole[..., self.call.rows, :] = x
        return whole

    def dot(self, a, b):
        """Over the channels. Each partial sum is rounded."""
        value, size = a @ b.mT, math.sqrt(a.shape[-1])
        norms, units = np.sqrt(squares(a)) * np.sqrt(squares(b)).mT, self.units
        noise = (units.wide * (1 + size / 2) + units.operand) * abs(value)
        noise += units.truncation * a.shape[-1] / 32 * abs(value)  # 16 channels a step
        return Estimate(value, noise + (units.wide / 2 + units.operand / size) * norms)

    def product(self, a, b, underflow=1, by_key=False):
        """Over the tokens, with `a` rounded to the inputs' dtype."""
        value, units = a.value @ b, self.units
        unit = units.narrow**2 + units.operand**2 + units.wide**2 * total(a.value != 0) / 2
        # Twins' logits are rounded alike, so their errors add up and do not average out.
        of_terms = (1 if by_key else self.copies) * a.noise**2 + unit * a.value**2
        variance = (unit + self.common_noise**2) * value**2
        if units.underflow > 1e-20:  # In float16, many small weights may be lost together.
            lost = a.value.clip(-units.underflow * underflow, units.underflow * underflow)
            of_terms, variance = of_terms + lost**2, variance + (lost @ b) ** 2
        variance += of_terms @ (b * b)
        if self.is_latent and not by_key:
            # Values that are keys follow the weights, so a running sum may far outgrow the last.
            half = b.shape[-2] // 2
            running = a.value[..., :half] @ b[..., :half, :]
            variance += units.wide**2 * total(a.value != 0) / 2 * running**2
        # A pair that is listed again adds the very same term, which rounds the same way each time.
        # So does a twin.
        again = self.further.mT if by_key else self.further + self.twins
        further = total(again * (a.value != 0))
        lean = 0
        if further.any():
            running = value**2 + a.value**2 @ (b * b)
            if by_key:  # The heads of a group add to one running sum.
                running = self.by_head(self.sum_groups(running))
            lean = units.wide / 2 * further * np.sqrt(running) / SPREAD
        return Estimate(value, np.sqrt(variance) + lean + units.underflow)

    def _twins(self):
        """The tokens whose key and value are both those of an earlier one, and how many tokens
        have each one's key and value: both `[..., N, 1, S]`.
        """
        of_keys, of_values = (fingerprints(x) for x in (self.k, self.v))
        both = of_keys + 1j * of_values
        order = both.argsort(axis=-1, kind="stable")
        repeats = np.diff(np.take_along_axis(both, order, -1), prepend=np.nan) == 0
        groups = (~repeats).cumsum() - 1
        copies = np.bincount(groups)[groups].reshape(repeats.shape)
        return (np.take_along_axis(x, order.argsort(axis=-1), -1) for x in (repeats, copies))

    def _read_pattern(self):
        """How often each pair counts, and the largest `sparse_bias` among its entries."""
        counts = self.call.counts
        counts = counts.reshape((1,) * (len(self.shape) - counts.ndim) + counts.shape)
        height = counts.shape[-2]
        is_own = self.call.has_layout and height == self.T < self.S
        first = self.offsets * (not is_own)
        self.sparse_bias, self.repeats = 0.0, False
        if self.call.pattern is None:
            self.counts = 1
        elif "sparse_bias" not in self.given:
            rows = first + self.call.rows[:, None]
            inside = (rows >= 0) & (rows < height)
            self.counts = self.by_head(inside * np.take_along_axis(counts, rows * inside, axis=-2))
        else:
            return self._read_entries(counts.shape[:-2], first[..., 0])
        self.further = np.atleast_2d(np.maximum(self.counts, 1) - 1)

    def _read_entries(self, leading, first):
        coords = jax.device_get(self.call.pattern.coords())
        self.layout = coords[0].shape[len(self.call.pattern.batch_shape) :]
        shape = (*self.shape[:-2], math.prod(self.layout))
        rows, columns = (
            np.broadcast_to(self.by_head(x.reshape(*leading, shape[-1]), -2), shape) for x in coords
        )
        place_of_row = np.full(self.T + 1, -1)
        place_of_row[self.call.rows] = np.arange(len(self.call.rows))
        places = place_of_row[np.clip(rows - first, -1, self.T)]
        self.stored = (rows >= 0) & (places >= 0)
        where = *np.nonzero(self.stored)[:-1], places[self.stored], columns[self.stored]
        self.pair_of = np.ravel_multi_index(where, self.shape)

        biases = self.entries(self.given["sparse_bias"])
        largest = np.full(math.prod(self.shape), -np.inf)
        np.maximum.at(largest, self.pair_of, biases)
        largest[np.isneginf(largest)] = 0
        factors = np.exp(biases - largest[self.pair_of])
        self.sparse_bias, self.counts = largest.reshape(self.shape), self.by_pair(factors)
        self.further = np.maximum(self.by_pair(np.ones_like(factors)), 1) - 1
        self.repeats = self.further > 0
        self.shares = factors / np.maximum(self.counts.ravel()[self.pair_of], 1)

    def entries(self, x):
        whole = np.broadcast_to(np.asarray(x, np.float64), (*self.shape[:-2], *self.layout))
        return whole.reshape(self.stored.shape)[self.stored]

    def by_pair(self, entries):
        return np.bincount(self.pair_of, entries, math.prod(self.shape)).reshape(self.shape)

    def _kept(self):
        given, rows, j = self.given, self.call.rows, self.j
        kept = np.broadcast_to(self.counts > 0, self.shape) & (
            self.pairs(given.get("mask", 1)) != 0
        )
        if given.get("is_causal"):
            kept &= j <= self.i
        if "mask_mod" in given:
            kept &= self.function("mask_mod", given["mask_mod"])
        if "key_mask" in given:
            kept &= given["key_mask"][..., None, None, :] != 0
        if "segment_ids" in given:
            ids = given["segment_ids"]
            of_queries, of_keys = ids if isinstance(ids, tuple) else (ids, ids)
            kept &= of_queries[..., None, rows, None] == of_keys[..., None, None, :]
        if "key_range" in given:
            start, stop = (
                np.broadcast_to(x, (*self.batch, self.T))[..., None, rows, None]
                for x in given["key_range"]
            )
            kept &= (start <= j) & (j < stop)
        return kept

    def _scores(self):
        self.products = self.dot(self.q, self.k)
        scores, noise = self.scale * self.products.value, abs(self.scale) * self.products.noise
        self.cap_slope = Estimate(1.0, 0.0)
        if cap := self.given.get("softcap"):
            tanh = np.tanh(scores / cap)
            steepest = 1 - np.tanh(np.maximum(abs(scores) - SPREAD * noise, 0) / cap) ** 2
            slope = 1 - tanh**2
            slope_noise = (steepest - slope) / 2 + 2 * self.units.tanh * tanh**2 + self.units.wide
            self.cap_slope, scores = Estimate(slope, slope_noise), cap * tanh
            noise = np.minimum(noise * steepest, cap) + self.units.tanh * abs(scores)
        return scores, noise

    def _logits(self):
        """Their values, their noise, and what is added to the scores."""
        (scores, noise), unit = self._scores(), self.units.wide
        bias = self.pairs(self.given.get("bias", 0))
        kept, bias = self._kept() & (bias > -np.inf), np.where(bias > -np.inf, bias, 0)
        added, size = bias + self.sparse_bias, abs(scores)
        if "alibi_slopes" in self.given:
            alibi = np.reshape(self.given["alibi_slopes"], (-1, 1, 1)) * self.distance
            added, size = added - alibi, size + 2 * abs(alibi)
        if "score_mod" in self.given:
            term = self.function("score_mod", np.float64(self.given["score_mod"]))
            kept, term = kept & (term > -np.inf), np.where(term > -np.inf, term, 0)
            noise = noise + unit * abs(scores + added)
            added, size = added + term, size + abs(term)
        larger = np.where(abs(bias) > abs(self.sparse_bias), bias, self.sparse_bias)
        size = size + np.minimum(abs(bias), abs(self.sparse_bias))
        logits, noise = scores + added, noise + unit * (size + abs(larger))
        # A bias such as -1e9 rounds all else away, in jax.nn too: the rounded logit is the truth.
        absorbed = kept & (size < unit / 4 * abs(larger)) & ~np.asarray(self.repeats)
        self.logit_noise = np.where(absorbed | ~kept, 0, np.minimum(noise, 1e100))
        self.absorbed = absorbed
        return np.where(kept, np.where(absorbed, larger, logits), -np.inf), added

    def _softmax(self, logits, added):
        def with_sink(x, sink):
            sinks = np.broadcast_to(sink, (*self.shape[:-1], 1))
            return np.concatenate([np.broadcast_to(x, self.shape), sinks], axis=-1)

        def at(x, places):
            return np.take_along_axis(
                np.broadcast_to(x, (*self.shape[:-1], x.shape[-1])), places, -1
            )

        # Equal keys with equal biases round alike, so nothing moves weight between them.
        best, unit = logits.argmax(axis=-1, keepdims=True), self.units.wide
        keys = fingerprints(self.k)
        added = np.broadcast_to(added, self.shape)
        tied = (keys == at(keys, best)) & (added == at(added, best))
        tied &= ~(self.repeats | at(np.broadcast_to(self.repeats, self.shape), best))
        tied |= self.j == best

        sinks = np.float64(self.given.get("sinks", -np.inf)).reshape(-1, 1, 1)
        logits = with_sink(logits, sinks)
        noise = with_sink(self.logit_noise, unit * abs(np.nan_to_num(sinks, neginf=0)))
        best = logits.argmax(axis=-1, keepdims=True)
        top, sink_wins = at(logits, best), best == self.S
        tied, is_empty = with_sink(tied & ~sink_wins, sink_wins), np.isneginf(top)
        gaps, counts = logits - np.where(is_empty, 0, top), with_sink(self.counts, 1)
        weights = counts * np.exp(gaps)
        sums = np.where(is_empty, 1, total(weights))
        weights /= sums
        lse = top + np.log(sums)

        # Not linearised: a logit's noise may be far above 1, and its gap larger still.
        highest = gaps + SPREAD * ~tied * np.sqrt(noise**2 + at(noise, best) ** 2)
        rise = (counts * np.exp(np.minimum(highest, 50)) / sums - weights) / SPREAD
        lean = self._lean_of_sums(gaps[..., :-1])
        nearest = gaps[..., :-1].max(axis=-1, keepdims=True, initial=-np.inf)
        self.gap_noise = unit * np.where(nearest > -750, -nearest, 0)  # Lower keys weigh nothing.
        # Shared by all weights of a row, so it never averages out.
        self.common_noise = 8 * unit + lean.max(axis=-2, keepdims=True, initial=0)
        own = unit * (
            4 + np.sqrt(total(weights != 0)) / 2 + np.minimum(abs(lse), self.units.whole_lse)
        )
        # An absorbed logit is exact, but its distance from the best is rounded as an exponent.
        exponent = unit * np.where(with_sink(self.absorbed, False), abs(gaps), 0)
        moved = np.minimum(rise + weights * (total(rise) + own + exponent), 1)
        most = np.minimum(weights + SPREAD * moved, 1)
        self.weights = Estimate(weights[..., :-1], moved[..., :-1])
        self.sink_weights, self.most = Estimate(weights[..., -1:], moved[..., -1:]), most[..., :-1]
        rounding = own + lean + unit * np.where(is_empty, 0, abs(lse))
        self.lse = Estimate(lse, total(most * noise) + rounding)
        # The reference in float64 rounds no score away.
        self.suits_reference = not (self.absorbed & (self.most > 0)).any()

    def _lean_of_sums(self, gaps):
        """The noise of each row's sum of weights, from roundings that are not independent.

        Weights that agree to within the last place of their running sum all round the same way.
        Each moves the sum by up to a unit of its size so far, which is half a unit on average.
        A weight of exactly 1 adds no rounding.
        """
        entries, unit = self.counts * (gaps > -np.inf), self.units.wide
        best = gaps.max(axis=-1, keepdims=True, initial=-np.inf)
        agree = (gaps >= best - 2 * unit * total(entries)) & (gaps != 0)
        return unit / 2 * total(entries * agree) / SPREAD

    def _dropout(self):
        if not (rate := self.given.get("dropout_rate")):
            return 1.0
        sizes, shared = Sizes(self.batch, self.N, self.T, self.S), self.given["broadcast_dropout"]
        words = _draws(self.given["dropout_rng"], sizes, self.offsets.astype(np.int32), shared)
        by_query, by_key = map(np.asarray, words)
        return (by_query[..., self.call.rows].mT * by_key >= int(rate * 2**32)) / (1 - rate)

    def outputs(self):
        return {"out": self.out.map(swap_heads), "lse": self.lse.map(lambda x: x[..., 0].mT)}

    def statistics(self):
        """What `return_max` and `attention_weights` give, if all rows are checked."""
        logits = np.broadcast_to(self.logits, self.shape)
        top, most = (x.max(axis=(-2, -1)) for x in (logits, logits + SPREAD * self.logit_noise))
        rise = np.where(np.isfinite(top), most, 0) - np.where(np.isfinite(top), top, 0)
        if 0 < self.given.get("softcap", 0) < 2**-60:  # The manual takes it as that.
            rise = rise + 2**-60
        weights, noise = self.weights
        return {
            "max": Estimate(
                top, rise / SPREAD + self.units.wide * np.nan_to_num(abs(top), posinf=0)
            ),
            "weights": Estimate(weights, noise + self.common_noise * weights),
        }

    def gradients(self, is_merged=False, is_second_order=False):
        """The gradients of biases and slopes are held to a delta that is not rounded.

        Not so if the call `is_merged` from softmaxes whose outputs are rounded, as a union is.
        """
        p, units, scale = self.weights, self.units, self.scale
        d_out, d_lse = (
            self.queries(x) for x in (self.call.inputs[3], self.call.inputs[4][..., None])
        )
        d_weights = self.dot(d_out, self.v).map(lambda x: x * self.dropout)
        lost, is_rounded = 0, is_merged or is_second_order
        if is_rounded:  # The output's cotangent is then itself a rounded result.
            lost = units.underflow
            rounding = np.sqrt((units.narrow * abs(d_out) + lost) ** 2 @ (self.v**2).mT)
            d_weights = Estimate(d_weights.value, d_weights.noise + rounding * self.dropout)
        terms = p.value * d_weights.value
        delta = total(terms) - d_lse
        fine = squares(p.noise * d_weights.value) + total(self.most * d_weights.noise) ** 2
        fine += (self.common_noise + total(p.noise)) ** 2 * total(terms) ** 2
        fine += (units.wide * d_lse) ** 2
        rough = fine + squares(self.out.noise * d_out) + units.narrow**2 * squares(terms)
        rough += (units.narrow * total(terms)) ** 2
        if is_merged:  # A side's output may be any kept value, however small its share.
            rough += (rounding * self.dropout * (self.most > 0)).max(-1, keepdims=True) ** 2
        # An output that is as wide as the sums is as good a source of delta as they are.
        fine = rough if is_rounded or units.narrow == units.wide else fine
        # Equal logits below a sink share the rounding of their gap, which moves the row's sum.
        mean = total(terms) / np.maximum(total(p.value), 1e-300)
        fine, rough = np.sqrt(fine + (self.gap_noise * (mean - delta)) ** 2), np.sqrt(rough)

        centred = d_weights.value - delta
        d_logits = Estimate(p.value * centred, p.noise * abs(centred) + self.most * d_weights.noise)
        if is_merged:  # What underflow takes from a side's cotangent meets that side's own weights.
            flushed = lost * np.sqrt(squares(self.v)).mT * self.dropout * (self.most > 0)
            d_logits = Estimate(d_logits.value, d_logits.noise + flushed)
        slope = self.cap_slope
        d_scores = Estimate(
            d_logits.value * slope.value,
            d_logits.noise * (slope.value + slope.noise) + abs(d_logits.value) * slope.noise,
        )
        # An error in delta moves a whole row of dS in proportion to the weights.
        by_delta = self.most * (slope.value + slope.noise) * rough
        # dS may be rounded before or after it is scaled. A scale of 0 has 2^-8 in its place.
        underflow = 1 / min(abs(scale) or 2**-8, 1)
        d_query = self.product(d_scores, self.k, underflow)
        noise = d_query.noise + abs(by_delta @ self.k) + np.sqrt(by_delta**2 @ self.k**2)
        d_query = Estimate(d_query.value, noise + units.underflow * underflow)
        by_key = Estimate(d_scores.value.mT, (d_scores.noise + by_delta).mT)
        d_key = self.product(by_key, self.q, underflow, by_key=True)

        def scaled(x):
            return Estimate(scale * x.value, abs(scale) * x.noise + units.underflow)

        def over_groups(x):
            add = self.sum_groups
            return Estimate(add(x.value), np.sqrt(add(x.noise**2))).map(swap_heads)

        def summed(x, shape, by_delta):
            count = x.value.size / math.prod(shape)
            value, unit = sum_to(x.value, shape), units.wide**2 * (count + 2) / 2
            by_delta = total(by_delta) if shape[-1] == 1 else by_delta
            variance = sum_to(x.noise**2 + unit * x.value**2, shape) + sum_to(by_delta**2, shape)
            return Estimate(value, np.sqrt(variance + unit * value**2))

        def times(x, factor):
            return Estimate(x.value * factor, x.noise * abs(factor))

        d_value = self.product(self.dropped.map(np.matrix_transpose), d_out, by_key=True)
        noise = d_value.noise + total((self.dropped.value * lost).mT)
        results = {
            "query": scaled(d_query).map(self.all_rows).map(swap_heads),
            "key": over_groups(scaled(d_key)),
            "value": over_groups(Estimate(d_value.value, noise)),
        }
        if "scale" in self.given:  # It may be taken from the query's gradient, or pair by pair.
            first = summed(times(d_query, self.q), (1, 1), np.zeros_like(delta))
            products = self.products.value
            second = summed(times(d_scores, products), (1, 1), by_delta * abs(products))
            rounding = units.narrow * math.sqrt(squares(d_scores.value * products).sum())
            results["scale"] = Estimate(first.value, first.noise + second.noise + rounding)
        if "alibi_slopes" in self.given:
            by_pair = times(d_logits, -self.distance)
            results["alibi_slopes"] = summed(
                by_pair, (self.N, 1, 1), self.most * fine * self.distance
            )
            sunk, shape = self.sink_weights, (self.N, 1, 1)
            by_sinks = summed(
                times(sunk, delta * self.excess), shape, sunk.value * fine * self.excess
            )
            by_lse = summed(Estimate(d_lse * self.excess, 0 * d_lse), shape, 0 * d_lse)
            value, noise = results["alibi_slopes"]
            results["alibi_slopes"] = Estimate(value, noise + by_sinks.noise + by_lse.noise)
        if "sinks" in self.given:
            sunk = self.sink_weights
            most = sunk.value + SPREAD * sunk.noise
            results["sinks"] = summed(times(sunk, -delta), (self.N, 1, 1), most * rough)
        if "bias" in self.given:
            shape = self.pairs(self.given["bias"]).shape
            results["bias"] = summed(d_logits, shape, self.most * fine)
            if np.atleast_2d(self.given["bias"]).shape[-2] > 1:
                results["bias"] = results["bias"].map(self.all_rows)
        if "score_mod" in self.given:
            size = self.given["score_mod"].size
            places = self.function(
                "score_mod", np.arange(size).reshape(self.given["score_mod"].shape)
            )

            def by_place(x):
                return np.bincount(places.ravel(), np.broadcast_to(x, self.shape).ravel(), size)

            # The pairs of one row that share a place also share delta's error.
            rows = np.arange(places.size).reshape(self.shape) // self.S * size + places
            _, first, group = np.unique(rows, return_index=True, return_inverse=True)
            by_delta = np.bincount(group.ravel(), (self.most * fine).ravel())
            value, unit = by_place(d_logits.value), units.wide**2 * (by_place(1) + 2) / 2
            variance = by_place(d_logits.noise**2) + unit * (by_place(d_logits.value**2) + value**2)
            variance += np.bincount(places.ravel()[first], by_delta**2, size)
            results["score_mod"] = Estimate(value, np.sqrt(variance))
        if "sparse_bias" in self.given:

            def by_entry(pairs, shares):
                entries = np.zeros(self.stored.shape)
                entries[self.stored] = pairs.ravel()[self.pair_of] * shares
                return entries.reshape(*self.shape[:-2], *self.layout)

            # Rounding also moves weight between the entries of one pair.
            between = self.repeats * np.minimum(2 * self.logit_noise, 1) * abs(d_logits.value)
            noise = by_entry(d_logits.noise + between + self.most * fine, 1)
            entries = Estimate(by_entry(d_logits.value, self.shares), noise)
            results["sparse_bias"] = summed(entries, self.given["sparse_bias"].shape, 0 * noise)
        shapes = {name: np.shape(self.given[name]) for name in results if name in self.given}
        for name, shape in shapes.items():
            results[name] = Estimate(*(x.reshape(shape) for x in results[name]))
        return results

    def logit_tangents(self):
        """Along `call.directions`."""
        along, unit = self.call.directions, self.units.wide
        value = noise = np.zeros(self.shape)
        if "query" in along or "scale" in along:
            by_scale = self.q * float(along.get("scale", 0))
            d_query = by_scale + (
                self.scale * self.queries(along["query"]) if "query" in along else 0
            )
            value, noise = self.dot(d_query, self.k)
            if "scale" in along:  # Its tangent joins the query's, in the query's dtype.
                rounding = self.units.narrow * (abs(d_query) + abs(by_scale)) + self.units.underflow
                noise = noise + np.sqrt(rounding**2 @ (self.k**2).mT)
        if "key" in along:
            by_key = self.dot(self.scale * self.q, self.keys(along["key"]))
            value, noise = value + by_key.value, noise + by_key.noise
        slope = self.cap_slope
        noise = noise * (slope.value + slope.noise) + abs(value) * slope.noise
        terms = [value * slope.value]
        if "bias" in along:
            terms.append(self.pairs(along["bias"]))
        if "score_mod" in along:
            terms.append(self.function("score_mod", np.float64(along["score_mod"])))
        if "alibi_slopes" in along:
            terms.append(-along["alibi_slopes"].reshape(-1, 1, 1) * self.distance)
        if "sparse_bias" in along:
            entries = self.entries(along["sparse_bias"])
            terms.append(self.by_pair(entries * self.shares))
            between = self.repeats * np.minimum(2 * self.logit_noise, 1) + unit
            noise = noise + between * self.by_pair(abs(entries))
        return Estimate(sum(terms), noise + 2 * unit * sum(map(abs, terms)))

    def tangents(self):
        along, p, d_logits = self.call.directions, self.weights, self.logit_tangents()
        terms = Estimate(
            p.value * d_logits.value, p.noise * abs(d_logits.value) + self.most * d_logits.noise
        )
        d_sinks = np.float64(along.get("sinks", 0)).reshape(-1, 1, 1)
        d_lse = total(terms.value) + self.sink_weights.value * d_sinks
        lse_noise = total(terms.noise) + self.sink_weights.noise * abs(d_sinks)
        d_common = self.excess * abs(np.float64(along.get("alibi_slopes", 0)).reshape(-1, 1, 1))
        lse_noise = lse_noise + (self.sink_weights.noise + 2 * self.units.wide) * d_common

        d_out = self.product(terms.map(lambda x: x * self.dropout), self.v)
        value = d_out.value - d_lse * self.out.value
        noise = d_out.noise + (abs(d_lse) + lse_noise) * self.out.noise
        noise += lse_noise * abs(self.out.value)
        if "value" in along:
            by_value = self.product(self.dropped, self.keys(along["value"]))
            value, noise = value + by_value.value, np.hypot(noise, by_value.noise)
        return {
            "tangent of out": Estimate(value, noise).map(swap_heads),
            "tangent of lse": Estimate(d_lse, lse_noise).map(lambda x: x[..., 0].mT),
        }

    def second_order_noise(self):
        """Where no direction is larger than the entry that it moves.

        A term of a gradient's derivative is then a term of the gradient, times at most 1 for each
        of its four linear factors, and twice the logits' tangent for its weight. That tangent has
        noise of its own.
        """
        growth, blur = (2 * abs(x * (self.most > 0)).max() for x in self.logit_tangents())
        gradients = self.gradients(is_second_order=True)
        return {name: (4 + growth) * x.noise + blur * abs(x.value) for name, x in gradients.items()}
