from .nnx_state import register_with_nnx

register_with_nnx()
