"""Times `paged_attention` beside `attention` on a copy of the pages, on the default device."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .timing import jax_device_milliseconds, milliseconds_in_turns
from .workers import print_markdown

HEADS, KEY_HEADS, SIZE = 32, 8, 128


class Case(NamedTuple):
    sequences: int
    length: int
    queries: int = 1
    page_size: int = 16
    dtype: str = "bfloat16"
    pattern: masks.Mask | None = None


CASES = {
    "decoding": Case(16, 4096),
    "pages of 1": Case(16, 4096, page_size=1),
    "float8 pages": Case(16, 4096, dtype="float8_e4m3fn"),
    "a chunk of a prompt": Case(1, 4096, queries=512),
    "window of 1024, short": Case(1, 4096, pattern=masks.window(1023)),
    "window of 1024, long": Case(1, 131072, pattern=masks.window(1023)),
}


def gathered(q: Any, k: Any, v: Any, table: Any, lengths: Any, pattern: Any) -> Any:
    copies = (x[table].reshape(len(q), -1, KEY_HEADS, SIZE).astype(q.dtype) for x in (k, v))
    return jsa.attention(q, *copies, pattern, is_causal=True, query_offset=lengths - q.shape[1])


def measure(case: Case) -> list[float]:
    random, pages = np.random.default_rng(0), case.sequences * case.length // case.page_size
    pool = pages, case.page_size, KEY_HEADS, SIZE
    arrays = (
        jnp.asarray(
            random.standard_normal((case.sequences, case.queries, HEADS, SIZE)), "bfloat16"
        ),
        *(jnp.asarray(random.standard_normal(pool, np.float32)).astype(case.dtype) for _ in "kv"),
        jnp.asarray(random.permutation(pages).reshape(case.sequences, -1)),
        jnp.full(case.sequences, case.length),
    )
    calls = [
        partial(jax.jit(partial(f, pattern=case.pattern)), *arrays)
        for f in (jsa.paged_attention, gathered)
    ]
    ours, theirs = (np.asarray(call(), np.float32) for call in calls)
    np.testing.assert_allclose(ours, theirs, atol=0.02 * abs(theirs).max())
    on_gpu = jax.default_backend() == "gpu"
    return jax_device_milliseconds(calls, 10, 5) if on_gpu else milliseconds_in_turns(calls)


def main() -> None:
    rows = [
        [
            name,
            f"{case.sequences} x {case.queries} x {case.length}",
            *(f"{ms:.3g}" for ms in measure(case)),
        ]
        for name, case in CASES.items()
    ]
    print(f"{jax.devices()[0].device_kind}; milliseconds")
    print_markdown(["", "Sequences x queries x keys", "Paged", "Gathered"], rows)


if __name__ == "__main__":
    main()
