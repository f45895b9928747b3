"""Activation checkpointing."""

from jtransforms.transforms.checkpoint import checkpoint

__all__ = ["checkpoint"]
