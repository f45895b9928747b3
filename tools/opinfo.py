"""Checks one operator against PyTorch, on the samples in PyTorch's own table of operators."""

import contextlib
import functools
import itertools
import random
import warnings
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import jtransforms as jt
from tools.examples import another

#: The table lists the first two arguments of these in the other order.
SWAPPED = {
    "einsum",
    "nn.functional.embedding",
    "nn.functional.embedding_bag",
    "polygamma",
    "special.polygamma",
    "where",
}
#: These write into an operand, which examples therefore cannot share.
WRITERS = ("batch_norm", "instance_norm", "embedding", "embedding_bag", "_")
#: These take operands with a structure that PyTorch does not check, such as sorted or triangular.
STRUCTURED = (
    "linalg",
    "cholesky",
    "lu_",
    "ormqr",
    "searchsorted",
    "bucketize",
    "embedding_bag",
    "unpool",
)
#: PyTorch leaves memory uninitialised here, so only shapes and dtypes are compared.
UNINITIALISED = ("empty", "new_empty", "resize_")
#: These results are unique only up to sign, phase or order. The part that is unique is compared.
UNIQUE_PART = {
    "kthvalue": lambda r: r[0],
    "linalg.eig": lambda r: abs(r[0]).sum(-1),
    "linalg.eigh": lambda r: (r[0], abs(r[1])),
    "linalg.eigvals": lambda r: abs(r).sum(-1),
    "linalg.lstsq": lambda r: r[0],
    "linalg.svd": lambda r: (r[1], abs(r[0][..., : r[1].shape[-1]])),
    "mode": lambda r: r[0],
    "sort": lambda r: r[0],
    "svd": lambda r: (r[1], abs(r[0][..., : r[1].shape[-1]])),
    "topk": lambda r: r[0].sum(),
}


class Mismatch(AssertionError):
    """jtransforms gave an answer, and it is not PyTorch's."""


class NoReference(Exception):
    """PyTorch cannot run this check on this sample."""


def walk(tree, leaf):
    """Map over nested arguments or results. Named tuples become plain ones."""
    if isinstance(tree, dict):
        return {key: walk(item, leaf) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [walk(item, leaf) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return leaf(tree)


def leaves(tree):
    found = []
    walk(tree, found.append)
    return found


def to_numpy(x):
    if isinstance(x, torch.Tensor) and x.dtype is torch.bfloat16:
        return to_numpy(x.float()).astype(jnp.bfloat16)
    is_tensor = isinstance(x, (torch.Tensor, jt.Tensor))
    return np.array(x.numpy(force=True) if is_tensor else x, order="C")


def compare(got, want, *, values=True):
    got, want = leaves(walk(got, to_numpy)), leaves(walk(want, to_numpy))
    if len(got) != len(want):
        raise Mismatch(f"{len(got)} results, want {len(want)}")
    for ours, theirs in zip(got, want, strict=True):
        if theirs.dtype == object:  # `None`, in place of an optional result
            if ours.dtype != object:
                raise Mismatch("got a result, want None")
            continue
        dtypes = ours.dtype, theirs.dtype
        if ours.shape != theirs.shape or dtypes[0] != dtypes[1]:
            raise Mismatch(f"got {dtypes[0]}{ours.shape}, want {dtypes[1]}{theirs.shape}")
        if theirs.dtype.kind in "biu":
            is_close = np.array_equal(ours, theirs)
        else:
            tolerance = 1e-6 if dtypes[1] in (np.float64, np.complex128) else 2e-3
            wide = [x.astype(complex if x.dtype.kind == "c" else float) for x in (ours, theirs)]
            is_close = np.allclose(*wide, rtol=tolerance, atol=tolerance, equal_nan=True)
        if values and not is_close:
            raise Mismatch(f"got {ours.ravel()[:5]}, want {theirs.ravel()[:5]}")


def resolve(xp, name):
    """Return the function called `name`, else the method or property, else `None`."""
    if not name.startswith("__"):
        function = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), xp)
        if callable(function):
            return function

    def method(x, *args, **kwargs):
        member = getattr(x, name)
        return member(*args, **kwargs) if callable(member) else member

    return method if hasattr(xp.Tensor, name) else None


@functools.cache
def table():
    """Return PyTorch's entries for the operators that both libraries have, by name and variant."""
    return {
        ".".join(filter(None, (op.name, op.variant_test_name))): op
        for op in op_db
        if resolve(jt, op.name) and resolve(torch, op.name)
    }


@contextlib.contextmanager
def reference():
    """Run PyTorch's side of a check."""
    try:
        yield
    except Exception as error:
        raise NoReference from error


