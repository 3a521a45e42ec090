"""Saving and loading. docs/packed.md has the format."""
