import copy
import re

import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from jtransforms.interop import missing
from support import assert_close, normal, require, traces

torch = require("torch")


@pytest.mark.parametrize(
    ("owner", "name", "alternative"),
    [
        (jt, "optim", "jt.adopt"),
        (jt.nn, "Linear", "jt.adopt"),
        (jt, "sparse_coo_tensor", "segment_reduce"),
        (jt, "kl_div", "nn.functional.kl_div"),
        (jt, "matmull", "nearest: matmul"),
        (F, "upsample", "interpolate"),
        (jt.linalg, "ldl_solve", "lu_solve"),
        (jt.cuda, "manual_seed_all", "jt.manual_seed"),
        (jt.ones(1), "geqrf", "linalg.qr"),
    ],
)
def test_a_name_that_we_lack_has_an_alternative(owner, name, alternative):
    assert not hasattr(owner, name)
    with pytest.raises(AttributeError, match=re.escape(alternative)):
        getattr(owner, name)


@pytest.mark.parametrize("name", missing._METHODS.split())
def test_the_listed_methods_are_pytorchs(name):
    assert hasattr(torch.Tensor, name)
    with pytest.raises(AttributeError, match="lacks PyTorch's"):
        getattr(jt.ones(1), name)


def test_compile_takes_functions_and_pytorchs_options():
    function = jt.compile(mode="max-autotune", dynamic=True)(lambda x: x + 1)
    assert function(jt.ones(1)).tolist() == [2] and traces(function) == 1
    with pytest.raises(TypeError, match="fulgraph"):
        jt.compile(abs, fulgraph=True)


def test_a_compiled_module_trains_and_is_copied():
    plain = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    model, x = jt.compile(jt.adopt(copy.deepcopy(plain)), fullgraph=True), normal(5, 3)
    for module, data in ((plain, torch.tensor(x)), (model, jt.tensor(x))):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            module(data).sin().sum().backward()
            optimizer.step()
    assert traces(model._compiled_call_impl) == 1
    assert_close(model.eval()(jt.tensor(x)), plain.eval()(torch.tensor(x)), 1e-4)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model[0].weight)
    assert_close(twin(jt.tensor(x)), plain(torch.tensor(x)), 1e-4)
