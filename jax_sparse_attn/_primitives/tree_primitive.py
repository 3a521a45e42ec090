"""A primitive over pytrees of arrays whose leading batch axes broadcast."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

Rule = Callable[..., Any]


class TreePrimitive:
    """Supplies evaluation, batching and flattening; rules are called as `rule(options, *trees)`.

    All operands must have the same number of batch axes, where size 1 broadcasts. `vmap` then
    only adds an axis, and copies nothing that it does not map.
    """

    def __init__(self, name: str, result_types: Rule, result_class: type) -> None:
        self._result_types, self._result_class = result_types, result_class
        self._primitive = Primitive(name)
        self._primitive.multiple_results = True
        self._primitive.def_impl(partial(xla.apply_primitive, self._primitive))
        self._primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self._primitive] = self._batch

    def __call__(self, options: Any, *trees: Any) -> Any:
        leaves, tree = jax.tree.flatten(trees)
        results = self._primitive.bind(*_vary_together(leaves), options=options, tree=tree)
        return self._result_class(*results)

    def _define_lowering(self, rule: Rule, platform: str | None) -> None:
        def flat_rule(*leaves: Any, options: Any, tree: Any) -> Any:
            return list(rule(options, *tree.unflatten(leaves)))

        lowering = mlir.lower_fun(flat_rule, multiple_results=True)
        mlir.register_lowering(self._primitive, lowering, platform=platform)

    def define_backends(self, plain: Rule, kernel: Rule, when_empty: Rule) -> None:
        """`kernel` takes the platform first. `when_empty` gives trivial results, or None."""

        def rule(platform: str | None, options: Any, *trees: Any) -> Any:
            if (results := when_empty(*trees)) is not None:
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
            return list(results), [
                ad.Zero(jax.typeof(x).to_tangent_aval()) if dx is None else dx
                for x, dx in zip(results, d_results, strict=True)
            ]

        ad.primitive_jvps[self._primitive] = flat_rule

    def define_transpose(self, rule: Rule) -> None:
        """For a primitive that is linear in its last tree.

        `rule(options, *trees, cotangents)` returns full-batch cotangents for that tree. It sees
        None in place of the operands that it is to find.
        """

        def flat_rule(cotangents: Any, *leaves: Any, options: Any, tree: Any) -> Any:
            if all(type(x) is ad.Zero for x in cotangents):
                return [None] * len(leaves)
            *fixed, linear = tree.unflatten(leaves)
            known = type(linear)(*(None if ad.is_undefined_primal(x) else x for x in linear))
            results = rule(options, *fixed, known, self._result_class(*_zeros_as_none(cotangents)))
            return [None] * len(jax.tree.leaves(fixed)) + [
                _sum_to_shape(result, operand.aval.shape)
                if ad.is_undefined_primal(operand)
                else None
                for operand, result in zip(linear, results, strict=True)
                if operand is not None
            ]

        ad.primitive_transposes[self._primitive] = flat_rule

    def _abstract_eval(self, *avals: Any, options: Any, tree: Any) -> list[Any]:
        first = avals[0]
        replicated = first.sharding.update(spec=jax.P())
        return [
            jax.core.ShapedArray(
                x.shape, x.dtype, sharding=replicated, manual_axis_type=first.manual_axis_type
            )
            for x in self._result_types(*tree.unflatten(avals))
        ]

    def _batch(self, leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
        leaves = [
            jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(leaves, axes, strict=True)
        ]
        results = self._primitive.bind(*leaves, **params)
        return results, [0] * len(results)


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


def _sum_to_shape(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.sum(axis=axes, keepdims=True) if axes else x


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
