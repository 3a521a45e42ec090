"""Merges attention states: the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._backends.merging import merge_stacked
from .._backends.operands import Outputs, lowest
from .._inputs import checked_array


def merge(outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """Attention over the union of disjoint sets of keys, from its results on each.

    A set in which a query kept no key adds nothing. Give `sinks` to only one of the calls.

    Args:
      outs: each `[..., T, N, Dv]`.
      lses: each `[..., T, N]`, from `return_lse=True`.

    Returns:
      `(out, lse)`, with the shapes and dtypes of one call's results.
    """
    outputs = [checked_array("outs", x) for x in outs]
    totals = [checked_array("lses", x) for x in lses]
    shapes = [x.shape for x in outputs], [x.shape for x in totals]
    if len(set(shapes[0])) != 1 or [shape[:-1] for shape in shapes[0]] != shapes[1]:
        raise ValueError(
            "merge takes one or more outs of one shape [..., T, N, Dv], and as many lses "
            f"[..., T, N], got {shapes[0]} and {shapes[1]}"
        )
    lse = jnp.stack(totals)
    row_max = jax.lax.stop_gradient(jnp.maximum(lse, lowest(lse)))
    log_sum = jnp.where(jnp.isneginf(lse), lowest(lse), lse - row_max)
    merged = merge_stacked(Outputs(jnp.stack(outputs), log_sum, row_max))
    return merged.out, merged.lse
