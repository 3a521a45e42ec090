"""Runs the encoder of pretrained T5, with its relative position bias as a `score_mod`.

It checks the result against dense attention's, and then takes a gradient step on a long text,
where the bias as an array would take gigabytes. The step lowers the error with which the encoder
gives back each token's embedding.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer

import jax_sparse_attn as jsa

Weights = dict[str, jax.Array]
Config = dict[str, Any]
Attention = Callable[[Config, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]

TABLE = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
EMBEDDING = "shared.weight"


class Pretrained(NamedTuple):
    config: Config
    weights: Weights
    encode: Callable[[str], list[int]]


def load(name: str) -> Pretrained:
    """From a folder, or from Hugging Face by name."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    with safe_open(folder / files[1], "numpy") as stored:
        names = [x for x in stored.keys() if x.startswith("encoder") or x == EMBEDDING]  # noqa: SIM118
        weights = {x: jnp.asarray(stored.get_tensor(x), "float32") for x in names}
    tokenizer = Tokenizer.from_file(str(folder / files[2])).compile()
    config = json.loads((folder / files[0]).read_bytes())
    return Pretrained(config, weights, lambda text: tokenizer.encode(text).ids)


def bucket(config: Config, offset: jax.Array) -> jax.Array:
    """Half are for later keys. Of each half, the first are for one distance each."""
    half = config["relative_attention_num_buckets"] // 2
    reach = config.get("relative_attention_max_distance", 128)
    exact, distance = half // 2, abs(offset)
    growth = jnp.log(jnp.maximum(distance, exact) / exact) / jnp.log(reach / exact)
    far = jnp.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    return half * (offset > 0) + jnp.where(distance < exact, distance, far)


def sparse(config: Config, table: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    def with_bias(score: jax.Array, b: jax.Array, h: jax.Array, i: Any, j: Any) -> jax.Array:
        return score + table[bucket(config, j - i), h]

    return jsa.attention(q, k, v, scale=1, score_mod=with_bias)


def dense(config: Config, table: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    tokens = jnp.arange(len(q))
    bias = jnp.moveaxis(table[bucket(config, tokens[None] - tokens[:, None])], -1, 0)
    return jax.nn.dot_product_attention(q, k, v, bias, scale=1)


def encoder(config: Config, attention: Attention, weights: Weights, tokens: jax.Array) -> jax.Array:
    def norm(x: jax.Array, name: str) -> jax.Array:
        mean_square = (x * x).mean(axis=-1, keepdims=True) + config["layer_norm_epsilon"]
        return x * jax.lax.rsqrt(mean_square) * weights[f"{name}layer_norm.weight"][None]

    def linear(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}.weight"].T

    def block(name: str, x: jax.Array) -> jax.Array:
        y = norm(x, f"{name}.0.")
        q, k, v = (
            linear(y, f"{name}.0.SelfAttention.{part}").reshape(len(x), config["num_heads"], -1)
            for part in "qkv"
        )
        mixed = attention(config, weights[TABLE], q, k, v).reshape(len(x), -1)
        x += linear(mixed, f"{name}.0.SelfAttention.o")
        hidden = jax.nn.relu(linear(norm(x, f"{name}.1."), f"{name}.1.DenseReluDense.wi"))
        return x + linear(hidden, f"{name}.1.DenseReluDense.wo")

    x = weights[EMBEDDING][tokens]
    for number in range(config["num_layers"]):
        name = f"encoder.block.{number}.layer"
        x = jax.checkpoint(partial(block, name), policy=jsa.checkpoint_policy)(x)
    return norm(x, "encoder.final_")


def loss(config: Config, attention: Attention, weights: Weights, tokens: jax.Array) -> jax.Array:
    target = jax.lax.stop_gradient(weights[EMBEDDING][tokens])
    target /= jnp.linalg.norm(target, axis=-1, keepdims=True)
    return ((encoder(config, attention, weights, tokens) - target) ** 2).sum(axis=-1).mean()


def step(config: Config, weights: Weights, tokens: jax.Array) -> tuple[jax.Array, Weights]:
    """The loss, and the weights after a step of gradient descent."""
    before, gradients = jax.value_and_grad(partial(loss, config, sparse))(weights, tokens)
    return before, jax.tree.map(lambda x, dx: x - 1e-2 * dx, weights, gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-t5/t5-small", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's reference")
    parser.add_argument("--length", type=int, default=16384)
    arguments = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")

    config, weights, encode = load(arguments.model)
    text = arguments.text.read_text("utf-8-sig") if arguments.text else " ".join(topics.values())
    tokens = jnp.array(encode(" ".join(text.split()))[: arguments.length])
    ours, theirs = (
        jax.jit(partial(encoder, config, x))(weights, tokens[:512]) for x in (sparse, dense)
    )
    print(f"On {len(ours)} tokens, within {abs(ours - theirs).max():.1g} of dense attention")

    compiled = jax.jit(partial(step, config)).lower(weights, tokens).compile()
    scratch, pairs = compiled.memory_analysis().temp_size_in_bytes, len(tokens) ** 2
    print(f"A step on {len(tokens):,} tokens takes {scratch / 2**30:.1f} GiB of scratch memory.")
    print(
        f"The bias alone would take {4 * config['num_heads'] * pairs / 2**30:.1f} GiB as an array."
    )
    before, stepped = compiled(weights, tokens)
    after = jax.jit(partial(loss, config, sparse))(stepped, tokens)
    moved = abs(stepped[TABLE] - weights[TABLE]).max()
    print(
        f"The loss goes from {before:.3f} to {after:.3f}, and the bias moves by up to {moved:.1g}"
    )


if __name__ == "__main__":
    main()
