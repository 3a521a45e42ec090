"""Serves pretrained GPT-2 from a paged cache, with continuous batching.

Requests come and go, and share the pages of their prompts' common start. A step has a fixed budget
of tokens, in which chunks of prompts run beside the decoding of other requests. It compiles once,
and writes the pages in place. Run it as a module:

    python -m examples.serve_gpt2
"""

import argparse
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_sparse_attn as jsa

from . import gpt2

PAGES, PAGE_SIZE, PAGES_PER_REQUEST = 32, 8, 8
MOST_REQUESTS, TOKENS_PER_STEP = 3, 24
START = "The following are facts about the world, written down for a child who asks many questions."
QUESTIONS = {
    " The capital of France is": 6,
    " When the sun goes down in the evening, and the stars come out,": 14,
    " A dog": 4,
    " The largest animal in the sea is": 12,
    " Water": 9,
}


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what is generated
    final_length: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens are in the pages


class Batch(NamedTuple):
    tokens: Any  # [TOKENS_PER_STEP], as are the next two
    positions: Any
    pages: Any  # where each token's key and value go
    page_table: Any  # a row for each request, as have the rest
    lengths: Any
    query_lengths: Any


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def step(graph: Any, weights: Any, pools: list[Any], batch: Batch) -> tuple[jax.Array, list[Any]]:
    """The likeliest token after each request's last, and each layer's key and value pages."""
    updated = []

    def attention(layer: int, q: jax.Array, *new: jax.Array) -> jax.Array:
        slots = batch.pages, batch.positions % PAGE_SIZE
        updated.append(
            [pool.at[slots].set(x, mode="drop") for pool, x in zip(pools[layer], new, strict=True)]
        )
        return jsa.paged_attention(
            q, *updated[-1], batch.page_table, batch.lengths, query_lengths=batch.query_lengths
        )

    logits = gpt2.run_layers(nnx.merge(graph, weights), batch.tokens, batch.positions, attention)
    return logits[batch.query_lengths.cumsum() - 1].argmax(axis=-1), updated


class Server:
    def __init__(self, model: gpt2.GPT2) -> None:
        self.model, layer = nnx.split(model), model.blocks[0].attn
        shape = PAGES, PAGE_SIZE, layer.num_heads, layer.head_dim
        self.pools = [[jnp.zeros(shape), jnp.zeros(shape)] for _ in model.blocks]
        self.running: list[Request] = []
        self.most_sharing = 0

    def serve(self, requests: list[Request]) -> int:
        """Completes them, and returns how many steps that took. One more may start in each."""
        waiting, steps = deque(requests), 0
        while waiting or self.running:
            if waiting and len(self.running) < MOST_REQUESTS:
                self._admit(waiting.popleft())
            batch = self._next_batch()
            chosen, self.pools = step(*self.model, self.pools, batch)
            for request, length, token in zip(
                self.running, batch.lengths.tolist(), chosen.tolist(), strict=False
            ):
                request.cached = length
                request.tokens += [token] * (length == len(request.tokens))
            self.running = [x for x in self.running if len(x.tokens) < x.final_length]
            steps += 1
        return steps

    def _admit(self, request: Request) -> None:
        """It takes over the full pages of any running request that starts with the same tokens."""
        for other in self.running:
            ends = range(PAGE_SIZE, min(other.cached + 1, len(request.tokens)), PAGE_SIZE)
            shared = sum(other.tokens[:end] == request.tokens[:end] for end in ends)
            request.pages = max(request.pages, other.pages[:shared], key=len)
        request.cached = PAGE_SIZE * len(request.pages)
        users = Counter(page for other in self.running for page in other.pages)
        free = [page for page in range(PAGES) if not users[page]]
        request.pages += free[: -(-request.final_length // PAGE_SIZE) - len(request.pages)]
        self.most_sharing = max(self.most_sharing, 1 + users[request.pages[0]])
        self.running.append(request)

    def _next_batch(self) -> Batch:
        """Older requests come first. Padding is sent to a page that does not exist."""
        tokens, positions, pages = np.tile(np.int32([[0], [0], [PAGES]]), TOKENS_PER_STEP)
        table = np.full((MOST_REQUESTS, PAGES_PER_REQUEST), -1, np.int32)
        lengths, counts = np.zeros((2, MOST_REQUESTS), np.int32)
        for b, request in enumerate(self.running):
            new = request.tokens[request.cached :][: TOKENS_PER_STEP - counts.sum()]
            own = counts.sum() + np.arange(len(new))
            table[b, : len(request.pages)] = request.pages
            lengths[b], counts[b] = request.cached + len(new), len(new)
            tokens[own], positions[own] = new, np.arange(request.cached, lengths[b])
            pages[own] = table[b, positions[own] // PAGE_SIZE]
        return Batch(tokens, positions, pages, table, lengths, counts)


def make_requests(pretrained: gpt2.Pretrained) -> list[Request]:
    prompts = [pretrained.tokenizer.encode(START + question).ids for question in QUESTIONS]
    return [Request(ids, len(ids) + n) for ids, n in zip(prompts, QUESTIONS.values(), strict=True)]


def dense_choices(dense: gpt2.GPT2, tokens: list[int]) -> list[int]:
    """The likeliest token after each."""
    padded = jnp.zeros(PAGE_SIZE * PAGES_PER_REQUEST, int).at[: len(tokens)].set(np.array(tokens))
    logits = gpt2.logits_of(dense, padded, nnx.make_causal_mask(padded[None]))
    return logits.argmax(axis=-1).tolist()[: len(tokens)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves GPT-2 from a paged cache.")
    parser.add_argument(
        "model", nargs="?", default="distilbert/distilgpt2", help="a name or a folder"
    )
    pretrained = gpt2.load(parser.parse_args().model)
    jax.config.update("jax_default_matmul_precision", "highest")
    model, requests = gpt2.build(pretrained, nnx.dot_product_attention), make_requests(pretrained)
    server = Server(model)
    steps = server.serve(requests)
    print(f"{len(requests)} requests took {steps} steps; up to {server.most_sharing} shared a page")
    for request, (question, count) in zip(requests, QUESTIONS.items(), strict=True):
        answer = request.tokens[-count:]
        verdict = "as" if answer == dense_choices(model, request.tokens[:-1])[-count:] else "NOT as"
        print(
            f"{question}{pretrained.tokenizer.decode(answer)!r}: {verdict} the dense model has it"
        )


if __name__ == "__main__":
    main()
