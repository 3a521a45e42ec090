"""What NVRTC would be asked to compile for a call. None of this needs a GPU."""

from unittest import mock

import jax

from jax_sparse_attn._backends.compiled import kernel_call, paged_call


def requests_of(function, *operands):
    """Each (program, kernel's name, compute capability) in the function's lowering for CUDA."""
    spy = mock.Mock(wraps=kernel_call.custom_call)
    with (
        mock.patch.object(kernel_call, "custom_call", spy),
        mock.patch.object(paged_call, "custom_call", spy),
    ):
        jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",))
    return [
        (call.kwargs["program"], name, capability)
        for call in spy.call_args_list
        for attribute, capability in (("hopper_to_compile", 90), ("to_compile", 80))
        for name in call.kwargs[attribute].split()
        if name != "-"
    ]
