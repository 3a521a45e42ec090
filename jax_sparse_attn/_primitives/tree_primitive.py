"""A primitive over pytrees of arrays whose leading batch axes broadcast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from .._backends.gradient_shapes import sum_to_type
from .explicit_mesh import Split, resharded, vary_together

Rule = Callable[..., Any]


class TreePrimitive:
    """Supplies evaluation, batching and flattening; rules are called as `rule(options, *trees)`.

    All operands must have the same number of batch axes, where size 1 broadcasts. `vmap` then
    only adds an axis, and copies nothing that it does not map. `rank_of` tells from the first
    operand how many leading axes devices may split.
    """

    def __init__(self, name: str, result_types: Rule, rank_of: Callable[[Any], int]) -> None:
        self._result_types, self._rank_of = result_types, rank_of
        self._primitive = Primitive(name)
        self._primitive.multiple_results = True
        self._primitive.def_impl(partial(xla.apply_primitive, self._primitive))
        self._primitive.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[self._primitive] = self._batch

    def __call__(self, options: Any, *trees: Any) -> Any:
        leaves, tree = jax.tree.flatten(trees)
        results = self._primitive.bind(*vary_together(leaves), options=options, tree=tree)
        return self._as_results(results, options, trees)

    def operands_of(self, equation: Any) -> Any:
        """The options and the trees of types, if a jaxpr's equation is of this primitive."""
        if equation.primitive is not self._primitive:
            return None
        trees = equation.params["tree"].unflatten(x.aval for x in equation.invars)
        return equation.params["options"], *trees

    def on_shards(self, rule: Rule, options: Any, *trees: Any, every_axis: bool = False) -> Any:
        """`rule`, which has this primitive's operands and results, on each device's shard."""
        split, types = Split.of(self._rank_of(trees[0]), trees), self._result_types(options, *trees)
        return split.run(partial(rule, options), trees, types, every_axis)

    def _define_lowering(self, rule: Rule, platform: str | None) -> None:
        def flat_rule(*leaves: Any, options: Any, tree: Any) -> Any:
            return jax.tree.leaves(
                self.on_shards(rule, options, *tree.unflatten(leaves), every_axis=True)
            )

        def lowering(ctx: Any, *leaves: Any, options: Any, tree: Any) -> Any:
            options = replace(options, devices=_automatic_devices(ctx))
            return mlir.lower_fun(flat_rule)(ctx, *leaves, options=options, tree=tree)

        mlir.register_lowering(self._primitive, lowering, platform=platform)

    def define_backends(self, plain: Rule, kernel: Rule, when_empty: Rule) -> None:
        """`kernel` takes the platform first. `when_empty` gives trivial results, or None."""

        def rule(platform: str | None, options: Any, *trees: Any) -> Any:
            if (results := when_empty(options, *trees)) is not None:
                return results
            if platform is None or options.backend == "xla":
                return plain(options, *trees)
            return kernel(platform, options, *trees)

        for platform in (None, "cpu", "cuda"):
            self._define_lowering(partial(rule, platform), platform)

    def define_jvp(self, rule: Rule) -> None:
        """`rule(options, primals, tangents)`. Zero tangents are None, in both directions."""

        def flat_rule(primals: Any, tangents: Any, *, options: Any, tree: Any) -> Any:
            tangents = tree.unflatten(_zeros_as_none(tangents))
            results, d_results = rule(options, tree.unflatten(primals), tangents)
            leaves = jax.tree.leaves(results)
            return leaves, [
                ad.Zero(jax.typeof(x).to_tangent_aval()) if dx is None else dx
                for x, dx in zip(leaves, leaves_like(results, d_results), strict=True)
            ]

        ad.primitive_jvps[self._primitive] = flat_rule

    def define_transpose(self, *rules: Rule) -> None:
        """For a primitive that is linear in each of its last trees, with a rule for each of those.

        `rule(options, *trees, cotangents)` returns cotangents for its tree, which may have the
        whole batch. In place of the operands that it is to find, it sees their ShapeDtypeStructs.
        """

        def flat_rule(cotangents: Any, *leaves: Any, options: Any, tree: Any) -> Any:
            if all(type(x) is ad.Zero for x in cotangents):
                return [None] * len(leaves)
            trees = tree.unflatten(
                jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x
                for x in leaves
            )
            at = next(n for n, x in enumerate(trees) if any(map(is_sought, jax.tree.leaves(x))))
            results = rules[at - len(trees)](
                options, *trees, self._as_results(_zeros_as_none(cotangents), options, trees)
            )
            pairs = zip(
                *(leaves_like(trees[at], x, True) for x in (trees[at], results)), strict=True
            )
            first = len(jax.tree.leaves(trees[:at]))
            found = dict(enumerate((result for x, result in pairs if x is not None), first))
            return [
                resharded(sum_to_type(found[n], x.aval), x.aval.sharding)
                if ad.is_undefined_primal(x)
                else None
                for n, x in enumerate(leaves)
            ]

        ad.primitive_transposes[self._primitive] = flat_rule

    def _as_results(self, leaves: Any, options: Any, trees: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._result_types(options, *trees)), leaves)

    def _abstract_eval(self, *avals: Any, options: Any, tree: Any) -> list[Any]:
        trees, varying = tree.unflatten(avals), avals[0].manual_axis_type
        types = self._result_types(options, *trees)
        shardings = Split.of(self._rank_of(trees[0]), trees).shardings(types)
        return [
            jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding, manual_axis_type=varying)
            for x, sharding in zip(jax.tree.leaves(types), shardings, strict=True)
        ]

    def _batch(self, _axis: Any, leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[Any]]:
        is_mapped = any(axis is not None for axis in axes)
        if is_mapped:
            leaves = [
                jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
                for x, axis in zip(leaves, axes, strict=True)
            ]
        results = self._primitive.bind(*leaves, **params)
        return results, [0 if is_mapped else None] * len(results)


def leaves_like(model: Any, tree: Any, counts_none: bool = False) -> list[Any]:
    """What `tree` has, None included, where `model` has leaves."""
    structure: Any = jax.tree.structure(model, lambda x: counts_none and x is None)
    return [*structure.flatten_up_to(tree)]


def is_sought(operand: Any) -> bool:
    """In a transpose rule, whether this is an operand whose cotangent is to be found."""
    return isinstance(operand, jax.ShapeDtypeStruct)


def any_empty(*trees: Any) -> bool:
    return any(x.size == 0 for x in jax.tree.leaves(trees))


def filled(operand: jax.Array, like: jax.ShapeDtypeStruct, value: float = 0) -> jax.Array:
    # Made from an operand so that it varies over the same mesh axes under shard_map.
    return jnp.full_like(operand, value, like.dtype, like.shape)


def _automatic_devices(ctx: Any) -> int:
    """How many devices XLA may split over: mesh axes that are Explicit or manual do not count."""
    context, meshes = ctx.module_context.axis_context, (x.sharding.mesh for x in ctx.avals_in)
    if (mesh := next((x for x in meshes if not x.empty), None)) is not None:
        return math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return int(context.num_devices) if isinstance(context, mlir.ShardingContext) else 1


def _zeros_as_none(values: Sequence[Any]) -> list[Any]:
    return [
        None if type(x) is ad.Zero or jax.typeof(x).dtype == jax.dtypes.float0 else x
        for x in values
    ]
