"""Utilities, under the names that `torch.utils` gives them."""
