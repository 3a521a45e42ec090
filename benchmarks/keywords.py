"""Times the keywords and traced patterns on a GPU, each beside the plain call, and decoding.

Every result is checked before it is timed. Times are the device's, all planning included.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .block import TOLERANCE
from .block_cases import CASES
from .cpu import with_gradients
from .timing import gpu_delay, jax_device_milliseconds
from .workers import Turns, print_markdown, run_together

# Under a causal mask, the last queries are the only ones that reach the last keys.
_CHECKED_TOKENS = 128
DECODING = {"batch": 8, "heads": 32, "key heads": 8, "size": 128, "keys": 32768, "window": 4096}


class Job(NamedTuple):
    label: str
    calls: list[Callable[[], Any]]


def normal(*shape: int) -> list[jax.Array]:
    return list(jax.random.normal(jax.random.key(0), shape, "bfloat16"))


def check(label: str, results: Any, expected: Any) -> None:
    for result, truth in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        result, truth = np.asarray(result, np.float32), np.asarray(truth, np.float32)
        if not (error := np.linalg.norm(result - truth) / np.linalg.norm(truth)) < TOLERANCE:
            raise ArithmeticError(f"{label} is off by {error:.2g}")


def _job(label: str, attend: Callable[..., Any], arrays: list[jax.Array], traced: Any) -> Job:
    def both(traced: Any, *arrays: Any) -> Any:
        return with_gradients(partial(attend, traced))(*arrays)

    traced = jax.device_put(traced)
    return Job(
        label,
        [partial(jax.jit(attend), traced, *arrays[:3]), partial(jax.jit(both), traced, *arrays)],
    )


def _sample(job: Job) -> Any:
    return jax.jit(lambda results: [x[-1, ::7] for x in results])(job.calls[1]())


def traced_structure(name: str) -> Iterator[Job]:
    case = CASES[name]()
    arrays, shape = normal(4, *case.shape), (case.shape[1],) * 2
    pattern = jsa.BlockPattern.from_mask(case.mask, shape)
    plain = _job(name, lambda pattern, *x: jsa.attention(*x, pattern), arrays, pattern)
    if case.layout is None:
        ids = np.tile(case.document_ids, (case.shape[0], 1))
        traced = _job(
            "as traced `segment_ids`",
            lambda ids, *x: jsa.attention(*x, segment_ids=ids, is_causal=True),
            arrays,
            ids,
        )
    else:
        order = np.argsort(~case.layout, axis=-1)[..., : case.layout.sum(axis=-1).max()]
        lists = np.where(np.take_along_axis(case.layout, order, axis=-1), order, -1)[None]

        def attend(lists: Any, *x: Any) -> Any:
            return jsa.attention(*x, jsa.BlockPattern.from_indices(lists, case.block, shape))

        traced = _job("as traced indices", attend, arrays, lists)
    check(name, _sample(traced), _sample(plain))
    yield from (plain, traced)


def score_keywords(name: str) -> Iterator[Job]:
    _, length, heads, _ = shape = CASES[name]().shape
    arrays, first = normal(4, *shape), length - _CHECKED_TOKENS
    variants: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        name: ({}, {}),
        "`softcap`": ({"softcap": 30.0}, {}),
        "`alibi_slopes`": ({}, {"alibi_slopes": 2 ** (-8 * np.arange(1, heads + 1) / heads)}),
        "`sinks`": ({}, {"sinks": np.linspace(0, 8, heads)}),
        "dropout": ({"dropout_rate": 0.1}, {"dropout_rng": jax.random.key(1)}),
        "`reproducible`": ({"reproducible": True}, {}),
    }
    for label, (static, traced) in variants.items():
        options = {"is_causal": True, **static}
        job = _job(
            label,
            lambda more, *x, fixed=options: jsa.attention(*x, **fixed, **more),
            arrays,
            traced,
        )
        dense = partial(jsa.reference.attention, query_offset=first, **options, **traced)

        @jax.jit
        def expected(q: Any, k: Any, v: Any, d_out: Any, dense: Any = dense) -> Any:
            q, k, v, d_out = (
                x[:1].astype(np.float32) for x in (q[:, first:], k, v, d_out[:, first:])
            )
            return [x[:, -_CHECKED_TOKENS:] for x in with_gradients(dense)(q, k, v, d_out)]

        check(label, [x[:1, first:] for x in job.calls[1]()], expected(*arrays))
        yield job


def decoding(_: str) -> Iterator[Job]:
    batch, heads, key_heads, size, keys, window = DECODING.values()
    (q,), (k, v) = normal(1, batch, 1, heads, size), normal(2, batch, keys, key_heads, size)
    for label, mask, offsets in [
        ("the whole cache", masks.causal(), np.full(batch, keys - 1)),
        (f"a window of {window}", masks.window(window - 1), keys - 1 - 1001 * np.arange(batch)),
    ]:
        attend = jax.jit(
            lambda q, k, v, at, mask=mask: jsa.attention(q, k, v, mask, query_offset=at)
        )
        call = partial(attend, q, k, v, jnp.asarray(offsets))
        stop = int(offsets[-1]) + 1
        kept = slice(0 if mask == masks.causal() else stop - window, stop)
        check(label, call()[-1], jax.jit(jsa.reference.attention)(q[-1], k[-1, kept], v[-1, kept]))
        yield Job(label, [call])


GROUPS = {
    "causal": score_keywords,
    "causal_d64": score_keywords,
    "documents": traced_structure,
    "random128": traced_structure,
    "random64": traced_structure,
    "decoding": decoding,
}


def run_group(name: str, turns: Turns) -> dict[str, list[float]]:
    with turns.preparing():
        gpu_delay()()
        jobs = list(GROUPS[name](name))
        jax.block_until_ready([call() for job in jobs for call in job.calls])
    with turns.gpu:
        return {job.label: jax_device_milliseconds(job.calls, 5, 3) for job in jobs}


def print_decoding(times: dict[str, list[float]]) -> None:
    batch, _, key_heads, size, keys, window = DECODING.values()
    rows = [
        [label, f"{ms:.3g}", f"{2 * 2 * batch * read * key_heads * size / ms / 1e9:.2f}"]
        for (label, (ms,)), read in zip(times.items(), (keys, window), strict=True)
    ]
    print(f"\nOne token, {DECODING}")
    print_markdown(["reading", "ms", "TB/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"by default all of: {', '.join(GROUPS)}")
    parser.add_argument(
        "--jobs", type=int, default=2, help="groups at once; each takes up to 12 GB"
    )
    arguments = parser.parse_args()
    names = arguments.groups or list(GROUPS)
    if unknown := set(names) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    results = {}
    for start in range(0, len(names), arguments.jobs):
        wave = names[start : start + arguments.jobs]
        results |= dict(zip(wave, run_together(run_group, wave), strict=True))

    rows = [
        [
            name,
            "" if label == name else label,
            " / ".join(f"{ms:.3g}" for ms in times),
            " / ".join(f"{ratio:.2f}" for ratio in np.divide(times, group[name])),
        ]
        for name, group in results.items()
        if name != "decoding"
        for label, times in group.items()
    ]
    print("bfloat16; milliseconds, forward / forward and backward")
    print_markdown(["case", "with", "ms", "over the plain call"], rows)
    if "decoding" in results:
        print_decoding(results["decoding"])


if __name__ == "__main__":
    main()
