PYTHON ?= python3
VENV ?= .venv
# What to install beside the package; .ci/run names other versions here.
REQUIREMENTS ?= requirements-newest.txt
TESTS ?= tests
# Where the demo keeps the head that it trains, and for how long it trains.
HEAD ?= results/smollm2-mtp
MINUTES ?= 3

BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
CUDA_SOURCES := $(shell find csrc -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

.PHONY: demo demo-head test lint format install

demo: demo-head
	test -f $(HEAD)/config.json || $(BIN)/python examples/train_mtp_head.py --output $(HEAD) --minutes $(MINUTES)
	$(BIN)/python examples/generate.py $(HEAD)

demo-head: install
	$(BIN)/python examples/compile_mtp_head.py $(ARGS)

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(TESTS)

lint: $(VENV)/.linters install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/mypy
	$(BIN)/mypy examples  # apart, since it and benchmarks each have a generate.py
	$(BIN)/lint-imports

format: $(VENV)/.linters
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CUDA_SOURCES)

install: $(VENV)/.installed

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Editable, so only a change to the kernels or the build needs another install.
$(VENV)/.installed: pyproject.toml $(REQUIREMENTS) csrc/CMakeLists.txt $(CUDA_SOURCES) | $(BIN)/uv
	@echo "Installing into $(VENV); the kernels are built if nvcc is found."
	$(INSTALL) --requirement $(REQUIREMENTS) --reinstall-package mtp-ops --editable '.[test]'
	touch $@

$(VENV)/.linters: requirements-lint.txt | $(BIN)/uv
	$(INSTALL) --requirement $<
	touch $@
