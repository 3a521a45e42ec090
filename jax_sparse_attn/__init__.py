"""Sparse attention for JAX that costs what its kept pairs cost."""

from . import compat, flax, masks, reference
from ._backends.extensions import export_checks
from ._files.archive import load, save
from ._frontend.attention import attention
from ._frontend.dot_product import dot_product_attention
from ._frontend.explain import explain
from ._frontend.merge import merge
from ._frontend.paged import paged_attention
from ._frontend.select_keys import select_keys
from ._frontend.steps import sddmm, softmax, spmm
from ._frontend.weights import attention_weights
from ._packed.matmul import packed_matmul
from ._packed.matrix import PackedMatrix, pack
from ._packed.prune import prune
from ._patterns.block import BlockPattern
from ._patterns.csr import CSRPattern
from ._patterns.top_k import TopKPattern
from ._primitives.attention import checkpoint_policy
from ._sequence.attention import sequence_parallel_attention

__version__ = "0.1.0"

__all__ = [
    "BlockPattern",
    "CSRPattern",
    "PackedMatrix",
    "TopKPattern",
    "attention",
    "attention_weights",
    "checkpoint_policy",
    "compat",
    "dot_product_attention",
    "explain",
    "export_checks",
    "flax",
    "load",
    "masks",
    "merge",
    "pack",
    "packed_matmul",
    "paged_attention",
    "prune",
    "reference",
    "save",
    "sddmm",
    "select_keys",
    "sequence_parallel_attention",
    "softmax",
    "spmm",
]
