"""What only a GPU would run: lowered for CUDA with no device, or forced onto the CPU."""

import importlib
import random
import re

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
import support
from jtransforms.core import checks
from jtransforms.dispatch import operator
from jtransforms.nested.operators import blocks
from jtransforms.ops.nn import attention_cudnn
from jtransforms.xla import sealing
from jtransforms.xla.compile import Compiled
from support import assert_close, normal

#: These samples raise on every device: see `docs/operators.md`.
REFUSED = ("to_sparse", "nn.functional.triplet_margin_with_distance_loss")


@pytest.fixture
def for_gpu(monkeypatch):
    """Make kernels choose their forms for a GPU."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def cuda_text(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def with_gradients(function):
    def both(*tensors):
        varied = [i for i, x in enumerate(tensors) if x.is_floating_point()]

        def floats(*chosen):
            given = dict(enumerate(tensors)) | dict(zip(varied, chosen, strict=True))
            results = jt.tensors.trees.dense_tensors(function(*(x.clone() for x in given.values())))
            return [x for x in results if x.is_floating_point()] or [jt.zeros(())], results

        if not varied:
            return floats()
        outputs, pull, results = jt.vjp(floats, *(tensors[i] for i in varied), has_aux=True)
        return results, pull(outputs)

    return both


def lower(function, operands):
    """Lower an operator with its gradient. If JAX's own `jit` cannot hold it, lower each kernel it runs."""
    try:
        traced = jax.jit(with_gradients(function)).trace(*operands)
    except Exception:
        traced = None
    if traced is not None:
        return traced.lower(lowering_platforms=("cuda",))
    seen, bind = [], sealing.sealed_p.bind
    # A setting of its own makes JAX trace each kernel anew.
    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision("highest"):
        patch.setattr(
            sealing.sealed_p, "bind", lambda *xs, **kw: seen.append(kw) or bind(*xs, **kw)
        )
        function(*operands)
    with jax.enable_x64(True):
        for params in seen:
            specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params["jaxpr"].in_avals]
            cuda_text(lambda *xs, params=params: bind(*xs, **params), *specs)


def a_sample(opinfo, op, torch):
    """Return a call with no empty operand if there is one, or `None` if PyTorch cannot run the entry."""
    dtypes = [
        x for x in (torch.float32, torch.int64, torch.complex64) if op.supports_dtype(x, "cpu")
    ]
    samples = (
        opinfo.samples_of(op, dtypes[0], 3, random.Random(op.name), among=12) if dtypes else []
    )
    calls = [opinfo.Call(op, sample) for sample in samples]
    try:
        call = max(calls, key=lambda call: min([x.numel() for x in call.tensors] or [1]))
        call.run(torch)
    except Exception:
        return None
    return call


@pytest.mark.filterwarnings("ignore")
def test_every_operator_lowers_for_cuda(for_gpu, torch):
    support.require("expecttest")
    opinfo, failed, count = importlib.import_module("tools.opinfo"), {}, 0
    for name, op in opinfo.table().items():
        if name in REFUSED or (call := a_sample(opinfo, op, torch)) is None:
            continue
        try:
            lower(call.function(jt), call.operands(jt))
            count += 1
        except Exception as error:
            failed[name] = repr(error)[:200]
    assert failed == {} and count > 590


def test_an_operator_that_does_not_lower_is_caught():
    on_cpu = jax.extend.core.Primitive("on_cpu")
    on_cpu.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(on_cpu, lambda context, x: [x], platform="cpu")
    faulty = lambda x: jt.as_tensor(Compiled(on_cpu.bind)(x.jax()))
    for function in (faulty, lambda x: faulty(x).item()):
        with pytest.raises(NotImplementedError, match="cuda"):
            lower(function, [jt.ones(1, dtype=jt.int32)])


def jagged(x, lengths):
    offsets = jt.tensor(np.cumsum([0, *lengths]))
    return jt.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2)


HALF = {
    "matmul": lambda x: x @ x.mT,
    "linear": lambda x: F.linear(x, x[0, 0], x[0, 0, :, 0]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[..., :9, :]] * 3, is_causal=True),
    "long attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "jagged attention": lambda x: F.scaled_dot_product_attention(
        *[jagged(x[0].transpose(0, 1), [100, 200])] * 3
    ).values(),
}


