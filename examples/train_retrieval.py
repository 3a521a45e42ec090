"""Trains one MoBA layer, and a window over as many keys, to answer questions about a long table.

Each block of the table is about one topic, and holds (name, value) pairs. A question at the end
gives a topic and a name, so it has to find one block among many, and then one pair in it.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import jax_sparse_attn as jsa
from examples.selected_layers import MoBA

BATCH, TOPICS, BLOCK, QUESTIONS, VALUES = 8, 32, 8, 128, 16
HEADS, HEAD_SIZE, BLOCKS_READ = 2, 32, 4
LAYERS = {
    "MoBA": MoBA(HEADS, HEAD_SIZE, BLOCK, BLOCKS_READ),
    "window": nn.MultiHeadDotProductAttention(
        HEADS,
        qkv_features=HEADS * HEAD_SIZE,
        attention_fn=jsa.flax.attention_fn(jsa.masks.window(BLOCKS_READ * BLOCK - 1)),
    ),
}


def make_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, as a one-hot topic, name and value, and the values that the questions hide."""
    topics = rng.random((BATCH, TOPICS)).argsort(axis=-1).repeat(BLOCK, axis=-1)
    names = rng.random((BATCH, TOPICS, BLOCK)).argsort(axis=-1).reshape(BATCH, -1)
    table = np.stack([topics, names, rng.integers(VALUES, size=names.shape)], axis=-1)
    asked = np.take_along_axis(table, rng.integers(TOPICS * BLOCK, size=(BATCH, QUESTIONS, 1)), 1)
    fields = np.concatenate([table, np.where([True, True, False], asked, VALUES)], axis=1)
    flags = [np.eye(n)[fields[..., at]] for at, n in enumerate((TOPICS, BLOCK, VALUES + 1))]
    return np.concatenate(flags, axis=-1, dtype=np.float32), asked[..., 2]


def train(layer: nn.Module, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and its share of right answers, on tables that it has never seen."""
    rng, optimizer = np.random.default_rng(0), optax.adam(1e-2)

    def loss_of(params: Any, tokens: Any, answers: Any) -> tuple[Any, Any]:
        logits = layer.apply(params, tokens)[:, -QUESTIONS:, :VALUES]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, answers)
        return losses.mean(), (logits.argmax(axis=-1) == answers).mean()

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        measures, gradients = jax.value_and_grad(loss_of, has_aux=True)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, measures

    params = jax.jit(layer.init)(jax.random.key(0), make_batch(rng)[0])
    state = jax.jit(optimizer.init)(params)
    for _ in range(steps):
        params, state, (loss, accuracy) = step(params, state, make_batch(rng))
        yield float(loss), float(accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    print(f"A query reads {BLOCKS_READ} of {TOPICS} blocks. A guess is {1 / VALUES:.0%} right.")
    for name, layer in LAYERS.items():
        for number, (loss, accuracy) in enumerate(train(layer, parser.parse_args().steps), start=1):
            if number == 1 or number % 50 == 0:
                print(f"{name:6}  step {number:4}  loss {loss:.3f}  right {accuracy:.0%}")


if __name__ == "__main__":
    main()
