"""A custom call that XLA's batch partitioner splits by example and by group of heads.

The partitioner splits the leading axes of every buffer alike, and checks nothing. So:

- The groups of heads come before the tokens. A layout keeps the memory as it was.
- An axis of size 1 would leave all devices but one with padding. It gets a copy for each device.
- A table that everything shares drops its leading axes: one of lower rank is left whole.

`common/buffer.h` restores the shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from ..gradient_shapes import sum_to_type
from .buffers import ByToken, Grid, Scratch

_BY_TOKEN, _TABLE, _SHARED, _PLAIN = "ths."
# More than a shared table's rank, so that the partitioner leaves such a table whole.
_FEWEST_LEADING_AXES = 4


class _Axes(NamedTuple):
    """The leading axes: the batch, then the groups of heads."""

    sizes: tuple[int, ...]
    # What an axis of size 1 is broadcast to. It divides the full size, and is a multiple of any
    # number of shards that splits the axis evenly.
    copies: tuple[int, ...]
    added: int  # how many axes of size 1 were put in front

    @staticmethod
    def of(grid: Grid) -> "_Axes":
        sizes = (*grid.batch, grid.head_groups)
        added = max(_FEWEST_LEADING_AXES - len(sizes), 0)
        sizes = (1,) * added + sizes
        return _Axes(sizes, tuple(n if n % grid.devices else grid.devices for n in sizes), added)

    @property
    def rank(self) -> int:
        """The number of batch axes that the caller has."""
        return len(self.sizes) - self.added - 1

    def _spread(self, x: jax.Array) -> jax.Array:
        """`x` is `[*batch, heads, ...]`."""
        x, last = jax.lax.expand_dims(x, range(self.added)), len(self.sizes) - 1
        leading = (n if size == 1 else size for n, size in zip(self.copies, x.shape, strict=False))
        x = jnp.broadcast_to(x, (*leading, *x.shape[last + 1 :]))
        if x.shape[last] != self.copies[last] and x.shape[last] % self.sizes[last]:
            x = jnp.repeat(x, math.lcm(x.shape[last], self.sizes[last]) // x.shape[last], last)
        groups = min(x.shape[last], self.sizes[last])
        return x.reshape(*x.shape[:last], groups, x.shape[last] // groups, *x.shape[last + 1 :])

    def operand(self, x: Any, may_be_shared: bool = True) -> tuple[str, jax.Array]:
        if isinstance(x, ByToken):
            spread = self._spread(jnp.swapaxes(x.array, self.rank, self.rank + 1))
            return _BY_TOKEN, spread.swapaxes(len(self.sizes), len(self.sizes) + 1)
        if may_be_shared and math.prod(x.shape[: self.rank + 1]) == 1:
            return _SHARED, jnp.reshape(x, x.shape[self.rank + 1 :])
        return _TABLE, self._spread(x)

    def result_type(self, like: Any) -> tuple[str, jax.ShapeDtypeStruct]:
        if isinstance(like, Scratch):
            each = max(like.fixed - (-like.size // math.prod(self.copies)), 1)
            return _PLAIN, jax.ShapeDtypeStruct((*self.copies, each), like.dtype)
        shaped = jax.eval_shape(lambda x: self.operand(x, may_be_shared=False)[1], like)
        return (
            _BY_TOKEN if isinstance(like, ByToken) else _TABLE,
            jax.ShapeDtypeStruct(shaped.shape, shaped.dtype),
        )

    def result(self, x: jax.Array, like: Any) -> jax.Array:
        """Restores the caller's shape. The copies of a table hold partial sums, which are added."""
        x, rank = x.reshape(x.shape[self.added :]), self.rank
        if isinstance(like, ByToken):
            return x.swapaxes(rank, rank + 1).reshape(like.array.shape)
        return sum_to_type(x.reshape(*x.shape[:rank], -1, *x.shape[rank + 2 :]), like)


def partitioned_call(
    target: str,
    grid: Grid,
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: dict[int, int],
    attributes_of: Callable[[str], dict[str, Any]],
) -> list[jax.Array]:
    axes = _Axes.of(grid)
    operand_forms, arrays = zip(*map(axes.operand, operands), strict=True)
    result_forms, types = zip(*map(axes.result_type, results), strict=True)
    forms = "".join(operand_forms + result_forms)
    outputs = _call.bind(
        *arrays, call=_Call(target, axes, types, forms, aliases, attributes_of(forms))
    )
    pairs = zip(outputs, results, strict=True)
    return [axes.result(x, like) for x, like in pairs if not isinstance(like, Scratch)]


class _Call:
    """Hashed by identity, as it holds dictionaries."""

    def __init__(
        self,
        target: str,
        axes: _Axes,
        types: Sequence[Any],
        forms: str,
        aliases: dict[int, int],
        attributes: dict[str, Any],
    ) -> None:
        self._target, self._axes, self._types = target, axes, types
        self._forms, self._aliases, self._attributes = forms, aliases, attributes

    def abstract_eval(self, first: Any) -> list[Any]:
        sharding = first.sharding.update(spec=jax.P())
        return [first.update(shape=x.shape, dtype=x.dtype, sharding=sharding) for x in self._types]

    def lower(self, ctx: Any, operands: Sequence[Any]) -> Any:
        shapes = [x.shape for x in (*ctx.avals_in, *ctx.avals_out)]
        layouts = list(map(self._layout, shapes, self._forms))
        leading = ir.StringAttr.get(str(len(self._axes.sizes)))
        rule = jax.ffi.ffi_lowering(
            self._target,
            operand_layouts=layouts[: len(operands)],
            result_layouts=layouts[len(operands) :],
            operand_output_aliases=self._aliases,
            extra_attributes={
                "mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": leading}),
                "sdy.sharding_rule": self._sharding_rule(shapes, len(operands)),
            },
        )
        return rule(ctx, *operands, **self._attributes)

    def _layout(self, shape: tuple[int, ...], form: str) -> list[int]:
        order, groups = list(range(len(shape))), len(self._axes.sizes) - 1
        if form == _BY_TOKEN:
            order[groups : groups + 2] = groups + 1, groups
        return order[::-1]

    def _sharding_rule(self, shapes: list[tuple[int, ...]], num_operands: int) -> Any:
        """Tells Shardy which axes go together. A leading axis is its copies times the rest."""
        sizes: list[int] = []

        def new_factor(size: int) -> list[int]:
            sizes.append(size)
            return [len(sizes) - 1]

        known: list[dict[int, list[int]]] = []
        for size, copies in zip(self._axes.sizes, self._axes.copies, strict=True):
            known.append({copies: new_factor(copies)} if size > 1 else {})
            if copies < size:
                known[-1][size] = known[-1][copies] + new_factor(size // copies)

        def mapping(shape: tuple[int, ...], form: str) -> Any:
            leading = [] if form == _SHARED else known
            factors = (
                (axis < len(leading) and leading[axis].get(size)) or new_factor(size)
                for axis, size in enumerate(shape)
            )
            return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get(x) for x in factors])

        mappings = list(map(mapping, shapes, self._forms))
        return sdy.OpShardingRuleAttr.get(
            sizes, mappings[:num_operands], mappings[num_operands:], is_custom=True
        )


_call = Primitive("sparse_attention_partitioned_call")
_call.multiple_results = True
_call.def_abstract_eval(lambda first, *_, call: call.abstract_eval(first))
mlir.register_lowering(_call, lambda ctx, *operands, call: call.lower(ctx, operands))
