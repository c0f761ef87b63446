name: Release

# Started by hand, this builds and tests everything, and publishes nothing.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yml

  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          # PyTorch publishes no recent wheel for Intel Macs.
          - { runner: macos-15-intel, target: x86_64-apple-darwin, install: --no-deps, smoke: --extension-only }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.10
            3.13
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out dist
      - name: Install the one wheel in two Pythons, and smoke-test it
        env:
          INSTALL: ${{ matrix.install }}
          SMOKE: ${{ matrix.smoke }}
        run: |
          for python in python3.10 python3.13; do
            "$python" -m venv --clear "$RUNNER_TEMP/smoke"
            "$RUNNER_TEMP/smoke/bin/pip" install --no-cache-dir ${INSTALL:+"$INSTALL"} "$(echo dist/*.whl)[plot]"
            "$RUNNER_TEMP/smoke/bin/python" .ci/smoke.py ${SMOKE:+"$SMOKE"}
          done
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.target }}
          path: dist
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - run: python -m pip install "$(echo dist/*.tar.gz)[plot]"
      - run: python .ci/smoke.py
      - uses: actions/upload-artifact@v7
        with:
          name: dist-source
          path: dist
          if-no-files-found: error

  check:
    needs: [wheel, sdist]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Check the contents, and that the tag is the version
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
        run: python3 .ci/check_dist.py --tag="$TAG" dist/*

  publish:
    if: github.event_name == 'push'
    needs: [tests, check]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
