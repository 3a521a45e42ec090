"""Makes one score program of the keywords that change scores, and of the users' functions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from .._backends.operands import Inputs, Options
from .._backends.result_types import accumulator_dtype
from .._primitives.explicit_mesh import replicated
from .._scores.hoisting import Tables
from .._scores.nodes import (
    BATCH,
    HEAD,
    KEY,
    OFFSET,
    PLACE,
    QUERY,
    ZERO,
    Node,
    convert,
    node,
    op,
)
from .._scores.program import Program
from .._scores.tracing import trace
from .arguments import Arguments
from .dropout import draws
from .keywords import Keywords, Sizes

# A cap above the limit changes no score, and every cap below its inverse flattens them all.
_SOFTCAP_LIMITS = {"float32": 2.0**60, "float64": 2.0**900}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scoring:
    """What changes scores, beside `Keywords`. Equal functions give equal nodes and one compile."""

    closed_over: tuple[Any, ...]
    score: Node = field(metadata={"static": True})  # the leaf that stands for a pair's score
    score_mod: Node | None = field(metadata={"static": True})
    mask_mod: Node | None = field(metadata={"static": True})
    softcap: float = field(metadata={"static": True})
    broadcast_dropout: bool = field(metadata={"static": True})

    @staticmethod
    def of(checked: Arguments) -> "Scoring":
        score, arrays = node("score", accumulator_dtype(checked.query.dtype)), list[Any]()
        i = QUERY if checked.keywords.offsets is None else op("add", QUERY, OFFSET)
        logit = _traced("score_mod", checked.score_mod, (score, BATCH, HEAD, i, KEY), arrays)
        keeps = _traced("mask_mod", checked.mask_mod, (BATCH, HEAD, i, KEY), arrays)
        if logit is not None and logit.dtype == bool:
            raise TypeError("score_mod must return a number, got a bool: pass that as mask_mod")
        if keeps is not None and keeps.dtype.kind == "f":
            raise TypeError("mask_mod must return a bool, got a float: add that in a score_mod")
        limit = _SOFTCAP_LIMITS[str(score.dtype)]
        return Scoring(
            tuple(arrays),
            score,
            logit and convert(logit, score.dtype),
            keeps and convert(keeps, bool),
            max(checked.softcap, 1 / limit) if 0 < checked.softcap <= limit else 0.0,
            checked.broadcast_dropout,
        )

    def program(
        self, options: Options, given: Keywords, sizes: Sizes, factor: Any, near: Any, beyond: Any
    ) -> tuple[Program | None, tuple[jax.Array, ...]]:
        """The score program and its tables, or `(None, ())` if the call needs none.

        `factor` is from `take_out_scale`. ALiBi counts distances from the clipped offsets `near`,
        and adds `beyond` to them.
        """
        lengths = sizes.queries, sizes.keys
        tables = Tables((*sizes.batch, sizes.heads), lengths, options.reproducible)
        logit = self._from_keywords(tables, given, factor, near, beyond)
        keeps = survives = low_bits = offsets = None
        if given.offsets is not None:
            low_bits = given.offsets.low_bits
            offsets = replicated(low_bits.astype(np.int32))
        arrays = [*map(replicated, self.closed_over)]
        if self.score_mod is not None:
            modified = Program(tables.hoist(self.score_mod, arrays, offsets))
            # A pair that a bias has dropped stays so, whatever the function makes of -inf.
            result = modified.substituted({self.score: logit}).logit
            may_drop = given.bias is not None or given.sparse_bias is not None
            logit = op("select", op("eq", logit, -np.inf), logit, result) if may_drop else result
        if self.mask_mod is not None:
            keeps = tables.hoist(self.mask_mod, jax.lax.stop_gradient(arrays), offsets)
        if options.dropout_rate:
            by_query, by_key = draws(given.dropout_rng, sizes, low_bits, self.broadcast_dropout)
            product = op("mul", tables.load(by_query.mT), tables.load(by_key))
            survives = op("le", int(options.dropout_rate * 2**32), product)

        program = Program(logit, keeps, survives)
        if program == Program(self.score) and given.scale is None:
            return None, ()
        if sum(lengths) > np.iinfo(np.int32).max:
            raise ValueError(
                f"with lengths {lengths}, distances would not fit in the 32 bits that keywords and "
                "functions count in: split the queries, and give each part its query_offset"
            )
        return program, tuple(tables.arrays)

    def _from_keywords(
        self, tables: Tables, given: Keywords, factor: Any, near: Any, beyond: Any
    ) -> Node:
        logit = self.score if factor is None else op("mul", self.score, tables.load(factor))
        if self.softcap:
            logit = op("mul", op("tanh", op("mul", logit, 1 / self.softcap)), self.softcap)
        if given.bias is not None:
            logit = op("add", logit, tables.load(given.bias))
        if given.sparse_bias is not None:
            logit = op("add", logit, tables.load(given.sparse_bias, ZERO, PLACE))
        if given.slopes is not None:
            i = QUERY if near is None else op("add", QUERY, tables.load(near))
            distance = op("abs", convert(op("sub", i, KEY), logit.dtype))
            if beyond is not None:
                distance = op("add", distance, tables.load(beyond))
            logit = op("sub", logit, op("mul", tables.load(given.slopes), distance))
        return logit


def amended(
    options: Options, inputs: Inputs, change: Callable[[Program, Tables], Program]
) -> tuple[Options, Inputs]:
    """`options` and `inputs` after `change` to their program, which may load further tables."""
    sizes = Sizes.of(inputs.query, inputs.key)
    tables = Tables((*sizes.batch, sizes.heads), (sizes.queries, sizes.keys), options.reproducible)
    tables.arrays += inputs.tables
    plain = Program.identity(accumulator_dtype(inputs.query.dtype))
    program = change(options.program or plain, tables)
    return replace(options, program=program), inputs._replace(tables=tuple(tables.arrays))


def _traced(
    name: str, function: Callable[..., Any] | None, args: tuple[Node, ...], arrays: list[Any]
) -> Node | None:
    if function is None:
        return None
    results = trace(function, args, arrays, name)
    if len(results) != 1:
        raise ValueError(f"{name} must return one scalar, got {len(results)} values")
    return results[0]
