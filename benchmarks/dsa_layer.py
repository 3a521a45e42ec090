"""Times a gradient step of DeepSeek-V3.2's attention layer, beside the same with dense attention.

It has the published sizes, with the indexer and its loss, but no norms or rotary embeddings.
"""

import argparse
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from examples.selected_layers import indexer_loss

from .workers import print_markdown

WIDTH, QUERY_RANK, LATENT, ROTARY, HEAD_SIZE, CHOSEN = 7168, 1536, 512, 64, 128, 2048
# All 128 heads' queries would take 19 GB, so two groups take turns, and are recomputed.
GROUPS, HEADS = 2, 64
# Each matrix's shape, and the size of the axes that its product sums over.
MATRICES = {
    "down_query": ((WIDTH, QUERY_RANK), WIDTH),
    "down_latent": ((WIDTH, LATENT + ROTARY), WIDTH),
    "index_query": ((QUERY_RANK, 64, 128), QUERY_RANK),
    "index_key": ((WIDTH, 1, 128), WIDTH),
    "index_weights": ((WIDTH, 64), WIDTH * 64 * 128),
    "query": ((GROUPS, QUERY_RANK, HEADS, HEAD_SIZE + ROTARY), QUERY_RANK),
    "key": ((GROUPS, LATENT, HEADS, HEAD_SIZE), LATENT),
    "value": ((GROUPS, LATENT, HEADS, HEAD_SIZE), LATENT),
    "out": ((GROUPS, HEADS, HEAD_SIZE, WIDTH), GROUPS * HEADS * HEAD_SIZE),
}
Matrices = dict[str, jax.Array]


def project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.tensordot(x, matrix, 1)


def dense_heads(own: Matrices, q: jax.Array, latent: jax.Array) -> tuple[jax.Array, Any]:
    """Each head has keys and values of its own, which is the cheaper form for all pairs."""
    k, v = (project(latent[..., :LATENT], own[name]) for name in ("key", "value"))
    rotary = jnp.repeat(latent[:, :, None, LATENT:], HEADS, axis=2)
    return jsa.attention(q, jnp.concatenate([k, rotary], axis=-1), v, is_causal=True), None


def sparse_heads(
    pattern: jsa.TopKPattern, own: Matrices, q: jax.Array, latent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """All heads read the latent. Also returns the sum of their weights."""
    absorbed = jnp.einsum("bthd,chd->bthc", q[..., :HEAD_SIZE], own["key"])
    operands = jnp.concatenate([absorbed, q[..., HEAD_SIZE:]], axis=-1), latent[:, :, None]
    scale = (HEAD_SIZE + ROTARY) ** -0.5
    out, lse = jsa.attention(
        *operands, None, pattern, value_size=LATENT, scale=scale, return_lse=True
    )
    *operands, lse = jax.lax.stop_gradient((*operands, lse))
    weights = jsa.attention_weights(*operands, pattern, lse=lse, scale=scale, sum_heads=True)
    return jnp.einsum("bthc,chd->bthd", out, own["value"]), weights


def layer(is_sparse: bool, matrices: Matrices, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A loss, and the outputs of the tokens that choose every key."""
    low, latent = (project(x, matrices[name]) for name in ("down_query", "down_latent"))
    heads: Any = dense_heads
    if is_sparse:
        sources = {"index_query": low, "index_key": x, "index_weights": x}
        index = [project(jax.lax.stop_gradient(y), matrices[name]) for name, y in sources.items()]
        chosen = jsa.select_keys(
            *index[:2], CHOSEN, head_weights=index[2], activation="relu", scale=1.0, is_causal=True
        )
        heads = partial(sparse_heads, jsa.TopKPattern(chosen, x.shape[1]))

    @jax.checkpoint
    def of_group(own: Matrices) -> Any:
        out, weights = heads(own, project(low, own["query"]), latent)
        return jnp.tensordot(out, own["out"], 2), weights

    by_group = {name: matrices[name] for name in ("query", "key", "value", "out")}
    outs, weights = jax.lax.map(of_group, by_group)
    out = outs.sum(axis=0)
    loss = jnp.square(out).mean(dtype=np.float32)
    if is_sparse:
        loss += indexer_loss(*index, chosen, weights.sum(axis=0) / (GROUPS * HEADS))
    return loss, out[:, :CHOSEN].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    random = partial(jax.random.normal, dtype=jnp.bfloat16)
    x = random(jax.random.key(0), (1, parser.parse_args().tokens, WIDTH))
    matrices = {
        name: random(jax.random.key(1 + n), shape) * summed**-0.5
        for n, (name, (shape, summed)) in enumerate(MATRICES.items())
    }
    rows, starts = [], []
    for name, is_sparse in (("sparse", True), ("dense causal", False)):
        gradient = jax.grad(partial(layer, is_sparse), (0, 1), has_aux=True)
        step = jax.jit(gradient).lower(matrices, x).compile()
        began = time.perf_counter()
        gradients, start = jax.block_until_ready(step(matrices, x))
        seconds, memory = time.perf_counter() - began, step.memory_analysis()
        if not all(jnp.isfinite(y).all() for y in jax.tree.leaves(gradients)):
            raise ArithmeticError(f"the {name} layer's gradients are not finite")
        size = memory.argument_size_in_bytes + memory.output_size_in_bytes
        rows.append([name, f"{seconds:.3g}", f"{(size + memory.temp_size_in_bytes) / 2**30:.1f}"])
        starts.append(start)
    if not jnp.linalg.norm(starts[0] - starts[1]) < 0.03 * jnp.linalg.norm(starts[1]):
        raise ArithmeticError("the layers differ where every key is chosen")
    print_markdown(["layer", "seconds", "GiB"], rows)


if __name__ == "__main__":
    main()
