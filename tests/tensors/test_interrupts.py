"""An interrupt at any line of the library loses no write, and leaves no state behind."""

import contextlib
import random
import signal
import sys
import threading

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.core.state import state
from support import leaves, require

SHAPE = 64, 256  # large enough to be donated
MOST_POINTS = 250


class Interrupter:
    """Counts the lines that the library runs, and raises `KeyboardInterrupt` at one of them."""

    def __init__(self, at=None):
        self.at, self.count = at, 0

    def __call__(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(("jtransforms", "contextlib")):
            return None
        self.count += event == "line"
        if event == "line" and self.count == self.at:
            raise KeyboardInterrupt
        return self

    def run(self, action):
        previous = sys.gettrace()
        sys.settrace(self)
        try:
            action()
        except KeyboardInterrupt:
            assert self.at is not None
        finally:
            sys.settrace(previous)


def assert_at_rest():
    assert (state.levels, state.region, state.condition) == ((), None, None)
    assert jt.is_grad_enabled() and not jax.enable_x64.value
    other = threading.Thread(target=lambda: jt.ones(1).add_(1), daemon=True)
    other.start()
    other.join(60)
    assert not other.is_alive()


def check(action, counters, also=lambda: None):
    """`action` adds 1 to everything in `counters()`. Each interrupted call must do all or none of that."""

    def read():
        (count,) = {float(x) for leaf in leaves(counters()) for x in (leaf.min(), leaf.max())}
        return count

    for _ in range(4):
        action()
    lines = Interrupter()
    lines.run(action)
    points = range(1, lines.count + 1)
    # The end is where a call writes back, so all of that is tried.
    sample = random.Random(0).sample(points, min(MOST_POINTS, len(points)))
    gains = set()
    for point in sorted({*sample, *points[-100:]}):
        action()  # so that the buffer is ours to donate again
        before = read()
        action()
        Interrupter(point).run(action)
        gains.add(read() - before - 1)
        assert_at_rest()
        also()
    assert gains <= {0, 1} and 0 in gains


def add_to_row(x, y):
    x[3] += 1


def add_to_both(x, y):
    return x.add_(1).sum() + y.add_(1).sum()


STEP = jt.jit(add_to_both)
ROW, ONES = jt.tensor([3]), jt.ones(1, SHAPE[1])
WRITES = {
    "whole": (lambda x, y: x.add_(1), lambda x, y: x),
    "row": (add_to_row, lambda x, y: x[3]),
    "scatter": (lambda x, y: x.index_add_(0, ROW, ONES), lambda x, y: x[3]),
    "out": (lambda x, y: jt.aminmax(x[:1] + 1, dim=0, out=(x[0], y[0])), lambda x, y: (x[0], y[0])),
    "compiled": (jt.jit(add_to_both), lambda x, y: (x, y)),
    "compiled on views": (
        lambda x, y: STEP(x[1], y.t()),
        lambda x, y: (x[1], y),
    ),
    "compiled under vmap": (jt.vmap(jt.jit(add_to_both)), lambda x, y: (x, y)),
    "grad": (jt.grad(add_to_both, (0, 1)), lambda x, y: (x, y)),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.sweep
def test_a_write_happens_whole_or_not_at_all(name):
    (write, part), x, y = WRITES[name], jt.zeros(SHAPE), jt.zeros(SHAPE)
    check(lambda: write(x, y), lambda: cloned(part(x, y)))


def cloned(tree):
    return [x.clone() for x in (tree if isinstance(tree, tuple) else [tree])]


def test_a_slice_that_vmap_writes_in_place_stays_readable():
    x = jt.zeros(SHAPE)

    def action():
        count = x[0, 0].item() + 1
        jt.vmap(lambda example: example[:2].fill_(count).sum())(x)

    check(action, lambda: x[:, :2].clone())


def test_a_compiled_step_writes_tensors_and_containers_together():
    captured, held = jt.zeros(SHAPE), {"written": jt.zeros(SHAPE), "replaced": jt.zeros(2)}

    @jt.jit
    def step(held, index):
        held["replaced"] = held["replaced"] + 1
        held["written"].add_(1)
        return captured.add_(1)[index + 1]

    check(lambda: step(held, ROW), lambda: cloned((captured, *held.values())))


@pytest.mark.parametrize("compiler", [lambda f: f, jt.jit], ids=["eager", "jit"])
def test_a_module_is_given_back_with_all_or_none_of_its_writes(compiler):
    torch = require("torch")

    class Counting(torch.nn.Linear):
        def forward(self, x):
            self.own.add_(1)
            self.passed.add_(1)
            self.replaced = self.replaced + 1
            return super().forward(x)

    module, passed, x = Counting(2, 2), jt.zeros(2), jt.ones(2)
    for name in ("own", "passed", "replaced"):
        module.register_buffer(name, torch.zeros(2))
    weight, seed, tensors = (
        module.weight,
        torch.manual_seed,
        {"weight": jt.ones(2, 2), "passed": passed},
    )
    call = compiler(lambda x: jt.func.functional_call(module, tensors, x))

    def restored():
        assert module.weight is weight and not module.passed.any()
        assert type(torch.ones(1)) is type(module.replaced) is torch.Tensor
        assert torch.is_grad_enabled() and torch.manual_seed is seed

    check(lambda: call(x), lambda: (module.own, module.replaced, passed), restored)


def test_a_failing_callback_leaves_the_tensors_as_they_were():
    def fail(x):
        if x > 2:
            raise ValueError("too large")
        return x

    @jt.jit
    def step(w):
        w.add_(jt.call_jax(lambda a: jax.pure_callback(fail, a, a), w[0, 0] + 1))

    w = jt.zeros(SHAPE)
    step(w), step(w)
    with pytest.raises(Exception, match="too large"):
        step(w)
    assert (w == 3).all()


def test_jaxs_check_for_nans_leaves_the_tensors_as_they_were():
    w, step = jt.ones(SHAPE) * 1, jt.jit(lambda w: w.sub_(1).log_())
    step(w.clone().add_(1))
    w = w.sub_(1) * 1
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        step(w)
    assert not w.any()


@pytest.mark.parametrize("write", [STEP, add_to_row], ids=["compiled", "eager"])
def test_real_signals_lose_nothing_and_donation_goes_on(write):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    x, y = jt.zeros(SHAPE), jt.zeros(SHAPE)
    write(x, y), write(x, y)
    for _ in range(100):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            for _ in range(2000):  # Python drops an interrupt that lands in a finalizer
                write(x, y)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        assert len(set(np.array(x[3] + y[0]))) == 1
        assert_at_rest()
    signal.signal(signal.SIGVTALRM, previous)
    write(x, y)
    buffer = x._storage.value
    write(x, y)
    assert buffer.is_deleted()
