"""The one way to compile: in 64-bit mode, sealed, and with the options that XLA needs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jtransforms.xla import cpu, steps
from jtransforms.xla.fingerprints import fingerprint
from jtransforms.xla.placement import gathered, has_many_places
from jtransforms.xla.sealing import HALF_PRODUCTS, Place, sealed, traced
from jtransforms.xla.tracing import is_claimed, is_jit_disabled, is_tracing, x64, x64_mode

#: Each compiled kernel holds about a megabyte and several memory maps.
MOST_KERNELS = 2048
#: The same bound, for the loops and branches that run outside `jit`.
_MOST_PROGRAMS = 64

#: Below this many bytes, a copy is cheaper than compiling a second kernel that donates.
DONATION_BYTES = 2**15

#: Inlines a kernel while tracing, which `True` stopped meaning once JAX gained `Inline`.
_INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def precision(stored: Any = None) -> Any:
    """Return full precision, as PyTorch uses, unless the user chose one in JAX's configuration.

    For operands that were widened from the 16-bit type `stored`, return the mark of a half product.
    """
    if stored in HALF_PRODUCTS:
        return HALF_PRODUCTS[stored]
    chosen = jax.config.values["jax_default_matmul_precision"]
    return jax.lax.Precision.HIGHEST if chosen is None else None


class _Ledger:
    """Counts each jitted function's traces, the least recently traced function first."""

    def __init__(self) -> None:
        self._counts: dict[weakref.ref[Any], int] = {}
        self._total = 0
        self._lock = threading.Lock()

    def add(self, traced: weakref.ref[Any]) -> list[weakref.ref[Any]]:
        """Note one trace, and return the functions that must forget theirs."""
        with self._lock:
            self._counts[traced] = self._counts.pop(traced, 0) + 1
            self._total += 1
            evicted = []
            while self._total > MOST_KERNELS:
                evicted.append(next(iter(self._counts)))
                self._total -= self._counts.pop(evicted[-1])
            return evicted


_ledger = _Ledger()


def _jit(function: Callable[..., Any], *, is_bounded: bool, **options: Any) -> Any:
    """Like `jax.jit` in our own mode. If bounded, it forgets its compilations after many newer ones."""

    @functools.wraps(function)
    def in_our_mode(*operands: Any) -> Any:
        is_bypassed = is_jit_disabled()  # JAX has then called this as plain Python
        with x64():
            if is_bypassed:
                return cast(Any, reference())(*operands)
            for evicted in _ledger.add(reference) if is_bounded else ():
                if (kernel := evicted()) is not None:
                    kernel.clear_cache()
            return function(*operands)

    jitted = jax.jit(in_our_mode, **options)
    reference = weakref.ref(jitted)
    return jitted


class _Untraced(Exception):
    """A function that donates has not been traced for these operands."""


def _type_of(x: Any) -> Any:
    return (x.shape, x.dtype) if hasattr(x, "shape") else type(x)


