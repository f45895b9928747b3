"""Each batch rule, called directly, against a loop over its primitive's kernel."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.core import batching
from jtransforms.core.batching import Pair
from jtransforms.core.derivatives import Derivative
from jtransforms.core.primitive import PRIMITIVES, Primitive, as_tuple
from jtransforms.core.state import state
from jtransforms.nn import functional as F
from jtransforms.ops.nn import attention_cudnn
from support import normal

#: The primitives that are batched by `jax.vmap` of their kernels, by the reason.
FALLBACK = {
    "JAX factorizes a shared matrix once": """
        cholesky_solve lu_solve matrix_rank pinv solve solve_triangular""",
    "a shared key draws once, and a batched one draws for each example": """
        example_key next_key sample_bernoulli sample_binomial sample_categories sample_cauchy
        sample_exponential sample_geometric sample_gumbel sample_integers sample_log_gamma
        sample_log_normal sample_normal sample_permutation sample_poisson sample_uniform""",
    "a whole layer or loss, written for one example": """
        attention recurrence_backward
        bag_reduce binary_cross_entropy binary_cross_entropy_with_logits channel_norm
        cosine_embedding_loss cosine_similarity ctc_labels ctc_loss embedding_renorm
        gaussian_nll_loss gradient_shares gumbel_softmax hinge_embedding_loss huber_loss kl_div
        l1_loss local_response_norm margin_ranking_loss mse_loss multi_margin_loss
        multilabel_margin_loss nll_loss poisson_nll_loss recurrence soft_cross_entropy
        soft_margin_loss""",
    "the kernel has no form with leading dimensions": """
        bincount gradient histc histogram histogram_range histogramdd isin istft locate nonzero_static
        quantile repeated_positions runs searchsorted slice_mask slice_window spaced stft strided
        strided_scatter wrap_index""",
}
#: These take only numbers, so no batch ever reaches them.
NO_ARRAYS = {"arange", "eye"}


def tensor(*shape, seed=0):
    return jt.tensor(normal(*shape, seed=seed))


def structure():
    x, z = tensor(3, 4), jt.complex(tensor(2), tensor(2, seed=1))
    x.t().reshape(2, 6).expand(2, 2, 6).double().clone()
    jt.grad(lambda x: (x.expand(2, 3, 4) * x).sum() + x[1].sum() + x.diagonal().sum())(x)
    jt.grad(lambda x: x.unfold(1, 2, 2).fill_(0).sum() + x.diagonal().zero_().sum())(x)
    jt.view_as_complex(jt.view_as_real(z.conj().resolve_conj()).clone()).clone()
    z.conj().imag.tolist(), z._neg_view().clone(), x.view(jt.int32).tolist()
    jt.vmap(lambda row, i: jt.cond(row[0] > 0, lambda: row[i], lambda: row[0]))(x, jt.arange(3))
    jt.vmap(lambda i: x.select(0, i).as_strided((2,), (1,)))(jt.arange(3))
    jt.cat([x, x]), jt.stack([x, x]), x.flip(0), x.roll(1, 1), x.tile(2), x.triu()
    x.repeat_interleave(2, 0), jt.block_diag(x, x), jt.zeros_like(x).fill_(x[0, 0])
    PRIMITIVES["full"](x[0, 0].jax(), shape=(2,), dtype=np.dtype("float16"))


def indexing():
    x, index = tensor(3, 4), jt.tensor([2, 0])
    x[index], x.index_add(0, index, x[:2]), x.index_reduce(0, index, x[:2], "amax")
    x.masked_scatter(x > 0, x), F.embedding(index, x), F.one_hot(index, 3)
    jt.grad(lambda x: F.embedding(index, x, scale_grad_by_freq=True).sum())(x)
    jt.jit(lambda x: x.clone().__setitem__(x > 0, x[x > 0] * 2))(x)


def algebra():
    a = tensor(3, 3) + 3 * jt.eye(3)
    s, linalg = a @ a.t(), jt.linalg
    jt.cholesky_inverse(linalg.cholesky_ex(s).L), linalg.inv(a), linalg.matrix_exp(a / 4)
    jt.lu_unpack(*linalg.lu_factor(a)), linalg.qr(a), linalg.householder_product(a, a[0])
    linalg.eigh(s), linalg.eig(a), linalg.svd(a), linalg.svdvals(a), linalg.vander(a[0])
    jt.grad(linalg.det)(a), linalg.slogdet(a), s.logdet(), jt.cross(a, s, 1), jt.cdist(a, s)
    a.sum(0), a.cumsum(1), a.max(1), a.sin(), jt.where(a > 0, a, s[0])


def images():
    jt.grad(lambda x: F.scaled_dot_product_attention(x, x, x).sum())(tensor(257, 2))
    heads, static = (
        tensor(1, 2, 3, 4).jax(),
        {"implementation": "xla", "scale": 0.5, "causal": True},
    )
    attention_cudnn.backward_p(
        *[heads] * 3, attention_cudnn.cudnn_p(*[heads] * 3, **static), **static
    )
    x, weight, grid = tensor(2, 2, 4, 4), tensor(3, 2, 3, 3), tensor(2, 3, 3, 2).tanh()
    jt.grad(lambda x, w: F.conv2d(x, w).sum(), (0, 1))(x, weight)
    F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), F.max_pool2d(x, 2)
    F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3), F.interpolate(x, size=5, mode="bilinear")
    F.pad(x, (1, 1)), F.pad(x, (1, 1, 1, 1), "reflect"), F.fold(F.unfold(x, 2), (4, 4), 2)
    F.grid_sample(x, grid, align_corners=True), F.affine_grid(tensor(2, 2, 3), x.shape, True)
    F.layer_norm(x, (4,)), F.rms_norm(x, (4,)), F.group_norm(x, 2)
    F.batch_norm(x, jt.zeros(2), jt.ones(2))


def ragged():
    def run(values):
        x = jt.nested.nested_tensor_from_jagged(values, jt.tensor([0, 2, 5]))
        heads = F.linear(x, tensor(4, 4)).unflatten(-1, (2, 2)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        padded = x.to_padded_tensor(0.0)
        x[:, 1:].mul_(2)
        return (
            (x.cumsum(1) - x.sum(1, True)).values().sum() + attended.values().sum() + padded.sum()
        )

    jt.grad(run)(tensor(5, 4))
    rows = jnp.asarray(normal(4, 2))
    PRIMITIVES["put_rows"](rows, rows[:2], jnp.array([3, 0]))


@contextlib.contextmanager
def spying(owner, name, note):
    original = getattr(owner, name)

    def spy(*args, **kwargs):
        note(*args, **kwargs)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, spy)
        yield


def is_array(value):
    return isinstance(value, jax.Array)


def drawn_like(value, seed):
    """Zeros and ones, which are valid as numbers, indices and masks."""
    if not is_array(value):
        return value
    with jax.enable_x64(True):
        return jnp.asarray(normal(*value.shape, seed=seed) > 0, value.dtype)


@functools.cache
def calls():
    """The first call of each primitive in the programs above, with arrays for traced operands."""
    found = {}

    def note(op, *operands, **static):
        if PRIMITIVES.get(op.name) is op and any(map(is_array, operands)):
            is_traced = any(isinstance(x, jax.core.Tracer) for x in operands)
            is_symbolic = state.region is not None and state.region.is_symbolic
            if not is_symbolic and not any(isinstance(x, batching.Wrapper) for x in operands):
                found.setdefault((op.name, is_traced), (operands, static))

    with spying(Primitive, "__call__", note):
        for program in (structure, indexing, algebra, images, ragged):
            program()
    traced = {
        name: ([drawn_like(x, seed) for seed, x in enumerate(operands)], static)
        for (name, is_traced), (operands, static) in found.items()
        if is_traced
    }
    return traced | {name: call for (name, is_traced), call in found.items() if not is_traced}


def has_own_rule(op):
    return "batch_rule" in vars(op) and op.name not in NO_ARRAYS


RULED = [name for name, op in PRIMITIVES.items() if has_own_rule(op)]


def examples_of(value):
    if value.dtype.kind not in "fc":
        return [value, jnp.flip(value)]
    return [value, value * 0.5 + (jnp.eye(3, dtype=value.dtype) if value.shape == (3, 3) else 0.25)]


def check_rule(op, operands, static, batched):
    columns = [examples_of(x) if i in batched else [x, x] for i, x in enumerate(operands)]
    pairs = [
        Pair(jnp.stack(column, -1), column[0].ndim) if i in batched else Pair(column[0], None)
        for i, column in enumerate(columns)
    ]
    result = op.batch_rule(*pairs, **static)
    if result is NotImplemented:
        return False
    loop = [as_tuple(op.compiled(static)(*example)) for example in zip(*columns, strict=True)]
    results = [result] if type(result) is Pair else result
    for (got, bdim), want in zip(results, zip(*loop, strict=True), strict=True):
        np.testing.assert_allclose(np.moveaxis(got, bdim, 0), np.stack(want), 1e-4, 1e-5)
    return True


@pytest.mark.parametrize("name", [*RULED, "sin", "where", "sum", "cumsum", "max_along"])
def test_a_rule_matches_a_loop(name):
    operands, static = calls()[name]
    arrays = [i for i, x in enumerate(operands) if is_array(x)]
    floats = [i for i in arrays if operands[i].dtype.kind in "fc"] or arrays
    with jax.enable_x64(True):
        choices = {(floats[0],), (arrays[-1],), tuple(floats)}
        answered = [check_rule(PRIMITIVES[name], operands, static, chosen) for chosen in choices]
    assert any(answered)


def test_a_wrong_rule_is_caught(monkeypatch):
    op = PRIMITIVES["flip"]
    unshifted = lambda x, dims: Pair(op(jnp.moveaxis(x.value, x.bdim, 0), dims=dims), 0)
    monkeypatch.setattr(op, "batch_rule", unshifted)
    with pytest.raises(AssertionError):
        test_a_rule_matches_a_loop("flip")


def test_only_the_listed_primitives_have_no_rule():
    without = {name for name, op in PRIMITIVES.items() if op.batch_rule is None}
    assert without == set(" ".join(FALLBACK.values()).split())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sin() * x[0, 0]).softmax(0).amax(1).sum(),
        lambda x: jt.stack([x, x.flip(0)]).cumsum(1).square().mean(),
        lambda x: jt.linalg.inv(x + 4 * jt.eye(3)).norm(),
        lambda x: F.avg_pool2d(F.layer_norm(x, (3,))[None], 2).exp().sum(),
    ],
    ids=["pointwise", "along dimensions", "matrices", "leading dimensions"],
)
@pytest.mark.parametrize("mode", ["backward", "forward"])
def test_derived_steps_inherit_their_familys_rule(function, mode):
    derivative = (
        jt.grad(function) if mode == "backward" else lambda x: jt.jvp(function, (x,), (x,))[1]
    )
    batch, left = tensor(2, 3, 3), []
    with spying(batching, "vectorize", lambda op, *_: left.append(op)):
        got = jt.vmap(derivative)(batch)
    np.testing.assert_allclose(got, np.stack([derivative(x) for x in batch]), 1e-4, 1e-5)
    # Only a step whose seed the examples share, as they do the first of `grad`, is left over.
    assert sum(isinstance(op, Derivative) for op in left) <= (mode == "backward")
