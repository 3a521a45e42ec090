"""Trains graph attention to fill in a field on a sphere from a few noisy readings.

The graph is an icosahedron subdivided six times: 40,962 nodes, each joined to itself, its
neighbours, and its neighbours on the two coarser meshes. Every step draws a new smooth field and
shows the model a tenth of its nodes.
"""

import argparse
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from tqdm import tqdm

import jax_sparse_attn as jsa

HEADS, HEAD_SIZE, LAYERS = 2, 16, 3
SHOWN, NOISE = 0.1, 0.3


def icosahedron() -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors `[12, 3]`, and the corners of each face `[20, 3]`."""
    golden = (1 + 5**0.5) / 2
    points = np.array(
        [np.roll([0, a, b * golden], turn) for a in (-1, 1) for b in (-1, 1) for turn in range(3)]
    )
    adjacent = np.isclose(np.linalg.norm(points[:, None] - points, axis=-1), 2)
    faces = [f for f in combinations(range(12), 3) if adjacent[f, np.roll(f, 1)].all()]
    return points / np.linalg.norm(points[0]), np.array(faces)


def sphere_mesh(subdivisions: int) -> tuple[np.ndarray, jsa.CSRPattern]:
    points, faces = icosahedron()
    levels = []
    for level in range(subdivisions + 1):
        sides = np.sort(np.stack([faces, np.roll(faces, -1, axis=1)], axis=-1).reshape(-1, 2))
        edges, side_edge = np.unique(sides, axis=0, return_inverse=True)
        levels.append(edges)
        if level < subdivisions:
            middles = len(points) + side_edge.reshape(-1, 3)
            corners = np.stack([faces, middles, np.roll(middles, 1, axis=1)], axis=-1)
            faces = np.concatenate([corners.reshape(-1, 3), middles])
            added = points[edges].sum(axis=1)
            points = np.concatenate([points, added / np.linalg.norm(added, axis=1, keepdims=True)])
    (a, b), nodes = np.concatenate(levels[-3:]).T, np.arange(len(points))
    rows, columns = np.concatenate([a, b, nodes]), np.concatenate([b, a, nodes])
    return points.astype(np.float32), jsa.CSRPattern.from_coo(rows, columns, (len(nodes),) * 2)


class GraphTransformer(nn.Module):
    @nn.compact
    def __call__(self, features: jax.Array, graph: jsa.CSRPattern) -> jax.Array:
        width = HEADS * HEAD_SIZE
        x = nn.Dense(width)(features)
        for _ in range(LAYERS):
            q, k, v = (nn.DenseGeneral((HEADS, HEAD_SIZE))(x) for _ in range(3))
            x += nn.DenseGeneral(width, axis=(-2, -1))(jsa.attention(q, k, v, graph))
            x += nn.Dense(width)(nn.relu(nn.Dense(width)(nn.RMSNorm()(x))))
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(x)[:, 0]


def draw_example(key: jax.Array, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What the model sees `[nodes, 2]`, and the field of unit variance `[nodes]`."""
    keys = jax.random.split(key, 4)
    phases = jax.random.uniform(keys[0], (1, 8), maxval=2 * np.pi)
    field = jnp.cos(points @ (4 * jax.random.normal(keys[1], (3, 8))) + phases).sum(axis=1) / 2
    shown = jax.random.bernoulli(keys[2], SHOWN, field.shape).astype(field.dtype)
    readings = field + NOISE * jax.random.normal(keys[3], field.shape)
    return jnp.stack([shown * readings, shown], axis=1), field


def train(points: np.ndarray, graph: jsa.CSRPattern, steps: int) -> Iterator[float]:
    """Yields each step's mean squared error."""
    model, optimizer = GraphTransformer(), optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((len(points), 2)), graph)
    state = optimizer.init(params)

    @jax.jit
    def step(params: Any, state: Any, number: int, graph: jsa.CSRPattern) -> tuple[Any, Any, Any]:
        features, field = draw_example(jax.random.key(number), jnp.asarray(points))
        loss, gradients = jax.value_and_grad(
            lambda params: jnp.mean((model.apply(params, features, graph) - field) ** 2)
        )(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    for number in range(steps):
        params, state, loss = step(params, state, number, graph)
        yield float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    points, graph = sphere_mesh(6)
    print(f"{graph}\nGuessing zero has an error of 1, and one reading alone {NOISE**2:.2f}.")
    for number, loss in enumerate(tqdm(train(points, graph, steps), total=steps), start=1):
        if number == 1 or number % max(steps // 10, 1) == 0:
            tqdm.write(f"step {number:4}  mean squared error {loss:.3f}")


if __name__ == "__main__":
    main()
