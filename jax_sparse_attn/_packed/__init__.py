"""Matrices that are stored as a bitmap and their nonzeros."""
