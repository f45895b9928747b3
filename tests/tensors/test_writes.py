import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.core.primitive import innermost
from support import assert_close, traces

LARGE = 2**16


def address(tensor):
    return tensor._storage.value.unsafe_buffer_pointer()


def test_the_right_hand_side_is_read_before_anything_is_written():
    x = jt.arange(1.0, 5.0)
    x[1:] += x[:-1]
    assert x.tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[3].fill_(1.0),
        lambda x: x.t()[5, 1:3].copy_(x[0, :2]),
        lambda x: x.index_add_(0, jt.tensor([1]), jt.ones(1, 256)),
    ],
)
def test_a_small_write_reuses_the_buffer(write):
    x = jt.zeros(256, 256) + 1
    before = address(x)
    write(x)
    assert address(x) == before


@pytest.mark.parametrize(
    "share",
    [
        jt.clone,
        jt.Tensor.jax,
        jt.Tensor.numpy,
        jax.tree.leaves,
        jt.jit(jt.clone),
        jt.vmap(jt.clone),
    ],
)
def test_a_write_never_reaches_a_copy(share):
    x = jt.zeros(LARGE) + 1
    other = share(x)
    x[0] = 5.0
    x[1:].mul_(2)
    assert_close(other, np.ones(LARGE))


def test_a_write_never_reaches_a_saved_value_or_the_source_array():
    source = np.ones(LARGE, np.float32)
    x = jt.tensor(source) + 0
    pull = jt.vjp(lambda w: w * x, jt.ones(()))[1]
    x[:9] = 5.0
    assert pull(jt.ones(LARGE))[0].item() == LARGE
    copy = jt.tensor(source)
    source[:] = 3
    assert copy.sum().item() == LARGE


def test_a_loop_of_writes_compiles_once(caplog):
    x = jt.zeros(37)
    x[0] = 0.5
    with jax.log_compiles():
        for i in range(1, 20):
            x[i] = 0.1 * i
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert_close(x[1:20], 0.1 * np.arange(1, 20))


def test_a_long_chain_of_views_stays_short_and_right():
    x = base = jt.zeros(4, 600)
    for _ in range(500):
        x = x.t()[1:].t().unsqueeze(0)[0]
    x[2, 0] = 5.0
    assert base[2, 500].item() == base.sum().item() == 5
    assert len(x._chain) < 25


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.grad, lambda f: lambda a: jax.lax.scan(lambda c, _: (f(c), None), a, length=2)],
)
def test_no_outside_tensor_is_written_under_a_jax_transform(transform):
    outside = jt.zeros(2)

    def f(array):
        jt.zeros(2)[0] = array
        outside[0] = 1.0
        return array

    with pytest.raises(RuntimeError, match="made outside this JAX transform"):
        transform(f)(jnp.ones(()))
    assert outside.tolist() == [0, 0]


def test_an_exception_ends_every_level():
    def f(v):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jt.jit(jt.vmap(jt.grad(jt.no_grad(f))))(jt.ones(2))
    assert jt.is_grad_enabled()
    assert jt.grad(lambda v: v * v)(jt.tensor(3.0)).item() == 6


