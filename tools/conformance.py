"""Sweeps every operator over PyTorch's own samples, and writes the docs' table of the results.

    python -m tools.conformance --write docs/operators.md
    python -m tools.conformance 'linalg.*' cat --checks value,vmap --seed 1

The exit status is 1 if a check fails that `EXPECTED` does not list.
"""

import argparse
import fnmatch
import functools
import multiprocessing
import os
import platform
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import torch

import jtransforms as jt
from jtransforms.dispatch.operator import OPERATORS
from tools import opinfo


class Expected(NamedTuple):
    """Checks that are known to fail for some operators, and why."""

    operators: tuple[str, ...]
    checks: tuple[str, ...]
    reason: str
    #: Whether the answer may differ. Otherwise only an exception is expected.
    differs: bool = False


EXPECTED = (
    Expected(
        ("triangular_solve",),
        ("jvp",),
        "The tangent agrees with finite differences, and PyTorch's does not.",
        differs=True,
    ),
    Expected(("to_sparse",), ("value", "jit", "vmap", "32-bit"), "There are no sparse tensors."),
    Expected(
        ("nn.functional.triplet_margin_with_distance_loss",),
        ("value", "jit", "vmap", "vjp", "jvp", "32-bit"),
        "The samples pass one of PyTorch's own functions as the distance, which must take our tensors.",
    ),
    Expected(
        ("nn.functional.embedding", "nn.functional.embedding_bag"),
        ("value", "jit", "vmap", "vjp", "jvp", "32-bit"),
        "`sparse=True` raises, since there are no sparse gradients.",
    ),
    Expected(
        ("argsort",),
        ("value", "jit", "vmap", "32-bit"),
        "Ties keep their order. PyTorch's order of ties is unspecified without `stable=True`.",
        differs=True,
    ),
    Expected(
        (
            "bincount",
            "nn.functional.one_hot",
        ),
        ("jit", "vmap"),
        "The length of the result comes from `minlength` or `num_classes`, and without one the call raises.",
    ),
    Expected(
        ("allclose", "equal", "item"),
        ("vmap",),
        "The result is a Python value, which examples that differ cannot give.",
    ),
    Expected(
        ("tensor_split",),
        ("vmap",),
        "A tensor of split positions decides the shapes, so it cannot be batched.",
    ),
    Expected(
        ("linspace.tensor_overload", "logspace.tensor_overload"),
        ("jit", "vmap"),
        "Traced or batched bounds need a floating-point or complex `dtype`.",
    ),
    Expected(
        ("as_strided_scatter",),
        ("vjp",),
        "The input's gradient is zero where `src` replaces it. PyTorch's is zero everywhere else, "
        "which disagrees with finite differences.",
        differs=True,
    ),
    Expected(
        ("cholesky_inverse", "scatter_reduce.prod"),
        ("jvp",),
        "PyTorch's tangent disagrees with finite differences.",
        differs=True,
    ),
)

#: Deliberate differences that no check meets.
DIFFERENCES = {
    "`from_numpy`, `as_tensor`, `asarray`": "NumPy data is copied, so a later write to either side "
    "does not reach the other.",
    "`numpy`": "The array is a read-only snapshot.",
    "`empty` and its relatives, `resize_`": "New elements are zeros.",
    "`select_scatter`, `slice_scatter`, `diagonal_scatter`, `as_strided_scatter`": "The result has "
    "the strides of a clone. PyTorch's also keeps the input's gaps and storage offset.",
    "`linspace`, `logspace`": "Bounds that are tensors have derivatives.",
    "`set_`": "It takes a tensor, not a storage, and raises inside a transform.",
    "`gather`, `scatter`": "An index out of range raises `IndexError`, not `RuntimeError`.",
    "`scatter`, `index_put`": "The last of repeated indices wins. PyTorch leaves that open.",
    "`scatter_reduce`": "With `include_self=False`, the gradient of `amax` and `amin` does not count "
    "the excluded element as a tie.",
    "`sort`, `topk`, `unique`": "Results are always sorted, stably, with NaN as the largest value.",
    "Derivatives": "Some slopes are finite where PyTorch's are NaN.",
    "`fft`, `einsum`": "Results are contiguous. PyTorch's may be permuted.",
    "`linalg.eig`, `linalg.eigh`, `linalg.svd`": "A loss that depends on the phase of complex "
    "vectors gets a meaningless gradient. PyTorch detects some such losses and raises.",
    "`linalg.lstsq`": "Every driver uses the SVD.",
    "`linalg.cholesky_ex`": "A failed factor is NaN, not a partial result.",
    "`linalg.lu`, `linalg.svd`": "`pivot=False` and `driver=` raise.",
    "Random operators": "A seed gives other numbers than in PyTorch.",
    "`poisson`": "Above a rate of 1000, samples come from a normal approximation.",
    "`clamp`": "Limits beyond the range of an integer type are ignored. PyTorch raises.",
    "`embedding_bag`": "Where PyTorch contradicts itself, bags behave as `embedding` and a reduction "
    "do: `scale_grad_by_freq` divides by each row's count, a NaN always wins a maximum, and with "
    "`include_last_offset` the last offset ends the last bag.",
    "Convolutions": "With no input channels, the result is the bias. PyTorch's has no channels.",
}

