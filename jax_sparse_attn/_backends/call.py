"""An attention call, reduced to what its route may depend on."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .._plans.plan import Plan
from .operands import Inputs, Options, Structure
from .result_types import batch_shape

Direction = Literal["forward", "backward", "tangent", "second_order"]
WIDEST_ON_TENSOR_CORES = 256
# The GPU moves rows 16 bytes at a time, so their widths are padded to a multiple of this.
ROW_MULTIPLE = 8
# As in cuda/hopper/latent_forward.cuh.
LATENT_HEAD_SIZE, _LATENT_VALUE_SIZE = 576, 512
# With more keys per query, repeating the key heads costs more than XLA's gathering the queries.
_MOST_KEYS_COPIED = 8


def has_latent_heads(options: Options, dtype: np.dtype[Any], width: int) -> bool:
    """Too wide for the other tensor-core kernels, but within Hopper's for latent heads."""
    fits = (
        WIDEST_ON_TENSOR_CORES < width <= LATENT_HEAD_SIZE
        and (options.value_size or math.inf) <= _LATENT_VALUE_SIZE
    )
    return dtype.itemsize == 2 and fits and options.cuda_kernels != "mma"


@dataclass(frozen=True)
class Call:
    """The shapes and static options of a call.

    It has only those keywords that may change the route. Of the plan, only shapes and static fields
    are read.
    """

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
    has_sparse_bias: bool
    moves_tables: bool  # some table has a tangent, or the backward pass makes its gradient

    @staticmethod
    def of(
        platform: str | None,
        direction: Direction,
        options: Options,
        inputs: Inputs,
        structure: Structure,
        *more: Any,
    ) -> "Call":
        """`more` are a derivative's further operands."""
        (queries, heads, width), (keys, key_heads, _) = (
            x.shape[-3:] for x in (inputs.query, inputs.value)
        )
        moving = more[-1].tables if direction == "tangent" else options.wanted[:-1]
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
            options.value_width(inputs),
            structure.offsets is not None,
            options.program is not None and options.program.sparse_bias is not None,
            any(x is not None for x in moving),
        )

    @property
    def makes_gradients(self) -> bool:
        return self.direction in ("backward", "second_order")

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def key_repeats(self) -> int:
        """Copies of each key head, in case XLA splits the query heads more ways than the keys'."""
        heads = math.lcm(self.key_heads, math.gcd(self.heads, self.options.devices))
        return 1 if self.keys > _MOST_KEYS_COPIED * self.queries else heads // self.key_heads

    @property
    def heads_together(self) -> int:
        """How many query heads share both a list and a key head."""
        return math.gcd(self.group // self.key_repeats, self.heads // self.plan.batch_shape[-1])

    @property
    def head_size(self) -> int:
        return max(self.width, self.value_width)

    @property
    def row_multiple(self) -> int:
        return ROW_MULTIPLE if self.platform == "cuda" else 1

    @property
    def fits_tensor_cores(self) -> bool:
        return (
            self.platform == "cuda"
            and self.dtype.itemsize == 2
            and self.head_size <= WIDEST_ON_TENSOR_CORES
        )

    @property
    def is_latent(self) -> bool:
        return self.platform == "cuda" and has_latent_heads(self.options, self.dtype, self.width)

    @property
    def uses_tf32(self) -> bool:
        """Whether a GPU's tile kernels would multiply in TF32."""
        return self.dtype == np.float32 and self.options.allows_tf32

    def for_each_device(self, heads: int) -> int:
        """How many (example, head) pairs a device gets, given `heads` per example."""
        return -(-self.examples * heads // self.options.devices)
