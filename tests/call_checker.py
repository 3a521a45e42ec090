"""Runs the cases of a random program, and holds them against the reference and the oracle."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from call_transforms import PLAIN, Operands
from keyword_oracle import Oracle
from random_calls import MOST_ENTRIES
from random_patterns import Dice
from rounding import Units, disagreement

import jax_sparse_attn as jsa


def widened(tree):
    def widen(x):
        is_float = isinstance(x, (np.ndarray, np.generic)) and jnp.issubdtype(x.dtype, np.floating)
        return np.asarray(x, np.float64) if is_float else x

    return jax.tree.map(widen, tree)


def in_halves(x, pattern):
    """Half of the keys or values, and the other half for each of the pattern's entries."""
    columns, leading = pattern.coords()[1], pattern.batch_shape
    layout, half = columns.shape[len(leading) :], x * np.array(0.5, x.dtype)
    index = jnp.array(columns.reshape(*leading, -1, 1), ndmin=x.ndim)
    # The entries' gradients are summed in a wide type.
    wide = jnp.promote_types(x.dtype, np.float32)
    rest = (x.astype(wide) - half.astype(wide)).swapaxes(-2, -3)
    edges = jnp.take_along_axis(rest, index, axis=-2).astype(x.dtype)
    return half, edges.reshape(*edges.shape[:-2], *layout, -1)


def without_overflow(gradient, truth):
    """JAX adds up parts that are float16 themselves. If some true entry is out of that range, parts
    of others may be too, and give inf or NaN. The finite entries must still be right.
    """
    if gradient.dtype != np.float16 or abs(truth).max(initial=0) <= np.finfo(np.float16).max:
        return gradient
    with np.errstate(over="ignore"):
        return np.where(np.isfinite(gradient), gradient, truth.astype(np.float16))


