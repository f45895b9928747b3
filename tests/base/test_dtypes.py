import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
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


def test_promotion_is_pytorchs(torch):
    def operands(xp):
        tensors = [
            xp.zeros(shape, dtype=getattr(xp, name)) for name in NAMES for shape in ((), (1,))
        ]
        return itertools.product(tensors, [*tensors, True, 1, 1.0, 1j])

    for ours, theirs in zip(operands(jt), operands(torch), strict=True):
        want = str(torch.result_type(*theirs)).removeprefix("torch.")
        assert jt.result_type(*ours).name == re.sub("b?complex32", "complex64", want), theirs


def test_a_batched_scalar_promotes_as_a_scalar():
    scaled = jt.vmap(jt.mul)(jt.ones(2, 3), jt.ones(2, dtype=jt.float64))
    assert scaled.dtype is jt.float32


def test_64_bit_types_are_real_in_either_mode(both_widths):
    stamps = jt.tensor(1_750_000_000 * 10**9 + np.array([0, 15, 40]))
    assert stamps.dtype is jt.int64 and jt.int64 != jt.int32
    seconds = jt.tensor(1.75e9 + np.arange(3) / 4)
    for wrap in (lambda f: f, jt.jit, jax.jit):
        assert wrap(jt.diff)(stamps).tolist() == [15, 25]
        assert wrap(lambda t: (t - t[0]) * 0.1)(seconds).tolist() == [0, 0.025, 0.05]
        assert wrap(lambda t: t * 1j + 0.1)(seconds).dtype is jt.complex128
    assert jax.enable_x64.value is both_widths


def test_the_users_code_runs_in_the_users_mode(both_widths):
    seen = []

    def note(x):
        seen.append(jnp.zeros(1).dtype == np.float64)
        return x + 1

    x = jt.tensor(2**40)
    jt.make_fx(note)(x)
    jt.jit(lambda x: jt.cond(x > 0, note, note, (note(x),)))(x)
    assert jt.scan(lambda c, _: (note(c), None), x, length=3)[0].item() == 2**40 + 3
    assert set(seen) == {both_widths}


def test_importing_and_64_bit_work_leave_jax_as_it_was():
    script = """
import sys, jax
before = dict(jax.config.values)
import jtransforms as jt
assert "torch" not in sys.modules
assert (jt.zeros(1, dtype=jt.float64) + 0.1).item() == 0.1
assert before == dict(jax.config.values) and jax.numpy.zeros(1).dtype == "float32"
"""
    root = jt.__path__[0] + "/.."
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True, cwd=root)


@pytest.mark.parametrize("wrap", [lambda f: f, jt.jit])
def test_call_jax_narrows_nothing_silently(wrap):
    call = wrap(lambda x: jt.call_jax(lambda a: a + jnp.ones((), a.dtype) / 10, x))
    assert call(jt.tensor(2.0**40, dtype=jt.float64)).item() == 2.0**40 + 0.1
    assert call(jt.tensor(2)).dtype is jt.float32
    with pytest.raises(OverflowError, match="1099511627776 does not fit in int32"):
        call(jt.tensor(2**40))
    with jax.enable_x64(True):
        assert call(jt.tensor(2**40)).item() == 2**40 + 0.1
    slope = wrap(jt.grad(lambda x: jt.call_jax(lambda a: a * 0.1, x)))
    assert slope(jt.ones((), dtype=jt.float64)).item() == 0.1


@pytest.mark.filterwarnings("error")
def test_a_users_kernel_keeps_its_default_types_and_wide_operands():
    shifted = jt.extend.define_primitive(
        lambda x, i, by: (x + jnp.zeros(2).at[i % 2].add(by), i + 1)
    )
    x, i = shifted(jt.ones(2), jt.tensor(2**40), 0.5)
    assert (x.dtype, x.tolist(), i.item()) == (jt.float32, [1.5, 1], 2**40 + 1)
    assert shifted(jt.ones(2), jt.tensor(1).int(), 0.5)[0].dtype is jt.float32
    assert shifted(jt.zeros(2).double(), jt.tensor(0), 0.1)[0].tolist() == [0.1, 0]
