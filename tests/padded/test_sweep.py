"""A slice of the sweep of operators on run-time sizes. `make sizes` runs all of it."""

import importlib

import pytest

import support
from jtransforms.padded import kernels
from jtransforms.xla.padding import RULES, Call

# Between them, they reach most rules.
SLICE = [
    "argmax",
    "flip",
    "nn.functional.max_pool1d",
    "nn.functional.pad.constant",
    "repeat",
    "scatter_add",
]


@pytest.fixture(scope="module")
def sizes():
    support.require("torch")
    support.require("expecttest")
    return importlib.import_module("tools.sizes")


@pytest.mark.parametrize("name", SLICE)
def test_an_operator_matches_a_loop(sizes, name):
    found = sizes.check_operator(name, samples=1, checks=("selection",))
    assert found["selection"][0] == "padded", found


def test_the_sweep_finds_a_rule_that_forgets_the_padding(sizes, monkeypatch):
    monkeypatch.setitem(RULES, "rev", lambda call: Call.bind(call, *call.operands))
    kernels.kernel_for.cache_clear()
    found = sizes.check_operator("flip", samples=2, checks=("ragged",))
    kernels.kernel_for.cache_clear()
    assert found["ragged"][0] == "differs"
