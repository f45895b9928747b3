import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, traces


def test_aliasing_may_change_between_calls():
    f = jt.jit(lambda a, b: a.zero_().sum() + b.sum())
    assert f(jt.ones(3), jt.ones(3)).item() == 3
    x = jt.arange(5.0)
    assert f(x[:3], x[2:]).item() == 7
    assert x.tolist() == [0, 0, 0, 3, 4]
    assert f(x[2:], x[2:]).item() == 0


def test_views_at_different_offsets_share_a_program():
    f = jt.jit(lambda row: row.add_(1)[1:])
    x = jt.zeros(4, 3)
    tails = [f(x[i]) for i in (0, 2, 2, 3)]
    tails[1].mul_(10)
    assert x.tolist() == [[1, 1, 1], [0, 0, 0], [2, 20, 20], [1, 1, 1]]
    assert [tail.storage_offset() for tail in tails] == [1, 7, 7, 10]
    assert tails[0]._base is x
    assert traces(f) == 1


def test_as_strided_of_an_argument_follows_its_run_time_offset():
    f, x = jt.jit(lambda v: v.as_strided((2,), (2,)).neg_()), jt.arange(6.0)
    f(x[1:3]), f(x[2:4])
    assert x.tolist() == [0, -1, -2, -3, -4, 5]
    with pytest.raises(RuntimeError, match="out of bounds"):
        f(x[4:6])
    assert x.tolist() == [0, -1, -2, -3, -4, 5]


def test_results_alias_one_another_only_if_they_did():
    def f(x):
        y = x * 2
        return y, y.t()[0], x.clone(), x

    x = jt.ones(2, 2)
    y, column, copy, same = jt.jit(f)(x)
    column.zero_(), copy.neg_()
    assert same is x
    assert (y.tolist(), x.tolist()) == ([[0, 2], [0, 2]], [[1, 1], [1, 1]])


def test_captured_tensors_are_live_also_when_passed_as_well():
    total = jt.zeros(2)
    f = jt.jit(lambda x: total.add_(1) + x)
    assert f(jt.ones(2)).tolist() == [2, 2]
    total.mul_(10)
    assert f(jt.ones(2)).tolist() == [12, 12]
    assert traces(f) == 1
    assert f(total).tolist() == [24, 24]
    assert f(jt.ones(2)).tolist() == [14, 14]


def test_a_captured_tensor_that_is_reshaped_or_replaced_is_traced_again():
    w = jt.arange(4.0).view(2, 2)
    f = jt.jit(lambda: w[0] * 1)
    f()
    w.t_()
    assert f().tolist() == [0, 2]
    w.data = jt.ones(2, 2)
    assert f().tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="captured"):
        jt.jit(lambda: w.t_(), fullgraph=True)()


def test_static_arguments_are_told_apart_by_type_and_contents():
    @dataclasses.dataclass
    class Options:
        scale: float

    f, x = jt.jit(lambda x, k: x * getattr(k, "scale", k)), jt.tensor([2])
    assert [f(x, k).dtype for k in (1, 1.0)] == [jt.int64, jt.float32]
    assert [(1 / f(x, k)).item() for k in (0.0, -0.0)] == [np.inf, -np.inf]
    options = Options(2.0)
    assert f(x, options).item() == 4
    options.scale = 3.0
    assert f(x, options).item() == 6


def test_a_storm_of_recompiles_warns():
    f = jt.jit(lambda x: x)
    with pytest.warns(UserWarning, match="10 shapes"):
        for k in range(12):
            f(jt.ones(k))


def test_pytrees_keep_their_types_and_order():
    Point = collections.namedtuple("Point", "x y")
    result = jt.jit(lambda p, *, extra: {"z": p._replace(x=p.x + extra), "a": None, "n": 3})(
        Point(jt.ones(1), jnp.ones(1)), extra=np.ones(1)
    )
    assert list(result) == ["z", "a", "n"]
    assert (result["z"].x.item(), result["a"], result["n"]) == (2, None, 3)
    assert isinstance(result["z"].y, jax.Array)


def test_changes_to_lists_and_dicts_reach_the_caller():
    def step(state, log):
        state["n"] = state["n"] + 1
        log[0] = state["n"] * 2

    state, log, f = {"n": jt.zeros(())}, [jt.zeros(())], jt.jit(step)
    f(state, log), f(state, log)
    assert (state["n"].item(), log[0].item()) == (2, 4)


def test_metadata_changes_and_growth_reach_the_caller():
    x = jt.arange(2.0)
    alias = x[:]
    jt.jit(lambda v: v.resize_(2, 2).t_()[0].add_(5))(x)
    assert (x.tolist(), alias.tolist()) == ([[5, 5], [1, 0]], [5, 1])
    out = jt.empty(0)
    jt.jit(lambda a, o: jt.add(a, 1, out=o))(jt.ones(3), out)
    assert out.tolist() == [2, 2, 2]


