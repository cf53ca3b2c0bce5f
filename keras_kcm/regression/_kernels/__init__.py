"""Kernels, their smoothing, and the numerical forms that evaluate them."""
