"""What the primitive of `select_keys` hands to a backend, beside the query and the key."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from .operands import Inputs, Options
from .result_types import batch_shape


@dataclass(frozen=True)
class SelectionOptions(Options):
    count: int = 0
    activation: str | None = None


class Criteria(NamedTuple):
    """Tables as in `operands.py`, in which any axis of size 1 broadcasts. All are required."""

    scale: Any
    weights: Any  # [..., N, T, 1]
    ranges: Any
    query_ids: Any
    key_ids: Any
    key_mask: Any


def chosen_type(options: SelectionOptions, inputs: Inputs, criteria: Criteria) -> Any:
    queries, key_heads = inputs.query.shape[-3], inputs.key.shape[-2]
    shape = *batch_shape(inputs, criteria), key_heads, queries, options.count
    return jax.ShapeDtypeStruct(shape, np.int32)
