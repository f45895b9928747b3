import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

X = np.float32([1, 2, 3])


def test_argnums_aux_keywords_and_pytrees():
    def f(params, k, x, *, power):
        return (params["w"] * x**power).sum() * k, {"x": x, "note": "text"}

    params = {"w": jt.tensor(X), "unused": jt.ones(2), "none": None}
    (by_x, by_params), (value, aux) = jt.grad_and_value(f, (-1, 0), True)(
        params, 2, jt.tensor(X), power=2
    )
    assert_close(
        (by_x, by_params, value, aux["x"]), (4 * X**2, 2 * X**2, np.zeros(2), np.float32(72), X)
    )
    assert list(by_params) == ["w", "unused", "none"]
    assert aux["note"] == "text"


def test_each_argument_and_a_capture_of_one_tensor_are_separate():
    x = jt.tensor(X)
    assert_close(jt.grad(lambda a, b: (a * b * b * x).sum(), (0, 1))(x, x), (X**3, 2 * X**3))


def test_writes_to_arguments_reach_the_caller():
    x, log = jt.tensor(X), jt.zeros(2, 3)

    def f(v, out):
        out[1] = v.mul_(3)
        return out.square().sum()

    assert_close((jt.grad(f)(x, log), x, log[1]), (18 * X, 3 * X, 3 * X))


def test_a_mapped_buffer_takes_tracked_values():
    logs = jt.zeros(2, 3)
    f = lambda w, out, k: out.copy_(w * k).square().sum()
    got = jt.vmap(jt.grad(f), (None, 0, 0))(jt.tensor(X), logs, jt.tensor([1.0, 2.0]))
    assert_close((got, logs), (np.outer([2, 8], X), np.outer([1, 2], X)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jt.grad(jt.sin)(x), r"shape \(3,\).*\.sum\(\)"),
        (lambda x: jt.grad(jt.sum)(x.long()), r"shape \(3,\).*\.float\(\)"),
        (lambda x: jt.grad(lambda v: (v.sum(), v))(x), "has_aux"),
        (lambda x: jt.grad(jt.sum, 1)(x), "only 1 positional"),
        (lambda x: jt.grad(lambda v: x.copy_(v * 2).sum())(x * 1), "captured"),
        (lambda x: jt.grad(lambda v: (v.mul_(2) * x).sum())(x), "another way"),
        (lambda x: jt.grad(lambda v: (x.mul_(2) * v).sum())(x), "shares memory"),
        (lambda x: jt.grad(lambda a, b: (a.mul_(2) * b).sum(), (0, 1))(x, x), "another way"),
        (lambda x: jt.grad(lambda v: setattr(v, "data", x))(x), r"\.data"),
        (lambda x: jt.jvp(jt.sin, (x,), (x[:2],)), r"\(2,\).*\(3,\)"),
        (lambda x: jt.jvp(lambda v: x * 1, (x,), (x,), strict=True), "independent"),
        (lambda x: jt.vjp(jt.sin, x)[1]((x, x)), "structure"),
        (lambda x: jt.jacfwd(lambda v: v * 1j)(x), "complex"),
        (lambda x: x.sum().backward(), "does not require grad"),
    ],
)
def test_bad_input_raises_and_changes_nothing(call, message):
    x = jt.tensor(X)
    with pytest.raises(RuntimeError, match=message):
        call(x)
    assert_close(x, X)


def unrecorded_write(xp, x):
    y = x * 2
    with xp.no_grad():
        y[1:].mul_(5)
    return (y * y).sum()


def write_through_detach(xp, x):
    y = x * 2
    y.detach()[0].add_(1)
    y.data.mul_(3)
    return (y * y).sum()


def tracked_write_into_detached(xp, x):
    y = x * 2
    d = y.detach()
    d[1:] += x[:2] ** 2
    return (d * d).sum() + y.sum()


def view_taken_without_grad(xp, x):
    with xp.no_grad():
        head, copy = x[:2], x.clone()
        with xp.enable_grad():
            square = x * x
    return head.detach().sum() * x.sum() + (copy * square).sum()


