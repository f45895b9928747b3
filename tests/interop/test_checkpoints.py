import collections
import io
import os
import pickle
import zipfile

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal, require


def saved(thing, save=jt.save):
    save(thing, file := io.BytesIO())
    return file.getvalue()


def test_dtypes_strides_aliasing_and_plain_data_come_back(tmp_path):
    base = jt.tensor(normal(3, 4))
    data = collections.OrderedDict(
        base=base,
        views=[base.t()[1:], base],
        typed=[base.to(x) for x in (jt.bfloat16, jt.float64, jt.int64, jt.bool, jt.complex64)],
        leaf=jt.ones(0, 2, requires_grad=True),
        plain=[
            1,
            2.5,
            "a",
            {3},
            None,
            jt.float16,
            jt.Size([2]),
            jt.device("cpu"),
            np.float32(2),
            tmp_path,
        ],
        array=np.asfortranarray(normal(2, 3)),
        generator=jt.Generator().manual_seed(3),
    )
    jt.save(data, tmp_path / "file")
    loaded = jt.load(tmp_path / "file", "cpu")
    for name in ("views", "typed", "array"):
        assert_close(loaded[name], data[name], 0)
    assert [x.dtype for x in loaded["typed"]] == [x.dtype for x in data["typed"]]
    assert loaded["plain"] == data["plain"] and loaded["leaf"].requires_grad
    assert loaded["generator"].initial_seed() == 3 and loaded["views"][1] is loaded["base"]
    loaded["views"][0].zero_()
    assert not loaded["base"][:, 1:].any() and loaded["views"][0].stride() == (1, 4)


def test_a_failed_save_leaves_the_old_file_and_a_good_one_its_mode_and_links(tmp_path):
    jt.save(1, path := tmp_path / "file")
    path.chmod(0o600), (link := tmp_path / "link").symlink_to(path)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        jt.save([jt.ones(9), lambda: 0], path)
    assert jt.load(path) == 1 and len(os.listdir(tmp_path)) == 2
    jt.save(2, link)
    assert jt.load(path) == 2 and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


class Calling:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("library", ["jtransforms", "torch"])
def test_code_in_a_file_runs_only_when_asked(tmp_path, library):
    data = saved(Calling(made := tmp_path / "made"), require(library).save)
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        jt.load(io.BytesIO(data))
    assert not made.exists()
    jt.load(io.BytesIO(data), weights_only=False)
    assert made.exists()


@pytest.mark.parametrize("library", ["jtransforms", "torch"])
def test_a_damaged_file_gets_a_clear_error(library):
    xp = require(library)
    data = saved(xp.full((1000,), 3.0), xp.save)
    middle = data.index(np.float32(3).tobytes() * 9)
    for damaged in (b"", b"text", data[:-30], data[:middle] + b"\1" + data[middle + 1 :]):
        with pytest.raises(pickle.UnpicklingError, match="damaged"):
            jt.load(io.BytesIO(damaged))


def test_a_later_format_is_named():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("jtransforms/version", "2")
    with pytest.raises(pickle.UnpicklingError, match="format 2.*Upgrade"):
        jt.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("zipped", [True, False])
def test_what_pytorch_wrote_opens_with_its_aliasing(torch, zipped):
    base = torch.tensor(normal(3, 4)).bfloat16()
    save = lambda thing, file: torch.save(thing, file, _use_new_zipfile_serialization=zipped)
    loaded = jt.load(
        io.BytesIO(
            saved({"a": base, "b": (base.t()[1:], 5), "c": torch.nn.Parameter(base.float())}, save)
        )
    )
    assert_close(loaded, {"a": base, "b": (base.t()[1:], 5), "c": base}, 0)
    loaded["b"][0].zero_()
    assert (
        loaded["a"].dtype is jt.bfloat16
        and not loaded["a"][:, 1:].any()
        and loaded["c"].requires_grad
    )


def test_pytorchs_own_tensors_stay_pytorchs(torch):
    base = torch.arange(4.0)
    whole, part, weight = jt.load(
        io.BytesIO(saved([base, base[1:], torch.nn.Parameter(base.clone())]))
    )
    part.zero_()
    assert whole.tolist() == [0, 0, 0, 0] and type(weight) is torch.nn.Parameter and weight[3] == 3


def test_what_safetensors_wrote_opens(torch):
    tensors = {
        "a": torch.ones(2, 3).bfloat16(),
        "b": torch.tensor(2**40),
        "c": torch.zeros(0).bool(),
    }
    loaded = jt.load(io.BytesIO(require("safetensors.torch").save(tensors)))
    assert_close(loaded, tensors, 0)
    assert [x.dtype for x in loaded.values()] == [jt.bfloat16, jt.int64, jt.bool]
