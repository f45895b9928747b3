"""Checks on the contents of values, which must also work while those are being traced.

Under `jit` a failed check sets a sticky fault: a code for the error, and one number for its
message. Under a trace that is not ours there is nowhere to put one, and JAX's rules apply.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.types import Value
from jtransforms.core import frames, provenance
from jtransforms.core.batching import is_batched
from jtransforms.core.primitive import Primitive, innermost
from jtransforms.core.state import state
from jtransforms.xla.compile import Compiled
from jtransforms.xla.meshes import on_any_mesh
from jtransforms.xla.tracing import trace_state, x64

_errors: list[tuple[type[Exception], str]] = []
_codes: dict[tuple[type[Exception], str], int] = {}
_lock = threading.Lock()


def _code(error: type[Exception], message: str) -> int:
    with _lock:
        if (error, message) not in _codes:
            _errors.append((error, message))
            _codes[error, message] = len(_errors)
        return _codes[error, message]


def record_fault(fault: Value) -> None:
    """Add a traced fault, which may be clear, to the running region. The first one wins."""
    region = state.region
    if region is not None and region.checks and region.trace == trace_state():
        earlier = region.fault
        with x64():
            region.fault = fault if earlier is None else jnp.where(earlier[0] != 0, earlier, fault)


def raise_fault(fault: Value) -> None:
    """Raise the error that a concrete fault stands for, if it is set."""
    code, detail = np.asarray(fault).tolist()
    if code:
        error, message = _errors[code - 1]
        raise error(message.replace("{}", str(detail)))


def check(value: Value, is_bad: Callable[[Any], Any], error: type[Exception], message: str) -> None:
    """Raise if `is_bad` holds for an element of `value`, now or when the compiled program runs.

    `is_bad` must act elementwise on NumPy and JAX arrays. A `{}` in the message shows the first
    bad element, as an integer when it was traced.
    """
    array, bad = innermost(value), None
    if state.condition is not None:  # examples that skip the running branch cannot fail in it
        judge = Primitive("check", lambda x, taken: (x, is_bad(x) & taken), differentiable=False)
        array, bad = map(innermost, judge(value, state.condition.taken))
    if provenance.is_constant(array) and not _is_split(array):
        array = provenance.evaluate(array)
        if state.may_raise_late and error is IndexError and bad is None and _is_awaited(array):
            return _check_late(array, is_bad, _code(error, message))
        host = np.asarray(array)
        bad = is_bad(host) if bad is None else np.asarray(provenance.evaluate(bad))
        if bad.any():
            raise error(message.replace("{}", str(host[bad][0])))
    elif provenance.is_constant(array):  # the host sees only the verdict
        with jax.core.eval_context(), x64():
            array = provenance.evaluate(array)
            bad = is_bad(array) if bad is None else provenance.evaluate(bad)
            if bad.any():
                raise error(message.replace("{}", str(np.asarray(_first_bad(array, bad)))))
    elif state.region is not None and state.region.is_symbolic:
        if 0 not in array.shape:
            bad = is_bad(array := jax.lax.stop_gradient(array))
            detail = _first_bad(array, bad).real.astype(jnp.int64)
            state.region.failures.append((jnp.where(bad.any(), detail, PASSED), error, message))
    elif state.recorder is not None and state.recorder.is_current():
        state.recorder.mark_check(array, is_bad, error, message)
    elif array.size and state.region is not None and state.region.checks:
        if bad is None and state.region.vouches_for(array, is_bad):
            return
        with x64():
            array = jax.lax.stop_gradient(array)
            record_fault(
                _fault(array, is_bad(array) if bad is None else bad, _code(error, message))
            )


def _fault(array: jax.Array, bad: jax.Array, code: Any) -> jax.Array:
    return jnp.stack([jnp.where(bad.any(), code, 0), _first_bad(array, bad).real.astype(jnp.int64)])


_fault_kernel = Compiled(_fault)
#: The faults of eager reads that a GPU has yet to compute, each with the user's line.
_late: collections.deque[tuple[Value, str]] = collections.deque()


def _is_awaited(array: Any) -> bool:
    is_remote = hasattr(array, "devices") and next(iter(array.devices())).platform != "cpu"
    return is_remote and not array.is_ready()


def _check_late(array: jax.Array, is_bad: Callable[[Any], Any], code: int) -> None:
    raise_late_faults(waits=False)
    if array.size:
        with jax.core.eval_context(), x64():
            fault = _fault_kernel(array, is_bad(array), code)
        fault.copy_to_host_async()
        _late.append((fault, frames.user_line()))


def raise_late_faults(waits: bool = True) -> None:
    """Raise the first error among the checks that did not wait for the device."""
    while _late:
        with _lock:
            if not _late or not (waits or _late[0][0].is_ready()):
                return
            fault, line = _late.popleft()
        try:
            raise_fault(fault)
        except IndexError as error:
            _late.clear()
            error.add_note(f"It was the call at {line}, which did not wait for the GPU.")
            raise


#: Where a value holds the number for a check's message, this says that the check has passed.
PASSED = 1 - 2**63


def has_failed(detail: Any) -> Any:
    """Return whether such a number is not `PASSED`."""
    return detail != PASSED


def _is_split(array: Value) -> bool:
    """Return whether no one device holds all of a constant."""
    return not getattr(provenance.evaluate(array), "is_fully_replicated", True)


@Compiled
@on_any_mesh
def _first_bad(array: jax.Array, bad: jax.Array) -> jax.Array:
    """Find it by reductions, since an index into a sharded array would gather it."""
    places = jnp.arange(array.size).reshape(array.shape)
    is_first = places == jnp.where(bad, places, array.size).min()
    return jnp.sum(array, where=is_first, dtype=array.dtype)


@dataclass(frozen=True, slots=True)
class Outside:
    """The test for integers that are not in `range(low, high)`. Equal tests are made once."""

    low: int
    high: int

    def __call__(self, i: Any) -> Any:
        i = i.astype("int64")
        return (i < self.low) | (i >= self.high)


def passes(host: np.ndarray[Any, Any], is_bad: Callable[[Any], Any]) -> bool:
    """Return whether `is_bad` holds for no element."""
    if type(is_bad) is Outside and host.size == 1:  # NumPy takes several times as long
        return bool(is_bad.low <= host.item() < is_bad.high)
    return not np.count_nonzero(is_bad(host))


def check_index(
    index: Value, size: int, dim: int, name: str = "index", *, negative: bool = True
) -> None:
    """Raise `IndexError` unless all of `index` is in range for a dimension of `size`."""
    message = f"{name}: index {{}} is out of bounds for dimension {dim} with size {size}"
    check(index, Outside(-size if negative else 0, size), IndexError, message)


class Undecided(RuntimeError):
    """Python needs the contents of a traced value, and the trace cannot assume them."""


def is_known(value: Value) -> bool:
    """Return whether `to_host` can give the contents of a value."""
    return not is_batched(value) and provenance.is_constant(innermost(value))


def to_host(value: Value, action: str, way_out: str) -> np.ndarray[Any, Any]:
    """Return `to_array` of a value, as a NumPy array."""
    # Waiting raises if the array could not be computed. Reading such an array ends the process.
    return np.asarray(jax.block_until_ready(to_array(value, action, way_out)))


def to_array(value: Value, action: str, way_out: str) -> Value:
    """Return a value's contents, without their history, or explain why `action` cannot have them."""
    if is_known(value):
        raise_late_faults()
        return provenance.evaluate(innermost(value))
    unknown = f"{action} depends on the contents of a tensor of shape {value.shape}"
    if is_batched(value):
        raise RuntimeError(f"{unknown}, which differ between the examples of a vmap. {way_out}")
    if state.region is not None:
        found = state.region.assume_contents(innermost(value), unknown, way_out)
        if found is not None:
            return found
    raise Undecided(f"{unknown}, which are not known while jit traces the function. {way_out}")
