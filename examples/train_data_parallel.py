"""Trains the small language model on every local device at once, with `jax.pmap`.

Each device takes its own passages, and the gradients are averaged. Attention needs no change. On a
machine with no GPU, `JAX_NUM_CPU_DEVICES=4` makes four devices. Run it as a module:

    python -m examples.train_data_parallel
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

from .train_language_model import CPU_SIZE, GPU_SIZE, LanguageModel, Size, passages_of


def train(size: Size, steps: int) -> Iterator[float]:
    """Yields each step's loss. `size.batch` is one device's."""
    devices, passages = jax.local_device_count(), passages_of(size.length)
    model = LanguageModel(size, partial(jsa.attention, pattern=masks.window(size.window - 1)))
    optimizer = optax.adamw(3e-3, b2=0.95)

    @jax.pmap
    def initialise(tokens: jax.Array) -> tuple[Any, Any]:
        params = model.init(jax.random.key(0), tokens[:, :-1])
        return params, optimizer.init(params)

    @partial(jax.pmap, axis_name="devices")
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.lax.pmean(jax.value_and_grad(model.loss)(params, tokens), "devices")
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    starts = np.random.default_rng(0).integers(len(passages), size=(steps, devices, size.batch))
    params, state = initialise(passages[starts[0]])
    for chosen in starts:
        params, state, losses = step(params, state, passages[chosen])
        yield float(np.asarray(losses)[0])


def main() -> None:
    size = GPU_SIZE if jax.default_backend() == "gpu" else CPU_SIZE
    parser = argparse.ArgumentParser(description="Trains a language model with jax.pmap.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    print(f"{jax.local_device_count()} x {jax.devices()[0].device_kind}")
    for number, loss in enumerate(train(size, steps), start=1):
        if number == 1 or number % max(steps // 10, 1) == 0:
            print(f"step {number:4}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
