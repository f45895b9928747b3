import copy
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.ops.random import generator


def test_a_seed_or_a_saved_state_repeats_the_stream(both_widths):
    jt.manual_seed(2**40 + 7)
    first, state, second = jt.rand(3).tolist(), jt.get_rng_state(), jt.rand(3).tolist()
    assert first != second
    assert jt.initial_seed() == 2**40 + 7
    jt.set_rng_state(state)
    assert jt.rand(3).tolist() == second
    assert jt.rand(3, generator=jt.Generator().manual_seed(2**40 + 7)).tolist() == first
    assert jt.rand(3, generator=jt.Generator().manual_seed(7)).tolist() != first


def test_a_generator_is_apart_from_the_default_one_and_from_its_copies():
    own, state = jt.Generator(), jt.get_rng_state().tolist()
    twin = copy.deepcopy(own)
    assert jt.rand(3, generator=own).tolist() == jt.rand(3, generator=twin).tolist()
    assert jt.get_rng_state().tolist() == state


def test_import_starts_no_backend():
    code = "import jax; jax.config.update('jax_platforms', 'absent'); import jtransforms"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("transform", [lambda f: f, jt.jit], ids=["eager", "jit"])
def test_threads_never_share_a_draw(transform):
    draw = transform(lambda: jt.rand(3))
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: tuple(draw().tolist()), range(200)))
    assert len(set(draws)) == 200


def test_a_compiled_function_draws_anew_and_as_the_eager_one_does(monkeypatch):
    monkeypatch.setattr(generator.default_generator, "_words", None)  # first needed while tracing
    eager = jt.vmap(lambda x: jt.rand(3), randomness="different")
    compiled, runs = jt.jit(eager), []
    compiled(jt.zeros(2))
    for function in (compiled, eager):
        jt.manual_seed(1)
        runs.append([function(jt.zeros(2)).tolist() for _ in range(2)])
    assert runs[0] == runs[1]
    assert len(np.unique(runs[0])) == 12


def test_vmap_refuses_draws_by_default():
    with pytest.raises(RuntimeError, match="randomness error mode"):
        jt.vmap(jt.vmap(lambda x: jt.rand(3), randomness="same"))(jt.zeros(2, 2))


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product(["same", "different"], repeat=2))
)
def test_nested_randomness_modes(outer, inner):
    mapped = jt.vmap(jt.vmap(lambda x: jt.rand(3), randomness=inner), randomness=outer)
    draws = mapped(jt.zeros(2, 2)).numpy()
    assert (draws[0] == draws[1]).all() == (outer == "same")
    assert (draws[:, 0] == draws[:, 1]).all() == (inner == "same")
    assert len(np.unique(draws)) == 3 * 2 ** (outer, inner).count("different")
    assert jt.get_rng_state().shape == (4,)


def test_same_randomness_equals_a_loop_that_reseeds():
    chances = jt.tensor([[0.3] * 16, [0.6] * 16])
    loop = [jt.bernoulli(p, generator=jt.manual_seed(1)).tolist() for p in chances]
    jt.manual_seed(1)
    assert jt.vmap(jt.bernoulli, randomness="same")(chances).tolist() == loop


def test_different_fills_need_a_tensor_for_each_example():
    shared, rows = jt.zeros(3), jt.zeros(2, 3)
    fresh = jt.vmap(lambda x: (x.uniform_(), jt.zeros(3).uniform_())[1], randomness="different")(
        rows
    )
    assert len(np.unique([rows.numpy(), fresh.numpy()])) == 12
    state = jt.get_rng_state().tolist()
    with pytest.raises(RuntimeError, match="all examples share"):
        jt.vmap(lambda x: shared.uniform_(), randomness="different")(rows)
    assert (shared.tolist(), jt.get_rng_state().tolist()) == ([0, 0, 0], state)


def test_a_state_cannot_be_batched():
    with pytest.raises(RuntimeError, match="share a generator"):
        jt.vmap(jt.Generator().set_state)(jt.get_rng_state().expand(2, 4))


def test_a_foreign_trace_needs_a_state_of_its_own(monkeypatch):
    monkeypatch.setattr(generator.default_generator, "_words", None)
    with pytest.raises(RuntimeError, match="Use jt.jit"):
        jax.jit(lambda: jt.rand(3))()
    draw = jax.jit(lambda state: jt.rand(3, generator=jt.Generator().set_state(state)))
    assert draw(jt.get_rng_state()).tolist() == jt.rand(3).tolist()
