"""Every view against PyTorch: its geometry, what it aliases, and writes through it."""

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, leaves, normal

BASE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
COMPLEX = normal(2, 3, dtype=np.complex64)

VIEWS = {
    "view": lambda xp, x: x.view(-1, 4),
    "reshape with gaps": lambda xp, x: x[..., :2].reshape(6, 2),
    "reshape that copies": lambda xp, x: x.mT.reshape(6, 4),
    "flatten": lambda xp, x: x.flatten(1),
    "ravel that copies": lambda xp, x: x[..., ::2].ravel(),
    "unflatten": lambda xp, x: x.unflatten(-1, (2, -1)),
    "squeeze": lambda xp, x: x[:1, :, 1:2].squeeze(),
    "squeeze some": lambda xp, x: x[:1, :, 1:2].squeeze((1, 2)),
    "unsqueeze": lambda xp, x: x.mT.unsqueeze(1),
    "permute": lambda xp, x: x.permute(2, 0, 1),
    "movedim": lambda xp, x: x.movedim((0, 1), (-1, 0)),
    "t": lambda xp, x: x[1].t(),
    "select": lambda xp, x: x.select(1, -1),
    "narrow": lambda xp, x: x.narrow(2, xp.tensor(-3), 2),
    "steps": lambda xp, x: x[:, ::2, 1::2],
    "empty": lambda xp, x: x[:, 2:2],
    "unbind": lambda xp, x: x.unbind(1)[2],
    "split": lambda xp, x: x.split(split_size=3, dim=2)[1],
    "chunk": lambda xp, x: x.chunk(2, 1)[1],
    "tensor_split": lambda xp, x: x.tensor_split([3, 1], 2)[2],
    "dsplit": lambda xp, x: x.dsplit(sections=2)[1],
    "diagonal": lambda xp, x: x.diagonal(-1, 2, 1),
    "unfold": lambda xp, x: x.unfold(2, 1, 3),
    "part of an overlapping unfold": lambda xp, x: x.unfold(2, 3, 1)[:, :, 1],
    "expand": lambda xp, x: x[:, 1:2].expand(1, -1, 1, 4),
    "part of an expand": lambda xp, x: x[:, 1:2].expand(2, 5, 4)[:, 3],
    "as_strided": lambda xp, x: x.as_strided((3, 2), (2, 7), 1),
    "as_strided beyond a view": lambda xp, x: x[1].t().as_strided((2, 2), (5, 1), 3),
    "as_strided at a view's offset": lambda xp, x: x[1, 1].as_strided((2, 2), (1, 3)),
    "same width": lambda xp, x: x.mT.view(xp.int32),
    "narrower": lambda xp, x: x[1].view(xp.int16)[:, 1::2],
    "wider": lambda xp, x: x[..., 2:].view(xp.complex64),
    "view_as_complex": lambda xp, x: xp.view_as_complex(x[..., 2:]),
    "detach": lambda xp, x: x[1].detach(),
    "data": lambda xp, x: x[1].data,
    "negated": lambda xp, x: x[1]._neg_view(),
    "atleast_3d": lambda xp, x: xp.atleast_3d(x[1, 1]),
    "contiguous": lambda xp, x: x[1].contiguous(),
    "contiguous that copies": lambda xp, x: x.mT.contiguous(),
    "to": lambda xp, x: x.mT.to(xp.float32, memory_format=xp.contiguous_format),
    "to that copies": lambda xp, x: x.mT.to(xp.int32),
    "clone": lambda xp, x: x.mT[:, 1:].clone(),
}
COMPLEX_VIEWS = {
    "view_as_real": lambda xp, x: xp.view_as_real(x.t()),
    "real": lambda xp, x: x.real,
    "imag": lambda xp, x: x[1].imag,
    "conj": lambda xp, x: x.conj()[1],
    "imag of conj": lambda xp, x: x.conj().imag,
    "mH": lambda xp, x: x.mH,
    "as_strided of conj": lambda xp, x: x.conj().as_strided((2,), (3,), 1),
    "resolve_conj": lambda xp, x: x.mH.resolve_conj(),
}


def geometry(x):
    flags = x.is_contiguous(), x.is_conj(), x.is_neg()
    return tuple(x.shape), x.stride(), x.storage_offset(), flags


def snapshot(*tensors):
    return [leaf.copy() for leaf in leaves(tensors)]


@pytest.mark.parametrize("name", VIEWS | COMPLEX_VIEWS)
def test_view_has_pytorchs_geometry_and_aliasing(torch, name):
    def run(xp):
        base = xp.tensor(BASE if name in VIEWS else COMPLEX)
        view = (VIEWS | COMPLEX_VIEWS)[name](xp, base)
        seen = snapshot(view)
        view.copy_(xp.tensor((10 * normal(*view.shape, seed=3)).astype(seen[0].dtype)))
        seen += snapshot(base, view)
        base.fill_(2)
        return geometry(view), view._base is base, seen + snapshot(view)

    got, want = run(jt), run(torch)
    assert got[:2] == want[:2]
    assert_close(got[2], want[2], tol=0)


