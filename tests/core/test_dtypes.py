import itertools
import subprocess
import sys

import numpy as np
import pytest

import jtransforms as jt

NAMES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


def test_promotion_is_pytorchs(torch, x64):
    def operands(xp):
        tensors = [
            xp.zeros(shape, dtype=getattr(xp, name)) for name in NAMES for shape in ((), (1,))
        ]
        return itertools.product(tensors, [*tensors, True, 1, 1.0, 1j])

    for ours, theirs in zip(operands(jt), operands(torch), strict=True):
        want = str(torch.result_type(*theirs)).removeprefix("torch.")
        assert jt.result_type(*ours).name == want.replace("complex32", "complex64"), theirs


def test_a_batched_scalar_promotes_as_a_scalar(x64):
    scaled = jt.vmap(jt.mul)(jt.ones(2, 3), jt.ones(2, dtype=jt.float64))
    assert scaled.dtype is jt.float32


def test_int64_means_int32_without_64_bit_mode(both_widths):
    x = jt.tensor([1, 2])
    assert x.dtype == jt.int64
    assert (x.dtype == jt.int32) is not both_widths
    if both_widths:
        assert jt.tensor(2**40).item() == 2**40
    else:
        for data in (2**40, np.array([2**40])):
            with pytest.raises(RuntimeError, match="jax_enable_x64"):
                jt.tensor(data)


def test_importing_changes_nothing_and_float64_warns_once():
    script = """
import sys, warnings, jax
before = dict(jax.config.values)
import jtransforms as jt
assert "torch" not in sys.modules and before == dict(jax.config.values)
jax.config.update("jax_enable_x64", False)
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    assert jt.zeros(1, dtype=jt.float64).double().dtype is jt.float32
assert ["jax_enable_x64" in str(w.message) for w in seen] == [True]
"""
    root = jt.__path__[0] + "/.."
    subprocess.run([sys.executable, "-c", script], check=True, cwd=root)


@pytest.mark.filterwarnings("ignore:.*jax_enable_x64")
def test_a_conversion_to_float64_is_a_copy_in_either_mode(both_widths):
    x = jt.zeros(2)
    x.double().add_(1), x.to(jt.float64).add_(1), x.float().add_(5)
    assert x.tolist() == [5, 5]
