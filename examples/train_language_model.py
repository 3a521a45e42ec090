"""Trains a small byte-level language model with block-sparse attention.

The text is the Python language reference, which ships with Python. Each byte attends to a window
behind it and to the first few of its sequence. The last line compares the step time with that of
the same model under dense causal attention.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from tqdm import tqdm

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

Attention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
HEAD_SIZE = 64


@dataclass(frozen=True)
class Size:
    batch: int
    length: int
    window: int
    width: int
    layers: int
    steps: int
    dtype: Any


GPU_SIZE = Size(batch=4, length=8192, window=256, width=256, layers=4, steps=600, dtype="bfloat16")
CPU_SIZE = Size(batch=1, length=2048, window=128, width=128, layers=2, steps=600, dtype="float32")


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, length, heads, size]`."""
    frequencies = 1e4 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    angles = np.outer(np.arange(x.shape[1]), frequencies)[None, :, None]
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


class LanguageModel(nn.Module):
    size: Size
    attention: Attention

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, dtype = self.size.width, self.size.dtype
        dense = partial(nn.DenseGeneral, use_bias=False, dtype=dtype)
        # Looked up in float32: the gradient's scatter into so few rows is very slow in bfloat16.
        x = nn.Embed(256, width)(tokens).astype(dtype)
        for _ in range(self.size.layers):
            normed = nn.RMSNorm(dtype=dtype)(x)
            q, k, v = (dense((width // HEAD_SIZE, HEAD_SIZE))(normed) for _ in range(3))
            x += dense(width, axis=(-2, -1))(self.attention(rotate(q), rotate(k), v))
            x += dense(width)(nn.gelu(dense(4 * width)(nn.RMSNorm(dtype=dtype)(x))))
        return dense(256)(nn.RMSNorm(dtype=dtype)(x)).astype(jnp.float32)

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        logits = self.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def passages_of(length: int) -> np.ndarray:
    """Every stretch of the text, with one more byte to predict."""
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(text, length + 1)


def train(size: Size, attention: Attention, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and its time in seconds."""
    model, passages = LanguageModel(size, attention), passages_of(size.length)
    optimizer = optax.adamw(
        optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps), b2=0.95
    )

    @jax.jit
    def initialise(tokens: jax.Array) -> tuple[Any, Any]:
        params = model.init(jax.random.key(0), tokens[:, :-1])
        return params, optimizer.init(params)

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(model.loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, state = initialise(passages[: size.batch])
    for starts in np.random.default_rng(0).integers(len(passages), size=(steps, size.batch)):
        tokens = passages[starts]
        began = time.perf_counter()
        params, state, loss = step(params, state, tokens)
        yield float(loss), time.perf_counter() - began


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    size = GPU_SIZE if on_gpu else CPU_SIZE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=size.steps)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2, since the first one compiles")

    local = masks.causal() & (masks.window(size.window - 1) | masks.prefix(4))
    pattern = jsa.BlockPattern.from_mask(local, (size.length, size.length))
    print(f"{jax.devices()[0].device_kind}, {size.dtype}: {pattern}")

    losses, seconds = [], []
    report_every = max(steps // 10, 1)
    run = train(size, partial(jsa.attention, pattern=pattern), steps)
    for number, (loss, elapsed) in enumerate(tqdm(run, total=steps, unit="step"), start=1):
        losses.append(loss)
        seconds.append(elapsed)
        if number == 1 or number % report_every == 0:
            tqdm.write(f"step {number:4}  loss {statistics.mean(losses[-10:]):.3f}")

    dense_attention = partial(
        jax.nn.dot_product_attention, is_causal=True, implementation="cudnn" if on_gpu else "xla"
    )
    dense_seconds = [elapsed for _, elapsed in train(size, dense_attention, min(steps, 20))]
    sparse_ms, dense_ms = (1e3 * statistics.median(s[1:]) for s in (seconds, dense_seconds))
    print(f"step time: {sparse_ms:.1f} ms, against {dense_ms:.1f} ms with dense attention")


if __name__ == "__main__":
    main()
