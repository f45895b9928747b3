"""`jit(f)` does to Python's objects what `f` does, and sees what others did to them."""

import collections
import cProfile
import dataclasses
import functools
import gc
import itertools
import json
import math
import pathlib
import random
import sys
import threading
import time
import types
import weakref

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.dispatch.operator import OPERATORS
from jtransforms.staging import calls
from support import assert_close, compilations, traces

strict = functools.partial(jt.jit, fullgraph=True)
SCALE = 1.0


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("value",)


def _global():
    return lambda: SCALE, lambda value: globals().update(SCALE=value)


def _cell():
    held = None

    def put(value):
        nonlocal held
        held = value

    return lambda: held, put


def _attribute(make):
    def route():
        owner = make()
        return lambda: owner.value, lambda value: setattr(owner, "value", value)

    return route


def _item(make, key):
    def route():
        box = Box(inner=({"deep": make()},))
        container = box.inner[0]["deep"]
        return lambda: box.inner[0]["deep"][key], functools.partial(container.__setitem__, key)

    return route


def _default():
    def get(table={}):  # noqa: B006
        return table["value"]

    return get, lambda value: get.__defaults__[0].update(value=value)


def _inherited():
    base = type("Base", (), {"read": property(lambda self: self.value)})
    owner = type("Derived", (base,), {})()
    return functools.partial(getattr, owner, "read"), lambda value: setattr(base, "value", value)


