"""New primitives and views from JAX kernels, and the wrappers that the transforms use."""

from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.batching import BatchedTensor
from jtransforms.transforms.definitions import define_primitive, define_view

__all__ = ["BatchedTensor", "TensorWrapper", "define_primitive", "define_view"]
