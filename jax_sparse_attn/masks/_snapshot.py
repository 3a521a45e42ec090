"""Copies a user's function, so that later changes to what it reads cannot reach it.

Plans are cached by a mask's equality, so two rules may be equal only if they are sure to keep the
same pairs. The function's identity does not say that: an array that it reads may have changed.
"""

import builtins
import dis
import functools
import sys
from collections.abc import Hashable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numpy import digest

_CONSTANTS = (type(None), bool, int, float, str, range, np.number, np.bool_, np.dtype)
# These libraries' functions are taken to depend on their arguments alone.
_LIBRARIES = ("numpy", "jax", "math", "operator", "_operator", "functools", "itertools", "builtins")
_READS_OTHER_STATE = (globals, vars, eval, exec, open, __import__)
_LARGEST_ARRAY_BYTES = 2**26


class Snapshot(NamedTuple):
    value: Any
    key: Hashable  # equal only for values that behave alike


class _OpaqueError(Exception):
    """The value may change unseen."""


def snapshot(function: Any) -> Snapshot:
    """A function that reads a list, an object or the like is not copied, and gets a unique key."""
    try:
        return _copy(function, ())
    except _OpaqueError:
        return Snapshot(function, object())


def _copy(value: Any, callers: tuple[FunctionType, ...]) -> Snapshot:
    if isinstance(value, _CONSTANTS):
        return Snapshot(value, (id(type(value)), value))
    if _is_from_a_library(value):
        return Snapshot(value, id(value))
    is_on_device = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if type(value) is np.ndarray or (is_on_device and value.is_fully_addressable):
        if value.nbytes > _LARGEST_ARRAY_BYTES or value.dtype.kind not in "biuf":
            raise _OpaqueError
        array = np.array(value)
        return Snapshot(value if is_on_device else array, (is_on_device, digest(array)))
    if type(value) is tuple:
        items = [_copy(item, callers) for item in value]
        return Snapshot(tuple(x.value for x in items), tuple(x.key for x in items))
    if type(value) is functools.partial:
        contents = value.func, value.args, tuple(value.keywords.items())
        (function, arguments, keywords), key = _copy(contents, callers)
        return Snapshot(functools.partial(function, *arguments, **dict(keywords)), ("partial", key))
    if isinstance(value, FunctionType) and value not in callers and not vars(value):
        return _copy_function(value, (*callers, value))
    raise _OpaqueError


def _is_from_a_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if not callable(value) or any(value is x for x in _READS_OTHER_STATE):
        return False
    module = str(getattr(value, "__module__", "numpy"))  # A ufunc may have no `__module__`.
    exported = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None)
    return module.partition(".")[0] in _LIBRARIES and exported is value


def _copy_function(function: FunctionType, callers: tuple[FunctionType, ...]) -> Snapshot:
    code, visible = function.__code__, vars(builtins) | function.__globals__
    try:
        names = tuple((name, visible[name]) for name in _global_names(code, code.co_freevars))
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except (KeyError, ValueError):  # It reads a variable that has no value yet.
        raise _OpaqueError from None
    contents = names, cells, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    (names, cells, defaults, keywords), key = _copy(contents, callers)
    copy = FunctionType(code, dict(names), None, defaults, tuple(map(CellType, cells)))
    copy.__kwdefaults__ = dict(keywords)
    return Snapshot(copy, (id(code), key))


def _global_names(code: CodeType, captured: tuple[str, ...]) -> Iterator[str]:
    for step in dis.get_instructions(code):
        writes_outside = step.opname == "STORE_DEREF" and step.argval in captured
        if writes_outside or step.opname in ("STORE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS"):
            raise _OpaqueError
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _global_names(step.argval, captured)
