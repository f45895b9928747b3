"""A seeded part of the sweep on large and awkward data. `make numerics` runs far more."""

import importlib

import pytest

import jtransforms as jt
import support


@pytest.fixture(scope="module")
def numerics():
    support.require("torch")
    return importlib.import_module("tools.numerics")


@pytest.mark.parametrize("first", range(0, 45, 15))
@pytest.mark.sweep
def test_chains_of_operators_match_pytorch(numerics, first):
    trials = map(numerics.drawn, range(first, first + 15))
    assert [(trial, fault) for trial in trials if (fault := trial.fault())] == []


@pytest.mark.parametrize(
    ("name", "data", "method", "faulty"),
    [
        ("divide", "whole", "__truediv__", lambda x, y: x * (1 / y)),
        ("amax", "nan", "amax", lambda x, *a, **k: jt.amax(x.nan_to_num(), *a, **k)),
        ("mean", "equal", "mean", lambda x: jt.mean(x) * 1.0001),
    ],
)
def test_the_sweep_reports_a_planted_fault(numerics, monkeypatch, name, data, method, faulty):
    trial = numerics.Trial((name,), (41, 101), data, "float32")
    assert trial.fault() is None
    monkeypatch.setattr(jt.Tensor, method, faulty, raising=False)
    assert trial.fault() is not None
