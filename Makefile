# Every target sets up what it needs, in $(VENV). Example: make test ARGS="-k priority"
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
ARGS ?=

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
UNHURRIED := --numprocesses auto --quiet --timeout 0 -o faulthandler_timeout=0
# Workers that the launcher starts as `python` must be this environment's.
export PATH := $(BIN):$(PATH)
# Tests start hundreds of servers, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow test-gpu test-oldest test-newest scripts fuzz soak demo lint bench bench-quick install clean

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal --durations 15 $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow $(ARGS)

# With the torch that $(PYTHON) already has. One GPU is enough, and without one it runs on the CPU.
test-gpu:
	$(PYTHON) .ci/gpu $(ARGS)

# Each in an environment of its own, which micromamba makes.
test-oldest test-newest:
	.ci/other-torch $(@:test-%=%) $(ARGS)

# Random training scripts, each under kvstore and under DDP or a plain model of its rule. `make test` runs the first few.
scripts: $(INSTALLED)
	SCRIPT_SEEDS=$(or $(SEEDS),2000) $(BIN)/python -m pytest --quiet tests/*/test_random_scripts.py $(ARGS)

# Both start from seed 0, so a failure replays. `make test` runs the first few hundred.
fuzz: $(INSTALLED)
	FUZZ_SEEDS=$(or $(SEEDS),20000) $(BIN)/python -m pytest $(UNHURRIED) tests/fuzz $(ARGS)

soak: $(INSTALLED)
	SIMULATOR_SEEDS=$(or $(SEEDS),20000) $(BIN)/python -m pytest $(UNHURRIED) tests/core/test_simulated*.py $(ARGS)

demo: $(INSTALLED)
	$(BIN)/kvserver launch --workers 2 --servers 2 -- python examples/digits.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: $(INSTALLED)
	$(BIN)/python -m benchmarks --quick $(ARGS)

install: $(INSTALLED)

# Compiling all of torch would take a minute, and little of it is ever imported.
$(INSTALLED): setup.cfg pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS) --editable ".[dev]"
# Without torchvision, which the test of timm does not need, and which does not load beside every build of torch.
	$(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS) --no-deps timm
	touch $@

# The environment stays, since it takes minutes to rebuild.
clean:
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find benchmarks client examples kvserver tests -name '.venv*' -prune -o -name __pycache__ -prune -exec rm -rf {} +
