"""Times attention on a GPU as well-known models call it, beside each call's floor.

Each case is first checked on one head of one example, against the dense reference.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .block import TOLERANCE
from .floors import Shape, floors
from .timing import jax_device_milliseconds
from .workers import Turns, print_markdown, run_together


class Case(NamedTuple):
    shape: Shape
    window: int | None = None  # keys, the query's own included
    softcap: float | None = None
    has_bias: bool = False  # learned, and shared by the examples
    has_sinks: bool = False  # learned
    documents: int = 1  # in each example, as traced segment_ids


CASES = {
    "swin": Case((4096, 64, 4, 4, 32, 32), has_bias=True),
    "swin_49": Case((2048, 49, 12, 12, 32, 32), has_bias=True),
    "vit": Case((256, 257, 16, 16, 72, 72)),
    "vit_197": Case((512, 197, 12, 12, 64, 64)),
    "gpt_oss": Case((2, 16384, 64, 8, 64, 64), 128, has_sinks=True, documents=9),
    "gemma2": Case((2, 8192, 16, 8, 256, 256), 4096, softcap=50.0),
    "phi3": Case((2, 8192, 16, 16, 96, 96), 8192),
    "deepseek": Case((2, 8192, 16, 16, 192, 128), 8192),
}


def operands_of(case: Case) -> tuple[dict[str, jax.Array], jax.Array, Any]:
    """The differentiated arguments by name, the output's cotangent, and the segment ids."""
    batch, tokens, heads, key_heads, D, Dv = case.shape
    sizes = {"query": (heads, D), "key": (key_heads, D), "value": (key_heads, Dv)}
    shapes = {name: (batch, tokens, *size) for name, size in (sizes | {"": (heads, Dv)}).items()}
    shapes |= {"bias": (1, heads, tokens, tokens)} if case.has_bias else {}
    learned = {
        name: jax.random.normal(jax.random.key(seed), shape, "bfloat16")
        for seed, (name, shape) in enumerate(shapes.items())
    }
    learned |= {"sinks": jnp.linspace(-1, 1, heads)} if case.has_sinks else {}
    ids = np.sort(np.random.default_rng(0).integers(0, case.documents, (batch, tokens), np.int32))
    return learned, learned.pop(""), jnp.asarray(ids) if case.documents > 1 else None


def attend(attention: Any, case: Case, learned: dict[str, jax.Array], ids: Any) -> Any:
    pattern = None if case.window is None else masks.window(case.window - 1)
    return attention(**learned, pattern=pattern, softcap=case.softcap, segment_ids=ids)


def with_gradients(attention: Any, case: Case, learned: Any, d_out: jax.Array, ids: Any) -> Any:
    out, pull_back = jax.vjp(partial(attend, attention, case, ids=ids), learned)
    return out, pull_back(d_out)[0]


def check(case: Case, results: Any, learned: dict[str, jax.Array], d_out: Any, ids: Any) -> None:
    def first_head(x: jax.Array, name: str = "") -> jax.Array:
        index = {"bias": np.s_[:, :1], "sinks": np.s_[:1]}.get(name, np.s_[:1, :, :1])
        return x[index].astype(np.float32)

    head = {name: first_head(x, name) for name, x in learned.items()}
    dense = jax.jit(partial(with_gradients, jsa.reference.attention, case))
    out, gradients = dense(head, first_head(d_out), None if ids is None else ids[:1])
    for result, truth in ((results[0], out), (results[1]["query"], gradients["query"])):
        error = jnp.linalg.norm(first_head(result) - truth) / jnp.linalg.norm(truth)
        if not error < TOLERANCE:
            raise ArithmeticError(f"a result is off by {error:.2g}")


def run_case(name: str, turns: Turns) -> list[str]:
    case = CASES[name]
    with turns.preparing():
        learned, d_out, ids = operands_of(case)
        forward, both = (jax.jit(partial(f, jsa.attention, case)) for f in (attend, with_gradients))
        calls = [partial(forward, learned, ids), partial(both, learned, d_out, ids)]
        check(case, (calls[0](), calls[1]()[1]), learned, d_out, ids)
    with turns.gpu:
        times = jax_device_milliseconds(calls, 10, 3)
    tokens = case.shape[1]
    keys = tokens if case.window is None else np.arange(1, tokens + 1).clip(max=case.window).mean()
    shares = (
        least / own for least, own in zip(floors(case.shape, keys / tokens), times, strict=True)
    )
    return [name, " / ".join(f"{x:.3g}" for x in times), " / ".join(f"{x:.0%}" for x in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    rows = [run_together(run_case, [name])[0] for name in parser.parse_args().cases or CASES]
    print_markdown(["case", "ms, forward / with backward", "floor / ours"], rows)


if __name__ == "__main__":
    main()
