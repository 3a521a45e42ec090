"""JAX primitives and their transformation rules."""