def bits_of_a_tracked_tensor(xp, x):
    y = x * 2
    y.view(xp.int32)[0] = 0
    return (y * x).sum()


def inner_grad_under_no_grad(xp, x):
    with xp.no_grad():
        slope = xp.func.grad(lambda v: (v * v * x).sum())(x)
    return (slope * x).sum()


@pytest.mark.parametrize(
    "function",
    [
        unrecorded_write,
        write_through_detach,
        tracked_write_into_detached,
        view_taken_without_grad,
        bits_of_a_tracked_tensor,
        inner_grad_under_no_grad,
    ],
)
def test_history_is_kept_and_cut_as_in_pytorch(torch, function):
    x = torch.tensor(X, requires_grad=True)
    is_nested = function is inner_grad_under_no_grad
    want = (
        torch.func.grad(lambda v: function(torch, v))(x)
        if is_nested
        else torch.autograd.grad(function(torch, x), x)
    )
    f = lambda v: function(jt, v)
    for gradient in (jt.grad(f), jt.grad(jt.jit(f)), lambda v: jt.vmap(jt.grad(f))(v[None])[0]):
        assert_close(gradient(jt.tensor(X)), want)


def test_a_view_taken_under_no_grad_is_a_constant_only_to_reverse_mode():
    def f(x):
        with jt.no_grad():
            head = x[0]
        return head * 10 + x[0]

    assert [d(f)(jt.ones(1)).item() for d in (jt.jacrev, jt.jacfwd)] == [1, 11]


def test_complex_gradients_follow_pytorch(torch):
    z = normal(3, dtype=np.complex64)
    f = lambda v: ((v * v.conj().flip(0)).exp() @ v).imag
    assert_close(jt.grad(f)(jt.tensor(z)), torch.func.grad(f)(torch.tensor(z)), 1e-4)


@pytest.mark.parametrize(
    "jacobian", [jt.jacfwd, jt.jacrev, lambda *a, **k: jt.jacrev(*a, **k, chunk_size=2)]
)
def test_jacobians_nest_outputs_around_inputs(jacobian):
    f = lambda x, s: ({"scaled": x * s, "total": x.sum()}, x + 1)
    blocks, aux = jt.jit(jacobian(f, (0, 1), has_aux=True))(jt.tensor(X), jt.tensor(2.0))
    assert_close((blocks, aux), (2 * np.eye(3), X, np.ones(3), np.zeros(()), X + 1))


def test_hessian_and_a_fifth_derivative():
    assert_close(
        jt.hessian(lambda x: x.prod())(jt.tensor(X)), np.float32([[0, 3, 2], [3, 0, 1], [2, 1, 0]])
    )
    f = lambda x: (2 * x).sin()
    for derivative in (jt.grad, jt.jacfwd, jt.grad, jt.jacrev, jt.jacfwd):
        f = derivative(f)
    assert_close(f(jt.tensor(0.3)), np.float32(32 * np.cos(0.6)), 1e-4)


def test_linearize_runs_the_function_once():
    calls = []

    def f(x, y):
        calls.append(1)
        with jt.no_grad():
            product = x * y["y"]
        return product.sin(), x.argmax()

    (value, index), jvp_fn = jt.func.linearize(f, jt.tensor(X), {"y": jt.tensor(2.0)})
    tangents = jt.vmap(lambda t: jvp_fn(t, {"y": jt.tensor(1.0)})[0])(jt.eye(3))
    assert_close((value, tangents), (np.sin(2 * X), np.cos(2 * X) * (2 * np.eye(3) + X)))
    assert (index.item(), len(calls)) == (2, 1)


def test_a_tensor_kept_from_a_finished_grad_is_a_constant():
    kept = []
    jt.grad(lambda v: kept.append(v * v) or v.sum())(jt.tensor(X))
    assert_close(jt.grad(lambda v: (v * kept[0]).sum())(jt.tensor(X)), X**2)


