"""The examples, the benchmark's own checks, and the code in the manual."""

import re
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from oracle import assert_near, normal

import jax_sparse_attn as jsa
from benchmarks import (
    block,
    block_cases,
    chart,
    contestants,
    sparse,
    sparse_cases,
    sparse_contestants,
)
from examples import (
    draw_masks,
    gpt2,
    packed_cache,
    packed_model,
    selected_layers,
    serve_gpt2,
    t5,
    train_data_parallel,
    train_force_field,
    train_retrieval,
)
from examples import train_graph_attention as graph_example
from examples import train_language_model as example
from jax_sparse_attn import masks

ROOT = Path(__file__).parent.parent


def test_the_example_learns_as_it_does_with_dense_attention():
    size = example.Size(
        batch=2, length=160, window=32, width=64, layers=1, steps=40, dtype="float32"
    )

    def losses(attention):
        local = partial(attention, pattern=masks.window(size.window - 1), precision="highest")
        return [loss for loss, _ in example.train(size, local, size.steps)]

    sparse = losses(jsa.attention)
    assert sparse[-1] < 0.7 * sparse[0]
    np.testing.assert_allclose(sparse, losses(jsa.reference.attention), rtol=2e-3)


def test_the_data_parallel_example_learns():
    size = example.Size(
        batch=1, length=160, window=32, width=64, layers=1, steps=30, dtype="float32"
    )
    losses = list(train_data_parallel.train(size, size.steps))
    assert losses[-1] < 0.7 * losses[0]


def test_the_graph_example_learns_from_neighbours():
    points, graph = graph_example.sphere_mesh(4)
    assert (len(points), graph.nnz) == (2562, 2562 + 2 * (7680 + 1920 + 480))
    losses = list(graph_example.train(points, graph, 60))
    # A node that saw only its own reading could not do better than 0.9.
    assert np.mean(losses[-10:]) < 0.5


def test_the_force_field_learns_unseen_forces_that_are_the_slope_of_its_energy(monkeypatch):
    field = train_force_field
    monkeypatch.setattr(field, "LAYERS", 1)
    seen, (x, forces) = field.make_data(range(2), 8), field.make_data(range(2, 3), 8)
    first, *_, last = field.train(*seen, 50)
    before, after = (field.force_error(params, x, forces) for params in (first, last))
    assert after < 0.4 * min(before, np.sqrt(np.mean(forces**2)))

    # With a pair right at the cutoff, the differences span a change of lists, and show any jump.
    edge = x[0].astype(np.float64)
    gaps = edge[1:] - edge[0]
    gap = gaps[abs(np.linalg.norm(gaps, axis=1) - field.CUTOFF).argmin()]
    edge[0] += gap * (1 - field.CUTOFF / np.linalg.norm(gap))
    assert field.finite_difference_error(last, edge) < 1e-6

    with pytest.raises(ValueError, match="neighbours, but CAPACITY is only 32"):
        field.force_error(last, x / 2, forces)


def test_chosen_blocks_learn_to_retrieve_what_a_window_cannot():
    chosen, window = (
        np.mean([accuracy for _, accuracy in train_retrieval.train(layer, 180)][-10:])
        for layer in train_retrieval.LAYERS.values()
    )
    # With its blocks chosen at random, no model could do better than 0.18.
    assert window < 0.18 < 0.5 < chosen


def dense_select_keys(q, k, count, *, head_weights=None, activation=None, scale=None, **keywords):
    i, j = np.ogrid[: q.shape[1], : k.shape[1]]
    kept = j <= i if "is_causal" in keywords else j < keywords["key_range"][1].T
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k) * (scale or q.shape[-1] ** -0.5)
    if activation:
        scores = jax.nn.relu(scores) if activation == "relu" else jax.nn.softmax(scores, where=kept)
    if head_weights is not None:
        scores *= head_weights.mT[:, None, :, :, None]
    best, chosen = jax.lax.top_k(jnp.where(kept, scores.sum(2), -jnp.inf), count)
    return jnp.where(best > -jnp.inf, chosen, -1)


def dense_weights(q, k, pattern, lse, sum_heads):
    scores = jnp.einsum("btnd,bskd->bnts", q, k) * q.shape[-1] ** -0.5
    return pattern.take(jax.nn.softmax(scores, where=pattern.to_dense()).sum(1, keepdims=True))


