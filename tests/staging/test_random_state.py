"""Random stateful programs, with their state changed between calls: `jit(f)` against `f`."""

import random

import pytest

import jtransforms as jt
from support import assert_close, traces

SETUP = """
class Options:
    gain = 0.5
class Model:
    pass
model, table, log, rate = Model(), {"h": jt.ones(2), "n": 1}, [], 0.25
model.h, model.n, model.items, model.on = jt.ones(2), 0, [jt.zeros(2), 2], True
model.table = table
"""
TENSORS = ["model.h", "table['h']", "model.table['h']", "model.items[0]", "given['h']", "x"]
NUMBERS = ["model.n", "table['n']", "model.items[1]", "Options.gain", "rate", "given['n']", "k"]


def statement(rng, depth=0):
    a, b = rng.sample(TENSORS, 2)
    m, n = rng.sample(NUMBERS, 2)
    if depth < 2 and rng.random() < 0.25:
        test = rng.choice(
            [f"{a}.sum() > 1", f"{m} > 1", "model.on", "len(log) % 2", f"{a}[0].item() < {m}"]
        )
        sides = [statement(rng, depth + 1).replace("\n", "\n    ") for _ in range(2)]
        return f"if {test}:\n    {sides[0]}\nelse:\n    {sides[1]}"
    return rng.choice(
        [
            f"{a} = ({b} * {m}).sin()",
            f"{a} = {b}",
            f"{a}.mul_(0.5).add_({m} % 2)",
            f"{a}[int({m}) % 2] = {n} % 3",
            f"{a} = {b}.view(2)",
            f"{m} += 1",
            f"{m} = {n} % 4 / 2",
            f"log.append({rng.choice([m, a, a + ' + 1'])})",
            "model.on = not model.on",
        ]
    )


def change(rng):
    a, m = rng.choice(TENSORS[:4]), rng.choice(NUMBERS[:5])
    return rng.choice(
        [
            f"{a} = jt.full((2,), {rng.random()})",
            f"{a}.neg_()",
            f"{m} = {rng.choice([1, 1.0, 2, 3.5])}",
            "model.on = not model.on",
            "model.table = dict(model.table)",
            "model.items = model.items[:]",
            "log.append(0)",
            "pass",
            "pass",
        ]
    )


def history(seed, compiler):
    rng = random.Random(seed)
    body = "\n".join(statement(rng) for _ in range(5)).replace("\n", "\n    ")
    space = {"jt": jt}
    exec(
        f"{SETUP}\ndef f(x, k, given):\n    global rate\n    {body}\n    return x + model.h * rate",
        space,
    )
    f, seen = compiler(space["f"]), []
    for _ in range(8):
        exec(change(rng), space)
        given = rng.choice([space["table"], *[{"h": jt.ones(2), "n": 2}] * 3])
        x = jt.tensor([rng.random(), 1.0])
        result = f(x, rng.choice([1, 2, 3]), given)
        state = [eval(name, space, {"x": x, "given": given}) for name in (*TENSORS, *NUMBERS[:-1])]
        state += [result, space["model"].on, *space["log"]]
        seen.append([(type(value), jt.tensor(value).clone()) for value in state])
    return seen, f


def check(seed):
    (got, f), (want, _) = history(seed, jt.jit), history(seed, lambda f: f)
    for ours, theirs in zip(got, want, strict=True):
        assert [kind for kind, _ in ours] == [kind for kind, _ in theirs]
        assert_close([x for _, x in ours], [x for _, x in theirs])
    assert traces(f) > 0


@pytest.mark.filterwarnings("ignore:.*runs uncompiled, because it has been compiled for")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_results_and_state_are_those_of_the_plain_function(seed):
    check(seed)
