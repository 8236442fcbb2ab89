# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST = "tensorflow==2.16.*" "numpy==1.26.*" "pytest==8.1.*" "pyarrow<22"

.PHONY: demo test lint bench test-oldest test-newest

demo: $(VENV)/.demo
	$(BIN)/python -m pytest tests/demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m pytest -s $(or $(ARGS),tests/benchmarks)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS='$(OLDEST)'

test-newest: PYTHON = python3.13
test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=$(PYTHON)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
