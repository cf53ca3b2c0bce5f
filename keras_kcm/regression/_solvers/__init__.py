"""Gradient descent on a given kernel: exact, of low rank, or in cells."""
