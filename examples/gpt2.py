"""Runs pretrained GPT-2 in Flax NNX, with sparse attention swapped in by one argument.

It checks the logits against dense attention's, then prints the perplexity and a greedy continuation
under a causal mask, a window, and the window with the first tokens kept. GPT-2 parks its spare
attention on those tokens, so it falls apart when a window drops them.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import jax_sparse_attn as jsa
from jax_sparse_attn import masks

KEPT_PREFIX = 4
Attention = Callable[..., jax.Array]


class Pretrained(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, jax.Array]
    tokenizer: CompiledTokenizer


def load(name: str) -> Pretrained:
    """From a folder, or from Hugging Face by name."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    config, weights, tokenizer = (folder / file for file in files)
    arrays = {
        k.removeprefix("transformer."): jnp.asarray(x, "float32")
        for k, x in load_file(weights).items()
    }
    return Pretrained(
        json.loads(config.read_bytes()), arrays, Tokenizer.from_file(str(tokenizer)).compile()
    )


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], attention_fn: Attention, rngs: nnx.Rngs) -> None:
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs) for _ in range(2))
        self.attn = nnx.MultiHeadAttention(
            config["n_head"], width, attention_fn=attention_fn, keep_rngs=False, rngs=rngs
        )
        self.up, self.down = (
            nnx.Linear(width, 4 * width, rngs=rngs),
            nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x: jax.Array, mask: jax.Array | None, decode: bool) -> jax.Array:
        x += self.attn(self.ln_1(x), mask=mask, decode=decode)
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, Any], attention_fn: Attention, rngs: nnx.Rngs) -> None:
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.blocks = nnx.List(Block(config, attention_fn, rngs) for _ in range(config["n_layer"]))
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def __call__(
        self, tokens: jax.Array, mask: jax.Array | None = None, position: jax.Array | None = None
    ) -> jax.Array:
        """With a position, decodes one token from the cache."""
        positions = jnp.arange(tokens.shape[1]) if position is None else position[None]
        x = self.wte(tokens) + self.wpe(positions[None])
        for block in self.blocks:
            x = block(x, mask, decode=position is not None)
        return self.wte.attend(self.ln_f(x))


def build(pretrained: Pretrained, attention_fn: Attention) -> GPT2:
    model = nnx.eval_shape(lambda: GPT2(pretrained.config, attention_fn, nnx.Rngs(0)))
    weights = pretrained.weights

    def fill(layer: Any, weight: jax.Array, bias: jax.Array) -> None:
        name = "scale" if isinstance(layer, nnx.LayerNorm) else "kernel"
        setattr(layer, name, nnx.Param(weight.reshape(getattr(layer, name).shape)))
        layer.bias = nnx.Param(bias.reshape(layer.bias.shape))

    def stored(name: str) -> tuple[jax.Array, jax.Array]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    model.wte.embedding, model.wpe.embedding = (
        nnx.Param(weights[f"{x}.weight"]) for x in ("wte", "wpe")
    )
    fill(model.ln_f, *stored("ln_f"))
    for number, block in enumerate(model.blocks):
        layers = {
            "ln_1": block.ln_1,
            "ln_2": block.ln_2,
            "attn.c_proj": block.attn.out,
            "mlp.c_fc": block.up,
            "mlp.c_proj": block.down,
        }
        for name, layer in layers.items():
            fill(layer, *stored(f"h.{number}.{name}"))
        thirds = (jnp.split(x, 3, axis=-1) for x in stored(f"h.{number}.attn.c_attn"))
        for layer, *parts in zip(
            (block.attn.query, block.attn.key, block.attn.value), *thirds, strict=True
        ):
            fill(layer, *parts)
    return model


def run_layers(model: GPT2, tokens: jax.Array, positions: jax.Array, attention: Any) -> jax.Array:
    """The logits. `attention(layer, q, k, v)` stands in for the model's own."""
    x = model.wte(tokens) + model.wpe(positions)
    for layer, block in enumerate(model.blocks):
        q, k, v = (f(block.ln_1(x)) for f in (block.attn.query, block.attn.key, block.attn.value))
        x += block.attn.out(attention(layer, q, k, v))
        x += block.down(nnx.gelu(block.up(block.ln_2(x))))
    return model.wte.attend(model.ln_f(x))


@nnx.jit
def logits_of(model: GPT2, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    return model(tokens[None], mask)[0]


def perplexity(logits: jax.Array, tokens: jax.Array) -> float:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])
    return float(jnp.exp(losses.mean()))


@nnx.jit
def next_token(model: GPT2, token: jax.Array, position: jax.Array) -> jax.Array:
    return model(token[None, None], position=position)[0, 0].argmax()


def generate(model: GPT2, prompt: list[int], count: int) -> list[int]:
    tokens, length = list(prompt), len(prompt) + count
    for block in model.blocks:
        block.attn.init_cache((1, length, block.attn.in_features))
    for position in range(length - 1):
        chosen = next_token(model, np.int32(tokens[position]), np.int32(position))
        if position + 1 == len(tokens):
            tokens.append(int(chosen))
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="distilbert/distilgpt2", help="a name or a folder"
    )
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file; by default, from Python's reference"
    )
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=30)
    arguments = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")

    pretrained = load(arguments.model)
    text = arguments.text.read_text("utf-8-sig") if arguments.text else topics["objects"]
    ids = pretrained.tokenizer.encode(" ".join(text.split())).ids[
        : pretrained.config["n_positions"]
    ]
    prompt = ids[: arguments.window + 32]
    if len(ids) < 2 or len(prompt) + arguments.new_tokens > pretrained.config["n_positions"]:
        parser.error("the text needs two tokens, and the window and new tokens must fit the model")
    tokens = jnp.array(ids)

    dense = logits_of(
        build(pretrained, nnx.dot_product_attention), tokens, nnx.make_causal_mask(tokens[None])
    )
    window = masks.window(arguments.window - 1)
    print(f"{len(ids)} tokens. The prompt ends: {pretrained.tokenizer.decode(prompt[-15:])!r}")
    for rule in (masks.causal(), window, window | (masks.prefix(KEPT_PREFIX) & masks.causal())):
        model = build(pretrained, jsa.flax.attention_fn(rule))
        logits = logits_of(model, tokens)
        print(f"\n{rule}\n  perplexity {perplexity(logits, tokens):.1f}")
        if rule == masks.causal():
            print(f"  logits within {abs(logits - dense).max():.1g} of dense attention's")
        print(f"  {pretrained.tokenizer.decode(generate(model, prompt, arguments.new_tokens))!r}")


if __name__ == "__main__":
    main()
