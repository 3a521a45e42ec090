"""Rules common to the primitives that take a sparse structure and two arrays."""

from typing import Any

import jax

from .._backends.operands import Options
from .._backends.step_operands import Operands, Result
from .tree_primitive import Rule, TreePrimitive, any_empty, filled


def on_two_arrays(name: str, types: Rule, plain: Rule, kernel: Rule | None = None) -> TreePrimitive:
    """With no kernel, it is plain XLA on every platform."""

    def when_empty(options: Options, structure: Any, operands: Operands) -> Result | None:
        if 0 not in structure.shape and not any_empty(structure, operands):
            return None
        return Result(filled(operands.first, types(options, structure, operands).array))

    primitive = TreePrimitive(f"sparse_{name}", types, lambda x: len(x.batch_shape))
    primitive.define_backends(plain, kernel or (lambda _, *x: plain(*x)), when_empty)
    return primitive


def apply(
    primitive: TreePrimitive, options: Options, structure: Any, first: Any, second: Any = None
) -> jax.Array:
    array: jax.Array = primitive(options, structure, Operands(first, second)).array
    return array


def added(terms: list[jax.Array]) -> Result:
    return Result(sum(terms[1:], terms[0]) if terms else None)


def bilinear_jvp(primitive: TreePrimitive, options: Options, primals: Any, tangents: Any) -> Any:
    (structure, (x, y)), (dx, dy) = primals, tangents[1]
    pairs = [(a, b) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
    terms = [apply(primitive, options, structure, *pair) for pair in pairs]
    return primitive(options, *primals), added(terms)
