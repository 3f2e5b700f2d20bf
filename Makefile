PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
KERNEL_SOURCES := $(wildcard srwm_smt/ops/cpu/*.cc srwm_smt/ops/cpu/*.h)

# The newest JAX needs Python 3.12. PYENV_VERSION lets pyenv's shim find it.
NEWEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
NEWEST_VENV ?= .venv-newest
# A version specifier, such as "<=0.12.2". Empty takes the latest release.
NEWEST_JAX ?=
NEWEST := PYTHONPATH=. JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(NEWEST_VENV)/bin/python
PYTEST := -m pytest --numprocesses=2 --dist=worksteal

.PHONY: install quickstart lint test test-slow test-studies check-kernels check-kernels-tpu check-kernels-gpu check-steps

install: $(INSTALLED)

# Built without isolation, so that the kernel matches the jaxlib it will run with.
$(INSTALLED): pyproject.toml requirements.txt setup.py $(KERNEL_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "setuptools>=77" -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[dev,rl]"
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/srwm-smt train --config=smt/needle --workdir=runs/needle

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow and not study"

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m slow

test-studies: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m study

$(NEWEST_VENV)/bin/python:
	$(NEWEST_PYTHON) -m venv $(NEWEST_VENV)

# The lower bound keeps pip from trying every release of JAX where libtpu is missing.
check-kernels-tpu: $(NEWEST_VENV)/bin/python
	$(NEWEST) -m pip install --quiet --upgrade "jax[tpu]$(NEWEST_JAX)" "jax>=0.8.1" absl-py
	$(NEWEST) experiments/compile_kernels.py --platform=tpu

check-kernels-gpu: $(NEWEST_VENV)/bin/python
	$(NEWEST) -m pip install --quiet --upgrade "jax[cuda13-local]$(NEWEST_JAX)" nvidia-cuda-nvcc absl-py
	$(NEWEST) experiments/compile_kernels.py --platform=cuda

# The package is read from the checkout, so its CPU kernel is the one that `make install` built.
check-kernels: $(INSTALLED) check-kernels-tpu check-kernels-gpu
	$(NEWEST) -m pip install --quiet --upgrade -r requirements.txt pytest pytest-xdist
	$(NEWEST) $(PYTEST) tests/ops

check-steps: $(NEWEST_VENV)/bin/python
	$(NEWEST) -m pip install --quiet --upgrade "jax[cuda13-local]$(NEWEST_JAX)" nvidia-cuda-nvcc -r requirements.txt envpool
	$(NEWEST) experiments/compile_steps.py --platform=cuda
	$(NEWEST) -m pip install --quiet "jax[tpu]$(NEWEST_JAX)" "jax>=0.8.1"
	$(NEWEST) experiments/compile_steps.py --platform=tpu
