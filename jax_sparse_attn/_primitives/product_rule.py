"""The JVP of attention's derivatives, which are linear in all operands after the outputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._backends.operands import Options
from .tree_primitive import Rule, TreePrimitive, leaves_like

_FIRST_LINEAR = 3  # after the inputs, the structure and the outputs


def product_rule(
    primitive: TreePrimitive, change: Rule, options: Options, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """The primitive on each linear operand's tangent, plus `change`: the other operands' term."""
    results = primitive(options, *primals)
    terms = [
        primitive(options, *primals[:n], tangents[n], *primals[n + 1 :])
        for n in range(_FIRST_LINEAR, len(primals))
        if jax.tree.leaves(tangents[n])
    ]
    if (own := change(options, primals, tangents)) is not None:
        terms.append(own)
    if not terms:
        return results, jax.tree.map(lambda _: None, results)
    return results, functools.reduce(functools.partial(jax.tree.map, jnp.add), terms)


def by_formula(
    primitive: TreePrimitive, formula: Rule, options: Options, primals: Any, tangents: Any
) -> Any:
    """A `change` for `product_rule`, from a `formula` that JAX can differentiate."""
    inputs, structure, outputs, *linear = primals
    point, structure_of_point = jax.tree.flatten((inputs, outputs))
    direction = leaves_like((inputs, outputs), (tangents[0], tangents[2]))
    moving = [index for index, dx in enumerate(direction) if dx is not None]

    def as_function_of_point(*moved: jax.Array) -> Any:
        replaced = dict(zip(moving, moved, strict=True))
        leaves = [replaced.get(index, fixed) for index, fixed in enumerate(point)]
        moved_inputs, moved_outputs = jax.tree.unflatten(structure_of_point, leaves)
        return primitive.on_shards(
            formula, options, moved_inputs, structure, moved_outputs, *linear
        )

    at, along = [point[i] for i in moving], [direction[i] for i in moving]
    return jax.jvp(as_function_of_point, at, along)[1] if moving else None
