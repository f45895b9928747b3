"""Executes the notebooks, and fails if one raises. The files are left as they are, without outputs.

usage: python -m tools.notebooks [NOTEBOOK...]
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

FOLDER = Path(__file__).parent.parent / "notebooks"


def runs(path: Path) -> bool:
    """Execute one notebook in a new kernel, and report how it went."""
    notebook, started = nbformat.read(path, as_version=4), time.perf_counter()
    client = NotebookClient(notebook, timeout=900, resources={"metadata": {"path": path.parent}})
    try:
        client.execute()
    except CellExecutionError as error:
        print(f"{path.name} failed\n{error}", file=sys.stderr)
        return False
    print(f"{path.name} ran in {time.perf_counter() - started:.0f} s", flush=True)
    return True


if __name__ == "__main__":
    # Two at a time, the longest first: much of a notebook's time is compiling, on one core.
    paths = map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"), reverse=True))
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(runs, paths))
    sys.exit(0 if results and all(results) else 1)
