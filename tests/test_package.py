"""What a newcomer meets: the self-check, pictures, docstrings, and the order of the layers."""

import ast
import inspect
import re
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.interpreters import batching
from matplotlib.figure import Figure

import jax_sparse_attn as jsa
from docs import make_api
from jax_sparse_attn import BlockPattern, CSRPattern, masks
from jax_sparse_attn.__main__ import main
from jax_sparse_attn._primitives.tree_primitive import TreePrimitive

# From the top down.
LAYERS = [
    {"__main__"},
    {"__init__"},
    {"compat", "flax", "reference", "_files", "_sequence"},
    {"_packed"},
    {"_frontend"},
    {"_primitives", "_patterns"},
    {"_backends"},
    {"_plans", "_scores"},
    {"masks"},
    {"_inputs", "_numpy", "_progress"},
]


def test_imports_run_one_way():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    root = Path(__file__).parent.parent / "jax_sparse_attn"
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module] if node.module else [x.name for x in node.names]:
                    assert depth[name.partition(".")[0]] > depth[parts[0]], (path, name)


def test_primitives_batch_without_jaxs_deprecated_table(monkeypatch):
    monkeypatch.delattr(batching, "primitive_batchers", raising=False)
    same = TreePrimitive("same", lambda _, x: [jax.ShapeDtypeStruct(x.shape, x.dtype)], lambda _: 0)
    both = jax.vmap(lambda x, y: same(None, x) + same(None, y), (1, None), out_axes=[0, None])
    results = jax.eval_shape(both, np.ones((2, 3)), np.ones(4))
    assert [x.shape for x in results] == [(3, 2), (4,)]


def public_objects(owner):
    for name, value in make_api.members(owner):
        yield f"{owner.__name__}.{name}", value
        if inspect.ismodule(value) or inspect.isclass(value):
            yield from public_objects(value)


def test_every_public_name_has_a_docstring():
    found = dict(public_objects(jsa))
    assert {"CSRPattern.nnz", "jax_sparse_attn.compat.paddle.attention"} <= set(found)
    assert [name for name, value in found.items() if not inspect.getdoc(value)] == []


def test_the_api_page_is_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run `make docs`"


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (
            lambda x: jax.eval_shape(lambda q: jsa.attention(q, q, q, x), np.ones((9, 1, 8))),
            r"from_function.* lengths \(9, 9\)",
        ),
        (lambda x: BlockPattern.from_mask(x, (9, 9)), "a BlockPattern"),
        (lambda x: CSRPattern.from_mask(x, (9, 9)), "a CSRPattern"),
    ],
)
def test_slow_planning_is_announced_once_while_it_runs(plan, message, caplog, monkeypatch):
    logged = threading.Event()
    monkeypatch.setattr(caplog.handler, "filters", [lambda _: logged.set() or True])
    monkeypatch.setattr("jax_sparse_attn._progress._PATIENCE_SECONDS", 60)
    plan(masks.from_function(lambda i, j: j <= i))
    assert not caplog.messages
    monkeypatch.setattr("jax_sparse_attn._progress._PATIENCE_SECONDS", 0)
    plan(masks.from_function(lambda i, j: (j <= i) & logged.wait(60)))
    for timer in [x for x in threading.enumerate() if isinstance(x, threading.Timer)]:
        timer.join()
    assert re.fullmatch(f"jax_sparse_attn is planning {message}", "\n".join(caplog.messages))


def test_the_self_check_passes_and_can_fail(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["jax_sparse_attn"])
    assert main() == 0
    assert re.search(r"JAX \d.*CPU kernels.*baseline.*Devices.*ok", capsys.readouterr().out, re.S)
    attention = jsa.attention
    monkeypatch.setattr(jsa, "attention", lambda *x, **y: attention(*x, **y, scale=0.13))
    monkeypatch.setattr("jax_sparse_attn.__main__._TOLERANCES", {"float32": 1e-5})
    assert main() == 1


@pytest.mark.parametrize("make", [BlockPattern.from_mask, CSRPattern.from_mask])
def test_a_large_pattern_is_drawn_in_squares(make):
    mask, shape = (
        masks.per_head([masks.causal() & masks.prefix(1), masks.window(9, 2)]),
        (1024, 1501),
    )
    axes = make(mask, shape).plot(Figure().subplots(), index=1)
    padded = np.pad(mask.to_dense(shape)[1].astype(float), [(0, 0), (0, 3)], constant_values=np.nan)
    expected = np.nanmean(padded.reshape(256, 4, 376, 4), axis=(1, 3))
    np.testing.assert_allclose(axes.images[0].get_array(), expected)
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 1501), (1024, 0))


def test_drawing_a_million_tokens_and_what_cannot_be_drawn(monkeypatch):
    pattern = BlockPattern.from_mask(masks.window(1023), (2**20, 2**20))
    shares = pattern.plot(Figure().subplots()).images[0].get_array()
    assert (shares.shape, shares.mean()) == ((512, 512), pytest.approx(pattern.density))
    with pytest.raises(ValueError, match="one matrix of batch_shape"):
        pattern.plot(index=0)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"jax_sparse_attn\[plot\]"):
        pattern.plot()
