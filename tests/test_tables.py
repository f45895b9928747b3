"""Sweeps over the tables of primitives, views and methods."""

import ast

from jtransforms.dispatch.operator import OPERATORS
from jtransforms.tensors.views.kinds import VIEWS
from tools import reference, stubs


def test_every_view_has_an_inverse():
    assert [name for name, view in VIEWS.items() if view.inverse is None] == []


def test_every_public_operator_has_a_docstring():
    public = [op for name, op in OPERATORS.items() if not name.startswith("_")]
    assert [op.name for op in public if not op.call.__doc__] == []


def test_method_stub_is_current():
    def members(text):
        return [ast.dump(member) for member in ast.parse(text).body[-1].body]

    assert members(stubs.PATH.read_text()) == members(stubs.generate()), "run `make stubs`"


def test_api_reference_is_current():
    assert reference.PATH.read_text() == reference.generate(), "run `make stubs`"
