"""The least time that an H200 could take for a call of attention in 16 bits."""

# What it reaches at most, in a millisecond.
PEAK_FLOP, PEAK_BYTES = 790e9, 4.6e9
# Batch, tokens, heads, key heads, and the sizes of keys and of values.
Shape = tuple[int, int, int, int, int, int]


def floors(shape: Shape, kept: float) -> tuple[float, float]:
    """Forward and with backward: two products on the kept pairs and seven, or moving the arrays."""
    batch, tokens, heads, key_heads, D, Dv = shape
    per_channel = 2 * batch * heads * tokens**2 * kept / PEAK_FLOP
    moving = 2 * batch * tokens * (heads + key_heads) * (D + Dv) / PEAK_BYTES
    return max((D + Dv) * per_channel, moving), max((4 * D + 3 * Dv) * per_channel, 3 * moving)
