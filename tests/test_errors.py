"""Bad arguments raise before any kernel runs, with a message that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

X = np.zeros((2, 16, 4, 8), np.float32)
EYE = np.eye(2, dtype=bool)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def from_layout(*leading):
    return BlockPattern.from_layout(np.ones((*leading, 2, 2)), 8)


BAD_ARGUMENTS = [
    ({"query": zeros(16, 8)}, ValueError, r"3 axes or more.*query \(16, 8\)"),
    ({"key": zeros(3, 16, 4, 8)}, ValueError, "batch axes"),
    ({"value": zeros(2, 15, 4, 8)}, ValueError, "same length"),
    ({"value": zeros(2, 16, 2, 8)}, ValueError, "same number of heads"),
    ({"query": zeros(2, 16, 4, 9)}, ValueError, "same head size"),
    ({"query": zeros(2, 16, 6, 8)}, ValueError, "multiple of the number of key heads"),
    ({"value": zeros(2, 16, 4, 577)}, ValueError, "from 1 to 576"),
    ({"value": zeros(2, 16, 4, 0)}, ValueError, "from 1 to 576"),
    ({"key": X.astype(np.float16)}, TypeError, "one dtype.*key float16"),
    ({"query": X.astype(np.int32)}, TypeError, "dtype among.*query int32"),
    ({"query": "text"}, TypeError, "query must be an array"),
    ({"query": None}, TypeError, "query must be an array"),
    ({"pattern": np.ones((16, 16), bool)}, TypeError, "BlockPattern.from_dense"),
    ({"pattern": np.ones((16, 16), bool)}, TypeError, "as mask="),
    ({"mask": masks.causal()}, TypeError, "mask takes an array.*pattern="),
    ({"key_mask": masks.prefix(3)}, TypeError, "key_mask takes an array.*pattern="),
    ({"bias": TopKPattern([[0]], 1)}, TypeError, "bias takes an array.*pattern="),
    ({"pattern": masks.causal}, TypeError, r"masks.causal\(\)"),
    ({"pattern": lambda: BlockPattern.from_layout(EYE, 512)}, ValueError, r"1024, 1024.*16, 16"),
    ({"pattern": masks.blocks(EYE, 512)}, ValueError, r"1024, 1024.*16, 16"),
    ({"pattern": masks.causal() & masks.segments([0] * 9)}, ValueError, r"9 ids.*\(16, 16\)"),
    ({"pattern": masks.per_head([masks.full()] * 3)}, ValueError, r"\(3,\).*\(2, 4\)"),
    ({"pattern": lambda: from_layout(2)}, ValueError, "head axis of size 1"),
    ({"pattern": lambda: from_layout(1, 2, 4)}, ValueError, "leading axes"),
    (
        {"pattern": lambda: BlockPattern.from_indices(np.zeros((4, 2, 1), int), 8, (16, 16))},
        ValueError,
        r"chosen\[:, None\]",
    ),
    ({"pattern": lambda: TopKPattern(np.zeros((2, 16, 3), int), 16)}, ValueError, "chosen"),
    ({"key_mask": np.ones((2, 15))}, ValueError, r"key_mask.*\(2, 16\), got \(2, 15\)"),
    ({"key_mask": np.ones((3, 16))}, ValueError, "key_mask"),
    ({"key_mask": np.ones((2, 1, 1, 16))}, ValueError, "key_mask"),
    ({"scale": np.ones(4)}, ValueError, "scale must be one finite"),
    ({"scale": float("nan")}, ValueError, "scale must be one finite"),
    ({"scale": "big"}, TypeError, "scale"),
    ({"is_causal": "no"}, TypeError, "is_causal must be a Python bool"),
    ({"precision": "exact"}, ValueError, "precision"),
    ({"backend": "cuda"}, ValueError, 'backend must be None.*"xla"'),
]


@pytest.mark.parametrize("attention", [jsa.attention, jsa.reference.attention])
@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS)
def test_bad_attention_arguments(attention, changes, error, message):
    arguments = {"query": X, "key": X, "value": X, **changes}
    if getattr(changes.get("pattern"), "__name__", "") == "<lambda>":
        arguments["pattern"] = changes["pattern"]()
    with pytest.raises(error, match=message):
        attention(**arguments)


def test_a_traced_array_is_no_pattern():
    with pytest.raises(TypeError, match=r"traced array.*mask="):
        jax.jit(jsa.attention)(X, X, X, np.ones((16, 16), bool))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: CSRPattern.from_coo(x[..., 0], x[..., 1], (16, 16)),
        lambda x: CSRPattern(np.arange(17).clip(0, 2), x[..., 0], (16, 16)),
        lambda x: BlockPattern.from_layout(x, 8, dynamic=True),
        jax.jit(lambda x: BlockPattern.from_layout(x, 8)),
    ],
)
def test_leading_axes_that_fit_examples_and_heads(build, tmp_path):
    def check(pattern, batch=4):
        x = np.zeros((batch, 16, 4, 8), np.float32)
        return jax.eval_shape(jsa.attention, x, x, x, pattern).shape

    given = np.ones((4, 2, 2), int)
    jsa.save(tmp_path / "pattern", build(given))
    for pattern in (build(given), jsa.load(tmp_path / "pattern")):
        with pytest.raises(ValueError, match=r"x\[:, None\].*example.*x\[None\].*head"):
            check(pattern)
    assert check(build(given[:, None])) == check(build(given[None])) == (4, 16, 4, 8)
    assert check(build(given), batch=3) == (3, 16, 4, 8)


def test_axes_of_masks_and_concrete_layouts_broadcast():
    x, by_head = np.zeros((4, 16, 4, 8), np.float32), masks.per_head([masks.causal()] * 4)
    for pattern in (
        from_layout(4),
        CSRPattern.from_mask(by_head, (16, 16)),
        CSRPattern.from_dense(np.ones((4, 16, 16))),
        BlockPattern.from_layout(EYE, 8, mask=by_head, dynamic=True),
    ):
        assert jax.eval_shape(jsa.attention, x, x, x, pattern).shape == x.shape


BAD_CALLS = [
    (lambda: bool(masks.causal()), TypeError, "no truth value"),
    (lambda: masks.causal() & EYE, TypeError, "only with another Mask"),
    (lambda: masks.window(-1), ValueError, "write None, not -1"),
    (lambda: masks.window(-1, -1), ValueError, "write None, not -1"),
    (lambda: masks.window(2.5), TypeError, "left must be an integer"),
    (lambda: masks.strided(0), ValueError, "at least 1"),
    (lambda: masks.chunked(True), TypeError, "must be an integer"),
    (lambda: masks.global_tokens([-1]), ValueError, "length - 1"),
    (lambda: masks.global_tokens([True, False]), TypeError, "must hold integers"),
    (lambda: masks.segments([[0, 1]]), ValueError, r"\[tokens\]"),
    (lambda: masks.segments([0.5]), TypeError, "must hold integers"),
    (lambda: masks.neighborhood((4, 4), (1, 1, 1)), ValueError, "one for each axis"),
    (lambda: masks.neighborhood((4, 0), 1), ValueError, "grid must be at least 1"),
    (lambda: masks.neighborhood((4, 4), 1, edge="mirror"), ValueError, "edge must be one of"),
    (lambda: masks.per_head([]), ValueError, "at least one"),
    (lambda: masks.per_head([None]), TypeError, "entry 0"),
    (
        lambda: masks.per_head([masks.full()] * 2) | masks.per_head([masks.full()] * 3),
        ValueError,
        "broadcast",
    ),
    (lambda: masks.from_function(EYE), TypeError, "function of"),
    (
        lambda: masks.from_function(lambda i, j: np.ones(7)).to_dense((3, 3)),
        ValueError,
        "element by element",
    ),
    (lambda: masks.from_function(lambda i, j: None).to_dense((3, 3)), TypeError, "from_function"),
    (lambda: masks.natten((8, 8), 3, stride=(1, 4)), ValueError, "stride must be at most"),
    (lambda: masks.natten((8, 8), 3, dilation=3), ValueError, "must fit the grid"),
    (lambda: masks.natten((8, 8), (3, 3, 3)), ValueError, "one for each axis"),
    (lambda: masks.natten(8, 3, is_causal="no"), TypeError, "is_causal must be a bool"),
    (lambda: masks.full().to_dense(5), ValueError, r"\(queries, keys\)"),
    (lambda: BlockPattern.from_mask(masks.full(), (2**31, 1)), ValueError, "limit"),
    (lambda: BlockPattern.from_mask(EYE, (2, 2)), TypeError, "from_dense"),
    (lambda: BlockPattern.from_layout(EYE, 24), ValueError, "power of two"),
    (lambda: BlockPattern.from_layout(EYE, (8, 1)), ValueError, "power of two"),
    (lambda: BlockPattern.from_layout(EYE, 16384), ValueError, "8 to 8192"),
    (lambda: BlockPattern.from_layout(EYE, (8, 4)), ValueError, r"or \(1, bk\)"),
    (lambda: BlockPattern.from_layout([1, 0], 8), ValueError, "layout must have shape"),
    (lambda: BlockPattern.from_layout([[1], [1, 0]], 8), ValueError, "not a rectangular"),
    (lambda: BlockPattern.from_layout(EYE, 8, shape=(17, 16)), ValueError, r"layout of \(3, 2\)"),
    (
        lambda: BlockPattern.from_indices([[0], [2]], 8, (16, 16)),
        ValueError,
        r"indices\[1, 0\] is 2",
    ),
    (
        lambda: BlockPattern.from_indices([[-2], [0]], 8, (16, 16)),
        ValueError,
        r"indices\[0, 0\] is -2",
    ),
    (lambda: BlockPattern.from_indices([[2**32], [0]], 8, (16, 16)), ValueError, "is 4294967296"),
    (lambda: BlockPattern.from_indices([[0.0], [1.0]], 8, (16, 16)), TypeError, "integers"),
    (lambda: BlockPattern.from_indices([[0]], 8, (16, 16)), ValueError, "each query block"),
    (lambda: CSRPattern([0, 1], [0], (2, 2)), ValueError, r"indptr must have shape.*3\]"),
    (lambda: CSRPattern([1, 1, 2], [0, 1], (2, 2)), ValueError, r"indptr\[0\] is 1"),
    (lambda: CSRPattern([0, 2, 1], [0, 1], (2, 2)), ValueError, r"indptr\[2\] is 1"),
    (lambda: CSRPattern([0, 1, 3], [0, 1], (2, 2)), ValueError, r"indptr\[2\] is 3"),
    (lambda: CSRPattern([0, 1, 2], [0, 2], (2, 2)), ValueError, r"indices\[1\] is 2"),
    (lambda: CSRPattern([[0, 1]] * 2, [[0]] * 3, (1, 2)), ValueError, "must broadcast"),
    (lambda: CSRPattern.from_coo([0, -2], [0, 0], (2, 2)), ValueError, r"rows\[1\] is -2"),
    (lambda: CSRPattern.from_coo([0, 1], [0], (2, 2)), ValueError, "equally long"),
    (lambda: CSRPattern.from_sparse(EYE), TypeError, "from_dense"),
    (lambda: TopKPattern([[0, 2**32]], 4), ValueError, r"indices\[0, 1\] is 4294967296"),
    (lambda: TopKPattern([0, 1], 4), ValueError, r"\[..., T, n\]"),
    (lambda: TopKPattern([[0]], 4, groups=[0, 1]), ValueError, r"groups\[1\] is 1"),
    (lambda: jax.jit(lambda x: TopKPattern(x, 4))(zeros(2, 2)), TypeError, "integers"),
    (lambda: from_layout(3).reshape((2, 2)), ValueError, "3 matrices"),
    (
        lambda: from_layout().take(zeros(16, 15)),
        ValueError,
        r"dense must have shape \[..., 16, 16\]",
    ),
    (lambda: from_layout(3).to_dense(zeros(2, 4, 8, 8)), ValueError, "values must have shape"),
    (lambda: jax.jit(BlockPattern.from_dense)(EYE), TypeError, "array is traced.*mask="),
    (lambda: jax.jit(CSRPattern.from_dense)(EYE), TypeError, "array is traced.*mask="),
    (lambda: jax.jit(masks.segments)(jnp.zeros(4, int)), TypeError, "ids is traced.*segment_ids"),
    (lambda: jax.jit(masks.chunked)(3), TypeError, "n is traced.*segment_ids"),
    (lambda: jax.jit(masks.window)(3), TypeError, "left is traced.*key_range"),
    (lambda: jax.jit(masks.prefix)(3), TypeError, "n is traced.*key_range"),
    (lambda: jax.jit(lambda x: masks.blocks(x, 8))(EYE), TypeError, "is traced.*from_layout"),
    (lambda: jax.jit(masks.global_tokens)([0]), TypeError, "positions is traced.*mask="),
    (lambda: jax.jit(lambda x: masks.neighborhood(4, x))(1), TypeError, "radius is traced.*mask="),
    (lambda: jax.jit(jsa.attention)(X, X, X, softcap=2.0), TypeError, "softcap is traced"),
    (lambda: jax.jit(jsa.attention)(X, X, X, is_causal=True), TypeError, "make it static"),
    (
        lambda: jax.jit(lambda n: jsa.attention(X, X, X, masks.from_function(lambda i, j: j < n)))(
            3
        ),
        TypeError,
        "from_function's fn is traced.*mask=",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_masks_and_patterns(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("variable", ["JSA_CPU_KERNELS", "JSA_CUDA_KERNELS"])
def test_unknown_kernels(variable, monkeypatch):
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(ValueError, match=f"{variable} is 'fastest'"):
        jsa.attention(X, X, X)
