"""Races jtransforms against JAX, PyTorch and torch.compile, after checking every result.

python -m benchmarks [PROGRAM ...] [--only jtransforms,JAX] [--write docs/performance.md]
"""

import argparse
import inspect
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import matplotlib.pyplot as plt
import torch

import jtransforms as jt
from benchmarks import contestants, ragged
from benchmarks.measure import check, figure, peak_megabytes, replace_figures, seconds, table
from benchmarks.programs import PROGRAMS

OURS = "jtransforms"
RAGGED = {"ragged_block": False, "ragged_gradient": True}
SEQUENCES = 60
#: torch.compile fails on `laplacian_pinn`, and is left out of the other long graphs to save time.
UNCOMPILED = ("laplacian_pinn", "maml_sine", "heat_stencil")


@dataclass
class Race:
    """Each contestant's figures at one size."""

    time: dict
    first_call: dict
    memory: dict


def race(name, names, shrink=1):
    """Run one program with its batch divided by `shrink`."""
    if name in RAGGED:
        table, arguments = ragged.CONTESTANTS, (*ragged.data(SEQUENCES // shrink), RAGGED[name])
    else:
        batch = list(inspect.signature(PROGRAMS[name]).parameters.values())[1]
        table, arguments = contestants.CONTESTANTS, (name, {batch.name: batch.default // shrink})
    jax.clear_caches()
    want, runs, first = table["PyTorch"](*arguments)(), {}, {}
    for who in filter(table.__contains__, names):
        runs[who] = table[who](*arguments)
        start = time.perf_counter()
        got = runs[who]()
        first[who] = time.perf_counter() - start
        check(got, want, f"{name}: {who}")
    return Race(seconds(runs), first, {who: peak_megabytes(run) for who, run in runs.items()})


def import_seconds(module):
    script = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    cached = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", script]
    return min(float(subprocess.check_output(command, env=cached)) for _ in range(3))


def overheads():
    """Return our time and JAX's for work too small for XLA to matter."""
    arrays = [jnp.ones((4, 4)) + i for i in range(20)]
    tensors = [jt.tensor(array) for array in arrays]
    (a, b), (x, y) = arrays[:2], tensors[:2]
    total = lambda *terms: sum(terms[1:], terms[0])
    ours, theirs = jt.jit(total), jax.jit(total)
    plain = lambda function: function
    small = {
        "`x + y`": (lambda: x + y, lambda: a + b),
        "`x * 2.0`": (lambda: x * 2.0, lambda: a * 2.0),
        "`x.sin()`": (lambda: x.sin(), lambda: jnp.sin(a)),
        "`x @ y`": (lambda: x @ y, lambda: a @ b),
        "a compiled function of 20 tensors": (lambda: ours(*tensors), lambda: theirs(*arrays)),
    }
    found = {}
    for name, runs in small.items():
        check(runs[0](), runs[1](), name)
        found[name] = list(seconds(dict(enumerate(runs)), calls=200).values())
    runs = [on("maml_sine", {}, plain) for on in (contestants.on_jtransforms, contestants.on_jax)]
    check(runs[0](), runs[1](), "maml_sine without jit")
    found["`maml_sine` without jit"] = list(seconds(dict(enumerate(runs))).values())
    found["import"] = [import_seconds(OURS), import_seconds("jax")]
    return found


def report(names, races, tenths, small):
    def by_contestant(cell, who=names):
        rows = [[f"`{p}`", *(cell(p, w) if w in races[p].time else "" for w in who)] for p in races]
        return table(["Program", *who], rows)

    def relative(program, who):
        times = races[program].time
        return figure(times[who] * 1e3) + (
            "" if who == OURS else f" ({figure(times[who] / times[OURS])}x)"
        )

    def growth(program, who):
        full, tenth = races[program], tenths[program]
        memory = f"{full.memory[who] / tenth.memory[who]:.1f}x" if tenth.memory[who] >= 1 else "-"
        return f"{full.time[who] / tenth.time[who]:.1f}x, {memory}"

    device = jax.devices()[0]
    rows = [
        [name, figure(a * 1e6), figure(b * 1e6), f"{a / b:.2f}"] for name, (a, b) in small.items()
    ]
    sections = [
        f"Measured on {os.cpu_count()} {platform.machine()} cores, with JAX {jax.__version__} "
        f"(jaxlib {jaxlib.__version__}) on {device.device_kind} and PyTorch {torch.__version__} on cpu.",
        "Milliseconds a call, and that time as a multiple of ours:",
        by_contestant(relative),
        "Seconds for the first call, with tracing and compiling:",
        by_contestant(lambda p, w: f"{races[p].first_call[w]:.2f}"),
        "Megabytes by which one call raises peak resident memory:",
        by_contestant(lambda p, w: f"{races[p].memory[w]:.0f}"),
        "Growth of time and of memory from a tenth of the batch (no ratio below 1 MB):",
        by_contestant(growth, [who for who in names if who != "torch.compile"]),
        "Overheads, in microseconds:",
        table(["Work", OURS, "JAX", "Ratio"], rows),
    ]
    return "\n\n".join(sections)


def draw(names, races, path):
    chart, axis = plt.subplots(figsize=(8, 0.55 * len(races) + 1), layout="constrained")
    others = [who for who in names if who != OURS]
    height = 0.8 / len(others)
    for k, who in enumerate(others):
        ratios = {
            i: r.time[who] / r.time[OURS] for i, r in enumerate(races.values()) if who in r.time
        }
        places = [i - 0.4 + (k + 0.5) * height for i in ratios]
        bars = axis.barh(
            places, [ratio - 1 for ratio in ratios.values()], height, left=1, label=who
        )
        axis.bar_label(
            bars, [f"{float(f'{r:.2g}'):g}" for r in ratios.values()], padding=2, fontsize=7
        )
    axis.axvline(1, color="black", linewidth=0.8)
    axis.set(
        xscale="log", xlabel="time relative to jtransforms (to the right, jtransforms is faster)"
    )
    axis.set_xlim(axis.get_xlim()[0] / 1.5, axis.get_xlim()[1] * 1.5)
    axis.set_yticks(range(len(races)), races)
    axis.invert_yaxis()
    axis.legend()
    chart.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=[*PROGRAMS, *RAGGED])
    parser.add_argument("--only", default=",".join(contestants.CONTESTANTS))
    parser.add_argument("--write", type=Path, help="a page whose figures, and chart, to replace")
    options = parser.parse_args()
    names = list(dict.fromkeys([OURS, *options.only.split(",")]))
    small, races, tenths = overheads(), {}, {}
    for program in options.programs:
        others = [who for who in names if who != "torch.compile"]
        races[program] = race(program, others if program in UNCOMPILED else names)
        tenths[program] = race(program, others, shrink=10)
        print(f"finished {program}", file=sys.stderr, flush=True)
    print(text := report(names, races, tenths, small))
    if options.write:
        replace_figures(options.write, "figures", text)
        draw(names, races, options.write.with_suffix(".png"))


if __name__ == "__main__":
    main()
