"""Times `paged_attention` beside `attention` on a copy of the pages, on the default device."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .selected import compiled, require
from .timing import jax_device_milliseconds, milliseconds_in_turns
from .workers import print_markdown


class Case(NamedTuple):
    sequences: int
    length: int
    queries: int = 1
    page_size: int = 16
    dtype: str = "bfloat16"
    pattern: masks.Mask | None = None
    heads: tuple[int, int, int] = 32, 8, 128  # of the query, of the key, and their size
    value_size: int | None = None


def cases(on_gpu: bool) -> dict[str, Case]:
    batch, window = Case(64, 8192) if on_gpu else Case(16, 4096), masks.window(1023)
    everywhere = {
        "decoding": batch,
        "pages of 1": batch._replace(page_size=1),
        "float8 pages": batch._replace(dtype="float8_e4m3fn"),
        "a chunk of a prompt": Case(1, batch.length, queries=2048 if on_gpu else 512),
        "window of 1024, short": Case(1, 4096, pattern=window),
        "window of 1024, long": Case(1, 131072, pattern=window),
    }
    large = {
        "pages of 64": batch._replace(page_size=64),
        "one long sequence": Case(1, 131072),
        "a latent cache": Case(32, 8192, page_size=64, heads=(128, 1, 576), value_size=512),
    }
    return everywhere | large if on_gpu else everywhere


def gathered(q: Any, k: Any, v: Any, table: Any, lengths: Any, **options: Any) -> Any:
    copies = jax.tree.map(lambda x: jax.lax.collapse(x[table], 1, 3).astype(q.dtype), (k, v))
    return jsa.attention(q, *copies, is_causal=True, query_offset=lengths - q.shape[1], **options)


def measure(case: Case, on_gpu: bool) -> list[float]:
    (heads, key_heads, size), seeds = case.heads, jax.random.split(jax.random.key(0), 4)
    pages = case.sequences * case.length // case.page_size

    def pool(seed: jax.Array) -> jax.Array:
        return jax.random.normal(seed, (pages, case.page_size, key_heads, size)).astype(case.dtype)

    arrays = (
        jax.random.normal(seeds[0], (case.sequences, case.queries, heads, size), "bfloat16"),
        pool(seeds[1]),
        None if case.value_size else pool(seeds[2]),
        jax.random.permutation(seeds[3], pages).reshape(case.sequences, -1),
        jnp.full(case.sequences, case.length),
    )
    calls = [
        compiled(partial(f, pattern=case.pattern, value_size=case.value_size), *arrays)
        for f in (jsa.paged_attention, gathered)
    ]
    ours, theirs = (call().astype(jnp.float32) for call in calls)
    require(abs(ours - theirs).max() <= 0.02 * abs(theirs).max(), "paged attention")
    return jax_device_milliseconds(calls, 10, 5) if on_gpu else milliseconds_in_turns(calls)


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    rows = [
        [
            name,
            f"{case.sequences} x {case.queries} x {case.length}",
            *(f"{ms:.3g}" for ms in measure(case, on_gpu)),
        ]
        for name, case in cases(on_gpu).items()
    ]
    print(f"{jax.devices()[0].device_kind}; milliseconds")
    print_markdown(["", "Sequences x queries x keys", "Paged", "Gathered"], rows)


if __name__ == "__main__":
    main()
