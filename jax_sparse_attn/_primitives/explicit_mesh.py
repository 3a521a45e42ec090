"""On a mesh with Explicit axes, types say how the batch and the heads are split.

So a primitive's results can be typed to match, and its work run on each device's own shard.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._backends.operands import Inputs, Outputs

Names = tuple[str, ...]
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Split:
    """The mesh axes over which each leading axis is split: those of the batch, then the heads."""

    mesh: Any
    names: tuple[Names, ...]

    @staticmethod
    def of(rank: int, trees: Any, mesh: Any = None, without: Names = ()) -> "Split":
        """The first operand that splits an axis decides. `trees` holds arrays, or their types."""
        leaves = [_type_of(x) for x in jax.tree.leaves(trees)]
        mesh = mesh or next((x.sharding.mesh for x in leaves if not x.sharding.mesh.empty), None)
        if mesh is None or not mesh.explicit_axes:
            return Split(leaves[0].sharding.mesh if mesh is None else mesh, ((),) * rank)
        names: list[Names] = []
        for axes in zip(*leading_axes(rank, trees), strict=True):
            given = map(split_over, leaves, axes)
            names.append(next((x for x in given if x and not {*x} & {*sum(names, without)}), ()))
        return Split(mesh, tuple(names))

    def shardings(self, types: Any) -> list[jax.NamedSharding]:
        """For each leaf: as much of the split as divides it."""
        return [jax.NamedSharding(self.mesh, spec) for spec in self.specs(types)]

    def specs(self, types: Any) -> list[jax.P]:
        def spec(x: Any, axes: Axes) -> jax.P:
            entries: list[Any] = [None] * x.ndim
            for axis, names in zip(axes, self.names, strict=True):
                while x.shape[axis] % self._count(names):
                    names = names[:-1]
                entries[axis] = names or None
            return jax.P(*entries)

        return self._each(spec, types)

    def spread_types(self, trees: Any) -> Any:
        """The operands' types, with heads repeated where too few to split. Size 1 stays size 1."""
        return jax.tree.unflatten(jax.tree.structure(trees), self._each(self._spread_type, trees))

    def run(self, function: Callable[..., Any], trees: Any, types: Any, every_axis: bool) -> Any:
        """`function(*trees)`, shard by shard. Results along an axis that broadcasts are added.

        Without `every_axis`, the mesh axes that split nothing are left alone: vmap may hold them.
        """
        manual = {*self.mesh.explicit_axes} if every_axis else {*sum(self.names, ())}
        if not manual:
            return function(*trees)
        operand_types, structure = self.spread_types(trees), jax.tree.structure(types)
        operands = resized(trees, operand_types, self.shardings(operand_types))

        def shared_over(x: Any, axes: Axes) -> Names:
            return sum((n for i, n in zip(axes, self.names, strict=True) if x.shape[i] == 1), ())

        def local(*shards: Any) -> list[Any]:
            results = function(
                *vary_together(jax.tree.unflatten(jax.tree.structure(operands), shards))
            )
            sums = zip(jax.tree.leaves(results), self._each(shared_over, types), strict=True)
            return [jax.lax.psum(x, names) if names else x for x, names in sums]

        results = jax.shard_map(
            local,
            mesh=self.mesh,
            in_specs=tuple(self.specs(operands)),
            out_specs=self.specs(self.spread_types(types)),
            axis_names=manual,
        )(*jax.tree.leaves(operands))
        return resized(jax.tree.unflatten(structure, results), types, self.shardings(types))

    def _count(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def _each(self, function: Callable[[Any, Axes], Any], trees: Any) -> list[Any]:
        return list(map(function, jax.tree.leaves(trees), leading_axes(len(self.names), trees)))

    def _spread_type(self, x: Any, axes: Axes) -> jax.ShapeDtypeStruct:
        shape = list(x.shape)
        for axis, names in zip(axes, self.names, strict=True):
            shape[axis] = 1 if shape[axis] == 1 else math.lcm(shape[axis], self._count(names))
        return jax.ShapeDtypeStruct(shape, x.dtype)


def resized(trees: Any, types: Any, shardings: list[jax.NamedSharding]) -> Any:
    """Each leaf, with entries repeated, or repeats added up, to the shape of its type."""

    def one(x: Any, like: Any, sharding: jax.NamedSharding) -> Any:
        if x.shape == like.shape:
            return resharded(x, sharding)
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jax.sharding.auto_axes(partial(_resize, like.shape), out_sharding=sharding)(x)

    leaves, structure = jax.tree.flatten(trees)
    return jax.tree.unflatten(structure, map(one, leaves, jax.tree.leaves(types), shardings))


def split_like(lead: Inputs | Outputs, tables: Any) -> Any:
    """Splits the tables' batch and heads as `lead`'s are, for arithmetic outside a primitive."""
    split = Split.of(lead[0].ndim - 2, (lead, tables))
    if not split.mesh.explicit_axes:
        return tables

    def place(x: Any, sharding: jax.NamedSharding) -> Any:
        # JAX cannot gather a split cotangent for a host array, whose type has no mesh.
        if _type_of(x).sharding.mesh.empty:
            x = jax.reshard(x, sharding.update(spec=jax.P()))
        return resharded(x, sharding)

    leaves, structure = jax.tree.flatten(tables)
    return jax.tree.unflatten(structure, map(place, leaves, split.shardings(tables)))


def split_over(x: Any, axis: int) -> Names:
    names = _type_of(x).sharding.spec[axis]
    return (names,) if isinstance(names, str) else tuple(names or ())


def resharded(x: Any, sharding: jax.NamedSharding) -> Any:
    """`jax.reshard`, skipped if the spec already matches. A host array's `sharding` has no mesh."""
    own = _type_of(x).sharding
    if own.spec == sharding.spec:
        return x
    return jax.reshard(x, own.update(spec=sharding.spec) if sharding.mesh.empty else sharding)


def replicated(x: Any) -> Any:
    sharding = _type_of(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def vary_together(operands: Any) -> Any:
    """Under shard_map, casts every operand to vary over the same mesh axes.

    The cast's transpose adds up the gradients of an operand that the devices share.
    """
    union = frozenset().union(*map(_varying, jax.tree.leaves(operands)))

    def cast(x: Any) -> Any:
        missing = tuple(union - _varying(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, operands)


def _varying(x: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def _type_of(x: Any) -> Any:
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def leading_axes(rank: int, trees: Any) -> list[Axes]:
    """Each leaf's batch and head axes. Attention's dense arrays have tokens before heads."""
    axes = []
    for node in jax.tree.leaves(trees, lambda x: isinstance(x, (Inputs, Outputs))):
        dense = len(jax.tree.leaves(node[:3])) if isinstance(node, tuple) else 0
        tables = len(jax.tree.leaves(node)) - dense
        axes += [(*range(rank - 1), rank)] * dense + [tuple(range(rank))] * tables
    return axes


def _resize(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    for axis, size in enumerate(shape):
        if size > x.shape[axis]:
            x = jnp.repeat(x, size // x.shape[axis], axis)
        elif size < x.shape[axis]:
            x = x.reshape(*x.shape[:axis], size, -1, *x.shape[axis + 1 :]).sum(axis=axis + 1)
    return x
