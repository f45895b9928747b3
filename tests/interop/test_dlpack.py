import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal, require

#: Large enough for a write to donate the old buffer.
LARGE = 2**14


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex64"])
def test_a_view_makes_the_round_trip_through_pytorch(torch, dtype):
    source = torch.arange(12).view(3, 4).to(getattr(torch, dtype)).t()
    ours = jt.from_dlpack(source)
    assert ours.dtype == getattr(jt, dtype)
    back = torch.from_dlpack(ours[1:, ::2].cpu())
    assert back.dtype == source.dtype
    assert torch.equal(back, source[1:, ::2])


def test_writes_on_either_side_of_an_export_stay_there(torch):
    ours = jt.zeros(LARGE, device="cpu")
    twin, theirs = ours.clone(), torch.from_dlpack(ours)
    theirs[0] = 1
    ours[1] = 2
    assert (ours[:2].tolist(), theirs[:2].tolist(), twin[:2].tolist()) == ([0, 2], [1, 0], [0, 0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_writes_on_either_side_of_an_import_stay_there(torch, dtype):
    theirs = torch.zeros(LARGE, dtype=getattr(torch, dtype))
    ours = jt.from_dlpack(theirs)
    theirs[0] = 1
    ours[1] = 2
    ours[2] = 3
    assert (ours[:3].tolist(), theirs[:3].tolist()) == ([0, 2, 3], [1, 0, 0])


def test_an_import_survives_the_donation_of_its_source():
    source = jnp.ones(LARGE) * 2
    ours = jt.from_dlpack(source)
    jax.jit(lambda x: x * 0, donate_argnums=0)(source).block_until_ready()
    assert ours.min().item() == 2
    assert_close(jnp.from_dlpack(ours), np.full(LARGE, 2))


def test_any_strides_come_in_and_wide_integers_stay_whole():
    source = np.broadcast_to(np.arange(6)[::-2], (2, 3))
    assert jt.from_dlpack(source).tolist() == [[5, 3, 1]] * 2
    wide = jt.from_dlpack(np.array([2**40 + 1]))
    assert wide.tolist() == np.from_dlpack(wide.cpu()).tolist() == [2**40 + 1]


def test_a_request_to_share_memory_is_refused():
    with pytest.raises(BufferError, match="copy=False"):
        jt.from_dlpack(np.ones(2), copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(jt.ones(2), copy=False)
    with pytest.raises(TypeError, match="not a capsule"):
        jt.from_dlpack(np.ones(2).__dlpack__())


@pytest.mark.parametrize("export", [np.from_dlpack, np.asarray])
@pytest.mark.parametrize("transform", [jt.vmap, jt.grad, jax.jit])
def test_a_live_tensor_cannot_be_exported(transform, export):
    with pytest.raises((TypeError, RuntimeError), match="vmap|jit"):
        transform(export)(jt.ones(2))


def test_a_numpy_array_keeps_its_values_and_is_read_only():
    ours = jt.zeros(LARGE)
    seen = np.asarray(ours)
    ours[0] = 1
    assert not seen.any() and not seen.flags.writeable
    assert np.array(ours).flags.writeable
    assert np.asarray(ours[:2], np.int8).tolist() == [1, 0]


@pytest.mark.parametrize("kind", [int, float, complex])
def test_a_number_from_several_elements_is_a_value_error(kind):
    with pytest.raises(ValueError, match="exactly one element"):
        kind(jt.ones(2))


def test_matplotlib_draws_tensors():
    require("matplotlib")
    from matplotlib.figure import Figure

    data = normal(4, 3)
    x, figure = jt.tensor(data), Figure(figsize=(2, 2))
    axes = figure.subplots()
    assert_close(axes.plot(x[:, 0], x[:, 1])[0].get_xydata(), data[:, :2])
    assert_close([line.get_ydata() for line in axes.plot(x[:, 0], x)], list(data.T))
    assert_close(axes.scatter(x[:, 0], x[:, 1], c=x[:, 2]).get_offsets().data, data[:, :2])
    assert_close(axes.imshow(x.t()).get_array().data, data.T)
    assert_close(axes.hist(x.flatten(), bins=3)[0], np.histogram(data, 3)[0])
    assert_close([bar.get_height() for bar in axes.bar(range(4), x[:, 0])], list(data[:, 0]))
    figure.savefig(io.BytesIO())
