import itertools

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

F = jt.nn.functional

X, Y = normal(3, 4), normal(3, 4, seed=1)
UNIT = np.array([[0.1, 0.5, 0.9, 0.3]] * 3, np.float32)
SIGNS = np.sign(Y)
CLASSES = np.array([3, 0, 1])
WEIGHT = [0.5, 1.0, 2.0, 3.0]

LOSSES = {
    "mse_loss": (Y, lambda xp: {"weight": xp.tensor(UNIT)}),
    "l1_loss": (np.where(UNIT > 0.4, X, Y), lambda xp: {}),
    "smooth_l1_loss": (Y, lambda xp: {"beta": 0.5}),
    "huber_loss": (Y, lambda xp: {"delta": 0.5, "reduction": "none"}),
    "binary_cross_entropy_with_logits": (UNIT, lambda xp: {"pos_weight": xp.tensor(WEIGHT)}),
    "kl_div": (UNIT, lambda xp: {"reduction": "batchmean"}),
    "poisson_nll_loss": (4 * UNIT, lambda xp: {"full": True}),
    "gaussian_nll_loss": (Y, lambda xp: {"var": xp.tensor([0.0, 1.0, 2.0]), "eps": 0.1}),
    "multilabel_soft_margin_loss": (UNIT, lambda xp: {"weight": xp.tensor(WEIGHT)}),
    "nll_loss": (CLASSES, lambda xp: {"weight": xp.tensor(WEIGHT), "ignore_index": 0}),
    "cross_entropy": (UNIT, lambda xp: {"weight": xp.tensor(WEIGHT), "label_smoothing": 0.2}),
    "multi_margin_loss": (CLASSES, lambda xp: {"p": 2, "weight": xp.tensor(WEIGHT)}),
    "multilabel_margin_loss": (np.array([[3, 0, -1, 1], [-1] * 4, [1, 1, 2, 0]]), lambda xp: {}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_match_pytorch(name):
    target, options = LOSSES[name]
    call = lambda xp, x, y: getattr(xp.nn.functional, name)(x, y, **options(xp))
    check_op(call, X, target, vmap=name in ("mse_loss", "nll_loss"))


def test_margin_losses_match_pytorch():
    def call(xp, x, y):
        F, signs = xp.nn.functional, xp.tensor(SIGNS)
        return (
            F.soft_margin_loss(x, signs),
            F.hinge_embedding_loss(x, signs),
            F.margin_ranking_loss(x, y, signs, 0.3),
            F.cosine_embedding_loss(x, y, signs[:, 0]),
            F.triplet_margin_loss(x, y, signs, swap=True),
        )

    check_op(call, X, Y, vmap=False)


def test_smoothed_cross_entropy_of_images_matches_pytorch():
    def call(xp, x, target):
        options = {"ignore_index": 1, "label_smoothing": 0.1}
        return xp.nn.functional.cross_entropy(x, target, xp.tensor(WEIGHT), **options)

    check_op(call, normal(2, 4, 3), np.array([[0, 1, 2], [3, 3, 1]]), in_dims=(None, 0))


def test_binary_cross_entropy_is_finite_at_0_and_1():
    target = [1.0, 0.0, 0.25]
    call = lambda xp, x: xp.nn.functional.binary_cross_entropy(x, xp.tensor(target))
    check_op(call, np.array([0, 1, 0.5], np.float32), vmap=False)


def test_cross_entropy_passes_over_masked_logits(both_widths):
    loss = lambda x: F.cross_entropy(x, jt.tensor([0, -100]))
    gradient, value = jt.grad_and_value(loss)(jt.tensor([[0.0, 0.0, -np.inf], [1.0, 2.0, 3.0]]))
    assert_close((value, gradient), (np.log(2), np.array([[-0.5, 0.5, 0], [0, 0, 0]])))


def test_a_target_out_of_range_raises_also_under_vmap():
    with pytest.raises(IndexError, match="Target 4 is out of bounds"):
        jt.vmap(F.cross_entropy)(jt.tensor(X), jt.tensor([0, 4, 1]))
    with pytest.raises(IndexError, match="Target -1 is out of bounds"):
        F.nll_loss(jt.tensor(X), jt.tensor([0, -1, 1]))


def test_class_weights_are_not_differentiated():
    loss = lambda w: F.cross_entropy(jt.tensor(X), jt.tensor(CLASSES), w)
    with pytest.raises(RuntimeError, match="not differentiable"):
        jt.grad(loss)(jt.tensor(WEIGHT))


def test_ctc_loss_sums_over_every_alignment():
    log_probs = jt.tensor(normal(4, 3)).log_softmax(1)
    probs, total = np.exp(log_probs.numpy()), 0.0
    for path in itertools.product(range(3), repeat=4):
        if [label for label, _ in itertools.groupby(path) if label] == [1, 1]:
            total += probs[range(4), path].prod()
    assert_close(F.ctc_loss(log_probs, jt.tensor([1, 1]), 4, 2, reduction="sum"), -np.log(total))


def test_ctc_loss_of_ragged_and_impossible_targets_matches_pytorch():
    def call(xp, x, targets):
        return xp.nn.functional.ctc_loss(x, targets, (5, 2, 3), (3, 2, 0), zero_infinity=True)

    log_probs = jt.tensor(normal(5, 3, 4)).log_softmax(2).numpy()
    check_op(call, log_probs, np.array([1, 2, 2, 3, 3]), vmap=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.mse_loss(X, Y, reduction="avg"), ValueError, "reduction"),
        (lambda: F.cross_entropy(X, CLASSES[:2]), ValueError, r"target of shape \(3,\)"),
        (lambda: F.cross_entropy(X, UNIT[:, 0]), RuntimeError, "integer"),
        (lambda: F.binary_cross_entropy(X, UNIT), RuntimeError, "between 0 and 1"),
        (lambda: F.gaussian_nll_loss(X, Y, -UNIT), ValueError, "negative"),
        (lambda: F.ctc_loss(X, [1], 4, 1), RuntimeError, "input_lengths"),
    ],
)
def test_bad_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
