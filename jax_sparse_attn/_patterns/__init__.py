"""Sparsity structures that hold arrays and pass through JAX transforms."""