def test_a_bad_index_raises_and_drops_the_writes_after_it():
    def f(x, i):
        x[0] = 5.0
        x[i] = 1.0
        x[1] = 7.0

    x = jt.zeros(3)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        jt.jit(f)(x, jt.tensor([2, 3]))
    assert x.tolist() == [5, 0, 0]
    jt.jit(f, check_indices=False)(x, jt.tensor([2, 3]))
    assert x.tolist() == [5, 7, 1]


def test_a_write_into_a_large_tensor_reuses_its_buffer():
    cache = jt.zeros(100, 1000)
    write = jt.jit(lambda c, i: c[i].fill_(1.0).sum())
    write(cache, jt.tensor(0))
    address = cache._storage.value.unsafe_buffer_pointer()
    write(cache, jt.tensor(5))
    assert cache._storage.value.unsafe_buffer_pointer() == address
    exported = cache.jax()
    write(cache, jt.tensor(7))
    assert (exported.sum(), cache.sum().item()) == (2000, 3000)


def test_constants_stay_known_while_tracing_and_afterwards():
    cached = {}

    def f(x):
        mask = cached.setdefault("mask", jt.arange(4) % 2 == 0)
        return x[mask] * mask.sum().item()

    assert jt.jit(f)(jt.arange(4.0)).tolist() == [0, 4]
    assert f(jt.ones(4)).tolist() == [2, 2]


def test_one_program_serves_many_calls_of_the_same_transforms():
    f = jt.jit(lambda w, x: (w * x).sin().sum())
    for seed in range(3):
        w, xs = np.float32([seed, 1]), np.float32([[1, 2], [3, seed]])
        got = jt.vmap(jt.grad(f), (None, 0))(jt.tensor(w), jt.tensor(xs))
        assert_close(got, np.cos(w * xs) * xs)
    assert traces(f) == 1


def test_grad_mode_and_detach_hold_inside_a_compiled_function():
    f = jt.jit(lambda x: x * x.detach())

    def loss(x):
        with jt.no_grad():
            frozen = f(x)
        return f(x) + frozen * x

    assert jt.grad(loss)(jt.tensor(3.0)).item() == 3 + 9


def test_a_tracked_closure_and_a_pullback_work_inside_jit():
    def loss(w):
        pull = jt.vjp(lambda x: x * w * w, jt.ones(()))[1]
        return jt.jit(lambda g: pull(g)[0] * w)(jt.ones(()))

    assert [jt.grad(loss)(jt.tensor(w)).item() for w in (2.0, 3.0)] == [12, 27]


def test_a_refused_write_back_changes_nothing():
    counter, shared = jt.zeros(()), jt.zeros(())
    f = jt.jit(lambda x: (counter.add_(1), shared.copy_(x))[0])
    with pytest.raises(RuntimeError, match="share"):
        jt.vmap(f)(jt.ones(3))
    assert (counter.item(), shared.item()) == (0, 0)


def test_under_plain_jax_transforms():
    f = jt.jit(lambda x: x.mul_(x).sum())
    assert_close(jax.grad(lambda x: f(x).jax())(jt.arange(3.0)), np.float32([0, 2, 4]))
    outside = jt.ones(3)
    with pytest.raises(RuntimeError, match="outside this JAX transform"):
        jax.jit(lambda: f(outside))()
    assert outside.tolist() == [1, 1, 1]


def test_repeated_calls_follow_structure_statics_and_aliasing():
    f = jt.jit(
        lambda *args, **named: (
            args[0],
            {"sum": sum(jax.tree.leaves((args, named), is_leaf=jt.is_tensor))},
        )
    )
    x, y = jt.tensor([1.0]), jt.tensor([10.0])
    for _ in range(3):
        calls = [f(x, y), f(y, x, 2), f(y, x, 3.5), f(x, x), f(x, k=[y, 1]), f(x, [y, y + 1])]
        assert [result[1]["sum"].item() for result in calls] == [11, 13, 14.5, 2, 12, 22]
        assert [result[0] is x for result in calls] == [True, False, False, True, True, True]


def test_a_new_tensor_in_a_dataclass_is_not_taken_for_the_one_it_replaced():
    holder = dataclasses.make_dataclass("Holder", ["weight"])(None)
    f = jt.jit(lambda h: h.weight * 1)
    for number in (1.0, 2.0, 3.0):
        holder.weight = None  # frees the old tensor's id
        holder.weight = jt.tensor(number)
        assert f(holder).item() == number


@pytest.mark.parametrize(
    "make", [collections.OrderedDict, lambda **items: collections.defaultdict(list, items)]
)
def test_replaced_entries_of_other_dicts_reach_the_caller(make):
    entries = make(b=jt.ones(()), a=jt.zeros(()))
    jt.jit(lambda d: d.update(b=d["b"] + 1))(entries)
    assert {key: value.item() for key, value in entries.items()} == {"b": 2, "a": 0}


