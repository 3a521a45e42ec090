"""Prunes and packs pretrained GPT-2, and compares its size, perplexity and speed with dense.

The layers' matrices are pruned with no training, by Wanda's rule: within each row, by a weight's
size times the norm of the input that it meets. The output embedding is packed too, but not pruned.
Run it as a module:

    python -m examples.packed_model
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa

from . import gpt2

Weights = dict[str, Any]
# Takes a matrix's name and `x` to their product.
Product = Callable[[str, jax.Array], jax.Array]
LAYERS = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"


def dense_matrices(pretrained: gpt2.Pretrained) -> Weights:
    """Each as `[inputs, outputs]`, in which XLA multiplies one vector faster."""
    names = [f"h.{n}.{layer}" for n in range(pretrained.config["n_layer"]) for layer in LAYERS]
    layers = {name: pretrained.weights[f"{name}.weight"] for name in names}
    return layers | {"head": pretrained.weights["wte.weight"].T}


def multiply(matrices: Weights, name: str, x: jax.Array) -> jax.Array:
    w = matrices[name]
    x = x.astype(w.dtype)
    return (jsa.packed_matmul(x, w) if isinstance(w, jsa.PackedMatrix) else x @ w).astype("float32")


def empty_caches(config: dict[str, Any], batch: int, length: int) -> Any:
    shape = batch, length, config["n_head"], config["n_embd"] // config["n_head"]
    return [(jnp.zeros(shape), jnp.zeros(shape))] * config["n_layer"]


def forward(
    weights: Weights, product: Product, tokens: jax.Array, first: Any, caches: Any
) -> tuple[jax.Array, Any]:
    """The logits of `tokens` `[B, T]`, from position `first` on, and the caches with them."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        return (
            jax.nn.standardize(x, algorithm="stable") * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    def linear(name: str, x: jax.Array) -> jax.Array:
        return product(name, x) + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][first + jnp.arange(tokens.shape[1])]
    updated = []
    for n, cache in enumerate(caches):
        thirds = jnp.split(linear(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x)), 3, axis=-1)
        q, *new = (third.reshape(*tokens.shape, *cache[0].shape[2:]) for third in thirds)
        k, v = map(
            partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=1), cache, new
        )
        updated.append((k, v))
        out = jsa.attention(q, k, v, is_causal=True, query_offset=first)
        x += linear(f"h.{n}.attn.c_proj", out.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x)))
        x += linear(f"h.{n}.mlp.c_proj", hidden)
    return product("head", norm("ln_f", x)), updated


@jax.jit
def read(weights: Weights, matrices: Weights, tokens: jax.Array, caches: Any) -> Any:
    """The logits, and the norm of each matrix's inputs."""
    norms = {}

    def product(name: str, x: jax.Array) -> jax.Array:
        norms[name] = jnp.linalg.norm(x[0], axis=0)
        return multiply(matrices, name, x)

    return forward(weights, product, tokens[None], 0, caches)[0][0], norms


@jax.jit
def generate(weights: Weights, matrices: Weights, starts: jax.Array, caches: Any) -> jax.Array:
    """Greedily, until the caches are full."""

    def step(state: Any, position: jax.Array) -> Any:
        logits, caches = forward(weights, partial(multiply, matrices), state[0], position, state[1])
        tokens = logits.argmax(axis=-1)
        return (tokens, caches), tokens

    return jax.lax.scan(step, (starts[:, None], caches), jnp.arange(caches[0][0].shape[1]))[1]


def packed(matrices: Weights, norms: Weights, sparsity: float, quantize: str | None) -> Weights:
    def one(name: str, w: jax.Array) -> jsa.PackedMatrix:
        # To `prune`, each row is then a matrix of its own.
        kept = jsa.prune((w.T * norms[name])[:, None], sparsity * (name != "head"))[:, 0] != 0
        return jsa.pack((w.T * kept).astype("bfloat16"), quantize=quantize)

    return {name: one(name, w) for name, w in matrices.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Prunes and packs GPT-2.")
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a name or a folder"
    )
    parser.add_argument("--batch", type=int, default=1, help="sequences that are decoded together")
    arguments = parser.parse_args()
    pretrained, count = gpt2.load(arguments.model), 32
    config, weights, dense = pretrained.config, pretrained.weights, dense_matrices(pretrained)
    sample, unseen = (
        jnp.array(pretrained.tokenizer.encode(" ".join(topics[name].split())).ids[:512])
        for name in ("execmodel", "objects")
    )
    for_texts, for_decoding = (
        empty_caches(config, 1, 512),
        empty_caches(config, arguments.batch, count),
    )
    norms = read(weights, dense, sample, for_texts)[1]

    def report(name: str, matrices: Weights) -> None:
        size = sum(w.nbytes for w in matrices.values())
        perplexity = gpt2.perplexity(read(weights, matrices, unseen, for_texts)[0], unseen)
        run = partial(generate, weights, matrices, jnp.arange(arguments.batch), for_decoding)
        run().block_until_ready()
        seconds = np.median(timeit.repeat(lambda: run().block_until_ready(), number=1, repeat=5))
        print(
            f"{name:20} {size / 2**20:4.0f} MiB  perplexity {perplexity:5.1f}  "
            f"{arguments.batch * count / seconds:5.0f} tokens a second"
        )

    for dtype in ("float32", "bfloat16"):
        report(f"dense, {dtype}", {name: w.astype(dtype) for name, w in dense.items()})
    for sparsity, quantize in ((0.3, None), (0.5, None), (0.3, "int8")):
        name = f"{sparsity:.0%} zeros, {quantize or 'bfloat16'}"
        report(name, packed(dense, norms, sparsity, quantize))


if __name__ == "__main__":
    main()
