"""The constructors that pickles of tensors name. Every later release keeps them."""

from jtransforms.interop.pickling import FORMAT_VERSION, rebuild_storage, rebuild_tensor

__all__ = ["FORMAT_VERSION", "rebuild_storage", "rebuild_tensor"]
