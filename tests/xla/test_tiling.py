import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache

import jtransforms as jt
import jtransforms.nn.functional as F
from jtransforms.xla.tiling import in_tiles, links, plan
from support import assert_close, normal, require


@pytest.fixture
def plans(monkeypatch):
    """The plans that have run."""
    seen, run = [], plan.run
    monkeypatch.setattr(
        plan, "run", lambda chosen, *rest: seen.append(chosen) or run(chosen, *rest)
    )
    return seen


@pytest.fixture
def always(monkeypatch):
    """Tile small programs too, as finely as they allow."""
    for name in ("KEPT_BYTES", "TILE_BYTES", "LEAST_SIZE"):
        monkeypatch.setattr(plan, name, 0)
    monkeypatch.setattr(plan, "_pays", lambda chosen, *_: bool(chosen.inside))


#: Each keeps the shape (4, 6, 4). Some keep the examples apart, and some only seem to.
STEPS = [
    lambda x, w: jnp.tanh(x @ w),
    lambda x, w: x.swapaxes(0, 2) * w[:, None],
    lambda x, w: x - x.mean(0),
    lambda x, w: x / (1 + jnp.square(x).sum()),
    lambda x, w: x - x.max(1, keepdims=True),
    lambda x, w: x + x.max(0),
    lambda x, w: x + x[0],
    lambda x, w: x + x[::-1],
    lambda x, w: jnp.cumsum(x, 0) + jnp.cumsum(x, 1),
    lambda x, w: jnp.roll(x, 1, 1) * jnp.arange(4.0)[:, None, None],
    lambda x, w: (x.swapaxes(0, 1).reshape(24, 4) @ w).reshape(6, 4, 4).swapaxes(0, 1),
    lambda x, w: x + x.reshape(6, 4, 4).swapaxes(0, 1),
    lambda x, w: jnp.sin(x.reshape(2, 48)).reshape(x.shape),
    lambda x, w: jnp.einsum("bti,btj,bsj->bsi", x, x, x) / 9,
    lambda x, w: jnp.einsum("bti,ctj,csj->bsi", x, x, x) / 99,
    lambda x, w: (
        jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :6] + jnp.pad(x, [(1, 0), (0, 0), (0, 0)])[:4]
    ),
    lambda x, w: jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
    lambda x, w: x + w[jnp.argmax(x, 2)],
    lambda x, w: x[:, np.array([5, 0, 0, 2, 1, 3])],
    lambda x, w: x + x[np.array([3, 0, 0, 2])],
    lambda x, w: x + w.at[jnp.argmax(x, 2)].add(x)[0],
    lambda x, w: x.at[:, 1].set(w) + jnp.stack([x[:, 0]] * 6, 1),
    lambda x, w: lax.conv(x.swapaxes(1, 2), jnp.stack([w] * 3, 2), (1,), "SAME").swapaxes(1, 2),
    lambda x, w: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME"),
    lambda x, w: lax.reduce_window(x, 0.0, lax.add, (2, 1, 1), (1, 1, 1), "SAME"),
    lambda x, w: lax.map(lambda row: jnp.cos(row @ w), x),
    lambda x, w: x + lax.scan(lambda c, row: (c + row, None), jnp.ones((6, 4)), x)[0],
    lambda x, w: lax.scan(lambda c, row: (c + row, c), jnp.ones((6, 4)), x)[1],
    lambda x, w: lax.scan(lambda c, t: (jnp.tanh(c @ w + t),) * 2, w, x.swapaxes(0, 1))[1].swapaxes(
        0, 1
    ),
    lambda x, w: lax.scan(lambda c, t: (c.T / 2 + t,) * 2, w, x.swapaxes(0, 1))[1].swapaxes(0, 1),
]


def check_chain(chosen):
    def loss(w, x):
        x = jnp.sin(x)
        for step in chosen:
            x = step(x, w)
        return jnp.sin(x).sum(), x[:, 0]

    arrays = normal(4, 4) / 2, normal(4, 6, 4)
    closed = jax.make_jaxpr(jax.value_and_grad(loss, has_aux=True))(*arrays)
    whole = lambda *given: jax.extend.core.jaxpr_as_fun(closed)(*given[len(closed.consts) :])
    got, want = (
        jax.jit(x)(*closed.consts, *arrays) for x in (in_tiles(closed.jaxpr) or whole, whole)
    )
    assert_close(got, want, 2e-4)