class Compiled:
    """A pure function of arrays, which runs as an XLA program or joins the running trace.

    Args:
        function: Takes arrays and Python numbers by position.
        compiler_options: More of XLA's options, for when it runs alone.
        is_kernel: Whether its compilations count towards `MOST_KERNELS`.
        donated: The places of the operands whose buffers it reuses. Call such a function by `into`.
        device: Where a function that is no kernel runs. By default, where most of its operands are.
        **options: For `jax.jit`, when it runs alone.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        compiler_options: Mapping[str, Any] = {},
        is_kernel: bool = True,
        donated: tuple[int, ...] = (),
        device: Any = None,
        **options: Any,
    ) -> None:
        self._function = function
        self._jit = functools.partial(_jit, is_bounded=is_kernel)
        self._donated = donated
        self._is_kernel = is_kernel
        self._device = device
        self._options = {"compiler_options": cpu.OPTIONS | dict(compiler_options), **options}
        #: The jitted functions that donate and have run, by their operands' shapes and types.
        self._donors: dict[Any, list[Any]] = {}

    @functools.cached_property
    def _alone(self) -> Any:
        return self._jit(sealed(self._function, Place.PROGRAM), **self._options)

    @functools.cached_property
    def _inlined(self) -> Any:
        return self._jit(self._function, inline=_INLINE)

    @functools.cached_property
    def _guest(self) -> Any:
        return self._jit(sealed(self._function))

    def __call__(self, *operands: Any) -> Any:
        # `with x64()` would add a tenth to an eager operator's time.
        mode = x64_mode.swap_local(True)
        try:
            if not is_tracing():
                return self._alone(*(operands if self._is_kernel else self._together(operands)))
            return (self._inlined if is_claimed() else self._guest)(*operands)
        finally:
            x64_mode.set_local(mode)

    def eager(self) -> Callable[..., Any]:
        """Return what a call of a kernel runs outside all traces. Call that in 64-bit mode."""
        return cast(Callable[..., Any], self._alone)

    def _together(self, operands: Sequence[Any]) -> Sequence[Any]:
        return gathered(operands, self._device) if has_many_places() else operands

    def into(self, results: list[Any], operands: Sequence[Any]) -> None:
        """Run alone, and append the result with no Python in between, where an interrupt could land.

        JAX's own Python runs after a first call, which is therefore rehearsed on copies, and under its
        checks for NaNs, where nothing is donated.
        """
        if not self._donated or jax.debug_nans.value or jax.debug_infs.value:
            return results.append(self(*operands))
        shapes = tuple(map(_type_of, operands)) if self._is_kernel else ()
        operands = operands if self._is_kernel else self._together(operands)
        with x64():
            for donor in self._donors.get(shapes, ()):
                with contextlib.suppress(_Untraced):
                    return results.extend(itertools.starmap(donor, [operands]))
            # A call that raises leaves JAX on its Python path for good, so this takes a new function.
            function, is_new = sealed(self._function, Place.PROGRAM), True

            @functools.wraps(function)
            def once(*arrays: Any) -> Any:
                if not is_new:
                    raise _Untraced
                return function(*arrays)

            donor = self._jit(once, donate_argnums=self._donated, **self._options)
            copies = [jnp.copy(x) if i in self._donated else x for i, x in enumerate(operands)]
            donor(*copies)
            is_new, self._donors[shapes] = False, [donor, *self._donors.get(shapes, ())[:3]]
            results.extend(itertools.starmap(donor, [operands]))


def compiled_call(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Any, tuple[Any, ...], Any]:
    """Trace a function of pytrees of arrays, which may close over any arrays.

    Return a kernel, its operands, and the structure of the result that it gives flat.
    """
    with x64():
        closed, structure = traced(function, *arguments)
    operands = (*closed.consts, *jax.tree.leaves(arguments))
    bare = steps.without_constants(closed.jaxpr)

    def evaluate(*given: Any) -> Any:
        return jax.core.eval_jaxpr(bare, (), *given)

    def kernel(*given: Any) -> Any:
        if is_claimed():
            with x64():
                return evaluate(*given)
        made = Compiled(evaluate, is_kernel=False)
        return (made if is_tracing() else _reused(fingerprint(bare, with_rules=False), made))(
            *given
        )

    return kernel, operands, structure


_programs: dict[Hashable, Compiled] = {}


def _reused(key: Hashable, made: Compiled) -> Compiled:
    found = _programs[key] = _programs.pop(key, made)
    for oldest in list(_programs)[:-_MOST_PROGRAMS]:
        _programs.pop(oldest, None)
    return found


@functools.lru_cache(maxsize=MOST_KERNELS)
def _compiled_step(primitive: Any, params: tuple[tuple[str, Any], ...]) -> Compiled:
    return Compiled(lambda *xs: primitive.bind(*xs, **primitive.get_bind_params(dict(params))))


def run_stepwise(closed: Any, *arguments: Any) -> list[Any]:
    """Run a jaxpr as one kernel a step, which compiles nothing if its steps have run before."""

    def compute(step: steps.Step, read: Callable[[steps.Node], Any]) -> Sequence[Any]:
        primitive = step.eqn.primitive
        with step.eqn.ctx.manager:
            results = _compiled_step(primitive, tuple(step.eqn.params.items()))(
                *map(read, step.operands)
            )
        return results if primitive.multiple_results else [results]

    if has_many_places():
        count, given = len(closed.consts), gathered([*closed.consts, *arguments])
        closed, arguments = ClosedJaxpr(closed.jaxpr, given[:count]), tuple(given[count:])
    return steps.run(*steps.flatten(closed, lambda eqn: None), arguments, compute)