PAGE = """\
# Operators

This page lists the operators and how each compares with eager PyTorch. `make conformance` writes
it; the known differences are data in `tools/conformance.py`.

Of the {total} entries in PyTorch's table of operator samples (OpInfo) that name an operator here,
**{passed} pass every check** (known difference: {known}; other failure: {failed}; not compared:
{unchecked}). The run used {samples} samples an entry and seed {seed}, with PyTorch {torch}
and JAX {jax} on {hardware}.

## Checks

| Check | What must hold |
| --- | --- |
| value | The values, shape and dtype are PyTorch's, and so is any aliasing of the first operand. |
| jit | `jt.jit` gives the same result. |
| inplace | The `op_` form on a view with gaps changes the base as in PyTorch. |
| vmap | The result equals a loop in PyTorch, with the batch on any operands, first or last. |
| vjp, jvp | The derivatives equal PyTorch's, where those are finite. |
| vmap-derivatives | `vmap` of both derivatives equals a loop over them. |
| 32-bit | The value check passes on a float32 sample. |
| errors | PyTorch's samples of invalid calls raise. |

The two examples of a batch differ in their values, order, indices and masks.
The samples are float64, plus one each of int64, bool and complex128. Integers must be equal;
the tolerance is 1e-6 in double precision and 2e-3 below it. Random and uninitialised results are
compared by shape and dtype only, and results that are unique only up to sign or order by the part
that is unique. A check that PyTorch cannot run on a sample is left out.

To check some operators, run `python -m tools.conformance 'linalg.*' cat`.

## Results

A suffix after an operator's name is a variant in PyTorch's table. Operators without samples
there are listed as such; `op_` forms and second names are not listed.

| Namespace | Result | Count | Operators |
| --- | --- | --- | --- |
{results}

## Known differences

| Operators | Checks | Difference |
| --- | --- | --- |
{differences}
"""


def expectation(name, check):
    """Return the entry of `EXPECTED` for one check of an operator, if there is one."""
    return next((e for e in EXPECTED if name in e.operators and check in e.checks), None)


def surprises(outcome):
    """Return the failures of an operator that `EXPECTED` does not cover, by check."""
    found = {}
    for check, message in outcome.raised.items():
        if expectation(outcome.name, check) is None:
            found[check] = message
    for check, message in outcome.wrong.items():
        expected = expectation(outcome.name, check)
        if expected is None or not expected.differs:
            found[check] = message
    return found


def verdict(outcome):
    if surprises(outcome):
        return "fails"
    if outcome.wrong or outcome.raised:
        return "known difference"
    return "passes" if outcome.passed - {"errors"} else "not compared"


def _place(name):
    """Split an operator's name into its namespace and the rest."""
    for namespace in ("nn.functional", "linalg", "fft", "special", "nested", "signal.windows"):
        if name.startswith(f"{namespace}."):
            return f"`jt.{namespace}`", name.removeprefix(f"{namespace}.")
    return "`jt`, `Tensor`", name.removeprefix("Tensor.")


