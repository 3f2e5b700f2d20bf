PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
KERNEL_SOURCES := $(wildcard srwm_smt/ops/cpu/*.cc srwm_smt/ops/cpu/*.h)

# Extras for `install` and `quickstart`, such as cuda or tpu.
EXTRAS ?=
PLAIN := $(VENV)/.plain
INSTALL_INPUTS := pyproject.toml requirements.txt setup.py $(wildcard locks/*) $(KERNEL_SOURCES)
ENVIRONMENTS := tools/environments.py

# The newest JAX needs Python 3.12 or later. PYENV_VERSION lets pyenv's shim find it.
NEWEST_PYTHON ?= PYENV_VERSION=3.13 python3.13
NEWEST_VENV ?= .venv-newest
INSTALL_NEWEST := $(NEWEST_PYTHON) $(ENVIRONMENTS) install $(NEWEST_VENV)
NEWEST := PYTHONPATH=. JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(NEWEST_VENV)/bin/python
PYTEST := -m pytest --numprocesses=2 --dist=worksteal

.PHONY: install quickstart lint test test-learning test-slow test-studies test-all check-compilers
.PHONY: lock check-bounds check-floors check-kernels check-kernels-tpu check-kernels-gpu check-steps

# An environment that is up to date may still lack the extras.
ifneq ($(EXTRAS),)
.PHONY: $(INSTALLED) $(PLAIN)
endif

install: $(INSTALLED)

$(INSTALLED): $(INSTALL_INPUTS)
	$(PYTHON) $(ENVIRONMENTS) install $(VENV) --editable ".[dev,rl$(EXTRAS:%=,%)]"
	touch $@ $(PLAIN)

$(PLAIN): $(INSTALL_INPUTS)
	$(PYTHON) $(ENVIRONMENTS) install $(VENV) --editable ".$(EXTRAS:%=[%])"
	touch $@

quickstart: $(PLAIN)
	$(BIN)/srwm-smt train --config=smt/needle --workdir=runs/needle

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow and not study"

test-learning: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m learning

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m slow

test-studies: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m study

test-all: $(INSTALLED)
	$(BIN)/python $(PYTEST)
	$(MAKE) check-compilers

check-compilers: $(INSTALLED)
	@if $(BIN)/python -m pip index versions libtpu >/dev/null 2>&1; then \
	  $(MAKE) check-kernels-tpu; \
	else echo "NOT CHECKED: the package index offers no libtpu, so the TPU kernels were only lowered." >&2; fi

# Keeps every pin that still fits. UPGRADE=1 takes the newest releases within the bounds.
lock:
	$(PYTHON) $(ENVIRONMENTS) lock $(VENV) $(if $(UPGRADE),--upgrade)

# HOLD="jax==0.12.1" holds a package back, to try the others.
check-bounds:
	$(NEWEST_PYTHON) $(ENVIRONMENTS) check-bounds $(HOLD:%='%')

check-floors:
	$(PYTHON) $(ENVIRONMENTS) check-floors

check-kernels-tpu:
	$(INSTALL_NEWEST) "jax[tpu]" absl-py
	$(NEWEST) tools/compile_kernels.py --platform=tpu

check-kernels-gpu:
	$(INSTALL_NEWEST) "jax[cuda13-local]" nvidia-cuda-nvcc absl-py
	$(NEWEST) tools/compile_kernels.py --platform=cuda

# The package is read from the checkout, so its CPU kernel is the one that `make install` built.
check-kernels: $(INSTALLED) check-kernels-tpu check-kernels-gpu
	$(INSTALL_NEWEST) -r requirements.txt pytest pytest-xdist
	$(NEWEST) $(PYTEST) tests/ops

check-steps:
	$(INSTALL_NEWEST) "jax[cuda13-local]" nvidia-cuda-nvcc -r requirements.txt envpool
	$(NEWEST) tools/compile_steps.py --platform=cuda
	$(INSTALL_NEWEST) "jax[tpu]"
	$(NEWEST) tools/compile_steps.py --platform=tpu
