"""One custom call for attention. `common/attention_call.h` decodes what is passed here."""

import math
from typing import Any

import jax
import numpy as np

from ..._plans.rows import RowPlan
from ..operands import Outputs, output_types
from .buffers import ByToken, Grid, Scratch
from .call_operands import broadcast_together, count_pieces, row_operands, scratch
from .custom_call import custom_call
from .gathering import Gathering
from .kernel_problem import KernelProblem


class KernelCall:
    """`more` follows the plan. With `parts`, the results have that as a last batch axis."""

    def __init__(
        self,
        platform: str,
        direction: str,
        problem: KernelProblem,
        *more: Any,
        parts: int = 1,
        gathers: Gathering | None = None,
        sums_rows: bool = False,
    ) -> None:
        self._platform, self._problem, self._more, self._parts = platform, problem, more, parts
        self._direction, self._is_backward, self._gathers = (
            direction,
            direction == "backward",
            gathers,
        )
        self._rank = problem.inputs.query.ndim - 3
        self.output_types = output_types(problem.options, problem.inputs, problem.structure, more)
        *batch, _, heads = self.output_types.log_sum.shape
        devices, key_heads = problem.options.devices, problem.inputs.key.shape[-2]
        self._grid = Grid(devices, tuple(batch), key_heads, whole_axes=int(parts > 1))
        if parts > 1:
            shapes = ((*batch, parts, *x.shape[self._rank :]) for x in self.output_types)
            self.output_types = Outputs(
                *(x.update(shape=s) for x, s in zip(self.output_types, shapes, strict=True))
            )
        self._heads, self._pieces = math.prod(batch) * heads, (0, 0)
        if isinstance(problem.plan, RowPlan):
            self._pieces = count_pieces(problem.plan, self._heads, devices)
            if problem.options.reproducible and sums_rows:
                self._pieces = 0, self._pieces[1]  # Pieces would add to one sum in any order.
            if gathers:
                self._pieces = 0, self._pieces[1] if problem.plan.block[1] == 1 else 0

    def piece_scratch(self) -> Scratch:
        """Room for the partial sums of long lines."""
        inputs, plan = self._problem.inputs, self._problem.plan
        assert isinstance(plan, RowPlan)
        sides = [count * side for count, side in zip(self._pieces, plan.block, strict=True)]
        width = inputs.key.shape[-1] + inputs.value.shape[-1]
        pieces = max(sides) if self._is_backward else sides[0]
        return scratch(self._heads * pieces * width, inputs.query.dtype)

    def __call__(self, *results: Any, optional_results: Any = ()) -> Any:
        problem, options, plan = self._problem, self._problem.options, self._problem.plan
        kernels, tables = options.kernels(self._platform), problem.tables(self._is_backward)
        orders, heavy = self._gathers[1:] if self._gathers else ((None, None), (0, 0))
        tables |= {
            name: x
            for name, x in zip(("query_lines", "key_lines"), orders, strict=True)
            if x is not None
        }
        lists = []
        for by_key in (False, True) if self._is_backward else (False,):
            if isinstance(plan, RowPlan):
                lists += row_operands(self._platform, options.devices, plan, by_key)
            else:
                lists += broadcast_together(
                    plan.by_key if by_key else plan.by_query, self._rank + 1
                )
        dense, more = map(ByToken, problem.inputs[:3]), map(ByToken, self._more)
        operands = [*dense, *lists, *more, *tables.values()]
        if self._parts > 1:
            operands = jax.tree.map(lambda x: jax.lax.expand_dims(x, [self._rank]), operands)

        stored = problem.structure.plan.rows
        sizes = {
            "plan_rows": stored.shape[0] if stored else 0,
            "block_queries": stored.block[0] if stored else 1,
            "block_keys": stored.block[1] if stored else 1,
            "query_pieces": self._pieces[0],
            "key_pieces": self._pieces[1],
            "parts": self._parts,
            "heavy_queries": heavy[0],
            "heavy_keys": heavy[1],
        }
        shifts = [side.bit_length() - 1 for matrix in problem.matrices for side in matrix.block]
        engine = "row" if isinstance(plan, RowPlan) else "tile"
        return custom_call(
            f"{engine}_{self._direction}",
            self._grid,
            operands,
            results,
            scale=np.float64(options.scale),
            softcap=np.float64(options.softcap),
            dropout_rate=np.float64(options.dropout_rate),
            is_causal=options.is_causal,
            has_key_mask=problem.structure.masking.key_mask is not None,
            allow_tf32=options.precision != jax.lax.Precision.HIGHEST,
            reproducible=options.reproducible,
            gathers=self._gathers is not None,
            **{name: np.int32(size) for name, size in sizes.items()},
            shifts=np.array(shifts, np.int32),
            operands="".join(f"{name} " for name in tables),
            results="".join(f"{name} " for name in optional_results),
            kernels=kernels,
        )