@pytest.mark.parametrize("name", ["steps", "diagonal", "part of an overlapping unfold"])
def test_writes_through_views_differentiate_and_batch(name):
    def function(xp, x):
        VIEWS[name](xp, x).mul_(3)
        return x

    check_op(function, BASE)


METADATA = {
    "transpose_": lambda xp, x: x.transpose_(0, -1),
    "t_": lambda xp, x: x.t_(),
    "unsqueeze_ and squeeze_": lambda xp, x: x.unsqueeze_(1).unsqueeze_(0).squeeze_(2),
    "as_strided_": lambda xp, x: x.as_strided_((2, 2), (1, 5), 2),
    "resize_ smaller": lambda xp, x: x.resize_(5),
    "resize_ larger": lambda xp, x: x.resize_(4, 4),
    "resize_ channels last": lambda xp, x: x.resize_(1, 2, 3, 2, memory_format=xp.channels_last),
    "set_": lambda xp, x: x.set_(x._base[0].t()),
    "set_ with a size": lambda xp, x: x.set_(x._base, 3, (2, 2), (1, 4)),
    "set_ to nothing": lambda xp, x: x.set_(),
}


@pytest.mark.parametrize("change", METADATA.values(), ids=METADATA)
def test_metadata_changes_move_one_handle(torch, change):
    def run(xp):
        base = xp.tensor(BASE)
        view, sibling = base[1], base[1]
        assert change(xp, view) is view
        view.copy_(xp.tensor(normal(*view.shape)))
        return geometry(view), geometry(sibling), snapshot(view, sibling, base)

    got, want = run(jt), run(torch)
    assert got[:2] == want[:2]
    assert_close(got[2], want[2], tol=0)


def test_growing_keeps_the_elements_and_adds_zeros():
    assert jt.tensor([1, 2]).resize_(2, 2).tolist() == [[1, 2], [0, 0]]


def test_a_scalar_fills_a_view_that_overlaps_itself():
    x = jt.zeros(6)
    x[:1].expand(3).fill_(1)
    x[2:].unfold(0, 3, 1).fill_(2)
    assert x.tolist() == [1, 0, 2, 2, 2, 2]


COPIES = {
    "alias_copy": (),
    "as_strided_copy": ((2, 2), (1, 5), 2),
    "detach_copy": (),
    "diagonal_copy": (1,),
    "expand_copy": ((2, 4, 3),),
    "narrow_copy": (0, 1, 2),
    "select_copy": (1, -1),
    "slice_copy": (0, -3, 9, 2),
    "split_copy": (3,),
    "split_with_sizes_copy": ([1, 3],),
    "squeeze_copy": (),
    "t_copy": (),
    "unbind_copy": (1,),
    "unfold_copy": (0, 2, 1),
    "view_copy": ((2, 6),),
}


@pytest.mark.parametrize("name", COPIES)
def test_copy_forms_are_contiguous_and_alias_nothing(torch, name):
    x = jt.tensor(BASE)[1].t()
    got = getattr(jt, name)(x, *COPIES[name])
    x.zero_()
    assert_close(got, getattr(torch, name)(torch.tensor(BASE)[1].t(), *COPIES[name]))
    for part in got if isinstance(got, tuple) else [got]:
        assert part.is_contiguous() and part._base is None


@pytest.mark.parametrize("offset", [None, 9])
def test_as_strided_scatter_addresses_the_storage(torch, offset):
    def run(xp):
        base = xp.tensor(BASE)
        return base[1].t().as_strided_scatter(-xp.ones(2, 2), (2, 2), (1, 5), offset), base

    assert_close(run(jt), run(torch))


def test_as_strided_scatter_keeps_examples_apart():
    scatter = lambda x: x.as_strided_scatter(-jt.ones(2), (2,), (3,))
    rows = jt.tensor(BASE).view(12, 2)[:2]  # each example's second target lies in the next row
    assert jt.vmap(scatter)(rows).tolist() == [[-1, 1], [-1, 3]]


def test_as_strided_scatter_has_no_gradient_where_it_overwrites():
    total = lambda x, src: x.as_strided_scatter(src, (2,), (2,)).sum()
    assert_close(jt.grad(total, (0, 1))(jt.ones(4), jt.ones(2)), [np.r_[0, 1, 0, 1], np.ones(2)])


