"""Shape-free rules over query position i and key position j, joined with `&`, `|` and `~`."""

from ._constructors import (
    blocks,
    causal,
    chunked,
    from_function,
    full,
    global_tokens,
    natten,
    neighborhood,
    per_head,
    prefix,
    segments,
    strided,
    window,
)
from ._mask import Mask

__all__ = [
    "Mask",
    "blocks",
    "causal",
    "chunked",
    "from_function",
    "full",
    "global_tokens",
    "natten",
    "neighborhood",
    "per_head",
    "prefix",
    "segments",
    "strided",
    "window",
]
