# Every target sets up what it needs in .venv, and a second run reinstalls nothing.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt
EXTENSION := python/rlrs/_core.abi3.so
RUST := Cargo.toml $(shell find rust/core/src rust/python/src rust/tape/src -name '*.rs') $(wildcard rust/*/Cargo.toml)
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: test-long test-python test-rust lint-python lint-rust
.PHONY: build demo test lint docs bench bench-compare bench-runs learn reproduce learn-recurrent learn-agents stress fuzz gpu-bundle gpu-check

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/base.stamp: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --extra plot maturin
	maturin develop --release --uv
	touch $@ $(EXTENSION)

$(VENV)/all.stamp: $(VENV)/base.stamp
	$(INSTALL) --requirements pyproject.toml --all-extras
	touch $@

$(EXTENSION): $(RUST) | $(VENV)/base.stamp
	maturin develop --release --skip-install
	touch $@

build: $(EXTENSION)

demo: build
	$(BIN)/rlrs train dqn CartPole-v1 --actors 2

# With --jobs, the Rust halves run beside the installs and the Python halves.
test: test-rust test-python

lint: lint-python lint-rust

test-rust:
	cargo test --quiet --package rlrs-core --package rlrs-tape --features rlrs-core/failpoints

# Under PYTHONDONTWRITEBYTECODE, each process that the tests start would compile the package again.
# A third worker has the core of one that waits for its children, and torch's idle threads must not spin there.
test-python: export OMP_WAIT_POLICY := passive
test-python: build $(VENV)/all.stamp
	$(BIN)/python -m compileall -q python/rlrs
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not long"
	$(BIN)/pytest tests/devices --numprocesses 2 --dist worksteal

test-long: build $(VENV)/all.stamp
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

lint-python: $(VENV)/all.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache

# PyO3's build asks the environment's Python.
lint-rust: | $(BIN)/uv
	cargo fmt --all --check
	cargo clippy --quiet --workspace --all-targets --features rlrs-core/failpoints -- -D warnings

# Material's theme would print a notice about a later MkDocs than this one.
docs: $(VENV)/all.stamp
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: build $(VENV)/all.stamp
	cargo bench --package rlrs-core
	$(BIN)/pytest benches --timeout 0 --benchmark-quiet $(ARGS)

bench-compare: build $(VENV)/all.stamp
	@$(BIN)/python benches/compare.py "$(or $(BASE),HEAD)" $(ARGS)

bench-runs: build $(VENV)/all.stamp
	@$(BIN)/python benches/whole_runs.py $(ARGS)

learn: build
	$(BIN)/python benches/learn.py $(ARGS)

reproduce: build $(VENV)/all.stamp
	$(BIN)/python benches/reproduce.py $(ARGS)

learn-recurrent: build
	$(BIN)/python examples/recurrent.py $(ARGS)

learn-agents: build $(VENV)/all.stamp
	$(BIN)/python examples/mappo.py $(ARGS)

# All that gpu-check installs, for a machine with this Python and these packages, and no network.
GPU_PYTHON ?= 3.12
GPU_HAS := torch numpy pytest
GPU_NEEDS := torchrl==0.15.0 hypothesis pytest-benchmark pytest-timeout
gpu-bundle: $(VENV)/base.stamp
	rm -rf dist/gpu && mkdir -p dist/gpu
	maturin build --release --out dist/gpu
	printf '%s\n' $(GPU_HAS) > dist/gpu/has.txt
	printf '%s\n' $(GPU_NEEDS) | $(BIN)/uv pip compile --quiet - pyproject.toml --excludes dist/gpu/has.txt \
		--python-version $(GPU_PYTHON) --no-header --output-file dist/gpu/needs.txt
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		--requirement dist/gpu/needs.txt --dest dist/gpu
	du -sh dist/gpu

gpu-check:
	$(PYTHON) benches/gpu_check.py $(ARGS)

# RLRS_STRESS_SCALE=0.05 makes a twentieth of the kills and stops.
stress: build $(VENV)/all.stamp
	$(BIN)/pytest tests/stress/campaigns.py --timeout 1800 $(ARGS)

$(BIN)/cargo-fuzz: | $(BIN)/uv
	cargo install --quiet --debug --locked --root $(VENV) cargo-fuzz

# Without a sanitizer, cargo-fuzz runs on stable Rust.
FUZZ_SECONDS ?= 60
fuzz: $(BIN)/cargo-fuzz
	for target in words description row packed tape; do \
		cargo fuzz run --fuzz-dir rust/fuzz --sanitizer none --debug-assertions $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=20 -malloc_limit_mb=1024 || exit 1; \
	done