class Call:
    """One sample, as a function of its tensor operands, for either library."""

    def __init__(self, op, sample):
        self.op, args = op, [sample.input, *sample.args]
        if op.name in SWAPPED:
            args[:2] = args[:2][::-1]
        self.tree = tuple(args), sample.kwargs
        self.tensors = [x.detach() for x in leaves(self.tree) if isinstance(x, torch.Tensor)]

    def function(self, xp, *, inplace=False):
        def run(*tensors):
            supply = iter(tensors)

            def translate(x):
                if isinstance(x, torch.Tensor):
                    return next(supply)
                if isinstance(x, (torch.dtype, torch.memory_format, torch.layout)):
                    return getattr(xp, str(x).removeprefix("torch."))
                return str(x) if isinstance(x, torch.device) else x

            args, kwargs = walk(self.tree, translate)
            if inplace:
                return getattr(args[0], f"{self.op.name}_")(*args[1:], **kwargs)
            result = resolve(xp, self.op.name)(*args, **kwargs)
            return UNIQUE_PART.get(self.op.name, lambda r: r)(result)

        return run

    def operands(self, xp, tensors=None):
        tensors = self.tensors if tensors is None else tensors
        if xp is torch:
            return [x.resolve_conj().clone(memory_format=torch.contiguous_format) for x in tensors]
        return [jt.tensor(to_numpy(x)) for x in tensors]

    def run(self, xp, tensors=None):
        return self.function(xp)(*self.operands(xp, tensors))

    @functools.cached_property
    def is_repeatable(self):
        """Whether the values are defined: neither drawn at random nor left uninitialised."""
        before = torch.get_rng_state()
        with reference():
            self.run(torch)
        draws = not torch.equal(before, torch.get_rng_state())
        return not draws and not self.op.name.startswith(UNINITIALISED)


def check_value(call, rng):
    """Values, shapes and dtypes; and, by zeroing the first operand afterwards, aliasing."""

    def run(xp):
        operands = call.operands(xp)
        result = call.function(xp)(*operands)
        before = walk(result, to_numpy)
        if operands:
            operands[0].zero_()
        return before, walk(result, to_numpy)

    with reference():
        want = run(torch)
    compare(run(jt), want, values=call.is_repeatable)


def check_jit(call, rng):
    with reference():
        want = call.run(torch)
    compare(
        jt.jit(call.function(jt), fullgraph=True)(*call.operands(jt)),
        want,
        values=call.is_repeatable,
    )


def check_inplace(call, rng):
    """The `op_` form, on a view with gaps, must leave the base as PyTorch does."""

    def run(xp):
        first, *rest = call.operands(xp)
        base = xp.stack([first, first], -1)
        view = base[..., 1]
        call.function(xp, inplace=True)(view, *rest)
        return base, view

    with reference():
        want = run(torch)
    compare(run(jt), want, values=call.is_repeatable)


def _is_inexact(x):
    return isinstance(x, (torch.Tensor, jt.Tensor)) and (x.is_floating_point() or x.is_complex())


def _second(call, x):
    """Return a second example's operand: other values, in another order unless that has a meaning."""
    if any(word in call.op.name for word in STRUCTURED):
        return x * 0.75 if _is_inexact(x) else x
    return torch.tensor(another(to_numpy(x)))


def check_vmap(call, rng):
    """A batch of two, on any operands and either end, must equal a loop in PyTorch."""
    if not call.tensors or not call.is_repeatable:
        raise NoReference
    shared = [] if call.op.name.endswith(WRITERS) and call.op.name[-2:] != "__" else [None]
    by_strides = call.op.name.startswith("as_strided")  # a batch at the end would change them
    dims = [rng.choice([*shared, 0, 0 if by_strides else x.dim()]) for x in call.tensors]
    dims[rng.randrange(len(dims))] = 0
    pairs = [
        (x, x if dim is None else _second(call, x))
        for x, dim in zip(call.tensors, dims, strict=True)
    ]
    with reference():
        rows = [leaves(call.run(torch, row)) for row in zip(*pairs, strict=True)]
        want = [[x.clone() for x in outputs] for outputs in zip(*rows, strict=True)]
    batch = [
        p[0] if dim is None else torch.stack(p, dim) for p, dim in zip(pairs, dims, strict=True)
    ]
    mapped = jt.vmap(call.function(jt), tuple(dims), randomness="same")  # for empty draws
    compare([x.unbind() for x in leaves(mapped(*call.operands(jt, batch)))], want)


def _directions(xp, like):
    rng = np.random.default_rng(0)

    def draw(x):
        real, imag = rng.normal(size=(2, *x.shape))
        return np.asarray(real + 1j * imag if x.dtype.kind == "c" else real, x.dtype)

    return tuple(xp.tensor(draw(to_numpy(x))) for x in like)


def _check_derivative(call, derivative):
    """Differentiate the inexact results with respect to the inexact operands."""

    def run(xp):
        operands = call.operands(xp)
        varied = [i for i, x in enumerate(operands) if _is_inexact(x)]

        def function(*primals):
            given = dict(enumerate(operands)) | dict(zip(varied, primals, strict=True))
            return tuple(filter(_is_inexact, leaves(call.function(xp)(*given.values()))))

        return derivative(xp, function, tuple(operands[i] for i in varied))

    if not call.op.supports_autograd or not call.is_repeatable:
        raise NoReference
    with reference():
        want = run(torch)
    if not want or not all(x.isfinite().all() for x in want):
        raise NoReference
    compare(run(jt), want)