BAD_CALLS = [
    lambda xp, x: x.mT.view(-1),
    lambda xp, x: x.view(5, -1),
    lambda xp, x: x.view(-1, -1),
    lambda xp, x: x.mT.view(xp.int16),
    lambda xp, x: x[..., 1:3].view(xp.complex64),
    lambda xp, x: xp.view_as_complex(x),
    lambda xp, x: xp.view_as_real(x),
    lambda xp, x: x.imag,
    lambda xp, x: x.permute(0, 0, 1),
    lambda xp, x: x.expand(2, 6, 4),
    lambda xp, x: x.select(0, 2),
    lambda xp, x: x.narrow(2, 3, 2),
    lambda xp, x: x.split([1, 2]),
    lambda xp, x: x.unfold(2, 5, 1),
    lambda xp, x: x.diagonal(0, 1, -2),
    lambda xp, x: x.t_(),
    lambda xp, x: x.transpose_(0, 3),
    lambda xp, x: x.unsqueeze_(5),
    lambda xp, x: x.as_strided_((5, 5), (5, 1)),
    lambda xp, x: x.as_strided_((2,), (-1,)),
    lambda xp, x: x.resize_(-1),
    lambda xp, x: x.resize_(2**40, 2**40),
    lambda xp, x: x.resize_(30, 2, memory_format=xp.channels_last),
    lambda xp, x: x.set_(x.int()),
    lambda xp, x: x.copy_(x.mT),
    lambda xp, x: x.fill_(x[0, 0]),
    lambda xp, x: x[:1].expand(2, 3, 4).copy_(xp.ones(2, 3, 4)),
    lambda xp, x: x.view(xp.int32).add_(0.5),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_calls_raise_what_pytorch_raises_and_change_nothing(torch, call):
    with pytest.raises(Exception) as want:
        call(torch, torch.tensor(BASE))
    x = jt.tensor(BASE)
    before = geometry(x)
    with pytest.raises(want.type):
        call(jt, x)
    assert geometry(x) == before
    assert_close(x, BASE, tol=0)


def test_writing_different_values_to_overlapping_windows_is_refused():
    x = jt.zeros(4)
    with pytest.raises(RuntimeError, match="overlaps itself"):
        x.unfold(0, 3, 1).copy_(jt.ones(2, 3))
    assert x.tolist() == [0] * 4


def test_conversions_match_pytorch(both_widths):
    data = np.float32([-1.7, 0, 2.5])
    names = ("bool", "char", "short", "long", "half", "bfloat16", "cfloat")
    convert = lambda xp, x: [getattr(x, name)() for name in names] + [x.type_as(x.short())]
    check_op(convert, data, grad=False, vmap=False)


def test_conversions_to_python_and_numpy():
    x = jt.tensor([[2.5]])
    assert (int(x), float(x), complex(x), bool(x), x.item()) == (2, 2.5, 2.5, True, 2.5)
    snapshot = x.numpy()
    x.zero_()
    assert snapshot.tolist() == [[2.5]] and not snapshot.flags.writeable
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(jt.ones(2))
    with pytest.raises(TypeError):
        range(x)


@pytest.mark.parametrize("run", [lambda f: f, jt.jit], ids=["eager", "jit"])
def test_as_strided_keeps_to_its_example(run):
    data = np.arange(24.0).reshape(6, 4)
    x = jt.tensor(data)[:5]
    for dim, view in [
        (0, lambda row: row.as_strided((5,), (1,))),
        (0, lambda row: row[2:].as_strided((3,), (1,))),
        (0, lambda row: row.as_strided((2,), (1,), 3)),
        (1, lambda column: column.as_strided((2,), (1,))),
        (0, lambda row: jt.vmap(lambda pair: pair.as_strided((2,), (2,)))(row.view(2, 2))),
        (0, lambda row: jt.vmap(lambda _: row.as_strided((5,), (1,)))(row)),
    ]:
        for mapped in (run(jt.vmap(view, dim)), jt.vmap(run(view), dim)):
            with pytest.raises(RuntimeError, match="another example"):
                mapped(x)
    pair = run(jt.vmap(lambda row, i: row[i].as_strided((2,), (2,))))
    assert pair(x[:2], jt.tensor([1, 0])).tolist() == [[1, 3], [4, 6]]
    with pytest.raises(RuntimeError, match="another example"):
        pair(x[:2], jt.tensor([2, 0]))
    for dim, view, given, want in [
        (0, lambda row: row[:1].as_strided((3,), (1,)), x, data[:5, :3]),
        (0, lambda row: row[3:].as_strided((2,), (2,), 1), x, data[:5, 1::2]),
        (1, lambda column: column.as_strided((2,), (8,)), x, data[:3:2].T),
        (0, lambda row: row.as_strided((4,), (1,)), x[:, :2], data[:5]),
    ]:
        np.testing.assert_array_equal(run(jt.vmap(view, dim))(given), want)
