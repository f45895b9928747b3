import copy
import pickle

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

nested = jt.nested
PARTS = [normal(2, 3), normal(0, 3), normal(4, 3, seed=1)]


def test_jagged_metadata():
    x = nested.nested_tensor(PARTS, layout=jt.jagged)
    assert (x.is_nested, x.layout, x.dim(), x.numel(), len(x)) == (True, jt.jagged, 3, 18, 3)
    assert (x.size(0), x.size(-1), x.offsets().tolist(), x.lengths()) == (3, 3, [0, 2, 2, 6], None)
    assert_close(x.values(), np.concatenate(PARTS))
    assert "size=(3, *, 3)" in repr(x)
    assert x.shape == nested.nested_tensor(PARTS, layout=jt.jagged).shape


def test_strided_metadata():
    x = nested.nested_tensor([jt.ones(0, 3), jt.ones(2, 3), jt.ones(1, 3)])
    assert (x.layout, x.dim(), x.numel(), x.size(2), x.is_contiguous()) == (
        jt.strided,
        3,
        9,
        3,
        True,
    )
    assert x._nested_tensor_storage_offsets().tolist() == [0, 0, 6]
    assert not x.transpose(1, 2).is_contiguous()
    for ask in (lambda: x.size(1), x.size, x.stride):
        with pytest.raises(RuntimeError):
            ask()


def test_empty_and_scalar_components():
    empty, scalars = nested.nested_tensor([]), nested.nested_tensor([1.0, 2.0])
    assert (empty.dim(), empty.size(0), empty.numel(), empty.unbind()) == (1, 0, 0, ())
    assert (scalars.dim(), scalars.numel()) == (1, 2)
    assert (scalars * 2).to_padded_tensor(0).tolist() == [2, 4]
    for layout in (jt.strided, jt.jagged):
        blank = nested.nested_tensor([jt.ones(0, 2)] * 2, layout=layout)
        assert blank.to_padded_tensor(0).shape == (2, 0, 2)
        assert blank.sum(1).tolist() == [[0, 0], [0, 0]]


def test_numel_overflow():
    x = nested.nested_tensor_from_buffer(jt.ones(1), [[2**62]] * 2, [[0]] * 2, [0, 0])
    with pytest.raises(RuntimeError, match="overflows"):
        x.numel()


def test_constructors_view_their_buffer():
    buffer = jt.arange(6.0)
    rows = nested.nested_tensor_from_jagged(buffer, jt.tensor([1, 2, 5]))
    table = nested.nested_tensor_from_buffer(buffer, [[2, 1], [2, 2]], [[1, 1], [1, 2]], [0, 2])
    rows.mul_(10)
    table[1][0].zero_()
    assert buffer.tolist() == rows.values().tolist() == [0, 10, 0, 30, 0, 5]
    assert table.detach().tolist() == [[[0], [10]], [[0, 0], [30, 5]]]


def test_padding_narrow_and_masked_select():
    dense = jt.arange(6.0).view(2, 3)
    for layout in (jt.strided, jt.jagged):
        x = nested.narrow(dense, 1, jt.tensor([1, 0]), jt.tensor([1, 2]), layout)
        assert nested.to_padded_tensor(x, -1).tolist() == [[1, -1], [3, 4]]
        assert x.to_padded_tensor(9, (3, 3)).tolist() == [[1, 9, 9], [3, 4, 9], [9, 9, 9]]
    for select in (nested.masked_select, jt.jit(nested.masked_select)):
        assert select(dense, dense % 2 == 1).tolist() == [[1], [3, 5]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nested.nested_tensor([jt.ones(1), jt.ones(1, 2)]), "component 1"),
        (
            lambda: nested.nested_tensor([jt.ones(1, 1), jt.ones(2, 2)], layout=jt.jagged),
            "component 1",
        ),
        (lambda: nested.nested_tensor_from_buffer(jt.ones(2, 2), [[4]]), "1-D.*2 dimensions"),
        (
            lambda: nested.nested_tensor_from_buffer(jt.ones(4), [[1], [-1]]),
            "component 1.*negative",
        ),
        (lambda: nested.nested_tensor_from_buffer(jt.ones(4), [[3], [2]]), "component 1.*past"),
        (
            lambda: nested.nested_tensor_from_jagged(jt.ones(6), [0, 4, 2, 6]),
            "component 1.*decrease",
        ),
        (lambda: nested.nested_tensor_from_jagged(jt.ones(6), [0, 2, 7]), "component 1.*past"),
        (lambda: nested.nested_tensor_from_jagged(jt.ones(6), [0, 2, 6], [3, 1]), "0 overlaps"),
        (lambda: nested.narrow(jt.ones(2, 3), 1, 1, [2, 3], jt.jagged), "component 1"),
        (
            lambda: jt.jit(nested.nested_tensor_from_jagged)(jt.ones(6), jt.tensor([0, 7])),
            "0.*past",
        ),
    ],
)
def test_bad_metadata_names_the_component(build, message):
    with pytest.raises(RuntimeError, match=message):
        build()


@pytest.mark.parametrize("layout", [jt.strided, jt.jagged])
def test_copies_and_pytrees(layout):
    x = nested.nested_tensor(PARTS, layout=layout)[:, 1:].transpose(1, 2)
    want = [part[1:].T for part in PARTS]
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), jax.jit(lambda n: n)(x)):
        assert twin.layout is layout
        assert_close(list(twin.unbind()), want)
        twin.zero_()
    assert_close(list(jax.tree.map(lambda leaf: -leaf, x).unbind()), [-part for part in want])
    (leaf,) = jax.tree.leaves(nested.nested_tensor(PARTS, layout=layout))
    assert leaf.size == 18
