"""Timing and memory, measured the same way for every contestant."""

import ctypes
import gc
import random
import re
import statistics
import time
from pathlib import Path

import jax
import numpy as np

FEWEST_ROUNDS, SECONDS_A_RACE, SECONDS_A_TURN = 5, 12, 0.15


def check(got, want, who):
    """Compare results in the norm, since a ReLU or a pooling tie may flip on rounding."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if ours.shape != theirs.shape or not np.linalg.norm(ours - theirs) <= 5e-3 * np.linalg.norm(
            theirs
        ):
            raise SystemExit(f"{who} gives another result")


def _turn(run, calls):
    times, end = [], time.perf_counter() + SECONDS_A_TURN
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def seconds(runs, calls=1):
    """Return each contestant's median time a call. They take turns, so that noise hits all alike."""
    rounds, end = [], time.perf_counter() + SECONDS_A_RACE
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < end:
        # So that nobody always inherits the same contestant's caches and spinning threads.
        order = random.Random(len(rounds)).sample(list(runs), len(runs))
        rounds.append({who: _turn(runs[who], calls) for who in order})
    return {who: statistics.median(each[who] for each in rounds) for who in runs}


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(run):
    """Return how far one call raises the process's resident memory, or NaN without Linux's counters."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
        run()
        return _status("VmHWM") - before
    except (OSError, AttributeError, TypeError):
        return float("nan")


def figure(number):
    """Show three significant digits, without an exponent."""
    return f"{float(f'{number:.3g}'):.10g}"


def table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def replace_figures(page, name, text):
    """Put text between the two comments in a page that have a name."""
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*(?=\n<!-- end of {name} -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: text, page.read_text()))
