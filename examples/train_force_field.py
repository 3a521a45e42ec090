"""Trains an attention force field on the forces in a simulated Lennard-Jones liquid.

The liquid has atoms of two sizes in a periodic box, in reduced units. The model predicts an
energy, whose gradient gives the forces, so training takes a gradient of a gradient. Its error is
measured on trajectories that it never trains on.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jax_sparse_attn as jsa

SIDE, BOX, DIAMETERS = 4, 4.4, np.array([1.0, 0.85])
ATOMS = SIDE**3
SPECIES = np.arange(ATOMS) % 2
TEMPERATURE, FRICTION, TIME_STEP, STEPS_PER_FRAME = 1.0, 1.0, 0.005, 40
CUTOFF, CAPACITY, ENERGY_SCALE = 1.8, 32, 30
HEADS, HEAD_SIZE, LAYERS, BATCH = 4, 8, 2, 4


def squared_distance(a: jax.Array, b: jax.Array) -> jax.Array:
    """From `a` to the nearest periodic image of `b`."""
    return ((a - b - BOX * jnp.round((a - b) / BOX)) ** 2).sum(axis=-1)


def lennard_jones(x: jax.Array) -> jax.Array:
    i, j = np.triu_indices(ATOMS, 1)
    diameter = (DIAMETERS[SPECIES[i]] + DIAMETERS[SPECIES[j]]) / 2
    attraction = (diameter**2 / squared_distance(x[i], x[j])) ** 3
    return 4 * (attraction**2 - attraction).sum()


@partial(jax.jit, static_argnames="frames")
def simulate(key: jax.Array, frames: int) -> tuple[jax.Array, jax.Array]:
    """One trajectory of Langevin dynamics: positions and forces, each `[frames, ATOMS, 3]`."""
    damping = np.exp(-FRICTION * TIME_STEP)

    def step(state: Any, noise: jax.Array) -> tuple[Any, Any]:
        x, velocity = state
        force = -jax.grad(lennard_jones)(x)
        kick = np.sqrt(TEMPERATURE * (1 - damping**2)) * noise
        velocity = damping * velocity + TIME_STEP * force + kick
        return (x + TIME_STEP * velocity, velocity), (x, force)

    lattice = jnp.indices((SIDE,) * 3).reshape(3, ATOMS).T * (BOX / SIDE)
    melting = 400  # Steps to discard, while the atoms leave the lattice.
    noise = jax.random.normal(key, (melting + frames * STEPS_PER_FRAME, ATOMS, 3))
    x, force = jax.lax.scan(step, (lattice, jnp.zeros_like(lattice)), noise)[1]
    return x[melting::STEPS_PER_FRAME], force[melting::STEPS_PER_FRAME]


def neighbour_lists(x: jax.Array) -> tuple[jsa.TopKPattern, jax.Array]:
    """Each atom's neighbours within the cutoff, and the most that any atom has."""
    squared = squared_distance(x[:, :, None], x[:, None])
    near = (squared < CUTOFF**2) & ~jnp.eye(ATOMS, dtype=bool)[None]
    listed, indices = jax.lax.top_k(near.astype(jnp.float32), CAPACITY)
    lists = jnp.where(listed > 0, indices, -1)
    return jsa.TopKPattern(lists[:, None], num_keys=ATOMS), near.sum(axis=-1).max()


class Interaction(nn.Module):
    @nn.compact
    def __call__(self, features: jax.Array, x: jax.Array, lists: jsa.TopKPattern) -> jax.Array:
        decay = jnp.exp(self.param("log_decay", lambda _: jnp.log(jnp.geomspace(1, 12, HEADS))))

        def score_mod(score: jax.Array, b: Any, h: Any, i: Any, j: Any) -> jax.Array:
            squared = squared_distance(x[b, i], x[b, j])
            # A weight and its slope reach 0 at the cutoff, so forces do not jump as lists change.
            envelope = jnp.maximum(1 - squared / CUTOFF**2, 1e-6)
            return score - decay[h] * (jnp.sqrt(squared) - 1) + 2 * jnp.log(envelope)

        # Without a sink the weights would sum to 1, however far away the neighbours were.
        sinks = self.param("sinks", nn.initializers.constant(3.0), (HEADS,))
        q, k, v = jnp.unstack(nn.DenseGeneral((3, HEADS, HEAD_SIZE))(features), axis=2)
        out = jsa.attention(q, k, v, lists, score_mod=score_mod, sinks=sinks)
        return features + nn.silu(nn.Dense(features.shape[-1])(out.reshape(features.shape)))


