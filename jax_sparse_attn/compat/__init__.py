"""Other systems' sparse operations, under their own names, argument orders and layouts.

All of them compute float32 at `precision="highest"`.
"""

from . import blocksparse, fast_transformers, paddle, sparamx, xformers

__all__ = ["blocksparse", "fast_transformers", "paddle", "sparamx", "xformers"]
