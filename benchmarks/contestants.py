"""The implementations that are timed, each set up for one case in its own preferred layout."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa

from . import timing
from .block_cases import Case

CALLS, ROUNDS = 10, 5


class Contestant(NamedTuple):
    forward: Callable[[], Any]  # returns out
    both: Callable[[], Any]  # returns out and the three gradients
    milliseconds: Callable[[list[timing.Call]], list[float]]
    sample: Callable[[Any], np.ndarray]  # head 0 of the last example, as float32


# Query, key, value and the output's cotangent: bfloat16 [batch, length, heads, size].
Arrays = list[jax.Array]


def _in_jax(attend: Callable[..., jax.Array], arrays: Arrays, structure: Any) -> Contestant:
    def with_gradients(q: Any, k: Any, v: Any, d_out: Any, structure: Any) -> Any:
        out, pull_back = jax.vjp(lambda *inputs: attend(*inputs, structure), q, k, v)
        return out, *pull_back(d_out)

    forward, both = jax.jit(attend), jax.jit(with_gradients)
    return Contestant(
        lambda: forward(*arrays[:3], structure),
        lambda: both(*arrays, structure),
        lambda calls: timing.jax_device_milliseconds(calls, CALLS, ROUNDS),
        lambda x: np.asarray(x)[-1, :, 0].astype(np.float32),
    )


def ours(case: Case, arrays: Arrays) -> Contestant:
    pattern = jsa.BlockPattern.from_mask(case.mask, (case.shape[1],) * 2)
    return _in_jax(jsa.attention, arrays, pattern)


def cudnn(case: Case, arrays: Arrays) -> Contestant:
    """Through `jax.nn`. What it has no flag for is a dense mask, head 0's for all heads."""
    has_flags = case.layout is None and case.documents is None and case.rule is None
    window = None if case.window is None else (case.window - 1, 0)
    flags: dict[str, Any] = {"is_causal": case.causal, "local_window_size": window}

    def attend(q: Any, k: Any, v: Any, mask: Any) -> jax.Array:
        options = flags if has_flags else {"mask": mask}
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)

    return _in_jax(
        attend, arrays, None if has_flags else jnp.asarray(case.first_head()[None, None])
    )


def _in_torch(attend: Callable[..., Any], arrays: Arrays, heads_first: bool) -> Contestant:
    import torch

    def arranged(x: Any) -> Any:
        return x.transpose(1, 2) if heads_first else x

    *inputs, d_out = (arranged(torch.from_dlpack(x)).contiguous() for x in arrays)
    inputs = [x.requires_grad_() for x in inputs]

    def both() -> Any:
        out = attend(*inputs)
        return out, *torch.autograd.grad(out, inputs, d_out)

    return Contestant(
        lambda: attend(*inputs),
        both,
        lambda calls: [
            timing.milliseconds(x, timing.torch_device_seconds, CALLS, ROUNDS) for x in calls
        ],
        lambda x: arranged(x.detach())[-1, :, 0].float().cpu().numpy(),
    )


def _block_mask(case: Case) -> Any:
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    ids = None if case.documents is None else torch.as_tensor(case.document_ids, device="cuda")
    if case.layout is None:
        side = -(-case.shape[1] // case.block)
        padded = np.pad(case.first_head(), (0, -case.shape[1] % case.block))
        blocks = padded.reshape(1, side, case.block, side, case.block)
        whole, touched = blocks.all(axis=2).all(axis=-1), blocks.any(axis=2).any(axis=-1)
    else:
        whole = touched = case.layout

    lists = []
    for chosen in (touched & ~whole, whole):
        for array in (chosen.sum(axis=-1), np.argsort(~chosen, axis=-1, kind="stable")):
            lists.append(torch.as_tensor(array[None], dtype=torch.int32, device="cuda"))
    cuts_blocks = (touched & ~whole).any()
    rule = (lambda batch, head, i, j: case.keeps(i, j, ids)) if cuts_blocks else None
    return BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=case.block, mask_mod=rule, seq_lengths=(case.shape[1],) * 2
    )


def flex(case: Case, arrays: Arrays) -> Contestant:
    """With its default tiles, or tiles of the case's block where that is smaller."""
    import torch
    from torch._inductor import choices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig
    from torch.nn.attention.flex_attention import flex_attention

    options: dict[str, Any] = {"block_mask": _block_mask(case)}
    if case.block < 128:
        side, warps = case.block, case.block // 16
        options["kernel_options"] = {"BLOCK_M": side, "BLOCK_N": side, "num_warps": warps}
        # No option reaches the backward tiles: Inductor has by then discarded all that it knows.
        only = [FlexBwDConfig(*[side] * 4, num_stages=3, num_warps=warps)]
        choices.InductorChoices.get_flex_attention_bwd_configs = lambda *_, **__: only
    compiled = torch.compile(flex_attention, dynamic=False)
    return _in_torch(lambda *inputs: compiled(*inputs, **options), arrays, heads_first=True)


def flash_attention_4(case: Case, arrays: Arrays) -> Contestant | None:
    if case.block != 128:
        return None
    import torch
    from flash_attn import cute
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    options: dict[str, Any] = {"causal": case.causal}
    if case.window is not None:
        options["window_size"] = (case.window - 1, 0)
    if case.layout is not None:
        mask = _block_mask(case)
        for option, axis in (("block_sparse_tensors", "kv"), ("block_sparse_tensors_bwd", "q")):
            fields = [
                f"{kind}{axis}_{x}" for kind in ("", "full_") for x in ("num_blocks", "indices")
            ]
            lists = [getattr(mask, field) for field in fields]
            options[option] = BlockSparseTensorsTorch(*lists, block_size=(128, 128))
    if case.documents is not None:
        bounds = np.cumsum((0, *case.documents * case.shape[0]))
        for axis in "qk":
            options[f"cu_seqlens_{axis}"] = torch.as_tensor(
                bounds, dtype=torch.int32, device="cuda"
            )
            options[f"max_seqlen_{axis}"] = max(case.documents)

    def attend(*inputs: Any) -> Any:
        if case.documents is None:
            return cute.flash_attn_func(*inputs, **options)[0]
        packed = (x.flatten(0, 1) for x in inputs)
        return cute.flash_attn_varlen_func(*packed, **options)[0].view(case.shape)

    return _in_torch(attend, arrays, heads_first=False)


CONTESTANTS: dict[str, Callable[[Case, Arrays], Contestant | None]] = {
    "ours": ours,
    "cudnn": cudnn,
    "flex": flex,
    "fa4": flash_attention_4,
}


def installed_peers() -> list[str]:
    peers = ["cudnn"]
    if importlib.util.find_spec("torch"):
        peers.append("flex")
        if importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn.cute"):
            peers.append("fa4")
    return peers