class ForceField(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The energies `[batch]` of positions `[batch, ATOMS, 3]`, and the longest list needed."""
        lists, longest = neighbour_lists(x)
        features = nn.Embed(2, HEADS * HEAD_SIZE)(jnp.broadcast_to(SPECIES, x.shape[:2]))
        for _ in range(LAYERS):
            features = Interaction()(features, x, lists)
        readout = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
        return ENERGY_SCALE * readout(features).sum(axis=(1, 2)), longest


@jax.jit
def predict(params: Any, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The energies, the forces, and the longest list needed."""
    model: Any = partial(ForceField().apply, params)
    energies, pull_back, longest = jax.vjp(model, x, has_aux=True)
    return energies, pull_back(-jnp.ones_like(energies))[0], longest


def check_capacity(longest: jax.Array) -> None:
    if longest > CAPACITY:
        raise ValueError(f"An atom has {longest} neighbours, but CAPACITY is only {CAPACITY}.")


def train(x: np.ndarray, forces: np.ndarray, steps: int) -> Iterator[Any]:
    """Yields the parameters at the start, and after each step."""
    rng = np.random.default_rng(0)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    )

    def loss_of(params: Any, x: jax.Array, forces: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, predicted, longest = predict(params, x)
        return jnp.mean((predicted - forces) ** 2), longest

    @jax.jit
    def step(params: Any, state: Any, *batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        gradients, longest = jax.grad(loss_of, has_aux=True)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, longest

    params = jax.jit(ForceField().init)(jax.random.key(0), x[:BATCH])
    state = jax.jit(optimizer.init)(params)
    yield params
    for chosen in rng.integers(len(x), size=(steps, BATCH)):
        params, state, longest = step(params, state, x[chosen], forces[chosen])
        check_capacity(longest)
        yield params


def make_data(seeds: range, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions and forces of one trajectory for each seed."""
    x, forces = zip(*(simulate(jax.random.key(seed), frames) for seed in seeds), strict=True)
    return np.concatenate(x), np.concatenate(forces)


def force_error(params: Any, x: np.ndarray, forces: np.ndarray) -> float:
    """The root mean square error of a component of force."""
    _, predicted, longest = predict(params, x)
    check_capacity(longest)
    return float(np.sqrt(np.mean((np.asarray(predicted) - forces) ** 2)))


def finite_difference_error(params: Any, x: np.ndarray, shift: float = 1e-5) -> float:
    """The largest gap between forces and central differences at `x`, over the largest force."""
    shifts = shift * np.eye(x.size).reshape(-1, *x.shape)
    # In float32, rounding of the energies would swamp their differences.
    with jax.enable_x64():
        params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
        batch = x[None] + np.concatenate([0 * shifts[:1], shifts, -shifts])
        energies, forces, _ = jax.device_get(predict(params, batch))
    ahead, behind = energies[1:].reshape(2, *x.shape)
    return float(abs((behind - ahead) / (2 * shift) - forces[0]).max() / abs(forces[0]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    seen, (x, forces) = make_data(range(12), 32), make_data(range(12, 14), 32)
    zero = np.sqrt(np.mean(forces**2))
    print(f"Root mean square error of the forces in {len(x)} unseen configurations:")
    for number, params in enumerate(train(*seen, steps)):
        if number % max(steps // 10, 1) == 0 or number == steps:
            error = force_error(params, x, forces)
            print(f"step {number:4}  model {error:6.3f}  predicting zero {zero:6.3f}")
    gap = finite_difference_error(params, x[0])
    print(f"Forces match central finite differences to {gap:.1e} of the largest force.")


if __name__ == "__main__":
    main()
