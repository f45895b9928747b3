"""Bridges to PyTorch, NumPy and JAX libraries."""
