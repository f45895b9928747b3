"""Generators, and how a draw gets its key under the running transforms.

A generator's state is an ordinary tensor, so `jit` captures and updates it like any other. It
holds four 32-bit words: the seed, then the key that the next draw splits.
"""

from __future__ import annotations

import operator
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.atomic import lock
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.batching import VmapLevel, is_batched
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import primitive
from jtransforms.core.state import state
from jtransforms.dispatch.apply import copied
from jtransforms.tensors import access, devices, writing
from jtransforms.tensors.convert import from_host, to_tensor
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.placement import freed
from jtransforms.xla.tracing import EAGER, is_tracing, trace_state

#: What PyTorch seeds a new generator with.
_NEW_SEED = 67280421310721

#: Called before each draw from the default generator, and after each time that it is seeded or set.
BEFORE_DRAW: list[Callable[[], None]] = []
AFTER_SEEDING: list[Callable[[], None]] = []


def typed_key(words: jax.Array) -> jax.Array:
    """Inside a kernel, turn two words into a key, whatever JAX's default kind of key is."""
    key: jax.Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key


@primitive("next_key", differentiable=False)
def next_key_p(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives a draw's key, and the generator's next state."""
    kept, given = jax.random.key_data(jax.random.split(typed_key(words[2:])))
    return given, jnp.concatenate([words[:2], kept])


@primitive("example_key", differentiable=False)
def example_key_p(key: jax.Array, index: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(typed_key(key), index))


def seeded(seed: int) -> jax.Array:
    """Return the state that a seed stands for."""
    return from_host(np.array(divmod(seed % 2**64, 2**32) * 2, np.uint32))


def _new_state(seed: int) -> Tensor:
    words = wrap(seeded(seed))
    words._storage.is_entropy = True
    return words


class Generator:
    """A stream of random numbers. Its draws differ from those that PyTorch makes for a seed."""

    _is_seeded = False

    def __init__(self, device: Any = "cpu") -> None:
        #: Draws do not depend on it: one generator serves tensors on any device.
        self.device = devices.device(device)
        self._words: Tensor | None = _new_state(_NEW_SEED)

    @property
    def _state(self) -> Tensor:
        assert self._words is not None
        return self._words

    def _check_writable(self, name: str) -> None:
        if trace_state() not in (EAGER, access.locate(self._state).trace):
            raise RuntimeError(
                f"{name}: cannot use a random generator that was made outside this JAX transform "
                "(jax.jit, jax.grad, lax.scan, ...): every call would repeat the numbers drawn while "
                "tracing. Use jt.jit, draw outside and pass the result in, or pass in "
                "jt.get_rng_state() and draw with generator=jt.Generator().set_state(state)."
            )

    def _replace(self, name: str, words: Value) -> Self:
        with lock:
            self._check_writable(name)
            writing.write(self._state, words, name)
            self._is_seeded = True
            for note in AFTER_SEEDING if self is default_generator else ():
                note()
        return self

    @api_boundary
    def manual_seed(self, seed: int) -> Self:
        """Restart the stream from a 64-bit seed, and return the generator."""
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: the seed must fit in 64 bits, got {seed}")
        return self._replace("manual_seed", seeded(seed))

    @api_boundary
    def seed(self) -> int:
        """Restart the stream from a seed that the operating system picks, and return that seed."""
        if is_tracing():
            raise RuntimeError("seed: a compiled function would reuse one seed. Call it outside.")
        chosen = secrets.randbits(64)
        self.manual_seed(chosen)
        return chosen

    @api_boundary
    def initial_seed(self) -> int:
        """Return the seed that the stream started from."""
        words = checks.to_host(access.read(self._state), "initial_seed", "Call it outside.")
        return int(words[0]) << 32 | int(words[1])

    def get_state(self) -> Tensor:
        """Return a copy of the state: four `uint32` words."""
        with lock:
            return copied(self._state)

    @api_boundary
    def set_state(self, new_state: Tensor) -> Self:
        """Continue from a state that `get_state` gave, and return the generator."""
        new_state = to_tensor(new_state)
        if new_state.dtype is not dtypes.uint32 or new_state.shape != (4,):
            raise (RuntimeError if new_state.dtype is dtypes.uint32 else TypeError)(
                "set_state: expected a state from get_state, which is uint32 of shape (4,); got "
                f"{new_state.dtype} of shape {tuple(new_state.shape)}"
            )
        words = access.read(new_state)
        if is_batched(words):
            raise RuntimeError(
                "set_state: the examples of a vmap share a generator, so its state cannot differ "
                "between them. Use vmap(..., randomness='different')."
            )
        return self._replace("set_state", words)

    def clone_state(self) -> Generator:
        """Return a new generator that continues from this one's state."""
        return Generator(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (str(self.device),), self.get_state().numpy()

    def __setstate__(self, words: Any) -> None:
        self.set_state(words)


class _DefaultGenerator(Generator):
    """Makes its state on first use, because an array would start a JAX backend at import."""

    def __init__(self) -> None:
        self.device = devices.device("cpu")
        self._words = None

    @property
    def _state(self) -> Tensor:
        with lock:
            if self._words is None:
                with jax.core.eval_context():
                    words = _new_state(secrets.randbits(64))
                # It counts as older than any transform that happens to be running.
                words._storage.born, words._storage.region = 0, None
                self._words = words
            return self._words


#: Serves every draw that names no generator. Until it is seeded, each process draws differently.
default_generator: Generator = _DefaultGenerator()


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Give the default generator a seed that the operating system picks, and return that seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """Return the default generator's seed."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """Return a copy of the default generator's state."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restore the default generator to a state from `get_rng_state`."""
    default_generator.set_state(new_state)


@contextmanager
def next_key(name: str, generator: Generator | None) -> Iterator[Value]:
    """Give the key for one draw. The generator moves on only if the block succeeds.

    The key is batched at each `vmap` whose randomness is "different". The state never is.
    """
    if state.region is not None and state.region.is_symbolic:
        yield state.region.keys.pop(0)
        return
    if generator is None:
        generator = default_generator
    elif not isinstance(generator, Generator):
        kind = f"{type(generator).__module__}.{type(generator).__name__}"
        raise TypeError(f"{name}: generator must be a jtransforms.Generator, got {kind}")
    maps = [level for level in state.levels if isinstance(level, VmapLevel)]
    if any(level.randomness == "error" for level in maps):
        raise RuntimeError(
            f"vmap: called random operation {name} while in randomness error mode. Pass "
            "randomness='different' for a draw for each example or randomness='same' for one that "
            "they share, or draw outside vmap."
        )
    with lock:
        generator._check_writable(name)
        for prepare in BEFORE_DRAW if generator is default_generator else ():
            prepare()
        words = access.read(generator._state)
        key, successor = next_key_p(freed(words) if access.is_eager(words) else words)
        for level in maps:
            if level.randomness == "different":
                key = example_key_p(key, level.example_indices())
        yield key
        writing.write(generator._state, successor, name, is_new=True)
