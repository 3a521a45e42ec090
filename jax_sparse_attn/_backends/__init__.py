"""What runs a primitive: compiled kernels behind custom calls, or plain XLA."""
