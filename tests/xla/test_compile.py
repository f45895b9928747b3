import jax.numpy as jnp

from jtransforms.xla import compile


def test_old_compilations_are_forgotten_and_recent_ones_kept(monkeypatch):
    monkeypatch.setattr(compile, "MOST_KERNELS", 3)
    traces = []

    def scaled(factor):
        return compile.Compiled(lambda x: traces.append(factor) or x * factor)

    kernels, one = [scaled(factor) for factor in range(5)], jnp.ones(())
    assert [int(kernel(one)) for kernel in kernels] == [0, 1, 2, 3, 4]
    assert [int(kernels[factor](one)) for factor in (4, 3, 0)] == [4, 3, 0]
    assert traces == [0, 1, 2, 3, 4, 0]


def test_a_kernel_may_evict_itself(monkeypatch):
    monkeypatch.setattr(compile, "MOST_KERNELS", 2)
    total = compile.Compiled(lambda x: x.sum())
    assert [int(total(jnp.ones(n))) for n in (1, 2, 3, 4, 1, 4)] == [1, 2, 3, 4, 1, 4]
