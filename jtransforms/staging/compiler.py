"""Finds, traces or does without a program for each call of one function, and learns from the misses."""

from __future__ import annotations

import collections
import operator
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jtransforms.base import atomic
from jtransforms.core import frames
from jtransforms.core.errors import Uncompilable, warn
from jtransforms.core.state import restore, snapshot, state
from jtransforms.dispatch.shortcuts import Shortcuts
from jtransforms.staging import calls, direct, heap, objects
from jtransforms.staging.assumptions import Passes
from jtransforms.staging.calls import Learnt, Plan
from jtransforms.staging.encoding import Arguments, Habits
from jtransforms.staging.forms import Container, Form
from jtransforms.staging.heap import Heap
from jtransforms.staging.inputs import Answer, Inputs
from jtransforms.staging.mirroring import mirrored
from jtransforms.staging.objects import ABSENT
from jtransforms.staging.program import Missed, Program
from jtransforms.staging.uncompiled import run_uncompiled
from jtransforms.tensors import symbols
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.tracing import is_tracing

#: After this many programs that did not settle, calls that fit none run uncompiled.
MOST_VARIANTS = 8
#: So many calls in a row that fit a program show that the function has settled.
_SETTLED = 32
_MOST_SCOPES, _MOST_CASES, _MOST_PROGRAMS, _LONGEST_WAIT = 64, 256, 16, 256
#: A function that has been compiled for so many shapes gets a warning.
_STORM = 10
_TOO_MANY = f"it has been compiled for {MOST_VARIANTS} variants, and now "
_FEWER = "Keep what changes in a tensor, and use jt.where, jt.cond or jt.while_loop for what depends on it."


@dataclass
class _Case:
    """The programs for one form of the arguments, with one set of shapes and enclosing transforms."""

    programs: list[Program] = field(default_factory=list)
    traces: int = 0
    #: The calls in a row that have fitted a program, less than zero for those that have not.
    streak: int = 0
    failures: int = 0
    #: How many more misses run uncompiled, before a trace is tried again.
    wait: int = 0


@dataclass
class _Scope:
    """What is known about the calls that pass the same objects."""

    plan: Plan
    cases: dict[Hashable, _Case] = field(default_factory=dict)
    #: The positions of the arguments' host values that have been seen to change.
    varying: set[int] = field(default_factory=set)
    #: The slots that have been given another container or object.
    replaced: set[Any] = field(default_factory=set)
    caution: int = 0
    is_reused: bool = False
    #: Whether a program does more than give results. Such calls take turns, or one could undo another.
    has_effects: bool = False


class _Request(NamedTuple):
    """One call, taken apart."""

    given: Arguments
    form: Form
    inputs: Inputs
    scope: _Scope
    key: Hashable
    #: How many of the host values belong to the arguments, and not to promoted slots.
    own: int


class _Memory(NamedTuple):
    """What the last trace was given. It holds no tensor of the arguments."""

    scope: _Scope
    heap: Heap
    form: Form
    hosts: list[Hashable]
    sizes: dict[tuple[int, int], int]


class _Failure(NamedTuple):
    """A call that must run uncompiled, and what ended its trace, if there was one."""

    case: _Case
    error: BaseException | None


def _symbol_choices(request: _Request) -> list[set[int]]:
    """Return the positions of the hosts that become symbols, and then ever fewer of them."""
    hosts = request.given.hosts
    wanted = {*request.given.lazy, *range(request.own, len(hosts))}
    wanted |= request.scope.varying & set(range(request.own))
    hiding = {position for position in wanted if objects.hides_state(hosts[position])}
    left_out: tuple[Any, ...] = ((), str, symbols.SCALARS, object)
    return [{i for i in wanted if not isinstance(hosts[i], kinds)} | hiding for kinds in left_out]


def _newest(table: dict[Any, Any], key: Hashable, most: int, make: Callable[[], Any]) -> Any:
    if key not in table:
        table[key] = make()
        for oldest in list(table)[:-most]:
            table.pop(oldest, None)
    return table[key]


