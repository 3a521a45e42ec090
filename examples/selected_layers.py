"""Causal self-attention layers in which each query chooses its keys: MoBA, NSA and DSA.

Each takes `[batch, tokens, width]`, and leaves out the position embeddings. The keys are chosen
inside jit, nothing recompiles, and nothing takes memory for every pair of tokens.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn

import jax_sparse_attn as jsa
from jax_sparse_attn import masks


def block_means(x: jax.Array, block: int) -> jax.Array:
    """Of the whole blocks of `[batch, tokens, heads, size]`."""
    count = x.shape[1] // block
    return x[:, : count * block].reshape(len(x), count, block, *x.shape[2:]).mean(axis=2)


def with_blocks(chosen: jax.Array, block: int, *always: jax.Array | int) -> jsa.BlockPattern:
    """Each query's `chosen` blocks and some more. One that is named twice counts once."""
    tokens = chosen.shape[-2]
    more = [jnp.broadcast_to(x, chosen.shape[:-1])[..., None] for x in always]
    lists = jnp.concatenate([chosen, *more], axis=-1)
    return jsa.BlockPattern.from_indices(lists, (1, block), (tokens, tokens))


class MoBA(nn.Module):
    """Mixture of block attention: a query's own block, and those whose mean key it likes best."""

    heads: int
    head_size: int
    block: int
    blocks: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (nn.DenseGeneral((self.heads, self.head_size))(x) for _ in range(3))
        own = jnp.arange(x.shape[1]) // self.block
        means = block_means(k, self.block)
        chosen = jsa.select_keys(q, means, self.blocks - 1, key_range=(0, own[None]))
        out = jsa.attention(q, k, v, with_blocks(chosen, self.block, own), is_causal=True)
        return nn.DenseGeneral(x.shape[-1], axis=(-2, -1))(out)


class NSA(nn.Module):
    """Native sparse attention: gates mix compressed blocks, the best of those, and a window.

    The heads of a group choose together, by the weights that they give the compressed blocks.
    """

    heads: int
    key_heads: int
    head_size: int
    block: int
    blocks: int
    window: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        q = nn.DenseGeneral((self.heads, self.head_size))(x)
        compressed, selected, local = (
            [nn.DenseGeneral((self.key_heads, self.head_size))(x) for _ in "kv"] for _ in range(3)
        )
        positions = jnp.arange(x.shape[1])
        k, v = (block_means(y, self.block) for y in compressed)
        finished = 0, (positions[None] + 1) // self.block
        chosen = jsa.select_keys(q, k, self.blocks - 2, activation="softmax", key_range=finished)
        pattern = with_blocks(chosen, self.block, 0, positions // self.block)
        branches = (
            jsa.attention(q, k, v, key_range=finished),
            jsa.attention(q, *selected, pattern, is_causal=True),
            jsa.attention(q, *local, masks.window(self.window - 1)),
        )
        gates = nn.sigmoid(nn.DenseGeneral((3, self.heads, 1))(x))
        out = (gates * jnp.stack(branches, axis=2)).sum(axis=2)
        return nn.DenseGeneral(x.shape[-1], axis=(-2, -1))(out)


class DSA(nn.Module):
    """DeepSeek sparse attention: all heads read one latent, at the keys that an indexer chooses.

    It also returns the indexer's loss, which has it learn where the heads look, and trains nothing
    else.
    """

    heads: int
    latent_size: int
    value_size: int
    index_heads: int
    index_size: int
    keys: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        q = nn.DenseGeneral((self.heads, self.latent_size))(x)
        latent = nn.DenseGeneral((1, self.latent_size))(x)
        fixed = jax.lax.stop_gradient(x)
        index_q = nn.DenseGeneral((self.index_heads, self.index_size))(fixed)
        index_k = nn.DenseGeneral((1, self.index_size))(fixed)
        weights = nn.Dense(self.index_heads)(fixed) * (self.index_heads * self.index_size) ** -0.5

        chosen = jsa.select_keys(
            *(index_q, index_k, self.keys),
            head_weights=weights,
            activation="relu",
            scale=1.0,
            is_causal=True,
        )
        pattern = jsa.TopKPattern(chosen, x.shape[1])
        out, lse = jsa.attention(
            q, latent, None, pattern, value_size=self.value_size, return_lse=True
        )
        q, latent, lse = jax.lax.stop_gradient((q, latent, lse))
        target = jsa.attention_weights(q, latent, pattern, lse=lse, sum_heads=True) / self.heads
        loss = indexer_loss(index_q, index_k, weights, chosen, target)
        return nn.DenseGeneral(x.shape[-1], axis=(-2, -1))(out), loss


def indexer_loss(
    q: jax.Array, k: jax.Array, weights: jax.Array, chosen: jax.Array, target: jax.Array
) -> jax.Array:
    """How far the softmax of the indexer's scores is from `target`, over the chosen keys."""
    # A key's gradient is a sum over many queries, which 16 bits could not hold.
    wide = k[:, :, 0].astype(jnp.float32)

    @jax.checkpoint
    def of_query(own: tuple[jax.Array, ...]) -> jax.Array:
        q, weights, chosen, target = own
        keys = jnp.take_along_axis(wide, chosen[..., None], axis=1).astype(q.dtype)
        products = nn.relu(jnp.einsum("bhd,bnd->bhn", q, keys))
        scores = (weights[..., None] * products).sum(axis=1, dtype=jnp.float32)
        guess = jnp.where(chosen >= 0, nn.log_softmax(scores, where=chosen >= 0), 0)
        return (jax.scipy.special.xlogy(target, target) - target * guess).sum(axis=-1)

    by_query = tuple(x.swapaxes(0, 1) for x in (q, weights, chosen[:, 0], target[:, 0]))
    return jax.lax.map(of_query, by_query, batch_size=1024).mean()