ROUTES = {
    "global": _global,
    "cell": _cell,
    "instance": _attribute(Box),
    "slots": _attribute(Slotted),
    "class": _attribute(lambda: type("Options", (), {})),
    "module": _attribute(lambda: types.ModuleType("options")),
    "function": _attribute(lambda: lambda: None),
    "list": _item(lambda: [0, 0], 1),
    "deque": _item(lambda: collections.deque([0]), 0),
    "ordered": _item(collections.OrderedDict, "a"),
    "large list": _item(lambda: [0.0] * 1000, 500),
    "large dict": _item(lambda: dict.fromkeys(range(1000), 0.0), 500),
    "default": _default,
    "inherited": _inherited,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_takes_effect_on_the_next_call(route):
    get, put = ROUTES[route]()
    f, x = strict(lambda x: x * get()), jt.tensor([2])
    for value in (1.5, 2.5, 3.5, 4.5):
        put(value)
        assert f(x).item() == 2 * value
    assert traces(f) <= 2
    for value in (1, True, jt.tensor(3.0), jt.tensor(4.0), 1.0):
        put(value)
        assert (f(x).item(), f(x).dtype) == ((x * value).item(), (x * value).dtype)
    put(1.0)


@pytest.mark.parametrize("route", [x for x in ROUTES if not x.startswith("large")])
@pytest.mark.parametrize("start", [0, jt.zeros(())], ids=["number", "tensor"])
def test_an_assignment_happens_on_every_call(route, start):
    get, put = ROUTES[route]()
    put(start)
    f = strict(lambda x: put(get() + 1) or x * get())
    assert [f(jt.ones(())).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert get() == 5 and type(get()) is type(start) and traces(f) <= 2
    put(1.0)


def test_logs_grow_without_compiling_and_keep_their_order():
    box = Box(losses=[], recent=collections.deque(maxlen=3), by_step={}, step=0)

    @strict
    def step(x):
        box.losses.append(x.sum())
        box.losses += [box.step]
        box.recent.append(x.sum().item())
        box.step += 1
        return x * bool(box.losses)

    for i in range(12):
        step(jt.full((2,), float(i)))
    assert [float(x) for x in box.losses] == [x for i in range(12) for x in (2 * i, i)]
    assert list(box.recent) == [18, 20, 22] and type(box.recent[0]) is float
    assert traces(step) <= 2


def test_a_list_argument_that_grows_is_compiled_for_once():
    push, log = strict(lambda log, x: log.append(x + 1)), []
    for i in range(6):
        push(log, jt.tensor(i))
    assert [x.item() for x in log] == [1, 2, 3, 4, 5, 6] and traces(push) <= 2


@pytest.mark.parametrize("read", [len, sum, lambda log: log[-1], lambda log: 3 in log])
@pytest.mark.filterwarnings("ignore:.*runs uncompiled")
def test_a_function_may_read_the_log_that_it_appends_to(read):
    def run(compiler):
        log = []
        f = compiler(lambda x, k: log.append(k) or x * read(log))
        return [f(jt.ones(()), k).item() for k in range(12)], log

    assert run(jt.jit) == run(lambda f: f)


def test_entries_are_removed_and_reordered():
    def run(compiler):
        cache, seen, stack = collections.OrderedDict(a=1, b=2, c=3), {1, 2}, [1, 2, 3, 4]

        def step():
            cache.move_to_end(next(iter(cache)))
            seen.symmetric_difference_update({2, 3})
            return jt.tensor(stack.pop(0))

        f = compiler(step)
        return [(f().item(), list(cache), sorted(seen), list(stack)) for _ in range(4)]

    assert run(strict) == run(lambda f: f)


def test_one_object_reached_by_two_routes_is_one_object():
    weights = [jt.ones(()), jt.ones(())]
    moments = {weights[0]: 2.0, weights[1]: 3.0}
    by_id = {id(weights[0]): 5.0, id(weights[1]): 7.0}
    for look_up, want in (
        (lambda w: w * moments[w], [2, 3]),
        (lambda w: w * by_id[id(w)], [5, 7]),
        (lambda w: w * (w is weights[1]), [0, 1]),
    ):
        f = strict(look_up)
        assert [f(w).item() for w in weights * 2] == want * 2
    shared = {"n": jt.zeros(())}
    bump = strict(lambda own: own.update(n=own["n"] + 1) or shared["n"] * 1)
    assert [bump(x).item() for x in ({"n": jt.zeros(())}, shared, shared)] == [0, 1, 2]
    assert strict(lambda: shared)() is shared and strict(lambda d: d)(moments) is moments


@dataclasses.dataclass
class Batch:
    x: object
    name: object
    rate: float = 1.0


@pytest.mark.parametrize("kind", [Batch, Box, types.SimpleNamespace, collections.UserDict])
def test_new_objects_as_arguments_and_results_share_a_program(kind):
    get = lambda batch, key: batch[key] if kind is collections.UserDict else getattr(batch, key)
    f = strict(lambda b: kind(x=get(b, "x") * get(b, "rate"), name=get(b, "name")))
    for i in range(6):
        name = pathlib.Path(f"{i}.png") if kind is Box else f"{i}.png"
        result = f(kind(x=jt.tensor(2.0), name=name, rate=i / 2))
        assert (type(result), get(result, "x").item(), get(result, "name")) == (kind, i, name)
    assert traces(f) <= 2 + (kind is Box)


def test_a_value_that_is_never_used_compiles_nothing():
    f, x = strict(lambda batch: batch["x"].sin()), jt.ones(2)
    f({"x": x, "file": "first", "id": -1})
    with compilations() as count:
        for i in range(5):
            f({"x": x, "file": f"image{i}", "id": i})
    assert not count and traces(f) == 2


USES = {
    "arithmetic": lambda x, n: x * (1 - 0.9**n) / (n // 2 + 1) - n % 3,
    "factories": lambda x, n: (
        jt.full((1,), n) + jt.tensor(n / 2) + x.new_full((4,), n) + jt.as_tensor(n)
    ),
    "index": lambda x, n: x[n % 4] + x[n % 3 : n % 3 + 2].sum() + x[-(n % 4) - 1],
    "write": lambda x, n: x.clone().index_put_((jt.tensor([0]),), x[1]).fill_(n).clamp_(max=n - 1),
    "narrow integers": lambda x, n: x.to(jt.int8) * n + x.half() * (n / 8),
    "alpha": lambda x, n: x.add(x, alpha=n).lerp(x, n / 10),
}
NEEDS = {
    "math": lambda x, n: x * math.cos(n),
    "numpy": lambda x, n: x * float(np.cos(n)),
    "shape": lambda x, n: x[:n].sum() + jt.ones(n, 2).view(-1, n).sum(),
    "type": lambda x, n: x * (type(n) is int) * isinstance(n / 2, float),
    "text": lambda x, n: x * len(json.dumps([n, f"{n:03d}"])),
    "key": lambda x, n: x * {1: 5, 2: 6}.get(n, 7),
    "branch": lambda x, n: x * (2 if n % 2 else 3),
}


@pytest.mark.parametrize("name", [*USES, *NEEDS])
def test_a_number_that_changes_is_an_input_or_is_guarded(name):
    f, x = strict(function := (USES | NEEDS)[name]), jt.arange(4.0)
    for n in (1, 2, 3, 10, 1, 5):
        assert_close(f(x, n), function(x, n))
        assert f(x, n).dtype == function(x, n).dtype
    assert name in NEEDS or traces(f) == 2


def _accepts(call):
    try:
        jax.eval_shape(call)
    except (RuntimeError, TypeError, ValueError, NotImplementedError):
        return False
    return True


@pytest.mark.parametrize(
    ("dtype", "numbers"), [(jt.int32, (2, 4, 3)), (jt.bfloat16, (0.5, 2.5, 1.5))]
)
@pytest.mark.sweep
def test_every_binary_pointwise_operator_takes_an_input_as_it_takes_the_number(dtype, numbers):
    x = jt.tensor([1, 2, 5]).to(dtype)
    calls = [
        (op.call, order)
        for op in OPERATORS.values()
        if "pointwise" in op.tags and "inplace" not in op.tags and len(op.signature.positional) > 1
        for order in (1, -1)
        if op.signature.positional[order > 0].takes_tensors
    ]
    run = lambda n, chosen: [call(*(x, n)[::order]) for call, order in chosen]
    valid = [c for c in calls if _accepts(lambda c=c: run(numbers[0], [c]))]
    f = strict(lambda n: run(n, valid))
    got, want = [f(n) for n in numbers][-1], run(numbers[-1], valid)
    assert len(valid) > 30 and traces(f) == 2
    assert [y.dtype for y in got] == [y.dtype for y in want]
    assert_close(got, want, 1e-2 if dtype is jt.bfloat16 else 1e-6)


def test_numbers_that_operators_or_python_refuse_are_still_refused():
    fill, divide = (
        jt.jit(lambda n: jt.zeros(1, dtype=jt.int8).fill_(n)),
        jt.jit(lambda n: jt.ones(1) * (1 / n)),
    )
    assert [(fill(n).item(), divide(n).item()) for n in (1, 2, 4)] == [(1, 1), (2, 0.5), (4, 0.25)]
    with pytest.raises(RuntimeError, match="overflow"):
        fill(300)
    with pytest.raises(ZeroDivisionError):
        divide(0)
    assert fill(5).item() == 5 and traces(fill) == 2


@pytest.mark.parametrize("size", [3, 10_000])
def test_a_numpy_array_that_changes_in_place_becomes_an_input(size):
    array = np.zeros(size, np.float32)
    f = strict(lambda x: x + array + jt.tensor(array[1:3]).sum())
    for i in range(5):
        array[:] = i
        assert f(jt.ones(size))[0].item() == 1 + 3 * i
    assert traces(f) <= 2


def test_a_large_data_set_is_not_compared():
    box = Box(
        rows=[{"x": jt.ones(())} if i == 7 else {"x": i} for i in range(5000)],
        array=np.zeros(10**6),
    )
    f = strict(lambda: box.rows[7]["x"] * len(box.rows))
    assert f().item() == 5000
    box.rows[8]["x"], box.array[0] = "other", 1
    assert (f().item(), traces(f)) == (5000, 1)
    box.rows[7]["x"] = jt.tensor(2.0)
    assert f().item() == 10_000


def _drawing(draw):
    def make():
        random.seed(0), np.random.seed(0)
        return lambda: draw()

    return make


def _advancing(make_source, advance=next):
    def make():
        source = make_source()
        return lambda: advance(source)

    return make


IMPURE = {
    "random": _drawing(lambda: random.random()),
    "imported": _drawing(random.random),
    "numpy": _drawing(lambda: np.random.rand()),
    "generator": _advancing(lambda: np.random.default_rng(0), lambda rng: rng.normal()),
    "iterator": _advancing(itertools.count),
    "loop": _advancing(lambda: (i for i in range(99)), lambda it: next(i for i in it)),
    "array": _advancing(lambda: np.zeros(1), lambda array: array.__iadd__(1).item()),
}


@pytest.mark.parametrize("name", IMPURE)
def test_what_cannot_be_followed_runs_uncompiled_after_one_warning(name):
    def run(compiler):
        source, box = IMPURE[name](), Box(calls=0, total=jt.zeros(()))

        def step():
            box.calls += 1
            return box.total.add_(1) * source()

        f = compiler(step)
        return [f().item() for _ in range(6)], box.calls

    with pytest.warns(UserWarning, match="runs uncompiled") as caught:
        assert run(jt.jit) == run(lambda f: f)
    assert len(caught) == 1 and caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="cannot be compiled"):
        run(strict)


def test_clocks_and_print_run_uncompiled_and_name_their_line(capsys):
    def step(n):
        if n % 10 == 0:
            print(n, jt.ones(1) * n)
        return jt.ones(1) * n

    f = jt.jit(step)
    with pytest.warns(UserWarning, match=rf"prints.*{__file__}:{step.__code__.co_firstlineno + 2}"):
        for n in range(21):
            f(n)
    assert capsys.readouterr().out.split("\n")[:-1] == [f"{n} tensor([{n}.])" for n in (0, 10, 20)]
    assert 0 < traces(f) <= 2
    with pytest.raises(RuntimeError, match="clock"):
        strict(lambda: jt.tensor(time.time()))()


def test_an_iterator_within_reach_that_is_not_used_does_no_harm():
    box = Box(batches=iter(range(9)), rng=np.random.default_rng(0), gain=2)
    f = strict(lambda x: x * box.gain)
    assert [f(jt.tensor(next(box.batches))).item() for _ in range(3)] == [0, 2, 4]
    assert traces(f) == 1


def test_too_many_variants_run_uncompiled_until_the_state_settles():
    f = jt.jit(lambda n: jt.ones(n).sum())
    with pytest.warns(UserWarning, match="8 variants.*changed from"):
        assert [f(n).item() for n in range(12)] == list(range(12))
    assert traces(f) == 8
    for _ in range(100):
        f(20)
    assert traces(f) == 9


def test_explain_names_what_changed():
    options = Box(training=True)
    f = jt.jit(lambda x: x * options.training)
    f(jt.ones(1))
    options.training = False
    f(jt.ones(1)), f(jt.ones(2))
    first, second, third = f.explain().splitlines()
    assert "first call" in first and "`options.training` changed" in second and "shape" in third


def test_an_error_leaves_the_state_that_the_function_would_leave():
    box = Box(before=0, after=0)

    @jt.jit
    def step(x, index):
        box.before += 1
        x[index + 0] = 1.0
        box.after += 1

    x = jt.zeros(2)
    for index in (0, 1, 0):
        step(x, jt.tensor(index))
    with pytest.raises(IndexError):
        step(x, jt.tensor(5))
    assert (box.before, box.after) == (4, 3)


def test_a_new_closure_as_a_result_is_not_reused():
    make = jt.jit(lambda x: (lambda y: lambda: y)(x * 2))
    with pytest.warns(UserWarning, match="new function"):
        assert [make(jt.tensor(i))().item() for i in (1, 2)] == [2, 4]


def test_the_old_values_of_a_slot_are_not_kept():
    box = Box(h=jt.zeros(2))
    step = strict(lambda: setattr(box, "h", box.h + 1))
    step(), step(), step()
    old = weakref.ref(box.h)
    step(), gc.collect()
    assert old() is None


def test_a_profiler_goes_on_after_a_trace():
    with cProfile.Profile() as profile:
        jt.jit(lambda x: x + 1)(jt.ones(1))
        math.gamma(2.0)
    assert any("gamma" in str(entry.code) for entry in profile.getstats())
    assert sys.getprofile() is None


def test_threads_share_a_counter():
    box = Box(count=0, log=[])
    step = strict(lambda x: box.log.append(x * box.count) or setattr(box, "count", box.count + 1))
    threads = [
        threading.Thread(target=lambda: [step(jt.ones(())) for _ in range(20)]) for _ in range(3)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [x.item() for x in box.log] == list(range(60))


def test_a_call_that_another_thread_overtakes_loses_no_count(monkeypatch):
    box = Box(count=0)
    step = strict(lambda x: setattr(box, "count", box.count + 1))
    step(jt.ones(()))
    box.count, call, other = 0, calls.call, threading.Thread(target=step, args=[jt.ones(())])

    def overtaken(*given):
        if other.ident is None:
            other.start(), other.join(0.5)
        return call(*given)

    monkeypatch.setattr(calls, "call", overtaken)
    step(jt.ones(())), other.join()
    assert box.count == 2


def test_pytorch_tensors_are_read_written_and_drawn_as_without_jit(torch):
    def run(compiler):
        torch.manual_seed(0)
        box = Box(scale=torch.ones(2), total=torch.zeros(2), last=torch.zeros(2), log=[])

        def step(x):
            box.total.add_(box.scale)[:1].mul_(2)
            box.last = box.last + torch.randn(2) + torch.rand_like(box.scale)
            box.log.append(box.scale.sum().item())
            jt.as_tensor(box.scale.detach()).zero_()
            return x * box.total + box.last * (box.scale.sum() > 4)

        f, results = compiler(step), []
        for _ in range(5):
            results.append(f(jt.ones(2)))
            box.scale.data += 1
        assert type(box.last) is torch.Tensor and type(results[0]) is jt.Tensor
        return results, box.total, box.last, box.log, torch.rand(1)

    assert_close(run(strict), run(lambda f: f))


def test_pytorchs_own_autograd_and_aliases_run_uncompiled(torch):
    w, base = torch.ones(2, requires_grad=True), torch.zeros(2)
    head = base[:1]
    with pytest.warns(UserWarning, match="jt.adopt"):
        jt.jit(lambda: (w * 3).sum().backward())()
    with pytest.warns(UserWarning, match="shares its memory"):
        assert jt.jit(lambda: head.add_(1) + base.sum())().item() == 2
    assert w.grad.tolist() == [3, 3]
    scratch = strict(lambda: torch.from_numpy(np.zeros(1)).add_(1))
    assert [scratch().item() for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_a_function_that_ends_itself_leaves_its_state(kind):
    pending, count = [kind()], jt.zeros(())

    @jt.jit
    def step():
        count.add_(1)
        if pending:
            raise pending.pop()

    with pytest.raises(kind):
        step()
    assert (pending, count.item()) == ([], 1)
