"""Lets a Flax NNX module hold a pattern as a plain attribute, with no plan in its state.

NNX takes every array of a pytree for state, but a plan's format changes with the kernels, so it
must not enter a checkpoint. NNX is given another view: a dynamic pattern's lists are state, and the
rest is static. Flax is optional and slow to import, so the view is registered only once the user
imports it.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import jax
import numpy as np

from .._inputs import is_traced
from .block import BlockPattern
from .csr import CSRPattern
from .pattern import Pattern
from .top_k import TopKPattern
from .union import PatternUnion

_NNX = "flax.nnx"
# The leaves that are state, by their paths in a pattern's contents. The names are a saved file's.
_LISTS = {
    ".stored.by_query.offsets": "indptr",
    ".stored.by_query.indices": "indices",
    ".stored.by_query.places": "places",
    ".groups": "groups",
}


@dataclass(frozen=True)
class _Static:
    tree: Any
    leaves: tuple[Any, ...]  # with a name in place of each leaf that is in the state

    def __hash__(self) -> int:
        return hash(self.tree)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Static) or self.tree != other.tree:
            return False
        pairs = zip(self.leaves, other.leaves, strict=True)
        return all(a is b or np.array_equal(a, b) for a, b in pairs)


def _flatten(pattern: Pattern) -> tuple[list[tuple[str, Any]], _Static]:
    state, leaves = {}, []
    for keys, leaf in jax.tree.leaves_with_path(pattern._contents):
        path = jax.tree_util.keystr(keys)
        name = _LISTS.get(path) if pattern._is_dynamic else None
        # A plan that came in as an argument of jit has no values yet, so it cannot be static.
        if name is None and (is_traced(leaf) or not isinstance(leaf, (jax.Array, np.ndarray))):
            name = path
        if name is not None:
            state[name] = leaf
        leaves.append(name or leaf)
    return sorted(state.items()), _Static(jax.tree.structure(pattern), tuple(leaves))


def _unflatten(items: Sequence[tuple[str, Any]], static: _Static) -> Any:
    state = dict(items)
    return static.tree.unflatten(state[x] if isinstance(x, str) else x for x in static.leaves)


def _update(pattern: Pattern, name: str, value: Any) -> None:
    """`nnx.update` writes into the objects that a module holds, and cannot replace them."""
    items, static = _flatten(pattern)
    if name not in dict(items):
        raise ValueError(
            f"the state has {name!r} for a pattern that does not hold it. A concrete pattern is no "
            "part of a module's state: make it with dynamic=True, or store it with jsa.save"
        )
    vars(pattern).update(vars(_unflatten([*items, (name, value)], static)))


def _register(nnx: ModuleType) -> None:
    # A Flax too old to have graphlib must still import.
    if (graphs := getattr(nnx, "graphlib", None)) is None:
        return

    def flatten(pattern: Pattern) -> tuple[list[tuple[str, Any]], _Static]:
        """Marks leaves as data, or the shapes that eval_shape puts there would count as static."""
        items, static = _flatten(pattern)
        return [(name, graphs.DataElem(leaf)) for name, leaf in items], static

    nnx.register_data_type(PatternUnion)
    for kind in (BlockPattern, CSRPattern, TopKPattern):
        nnx.register_data_type(kind)
        graphs.register_pytree_node_type(kind, flatten, _unflatten, set_key=_update)


class _RegisterOnImport:
    """A finder for `sys.meta_path` that only calls `_register` once NNX has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _NNX or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(nnx: ModuleType) -> None:
            execute(nnx)
            sys.meta_path.remove(self)
            _register(nnx)

        loader.exec_module = execute_and_register
        return spec


def register_with_nnx() -> None:
    if _NNX in sys.modules:
        _register(sys.modules[_NNX])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