def check_vjp(call, rng):
    def derivative(xp, function, primals):
        results, pullback = xp.func.vjp(function, *primals)
        return pullback(_directions(xp, results))

    _check_derivative(call, derivative)


def check_jvp(call, rng):
    def derivative(xp, function, primals):
        return xp.func.jvp(function, primals, _directions(xp, primals))[1]

    _check_derivative(call, derivative)


def check_mapped_derivatives(call, rng):
    """`vmap` of both derivatives must equal a loop over them, which `vjp` and `jvp` check."""
    varied = [i for i, x in enumerate(call.tensors) if _is_inexact(x)]
    if not (varied and call.op.supports_autograd and call.is_repeatable):
        raise NoReference
    second = [_second(call, x) if i in varied else x for i, x in enumerate(call.tensors)]
    examples = [call.operands(jt), call.operands(jt, second)]

    def function(*primals):
        given = dict(enumerate(examples[0])) | dict(zip(varied, primals, strict=True))
        results = call.function(jt)(*(x.clone() for x in given.values()))
        return tuple(filter(_is_inexact, leaves(results)))

    def derivatives(*primals):
        results, pullback = jt.vjp(function, *primals)
        return pullback(results), jt.jvp(function, primals, primals)[1]

    with reference():
        rows = [leaves(derivatives(*(example[i] for i in varied))) for example in examples]
        want = [torch.tensor(to_numpy(jt.stack(outputs))) for outputs in zip(*rows, strict=True)]
    if not all(x.isfinite().all() for x in want):
        raise NoReference
    batch = [jt.stack([example[i] for example in examples]) for i in varied]
    compare(jt.vmap(derivatives, randomness="same")(*batch), want)


def check_error(call, rng):
    """A call that PyTorch refuses must raise here too."""
    with reference():
        operands = call.operands(torch), call.operands(jt)
    with contextlib.suppress(Exception):
        call.function(torch)(*operands[0])
        return
    try:
        call.function(jt)(*operands[1])
    except Exception:
        return
    raise Mismatch("no error where PyTorch raises one")


TRANSFORMS = {
    "jit": check_jit,
    "inplace": check_inplace,
    "vmap": check_vmap,
    "vjp": check_vjp,
    "jvp": check_jvp,
    "vmap-derivatives": check_mapped_derivatives,
}
CHECKS = ("value", *TRANSFORMS, "32-bit", "errors")


def samples_of(op, dtype, count, rng, among=400):
    if not op.supports_dtype(dtype, "cpu"):
        return []
    pool = list(itertools.islice(op.sample_inputs("cpu", dtype), among))
    return rng.sample(pool, min(len(pool), count))


def _trials(op, count, rng):
    """Yield the name of a check, the check, and a sample for it."""
    dtypes = [torch.float64, torch.int64, torch.bool, torch.complex128]
    dtypes = [dtype for dtype in dtypes if op.supports_dtype(dtype, "cpu")]
    for dtype in dtypes:
        for sample in samples_of(op, dtype, count if dtype is dtypes[0] else 1, rng):
            yield "value", check_value, sample
            if dtype is dtypes[0] or dtype.is_complex:
                yield from ((name, check, sample) for name, check in TRANSFORMS.items())
    narrow = torch.float32 if op.supports_dtype(torch.float32, "cpu") else torch.int64
    yield from (("32-bit", check_value, sample) for sample in samples_of(op, narrow, 1, rng))
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        if "out" not in error.sample_input.kwargs:
            yield "errors", check_error, error.sample_input


@dataclass
class Outcome:
    """What the checks of one operator found."""

    name: str
    #: The checks that passed on at least one sample and failed on none.
    passed: set = field(default_factory=set)
    #: The first wrong answer of each check.
    wrong: dict = field(default_factory=dict)
    #: The first exception of each check, where PyTorch has an answer.
    raised: dict = field(default_factory=dict)


def check_operator(name, samples=4, seed=0, checks=CHECKS):
    """Run the checks on one entry of `table()`."""
    op, outcome, rng = table()[name], Outcome(name), random.Random(f"{seed}{name}")
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        torch.manual_seed(rng.getrandbits(32))
        for kind, check, sample in _trials(op, samples, rng):
            own = random.Random(rng.random())  # a check's draws do not depend on the other checks
            if kind not in checks or kind in outcome.wrong:
                continue
            try:
                check(Call(op, sample), own)
                outcome.passed.add(kind)
            except NoReference:
                pass
            except Exception as error:
                found = outcome.wrong if isinstance(error, Mismatch) else outcome.raised
                message = f"{type(error).__name__}: {str(error)[:300]} on {sample.summary()[:300]}"
                found.setdefault(kind, " ".join(message.split()))
    outcome.passed -= {*outcome.wrong, *outcome.raised}
    jax.clear_caches()  # each kernel holds memory maps, of which a process has only so many
    return outcome