@pytest.mark.parametrize(
    "layer",
    [
        selected_layers.MoBA(heads=2, head_size=8, block=8, blocks=3),
        selected_layers.NSA(heads=4, key_heads=2, head_size=8, block=8, blocks=4, window=5),
        selected_layers.DSA(2, latent_size=12, value_size=8, index_heads=16, index_size=4, keys=9),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_with_selected_keys_is_its_dense_version_and_causal(layer, monkeypatch):
    def results(params, x):
        def loss(params, x):
            out, *more = jax.tree.leaves(layer.apply(params, x))
            return jnp.sin(out).sum() + 100 * sum(more), (out, more)

        return jax.grad(loss, (0, 1), has_aux=True)(params, x)

    x = normal(0, (2, 61, 16))
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
        leaves, tree = jax.tree.flatten(shapes)
        params = tree.unflatten(normal(n, like.shape) / 4 for n, like in enumerate(leaves))
        compiled = jax.jit(results)
        sparse, other = (compiled(params, y) for y in (x, x * (np.arange(61) < 43)[:, None]))
        monkeypatch.setattr(jsa, "attention", jsa.reference.attention)
        monkeypatch.setattr(jsa, "select_keys", dense_select_keys)
        monkeypatch.setattr(jsa, "attention_weights", dense_weights)
        monkeypatch.setattr(jsa, "sddmm", lambda a, b, pattern: pattern.take(a @ b.mT))
        dense = jax.jit(lambda *x: results(*x))(params, x)
    # Some gradients, such as that of the keys' bias, are 0 but for rounding.
    assert_near(*(ravel_pytree(x[0])[0] for x in (sparse, dense)), "float32")
    assert_near(sparse[1], dense[1], "float32")
    assert_near(sparse[1][0][:, :43], other[1][0][:, :43], "float32")


def test_pretrained_gpt2_gives_dense_attentions_logits_and_decodes_them():
    """Downloads the weights, 350 MB, the first time."""
    pretrained = gpt2.load("distilbert/distilgpt2")
    prompt = pretrained.tokenizer.encode("It was the best of times, it was the worst of times,").ids
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        model = gpt2.build(pretrained, jsa.flax.attention_fn(masks.causal()))
        tokens = jnp.array(prompt + gpt2.generate(model, prompt, 5))
        logits = gpt2.logits_of(model, tokens)
        dense_model = gpt2.build(pretrained, nnx.dot_product_attention)
        dense = gpt2.logits_of(dense_model, tokens, nnx.make_causal_mask(tokens[None]))
        assert gpt2.perplexity(logits, tokens) < 30
    np.testing.assert_allclose(logits, dense, atol=1e-3)
    np.testing.assert_array_equal(
        dense.argmax(axis=-1)[len(prompt) - 1 : -1], tokens[len(prompt) :]
    )


def test_served_requests_get_the_dense_models_tokens_from_one_step_that_writes_in_place():
    pretrained = gpt2.load("distilbert/distilgpt2")
    model, requests = (
        gpt2.build(pretrained, nnx.dot_product_attention),
        serve_gpt2.make_requests(pretrained),
    )
    server = serve_gpt2.Server(model)
    addresses = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(server.pools)}
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        server.serve(requests)
        for request, count in zip(requests, serve_gpt2.QUESTIONS.values(), strict=True):
            assert len(request.tokens) == request.final_length
            assert (
                request.tokens[-count:]
                == serve_gpt2.dense_choices(model, request.tokens[:-1])[-count:]
            )
    assert (server.most_sharing, serve_gpt2.step._cache_size()) == (3, 1)
    assert addresses == {x.unsafe_buffer_pointer() for x in jax.tree.leaves(server.pools)}


def test_the_packed_model_is_its_pruned_dense_version():
    config, weights, tokenizer = gpt2.load("distilbert/distilgpt2")
    weights = weights | {"wte.weight": weights["wte.weight"][:2000]}
    pretrained = gpt2.Pretrained(config | {"n_layer": 1, "vocab_size": 2000}, weights, tokenizer)
    tokens, dense = jnp.arange(300, 320), packed_model.dense_matrices(pretrained)
    read = partial(
        packed_model.read,
        weights,
        tokens=tokens,
        caches=packed_model.empty_caches(pretrained.config, 1, 20),
    )
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        logits, norms = read(dense)
        assert_near(
            logits,
            gpt2.logits_of(gpt2.build(pretrained, jsa.flax.attention_fn(masks.causal())), tokens),
            "float32",
        )
        packed = packed_model.packed(dense, norms, 0.5, None)
        pruned = {name: x.unpack().T for name, x in packed.items()}
        assert_near(read(packed)[0], read(pruned)[0], "bfloat16")
    assert ((pruned["h.0.mlp.c_fc"] == 0).sum(axis=0) == 384).all()


def test_pretrained_t5_gives_dense_attentions_results_and_stores_nothing_for_each_pair():
    """Downloads the weights, 240 MB, the first time."""
    config, weights, encode = t5.load("google-t5/t5-small")
    tokens = jnp.array(encode(" ".join(topics["objects"].split()))[:200])

    def results(attention, weights):
        out, pull_back = jax.vjp(lambda x: t5.encoder(config, attention, x, tokens), weights)
        return out, pull_back(out**3)[0][t5.TABLE]

    with jax.default_matmul_precision("highest"):
        assert_near(
            *(jax.jit(partial(results, x))(weights) for x in (t5.sparse, t5.dense)), "float32"
        )
    step = jax.jit(partial(t5.step, config)).lower(weights, jax.ShapeDtypeStruct((16384,), "int32"))
    assert "16384x16384" not in step.as_text()


def test_the_packed_cache_example_attends_as_if_over_the_pruned_dense_cache():
    keys, values = (normal(seed, (50, 3, 16)) for seed in range(2))
    query, recent = normal(2, (1, 3, 16)), normal(3, (2, 4, 3, 16))
    cache = packed_cache.pack_cache(jnp.asarray(keys), jnp.asarray(values), 0.5, 4)
    old = cache.keys.unpack().transpose(1, 0, 2), cache.values.unpack().transpose(2, 0, 1)
    assert all((x == 0).mean() == 0.5 for x in old)
    whole = (jnp.concatenate([x, y[:3]]) for x, y in zip(old, recent, strict=True))
    np.testing.assert_allclose(
        packed_cache.attend(query, cache._replace(recent=recent), 2),
        jsa.reference.attention(query, *whole),
        atol=2e-3,
    )


def test_the_picture_of_masks():
    panels = {axes.get_title(): axes.images[0].get_array() for axes in draw_masks.draw().axes}
    assert np.array_equal(panels["image"], masks.neighborhood((16, 16), 2).to_dense((256, 256)))


def test_the_chart_shows_each_case_that_has_a_peer():
    table = "| Case | Floor / ours | Peer / ours |\n|---|---|---|\n"
    table += "| vit | 26% / 17% | 1.08 / **0.89** |\n| alone | 9% / 8% |  |"
    page = "".join(f"## {heading}\n\n{table}\n\n" for heading in chart.SECTIONS)
    forward, both = chart.draw(page).axes[:2]
    assert [bar.get_width() for bar in (*forward.patches, *both.patches)] == [1.08, 0.89]
    assert [text.get_text() for text in both.texts] == ["0.89x, 17% of floor"]
    assert all(chart.cases_in(chart.PAGE.read_text("utf-8"), x) for x in chart.SECTIONS)


@pytest.mark.parametrize("name", ["window", "documents", "bigbird", "fixed", "strided", "image"])
def test_a_benchmark_case_gives_peers_the_mask_that_it_gives_us(name):
    case = block_cases.CASES[name]()
    ours = case.mask.to_dense((case.shape[1],) * 2)
    assert np.array_equal(ours if ours.ndim == 2 else ours[0], case.first_head())


def test_the_benchmark_refuses_a_wrong_result():
    shape = (2, 512, 2, 32)
    arrays = [jnp.asarray(normal(seed, shape, "bfloat16")) for seed in range(4)]
    case = block_cases.Case(shape, masks.window(99), causal=True, window=100)
    samples = [np.asarray(x[-1, :, 0], np.float32) for x in arrays]
    expected = block.dense_results(samples, case.first_head())
    block.check(contestants.ours(case, arrays), expected)
    with pytest.raises(ArithmeticError, match="out is off"):
        block.check(contestants.ours(block_cases.Case(shape, masks.window(100)), arrays), expected)


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        ("csr", sparse_cases.CSRCase(2, 300, 16, 0.9)),
        ("sddmm", sparse_cases.CSRCase(2, 49, 8, 0)),
        ("top-k", sparse_cases.TopKCase(2, 3, 100, 16, 4)),
    ],
)
def test_the_sparse_benchmark_checks_its_results(suite, case, monkeypatch):
    monkeypatch.setattr(sparse_contestants, "_installed", lambda _: False)
    entries = list(sparse.SUITES[suite][1](case, with_peers=True))
    assert {entry.step for entry in entries} == set(sparse.SUITES[suite][2])
    for entry in entries:
        sparse.check(entry)
        with pytest.raises(ArithmeticError, match="is off"):
            sparse.check(entry._replace(expected=[1.02 * x for x in entry.expected]))


@pytest.mark.parametrize(
    "page",
    [x for x in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]) if "```py" in x.read_text()],
    ids=lambda page: page.name,
)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    with jax.numpy_rank_promotion("allow"):
        exec("\n".join(blocks), {})