@pytest.mark.parametrize(("dtype", "short"), [(jt.bfloat16, "bf16"), (jt.float16, "f16")])
@pytest.mark.parametrize("name", HALF)
def test_half_precision_products_stay_half(for_gpu, name, dtype, short):
    gradient = jt.grad_and_value(lambda x: HALF[name](x).square().sum())
    text = cuda_text(gradient, jt.ones(1, 2, 300, 8, dtype=dtype))
    operands = re.findall(r"dot_general.*: \(tensor<\w*x(\w+)>, tensor<\w*x(\w+)>\)", text)
    assert len(operands) >= 3 and set(operands) == {(short, short)}


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_has_every_derivative(monkeypatch, torch, causal):
    monkeypatch.setattr(attention_cudnn, "IMPLEMENTATION", "xla")
    monkeypatch.setattr(attention_cudnn, "is_on_gpu", lambda tensor: True)
    arrays = normal(3, 2, 4, 6, 8), normal(3, 2, 2, 6, 8), normal(3, 2, 2, 6, 8, seed=1)

    def results(xp, dtype):
        def loss(*given):
            attend = xp.nn.functional.scaled_dot_product_attention
            return attend(*given, is_causal=causal, scale=0.3, enable_gqa=True).float().sin().sum()

        gradient = xp.func.grad(loss, (0, 1, 2))
        given = tuple(xp.tensor(x).bfloat16().to(dtype) for x in arrays)
        first = tuple(x[0] for x in given)
        return xp.func.vmap(gradient, (0, None, 0))(given[0], first[1], given[2]), xp.func.jvp(
            gradient, first, first
        )

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = results(torch, torch.float64)
    assert_close(results(jt, jt.bfloat16), want, 0.1)
    assert attention_cudnn.cudnn_p._compiled and attention_cudnn.backward_p._compiled


def test_attention_does_without_a_cudnn_that_refuses(monkeypatch):
    monkeypatch.setattr(attention_cudnn, "is_on_gpu", lambda tensor: True)
    x = jt.ones(1, 1, 3, 5, dtype=jt.float16)
    assert not attention_cudnn.applies(x, x, x, False)
    assert_close(F.scaled_dot_product_attention(x, x, x), np.ones(x.shape))


@pytest.mark.parametrize("causal", [False, True])
def test_jagged_attention_runs_sequences_side_by_side(for_gpu, monkeypatch, torch, causal):
    monkeypatch.setattr(blocks, "_SCORES_AT_ONCE", 3 * 2 * 16 * 16)  # three lanes
    lengths = [5, 0, 40, 1, 17, 3, 16, 9]
    x = normal(sum(lengths), 2, 4)
    x[-1] = np.nan

    def ours(x):
        heads = jagged(x, lengths)
        return (
            F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=causal)
            .transpose(1, 2)
            .values()
        )

    def theirs(x):
        attend = torch.nn.functional.scaled_dot_product_attention
        parts = [part.transpose(0, 1) for part in x.split(lengths)]
        return torch.cat([attend(y, y * 2, y, is_causal=causal).transpose(0, 1) for y in parts])

    found = []
    for xp, function in ((jt, ours), (torch, theirs)):
        slope, value = xp.func.grad_and_value(lambda x, f=function: f(x)[:-9].sin().sum())(
            xp.tensor(x)
        )
        found.append((slope[:-9], value))
    assert_close(*found, 1e-4)


def test_a_batch_of_jagged_attention_takes_few_steps(for_gpu):
    for count, length in ((32, 1024), (4096, 16)):
        lanes, sizes = blocks.plan([count * length] * 2, count, heads=8)
        assert -(-count // lanes) * (length // sizes[0]) * (length // sizes[1]) <= 16


@pytest.mark.parametrize("dtype", [jt.float16, jt.bfloat16])
def test_a_half_convolution_on_the_cpu_of_a_gpu_machine_sums_in_single_precision(for_gpu, dtype):
    x = jt.ones(1, 1024, 8, dtype=dtype, device="cpu")
    y, pull = jt.vjp(F.conv1d, x, x)
    assert_close(
        (y.float(), pull(y / 8192)[1].float()), (np.full((1, 1, 1), 8192), np.ones(x.shape))
    )


def test_an_integer_convolution_needs_no_cudnn(for_gpu):
    x, w = jt.ones(1, 2, 5, 5, dtype=jt.int32), jt.ones(2, 2, 3, 3, dtype=jt.int32)
    both = lambda x, w: (F.conv2d(x, w), F.conv_transpose2d(x, w, stride=2))
    assert "stablehlo.convolution" not in cuda_text(both, x, w)


READS = {
    "subscript": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "embedding": lambda x, i: F.embedding(i, x),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
}


@pytest.fixture
def busy(monkeypatch):
    """Treat every array as one that a GPU has yet to compute."""
    monkeypatch.setattr(operator, "has_many_places", lambda: True)
    monkeypatch.setattr(checks, "_is_awaited", lambda array: True)
    yield
    assert not checks._late


@pytest.mark.parametrize("name", READS)
def test_a_read_leaves_its_check_for_later(busy, name):
    x = jt.tensor(normal(3, 3))
    READS[name](x, jt.tensor([0, 2])).tolist()
    for wait in (lambda y: y.tolist(), lambda y: jt.cuda.synchronize()):
        result = READS[name](x, jt.tensor([0, 7]))
        with pytest.raises(IndexError, match="7 is out of bounds") as caught:
            wait(result)
        assert __file__ in caught.value.__notes__[0]


def test_a_write_is_checked_first(busy):
    x = jt.zeros(3)
    for write in (
        lambda i: x.__setitem__(i, 1),
        lambda i: x.index_fill_(0, i, 1),
        lambda i: jt.index_select(jt.ones(3), 0, i, out=x),
    ):
        with pytest.raises(IndexError):
            write(jt.tensor([0, 1, 7]))
    assert x.tolist() == [0, 0, 0]
