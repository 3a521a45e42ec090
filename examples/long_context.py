"""Learns from one long sequence, whose tokens are split across several processes.

The task is to repeat the token that stood `--lag` places earlier, so each process needs keys that
its neighbour holds. By default this starts the processes itself, on this machine's CPU:

    python examples/long_context.py --processes 2

On a cluster, start it once on each host, and it uses all of their devices:

    python examples/long_context.py --processes 2 --rank 0 --coordinator first-host:1234
"""

import argparse
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

VOCABULARY, HEAD_SIZE = 16, 32


def waves(positions: jax.Array, window: int) -> jax.Array:
    """`[tokens, HEAD_SIZE]`. Two are alike only at the same position, within the window."""
    frequencies = np.random.default_rng(0).integers(1, window, HEAD_SIZE // 2)
    angles = np.pi / window * (positions[:, None] * frequencies[None] % (2 * window))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)


def train(length: int, lag: int, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and accuracy."""
    mesh = jax.make_mesh((jax.device_count(),), ("tokens",), (jax.sharding.AxisType.Auto,))
    by_token, window = jax.NamedSharding(mesh, jax.P("tokens")), 2 * lag
    optimizer = optax.adam(0.05)

    def loss_of(params: Any, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = waves(jnp.arange(length), window)
        q, k, v = (x[:, None] for x in (keys @ params["query"], keys, params["value"][tokens]))
        out = jsa.sequence_parallel_attention(
            q, k, v, masks.window(window - 1), mesh=mesh, axis="tokens"
        )
        logits, wanted = out[:, 0] @ params["out"], jnp.roll(tokens, lag)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean()
        return loss, (logits.argmax(axis=-1) == wanted).mean()

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, Any]:
        report, gradients = jax.value_and_grad(loss_of, has_aux=True)(params, tokens)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, report

    # Every process draws the same numbers, and keeps its own share of the tokens.
    random = np.random.default_rng(0)
    shapes = {
        "query": (HEAD_SIZE,) * 2,
        "value": (VOCABULARY, HEAD_SIZE),
        "out": (HEAD_SIZE, VOCABULARY),
    }
    params = {
        name: 0.1 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }
    state = jax.device_get(optimizer.init(params))
    for _ in range(steps):
        sequence = random.integers(VOCABULARY, size=length, dtype=np.int32)
        tokens = jax.make_array_from_callback((length,), by_token, sequence.__getitem__)
        params, state, (loss, accuracy) = step(params, state, tokens)
        yield float(loss), float(accuracy)


def start_locally(processes: int) -> int:
    """Runs this program once for each rank, with one CPU device each. Returns the exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, *sys.argv[1:], "--coordinator", coordinator, "--rank"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [subprocess.Popen([*command, str(x)], env=environment) for x in range(processes)]
    return max(abs(worker.wait()) for worker in workers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rank", type=int, help="this process's number, from 0")
    parser.add_argument("--coordinator", help="the host and port of rank 0")
    parser.add_argument("--length", type=int, default=65536)
    parser.add_argument("--lag", type=int, default=200)
    parser.add_argument("--steps", type=int, default=60)
    given = parser.parse_args()
    if min(given.processes, given.lag, given.steps) < 1 or given.length <= given.lag:
        parser.error("--processes, --lag and --steps must be at least 1, and --length above --lag")
    if (given.rank is None) != (given.coordinator is None):
        parser.error("--rank and --coordinator go together")
    if given.rank is None:
        sys.exit(start_locally(given.processes))

    jax.distributed.initialize(given.coordinator, given.processes, given.rank)
    for number, (loss, accuracy) in enumerate(train(given.length, given.lag, given.steps), start=1):
        if given.rank == 0 and (number % 10 == 0 or number in (1, given.steps)):
            print(f"step {number:3}  loss {loss:.4f}  accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
