"""What the attention primitives hand to a backend.

Every array has the same number of leading batch axes, and an axis of size 1 broadcasts. Results
have the full batch shape. The plan has one more leading axis, for heads: of size 1, K or N.
Keywords are tables `[..., heads, rows, columns]`, and None where they were not given.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._scores.program import Program
from . import extensions


class Inputs(NamedTuple):
    """The differentiable inputs, or their tangents or gradients; None is a zero tangent."""

    query: Any  # [..., T, N, D]
    key: Any  # [..., S, K, D]
    value: Any  # [..., S, K, Dv]
    tables: tuple[Any, ...] = ()  # those that the score program reads, and edge features
    sinks: Any = None  # [..., N, 1, 1]


class Outputs(NamedTuple):
    """An attention state: the output, and each query's lse as two terms.

    A weight is `exp((logit - row_max) - log_sum)`: adding the terms would round `log_sum` away.
    `row_max` is a logit near the row's largest. It has no tangent, so that of `log_sum` is the
    lse's. For a query that keeps nothing, both are `lowest`, since -inf trips `jax.debug_infs`.
    """

    out: Any  # [..., T, N, Dv]
    log_sum: Any  # [..., T, N]
    row_max: Any = None  # [..., T, N]

    @property
    def lse(self) -> Any:
        return self.row_max + self.log_sum

    @property
    def is_empty(self) -> Any:
        return self.log_sum == lowest(self.log_sum)

    @property
    def largest(self) -> Any:
        """Each row's largest logit, or -inf. Exact only with `Options.takes_maximum`."""
        return jax.lax.stop_gradient(jnp.where(self.is_empty, -np.inf, self.row_max))


def lowest(like: Any) -> Any:
    return jnp.finfo(like.dtype).min


class Masking(NamedTuple):
    """The keywords that drop pairs from the plan at run time."""

    key_mask: Any  # bool [..., 1, 1, S]
    mask: Any  # bool [..., N, T, S]
    ranges: Any  # int32 [..., 1, 2, T]: the start and stop of the key positions that a query keeps
    query_ids: Any  # int32 [..., 1, 1, T]
    key_ids: Any  # int32 [..., 1, 1, S]

    def within(self, starts: jax.Array, stops: jax.Array) -> "Masking":
        if self.ranges is not None:
            starts = jnp.maximum(starts, self.ranges[..., :1, :])
            stops = jnp.minimum(stops, self.ranges[..., 1:, :])
        return self._replace(ranges=jnp.concatenate(jnp.broadcast_arrays(starts, stops), axis=-2))

    def up_to(self, positions: jax.Array) -> "Masking":
        return self.within(jnp.zeros_like(positions), positions + 1)


class Structure(NamedTuple):
    """All that is not differentiated."""

    plan: Any  # a Plan
    masking: Masking
    offsets: Any  # int32 [..., 1, 1, 1]: the first query's row in the plan
    scale: Any  # [..., 1, 1, 1], positive: a traced scale, which overrides Options.scale


@dataclass(frozen=True)
class Options:
    scale: float = 1.0  # in attention, positive: kernels take a row's maximum before scaling
    is_causal: bool = False  # never with offsets
    pattern_has_rows: bool = True  # False if the plan keeps every pair
    # If set, the value operand is the key, of which only this many channels are read.
    value_size: int | None = None
    program: Program | None = None
    # Edge features: which tables, `[..., K or 1, entries, width]`, add to the key and to the value.
    edges: tuple[int | None, int | None] = (None, None)
    takes_maximum: bool = False  # row_max must be each row's largest logit
    dropout_rate: float = 0.0  # the program says which weights survive
    reproducible: bool = False
    # Derivatives magnify the output's error, so a differentiated call uses no split-K.
    is_differentiated: bool = False
    # For a derivative: the outputs are of a softmax over more keys than the call has.
    is_partial: bool = False
    # For the backward pass, an entry for each table and then the sinks: None if no gradient is
    # wanted, or flags that mark the last leading axes along which it is summed as it is made.
    wanted: tuple[tuple[bool, ...] | None, ...] = ()
    # The output has no cotangent, and the gradients of query, key and value are left undefined.
    only_tables: bool = False
    # For second order: the transpose. It differs only where a custom_jvp rule is not a gradient.
    is_transposed: bool = False
    precision: jax.lax.Precision = jax.lax.Precision.HIGHEST
    backend: str | None = None
    devices: int = 1  # how many devices XLA may split the call over; set by the lowering
    cpu_kernels: str = field(default_factory=extensions.chosen_cpu_kernels)
    cuda_kernels: str = field(default_factory=extensions.chosen_cuda_kernels)

    @property
    def needs_nvrtc(self) -> bool:
        return self.program is not None or self.takes_maximum or self.has_edges

    @property
    def allows_tf32(self) -> bool:
        return self.precision != jax.lax.Precision.HIGHEST

    @property
    def has_edges(self) -> bool:
        return self.edges != (None, None)

    def edges_of(self, inputs: Inputs) -> tuple[Any, Any]:
        """The key's and the value's edge features, or their tangents. Either may be None."""
        key, value = (None if n is None else inputs.tables[n] for n in self.edges)
        return key, value

    def value_width(self, inputs: Inputs) -> int:
        return int(self.value_size or inputs.value.shape[-1])

    def kernels(self, platform: str) -> str:
        """The chosen kernels, for a call that is being lowered. Raises if they were not built."""
        if platform == "cuda":
            extensions.require_cuda_kernels()
        return self.cuda_kernels if platform == "cuda" else self.cpu_kernels


def without_excluded_keys(inputs: Inputs, structure: Structure) -> Inputs:
    """Zeroes what `key_mask` excludes: a weight of zero does not stop a NaN in a matrix product."""
    if structure.masking.key_mask is None:
        return inputs
    kept = structure.masking.key_mask[..., 0, 0, :, None, None]
    key, value = jax.tree.map(lambda x: jnp.where(kept, x, 0), (inputs.key, inputs.value))
    return inputs._replace(key=key, value=value)
