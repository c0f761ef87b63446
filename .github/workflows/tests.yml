name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # Lint denies warnings, and each release of Rust brings new ones. The engine job tests the newest.
      RUSTUP_TOOLCHAIN: "1.95.0"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt --no-self-update
      - name: Let the Ray tests make a network namespace
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
      - run: make test-long

  engine:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, rust: "1.89" }
          - { runner: ubuntu-24.04-arm, rust: stable }
          - { runner: macos-15, rust: stable }
          - { runner: macos-15-intel, rust: stable }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      RUSTUP_TOOLCHAIN: ${{ matrix.rust }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - run: cargo test --release --package rlrs-core --package rlrs-tape --features rlrs-core/failpoints

  installed:
    strategy:
      fail-fast: false
      matrix:
        # No constraints.txt and no TorchRL here, so these have the oldest and the newest torch and tensordict.
        include:
          - { runner: ubuntu-24.04, python: "3.10", versions: lowest-direct }
          - { runner: ubuntu-24.04, python: "3.13", versions: highest }
          # The newest stable Python, whichever that is.
          - { runner: ubuntu-24.04, python: "3.x", versions: highest }
          - { runner: ubuntu-24.04-arm, python: "3.13", versions: highest }
          - { runner: macos-15, python: "3.13", versions: highest }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - name: Install
        env:
          VERSIONS: ${{ matrix.versions }}
        run: |
          python -m pip install uv
          uv pip install --system --resolution "$VERSIONS" --requirements pyproject.toml --extra plot
          uv pip install --system . hypothesis pytest pytest-timeout scipy
      - run: python .ci/smoke.py
      - name: Run the tests that need no peer
        run: >-
          python -m pytest
          tests/test_adapters.py
          tests/data/replay/test_writing.py
          tests/data/replay/test_round_trip.py
          tests/data/replay/test_processes.py
          tests/objectives/value/test_functional.py
          tests/objectives/value/test_operator.py
          tests/objectives/test_values.py
          tests/objectives/test_encoders.py
          tests/objectives/test_shared_trunks.py
          tests/modules/test_direct.py
          tests/envs/test_fast_paths.py
          tests/collectors/test_checkpoints.py
          tests/capture
