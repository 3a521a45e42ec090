"""The packed product as primitives. All three are bilinear, and are each other's transposes."""

from functools import partial

from .._backends.compiled import packed_call
from .._backends.operands import Options
from .._backends.packed_operands import product_type, sampled_type, transposed_type
from .._backends.plain import xla_packed
from .._backends.step_operands import Operands, Result
from .._plans.bitmap import Bitmap
from .bilinear import apply, bilinear_jvp, on_two_arrays
from .tree_primitive import is_sought

product = on_two_arrays("packed_product", product_type, xla_packed.product, packed_call.product)
transposed = on_two_arrays("packed_transposed", transposed_type, xla_packed.transposed)
sampled = on_two_arrays("packed_sampled", sampled_type, xla_packed.sampled)


def _product_transpose(options: Options, bitmap: Bitmap, known: Operands, d: Result) -> Operands:
    if is_sought(known.first):
        return Operands(apply(transposed, options, bitmap, d.array, known.second), None)
    return Operands(None, apply(sampled, options, bitmap, d.array, known.first))


def _transposed_transpose(options: Options, bitmap: Bitmap, known: Operands, d: Result) -> Operands:
    if is_sought(known.first):
        return Operands(apply(product, options, bitmap, d.array, known.second), None)
    return Operands(None, apply(sampled, options, bitmap, known.first, d.array))


def _sampled_transpose(options: Options, bitmap: Bitmap, known: Operands, d: Result) -> Operands:
    if is_sought(known.first):
        return Operands(apply(product, options, bitmap, known.second, d.array), None)
    return Operands(None, apply(transposed, options, bitmap, known.first, d.array))


for _primitive in (product, transposed, sampled):
    _primitive.define_jvp(partial(bilinear_jvp, _primitive))
product.define_transpose(_product_transpose)
transposed.define_transpose(_transposed_transpose)
sampled.define_transpose(_sampled_transpose)
