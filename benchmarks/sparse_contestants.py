"""The implementations that are timed on the CSR and top-k cases, and the results they must give."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jax_sparse_attn as jsa
from jax_sparse_attn.compat import fast_transformers, xformers

from .cpu import gather_attention, with_gradients
from .sparse_cases import CSRCase, TopKCase, random_pairs

# Peers that hold more numbers than this, for all pairs or for each gathered row, are left out.
_MOST_TEMPORARIES = 2**30


class Entry(NamedTuple):
    step: str
    contestant: str
    call: Callable[[], Any]
    is_jax: bool
    expected: list[np.ndarray]  # for each result, its last matrix
    sample: Callable[[np.ndarray], np.ndarray] = np.asarray  # from that of the contestant's


class Exact:
    """One matrix's results, from SciPy's sparse products in float64."""

    def __init__(self, rows: Any, columns: Any, arrays: list[jax.Array]) -> None:
        self.pairs = rows, columns
        last = (np.asarray(x).reshape(-1, *x.shape[-2:])[-1] for x in arrays)
        self.q, self.k, self.v, self.d_out = (x.astype(np.float64) for x in last)

    def matrix(self, values: np.ndarray) -> Any:
        return scipy.sparse.csr_array((values.ravel(), self.pairs), (len(self.q), len(self.k)))

    def dots(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        pieces = zip(*(np.array_split(x, 1 + len(x) // 1024) for x in self.pairs), strict=True)
        return np.concatenate([np.einsum("ed,ed->e", a[i], b[j]) for i, j in pieces])

    @cached_property
    def scores(self) -> np.ndarray:
        return self.dots(self.q, self.k)

    @cached_property
    def attention(self) -> list[np.ndarray]:
        """The output and the three gradients."""
        rows, scale = self.pairs[0], self.q.shape[-1] ** -0.5
        weights = np.exp(scale * self.scores)
        weights /= np.bincount(rows, weights)[rows]
        out = self.matrix(weights) @ self.v
        delta = (out * self.d_out).sum(axis=-1)[rows]
        d_scores = self.matrix(scale * weights * (self.dots(self.d_out, self.v) - delta))
        return [out, d_scores @ self.k, d_scores.T @ self.q, self.matrix(weights).T @ self.d_out]


def _normal(shape: tuple[int, ...], count: int = 4) -> list[jax.Array]:
    """Values that bfloat16 holds exactly, so that one reference serves both dtypes."""
    values = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    return [jnp.asarray(x.astype(jnp.bfloat16).astype(np.float32)) for x in values]


def _in_jax(step: str, name: str, function: Any, arguments: Any, expected: Any) -> Entry:
    call = partial(jax.jit(function), *jax.device_put(arguments))
    return Entry(step, name, call, True, expected)


def _in_torch(step: str, name: str, call: Any, expected: Any, *sample: Any) -> Entry:
    return Entry(step, name, call, False, expected, *sample)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _one_head(arrays: list[jax.Array], dtype: Any) -> list[np.ndarray]:
    return [np.asarray(x).astype(dtype)[..., None, :] for x in arrays]


def csr_entries(case: CSRCase, with_peers: bool) -> Iterator[Entry]:
    rows, columns, offsets = random_pairs(case)
    pattern = jsa.CSRPattern(offsets, columns, (case.length,) * 2)
    arrays = q, k, v, _ = _normal(case[:3])
    (weights,) = _normal((case.batch, len(rows)), 1)
    exact, narrow = Exact(rows, columns, arrays), _one_head(arrays, jnp.bfloat16)
    product = [exact.matrix(np.asarray(weights)[-1]) @ exact.v]

    def both(pattern: Any, *arrays: Any) -> Any:
        return with_gradients(partial(jsa.attention, pattern=pattern))(*arrays)

    yield _in_jax("attention", "ours", jsa.attention, (*narrow[:3], pattern), exact.attention[:1])
    yield _in_jax("with backward", "ours", both, (pattern, *narrow), exact.attention)
    for step, function, operands, expected in [
        ("sddmm", jsa.sddmm, (q, k), [exact.scores]),
        ("spmm", jsa.spmm, (weights, v), product),
    ]:
        exactly = partial(function, precision="highest")
        yield _in_jax(step, "ours", exactly, (*operands, pattern), expected)
    if not with_peers:
        return

    def gather(q: Any, k: Any, v: Any, rows: Any, columns: Any) -> Any:
        return gather_attention(q.astype(np.float32), k, v, rows, columns)

    if weights.size * case.head_size <= _MOST_TEMPORARIES:
        batched, operands = jax.vmap(gather, (0, 0, 0, None, None)), (*narrow[:3], rows, columns)
        yield _in_jax("attention", "JAX gather", batched, operands, exact.attention[:1])
    if _installed("torch"):
        yield from _torch_sddmm(case, exact, offsets, q, k)
        yield from _torch_spmm(case, exact, offsets, weights, v, product)
        yield from _masked_cudnn(case, exact, arrays)


def sddmm_entries(case: CSRCase, with_peers: bool) -> Iterator[Entry]:
    """Through `compat.xformers`, with traced indices: nothing is planned beforehand."""
    rows, columns, offsets = random_pairs(case)
    q, k = _normal(case[:3], 2)
    exact = Exact(rows, columns, [q, k, q, k])
    scores, to_coo = [exact.scores], partial(xformers.csr_to_coo, case.length, case.length)
    yield _in_jax("sddmm", "ours", xformers.csr_sddmm, (q, k, None, offsets, columns), scores)
    yield _in_jax("COO sddmm", "ours", xformers.coo_sddmm, (q, k, None, rows, columns), scores)
    yield _in_jax("CSR to COO", "ours", to_coo, (offsets, columns), [rows, columns])
    if with_peers and _installed("torch"):
        yield from _torch_sddmm(case, exact, offsets, q, k)


def top_k_entries(case: TopKCase, with_peers: bool) -> Iterator[Entry]:
    shape = (*case[:3], case.keys)
    chosen = np.random.default_rng(0).integers(0, case.length, shape, np.int32)
    arrays = q, k, v, d_out = _normal(case[:4])
    (weights,) = _normal(shape, 1)
    exact = Exact(np.arange(case.length).repeat(case.keys), chosen[-1, -1].ravel(), arrays)
    matrix = exact.matrix(np.asarray(weights)[-1, -1])
    averaged = [matrix @ exact.v]
    gradients = [exact.dots(exact.d_out, exact.v), matrix.T @ exact.d_out]

    def backward(weights: Any, v: Any, chosen: Any, d_out: Any) -> Any:
        average = partial(fast_transformers.sparse_weighted_average, topk=chosen)
        return jax.vjp(average, weights, v)[1](d_out)

    def attend(q: Any, k: Any, v: Any, chosen: Any) -> Any:
        pattern = jsa.TopKPattern(chosen.reshape(-1, 1, *shape[2:]), case.length)
        return jsa.attention(q, k, v, pattern, precision="highest")

    def average(weights: Any, v: Any, chosen: Any) -> Any:
        return (weights[..., None] * v[chosen]).sum(axis=1)

    def dot(q: Any, k: Any, chosen: Any) -> Any:
        return (q[:, None] * k[chosen]).sum(axis=-1)

    def gather(q: Any, k: Any, v: Any, chosen: Any) -> Any:
        return average(jax.nn.softmax(dot(q, k, chosen) / case.head_size**0.5), v, chosen)

    single_heads = _one_head([x.reshape(-1, *case[2:4]) for x in (q, k, v)], np.float32)
    yield _in_jax("attention", "ours", attend, (*single_heads, chosen), exact.attention[:1])
    yield _in_jax("its backward", "ours", backward, (weights, v, chosen, d_out), gradients)
    for step, ours, plain, operands, expected in [
        ("average", fast_transformers.sparse_weighted_average, average, (weights, v), averaged),
        ("dot product", fast_transformers.sparse_dot_product, dot, (q, k), [exact.scores]),
        ("attention", None, gather, (q, k, v), exact.attention[:1]),
    ]:
        if ours:
            yield _in_jax(step, "ours", ours, (*operands, chosen), expected)
        if with_peers:
            yield _in_jax(
                step, "JAX gather", jax.vmap(jax.vmap(plain)), (*operands, chosen), expected
            )
    if with_peers and _installed("torch"):
        yield from _embedding_bag(case, chosen, [weights, v, d_out], averaged, gradients)


def _to_torch(*arrays: Any) -> list[Any]:
    import torch

    return [torch.tensor(np.asarray(x), device="cuda") for x in arrays]


def _torch_sddmm(case: CSRCase, exact: Exact, offsets: Any, q: Any, k: Any) -> Iterator[Entry]:
    import torch

    a, b, starts, rows, columns = _to_torch(q, k, offsets, *exact.pairs)
    structure = (
        x.repeat(case.batch, 1) for x in (starts, columns, torch.ones_like(columns).float())
    )
    mask = torch.sparse_csr_tensor(*structure, (case.batch, case.length, case.length))
    scores = [exact.scores]

    def sampled() -> Any:
        return torch.sparse.sampled_addmm(mask, a, b.mT, beta=0).values()

    yield _in_torch("sddmm", "cuSPARSE", sampled, scores)
    if case.batch * case.length**2 <= _MOST_TEMPORARIES:
        yield _in_torch("sddmm", "dense", lambda: (a @ b.mT)[-1], scores, lambda x: x[exact.pairs])
    if (ops := _xformers_ops()) is not None:
        order = starts.diff().argsort(descending=True).int()
        for name, op in (("Sputnik", ops.sddmm_sputnik), ("xformers CSR", ops.csr_sddmm)):
            yield _in_torch("sddmm", name, partial(op, a, b, order, starts, columns), scores)
        by_entry = partial(ops.coo_sddmm, a, b, order, rows, columns)
        yield _in_torch("sddmm", "xformers COO", by_entry, scores)


def _torch_spmm(
    case: CSRCase, exact: Exact, offsets: Any, weights: Any, v: Any, expected: Any
) -> Iterator[Entry]:
    import torch

    values, b, starts, columns = _to_torch(weights, v, offsets, exact.pairs[1])
    # One block-diagonal matrix: cuSPARSE is slower on a batch.
    examples = torch.arange(case.batch, device="cuda", dtype=torch.int32)[:, None]
    all_starts = torch.cat([starts[:1], (starts[1:] + examples * len(columns)).ravel()])
    all_columns = (columns + examples * case.length).ravel()
    diagonal = torch.sparse_csr_tensor(
        all_starts, all_columns, values.ravel(), (case.batch * case.length,) * 2
    )
    yield _in_torch("spmm", "cuSPARSE", lambda: diagonal @ b.flatten(0, 1), expected)
    if (ops := _xformers_ops()) is not None:
        order = starts.diff().argsort(descending=True).int()
        call = partial(ops.spmm_sputnik, b, order, values, starts, columns, case.length)
        yield _in_torch("spmm", "Sputnik", call, expected)


def _xformers_ops() -> Any:
    """Releases after 0.0.33 have no sparse kernels."""
    import torch

    if _installed("xformers"):
        importlib.import_module("xformers")
    return torch.ops.xformers if hasattr(torch.ops.xformers, "sddmm_sputnik") else None


def _masked_cudnn(case: CSRCase, exact: Exact, arrays: list[jax.Array]) -> Iterator[Entry]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    *inputs, d_out = (x[None].bfloat16() for x in _to_torch(*arrays))
    inputs = [x.requires_grad_() for x in inputs]
    padded = (case.length, -(-case.length // 8) * 8)  # cuDNN wants aligned rows
    bias = torch.full(padded, -1e9, dtype=torch.bfloat16, device="cuda")[:, : case.length]
    bias[tuple(x.long() for x in _to_torch(*exact.pairs))] = 0

    def attend() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, bias[None, None])

    def both() -> Any:
        out = attend()
        return out, *torch.autograd.grad(out, inputs, d_out)

    yield _in_torch("attention", "masked cuDNN", attend, exact.attention[:1])
    yield _in_torch("with backward", "masked cuDNN", both, exact.attention)


def _embedding_bag(
    case: TopKCase, chosen: Any, arrays: list[jax.Array], averaged: Any, gradients: Any
) -> Iterator[Entry]:
    import torch

    first_rows = case.length * np.arange(case.batch * case.heads).reshape(*case[:2], 1, 1)
    lists, weights, v, d_out = (x.flatten(0, 2) for x in _to_torch(chosen + first_rows, *arrays))
    inputs = [x.requires_grad_() for x in (weights, v)]
    bag = partial(
        torch.nn.functional.embedding_bag, lists, v, mode="sum", per_sample_weights=weights
    )
    yield _in_torch("average", "embedding_bag", torch.no_grad()(bag), averaged)
    backward = partial(torch.autograd.grad, bag(), inputs, d_out, retain_graph=True)
    yield _in_torch("its backward", "embedding_bag", backward, gradients)
