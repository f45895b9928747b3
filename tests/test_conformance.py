"""A slice of the sweep over PyTorch's own samples. `make conformance` runs all of it."""

import importlib

import numpy as np
import pytest

import jtransforms as jt
import support
from jtransforms.core.batching import Pair
from jtransforms.ops.indexing.kernels import take_p
from jtransforms.tensors.views.kernels import Cut, window_p

# One or two of each family.
SLICE = [
    "add",
    "amax",
    "cat",
    "cumsum",
    "diagonal",
    "fft.rfft",
    "gather",
    "index_add",
    "linalg.solve",
    "matmul",
    "nn.functional.conv1d",
    "nn.functional.cross_entropy",
    "nn.functional.layer_norm",
    "nonzero",
    "sort",
    "special.ndtr",
    "where",
]


@pytest.fixture(scope="module")
def conformance():
    support.require("torch")
    support.require("expecttest")
    return importlib.import_module("tools.conformance")


@pytest.mark.parametrize("name", SLICE)
@pytest.mark.sweep
def test_operator_matches_pytorch_on_its_samples(conformance, name):
    outcome = conformance.opinfo.check_operator(name, samples=1)
    assert conformance.surprises(outcome) == {}
    assert "value" in outcome.passed


def test_expected_failures_name_real_operators_and_checks(conformance):
    for expected in conformance.EXPECTED:
        assert set(expected.operators) <= set(conformance.opinfo.table())
        assert set(expected.checks) <= set(conformance.opinfo.CHECKS)


@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (lambda x: x.clone().fill_(1), "value"),
        (lambda x: x.transpose(0, -1).clone(), "value"),
        (lambda x: x.detach().transpose(0, -1), "vjp"),
    ],
    ids=["values", "aliasing", "derivative"],
)
def test_sweep_reports_a_faulty_operator(conformance, monkeypatch, faulty, check):
    monkeypatch.setattr(jt, "t", faulty)
    outcome = conformance.opinfo.check_operator("t", checks=[check])
    assert check in outcome.wrong
    assert conformance.verdict(outcome) == "fails"


def test_a_wrong_answer_is_not_covered_by_an_expected_exception(conformance):
    outcome = conformance.opinfo.Outcome("bincount", {"value"}, raised={"jit": "RuntimeError"})
    assert conformance.verdict(outcome) == "known difference"
    outcome.wrong["vmap"] = "Mismatch"
    assert conformance.verdict(outcome) == "fails"


def test_command_writes_the_table(conformance, tmp_path):
    page = tmp_path / "operators.md"
    assert conformance.main(["t", "--samples=1", "--jobs=1", f"--write={page}"]) == 0
    assert "| `jt`, `Tensor` | passes | 1 | `t` |" in page.read_text()


def test_both_vmap_checks_catch_a_rule_that_reads_only_the_first_example(conformance, monkeypatch):
    right = take_p.batch_rule

    def first_indices_for_all(x, *indices, at):
        if x.bdim is not None:
            cut = lambda i: window_p(i.value, 0, cuts=(Cut(i.bdim, None),))
            indices = [i if i.bdim is None else Pair(cut(i), None) for i in indices]
        return right(x, *indices, at=at)

    monkeypatch.setattr(take_p, "batch_rule", first_indices_for_all)
    with pytest.raises(AssertionError):
        support.check_vmap(lambda xp, x, i: x.gather(0, i), support.normal(3), np.array([2, 0]))
    assert "vmap" in conformance.opinfo.check_operator("gather", 12, checks=["vmap"]).wrong
