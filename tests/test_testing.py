import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.testing import assert_close

INF, NAN = float("inf"), float("nan")

CASES = [
    lambda t: (t([1.0, 100.0]), t([1.000005, 100.0001]), {}),
    lambda t: (t([1.0]), t([1.0001]), {}),
    lambda t: (t([1.0]), t([1.1]), {"rtol": 0.1, "atol": 0}),
    lambda t: (t([1.1]), t([1.0]), {"rtol": 0.095, "atol": 0}),
    lambda t: (t([1.0]), t([1.0]), {"rtol": 0.1}),
    lambda t: (t([100.0]).bfloat16(), t([101.0]).bfloat16(), {}),
    lambda t: (t([2**60]), t([2**60 + 1]), {}),
    lambda t: (t(True), t(False), {}),
    lambda t: (t([1j]), t([1.001j]), {}),
    lambda t: (t([INF, -INF]), t([INF, -INF]), {}),
    lambda t: (t([1.0]), t([INF]), {}),
    lambda t: (t(NAN), t(NAN), {}),
    lambda t: (t(NAN), t(NAN), {"equal_nan": True}),
    lambda t: (t([1.0]), t([[1.0]]), {}),
    lambda t: (t([]), t([]), {}),
    lambda t: (t([1.0]), t([1]), {}),
    lambda t: (t([1.0]), t([1]), {"check_dtype": False}),
    lambda t: (t([[1, 2], [2, 1]]), t([[1, 2], [2, 1]]).t(), {"check_stride": True}),
    lambda t: ({"a": (t(1), None, 2.0)}, {"a": [t(1), None, 2.0]}, {}),
    lambda t: ({"a": t(1)}, {"b": t(1)}, {}),
    lambda t: ([t(1)], [t(1), t(1)], {}),
    lambda t: (t(1), None, {}),
    lambda t: (1.0, 1.00001, {}),
    lambda t: (t(1.0), 1.0, {}),
]


@pytest.mark.parametrize("case", CASES)
def test_verdict_is_pytorchs(torch, case):
    def verdict(xp):
        actual, expected, options = case(xp.tensor)
        try:
            xp.testing.assert_close(actual, expected, **options)
        except (AssertionError, TypeError, ValueError) as error:
            return type(error)

    assert verdict(jt) is verdict(torch)


def test_tensors_compare_with_numpy_and_jax_arrays():
    x = jt.tensor(np.array([0.1, 0.2]))
    assert_close(x, np.array([0.1, 0.2], ">f8"))
    assert_close(jnp.array([0.1, 0.2]), x.float())


def test_message_says_where_and_by_how_much():
    actual, expected = {"w": [jt.tensor([[1, 5]])]}, {"w": [jt.tensor([[1, 2]])]}
    with pytest.raises(AssertionError, match=r"(?s)\['w'\]\[0\].*1 / 2.*3.0 at index \(0, 1\)"):
        assert_close(actual, expected)
    with pytest.raises(AssertionError, match="^step 3: The values"):
        assert_close(actual, expected, msg=lambda text: f"step 3: {text}")
