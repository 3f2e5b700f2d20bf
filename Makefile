PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
KERNEL_SOURCES := $(wildcard srwm_smt/ops/cpu/*.cc srwm_smt/ops/cpu/*.h)

.PHONY: install quickstart lint test test-slow

install: $(INSTALLED)

# Built without isolation, so that the kernel matches the jaxlib it will run with.
$(INSTALLED): pyproject.toml requirements.txt setup.py $(KERNEL_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "setuptools>=77" -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/srwm-smt train --config=smt/needle --workdir=runs/needle

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m slow
