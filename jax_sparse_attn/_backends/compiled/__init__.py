"""From the primitives' operands to the custom calls of the CPU and CUDA kernels."""
