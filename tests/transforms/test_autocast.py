import pytest

import jtransforms as jt
from jtransforms.transforms import autocast
from support import assert_close, normal

CALLS = {
    "matmul": lambda xp, x: x @ x,
    "linear": lambda xp, x: xp.nn.functional.linear(x.bfloat16(), x, x[0]),
    "float64": lambda xp, x: x.double() @ x.double(),
    "unlisted": lambda xp, x: x.bfloat16().softmax(0) + xp.outer(x[0], x[1]),
    "einsum": lambda xp, x: xp.einsum("ij,jk->ik", x, x),
    "einsum without a sum": lambda xp, x: xp.einsum("ij,ij->ij", x, x),
    "loss": lambda xp, x: xp.nn.functional.l1_loss(x.bfloat16(), x.t().bfloat16()),
    "mirrored": lambda xp, x: xp.nn.functional.pad(x.bfloat16(), (1, 1), "reflect"),
    "filled": lambda xp, x: xp.nn.functional.pad(x.bfloat16(), (1, 1)),
    "in place": lambda xp, x: x.clone().addmm_(x, x),
    "turned off": lambda xp, x: xp.autocast("cpu", enabled=False)(xp.mm)(x, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_dtypes_values_and_gradients_are_pytorchs_under_every_transform(name, torch):
    def run(xp, transform):
        cast = xp.autocast("cpu")(lambda x: CALLS[name](xp, x))
        xs = xp.tensor(normal(2, 3, 3), requires_grad=True)
        ys = transform(cast)(xs)
        ys.sum().backward()
        return str(ys.dtype).rpartition(".")[2], ys, xs.grad

    dtype, *want = run(torch, lambda f: lambda xs: torch.stack([f(x) for x in xs]))
    scanned = lambda f: lambda xs: jt.scan(lambda c, x: (c, f(x)), None, xs)[1]
    for transform in (jt.vmap, lambda f: jt.jit(scanned(f))):
        found, *got = run(jt, transform)
        assert found == dtype
        assert_close(got, want, 5e-2)


def test_a_compiled_function_follows_the_mode_of_each_call():
    square, x = jt.jit(lambda x: x @ x), jt.ones(2, 2)
    assert square(x).dtype is square(x).dtype is jt.float32
    with jt.autocast("cpu", jt.float16):
        assert square(x).dtype is jt.float16 and jt.is_autocast_enabled("cpu")
    with jt.autocast("cuda" if x.is_cpu else "cpu"):
        assert square(x).dtype is jt.float32


def test_every_listed_name_is_an_operator():
    names = [name for lists in autocast._LISTS.values() for each in lists for name in each.split()]
    assert [name for name in names if not autocast._named(name)] == []
