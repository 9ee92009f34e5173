PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
RESOLVE := $(BIN)/uv pip compile pyproject.toml --quiet --no-header --no-annotate \
	--extra serve --extra slides --extra tfds

.PHONY: demo test test-versions lint setup constraints gpu-check

demo: setup
	$(BIN)/jbc train

test: setup
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# Runs the tests on the newest and on the lowest versions that pyproject.toml allows.
test-versions: test-highest test-lowest-direct

# The oldest releases of some libraries call functions that their dependencies have since deprecated.
test-lowest-direct: export PYTEST_ADDOPTS = --override-ini filterwarnings=

test-highest test-lowest-direct: test-%: setup
	$(RESOLVE) --python $(BIN)/python --resolution $* > $(VENV)/$*.txt
	$(MAKE) test VENV=$(VENV)/$* CONSTRAINTS=$(VENV)/$*.txt

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins the newest versions, for every supported Python and platform.
constraints: setup
	$(RESOLVE) --extra dev --universal --python-version 3.11 --upgrade -o $(CONSTRAINTS)

# Uses $(PYTHON) directly, since a machine with a GPU may have no network to install from.
gpu-check:
	$(PYTHON) -m tools.gpu.check $(if $(REHEARSE),--rehearse)

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "jbc needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev,serve,slides,tfds]'
	touch $@
