"""Trains a model in which each query attends only to the few key blocks that it picks, as in MoBA.

The task is look-up. Each block of the table is about one topic, and holds (name, value) pairs. A
question gives a topic and a name, so it has to find one block among many, and then one pair in it.
The blocks are chosen inside jit, from the queries and keys themselves, and nothing recompiles.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jax_sparse_attn as jsa

BATCH, TOPICS, BLOCK, QUESTIONS, VALUES = 8, 32, 16, 64, 16
HEADS, HEAD_SIZE, CHOSEN_BLOCKS = 2, 64, 4


def make_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The table's (topic, name, value), the questions' (topic, name), and the answers."""
    topics = rng.random((BATCH, TOPICS)).argsort(axis=-1).repeat(BLOCK, axis=-1)
    names = rng.random((BATCH, TOPICS, BLOCK)).argsort(axis=-1).reshape(BATCH, -1)
    table = np.stack([topics, names, rng.integers(VALUES, size=names.shape)], axis=-1)
    rows = rng.integers(TOPICS * BLOCK, size=(BATCH, QUESTIONS, 1))
    asked = np.take_along_axis(table, rows, axis=1)
    return table, asked[..., :2], asked[..., 2]


def choose_blocks(query: jax.Array, key: jax.Array) -> jsa.BlockPattern:
    """For each query, the blocks whose mean key it likes best."""
    means = key.reshape(len(key), -1, BLOCK, *key.shape[2:]).mean(axis=2)
    chosen = jax.lax.top_k(jnp.einsum("btnd,bsnd->bnts", query, means), CHOSEN_BLOCKS)[1]
    return jsa.BlockPattern.from_indices(chosen, (1, BLOCK), (query.shape[1], key.shape[1]))


class LookUp(nn.Module):
    @nn.compact
    def __call__(self, table: jax.Array, questions: jax.Array) -> jax.Array:
        def embed(fields: jax.Array) -> jax.Array:
            flags = jax.nn.one_hot(fields, max(TOPICS, BLOCK, VALUES)).reshape(
                *fields.shape[:2], -1
            )
            return nn.DenseGeneral((HEADS, HEAD_SIZE))(flags)

        query, key, value = embed(questions), embed(table[..., :2]), embed(table[..., 2:])
        found = jsa.attention(query, key, value, choose_blocks(query, key))
        return nn.DenseGeneral(VALUES, axis=(-2, -1))(found)


def train(steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and its share of right answers, on tables that it has never seen."""
    rng, model, optimizer = np.random.default_rng(0), LookUp(), optax.adam(1e-2)

    def loss_of(params: Any, table: Any, questions: Any, answers: Any) -> tuple[Any, Any]:
        logits = model.apply(params, table, questions)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, answers)
        return losses.mean(), (logits.argmax(axis=-1) == answers).mean()

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        measures, gradients = jax.value_and_grad(loss_of, has_aux=True)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, measures

    params = jax.jit(model.init)(jax.random.key(0), *make_batch(rng)[:2])
    state = jax.jit(optimizer.init)(params)
    for _ in range(steps):
        params, state, (loss, accuracy) = step(params, state, make_batch(rng))
        yield float(loss), float(accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    print(f"A query reads {CHOSEN_BLOCKS} of {TOPICS} blocks. A guess is {1 / VALUES:.0%} right.")
    for number, (loss, accuracy) in enumerate(train(parser.parse_args().steps), start=1):
        if number == 1 or number % 50 == 0:
            print(f"step {number:4}  loss {loss:.3f}  right {accuracy:.0%}")


if __name__ == "__main__":
    main()