def test_jax_tree_functions_keep_the_gradient_or_refuse():
    doubled = lambda p: jax.tree.map(lambda leaf: 2 * leaf, p)["w"].square().sum()
    assert_close(jt.grad(doubled)({"w": jt.tensor(X)}), 8 * X)
    with pytest.raises(TypeError, match="call_jax"):
        jt.grad(lambda v: jax.tree.map(jax.numpy.sin, v).sum())(jt.tensor(X))


def test_the_tape_keeps_no_values_for_views_and_writes():
    def fill(w):
        buffer = jt.zeros(50, 123)
        for i in range(10):
            buffer[i] = w
        return buffer.t()[3:].sum()

    pull = jt.vjp(fill, jt.ones(123))[1]
    assert not any(array.shape == (50, 123) for array in jax.live_arrays())
    assert pull(jt.ones(()))[0].sum().item() == 1200


@pytest.mark.parametrize("wrap", [lambda f: f, jt.jit])
def test_arguments_may_be_written_parts_of_one_storage_unless_they_overlap(wrap):
    slope = wrap(jt.grad(lambda a, b: (a.mul_(2) * b.add_(1)).sum()))
    x = jt.tensor([1.0, 2, 3, 4])
    assert slope(x[:2], x[2:]).tolist() == [8, 10]
    with pytest.raises(RuntimeError, match="shares memory"):
        slope(x[:2], x[1:3])
    with pytest.raises(RuntimeError, match="another way"):
        wrap(jt.grad(lambda a, b: (a.mul_(2) * b).sum()))(x[:2], x[1:3])
    assert x.tolist() == [2, 4, 4, 5]


def test_a_refused_write_back_changes_no_argument():
    x, repeated = jt.tensor(X), jt.ones(1).expand(3)
    with pytest.raises(RuntimeError, match="overlaps itself"):
        jt.grad(lambda a, b: (a.mul_(2) * b.mul_(2)).sum(), (0, 1))(x, repeated)
    assert_close(x, X)


@pytest.mark.parametrize("wrap", [lambda f: f, jt.jit])
def test_an_argument_with_gaps_can_be_reached_by_strides(wrap):
    def f(v):
        v.expand(2, 3)[1, 1:].mul_(3)
        return v.as_strided((2, 2), v.stride() * 2).square().sum()

    x = jt.tensor([1.0, -1, 2, -1, 3, -1])
    assert jt.grad(wrap(f))(x[::2]).tolist() == [2, 72, 54]
    assert x.tolist() == [1, -1, 6, -1, 9, -1]
    with pytest.raises(RuntimeError, match="reaches outside"):
        jt.grad(wrap(lambda v: v.as_strided((2,), (1,)).sum()))(x[::2])


def test_no_grad_decorates_each_step_of_a_generator():
    @jt.no_grad()
    def multiples(x):
        factor = yield 2 * x
        yield factor * x

    def f(x):
        steps = multiples(x)
        return next(steps) + x + steps.send(5)

    assert jt.grad(f)(jt.tensor(1.0)).item() == 1


def test_jacfwd_passes_any_aux_through_when_columns_draw_differently():
    f = jt.jacfwd(lambda x: (2 * x, [x + 1, "note"]), has_aux=True, randomness="different")
    shifted, note = f(jt.tensor(X))[1]
    assert (shifted.tolist(), note) == ([2, 3, 4], "note")


@pytest.mark.parametrize(
    "transform", [jt.grad, lambda f: jt.grad(jt.jit(f)), lambda f: jt.jit(jt.grad(f))]
)
def test_storage_offsets_in_a_differentiated_slice_count_from_its_base(transform):
    x = jt.arange(8.0)
    slope = transform(lambda v: v.as_strided((), (), 3) * (v[1:].storage_offset() + 10))
    assert slope(x[2:5]).tolist() == [0, 13, 0]
    assert slope(x[1:4]).tolist() == [0, 0, 12]
    assert slope(x[1::2]).tolist() == [0, 13, 0, 0]
    with pytest.raises(RuntimeError, match="reaches outside"):
        slope(x[4:7])
