name: Benchmarks

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

# What is checked out is the pull request merged into its target, so HEAD^1 is the target without it.
jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make build .venv/all.stamp
      - run: |
          { printf '### CPU\n\n'; make --silent bench-compare BASE=HEAD^1; } | tee cpu.md "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: table-cpu
          path: cpu.md

  gpu:
    # The repository variable GPU_RUNNER is the label of a runner with CUDA and Rust. No fork's code runs there.
    if: vars.GPU_RUNNER != '' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make build .venv/all.stamp
      - name: Fail where the benchmarks would only be skipped
        run: .venv/bin/python -c 'import torch; torch.cuda.init()'
      - run: |
          { printf '### GPU\n\n'; make --silent bench-compare BASE=HEAD^1 ARGS='-k cuda'; } |
            tee gpu.md "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: table-gpu
          path: gpu.md

  # The only job that may write runs none of the pull request's code. A fork's token cannot comment, so
  # its table is in the run's summary alone.
  comment:
    needs: [cpu, gpu]
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-24.04
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: table-*
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        # A failed build leaves no table, and the last commit's must not stand as this one's.
        run: |
          test -f cpu.md || printf '### CPU\n\nThe benchmarks did not run. See the log of the job.\n' > cpu.md
          cat ./*.md | gh pr comment "$NUMBER" --edit-last --create-if-none --body-file -
