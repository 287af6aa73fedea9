PYTHON ?= python3
VENV ?= .venv
# What to install beside the package, and uv's options for it.
REQUIREMENTS ?= requirements-newest.txt
INSTALL_OPTIONS ?=
TESTS ?= tests
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Where demo-train keeps the head that it trains, and on how many tokens it trains.
HEAD ?= results/$(if $(filter file,$(origin MODEL)),smollm2,$(notdir $(MODEL:/=)))-mtp
TOKENS ?= 100000

BIN := $(VENV)/bin
# Without make's flags, the kernels are built on every core even under `make --jobs`.
INSTALL := MAKEFLAGS= $(BIN)/uv pip install --quiet --python $(BIN)/python
# One thread for each process: with more, the workers' thread pools spin against each other.
PYTEST := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/pytest
WORKERS := --numprocesses auto --maxprocesses 8 --dist worksteal
# The kernels are turned off by a build setting, since uv's cache of wheels ignores the environment.
OLDEST := --no-print-directory VENV=.venv-oldest REQUIREMENTS=requirements-oldest.txt \
  INSTALL_OPTIONS=--config-setting=cmake.define.MTP_OPS_CUDA=OFF
CUDA_SOURCES := $(shell find csrc -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
PYTHON_SOURCES := $(shell find mtp_ops compile_passes -name '*.py')
DIST := build/dist

# Python then keeps the bytecode of what is imported, which is far cheaper than compiling it all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-train demo-head test test-compat test-all test-newest test-oldest \
  test-architectures test-install lint format install

demo: install
	$(BIN)/python examples/generate.py "$(MODEL)" --edit

demo-train: install
	test -f $(HEAD)/config.json || \
	  $(BIN)/mtp-ops train --model "$(MODEL)" --output $(HEAD) --tokens $(TOKENS) --resume
	$(BIN)/python examples/generate.py $(HEAD)

demo-head: install
	$(BIN)/python examples/compile_mtp_head.py $(ARGS)

test: install
	$(PYTEST) $(WORKERS) --quick $(TESTS)

test-compat:
	$(MAKE) $(OLDEST) test WORKERS= TESTS='-m compat tests'

test-all: test-newest test-oldest test-architectures test-install

test-newest: install
	$(PYTEST) $(WORKERS) $(TESTS)

test-oldest:
	$(MAKE) $(OLDEST) .venv-oldest/.speculators
	$(MAKE) $(OLDEST) test-newest

test-architectures: $(DIST)/.built
	$(BIN)/python -m zipfile --extract $(DIST)/*.whl $(DIST)/unpacked
	cd $(DIST)/unpacked && $(abspath $(BIN))/python -S -c \
	  'from _mtp_ops_cuda import architectures as a; assert a == "80-real 90a-real 100", a'

test-install: $(DIST)/.built
	PATH="$(abspath $(BIN)):$$PATH" tests/install.sh $(DIST)/*.tar.gz $(DIST)/*.whl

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
	$(INSTALL) $(INSTALL_OPTIONS) --requirement $(REQUIREMENTS) \
	  --reinstall-package mtp-ops --editable '.[test]'
	$(BIN)/python -c 'import torch._inductor.compile_fx; from mtp_ops import SpeculativeDecoder'
	touch $@

$(VENV)/.linters: requirements-lint.txt | $(BIN)/uv
	$(INSTALL) --requirement $<
	touch $@

# The import is checked here because the test that needs it would only skip.
$(VENV)/.speculators: requirements-speculators.txt $(VENV)/.installed
	$(INSTALL) --requirement $(REQUIREMENTS) --requirement $<
	$(BIN)/python -c 'import speculators.models.eagle3'
	touch $@

# The sdist, and the wheel that pip builds from it with the default settings.
$(DIST)/.built: pyproject.toml csrc/CMakeLists.txt $(CUDA_SOURCES) $(PYTHON_SOURCES) | $(BIN)/uv
	rm -rf $(DIST)
	$(BIN)/uv build --quiet --python $(BIN)/python --sdist --out-dir $(DIST)
	env -u MAKEFLAGS -u MTP_OPS_CUDA -u MTP_OPS_CUDA_ARCHITECTURES \
	  $(BIN)/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir $(DIST) $(DIST)/*.tar.gz
	touch $@