def test_a_tensor_cached_by_the_first_trace_is_live_afterwards():
    cache = {}

    @jt.jit
    def scaled(x):
        if not cache:
            cache["scale"] = jt.ones(())
        return x * cache["scale"]

    assert scaled(jt.ones(())).item() == 1
    cache["scale"].add_(1)
    assert scaled(jt.ones(())).item() == 2


def test_the_storage_offset_of_a_sliced_argument_is_known():
    x = jt.arange(6.0)
    f = jt.jit(lambda v: v.as_strided((2,), (1,), v[1:].storage_offset()) * 1)
    assert [f(x[at : at + 2]).tolist() for at in (2, 0, 2)] == [[3, 4], [1, 2], [3, 4]]
    assert traces(f) == 2
    assert jt.jit(lambda v: v.resize_(4) * 1)(x[4:]).tolist() == [4, 5, 0, 0]


def test_an_object_argument_is_traced_again_when_its_attributes_are_rebound():
    class Model:
        def __init__(self):
            self.weights, self.scale, self.itself = [jt.ones(())], 1, self

    model, f = Model(), jt.jit(lambda m: m.weights[0] * m.scale)
    assert f(model).item() == 1
    model.weights[0].add_(1)
    assert (f(model).item(), traces(f)) == (2, 1)
    model.weights[0] = jt.tensor(3.0)
    assert f(model).item() == 3
    model.scale = 2
    assert f(model).item() == 6


def test_repeated_calls_write_back_raise_and_spare_shared_buffers():
    write = jt.jit(lambda cache, i: cache.index_fill_(0, i, 1.0).sum())
    cache = jt.zeros(100, 100)
    assert [write(cache, jt.tensor([i])).item() for i in range(3)] == [100, 200, 300]
    copy = cache.clone()
    with pytest.raises(IndexError, match="index 100 "):
        write(cache, jt.tensor([100]))
    assert (write(cache, jt.tensor([9])).item(), copy.sum().item()) == (400, 300)


def test_an_index_argument_is_checked_on_every_call_in_its_place_among_the_writes():
    @jt.jit
    def step(cache, before, after, position):
        before += 1
        cache.index_fill_(0, position, 5.0)
        after += 1

    cache, before, after = jt.zeros(3), jt.zeros(()), jt.zeros(())
    for position in (0, 0, -2):
        step(cache, before, after, jt.tensor([position]))
    for position in (3, -4):
        with pytest.raises(IndexError, match=f"index {position} is out of bounds"):
            step(cache, before, after, jt.tensor([position]))
    assert (cache.tolist(), before.item(), after.item()) == ([5, 5, 0], 5, 3)
    step(cache, before, after, jt.tensor([2]))
    assert (cache.tolist(), before.item(), after.item()) == ([5, 5, 5], 6, 4)


def test_a_bad_index_argument_is_harmless_in_the_branch_that_is_not_taken():
    read = jt.jit(lambda x, i: jt.cond(i.max() < 3, lambda: x[i], lambda: -x[:2]))
    x = jt.tensor([1.0, 2.0, 3.0])
    results = [read(x, jt.tensor(i)).tolist() for i in ([2, 0], [2, 7], [1, 1])]
    assert results == [[3, 1], [-1, -2], [2, 2]]
    with pytest.raises(IndexError):
        read(x, jt.tensor([-4, 0]))


def test_a_captured_index_is_checked_afresh():
    index = jt.tensor([1, 0])
    read = jt.jit(lambda x: x[index])
    assert read(jt.arange(2)).tolist() == [1, 0]
    index[0] = 2
    with pytest.raises(IndexError):
        read(jt.arange(2))


def test_a_program_with_large_temporaries_runs_alone_and_inside_other_traces():
    total = jt.jit(lambda x: (x[:, None] + x).sin().sum())
    array = np.linspace(0, 1, 1024, dtype=np.float32)
    want = np.sin(array[:, None].astype(float) + array).sum()
    for run in (total, jax.jit(total), total, lambda x: jt.vmap(total)(x[None])[0]):
        assert run(jt.tensor(array)).item() == pytest.approx(want, rel=1e-4)


def test_one_list_passed_twice_stays_one_list():
    @jt.jit
    def push(first, second):
        first.append(first[0] * 2)
        return sum(second)

    for _ in range(2):
        items = [jt.ones(())]
        assert push(items, items).item() == 3
        assert [item.item() for item in items] == [1, 2]
        assert push([jt.ones(())], [jt.ones(())]).item() == 1


def test_a_call_with_a_bad_index_leaves_later_calls_their_program():
    table = jt.ones(4)
    look_up = jt.jit(lambda i: table[i] * 1)
    look_up(jt.tensor(1))
    with pytest.raises(IndexError):
        look_up(jt.tensor(9))
    assert (look_up(jt.tensor(1)).item(), traces(look_up)) == (1, 2)
