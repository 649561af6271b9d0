# Each target makes its own virtual environment, and makes it again when pyproject.toml changes.
PYTHON ?= python3
# The torch release that the tests run against.
TORCH ?= torch==2.13.0

PYTEST = .venv-dev/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# The tests start many processes, and each would compile the code again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint

demo: .venv/.installed
	.venv/bin/mircaps demo

test: .venv-dev/.installed
	$(PYTEST) -m "not slow"

# Kills and full disks, long random tests, a Ray cluster, training, and real models, which are downloaded.
test-slow: .venv-dev/.installed
	$(PYTEST) -m slow

lint: .venv-dev/.installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-dev/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install --quiet --editable ".[all,dev]" "$(TORCH)"
	touch $@
