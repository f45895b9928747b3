import jtransforms as jt


def inside(transform, x, look):
    seen = []
    transform(lambda v: (seen.append(look(v)), v.sum())[1])(x)
    return seen[0]


def test_plain_tensors_show_their_values():
    assert repr(jt.tensor([1, 2])) == "tensor([1, 2])"
    assert f"{jt.tensor(0.5):.2f}" == "0.50"


def test_wrapped_tensors_show_their_levels():
    text = inside(lambda f: jt.vmap(jt.grad(f)), jt.ones(2), repr)
    assert " ".join(text.split()) == (
        "TensorWrapper(level=2, grad, value= BatchedTensor(level=1, bdim=0, value= tensor([1., 1.]) ) )"
    )


def test_dump_shows_levels_and_dead_wrappers(capsys):
    inside(lambda f: jt.vmap(jt.grad(f), 1), jt.ones(2, 3), jt.func.dump_tensor)
    jt.func.dump_tensor(inside(jt.grad, jt.ones(2), lambda v: v * 2))
    for look in (lambda v: v, lambda v: v * 2):
        escaped = inside(jt.vmap, jt.ones(2), look)
        jt.func.dump_tensor(escaped)
        assert "escaped" in repr(escaped)
    assert capsys.readouterr().out.splitlines() == [
        "TensorWrapper(level=2, grad, value=BatchedTensor(level=1, bdim=1, value=Tensor[2, 3]))",
        "TensorWrapper(dead, grad, value=Tensor[2])",
        *["BatchedTensor(dead, bdim=0, value=Tensor[2])"] * 2,
    ]


def test_debug_unwrap_takes_off_one_wrapper_or_all():
    look = lambda v: [tuple(jt.func.debug_unwrap(v, recurse=r).shape) for r in (False, True)]
    assert inside(lambda f: jt.vmap(jt.vmap(f)), jt.ones(2, 3, 4), look) == [(3, 4), (2, 3, 4)]


def test_print_options_last_until_a_profile_resets_them():
    jt.set_printoptions(precision=1, sci_mode=True)
    shown = repr(jt.tensor([0.123]))
    jt.set_printoptions(profile="default")
    assert (shown, repr(jt.tensor([0.123]))) == ("tensor([1.2e-01])", "tensor([0.123])")
