"""Nested tensors: ragged batches without padding."""

from jtransforms.nested.base import NestedTensor
from jtransforms.nested.construction import (
    as_nested_tensor,
    nested_tensor,
    nested_tensor_from_buffer,
    nested_tensor_from_jagged,
)
from jtransforms.nested.unpadding import masked_select, narrow, to_padded_tensor

__all__ = [
    "NestedTensor",
    "as_nested_tensor",
    "masked_select",
    "narrow",
    "nested_tensor",
    "nested_tensor_from_buffer",
    "nested_tensor_from_jagged",
    "to_padded_tensor",
]
