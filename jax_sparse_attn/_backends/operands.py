"""What the attention primitives hand to a backend.

Every array has the same number of leading batch axes, and an axis of size 1 broadcasts. Results
have the full batch shape. The plan has one more leading axis, for heads: of size 1, K or N.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .._plans.engines import Plan
from .._plans.rows import RowPlan
from .._plans.tiles import TilePlan
from . import extensions


class Inputs(NamedTuple):
    """The differentiable inputs, or their tangents or gradients; None is a zero tangent."""

    query: Any  # [..., T, N, D]
    key: Any  # [..., S, K, D]
    value: Any  # [..., S, K, Dv]


class Outputs(NamedTuple):
    out: Any  # [..., T, N, Dv]
    lse: Any  # [..., T, N]


class Structure(NamedTuple):
    """Which pairs are kept."""

    plan: Plan
    key_bits: Any  # None, or `key_mask` as uint32 [..., key tiles, WORDS_PER_ROW]


@dataclass(frozen=True)
class Options:
    scale: float = 1.0  # in attention, positive: kernels take a row's maximum before scaling
    is_causal: bool = False
    precision: jax.lax.Precision = jax.lax.Precision.HIGHEST
    backend: str | None = None
    cpu_kernels: str = field(default_factory=extensions.chosen_cpu_kernels)
    cuda_kernels: str = field(default_factory=extensions.chosen_cuda_kernels)

    def kernels(self, platform: str) -> str:
        """For a call that is being lowered."""
        if platform == "cuda":
            extensions.require_cuda_kernels()
        return self.cuda_kernels if platform == "cuda" else self.cpu_kernels


def chosen_plan(platform: str | None, inputs: Inputs, structure: Structure) -> TilePlan | RowPlan:
    head_size = max(inputs.query.shape[-1], inputs.value.shape[-1])
    return structure.plan.choose(platform, inputs.query.dtype, head_size)


def accumulator_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def batch_shape(inputs: Inputs, *others: Any) -> tuple[int, ...]:
    rank = inputs.query.ndim - 3
    return np.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves((inputs, others))))


def output_types(inputs: Inputs, *others: Any) -> Outputs:
    query, value = inputs.query, inputs.value
    rows = batch_shape(inputs, *others) + query.shape[-3:-1]
    return Outputs(
        jax.ShapeDtypeStruct((*rows, value.shape[-1]), query.dtype),
        jax.ShapeDtypeStruct(rows, accumulator_dtype(query.dtype)),
    )


def gradient_types(inputs: Inputs, *others: Any) -> Inputs:
    batch = batch_shape(inputs, *others)
    return Inputs(*(jax.ShapeDtypeStruct(batch + x.shape[-3:], x.dtype) for x in inputs))


def sum_head_groups(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """Adds up the heads of `gradient` `[..., S, heads, D]` that share a head of `like`."""
    heads, width = like.shape[-2:]
    if gradient.shape[-2] == heads:
        return gradient.astype(like.dtype)
    groups = gradient.reshape(*gradient.shape[:-2], heads, gradient.shape[-2] // heads, width)
    return groups.sum(axis=-2, dtype=accumulator_dtype(like.dtype)).astype(like.dtype)
