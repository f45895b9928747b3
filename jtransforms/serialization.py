"""The constructors that pickles of tensors name. Every later release keeps them."""

from jtransforms.interop import copying as _copying  # noqa: F401 (it adds methods)
from jtransforms.interop.pickling import FORMAT_VERSION, rebuild_storage, rebuild_tensor

__all__ = ["FORMAT_VERSION", "rebuild_storage", "rebuild_tensor"]
