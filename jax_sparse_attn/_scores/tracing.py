"""From a JAX function of scalars to nodes, by way of its jaxpr."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from . import elementwise, views
from .elementwise import wide
from .nodes import ZERO, CustomRule, Node, argument, literal, load, node
from .views import MOST_COMBINED, Index, TooLong, View

_CALLS = ("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2", "custom_jvp_call")
# These change how an array is typed or placed, and not what it holds.
_UNCHANGED = """copy name pvary pcast mesh_cast reshard sharding_constraint device_put
    optimization_barrier""".split()
# These rearrange short vectors. Running one on the elements' indices shows where each goes.
_SHUFFLES = ("concatenate", "stack", "unstack", "split", "tile", "rev", "reshape", "pad")
_MOST_SHUFFLED = MOST_COMBINED**2
# A custom_jvp's rule may call another, without end. Past this order, the rule is ignored.
_ORDERS_BY_RULE = 4

_ADVICE = {
    "cond": "Use jnp.where",
    "while": "Use a Python loop of a fixed length",
    "scan": "Use a Python loop",
    "custom_vjp_call": "Use jax.custom_jvp",
}
_GENERAL_ADVICE = (
    "Compute it outside the function, for each head, token or distance, and index that array"
)


def trace(
    function: Callable[..., Any], args: Sequence[Node], arrays: list[Any], name: str
) -> list[Node]:
    """The function's scalar results. What it closes over joins `arrays`, and is loaded flat."""
    try:
        return _Interpreter(name, arrays, _ORDERS_BY_RULE).trace(function, args)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} gives one of its arguments to NumPy. Use jnp's functions, and turn an array "
            "that it indexes into a JAX array with jnp.asarray"
        ) from error


def flatten(function: Callable[..., Any], args: Sequence[Node]) -> list[Node]:
    """`trace` for a function that closes over no arrays, and will not be differentiated."""
    return _Interpreter("a derivative of score_mod", None, 0).trace(function, args)


class _Interpreter:
    """Evaluates a jaxpr on Views.

    With no `arrays`, constants become literals. Custom JVP rules hold for `orders` derivatives.
    """

    def __init__(self, name: str, arrays: list[Any] | None, orders: int) -> None:
        self._name, self._arrays, self._orders = name, arrays, orders

    def trace(self, function: Callable[..., Any], args: Sequence[Node]) -> list[Node]:
        types = (jax.ShapeDtypeStruct((), x.dtype) for x in args)
        # JAX would reuse the function's last trace, and miss what has changed around it since.
        closed = jax.make_jaxpr(lambda *x: function(*x))(*types)
        if shapes := [x.shape for x in closed.out_avals if x.shape]:
            raise ValueError(f"{self._name} must return a scalar, got shape {shapes[0]}")
        given = [self._known(x, is_literal=self._arrays is None) for x in closed.consts]
        results = self._run(closed.jaxpr, given + [View.of_nodes((), [x]) for x in args])
        return [x.at(()) for x in results]

    def _run(self, jaxpr: Any, given: list[View]) -> list[View]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atom: Any) -> View:
            if not hasattr(atom, "val"):
                return values[atom]
            if isinstance(atom.val, jax.Array) or atom.aval.shape:
                return self._known(atom.val, is_literal=self._arrays is None)
            return self._known(np.asarray(atom.val, atom.aval.dtype), is_literal=True)

        for equation in jaxpr.eqns:
            try:
                results = self._results(equation, [*map(read, equation.invars)])
            except TooLong as error:
                what = f"{equation.primitive.name} on {error} numbers, of {MOST_COMBINED} at most"
                raise self._refusal(equation, what) from None
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _results(self, equation: Any, operands: list[View]) -> list[View]:
        name, like = equation.primitive.name, [x.aval for x in equation.outvars]
        if name in _UNCHANGED:
            return operands
        if all(x.array is not None for x in operands) and not equation.effects:
            return self._computed_now(equation, operands)
        if name == "custom_jvp_call" and self._orders:
            return self._with_custom_rule(equation, operands)
        if name in _CALLS:
            return self._inlined(equation, operands)
        if len(like) == 1 and operands and (element := self._element(equation, operands)):
            return [View(like[0].shape, functools.cache(element))]
        if name in _SHUFFLES:
            return _shuffled(equation, operands)
        raise self._refusal(equation, name)

    def _inlined(self, equation: Any, operands: list[View]) -> list[View]:
        inner = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
        given = [self._known(x, self._arrays is None) for x in getattr(inner, "consts", ())]
        return self._run(next(iter(jaxprs_in_params(equation.params))), given + operands)

    def _element(self, equation: Any, operands: list[View]) -> views.Element | None:
        name, params, like = equation.primitive.name, equation.params, equation.outvars[0].aval
        if (rule := elementwise.rule_for(name, like.dtype, params)) is None:
            return views.moved(name, like.shape, params, *operands) or views.combined(
                name, like.dtype, params, *operands
            )
        if elementwise.refuses(name, dtype := equation.invars[0].aval.dtype, like.dtype):
            raise self._refusal(equation, f"{name} from {dtype} to {like.dtype}")
        return lambda index: rule(*(x.at(views.broadcast_index(index, x.shape)) for x in operands))

    def _computed_now(self, equation: Any, operands: list[View]) -> list[View]:
        sizes = (x.aval.size for x in equation.outvars)
        if all(x.is_literal for x in operands) and max(sizes, default=0) <= _MOST_SHUFFLED:
            results = _on_host(equation, [x.array for x in operands])
            return [self._known(x, is_literal=True) for x in results]
        return [self._known(x, False) for x in _bind(equation, [x.array for x in operands])]

    def _known(self, array: Any, is_literal: bool) -> View:
        def element(index: Index) -> Node:
            dtype = wide(jax.typeof(array).dtype)
            if is_literal:
                entries = [literal(x, dtype) for x in np.asarray(array).astype(dtype).flat]
                return View.of_nodes(array.shape, entries).at(index)
            return load(self._number(array), dtype, ZERO, views.flat_index(index, array.shape))

        return View(np.shape(array), element, array, is_literal)

    def _number(self, array: Any) -> int:
        assert self._arrays is not None
        if array.size > np.iinfo(np.int32).max:
            raise ValueError(
                f"{self._name} indexes an array of shape {array.shape}, but the most is 2**31 - 1 "
                "elements. Pass one with an entry for each pair as bias= or mask="
            )
        if not any(x is array for x in self._arrays):
            self._arrays.append(array)
        return next(number for number, x in enumerate(self._arrays) if x is array)

    def _with_custom_rule(self, equation: Any, operands: list[View]) -> list[View]:
        args = tuple(x for view in operands for x in view.nodes())
        leaves = [argument(n, x.dtype) for n, x in enumerate(args * 2)]
        given = iter(leaves)
        inner = [View.of_nodes(x.shape, [next(given) for _ in x.nodes()]) for x in operands]
        values = _Interpreter(self._name, None, 0)._inlined(equation, inner)

        # Traced lazily: most rules call their own function, and then drop its result.
        @functools.cache
        def results() -> list[Node]:
            of_rule = _Interpreter(self._name, None, self._orders - 1)
            tangents = of_rule.trace(functools.partial(_tangents, equation), leaves)
            rules = map(CustomRule, (x for view in values for x in view.nodes()), tangents)
            return [node("custom_jvp", rule.value.dtype, args, rule) for rule in rules]

        def view(first: int, shape: tuple[int, ...]) -> View:
            own = slice(first, first + math.prod(shape))
            return View(shape, lambda index: View.of_nodes(shape, results()[own]).at(index))

        firsts = np.cumsum([0, *(len(x.nodes()) for x in values)]).tolist()
        return [*map(view, firsts, (x.shape for x in values))]

    def _refusal(self, equation: JaxprEqn, what: str) -> TypeError:
        advice = _ADVICE.get(equation.primitive.name, _GENERAL_ADVICE)
        where = source_info_util.summarize(equation.source_info)
        return TypeError(f"{self._name} cannot use {what}, at {where}. {advice}")


