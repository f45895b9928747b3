import copy
import functools
import io
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.dispatch.operator import OPERATORS
from support import assert_close, normal


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        public = ("jtransforms", "jtransforms.serialization", "jtransforms.return_types")
        assert module in public or module.split(".")[0] in ("numpy", "_codecs")
        return super().find_class(module, name)


def pickled(tree, protocol=pickle.HIGHEST_PROTOCOL):
    return PublicOnly(io.BytesIO(pickle.dumps(tree, protocol))).load()


both = pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])


def views_of(base):
    return [base, base.t(), base[1:, ::2], base[2, 1], base[0].expand(2, 4), base.diagonal()]


@both
def test_views_keep_their_strides_and_alias_each_other_alone(duplicate):
    data = normal(4, 3)
    originals = views_of(jt.tensor(data).t().clone())
    copies = duplicate(originals)
    for ours, original in zip(copies, originals, strict=True):
        assert ours.stride() == original.stride()
        assert ours.storage_offset() == original.storage_offset()
    copies[1][:, 1:].mul_(2)
    assert_close(originals[0], data.T)
    assert_close(copies, views_of(jt.tensor(data.T * np.float32([[1], [2], [2]]))))


@both
def test_reinterpreting_views_stay_views(duplicate):
    z, ones = jt.tensor([1 + 2j, 3 + 4j]), jt.ones(2)
    z, conjugate, negated, ones, bits = duplicate(
        [z, z.conj(), z.conj().imag, ones, ones.view(jt.int32)]
    )
    negated[0] = 5
    bits[0] = 0
    assert conjugate.is_conj() and conjugate.tolist() == [1 + 5j, 3 - 4j]
    assert (z.tolist(), ones.tolist()) == ([1 - 5j, 3 + 4j], [0, 1])


@both
def test_a_shared_buffer_is_never_donated(duplicate):
    original = jt.zeros(2**14)
    twin = duplicate(original)
    for position, tensor in enumerate([original, twin, original, twin]):
        tensor[position] = 1
    assert (original[:4].tolist(), twin[:4].tolist()) == ([1, 0, 1, 0], [0, 1, 0, 1])


@both
def test_every_type_and_empty_tensors_survive(duplicate, both_widths):
    for dtype in (jt.bool, jt.uint8, jt.int64, jt.float16, jt.bfloat16, jt.complex64):
        twin = duplicate(jt.tensor([0, 1], dtype=dtype))
        assert (twin.dtype, twin.tolist()) == (dtype, [0, 1])
    assert duplicate(jt.ones(3, 2)[3:]).shape == (0, 2)
    assert duplicate(jt.tensor(2.5)).item() == 2.5


@pytest.mark.parametrize("protocol", [2, 5])
def test_small_types_name_only_public_constructors(protocol):
    things = [jt.bfloat16, jt.Size([2, 3]), jt.device("cuda:1"), jt.channels_last, jt.jagged]
    twins = pickled(things, protocol)
    assert twins == things and list(map(type, twins)) == list(map(type, things))
    assert copy.deepcopy(things) == things
    assert pickled(jt.tensor([[1, 3]]).max(1), protocol).indices.tolist() == [1]
    assert pickled(jt.Generator().manual_seed(3)).initial_seed() == 3


def test_every_named_tuple_result_has_a_public_name():
    for op in OPERATORS.values():
        scope = vars(sys.modules[op.function.__module__])
        for name in str(op.function.__annotations__.get("return")).split(" | "):
            if hasattr(scope.get(name), "_fields"):
                assert scope[name] is getattr(jt.return_types, name)


def test_a_stored_pickle_of_format_1_opens():
    with (Path(__file__).parent / "format_1.pickle").open("rb") as file:
        saved = PublicOnly(file).load()
    assert saved["base"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (saved["column"].stride(), saved["column"].storage_offset()) == ((3,), 1)
    saved["column"].zero_()
    assert saved["base"].tolist() == [[0, 0, 2], [3, 0, 5]]
    assert (saved["half"].dtype, saved["half"].tolist()) == (jt.bfloat16, [1.5, -2])
    assert saved["conjugate"].tolist() == [1 - 2j]
    assert saved["max"].indices.tolist() == [2, 2]
    assert saved["rest"] == (jt.int64, jt.Size([2, 3]), jt.device("cpu"), jt.channels_last)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        jt.serialization.rebuild_storage(2, "float32", np.ones(1), (1,))


def test_64_bit_data_comes_back_whole():
    wide = jt.tensor([0.1, 2.0], dtype=jt.float64)
    plain, bits, large = pickle.loads(
        pickle.dumps([wide[:1], wide.view(jt.int32), jt.tensor(2**40)])
    )
    assert (plain.item(), large.item()) == (0.1, 2**40)
    assert bits.tolist() == np.array([0.1, 2.0]).view(np.int32).tolist()


@pytest.mark.parametrize("transform", [jt.vmap, jt.grad, jax.jit])
def test_a_live_tensor_cannot_be_pickled(transform):
    with pytest.raises((TypeError, RuntimeError), match="Pickling.*Return it"):
        transform(pickle.dumps)(jt.ones(2))


def test_a_shallow_copy_shares_the_elements_but_not_the_shape():
    x = jt.zeros(2, 3)
    twin = copy.copy(x)
    twin.t_()[2] = 1
    assert x.tolist() == [[0, 0, 1]] * 2


def copy_and_write(x):
    whole, tail, constant = copy.deepcopy([x, x[1:], x.detach()])
    tail.mul_(3)
    return (whole * constant).sum() + x.sum()


@pytest.mark.parametrize("compile", [lambda f: f, jt.jit, jax.jit])
def test_deepcopy_works_inside_transforms(compile):
    data = normal(2, 3)
    x, scale = jt.tensor(data), np.float32([1, 9, 9])
    assert_close(compile(jt.vmap(copy_and_write))(x), (data**2 * scale + data).sum(1))
    assert_close(compile(jt.vmap(jt.grad(copy_and_write)))(x), data * scale + 1)
    assert_close(x, data)


def public(path):
    return functools.reduce(getattr, path.split("."), jt)


def test_the_functions_and_classes_that_a_release_pickled_open():
    saved = pickle.loads((Path(__file__).parent / "format_1_names.pickle").read_bytes())
    assert saved.pop("FloatTensor")([1]).dtype == jt.float32
    assert len(saved) > 700
    assert [path for path, found in saved.items() if found is not public(path)] == []


@pytest.mark.parametrize("path", ["Tensor", "no_grad", "vmap", "tanh", "nn.functional.gelu"])
def test_functions_and_classes_are_pickled_by_their_public_path(path):
    module, _, name = f"jtransforms.{path}".rpartition(".")
    assert pickle.dumps(public(path), 0).decode().split()[:2] == [f"c{module}", name]
