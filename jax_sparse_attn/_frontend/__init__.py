"""The public functions on dense arrays: they check their arguments, and bind the primitives."""