@pytest.mark.parametrize("place", range(0, len(STEPS), 2))
@pytest.mark.sweep
def test_tiles_change_no_result(always, plans, place):
    check_chain(STEPS[place : place + 1])
    check_chain([STEPS[place + 1], random.Random(place).choice(STEPS)])
    assert plans


def test_a_wrong_link_is_caught(always, monkeypatch):
    monkeypatch.setattr(links, "_is_untouched", lambda step, axis: True)
    with pytest.raises(AssertionError):
        check_chain([lambda x, w: jnp.cumsum(x, 0)])


def models(nn):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    images = nn.Conv2d(2, 8, 3, 2), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1, groups=8)
    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    tokens = np.arange(20).reshape(4, 5) % 7
    return {
        "images": (nn.Sequential(*images, nn.AvgPool2d(3), nn.Flatten()), normal(4, 2, 7, 7)),
        "text": (
            nn.Sequential(nn.Embedding(7, 8), block, Recurrent(8, 8, batch_first=True)),
            tokens,
        ),
    }


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("name", ["images", "text"])
def test_a_model_runs_wholly_in_tiles(always, plans, monkeypatch, name, clipped):
    torch = require("torch")
    monkeypatch.setattr(plan, "LEAST_SIZE", 32)
    torch.manual_seed(0)
    (model, x), y = models(torch.nn)[name], np.array([1, 0, 7, 3])

    def gradient(xp, x, y):
        given = {key: xp.as_tensor(value.detach()) for key, value in model.named_parameters()}
        run = lambda p, x, y: xp.nn.functional.cross_entropy(
            xp.func.functional_call(model, p, x), y
        )
        return xp.func.grad(run)(given, x, y)

    def clipped_gradient(xp, x, y):
        found = gradient(xp, x[None], y[None])
        norm = sum(g.square().sum() for g in found.values()).sqrt()
        return [g / norm for g in found.values()]

    if clipped:
        got = jt.jit(
            lambda *xy: [g.sum(0) for g in jt.vmap(clipped_gradient, (None, 0, 0))(jt, *xy)]
        )(x, y)
        each = [
            clipped_gradient(torch, *xy)
            for xy in zip(torch.tensor(x), torch.tensor(y), strict=True)
        ]
        want = list(map(sum, zip(*each, strict=True)))
    else:
        got, want = jt.jit(gradient)(jt, x, y), gradient(torch, torch.tensor(x), torch.tensor(y))
    assert_close(got, want, 1e-4)
    assert plans[0].count == 4 and not plan._work(plans[0].after)


def test_only_a_large_program_with_independent_examples_is_tiled(plans):
    def gradient(between):
        def loss(w, x):
            for _ in range(4):
                x = between(x @ w).tanh()
            return x.square().mean()

        return jt.grad(loss)

    w, x = jt.tensor(normal(32, 32) / 5), jt.tensor(normal(64, 1024, 32))
    jt.jit(gradient(lambda x: x))(w, x[:4])
    jt.jit(gradient(lambda x: F.batch_norm(x, None, None, training=True)))(w, x)
    assert not plans
    got = jt.jit(gradient(lambda x: x))(w, x)
    assert len(plans) == 1
    assert_close(got, gradient(lambda x: x)(w.double(), x.double()), 1e-6)


@pytest.fixture(params=[False, True])
def any_cache(request):
    """Run without JAX's persistent cache, and with it."""

    def use(folder):
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()

    folder = jax.config.jax_compilation_cache_dir
    use(folder if request.param else None)
    yield
    use(folder)


@pytest.mark.filterwarnings("error")  # JAX only warns when it cannot store a program
@pytest.mark.parametrize("shape", [(64, 1024, 32), (1, 2**18, 32)])
def test_a_large_program_compiles_in_silence(any_cache, capfd, shape):
    def step(w, x):
        loss = lambda w: sum((x @ w * scale).tanh().square().mean() for scale in range(1, 5))
        w -= jt.grad(loss)(w)
        return w

    w, x = jt.tensor(normal(32, 32) / 5), jt.tensor(normal(*shape))
    want = step(w.double(), x.double())
    assert_close(jt.jit(step)(w, x), want, 1e-6)
    assert not capfd.readouterr().err


def test_gradients_that_stay_factored_are_no_reason_for_tiles(plans):
    def clipped(w, x):
        g = jt.grad(lambda w: F.linear(x, w).tanh().sum())(w)
        return g / g.norm().clamp(min=1.0)

    w, x = normal(300, 512) / 20, normal(256, 512)
    jt.jit(lambda w, x: jt.vmap(clipped, (None, 0))(w, x).sum(0))(w, x)
    assert not plans
