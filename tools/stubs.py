"""Writes `jtransforms/tensors/methods.pyi`, which shows editors and mypy the methods of `Tensor`."""

import builtins
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jtransforms
from jtransforms.dispatch.operator import METHODS

PATH = Path(jtransforms.__file__).parent / "tensors" / "methods.pyi"

_HOMES = (
    "collections.abc",
    "typing",
    "jtransforms.base.types",
    "jtransforms.base.dtypes",
    "jtransforms.tensors.tensor",
    "jtransforms.tensors.devices",
    "jtransforms.dispatch.operator",
)
# `object` already declares these, with other types.
_OVERRIDES = {"__eq__": "  # type: ignore[override]", "__ne__": "  # type: ignore[override]"}


def _home(name: str, scope: dict[str, object]) -> str:
    """Return the import that gives an annotation's name the meaning it has in `scope`."""
    target = scope[name]
    if inspect.ismodule(target):
        parent, _, last = target.__name__.rpartition(".")
        if parent and last == name:
            return f"from {parent} import {name}"
        return f"import {target.__name__}" + (f" as {name}" if name != target.__name__ else "")
    homes = [home for home in _HOMES if vars(importlib.import_module(home)).get(name) is target]
    if not homes:  # the public namespaces would make an import cycle, so find the definition
        modules = [m for key, m in sorted(sys.modules.items()) if key.startswith("jtransforms.")]
        holders = [module for module in modules if vars(module).get(name) is target]
        homes = [m.__name__ for m in holders if f"\nclass {name}" in inspect.getsource(m)]
    return f"from {homes[0] if homes else scope['__name__']} import {name}"


def _annotation(text: object, scope: dict[str, object], imports: set[str]) -> str:
    def qualify(match: re.Match[str]) -> str:
        name = match[0]
        if name == "None" or name.startswith(("'", '"')):
            return name
        if name in scope and (name not in vars(builtins) or name[0].isupper()):
            imports.add(_home(name, scope))
            return name
        return f"builtins.{name}" if name in METHODS else name

    is_text = isinstance(text, str)
    return (
        re.sub(r"""'[^']*'|"[^"]*"|(?<![\w.])[A-Za-z_]\w*""", qualify, text) if is_text else "Any"
    )


def _declaration(name: str, member: object, imports: set[str]) -> list[str]:
    function = inspect.unwrap(member.fget if isinstance(member, property) else member)
    signature, scope = inspect.signature(function), function.__globals__
    parts, keywords_began = ["self"], False
    for parameter in list(signature.parameters.values())[1:]:
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not keywords_began:
            parts.append("*")
        keywords_began = keywords_began or bool(stars) or parameter.kind is parameter.KEYWORD_ONLY
        default = "" if parameter.default is parameter.empty else " = ..."
        kind = _annotation(parameter.annotation, scope, imports)
        parts.append(f"{stars}{parameter.name}: {kind}{default}")
    result = re.sub(r"\bUpdate( \| Tensor)?\b", "Tensor", str(signature.return_annotation))
    result = _annotation(result, scope | {"Tensor": jtransforms.Tensor}, imports)
    if "|" in result and "Tensor" in result:  # the arguments decide, and callers know which
        result = "Any"
    line = f"def {name}({', '.join(parts)}) -> {result}: ...{_OVERRIDES.get(name, '')}"
    if not isinstance(member, property):
        return [line]
    setter = [f"@{name}.setter", f"def {name}(self, value: Any) -> None: ..."]
    return ["@property", line, *setter * (member.fset is not None)]


def generate() -> str:
    """Return the stub's text, before formatting."""
    imports = {"import builtins", "from typing import Any"}
    lines = ["__slots__ = ()"]
    for name in sorted(METHODS):
        lines += _declaration(name, METHODS[name], imports)
    header = "# Written by `make stubs` from the operator table. Do not edit."
    return "\n".join([header, *sorted(imports), "class Methods:", *(f"    {x}" for x in lines), ""])


if __name__ == "__main__":
    PATH.write_text(generate())
    for command in (["check", "--select=I,F401", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", PATH], check=True)
