# Every target sets up what it needs in .venv, and a second run reinstalls nothing.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt
EXTENSION := python/rlrs/_core.abi3.so
RUST := Cargo.toml $(shell find rust/core/src rust/python/src -name '*.rs') $(wildcard rust/*/Cargo.toml)
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: build demo test lint bench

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

test: build $(VENV)/all.stamp
	cargo test --release --package rlrs-core
	$(BIN)/pytest --numprocesses 2

lint: $(VENV)/all.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings

bench: build $(VENV)/all.stamp
	cargo bench --package rlrs-core
	$(BIN)/pytest benches --timeout 0 --benchmark-quiet