def _without_samples():
    sampled = {op.name for op in opinfo.table().values()}
    names = (name.removeprefix("Tensor.") for name, op in OPERATORS.items() if not op.out_of_place)
    public = {name for name in names if not name.rpartition(".")[2].startswith("_")}
    return sorted(name for name in public - sampled if opinfo.resolve(jt, name))


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def render(outcomes, samples, seed):
    """Return the docs page for the outcomes of a sweep."""
    kinds = ["passes", "known difference", "fails", "not compared", "no samples"]
    cells = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.name):
        namespace, short = _place(outcome.name)
        notes = [f"{check} differs" for check in outcome.wrong]
        notes += [f"{check} raises" for check in outcome.raised if check not in outcome.wrong]
        note = f" ({', '.join(notes)})" if notes else ""
        cells[namespace, kinds.index(verdict(outcome))].append(f"`{short}`{note}")
    for name in _without_samples():
        namespace, short = _place(name)
        cells[namespace, kinds.index("no samples")].append(f"`{short}`")
    results = [
        f"| {namespace} | {kinds[kind]} | {len(names)} | {', '.join(names)} |"
        for (namespace, kind), names in sorted(
            cells.items(), key=lambda c: (c[0][0][1:-1], c[0][1])
        )
    ]
    differences = [
        f"| {_listed(e.operators)} | {', '.join(e.checks)} | {e.reason} |" for e in EXPECTED
    ]
    differences += [f"| {operators} | | {text} |" for operators, text in DIFFERENCES.items()]
    verdicts = [verdict(outcome) for outcome in outcomes]
    passed, known, failed, unchecked = map(verdicts.count, kinds[:4])
    return PAGE.format(
        total=len(outcomes),
        passed=passed,
        known=known,
        failed=failed,
        unchecked=unchecked,
        samples=samples,
        seed=seed,
        torch=torch.__version__.partition("+")[0],
        jax=jax.__version__,
        hardware=f"{jax.devices()[0].device_kind} ({platform.machine()})",
        results="\n".join(results),
        differences="\n".join(differences),
    )


def sweep(names, jobs, **options):
    """Yield the outcome for each name, in order."""
    check = functools.partial(opinfo.check_operator, **options)
    if jobs == 1:
        yield from map(check, names)
        return
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(check, names)


def _default_jobs():
    if jax.default_backend() != "cpu":
        return 1  # each process would claim most of the accelerator's memory
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, with shell wildcards")
    parser.add_argument("--checks", default=",".join(opinfo.CHECKS), help="default: %(default)s")
    parser.add_argument("--samples", type=int, default=4, help="float64 samples for each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="processes; default: one a core, up to 8")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="where to write the table")
    options = parser.parse_args(argv)
    checks = tuple(options.checks.split(","))
    if unknown := set(checks) - set(opinfo.CHECKS):
        parser.error(f"no check is called {', '.join(sorted(unknown))}")
    if options.write and set(checks) != set(opinfo.CHECKS):
        parser.error("--write needs every check, because the page says that they all ran")
    matches = {pattern: fnmatch.filter(opinfo.table(), pattern) for pattern in options.patterns}
    if unmatched := [pattern for pattern, found in matches.items() if not found]:
        parser.error(f"no operator with samples matches {', '.join(unmatched)}")
    names = sorted({name for found in matches.values() for name in found})
    jobs = min(options.jobs or _default_jobs(), len(names))

    outcomes = []
    for outcome in sweep(names, jobs, samples=options.samples, seed=options.seed, checks=checks):
        outcomes.append(outcome)
        for check, message in surprises(outcome).items():
            print(f"{outcome.name} [{check}] {message}", flush=True)
        if len(outcomes) % 50 == 0:
            print(f"... {len(outcomes)} of {len(names)}", file=sys.stderr, flush=True)
    if options.write:
        options.write.parent.mkdir(parents=True, exist_ok=True)
        options.write.write_text(render(outcomes, options.samples, options.seed))
    verdicts = [verdict(outcome) for outcome in outcomes]
    print("; ".join(f"{kind}: {verdicts.count(kind)}" for kind in sorted(set(verdicts))))
    return int("fails" in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