def test_each_thread_has_its_own_levels():
    inside, results = threading.Barrier(2, timeout=60), {}

    def cube(v):
        inside.wait()
        return v * v * v

    def work(name, function):
        results[name] = function(jt.tensor([1.0, 2.0])).tolist()

    jobs = {"a": jt.vmap(jt.grad(cube)), "b": jt.grad(lambda x: jt.vmap(cube)(2 * x).sum())}
    threads = [threading.Thread(target=work, args=job) for job in jobs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {"a": [3, 12], "b": [24, 96]}


@pytest.mark.parametrize("compiler", [jt.jit, jax.jit])
@pytest.mark.parametrize("shape", [(8, 4), (4, 2, 4)])
def test_a_compiled_shift_reads_before_it_writes_also_across_reshapes(compiler, shape):
    def shift(x):
        y = x.cumsum(0).reshape(shape)
        y[1:] = y[:-1]
        return y.reshape(8, 1, 4) * 1

    array = np.arange(32, dtype=np.float32).reshape(8, 4)
    x, want = jt.tensor(array), shift(array.copy())
    assert_close(compiler(shift)(x), want)
    assert_close(compiler(lambda v: jt.jvp(shift, (v,), (v * 2,)))(x), (want, 2 * want))
    assert_close(compiler(lambda v: jax.jvp(shift, (v,), (v * 2,)))(x), (want, 2 * want))


def test_a_copy_survives_later_writes_in_every_chunk_of_a_vmap():
    shared = jt.zeros(LARGE)

    def f(v):
        shared[0] = 1.0
        copy = shared.clone()
        shared[1] = 2.0
        return v + copy.sum()

    assert jt.vmap(f, chunk_size=1)(jt.zeros(2)).tolist() == [1, 1]


def test_one_bad_out_tensor_keeps_the_others_unchanged():
    values, indices = jt.zeros(2), jt.zeros(1, dtype=jt.int64).expand(2)
    with pytest.raises(RuntimeError, match="overlaps itself"):
        jt.sort(jt.ones(2), out=(values, indices))
    assert values.tolist() == [0, 0]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_run_of_writes_under_levels_reuses_one_buffer_and_spares_what_was_read(mapped):
    addresses = []

    def fill(w):
        buffer = jt.zeros(8, LARGE // 8)
        for i in range(4):
            buffer[i] = w * i
            addresses.append(innermost(buffer._storage.value).unsafe_buffer_pointer())
        earlier = buffer.square()  # the tape keeps the array
        buffer[2, 1:] = 0.0
        buffer[3, :1] = w
        return (earlier + buffer)[:, :2].sum()

    w = jt.tensor([1.0, 2.0])
    slopes = jt.vmap(jt.grad(fill))(w) if mapped else jt.stack([jt.grad(fill)(x) for x in w])
    assert slopes.tolist() == [56 + 8, 112 + 8]
    assert len(set(addresses[:4])) == 1


def test_pulling_back_through_writes_leaves_the_cotangent_alone():
    def fill(w):
        buffer = w.clone()
        for i in range(3):
            buffer[i] = 0.0
        return buffer

    pull, cotangent = jt.vjp(fill, jt.ones(LARGE))[1], jt.ones(LARGE)
    assert [pull(cotangent)[0].sum().item() for _ in range(2)] == [LARGE - 3] * 2
    assert cotangent.sum().item() == LARGE


def test_a_refused_write_under_a_level_keeps_a_large_buffer():
    outside = jt.zeros(LARGE)
    outside[0] = 1.0
    for transform, x in ((jt.vmap, jt.ones(2)), (jt.grad, jt.ones(()))):
        with pytest.raises(RuntimeError, match="cannot write"):
            transform(lambda v: outside[1].copy_(v))(x)
    assert outside.sum().item() == 1


@pytest.mark.parametrize("outer", [jt.jit, jax.jit])
def test_a_compiled_write_of_an_argument_is_safe_inside_another_trace(outer):
    @jt.jit
    def put(y, part):
        y[1:] = part

    def shift(x):
        y = x.cumsum(0)
        put(y, y[:-1].clone())
        return y.reshape(8, 1, 4) * 1

    array = np.arange(32, dtype=np.float32).reshape(8, 4)
    want = array.cumsum(0)[[0, *range(7)], None]
    assert_close(shift(jt.tensor(array)), want)
    assert_close(outer(shift)(jt.tensor(array)), want)


@pytest.mark.parametrize("compiler", [jt.jit, jax.jit])
def test_a_compiled_copy_of_one_entry_reads_before_it_writes(compiler):
    def mirror(x, index):
        y = x.cumsum(0)
        return y.index_copy(0, index, y[1:2].flip(1)).reshape(8, 1, 4) * 1

    array = np.arange(32, dtype=np.float32).reshape(8, 4)
    want = array.cumsum(0)[:, None]
    want[1] = want[1, :, ::-1]
    assert_close(compiler(mirror)(jt.tensor(array), jt.tensor([1])), want)


ONE_ROW_READS = {
    "index vector": lambda y, i: y[i[None]],
    "select": lambda y, i: y[i][None],
    "narrow": lambda y, i: y.narrow(0, i, 1),
    "embedding": lambda y, i: jt.nn.functional.embedding(i[None], y),
    "unfold": lambda y, i: y[1:].unfold(0, 1, 8)[..., 0],
}


@pytest.mark.parametrize(("compiler", "grad"), [(jt.jit, jt.grad), (jax.jit, jax.grad)])
@pytest.mark.parametrize("read", ONE_ROW_READS)
def test_the_compiled_gradient_of_one_row_reads_before_it_writes(compiler, grad, read):
    def loss(x, weights, index):
        y = x.reshape(8, 4)
        return ((y - ONE_ROW_READS[read](y, index).flip(1)) * weights.cumsum(0)).sum()

    weights = np.arange(32, dtype=np.float32).reshape(8, 4)
    want = weights.cumsum(0)
    want[1] -= want.sum(0)[::-1]
    function = loss if grad is jt.grad else lambda *args: loss(*args).jax()
    got = compiler(grad(function))(jt.ones(8, 1, 4), jt.tensor(weights), jt.tensor(1))
    assert_close(got, want[:, None])


@pytest.mark.parametrize("index", [1, [1]])
def test_a_compiled_graph_reads_before_it_writes(index):
    def mirror(x, index):
        y = x.cumsum(0)
        y[index] = y[index].flip(-1)
        return y.reshape(8, 1, 4) * 1

    array = np.arange(32, dtype=np.float32).reshape(8, 4)
    want = array.cumsum(0)[:, None]
    want[1] = want[1, :, ::-1]
    arguments = jt.tensor(array), jt.tensor(index)
    assert_close(jt.jit(jt.make_fx(jt.functionalize(mirror))(*arguments))(*arguments), want)


SMALL_PARTS = {
    "transposed": lambda x, i: x.swapaxes(0, 1)[:, i],
    "stepped": lambda x, i: x[::2][i],
    "of a layer": lambda x, i: x.reshape(4, -1, 8)[2][i],
}


@pytest.mark.parametrize("part", SMALL_PARTS)
def test_a_small_compiled_write_through_large_views_needs_no_large_temporary(part):
    def put(x, i, row):
        SMALL_PARTS[part](x, i)[...] = row
        return x

    x, row = np.zeros((LARGE // 8, 8), np.float32), np.arange(8, dtype=np.float32)
    compiled = jax.jit(jt.functionalize(put), donate_argnums=0).lower(x, 3, row).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes // 16
    want = put(x.copy(), 3, row)
    assert_close(jt.jit(put)(jt.tensor(x), jt.tensor(3), jt.tensor(row)), want)

    slope = jt.grad(lambda row, i: (put(jt.tensor(x), i, row) * want).sum())
    assert_close(
        jt.jit(jt.vmap(slope, (None, 0)))(row, jt.tensor([3, 4])), np.stack([row, 0 * row])
    )
    target = jt.tensor(x)
    with pytest.raises(IndexError):
        jt.jit(put)(target, jt.tensor(LARGE), jt.tensor(row))
    assert not target.any()


def test_updating_data_in_place_works_under_transforms_and_keeps_compiled_functions():
    p = jt.ones(3)
    model = jt.jit(lambda v: p @ v)

    def step(g):
        p.data -= g

    for update in (step, jt.jit(step), step):
        update(jt.ones(3))
        assert model(jt.ones(3)).item() == p.numpy().sum()
    assert (p.tolist(), traces(model)) == ([-2, -2, -2], 1)

    def halve(x):
        x.data /= 2
        return (x * x).sum()

    assert jt.grad(halve)(jt.tensor([2.0, 4.0])).tolist() == [2, 4]


@pytest.mark.parametrize(
    "new", [lambda y: y.data * 2, lambda y: y * 2, lambda y: y.repeat(2, 1)[1] * 2]
)
@pytest.mark.parametrize("inner", [jt.functionalize, lambda f: jt.functionalize(jt.jit(f))])
def test_assigning_data_under_jax_keeps_the_old_history(new, inner):
    def loss(x):
        y = x * 1
        y.data = new(y)
        return (y * y).sum()

    assert jax.grad(inner(loss))(jnp.arange(3.0)).tolist() == [0, 4, 8]
