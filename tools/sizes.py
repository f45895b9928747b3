"""Runs every operator on tensors with a run-time size, against a loop in PyTorch.

    python -m tools.sizes
    python -m tools.sizes 'linalg.*' cat --verbose

One dimension of a sample is cut to several lengths. The examples are then a selection, a ragged batch
under `vmap`, and a nested tensor given to the operator itself. NaN lies in all padding. Values and
gradients must agree. The exit status is 1 if any differ.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import itertools
import multiprocessing
import random
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import torch

import jtransforms as jt
from tools import opinfo
from tools.opinfo import Call, Mismatch, NoReference, compare, leaves, to_numpy

#: From the best to the worst. "split" agrees too, but by running each size apart.
VERDICTS = ("padded", "split", "raises", "differs")
_WRITES = ("batch_norm", "instance_norm", "embedding", "embedding_bag", "resize_", "resize_as_")


def _tensors(result):
    return [x for x in leaves(result) if isinstance(x, (torch.Tensor, jt.Tensor))]


def _total(results):
    """Return a number that depends on each entry, and on its place along the first dimension."""
    total = 0
    for y in filter(opinfo._is_inexact, results):
        y = y.abs() if y.is_complex() else y
        total = total + (y.cumsum(0) if y.ndim else y).sin().sum()
    return total


def _with_gradients(xp, function, is_differentiable):
    def run(*operands):
        results = _tensors(function(*(x.clone() for x in operands)))
        varied = tuple(i for i, x in enumerate(operands) if opinfo._is_inexact(x))
        if not (is_differentiable and varied):
            return results
        total = lambda *given: _total(_tensors(function(*(x.clone() for x in given))))
        return [*results, *xp.func.grad(total, varied)(*operands)]

    return run


class Cut:
    """A sample, with one dimension of some operands cut to several lengths."""

    def __init__(self, call, dims):
        self.call, self.dims = call, dims
        size = call.tensors[0].size(dims[0])
        # PyTorch crashes on some empty convolutions, and on the distances of no points.
        least = int(any(word in call.op.name for word in ("conv", "pdist")))
        self.wanted = {}
        for self.is_differentiable in (True, False)[not call.op.supports_autograd :]:
            function = _with_gradients(torch, call.function(torch), self.is_differentiable)
            for n in sorted({size, size - 1, size // 2, 1, least}, reverse=True):
                with contextlib.suppress(Exception):
                    found = function(*call.operands(torch, self.operands(n)))
                    if all(x.isfinite().all() for x in found) or not self.is_differentiable:
                        self.wanted[n] = found
            if len(self.wanted) > 1:
                break
            self.wanted = {}
        forms = {tuple(x.ndim for x in found) for found in self.wanted.values()}
        if len(forms) != 1 or forms == {()}:
            raise NoReference

    def operands(self, length):
        pairs = zip(self.call.tensors, self.dims, strict=True)
        return [x if dim is None else x.narrow(dim, 0, length) for x, dim in pairs]

    def holds_when_dense(self):
        """Return whether our dense operator agrees with PyTorch's. `tools.conformance` lists where not."""
        function = _with_gradients(jt, self.call.function(jt), self.is_differentiable)
        try:
            for n, wanted in self.wanted.items():
                found = function(*self.call.operands(jt, self.operands(n)))
                compare(found, wanted, values=self.call.is_repeatable)
        except Exception:
            return False
        return True

    def check(self, arguments, examples):
        """Compare a `vmap` over `arguments`, where `examples` turns one of those into the operands."""
        function = _with_gradients(jt, self.call.function(jt), self.is_differentiable)
        runs = []

        def one(*given):
            runs.append(None)
            return function(*examples(*given))

        found = jt.vmap(one, randomness="different")(*arguments)
        for i, wanted in enumerate(self.wanted.values()):
            compare([x[i] for x in found], wanted, values=self.call.is_repeatable)
        return "padded" if len(runs) == 1 else "split"


def _poison(x):
    return (
        np.nan if x.dtype.kind in "fc" else True if x.dtype.kind == "b" else np.iinfo(x.dtype).max
    )


def _between_poison(x, dim):
    """Put an entry of NaNs before each entry of a dimension."""
    x = np.moveaxis(to_numpy(x), dim, 0)
    doubled = np.stack([np.full_like(x, _poison(x)), x], 1).reshape(2 * len(x), *x.shape[1:])
    return jt.tensor(np.moveaxis(doubled, 0, dim))


def check_selection(cut):
    places = np.arange(2 * cut.call.tensors[0].size(cut.dims[0]))
    masks = jt.tensor(np.array([(places % 2 == 1) & (places < 2 * n) for n in cut.wanted]))
    pairs = list(zip(cut.call.tensors, cut.dims, strict=True))
    fulls = [jt.tensor(to_numpy(x)) if d is None else _between_poison(x, d) for x, d in pairs]

    def select(mask):
        return [
            x if dim is None else x[(*[slice(None)] * dim, mask)]
            for x, dim in zip(fulls, cut.dims, strict=True)
        ]

    return cut.check([masks], select)


def _jagged(parts, dim):
    """Return a jagged tensor with a row of NaNs after each component."""
    parts = [np.moveaxis(to_numpy(x), dim, 0) for x in parts]
    gap = np.full((1, *parts[0].shape[1:]), _poison(parts[0]), parts[0].dtype)
    values = jt.tensor(np.moveaxis(np.concatenate([y for x in parts for y in (x, gap)]), 0, dim))
    lengths = np.array(list(map(len, parts)))
    offsets = np.concatenate([[0], np.cumsum(lengths + 1)])
    return jt.nested.nested_tensor_from_jagged(
        values, jt.tensor(offsets), jt.tensor(lengths), dim + 1
    )


