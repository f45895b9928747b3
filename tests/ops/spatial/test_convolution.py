"""Convolutions against PyTorch and against loops, and their fast paths against the plain one."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.ops.spatial import convolution_kernels, convolution_patches
from jtransforms.ops.spatial.windows import Slide
from support import assert_close, check_op, check_vmap, normal

F = jt.nn.functional


def test_conv1d_is_a_sum_over_taps(both_widths):
    x, w, b = normal(2, 3, 8), normal(4, 3, 3), normal(4)
    want = sum(np.einsum("ncl,oc->nol", x[..., k : k + 6 : 2], w[..., k]) for k in range(3))
    assert_close(F.conv1d(x, w, b, stride=2), want + b[:, None])


@pytest.mark.parametrize(
    ("name", "x", "w", "options"),
    [
        ("conv1d", (4, 9), (6, 2, 2), dict(padding="same", dilation=3, groups=2)),
        ("conv2d", (2, 3, 7, 6), (6, 1, 3, 2), dict(stride=(2, 3), padding=(3, 0), groups=3)),
        ("conv3d", (1, 2, 4, 3, 5), (6, 2, 2, 1, 3), dict(stride=2)),
        (
            "conv_transpose2d",
            (2, 4, 3, 4),
            (4, 3, 2, 3),
            dict(stride=(2, 1), padding=1, output_padding=1, groups=2, dilation=2),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_convolutions_match_pytorch(name, x, w, options):
    function = lambda xp, *args: getattr(xp, name)(*args, **options)
    check_op(function, normal(*x), normal(*w), normal(6), vmap=False)


def test_complex_and_integer_convolutions_match_pytorch():
    x, w = normal(1, 2, 4, dtype=np.complex64), normal(2, 2, 2, dtype=np.complex64)
    function = lambda xp, x, w: xp.conv_transpose1d(x, w, stride=2)
    check_op(function, x, w, vmap=False)
    check_op(function, (4 * x.real).astype(np.int64), (4 * w.real).astype(np.int64), vmap=False)


@pytest.mark.parametrize("in_dims", [(0, None, None), (None, -1, None), (None, None, 1), (1, 0, 0)])
def test_convolution_and_its_backward_steps_batch_like_a_loop(in_dims):
    def steps(xp, x, w, g):
        y, pull = xp.vjp(lambda x, w: xp.conv1d(x, w, stride=2, groups=2), x, w)
        return y, pull(g)

    check_vmap(steps, normal(2, 4, 6), normal(6, 2, 3), normal(2, 6, 2), in_dims=in_dims)


def test_nested_vmaps_batch_like_loops():
    x, w = normal(2, 3, 1, 2, 5), normal(2, 4, 2, 2)
    got = jt.vmap(jt.vmap(F.conv1d, (0, None)))(jt.tensor(x), jt.tensor(w))
    want = sum(np.einsum("abncl,aoc->abnol", x[..., k : k + 4], w[..., k]) for k in range(2))
    assert_close(got, want)


def test_second_derivatives_match_pytorch():
    def gradients(xp, x, w):
        loss = lambda x, w: xp.conv1d(x, w, stride=2, padding=1, groups=2).abs().square().sum()
        return xp.func.grad(loss, (0, 1))(x, w)

    x, w = normal(2, 2, 5, dtype=np.complex64), normal(4, 1, 2, dtype=np.complex64)
    check_op(gradients, x, w, vmap=False, tol=1e-4)


def test_an_empty_batch_gives_empty_results_and_zero_gradients():
    x, w = jt.zeros(0, 2, 5), jt.ones(3, 2, 2)
    assert F.conv1d(x, w).shape == (0, 3, 4)
    assert_close(jt.grad(lambda w: F.conv1d(x, w).sum())(w), np.zeros((3, 2, 2)))


def test_a_channels_last_input_gives_a_channels_last_result():
    x = jt.zeros(2, 5, 5, 3).permute(0, 3, 1, 2)
    assert F.conv2d(x, jt.zeros(4, 3, 2, 2), jt.zeros(4)).stride() == (64, 1, 16, 4)


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((2, 2, 2), {}, "to have 2 channels"),
        ((2, 3, 6), {}, "kernel spans"),
        ((2, 3, 2), dict(padding="same", stride=2), "stride of 1"),
        ((2, 3, 2), dict(padding=-1), "at least 0"),
        ((2, 1, 2), dict(groups=3), "multiple of groups"),
    ],
)
def test_bad_arguments_are_refused(w, options, message):
    with pytest.raises(RuntimeError, match=message):
        F.conv1d(jt.zeros(1, 3, 5), jt.zeros(w), **options)


@pytest.mark.parametrize(
    ("by_patches", "tile"), [(True, 2**18), (True, 400), (False, 2**18), (False, 90)]
)
def test_every_path_gives_the_values_and_derivatives_of_xlas_convolution(
    monkeypatch, by_patches, tile
):
    """The small tiles do not divide the five examples."""
    monkeypatch.setattr(convolution_kernels, "prefers_patches", lambda *_, **__: by_patches)
    monkeypatch.setattr(convolution_patches, "TILE_ELEMENTS", tile)
    static = dict(window=(Slide(2, 2, 2, 1, 0), Slide(3, 1, 1, 3, -1)), groups=2)
    x, w, y = normal(2, 5, 2, 5, 5), normal(2, 4, 1, 2, 3), normal(2, 5, 4, 2, 5)

    @jax.vmap
    def plain(x, w):
        options = dict(rhs_dilation=(2, 1), feature_group_count=2, precision="highest")
        return jax.lax.conv_general_dilated(x, w, (2, 1), [(1, 0), (3, -1)], **options)

    def expected(x, w, y):
        result, pull = jax.vjp(plain, x, w)
        return result, *pull(y)

    def ours(x, w, y):
        return (
            convolution_kernels.convolve_p.kernel(x, w, **static),
            convolution_kernels.to_input_p.kernel(y, w, size=(5, 5), **static),
            convolution_kernels.to_weight_p.kernel(x, y, **static),
        )

    def with_derivatives(steps):
        results, pull = jax.vjp(steps, x, w, y)
        return results, pull((y, x, w))

    assert_close(*(jax.jit(with_derivatives, static_argnums=0)(f) for f in (ours, expected)), 1e-4)


@pytest.mark.parametrize(
    ("name", "x", "w", "options"),
    [
        ("conv1d", (2, 17, 40), (3, 17, 3), dict(stride=2, dilation=3, padding=1)),
        ("conv2d", (1, 16, 9, 8), (4, 16, 3, 2), dict(stride=(1, 2), padding=(2, 0))),
    ],
)
def test_per_example_gradients_of_many_channels_match_pytorch(name, x, w, options):
    def gradients(xp, x, w):
        loss = lambda w, x: getattr(xp, name)(x, w, **options).sin().sum()
        return xp.func.vmap(xp.func.grad(loss), (None, 0))(w, x)

    check_op(gradients, normal(3, *x), normal(*w) / 8, vmap=False, tol=1e-4)


def _per_example_gradients(x, w):
    loss = lambda w, x: F.max_pool2d(F.conv2d(x, w), 2).square().sum()
    return jt.vmap(jt.grad(loss), (None, 0))(jt.as_tensor(w), jt.as_tensor(x)).jax()


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.device_count() > 1, reason="for one CPU")
def test_per_example_gradients_use_no_grouped_convolution():
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(64, 8, 32, 32), (8, 8, 3, 3)]]
    program = str(jax.make_jaxpr(_per_example_gradients)(*specs))
    assert "group_count=64" not in program
    assert "scan" in program


_SHARDED = """
import jax, numpy as np, jtransforms as jt
F = jt.nn.functional
def step(x, w):
    loss = lambda w, x: F.max_pool2d(F.conv2d(F.conv2d(x, w), w), 2).square().sum()
    return jt.vmap(jt.grad(loss), (None, 0))(jt.as_tensor(w), jt.as_tensor(x)).jax()
mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
x = jax.device_put(np.ones((64, 8, 32, 32), "f"), jax.NamedSharding(mesh, jax.P("batch")))
program = jax.jit(step).lower(x, np.ones((8, 8, 3, 3), "f")).compile()
assert "all-gather" not in program.as_text()
assert not program.output_shardings.is_fully_replicated
"""


def test_a_sharded_batch_is_not_gathered():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", _SHARDED], env=os.environ | devices, check=True)
