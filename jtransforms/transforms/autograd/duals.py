"""Forward mode in PyTorch's older spelling: tensors that carry tangents inside a `with` block."""

from __future__ import annotations

from typing import Any, NamedTuple

from jtransforms.core import history
from jtransforms.core.autodiff import JvpLevel, TensorWrapper
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import shed, wrappers
from jtransforms.core.state import state
from jtransforms.tensors import access, convert
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap


class _DualLevel(JvpLevel):
    kind = "dual_level"

    def __init__(self) -> None:
        super().__init__()
        # A tangent may be written into any tensor that the enclosing code could write to.
        self.floor = state.levels[-1].floor if state.levels else 0


class UnpackedDualTensor(NamedTuple):
    """What `unpack_dual` returns."""

    primal: Tensor
    tangent: Tensor | None


def _running() -> _DualLevel | None:
    return next((x for x in reversed(state.levels) if type(x) is _DualLevel), None)


def enter_dual_level() -> int:
    """Begin a stretch of code in which tensors can have tangents, and return its number."""
    if _running() is not None:
        raise RuntimeError(
            "Nested forward mode AD is not supported by dual_level. Nest jt.jvp instead."
        )
    _DualLevel().__enter__()
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """End that stretch. All tangents are dropped."""
    if (running := _running()) is None:
        raise RuntimeError("exit_dual_level: no dual level is running")
    running.__exit__()


class dual_level:
    """A block in which tensors can have tangents."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


@api_boundary
def make_dual(tensor: Any, tangent: Any, *, level: int | None = None) -> Tensor:
    """Return a copy of a tensor that carries a tangent."""
    primal, direction, running = convert.to_tensor(tensor), convert.to_tensor(tangent), _running()
    if running is None:
        raise RuntimeError(
            "make_dual: no dual level is running. Use `with forward_ad.dual_level():`."
        )
    if not all(x.dtype.is_floating_point or x.dtype.is_complex for x in (primal, direction)):
        raise ValueError(
            f"make_dual: expected floating point or complex tensors, got {primal.dtype} and {direction.dtype}"
        )
    if direction.shape != primal.shape:
        raise RuntimeError(
            f"make_dual: the tangent has size {tuple(direction.shape)}, not {tuple(primal.shape)}"
        )
    parts = shed(access.read(primal)), shed(convert.to_value(direction, primal.dtype))
    if any(w.level.serial >= running.serial for part in parts for w in wrappers(part)):
        raise RuntimeError(
            "make_dual: the tensor has a tangent already, or belongs to a later transform"
        )
    return wrap(running.wrap(*parts), preserved_strides(primal._layout))


@api_boundary
def unpack_dual(tensor: Any, *, level: int | None = None) -> UnpackedDualTensor:
    """Return a tensor without its tangent, and that tangent or `None`."""
    dual, running = convert.to_tensor(tensor), _running()
    value = access.read(dual)
    found = [w for w in wrappers(value) if type(w) is TensorWrapper and w.level is running]
    if not found:
        return UnpackedDualTensor(dual, None)
    if found[0] is not shed(value):
        raise RuntimeError(
            "unpack_dual: call it outside the transforms that began inside dual_level"
        )
    return UnpackedDualTensor(
        wrap(history.detach(value, lambda x: x is running)), wrap(found[0].history)
    )
