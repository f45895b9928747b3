import io
import pickle

import numpy as np
import pytest

import jtransforms as jt
from support import normal, require

torch = require("torch")
each_type = pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
EDGES = [0, 1e-9, 3e-3, 240, 448, 464, 465, 1e3, -1e3, 6e4, 1e6, np.inf, -np.inf, np.nan]
X = np.concatenate([normal(100) * np.logspace(-4, 4, 100), EDGES]).astype(np.float32)


def expect(tensor, want):
    assert tensor.dtype.name == str(want.dtype).removeprefix("torch.")
    np.testing.assert_array_equal(tensor.float().numpy(), want.float().numpy())


@each_type
def test_rounding_is_pytorchs(name):
    ours, want = getattr(jt, name), torch.tensor(X).to(getattr(torch, name))
    for convert in (lambda x: x.to(ours), lambda x: jt.empty(x.shape, dtype=ours).copy_(x)):
        for run in (convert, jt.jit(convert), jt.vmap(convert)):
            expect(run(jt.tensor(X)), want)
    expect(jt.tensor(X, dtype=ours), want)
    expect(jt.jit(lambda x: x.to(ours).float())(X), want.float())
    assert jt.finfo(ours).max == torch.finfo(want.dtype).max


@each_type
def test_tensors_move_and_are_stored(name):
    want = torch.tensor(X).to(getattr(torch, name))
    x = jt.as_tensor(want)
    expect(jt.cat([x[5:], x[[0, 2]]]), torch.cat([want[5:], want[[0, 2]]]))
    expect(x.view(jt.uint8), want.view(torch.uint8))
    expect(pickle.loads(pickle.dumps(x)), want)
    expect(x, torch.from_dlpack(x))
    tensors = require("safetensors.torch")
    for save in (jt.save, torch.save, lambda _, file: file.write(tensors.save({"x": want}))):
        save({"x": x}, file := io.BytesIO())
        file.seek(0)
        expect(jt.load(file)["x"], want)
    assert name in repr(x)


def test_arithmetic_rounds_once_and_types_do_not_mix():
    x = jt.tensor([1.5, 300], dtype=jt.float8_e4m3fn)
    assert (x * 2).tolist() == [3, 448]
    with pytest.raises(RuntimeError, match="do not promote"):
        x + jt.ones(2)
    rounded = lambda x: x.to(jt.float8_e5m2).float().sum()
    assert jt.grad(rounded)(jt.tensor([0.3, 7.7])).tolist() == [1, 1]
