"""Writes `docs/api.md`: the signature and summary of everything public but the operators."""

import inspect
from pathlib import Path

import jtransforms as jt

PATH = Path(__file__).parent.parent / "docs" / "api.md"

INTRODUCTION = """\
# API reference

Operators have PyTorch's names and signatures, and are listed under [operators](operators.md).
`help()` gives the full text of any entry here. `make stubs` writes this page from the docstrings.
"""

SECTIONS = {
    "Transforms": [
        *(f"func.{name}" for name in sorted(jt.func.__all__)),
        "jit",
        "call_jax",
        "cond",
        "while_loop",
        "scan",
        "utils.checkpoint.checkpoint",
    ],
    "Training": [
        *("adopt", "release", "call_torch", "autocast", "is_autocast_enabled", "save", "load"),
        *(f"Tensor.{name}" for name in ("backward", "register_hook", "retain_grad")),
        *(f"autograd.{name}" for name in ("backward", "grad", "gradcheck", "gradgradcheck")),
        *(f"autograd.functional.{name}" for name in jt.autograd.functional.__all__),
        *(f"autograd.forward_ad.{name}" for name in ("dual_level", "make_dual", "unpack_dual")),
    ],
    "Grad mode": [
        "no_grad",
        "enable_grad",
        "inference_mode",
        "set_grad_enabled",
        "is_grad_enabled",
    ],
    "Tensors": [
        "Tensor",
        "tensor",
        "as_tensor",
        "from_numpy",
        "from_dlpack",
        "Tensor.jax",
        "Tensor.numpy",
        "Tensor.view_func",
        "ViewFunc",
        "Size",
        "dtype",
        "device",
        "set_default_dtype",
        "testing.assert_close",
    ],
    "Randomness": [
        "Generator",
        "manual_seed",
        "seed",
        "initial_seed",
        "get_rng_state",
        "set_rng_state",
    ],
    "Nested tensors": [f"nested.{name}" for name in sorted(jt.nested.__all__)],
    "Extension": [
        *(f"autograd.{name}" for name in ("Function", "once_differentiable")),
        *(f"extend.{name}" for name in sorted(jt.extend.__all__)),
    ],
    "Batch rules": [f"rules.{name}" for name in sorted(jt.rules.__all__)],
}


def _row(path: str) -> str:
    target = jt
    for name in path.split("."):
        target = getattr(target, name)
    arguments = ""
    if not inspect.isclass(target):
        signature = inspect.signature(target)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        arguments = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    summary = " ".join(inspect.getdoc(target).split("\n\n")[0].split()).replace("|", "\\|")
    return f"| `jt.{path}{arguments}` | {summary} |"


def generate() -> str:
    """Return the page."""
    parts = [INTRODUCTION]
    for title, paths in SECTIONS.items():
        parts += [f"## {title}", "", "| Name | Summary |", "| --- | --- |", *map(_row, paths), ""]
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(generate())
