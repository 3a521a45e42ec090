"""The public functions that make masks."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._inputs import MAX_LENGTH, block_shape, flag_matrices, integer, integer_array, refuse_traced
from ._arithmetic import UNBOUNDED, Chunked, Prefix, Strided, Window
from ._mask import Mask, stack
from ._natten import Natten
from ._neighborhood import EDGES, Neighborhood
from ._tables import Blocks, Function, GlobalTokens, Segments

# What an error suggests in place of a mask whose arguments are traced.
_USE_MASK = "give attention a bool array as mask="
_USE_RANGE = "give attention each query's keys as key_range=(start, stop)"
_USE_IDS = "give attention each token's id as segment_ids="


def _distance(name: str, value: Any, minimum: int | None, instead: str = _USE_MASK) -> int:
    refuse_traced(name, value, instead)
    # Clamped, so that "no limit" written as a huge number cannot overflow NumPy's integers.
    return max(-UNBOUNDED, min(integer(name, value, minimum), UNBOUNDED))


def full() -> Mask:
    """Keeps every pair."""
    return Window(UNBOUNDED, UNBOUNDED)


def causal() -> Mask:
    """Keeps `j <= i`, counting both from the start, whatever the two lengths."""
    return Window(UNBOUNDED, 0)


def window(left: int | None, right: int | None = 0) -> Mask:
    """Keeps `i - left <= j <= i + right`: `window(255)` is a causal window of 256 keys.

    None leaves a side open, and a side may be negative: `window(None, -1)` keeps `j < i`.
    """
    before, after = (
        UNBOUNDED if side is None else _distance(name, side, None, _USE_RANGE)
        for name, side in (("left", left), ("right", right))
    )
    if before + after < 0 and -1 in (before, after):  # FlashAttention's way to say "no limit".
        raise ValueError(
            f"window({left}, {right}) would keep nothing: write None, not -1, for an open side"
        )
    return Window(before, after)


def strided(n: int) -> Mask:
    """Keeps `(i - j) % n == 0`."""
    return Strided(_distance("n", n, 1))


def chunked(n: int) -> Mask:
    """Keeps `i // n == j // n`."""
    return Chunked(_distance("n", n, 1, _USE_IDS))


def prefix(n: int) -> Mask:
    """Keeps `j < n`."""
    return Prefix(_distance("n", n, 0, _USE_RANGE))


def global_tokens(positions: ArrayLike | Iterable[int]) -> Mask:
    """Keeps the pairs in which i or j is one of `positions` (ints, `[n]`)."""
    if isinstance(positions, (set, frozenset)):
        positions = list(positions)
    refuse_traced("positions", positions, _USE_MASK)
    array = integer_array("positions", positions)
    if array.ndim > 1:
        raise ValueError(f"positions must have shape [n], got {array.shape}")
    if array.size and not 0 <= array.min() <= array.max() <= MAX_LENGTH:
        raise ValueError(
            f"positions count from 0 to at most {MAX_LENGTH}, got {array.min()} to {array.max()}; "
            "a mask has no length, so write length - 1 for the last token"
        )
    return GlobalTokens(array)


def segments(ids: ArrayLike) -> Mask:
    """Keeps `ids[i] == ids[j]`, for concrete integer `ids` of shape `[max(T, S)]`, in any order."""
    refuse_traced("ids", ids, _USE_IDS)
    array = integer_array("ids", ids)
    if array.ndim != 1:
        raise ValueError(f"ids must have shape [tokens], got {array.shape}")
    return Segments(array)


def neighborhood(
    grid: int | Sequence[int], radius: int | Sequence[int], *, start: int = 0, edge: str = "clip"
) -> Mask:
    """Keeps pairs that lie within `radius` of each other on every axis of a grid.

    Args:
      grid: the shape of the row-major grid that the tokens from `start` on form. Tokens outside
        it keep nothing and are kept by nothing.
      radius: one int, or one for each axis.
      start: the position of the grid's first token.
      edge: at a border, "clip" cuts the window, "shift" moves it inward so that it keeps its
        size, and "wrap" continues it on the opposite side.
    """
    refuse_traced("grid or radius", (grid, radius), _USE_MASK)
    sizes = _grid(grid)
    radii = _for_each_axis("radius", radius, sizes)
    if edge not in EDGES:
        raise ValueError(f"edge must be one of {EDGES}, got {edge!r}")
    reach = tuple(min(integer("radius", r, 0), size) for r, size in zip(radii, sizes, strict=True))
    return Neighborhood(sizes, _distance("start", start, 0), reach, edge)


def natten(
    grid: int | Sequence[int],
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    start: int = 0,
) -> Mask:
    """Keeps what NATTEN's neighbourhood attention keeps.

    Args:
      grid, start: as in `neighborhood`.
      kernel_size: how many keys a query keeps on an axis. At a border the window moves inward.
        This and the next three are one value, or one for each axis.
      stride: this many adjacent queries share one window. It is at most `kernel_size`.
      dilation: a query keeps only keys at multiples of this distance. `kernel_size * dilation` must
        fit the axis.
      is_causal: the window ends at the query.
    """
    refuse_traced("an argument of natten", (grid, kernel_size, stride, dilation), _USE_MASK)
    sizes, given = _grid(grid), {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    kernels, strides, dilations = (
        tuple(integer(name, x, 1) for x in _for_each_axis(name, value, sizes))
        for name, value in given.items()
    )
    if any(map(operator.gt, strides, kernels)):
        raise ValueError(f"stride must be at most kernel_size {kernels}, got {strides}")
    if any(k * d > size for k, d, size in zip(kernels, dilations, sizes, strict=True)):
        raise ValueError(
            f"kernel_size {kernels} times dilation {dilations} must fit the grid {sizes}"
        )
    flags = _for_each_axis("is_causal", is_causal, sizes)
    if not all(isinstance(x, (int, np.bool_)) for x in flags):
        raise TypeError(f"is_causal must be a bool, or one for each axis, got {is_causal!r}")
    first = _distance("start", start, 0)
    return Natten(sizes, first, kernels, strides, dilations, tuple(map(bool, flags)))


def _grid(grid: Any) -> tuple[int, ...]:
    sizes = tuple(integer("grid", size, 1) for size in np.ravel(np.array(grid, object)))
    if not sizes or math.prod(sizes) > MAX_LENGTH:
        raise ValueError(f"grid must have an axis or more and at most {MAX_LENGTH} tokens: {grid}")
    return sizes


def _for_each_axis(name: str, value: Any, grid: tuple[int, ...]) -> list[Any]:
    values = [value] * len(grid) if np.ndim(value) == 0 else np.array(value, object).tolist()
    if len(values) != len(grid):
        raise ValueError(f"{name} must be one value or one for each axis of {grid}, got {value}")
    return values


def blocks(layout: ArrayLike, block_size: int | tuple[int, int]) -> Mask:
    """Keeps `layout[..., i // bq, j // bk]`.

    Args:
      layout: concrete, `[..., ceil(T / bq), ceil(S / bk)]`; nonzero keeps. Its leading axes
        broadcast against (batch, heads).
      block_size: an int or `(bq, bk)`, as for a `BlockPattern`.
    """
    refuse_traced("layout", layout, "use BlockPattern.from_layout")
    kept, size = flag_matrices("layout", layout), block_shape(block_size)
    batch_shape, grid = kept.shape[:-2], (kept.shape[-2], kept.shape[-1])
    members: list[Mask] = []
    for index in np.ndindex(batch_shape):
        rows, columns = np.nonzero(kept[index])
        members.append(Blocks(rows, columns, grid, size))
    return stack(members, batch_shape)


def from_function(fn: Callable[[Any, Any], Any]) -> Mask:
    """Keeps the pairs for which `fn(i, j)` is nonzero.

    `fn` gets broadcast NumPy arrays of in-range positions, a batch at a time, so planning takes
    bounded memory, and time in proportion to T x S. It may not use traced values.

    The mask copies the numbers, arrays and plain functions that `fn` reads, and masks of the same
    code and equal copies are equal. If `fn` reads anything else, such as a list, an object or an
    array over 64 MiB, nothing is copied and the mask equals only itself: make it once to plan
    once, and anew after a change.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (i, j), got {type(fn).__name__}")
    return Function(fn)


def per_head(masks: Iterable[Mask]) -> Mask:
    """One mask for each query head, or for each key head."""
    if isinstance(masks, Mask):
        raise TypeError("per_head takes a list of masks: write per_head([m0, m1, ...])")
    members = list(masks)
    if not members:
        raise ValueError("per_head needs at least one mask")
    for head, member in enumerate(members):
        if not isinstance(member, Mask):
            raise TypeError(f"per_head's entry {head} must be a Mask, got {type(member).__name__}")
        if member._batch_shape:
            raise ValueError(
                f"per_head's entry {head} has leading axes {member._batch_shape} of its own; "
                "give one matrix for each head"
            )
    return stack(members, (len(members),))
