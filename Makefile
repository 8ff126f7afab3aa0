# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
CPP = $(wildcard src/splitstep/_tables/native/*)
BUILD = pyproject.toml CMakeLists.txt $(CPP)
# Few of the installed modules are ever imported, so they are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test long lint docs bench fuzz sanitize aarch64 h100 faults losses newest

demo: $(VENV)/.examples
	$(BIN)/splitstep run --trainers 2 --servers 2 examples/movielens.py

# JAX's compiled programs are kept between runs, so later runs compile little.
QUICK_PYTEST = JAX_COMPILATION_CACHE_DIR=$(VENV)/jax-cache $(BIN)/pytest -n logical --maxprocesses 8
UNOPTIMIZED = --dist worksteal --quick-compiling -m "not (processes or optimized or long)"
quick: lint
	$(QUICK_PYTEST) $(UNOPTIMIZED)
	$(QUICK_PYTEST) -m "optimized and not (processes or long)" \
		$$(grep -rl --include='test_*.py' mark.optimized tests)

test: lint
	$(BIN)/pytest -n 2 $(UNOPTIMIZED)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "(processes or optimized) and not long"

long: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m long

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

# The suite on conda-forge's Python and PyTorch, with the newest JAX. Delete .venv-newest to get newer ones.
CONDA ?= micromamba
NEWEST ?= python=3.14 pytorch-cpu
TESTS ?= -n 2 --dist loadfile --no-loadscope-reorder
newest: .venv-newest/.installed
	.venv-newest/bin/pytest $(TESTS)

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

# Kills and freezes the processes of real jobs, which must end with the bits of undisturbed ones.
ROUNDS ?= 10
faults: $(VENV)/.dev
	$(BIN)/python -m tests.launch.faults --rounds $(ROUNDS)

# The same with --max-replacements, ten times in each job, which must never restart.
losses: $(VENV)/.dev
	$(BIN)/python -m tests.launch.losses --rounds $(ROUNDS)

# Compares the C++ kernels with NumPy on random cases.
FUZZ_SECONDS ?= 60
fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.tables.fuzz $(FUZZ_SECONDS)

# The same, and the row store's tests, under AddressSanitizer and UndefinedBehaviorSanitizer.
SANITIZED = PYTHONPATH=$(CURDIR)/build/sanitized PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"
sanitize: $(VENV)/.dev
	$(INSTALL) --upgrade --no-deps --target build/sanitized --config-settings cmake.define.SPLITSTEP_SANITIZE=ON .
	$(SANITIZED) $(BIN)/python -m tests.tables.fuzz $(FUZZ_SECONDS)
	$(SANITIZED) $(BIN)/pytest --capture=sys tests/tables

# Cross-compiles the module into build/aarch64, with Debian's cmake and g++-aarch64-linux-gnu.
aarch64: $(VENV)/.dev
	cmake -S . -B build/aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_BUILD_TYPE=Release \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python -DSPLITSTEP_WERROR=ON
	cmake --build build/aarch64 --parallel 2

# Compiles a Trainer's programs for H100s, on a host that needs none.
h100: $(VENV)/.dev .venv-cuda/.installed
	PYTHONPATH=.venv-cuda $(BIN)/python -m tests.spmd.compile_for_h100 .venv-cuda/nvidia/cu13

bench: $(VENV)/.dev .venv-tensorflow/.installed .venv-torchrec/.installed
	$(BIN)/python -m benchmarks --write

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: $(BUILD) | $(BIN)/python
	$(INSTALL) --editable '.[examples]'
	touch $@

$(VENV)/.dev: $(BUILD) | $(BIN)/python
	$(INSTALL) --no-compile torch==2.13.0
	$(INSTALL) --no-compile --config-settings cmake.define.SPLITSTEP_WERROR=ON --editable '.[dev]'
	touch $@

.venv-newest/bin/python:
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv-newest --override-channels --channel conda-forge pip $(NEWEST)

.venv-newest/.installed: $(BUILD) | .venv-newest/bin/python
	.venv-newest/bin/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

.venv-tensorflow/.installed: benchmarks/tensorflow.txt
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-torchrec/.installed: benchmarks/torchrec.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv-torchrec --requirement $<
	touch $@

.venv-cuda/.installed: tests/spmd/cuda.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv-cuda --requirement $<
	touch $@
