"""Keeps what was compiled or planned for a mask or a pattern, and no longer than it is of use.

A jit's caches hold on to its static arguments and its constants until the function itself is gone.
So each mask gets a function of its own, and that is kept here.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from .._patterns.pattern import Pattern
from ..masks import Mask

Memo = dict[Any, Any]

_memos: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], Memo]] = weakref.WeakKeyDictionary()


def memo_of(owner: Mask | Pattern) -> Memo:
    """A cache that lasts while the user holds `owner`, or an equal mask was among the last used.

    What goes into it must not refer to `owner`, which would then never be freed.
    """
    return _of_recent_mask(owner)[1] if isinstance(owner, Mask) else _find(owner)[1]


def jit_for(mask: Mask, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` of `function`, with `mask` as its first argument."""
    owner, memo = _of_recent_mask(mask)
    if function not in memo:
        find_mask = weakref.ref(owner)

        def with_mask(*arguments: Any) -> Any:
            return function(find_mask(), *arguments)

        with_mask.__name__ = function.__name__
        memo[function] = jax.jit(with_mask, **options)
    jitted: Callable[..., Any] = memo[function]
    return jitted


def _find(owner: Any) -> tuple[Any, Memo]:
    """The first of the equal owners that is still alive, and their memo."""
    first, memo = _memos.setdefault(owner, (weakref.ref(owner), {}))
    return first(), memo


_of_recent_mask = functools.lru_cache(maxsize=32)(_find)
