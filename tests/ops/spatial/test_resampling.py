"""Padding, patches, shuffles, interpolation and grid sampling."""

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, check_vmap, normal

F = jt.nn.functional

CASES = {
    "constant pad": lambda F, x: F.pad(x, (2, -1, 0, 1), value=1.5),
    "reflect pad": lambda F, x: F.pad(x, (3, -2, -1, 2), "reflect"),
    "replicate pad": lambda F, x: F.pad(x, (7, -2, -1, 2), "replicate"),
    "circular pad": lambda F, x: F.pad(x, (2, -1, -1, 2), "circular"),
    "unfold and fold": lambda F, x: F.fold(F.unfold(x, (2, 3), 2, 1, 2), (4, 6), (2, 3), 2, 1, 2),
    "shuffles": lambda F, x: F.pixel_shuffle(F.channel_shuffle(F.pixel_unshuffle(x, 2), 2), 2),
    "nearest": lambda F, x: F.interpolate(x, size=(7, 4)),
    "nearest-exact": lambda F, x: F.interpolate(x, size=(7, 4), mode="nearest-exact"),
    "bilinear": lambda F, x: F.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear"),
    "bicubic": lambda F, x: F.interpolate(x, size=(3, 9), mode="bicubic", align_corners=True),
    "antialias": lambda F, x: F.interpolate(x, size=(7, 2), mode="bicubic", antialias=True),
    "lanczos": lambda F, x: F.interpolate(x, size=(3, 8), mode="lanczos", antialias=True),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_match_pytorch(name):
    check_op(lambda xp, x: CASES[name](xp.nn.functional, x), normal(1, 2, 4, 6), in_dims=(0,))


def test_bytes_are_interpolated_exactly_as_in_pytorch():
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 4, 6), np.uint8)
    check_op(lambda xp, x: CASES["antialias"](xp.nn.functional, x), image, vmap=False)


@pytest.mark.parametrize(("mode", "numpys"), [("reflect", "reflect"), ("circular", "wrap")])
def test_padding_matches_numpy(mode, numpys):
    x = np.arange(8).reshape(2, 4)
    assert_close(F.pad(x, (2, 3), mode), np.pad(x, [(0, 0), (2, 3)], numpys))


def test_results_that_change_nothing_are_still_copies():
    x = jt.ones(1, 1, 2, 2)
    for result in (F.pad(x, (0, 0)), F.pixel_shuffle(x, 1), F.interpolate(x, 2, mode="bilinear")):
        result.zero_()
    assert x.sum().item() == 4


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "align_corners"),
    [
        (2, "bilinear", "reflection", False),
        (2, "bicubic", "reflection", True),
        (2, "nearest", "zeros", False),
        (3, "bilinear", "border", True),
    ],
)
def test_grid_sample_matches_pytorch(rank, mode, padding, align_corners):
    def function(xp, x, theta):
        grid = xp.nn.functional.affine_grid(theta, (2, 2, *[3] * rank), align_corners)
        return xp.nn.functional.grid_sample(x, grid, mode, padding, align_corners)

    x, theta = normal(2, 2, *range(3, 3 + rank)), normal(2, rank, rank + 1)
    check_op(function, x, theta, vmap=False, tol=1e-4)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 1), (-1, 0)])
def test_grid_sample_batches_like_a_loop(in_dims):
    function = lambda xp, x, grid: F.grid_sample(x, grid, align_corners=False)
    check_vmap(function, normal(2, 3, 4, 4), normal(2, 1, 3, 2), in_dims=in_dims)


def test_bad_arguments_are_refused():
    x = jt.zeros(1, 1, 3, 3)
    with pytest.raises(RuntimeError, match="at most 2"):
        F.pad(x, (3, 0, 0, 0), "reflect")
    with pytest.raises(NotImplementedError, match="Its modes are"):
        F.interpolate(x, 2, mode="linear")
    with pytest.raises(ValueError, match="either size or scale_factor"):
        F.interpolate(x)
    with pytest.raises(RuntimeError, match="4 windows"):
        F.fold(jt.zeros(4, 3), 3, 2)
