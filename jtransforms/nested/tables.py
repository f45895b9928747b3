"""Integer tables that describe ragged rows: computed on the host if possible, and else traced.

A formula is written once, against `xp`, which is NumPy or `jax.numpy`. On the host it compiles
nothing. A traced table remembers its formula, so that its contents can be recovered from those of
the compiled program's inputs.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.primitive import Primitive, is_concrete
from jtransforms.tensors import convert, facts

#: `formula(xp, *tables, *sizes)` gives one integer or Boolean array.
Formula = Callable[..., Any]
Table = np.ndarray[Any, Any]


def _evaluate(*tables: Any, formula: Formula, sizes: tuple[Any, ...]) -> Any:
    result = formula(jnp, *tables, *sizes)
    return result if result.dtype == bool else result.astype(dtypes.int64.dtype)


# No rule could know an arbitrary formula, so JAX batches it.
_table_p = Primitive("nested_table", _evaluate, differentiable=False)


class _Derivation(NamedTuple):
    formula: Formula
    tables: tuple[Value, ...]
    sizes: tuple[Any, ...]
    #: Removes the entry when its tracer is collected.
    reference: weakref.ref[Any]


_derivations: dict[int, _Derivation] = {}


def constant(entries: Any) -> Value:
    """Return a table with the given contents."""
    array = np.asarray(entries)
    return convert.from_host(array, None if array.dtype == bool else dtypes.int64)


def derive(formula: Formula, *tables: Value, sizes: tuple[Any, ...] = ()) -> Value:
    """Apply a formula to tables and static sizes."""
    if all(map(is_concrete, tables)):
        return constant(formula(np, *map(np.asarray, tables), *sizes))
    result = _table_p(*tables, formula=formula, sizes=sizes)
    key = id(result)
    if isinstance(result, Tracer) and not any(result is table for table in tables):
        reference = weakref.ref(result, lambda _: _derivations.pop(key, None))
        _derivations[key] = _Derivation(formula, tables, sizes, reference)
    return result


def _replay(table: Value, roots: list[Value]) -> Callable[[tuple[Table, ...]], Table]:
    """Return a table's contents as a function of those of `roots`, which it adds to."""
    derivation = _derivations.get(id(table))
    if derivation is None:
        position = len(roots)
        roots.append(table)
        return lambda contents: contents[position]
    formula, sizes = derivation.formula, derivation.sizes
    steps = [_replay(source, roots) for source in derivation.tables]
    return lambda contents: formula(np, *(step(contents) for step in steps), *sizes)


def try_fact(summary: Callable[..., Hashable], *tables: Value) -> Any:
    """Return `summary` of the tables' contents, or `None`. `jit` is then guarded on the answer."""
    roots: list[Value] = []
    steps = [_replay(table, roots) for table in tables]
    return facts.observe(lambda *contents: summary(*(step(contents) for step in steps)), *roots)


def fact(action: str, summary: Callable[..., Hashable], *tables: Value) -> Any:
    """Like `try_fact`. Where the tables were computed inside `jit`, that guards on all their contents."""
    found = try_fact(summary, *tables)
    if found is not None:
        return found
    action = f"{action} needs the lengths of a nested tensor, and so"
    way_out = (
        "Pass the nested tensor to jt.jit as an argument, or give to_padded_tensor an output_size."
    )
    return summary(*(checks.to_host(table, action, way_out) for table in tables))


def contents(action: str, table: Value) -> Table:
    """Return a vector's entries. See `fact`."""
    return np.array(fact(action, lambda entries: tuple(entries.tolist()), table), np.int64)


def _first_true(xp: Any, *tables: Any) -> Any:
    *arrays, test = tables
    is_bad = test(xp, *arrays)
    return xp.where(is_bad, xp.arange(is_bad.shape[0]), -1)


def check_components(test: Formula, *tables: Value, error: type[Exception], message: str) -> None:
    """Raise, now or when the program runs, if `test` holds for a component. `{}` names it."""
    culprits = derive(_first_true, *tables, sizes=(test,))
    checks.check(culprits, lambda position: position >= 0, error, message)
