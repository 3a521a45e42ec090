"""A clipping gather and a broadcasting vmap, which both backends use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

Array = jax.Array


def at(table: Array, *indices: Any) -> Array:
    """An index out of range, or negative, gives the nearest entry."""
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)


def broadcasting_vmap(function: Callable[..., Any], sizes: tuple[int, ...], *operands: Any) -> Any:
    """Maps over leading axes of these sizes. An operand's axis of size 1 is not copied."""
    if not sizes:
        return function(*operands)
    inner = partial(broadcasting_vmap, function, sizes[1:])
    if sizes[0] == 1:
        return jax.tree.map(lambda x: x[None], inner(*jax.tree.map(lambda x: x[0], operands)))
    axes = jax.tree.map(lambda x: 0 if len(x) == sizes[0] else None, operands)
    operands = jax.tree.map(lambda x: x if len(x) == sizes[0] else x[0], operands)
    return jax.vmap(inner, in_axes=axes, axis_size=sizes[0])(*operands)
