"""Decodes with GPT-2 over a prompt's key and value cache that is pruned and packed.

The prompt's cache is packed once, and the tokens after it stay dense. Each new query attends to the
two apart, and `jsa.merge` joins the results. For each sparsity this prints the cache's size, the
perplexity of the text's real continuation, and a greedy one. Run it as a module:

    python -m examples.packed_cache
"""

import argparse
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_sparse_attn as jsa

from . import gpt2


class Cache(NamedTuple):
    """One layer's."""

    keys: jsa.PackedMatrix  # [heads, prompt, size]
    values: jsa.PackedMatrix  # [heads, size, prompt]: a product sums over the last axis
    recent: jax.Array  # [2, new tokens, heads, size]: keys, and values


def attend(query: jax.Array, cache: Cache, step: jax.Array) -> jax.Array:
    """`query` is `[1, heads, size]`."""
    scores = jsa.packed_matmul(query.swapaxes(0, 1), cache.keys) / query.shape[-1] ** 0.5
    out = jsa.packed_matmul(jax.nn.softmax(scores), cache.values)
    old = out.swapaxes(0, 1), jax.nn.logsumexp(scores, axis=-1).T
    new = jsa.attention(query, *cache.recent, is_causal=True, query_offset=step, return_lse=True)
    return jsa.merge(*zip(old, new, strict=True))[0]


@nnx.jit
def read_prompt(model: gpt2.GPT2, prompt: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Each layer's keys and values."""
    found = []

    def attention(_: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        found.append((k, v))
        return jsa.attention(q, k, v, is_causal=True)

    gpt2.run_layers(model, prompt, jnp.arange(len(prompt)), attention)
    return found


def pack_cache(keys: jax.Array, values: jax.Array, sparsity: float, new_tokens: int) -> Cache:
    matrices = keys.transpose(1, 0, 2), values.transpose(1, 2, 0)
    packed = (jsa.pack(jsa.prune(x.astype(jnp.bfloat16), sparsity)) for x in matrices)
    return Cache(*packed, jnp.zeros((2, new_tokens, *keys.shape[1:])))


@nnx.jit
def decode(
    model: gpt2.GPT2, caches: list[Cache], token: Any, step: Any
) -> tuple[jax.Array, list[Cache]]:
    updated = []

    def attention(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        recent = caches[layer].recent.at[:, step].set(jnp.concatenate([k, v]))
        updated.append(caches[layer]._replace(recent=recent))
        return attend(q, updated[-1], step)

    position = caches[0].keys.shape[1] + step
    return gpt2.run_layers(model, token[None], position[None], attention)[0], updated


def follow(model: gpt2.GPT2, caches: list[Cache], tokens: list[int], count: int) -> jax.Array:
    """The logits after each of `count` tokens: those given, and then the likeliest."""
    logits: list[jax.Array] = []
    for step in range(count):
        token = tokens[step] if step < len(tokens) else logits[-1].argmax()
        found, caches = decode(model, caches, np.int32(token), np.int32(step))
        logits.append(found)
    return jnp.stack(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description="Decodes over a pruned, packed cache.")
    parser.add_argument(
        "model", nargs="?", default="distilbert/distilgpt2", help="a name or a folder"
    )
    pretrained, prompt_length, count = gpt2.load(parser.parse_args().model), 800, 100
    model = gpt2.build(pretrained, jsa.flax.attention_fn())
    ids = pretrained.tokenizer.encode(" ".join(topics["objects"].split())).ids
    dense = read_prompt(model, jnp.array(ids[:prompt_length]))
    rest = ids[prompt_length : prompt_length + count + 1]

    for sparsity in (0, 0.3, 0.5, 0.7):
        caches = [pack_cache(*layer, sparsity, count) for layer in dense]
        size = sum(cache.keys.nbytes + cache.values.nbytes for cache in caches)
        logits = follow(model, caches, rest, count)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(rest[1:]))
        greedy = follow(model, caches, rest[:1], 15).argmax(axis=-1).tolist()
        print(
            f"{sparsity:4.0%} zeros  {size / 2**20:4.1f} MiB  "
            f"perplexity {jnp.exp(losses.mean()):5.1f}  {pretrained.tokenizer.decode(greedy)!r}"
        )


if __name__ == "__main__":
    main()
