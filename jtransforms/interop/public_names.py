"""How pickles name our functions and classes: by a public path, which no move of a file changes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from jtransforms.ops.basics.legacy import TensorType
from jtransforms.tensors.tensor import Tensor

_TOP, _FUNCTIONAL = "jtransforms", "jtransforms.nn.functional"

#: Release 0.1.0 pickled a function under the file that defined it. These are the files that
#: have moved since, by the public namespaces in which their functions are now found.
_MOVED = {
    (_TOP, "jtransforms.special", "jtransforms.linalg"): """
        core.dtypes core.tensor core.view_func transforms.make_fx ops.arithmetic
        ops.autograd_surface ops.calculus ops.cdist ops.choosing ops.comparisons ops.conversion
        ops.creation ops.diagonals ops.einsum ops.extrema ops.gamma ops.gathering ops.indexing
        ops.joining ops.legacy ops.logical ops.nn.spatial_names ops.polynomials ops.powers
        ops.printing ops.products ops.ranges ops.rearranging ops.reductions ops.reinterpret
        ops.rounding ops.scans ops.scattering ops.searching ops.signs ops.slicing ops.sorting
        ops.spectrograms ops.statistics ops.type_info ops.vector_norms ops.view_copies
        ops.view_replay ops.views ops.writes""",
    ("jtransforms.fft",): "ops.fourier",
    (_FUNCTIONAL,): """
        ops.nn.adaptive_pooling ops.nn.convolution ops.nn.grids ops.nn.padding ops.nn.patches
        ops.nn.pooling ops.nn.resampling ops.nn.unpooling""",
}
_METHODS = {"_where_method": "where", "_type": "type"}


def _find(namespaces: Sequence[str], name: str) -> Any:
    if name.startswith("__"):  # what Python asks of any module
        raise AttributeError(name)
    for namespace in namespaces:
        if callable(found := getattr(sys.modules[namespace], name, None)):
            return found
    if name == "TensorType":
        return TensorType
    return getattr(Tensor, _METHODS.get(name, name))


def publish(namespaces: Sequence[ModuleType]) -> None:
    """Name each function and class after the first namespace to show it, and migrate old names."""
    for namespace in reversed(namespaces):
        for name in namespace.__all__:
            member = getattr(namespace, name)
            is_ours = getattr(member, "__module__", "").startswith(_TOP)
            if is_ours and isinstance(member, (type, FunctionType)) and member.__qualname__ == name:
                member.__module__ = namespace.__name__
    for homes, files in _MOVED.items():
        for file in files.split():
            # `pickle.load` has no hook, so it must find a module by the old name.
            old = sys.modules.setdefault(f"{_TOP}.{file}", ModuleType(f"{_TOP}.{file}"))
            old.__getattr__ = functools.partial(_find, homes)  # type: ignore[method-assign]
