"""Runs the Python examples of the README and of each page under docs/."""

import re
from pathlib import Path

import pytest

from support import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_in_order(page):
    text = page.read_text(encoding="utf-8")
    for package in re.findall(r"^import (torch|equinox|flax|optax)\b", text, re.MULTILINE):
        require(package)
    namespace = {"__name__": page.stem}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        # The padding makes a traceback name the page's own line.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), namespace)