def _sizes(things: list[Any]) -> dict[tuple[int, int], int]:
    """An id may come again for another list, but hardly with the same first entry too."""
    found = (x for x in things if type(x) in objects.CONTAINERS)
    return {(id(x), id(next(iter(x), None))): len(x) for x in found}


def _host_key(host: Any) -> Hashable:
    return symbols.exact_key(host) if isinstance(host, (*symbols.SCALARS, np.ndarray)) else None


class Compiler:
    """Stands behind one compiled function."""

    def __init__(self, name: str, func: Callable[..., Any], checks: bool, is_strict: bool) -> None:
        self.name, self.func, self.checks, self.is_strict = name, func, checks, is_strict
        self.shortcuts, self.habits = Shortcuts(), Habits()
        #: Why each of the latest traces and uncompiled calls came about, with a count of repeats.
        self.log: collections.deque[list[Any]] = collections.deque(maxlen=100)
        self._scopes: dict[Hashable, _Scope] = {}
        self._last: _Memory | None = None
        self._grown: set[int] = set()
        #: How many forms were compiled for, less those that came again.
        self._forms_unused = 0
        self._shapes, self._has_warned = 0, False
        #: The hash of each form that has been seen, and whether it was compiled for.
        self._forms: dict[int, bool] = {}
        self._recent: collections.deque[Any] = collections.deque(maxlen=4)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = Arguments(self.habits)
        form = given.call(args, kwargs)
        if given.lineages and any(x.is_hooked for view in given.lineages for x in view.ancestry()):
            return run_uncompiled(self.func, self.habits, args, kwargs)
        tried: dict[Program, int] = {}
        scope = self._scopes.get(tuple(map(id, given.roots)))
        if scope is not None and not (scope.plan.slots or scope.has_effects):
            result = self._run(self._request(given, form, scope), tried, is_locked=False)
            if result is not NotImplemented:
                if not (given.roots or given.lazy) and len(tried) == 1:
                    direct.remember(self.shortcuts, args, kwargs, next(iter(tried)))
                return result
            given = None  # type: ignore[assignment]
        outcome = atomic.within(heap.lock, self._decide, args, kwargs, tried, given, form)
        if type(outcome) is not _Failure:
            return outcome
        case, error = outcome
        if isinstance(error, Uncompilable):
            self._give_up(case, error)
        result = run_uncompiled(self.func, self.habits, args, kwargs)
        if isinstance(error, Exception):  # so that was the trace's error, and not the function's
            self._give_up(case, _as_refusal(error))
        elif isinstance(error, (KeyboardInterrupt, SystemExit)):  # so a signal's handler raised it
            raise error
        return result

    def _request(self, given: Arguments, form: Form, scope: _Scope | None = None) -> _Request:
        own, make = len(given.hosts), lambda: _Scope(Plan(self.habits))
        scope = scope or _newest(self._scopes, tuple(map(id, given.roots)), _MOST_SCOPES, make)
        if scope.plan.slots:
            held = [given.tree(slot.holder.get(slot.key)) for slot in scope.plan.slots.values()]
            form = Container(tuple, None, (*form.children, *held))
        inputs = Inputs(list(given.storages), given.values)
        key = form, inputs.key(), state.region is None or state.region.checks
        return _Request(given, form, inputs, scope, key, own)

    def _encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Request:
        given = Arguments(self.habits)
        return self._request(given, given.call(args, kwargs))

    def _run(self, request: _Request, tried: dict[Program, int], is_locked: bool = True) -> Any:
        """Return the result of a known program, if one fits. `tried` gets the guard that each one failed."""
        case = request.scope.cases.get(request.key)
        if case is None or (
            case.streak < -_SETTLED
            and case.wait > 0
            and case.programs[:1]
            and case.programs[0].answers
        ):
            return NotImplemented  # a run that most likely fails a guard is not worth its time
        for program in tuple(case.programs):
            if request.scope.has_effects and not is_locked:  # another thread has just traced
                return NotImplemented
            if program.escaped or (tried and not all(_may_fit(program, *x) for x in tried.items())):
                continue
            if (bound := program.bind(request.inputs, request.given)) is None:
                continue
            tried[program] = -1
            try:
                result = calls.call(program, bound)
            except Missed as miss:
                bound.abandon()
                (tried[program],) = miss.args
                # The run took the donated arrays, and gave others back.
                request = request._replace(
                    inputs=Inputs(request.inputs.storages, request.inputs.values)
                )
                continue
            self._note_hit(request.scope, case, program)
            return result
        case.streak = min(case.streak, 0) - 1
        return NotImplemented

    def _note_hit(self, scope: _Scope, case: _Case, program: Program) -> None:
        case.streak = max(case.streak, 0) + 1
        if case.streak == 2:
            scope.is_reused, self._forms_unused = True, max(self._forms_unused - 1, 0)
        if case.streak == _SETTLED:
            case.traces = case.failures = case.wait = 0
        if program is not case.programs[0]:
            _put_first(case, program)

    def _decide(
        self, args: Any, kwargs: Any, tried: dict[Program, int], given: Any, form: Form
    ) -> Any:
        """Return the call's result, or a `_Failure` if it must run uncompiled."""
        try:
            request = self._encode(args, kwargs) if given is None else self._request(given, form)
        except Exception as error:  # a promoted slot may hold anything, such as an escaped tensor
            return self._failure(_Case(), error)
        if (result := self._run(request, tried)) is not NotImplemented:
            return result
        case = _newest(request.scope.cases, request.key, _MOST_CASES, _Case)
        if any(at == len(program.answers) for program, at in tried.items()):
            return _Failure(
                case, None
            )  # an index is out of range: the function raises in its place
        if case.wait > 0:
            case.wait -= 1
            self._note("Ran uncompiled again.")
            return _Failure(case, None)
        reason = self._why(request, case, tried)
        self._learn(request, tried)
        request, case, program = self._trace(args, kwargs, reason)
        if not isinstance(program, Program):
            return self._failure(case, program)
        self._note(f"Traced, because {reason}.")
        if (bound := program.bind(request.inputs, request.given)) is None:
            return _Failure(case, None)
        try:
            result = calls.call(program, bound)
        except (
            Missed
        ):  # an index is out of range, or a comparison is so close that rounding decides it
            bound.abandon()
            return _Failure(case, None)
        case.streak = 1 if case.traces < MOST_VARIANTS else case.streak
        return result

    def _failure(self, case: _Case, error: BaseException) -> _Failure:
        if self.is_strict and not isinstance(error, Uncompilable):
            raise error
        if self.is_strict:
            raise RuntimeError(f"{self.name} cannot be compiled, because {error}") from None
        return _Failure(case, error)

    def _give_up(self, case: _Case, refusal: Uncompilable) -> None:
        """Put off the next trace, ever longer: the cause may have been one path, or a first use."""
        case.wait, case.failures = min(2**case.failures - 1, _LONGEST_WAIT), case.failures + 1
        self._note(f"Ran uncompiled, because {refusal}")
        if not self._has_warned and not is_tracing():
            warn(f"{self.name} runs uncompiled, because {refusal}")
            self._has_warned = True

    def _trace(
        self, args: Any, kwargs: Any, reason: str
    ) -> tuple[_Request, _Case, Program | BaseException]:
        """Trace until nothing more is learnt. If a symbol may have caused an error, use fewer."""
        caution, before = None, snapshot()
        while True:
            request = self._encode(args, kwargs)
            given, scope = request.given, request.scope
            case = _newest(scope.cases, request.key, _MOST_CASES, _Case)
            if self._has_too_many(request, case):
                return request, case, Uncompilable(_TOO_MANY + reason, _FEWER, "")
            caution, choices = (
                scope.caution if caution is None else caution,
                _symbol_choices(request),
            )
            plan = replace(
                scope.plan, symbolic=choices[caution], walks_all=caution == len(choices) - 1
            )
            form, promoted = mirrored(request.form, given), len(plan.slots)
            try:
                program = calls.trace(
                    self.name, self.func, form, given, request.inputs, self.checks, plan
                )
            except Learnt:
                restore(before)
                if len(plan.slots) > promoted:
                    scope.cases.clear()
            except (Exception, Uncompilable) as error:
                restore(before)
                caution = next((i for i, x in enumerate(choices) if x < set(plan.symbolic)), None)
                if caution is None or type(error) is Uncompilable:
                    return request, case, error
            except (KeyboardInterrupt, SystemExit) as error:
                if not frames.is_deliberate(error):
                    raise
                restore(before)
                return request, case, error
            else:
                scope.caution = caution
                self._keep(request, case, program)
                return request, case, program

    def _has_too_many(self, request: _Request, case: _Case) -> bool:
        if hash(request.form) not in self._forms and self._forms_unused >= MOST_VARIANTS:
            _newest(self._forms, hash(request.form), 4 * _MOST_CASES, bool)
            return True  # it is compiled if it comes again
        # After a long wait, one more is tried, since the state may have settled.
        return case.traces >= MOST_VARIANTS and case.failures < case.traces - 2

    def _keep(self, request: _Request, case: _Case, program: Program) -> None:
        given, scope = request.given, request.scope
        hosts = list(map(_host_key, given.hosts[: request.own]))
        self._last = _Memory(
            scope, program.notes.heap, request.form.children[:2], hosts, _sizes(given.objects)
        )
        if not program.is_reusable:
            return
        program.executable.share_with(self._recent)
        self._recent.append(program.executable)
        case.traces += 1
        scope.has_effects |= not program.notes.only_results
        is_new = not _newest(self._forms, hash(request.form), 4 * _MOST_CASES, bool)
        self._forms[hash(request.form)] = True
        self._forms_unused += is_new
        self._shapes += not case.programs and not is_new
        _put_first(case, program)
        if self._shapes == _STORM:
            self._shapes += 1
            warn(
                f"{self.name} has been compiled for {_STORM} shapes. Pad its inputs to a few sizes."
            )

    def _why(self, request: _Request, case: _Case, tried: dict[Program, int]) -> str:
        last = self._last
        found = [
            f"the contents that {x.answers[at].place} looks at changed" for x, at in tried.items()
        ]
        found += [x.misfit(request.inputs, request.given) for x in case.programs[:1]]
        if last is not None and hash(request.form) in self._forms:
            found.append("a shape, a dtype, a mode or an enclosing transform is new")
        elif last is not None:
            found.append(
                "the structure of the arguments or of its state, or an object among them, is new"
            )
        return next(filter(None, found), "this is the first call")

    def _learn(self, request: _Request, tried: dict[Program, int]) -> None:
        """Compare a call with the last trace, and make inputs of what differs."""
        given, scope, last = request.given, request.scope, self._last
        for program, at in tried.items():
            if program.answers[at].is_inexact:
                scope.plan.hopeless.add(program.answers[at].place)
                scope.cases[request.key].programs.remove(program)
        if last is None:
            return
        if (bridge := objects.bridge()) is not None:
            list(map(bridge.prepare, last.heap.reached.values()))
        for (identity, first), size in _sizes(given.objects).items():
            if size > last.sizes.get((identity, first), last.sizes.get((identity, id(None)), size)):
                self._note_growth(next(x for x in given.objects if id(x) == identity))
        if last.scope is not scope:
            if not last.scope.is_reused:
                self._open_newcomers(given.roots, last.heap)
            return
        if last.form == request.form.children[:2]:
            now = map(_host_key, given.hosts)
            scope.varying.update(
                i for i, differs in enumerate(map(operator.ne, last.hosts, now)) if differs
            )
        self._promote(scope, last.heap)

    def _note_growth(self, container: Any) -> None:
        # A dict that grows once is more often filled for good, as an optimizer's state is.
        if type(container) in (list, collections.deque) or id(container) in self._grown:
            self.habits.lazy[id(container)] = container
        self._grown.add(id(container))

    def _open_newcomers(self, things: list[Any], old: Heap) -> None:
        """Objects that have taken the place of others are data, and so are the new ones inside them."""
        new = Heap(known=old.reached.keys(), is_lazy=objects.is_large)
        for thing in things:
            if not callable(thing):
                new.follow(thing, "")
        self.habits.opened.update(type(x) for x in new.reached.values() if not callable(x))

    def _promote(self, scope: _Scope, old: Heap) -> None:
        slots, count, bridge = scope.plan.slots, len(scope.plan.slots), objects.bridge()
        for seen in old.seen:
            is_own = seen.owner is seen.holder.target and type(seen.owner) in objects.CONTAINERS
            if is_own and len(seen.owner) != len(seen.before):
                self._note_growth(seen.owner)
        self.habits.lazy.update((id(array), array) for array, _, _ in old.changed_arrays())
        if rebound := old.rebound_tensors():  # as by an assignment to `.data`
            found = (
                x.slot(key)
                for x in old.seen
                for key, value in x.before.items()
                if id(value) in rebound
            )
            slots.update((slot.identity, slot) for slot in found)
        for slot, before, now in old.changed_slots():
            is_entry = before is ABSENT and (
                type(slot.key) is not str or type(slot.holder) is objects.Items
            )
            is_switch = all(x is None or x is ABSENT or type(x) is bool for x in (before, now))
            if not (
                is_entry or is_switch or callable(now) or id(slot.holder.target) in self.habits.lazy
            ):
                # One new container, as from loading a checkpoint, is not worth a walk in every call.
                is_container = type(now) is not Tensor and bool(objects.holders_of(now))
                is_container = is_container and not (bridge and bridge.is_tensor(now))
                if is_container and slot.identity not in scope.replaced | old.written:
                    scope.replaced.add(slot.identity)
                    continue
                slots[slot.identity] = slot
                if type(now) is not Tensor and not scope.is_reused:
                    self._open_newcomers([now], old)
        if len(slots) > count:
            scope.cases.clear()

    def _note(self, line: str) -> None:
        if self.log and self.log[-1][0] == line:
            self.log[-1][1] += 1
        else:
            self.log.append([line, 1])

    def explain(self) -> str:
        """Return a line for each time that the function was traced or ran uncompiled, with the reason."""
        return "\n".join(line + f" ({count} times)" * (count > 1) for line, count in self.log)


def _as_refusal(error: Exception) -> Uncompilable:
    """Describe an error that only the trace had."""
    entries = traceback.walk_tb(error.__traceback__)
    lines = [
        f"{f.f_code.co_filename}:{n}" for f, n in entries if frames.owner(f) not in frames.LIBRARIES
    ]
    return Uncompilable(f"its trace raised {type(error).__name__}", str(error), "".join(lines[-1:]))


def _may_fit(program: Program, missed: Program, at: int) -> bool:
    """Return false for a path that a run has ruled out, by the guards that it passed and failed."""
    if program is missed or at == len(missed.answers):
        return False
    known: list[Answer] = missed.answers
    return program.answers[:at] == known[:at] and program.answers[at : at + 1] != known[at : at + 1]


def _put_first(case: _Case, program: Program) -> None:
    others = [x for x in case.programs if x is not program][: _MOST_PROGRAMS - 1]
    # One that was traced for a bad index must not take the good calls.
    case.programs = sorted(
        [program, *others], key=lambda x: -sum(type(a) is Passes for a in x.assumptions)
    )
