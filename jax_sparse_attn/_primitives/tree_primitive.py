"""A primitive over pytrees of arrays whose leading batch axes broadcast."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from .._backends.operands import sum_to_type

Rule = Callable[..., Any]


class TreePrimitive:
    """Supplies evaluation, batching and flattening; rules are called as `rule(options, *trees)`.

    All operands must have the same number of batch axes, where size 1 broadcasts. `vmap` then
    only adds an axis, and copies nothing that it does not map.
    """

    def __init__(self, name: str, result_types: Rule) -> None:
        self._result_types = result_types
        self._primitive = Primitive(name)
        self._primitive.multiple_results = True
        self._primitive.def_impl(partial(xla.apply_primitive, self._primitive))
        self._primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self._primitive] = self._batch

    def __call__(self, options: Any, *trees: Any) -> Any:
        leaves, tree = jax.tree.flatten(trees)
        results = self._primitive.bind(*_vary_together(leaves), options=options, tree=tree)
        return self._as_results(results, options, trees)

    def _define_lowering(self, rule: Rule, platform: str | None) -> None:
        def flat_rule(*leaves: Any, options: Any, tree: Any) -> Any:
            return jax.tree.leaves(rule(options, *tree.unflatten(leaves)))

        lowering = mlir.lower_fun(flat_rule, multiple_results=True)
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
            pairs = [pair for pair in zip(results, d_results, strict=True) if pair[0] is not None]
            return [x for x, _ in pairs], [
                ad.Zero(jax.typeof(x).to_tangent_aval()) if dx is None else dx for x, dx in pairs
            ]

        ad.primitive_jvps[self._primitive] = flat_rule

    def define_transpose(self, rule: Rule) -> None:
        """For a primitive that is linear in its last tree.

        `rule(options, *trees, cotangents)` returns cotangents for that tree, which may have the
        whole batch. In place of the operands that it is to find, it sees their ShapeDtypeStructs.
        """

        def flat_rule(cotangents: Any, *leaves: Any, options: Any, tree: Any) -> Any:
            if all(type(x) is ad.Zero for x in cotangents):
                return [None] * len(leaves)
            *fixed, linear = trees = tree.unflatten(
                jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x
                for x in leaves
            )
            results = rule(
                options, *trees, self._as_results(_zeros_as_none(cotangents), options, trees)
            )
            return [None] * len(jax.tree.leaves(fixed)) + [
                sum_to_type(result, operand) if is_sought(operand) else None
                for operand, result in zip(linear, results, strict=True)
                if operand is not None
            ]

        ad.primitive_transposes[self._primitive] = flat_rule

    def _as_results(self, leaves: Any, options: Any, trees: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._result_types(options, *trees)), leaves)

    def _abstract_eval(self, *avals: Any, options: Any, tree: Any) -> list[Any]:
        first = avals[0]
        replicated = first.sharding.update(spec=jax.P())
        return [
            jax.core.ShapedArray(
                x.shape, x.dtype, sharding=replicated, manual_axis_type=first.manual_axis_type
            )
            for x in jax.tree.leaves(self._result_types(options, *tree.unflatten(avals)))
        ]

    def _batch(self, leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
        leaves = [
            jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(leaves, axes, strict=True)
        ]
        results = self._primitive.bind(*leaves, **params)
        return results, [0] * len(results)


def is_sought(operand: Any) -> bool:
    """In a transpose rule."""
    return isinstance(operand, jax.ShapeDtypeStruct)


def any_empty(*trees: Any) -> bool:
    return any(x.size == 0 for x in jax.tree.leaves(trees))


def filled(operand: jax.Array, like: jax.ShapeDtypeStruct, value: float = 0) -> jax.Array:
    # Made from an operand so that it varies over the same mesh axes under shard_map.
    return jnp.full_like(operand, value, like.dtype, like.shape)


def _zeros_as_none(values: Sequence[Any]) -> list[Any]:
    return [
        None if type(x) is ad.Zero or jax.typeof(x).dtype == jax.dtypes.float0 else x
        for x in values
    ]


def _vary_together(leaves: list[Any]) -> list[Any]:
    """Under shard_map, casts every operand to vary over the same mesh axes.

    The cast's transpose adds up the gradients of an operand that the devices share.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in leaves]
    union = frozenset().union(*varying)
    return [
        x if axes == union else jax.lax.pcast(x, tuple(union - axes), to="varying")
        for x, axes in zip(leaves, varying, strict=True)
    ]
