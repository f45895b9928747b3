# Each target makes the virtual environment that it needs, in .venv-<extra>.
PYTHON ?= python3
# With a GPU in the machine, JAX is installed with CUDA, and then uses it.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)

.PHONY: install demo test test-all lint stubs conformance numerics sizes notebooks bench
.PRECIOUS: .venv-%/.ready .venv-tests/.with-%

.venv-%/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable '.[$*$(CUDA)]'
	touch $@

# The tests' environment, with one more extra.
.venv-tests/.with-%: .venv-tests/.ready
	.venv-tests/bin/pip install --quiet --editable '.[$*]'
	touch $@

install: .venv-tests/.with-lint .venv-tests/.with-notebooks

demo: .venv-demo/.ready
	.venv-demo/bin/python notebooks/quickstart.py

test: .venv-tests/.ready
	.venv-tests/bin/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-all: .venv-tests/.ready
	.venv-tests/bin/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder --all

conformance: .venv-tests/.ready
	.venv-tests/bin/python -m tools.conformance --write docs/operators.md

numerics: .venv-tests/.ready
	.venv-tests/bin/python -m tools.numerics

sizes: .venv-tests/.ready
	.venv-tests/bin/python -m tools.sizes

notebooks: .venv-tests/.with-notebooks
	.venv-tests/bin/python -m tools.notebooks $(NOTEBOOKS)

bench: .venv-tests/.with-bench
	.venv-tests/bin/python -m benchmarks.models --write docs/performance.md
	.venv-tests/bin/python -m benchmarks --write docs/performance.md
	.venv-tests/bin/python -m benchmarks.dynamic --write docs/performance.md

lint: .venv-tests/.with-lint
	.venv-tests/bin/ruff check .
	.venv-tests/bin/ruff format --check .
	.venv-tests/bin/lint-imports --no-cache
	.venv-tests/bin/mypy --strict

stubs: .venv-tests/.with-lint
	.venv-tests/bin/python -m tools.stubs
	.venv-tests/bin/python -m tools.reference