class Checker:
    """Compiles `program` once. `attention` is what is checked."""

    def __init__(self, program, attention=jsa.attention, with_reference=True):
        self.program, self.cases_with_reference = program, 0
        self.with_reference = with_reference and program.entries < MOST_ENTRIES
        transform, dice = program.transform, Dice(program.seed, "transform")
        with jax.default_device(jax.devices("cpu")[0]):
            other = program.call("other")
        self.constants = {k: x for k, x in other.keywords.items() if k not in other.operands}
        self.functions, self.others = other.functions, {}
        if transform.maps:
            stacks = [x for x in other.operands if x != "pattern" or program.is_dynamic]
            names = [x for x in stacks if dice.chance(0.4)] or [dice.one_of(*stacks)]
            self.others = {name: other.operands[name] for name in names}
        self.mesh = None
        if transform.devices:
            kind = dice.one_of(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
            sides = (1, 4) if transform.devices == "tokens" and dice.chance(0.5) else (2, 2)
            self.mesh = jax.make_mesh(
                sides, ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4]
            )
        if transform.devices == "tokens":
            attention = partial(jsa.sequence_parallel_attention, mesh=self.mesh, axis="y")
        self.statistics = jax.jit(partial(self._statistics, attention))
        self.compiled = jax.jit(partial(transform.run, partial(self._attend, attention)))
        dense = partial(self._attend, jsa.reference.attention)
        self.reference = jax.jit(partial(PLAIN[transform.order], dense))

    def _arguments(self, moving, fixed):
        program, given = self.program, moving | fixed
        arrays = [given.pop(name) for name in ("query", "key", "value")]
        pattern = given.pop("pattern", program.pattern)
        if isinstance(pattern, tuple):
            pattern = program.drawn.build(*pattern)
        given |= self.constants | {
            "precision": program.precision,
            "backend": program.backend.keyword,
        }
        of = {name: partial(f, jnp.asarray(given[name])) for name, f in self.functions.items()}
        given |= of
        if "score_mod" in of:
            given["score_mod"] = lambda score, *at: score + of["score_mod"](*at)
        for n, name in enumerate(("key", "value"), 1):
            if name in program.edges:
                arrays[n], given[f"edge_{name}"] = in_halves(arrays[n], pattern)
        if program.is_latent and program.edges:
            given["edge_value"] = given["edge_key"][..., : program.Dv]
        if program.is_latent:
            arrays[2], given["value_size"] = None, program.Dv
        return (*arrays, pattern), given

    def _attend(self, attention, moving, fixed):
        (arguments, given), program = self._arguments(moving, fixed), self.program
        flags = {"return_lse": program.returns_lse, "return_max": program.returns_max}
        return tuple(
            jax.tree.leaves(attention(*arguments, **given, **flags))[: 1 + flags["return_lse"]]
        )

    def _statistics(self, attention, x):
        (q, k, v, pattern), given = self._arguments(x.moving, x.fixed)
        _, lse, largest = attention(q, k, v, pattern, **given, return_lse=True, return_max=True)
        lse = lse if self.program.returns_lse else None
        return {
            "max": largest,
            "weights": jsa.attention_weights(q, k, pattern, lse=lse, pool=1, **given),
        }

    def _operands(self, call):
        moving = {name: call.operands[name] for name in self.program.moving}
        fixed = {name: x for name, x in call.operands.items() if name not in moving}
        cotangents = tuple(call.inputs[3 : 4 + self.program.returns_lse])
        return Operands(moving, fixed, cotangents, call.directions, self.others)

    def _placed(self, x):
        """With the query, key and value split over the mesh, and what is shaped like them."""
        by_token = (*[None] * len(self.program.batch), "y")
        spec = by_token if self.program.transform.devices == "tokens" else ("x", None, "y")
        place = partial(jax.device_put, device=jax.NamedSharding(self.mesh, jax.P(*spec)))

        def arrays(given):
            return given | {k: place(given[k]) for k in ("query", "key", "value") if k in given}

        return Operands(*map(arrays, x[:2]), place(x.cotangents), arrays(x.directions), x.others)

    def run(self, call):
        operands = self._operands(call)
        with jax.enable_x64(self.program.x64):
            return jax.device_get(self.compiled(self._placed(operands) if self.mesh else operands))

    def _run_reference(self, call):
        operands = self._operands(call)._replace(others={})
        if "pattern" in operands.fixed:
            operands.fixed["pattern"] = call.pattern
        self.cases_with_reference += 1
        with jax.enable_x64():
            return jax.device_get(self.reference(widened(operands)))

    def errors(self, call):
        """A line for each result that is wrong."""
        program, order, results = self.program, self.program.transform.order, self.run(call)
        with jax.default_device(jax.devices("cpu")[0]):
            oracle = Oracle(call, Units.of(program.dtype, program.on_gpu, program.precision))
            truths = {}
            is_whole = len(call.rows) == program.T
            if order == "second" or (self.with_reference and is_whole and oracle.suits_reference):
                truths["the reference"] = self._run_reference(call)
        if order == "second":
            noise = oracle.second_order_noise()
        else:
            late_sinks = program.returns_max and program.transform.devices == "tokens"
            gradients = partial(oracle.gradients, program.kind_name == "union" or late_sinks)
            derive = {"outputs": dict, "gradients": gradients, "tangents": oracle.tangents}[order]
            exact = oracle.outputs() | derive()
            truths["NumPy"] = {name: x.value for name, x in exact.items()}
            noise = {name: x.noise for name, x in exact.items()}

        # Each edge's gradient is rounded before `in_halves` sums them.
        if program.edges:
            entries = call.counts.sum(axis=-2).max(initial=0) * program.N / program.K
            for name in noise.keys() & program.edges:
                noise[name] = noise[name] + oracle.units.underflow * np.sqrt(entries)

        if program.is_latent and "key" in results:
            del results["value"]
            padding = [(0, 0)] * (results["key"].ndim - 1) + [(0, program.D - program.Dv)]
            for x in (noise, *([truths["NumPy"]] if "NumPy" in truths else [])):
                x["key"] = x["key"] + np.pad(x["value"], padding)

        errors = []
        is_sum_of_parts = program.edges or program.is_latent or program.kind_name == "union"
        if program.transform_name == "forward" and is_whole:
            with jax.enable_x64(program.x64):
                statistics = jax.device_get(self.statistics(self._operands(call)))
            for name, truth in oracle.statistics().items():
                if text := disagreement(statistics[name], *truth):
                    errors.append(f"{name}, against NumPy: {text}")
        for name, result in results.items():
            is_output = name.endswith(("out", "lse"))
            like = call.inputs[3 + name.endswith("lse")] if is_output else call.operands[name]
            if result.dtype != like.dtype:
                errors.append(f"{name} has dtype {result.dtype}, not {like.dtype}")
            if is_output and len(call.rows) < program.T:
                if np.isnan(result).any():
                    errors.append(f"{name} has NaN")
                result = result.take(call.rows, axis=len(program.batch))
            label = name if is_output else f"gradient of {name}"
            for source, truth in truths.items():
                if name in ("query", "key", "value") and is_sum_of_parts:
                    result = without_overflow(result, truth[name])
                if text := disagreement(result, truth[name], noise[name]):
                    errors.append(f"{label}, against {source}: {text}")
                    break
        return errors

    def assert_agrees(self, cases):
        for case in cases:
            call = self.program.call(case)
            errors = self.errors(call)
            assert not errors, "\n".join([f"case {case}", self.describe(call), *errors])

    def describe(self, call):
        def brief(x):
            if isinstance(x, tuple):
                return f"({', '.join(map(brief, x))})"
            return str(np.asarray(x).tolist()) if np.size(x) <= 4 else f"{x.dtype}{list(x.shape)}"

        keywords = [
            f"{name}={brief(x)}" + " (constant)" * (name in self.constants and hasattr(x, "shape"))
            for name, x in call.keywords.items()
        ]
        lines = [str(self.program), f"keywords: {', '.join(keywords) or 'none'}"]
        lines.append(f"data: {'; '.join(call.notes)}")
        lines += [f"mapped: {', '.join(self.others)}"] * bool(self.others)
        return "\n".join(lines + ([f"mesh: {self.mesh.axis_types[0].name}"] if self.mesh else []))