def check_ragged(cut):
    columns = zip(*map(cut.operands, cut.wanted), strict=True)
    batches = [
        jt.stack([jt.tensor(to_numpy(x)) for x in parts]) if dim is None else _jagged(parts, dim)
        for parts, dim in zip(columns, cut.dims, strict=True)
    ]
    return cut.check(batches, lambda *operands: operands)


def check_nested(cut):
    """Each entry of the first dimension gets a length, and must give what it does in a whole batch."""
    call, count = cut.call, len(cut.call.tensors[0])
    is_trivial = count < 2 or not all(x.numel() for x in call.tensors)
    if 0 in cut.dims or is_trivial or call.op.name.endswith(_WRITES) or not call.is_repeatable:
        raise NoReference
    lengths = list(itertools.islice(itertools.cycle(filter(None, cut.wanted)), count))
    if len(set(lengths)) < 2:
        raise NoReference
    pairs = list(zip(call.tensors, cut.dims, strict=True))
    if any(dim is not None and len(x) != count for x, dim in pairs):
        raise NoReference
    wanted = []
    for i, n in enumerate(lengths):
        # An operator applies if a component's result does not depend on the others.
        operands = call.operands(torch, cut.operands(n))
        copies = [
            x if d is None else x[[i] * count] for x, d in zip(operands, cut.dims, strict=True)
        ]
        with opinfo.reference():
            whole, alone = (_tensors(call.function(torch)(*xs)) for xs in (operands, copies))
            if not all(len(x) == count for x in whole):
                raise NoReference
            compare([x[i] for x in whole], [x[i] for x in alone])
        wanted.append([x[i] for x in whole])
    operands = [
        jt.tensor(to_numpy(x))
        if dim is None
        else _jagged([x[i].narrow(dim - 1, 0, n) for i, n in enumerate(lengths)], dim - 1)
        for x, dim in pairs
    ]
    found = _tensors(call.function(jt)(*operands))
    for i, each in enumerate(wanted):
        compare([x[i] for x in found], each)
    return "padded"


CHECKS = {"selection": check_selection, "ragged": check_ragged, "nested": check_nested}


def _cuts(call, rng):
    """Yield the ways to cut a sample that PyTorch accepts: the first operand, and those that go with it."""
    first = call.tensors[0] if call.tensors else torch.zeros(())
    dims = [dim for dim in range(first.ndim) if 2 <= first.size(dim) <= 32]
    if call.op.name.endswith("ctc_loss"):  # PyTorch crashes on labels beyond the classes
        dims = [dim for dim in dims if dim < first.ndim - 1]
    for dim in rng.sample(dims, len(dims)):
        options = [
            [d for d in range(x.ndim) if x.size(d) == first.size(dim)] + [None]
            for x in call.tensors[1:]
        ]
        cuts = []
        for others in itertools.islice(itertools.product(*options), 12):
            with contextlib.suppress(NoReference):
                cuts.append(Cut(call, (dim, *others)))
        if cuts:
            yield max(cuts, key=lambda cut: len(cut.wanted))


def check_operator(name, samples=2, seed=0, checks=tuple(CHECKS)):
    """Return each check's worst verdict on one entry of PyTorch's table, with what went wrong."""
    op, rng, found = opinfo.table()[name], random.Random(f"{seed}{name}"), {}
    dtype = next(
        (
            x
            for x in (torch.float64, torch.int64, torch.complex128, torch.bool)
            if op.supports_dtype(x, "cpu")
        ),
        None,
    )
    left = dict.fromkeys(checks, samples)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        torch.manual_seed(rng.getrandbits(32))
        for sample in opinfo.samples_of(op, dtype, 12, rng) if dtype else ():
            for cut in _cuts(Call(op, sample), rng) if any(left.values()) else ():
                for check in filter(left.get, checks):
                    try:
                        outcome = CHECKS[check](cut), ""
                    except NoReference:
                        continue
                    except Exception as error:
                        if not cut.holds_when_dense():
                            continue
                        verdict = "differs" if isinstance(error, Mismatch) else "raises"
                        outcome = verdict, f"{type(error).__name__}: {str(error)[:200]}"
                    left[check] -= 1
                    outcome = outcome[0], f"{outcome[1]} cut {cut.dims} of {sample.summary()[:300]}"
                    rank = lambda each: VERDICTS.index(each[0])
                    found[check] = max(found.get(check, outcome), outcome, key=rank)
    jax.clear_caches()
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, with shell wildcards")
    parser.add_argument("--checks", default=",".join(CHECKS), help="default: %(default)s")
    parser.add_argument("--samples", type=int, default=2, help="for each operator and check")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="also list those that split")
    options = parser.parse_args()
    names = sorted({x for each in options.patterns for x in fnmatch.filter(opinfo.table(), each)})
    checks, totals = tuple(options.checks.split(",")), collections.Counter()
    check = functools.partial(
        check_operator, samples=options.samples, seed=options.seed, checks=checks
    )
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, torch.set_num_threads, (1,)) as pool:
        for name, found in zip(names, pool.map(check, names), strict=True):
            for kind, (verdict, detail) in found.items():
                totals[kind, verdict] += 1
                if VERDICTS.index(verdict) > (not options.verbose):
                    print(f"{name} [{kind}] {verdict}: {' '.join(detail.split())}", flush=True)
    for kind in checks:
        print(f"{kind}: {', '.join(f'{totals[kind, verdict]} {verdict}' for verdict in VERDICTS)}")
    return int(any(totals[kind, "differs"] for kind in checks))


if __name__ == "__main__":
    raise SystemExit(main())
