"""The bytes that `sequence_parallel_attention` moves, read from programs compiled for the CPU."""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .cpu import with_gradients
from .programs import bytes_received
from .workers import print_markdown

LENGTH, HEADS, HEAD_SIZE = 65536, 8, 128


def patterns() -> dict[str, Any]:
    random, queries = np.random.default_rng(0), np.arange(LENGTH)[:, None]
    nearby = (queries + random.integers(-2048, 2049, (LENGTH, 64))).clip(0, LENGTH - 1)
    return {
        "window of 1024": masks.window(1023),
        "the same, and the first 4 tokens": masks.window(1023) | masks.prefix(4) & masks.causal(),
        "causal": masks.causal(),
        "top-64, within 2048 places": jsa.TopKPattern(nearby, LENGTH),
        "top-64, anywhere": jsa.TopKPattern(random.integers(0, LENGTH, (LENGTH, 64)), LENGTH),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4, choices=[2**n for n in range(1, 7)])
    devices = parser.parse_args().devices
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)

    mesh = jax.make_mesh((devices,), ("tokens",))
    sharding = jax.NamedSharding(mesh, jax.P("tokens"))
    x = jax.ShapeDtypeStruct((LENGTH, HEADS, HEAD_SIZE), np.float32, sharding=sharding)
    gathered = 2 * 4 * x.size * (devices - 1) // devices
    rows = []
    for name, pattern in patterns().items():
        attend = partial(jsa.sequence_parallel_attention, pattern=pattern, mesh=mesh, axis="tokens")
        forward, both = (
            max(bytes_received(lowered.compile().as_text(), devices))
            for lowered in (
                jax.jit(attend).lower(x, x, x),
                jax.jit(with_gradients(attend)).lower(x, x, x, x),
            )
        )
        rows.append(
            [name, f"{forward / 2**20:.0f}", f"{forward / gathered:.1%}", f"{both / 2**20:.0f}"]
        )
    print(f"An all-gather of keys and values brings each device {gathered / 2**20:.0f} MiB")
    print_markdown(["pattern", "forward, MiB", "of the all-gather", "with backward, MiB"], rows)


if __name__ == "__main__":
    main()
