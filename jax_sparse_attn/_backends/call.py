"""An attention call, reduced to what its route may depend on."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .._plans.engines import Plan
from .operands import Inputs, Options, Structure, batch_shape

Direction = Literal["forward", "backward", "tangent"]


@dataclass(frozen=True)
class Call:
    """It holds no keyword that drops pairs. Of the plan, only shapes and static fields are read."""

    platform: str | None  # None for plain XLA
    direction: Direction
    options: Options
    plan: Plan
    dtype: np.dtype[Any]
    examples: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    width: int
    value_width: int
    has_offset: bool
    # The names of those among the biases and the slopes that are given, and are differentiated.
    terms: frozenset[str]
    moving_terms: frozenset[str]

    @staticmethod
    def of(
        platform: str | None,
        direction: Direction,
        options: Options,
        inputs: Inputs,
        structure: Structure,
        *more: Any,
    ) -> "Call":
        """`more` are a derivative's further operands. For a tangent, the last is the direction."""

        def given(terms: Any) -> frozenset[str]:
            return frozenset(
                name for name, x in zip(Inputs._fields[3:6], terms, strict=False) if x is not None
            )

        (queries, heads, width), (keys, key_heads, value_width) = (
            x.shape[-3:] for x in (inputs.query, inputs.value)
        )
        return Call(
            None if options.backend == "xla" else platform,
            direction,
            options,
            structure.plan,
            np.dtype(inputs.query.dtype),
            math.prod(batch_shape(inputs, structure, more)),
            queries,
            keys,
            heads,
            key_heads,
            width,
            value_width,
            structure.offsets is not None,
            given(inputs[3:]),
            given(more[-1][3:] if direction == "tangent" else options.wanted),
        )

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def head_size(self) -> int:
        return max(self.width, self.value_width)

    @property
    def fits_tensor_cores(self) -> bool:
        return self.platform == "cuda" and self.dtype.itemsize == 2 and self.head_size <= 256

    @property
    def changes_scores(self) -> bool:
        return bool(self.terms or self.options.softcap or self.options.dropout_rate)

    def for_each_device(self, heads: int) -> int:
        """Of so many heads in all examples."""
        return -(-self.examples * heads // self.options.devices)
