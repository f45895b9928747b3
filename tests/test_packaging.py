import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import support

ROOT = Path(__file__).parent.parent


def test_the_wheel_lists_every_package_under_one_import_name():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = [
        ".".join((name, *marker.parent.relative_to(folder).parts))
        for name in settings["package-dir"]
        for folder in [Path(importlib.import_module(name).__file__).parent]
        for marker in folder.rglob("__init__.py")
    ]
    assert sorted(set(found)) == sorted(settings["packages"])
    assert {name.partition(".")[0] for name in found} == {"jtransforms"}


def test_the_quickstart_trains_and_saves_its_picture(tmp_path, monkeypatch):
    support.require("sklearn"), support.require("matplotlib")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    subprocess.run([sys.executable, ROOT / "notebooks" / "quickstart.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "largest_gradients.png").stat().st_size > 0
