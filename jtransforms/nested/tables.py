"""Integer tables that describe ragged rows: computed on the host if possible, and else traced.

A formula is written once, against `xp`, which is NumPy or `jax.numpy`. On the host it compiles
nothing. The contents of a traced table are recovered from those of the compiled program's inputs,
by its recipe.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import checks, provenance
from jtransforms.core.primitive import Primitive, is_concrete
from jtransforms.tensors import convert, facts
from jtransforms.xla.host import Deferred

#: `formula(xp, *tables, *sizes)` gives one integer or Boolean array.
Formula = Callable[..., Any]
Table = np.ndarray[Any, Any]


def _evaluate(xp: Any, *tables: Any, formula: Formula, sizes: tuple[Any, ...]) -> Any:
    result = formula(xp, *tables, *sizes)
    return result if result.dtype == bool else result.astype(dtypes.int64.dtype)


# No rule could know an arbitrary formula, so JAX batches it.
_table_p = Primitive("nested_table", functools.partial(_evaluate, jnp), differentiable=False)
_table_p.on_host = functools.partial(_evaluate, np)


def constant(entries: Any) -> Value:
    """Return a table with the given contents."""
    array = np.asarray(entries)
    return convert.from_host(array, None if array.dtype == bool else dtypes.int64)


def derive(formula: Formula, *tables: Value, sizes: tuple[Any, ...] = ()) -> Value:
    """Apply a formula to tables and static sizes."""
    if all(map(is_concrete, tables)):
        return constant(formula(np, *map(np.asarray, tables), *sizes))
    return _table_p(*tables, formula=formula, sizes=sizes)


def _replay(table: Value, roots: list[Value]) -> Callable[[tuple[Table, ...]], Table]:
    """Return a table's contents as a function of those of `roots`, which it adds to."""
    if isinstance(table, int):
        return lambda contents: np.asarray(table)
    kernel, operands = provenance.recipe_of(table) or (None, ())
    if not isinstance(kernel, Deferred):
        position = len(roots)
        roots.append(table)
        return lambda contents: contents[position]
    steps = [_replay(operand, roots) for operand in operands]
    return lambda contents: kernel.on_host(*(step(contents) for step in steps))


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
