"""How large a plan may grow. Each limit is for one matrix, and is checked before allocating."""

# A bit mask takes 2 KiB by query, and as much by key.
MOST_BIT_MASKS = 2**18
# Runs of equal tiles along the block rows, before neighbours are joined.
MOST_RUNS = 2**25
# Applies under keywords that drop pairs, which number the tiles in 32 bits.
MOST_TILES = 2**31 - 2**10
# Pairs or blocks that are listed from a mask. Each takes about 80 bytes while it is being listed.
MOST_LISTED = 2**26


def require_within(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"this plan needs over {limit:,} {what}, which is the limit: {remedy}")


def require_few_runs(count: int) -> None:
    remedy = "use fewer tokens, or a mask that repeats every 128 tokens or is whole in more tiles"
    require_within(count, MOST_RUNS, "runs of tiles", remedy)