def _tangents(equation: Any, *scalars: Any) -> list[Any]:
    """A custom_jvp's output tangents, from the elements of its operands and of their tangents."""
    given, types = iter(scalars), [x.aval for x in equation.invars]

    def next_array(like: Any) -> Any:
        array = jnp.stack([next(given) for _ in range(like.size)]).reshape(like.shape)
        axes = tuple(like.manual_axis_type.varying)
        return (jax.lax.pcast(array, axes, to="varying") if axes else array).astype(like.dtype)

    point, direction = ([*map(next_array, types)] for _ in range(2))
    floats = (n for n, x in enumerate(types) if jnp.issubdtype(x.dtype, jnp.floating))
    moving = [n for n in floats if n >= equation.params["num_consts"]]

    def call(moved: dict[int, Any]) -> list[Any]:
        return _bind(equation, [moved.get(n, x) for n, x in enumerate(point)])

    at, along = ({n: x[n] for n in moving} for x in (point, direction))
    results, tangents = jax.jvp(call, [at], [along])
    pairs = zip(results, tangents, strict=True)
    arrays = (x if dx.dtype == jax.dtypes.float0 else dx for x, dx in pairs)
    return [element for x in arrays for element in x.astype(wide(x.dtype)).ravel()]


def _shuffled(equation: Any, operands: list[View]) -> list[View]:
    sizes = [math.prod(x.shape) for x in operands]
    if sum(sizes) > _MOST_SHUFFLED:
        raise TooLong(sum(sizes))
    elements = [x.at(tuple(map(literal, index))) for x in operands for index in np.ndindex(x.shape)]
    numbers = np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
    sources = _on_host(equation, [*map(np.reshape, numbers, (x.shape for x in operands))])
    return [View.of_nodes(x.shape, [elements[number] for number in x.flat]) for x in sources]


def _on_host(equation: Any, operands: list[Any]) -> list[np.ndarray]:
    with jax.ensure_compile_time_eval():
        return [*map(np.asarray, _bind(equation, operands))]


def _bind(equation: Any, operands: list[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return [*results] if primitive.multiple_results else [results]
