"""Loads the modules that only register things."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

import jtransforms.nested.operators
import jtransforms.ops


def load() -> ModuleType:
    """Import all that adds methods to `Tensor`, then the inverses and the batch rules. Return `rules`."""
    for folder in (jtransforms.ops, jtransforms.nested.operators):
        for module in pkgutil.walk_packages(folder.__path__, f"{folder.__name__}."):
            importlib.import_module(module.name)
    for name in (
        "padded.dispatch",
        "nested.pytree",
        "nested.mapping",
        "interop.copying",
        "interop.ufuncs",
    ):
        importlib.import_module(f"jtransforms.{name}")
    package = Path(__file__).parent
    if not (package / "rules").is_dir():  # in a checkout, they lie beside the package
        jtransforms.__path__.append(str(package.parent))
    importlib.import_module("jtransforms.inverses")
    return importlib.import_module("jtransforms.rules")
