"""How the kernels that walk lists split long ones into chunks, and how much scratch they need.

Sizes count elements of the accumulators' dtype.
"""

from .._inputs import Shape
from .._plans.rows import RowPlan, count_chunks
from .call import ROW_MULTIPLE, Call

# KeySums::kGroup in cuda/workspace.h.
_SUMMED_COLUMNS = 32
# For the gathering pass by key: how many chunks to aim for, and the fewest rows in one.
_ENOUGH_KEY_CHUNKS, _SHORTEST_KEY_CHUNK = 1024, 2048
_ENTRY_RESULTS_AT_ONCE = 2**26


def on_rows(call: Call, rows: RowPlan, by_query: bool, by_key: bool) -> tuple[Shape, int]:
    """The chunk counts, by query and by key, of the passes on row kernels, and their scratch."""
    heads = call.examples * call.heads
    counts = count_chunks(rows, heads, call.options.devices)
    # A group's chunks would add to the edge features' gradient in any order.
    by_key &= not (call.options.has_edges and call.options.reproducible)
    chunks = counts[0] * by_query, counts[1] * by_key
    tokens = max(count * side for count, side in zip(chunks, rows.block, strict=True))
    width, value_width = (_padded(x, ROW_MULTIPLE) for x in (call.width, call.value_width))
    # Forward mode saves up to three sums of values.
    values = 1 if call.direction in ("forward", "backward") else 3
    return chunks, heads * tokens * (width + values * value_width)


def gathered_by_key(call: Call, rows: RowPlan, head_size: int) -> tuple[Shape, int]:
    """Like `on_rows`, for the gathering pass by key. Heads that share a list share its chunks."""
    queries, together = rows.num_entries * rows.block[0], call.heads_together
    in_chunk = call.for_each_device(call.heads) * queries // _ENOUGH_KEY_CHUNKS
    length = max(max(in_chunk, _SHORTEST_KEY_CHUNK) // together, 64)
    count = queries // length if rows.longest[1] > 2 * length else 0
    lists = call.examples * call.heads // together
    return (0, count), lists * count * max(rows.block[1], 16) * 2 * head_size


def key_sums(call: Call) -> int:
    """The scratch of a pass by query that also accumulates the keys' gradients."""
    widths = (call.width,) if call.options.value_size else (call.width, call.value_width)
    columns = sum(_padded(x, _SUMMED_COLUMNS) for x in widths)
    return call.examples * call.keys * call.key_heads * call.key_repeats * columns


def entry_results(call: Call, rows: RowPlan) -> int:
    """The scratch for gathered queries. Kernels take as many sets of heads at once as fit in it."""
    together, width = call.heads_together, _padded(call.head_size, ROW_MULTIPLE)
    per_set = rows.num_entries * together * (width // 2 + 2)
    sets = call.examples * call.heads // together
    return per_set * min(max(_ENTRY_RESULTS_AT_ONCE // per_set, 1), sets)


def _padded(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple
