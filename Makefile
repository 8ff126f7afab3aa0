# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
# Few of the installed modules are ever imported, so they are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: $(VENV)/.examples
	$(BIN)/splitstep run --trainers 2 --servers 2 examples/movielens.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev .venv-tensorflow/.installed .venv-torchrec/.installed
	$(BIN)/python -m benchmarks --write

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[examples]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --no-compile torch==2.13.0
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@

.venv-tensorflow/.installed: benchmarks/tensorflow.txt
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-torchrec/.installed: benchmarks/torchrec.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv-torchrec --requirement $<
	touch $@
