"""Calls a handler, on one device or on as many as XLA may split the call over."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..extensions import CALL_VERSION, target_name
from .buffers import ByToken, Grid, Scratch
from .partitioned_call import partitioned_call


def custom_call(
    name: str,
    grid: Grid,
    operands: Sequence[Any],
    results: Sequence[Any],
    in_place: int = 0,
    /,
    **attributes: Any,
) -> list[jax.Array]:
    """Returns all results but the Scratch ones, which must come last.

    A bare array, or type of one, is a table `[*batch, heads, ...]`. Any of those axes broadcasts.
    The last `in_place` operands share their memory with the first results.
    """
    target = target_name(name)
    aliases = {len(operands) - in_place + i: i for i in range(in_place)}

    def with_forms(forms: str) -> dict[str, Any]:
        return {"version": np.int32(CALL_VERSION), "call": {"forms": forms, **attributes}}

    if grid.may_be_split:
        return partitioned_call(target, grid, operands, results, aliases, with_forms)

    def plain(x: Any) -> Any:
        if isinstance(x, Scratch):
            return jax.ShapeDtypeStruct((max(x.fixed + x.size, 1),), np.dtype(x.dtype))
        return x.array if isinstance(x, ByToken) else x

    call = jax.ffi.ffi_call(target, [*map(plain, results)], input_output_aliases=aliases)
    arrays = call(*map(plain, operands), **with_forms(""))
    return [x for x, like in zip(arrays, results, strict=True) if not isinstance(like, Scratch)]
