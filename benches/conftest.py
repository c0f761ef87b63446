"""The ``race`` fixture: time rlrs beside its peers, interleaved, and print tables of ratios."""

import gc
import json
import statistics
import time
from pathlib import Path

import pytest
import torch

ROUNDS = 15
ROUND_SECONDS = 0.02

_lines = []
# The seconds of rlrs in the lines that pytest-benchmark does not time, by name.
_reported = {}


def _seconds_per_call(call, calls):
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _medians(contestants, rounds, before=None):
    calls = {}
    for name, call in contestants.items():
        call()
        calls[name] = max(1, int(ROUND_SECONDS / _seconds_per_call(call, 2)))
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            if before is not None:
                before(name)
            gc.collect(0)
            times[name].append(_seconds_per_call(call, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


@pytest.fixture(autouse=True)
def _one_thread():
    # Before every benchmark, because TorchRL sets the number again when it closes its workers.
    torch.set_num_threads(1)


@pytest.fixture
def report(request):
    """``report(label, seconds, targets)`` adds a line measured by other means; see ``race``.

    A label is the same in every run, and no other line has it.
    """

    def add(label, seconds, targets=None):
        _lines.append((request.path, label, seconds, targets or {}))
        if "benchmark" not in request.fixturenames:
            _reported[f"{request.node.nodeid}: {label.partition(' (')[0]}"] = seconds["rlrs"]

    return add


@pytest.fixture
def race(benchmark, report, request):
    """``race(label, {"rlrs": call, peer: call}, targets={peer: ratio}, per=1, before=None)``.

    A ratio is the peer's median time over that of rlrs. ``per`` divides the times, for a call that does
    many steps. ``before(name)`` precedes each turn, off the clock. With ``--benchmark-disable`` every
    contestant runs once and nothing is timed; with ``--no-peers`` only rlrs runs.
    """

    def run(label, contestants, targets=None, per=1, rounds=ROUNDS, before=None):
        if request.config.getoption("--no-peers"):
            contestants = {"rlrs": contestants["rlrs"]}
        if benchmark.disabled:
            benchmark(contestants.pop("rlrs"))
            for call in contestants.values():
                call()
            return None
        seconds = _medians(contestants, rounds, before)
        assert torch.get_num_threads() == 1
        iterations = max(1, int(ROUND_SECONDS / 4 / seconds["rlrs"]))
        benchmark.pedantic(contestants["rlrs"], rounds=rounds, iterations=iterations)
        report(label, {name: value / per for name, value in seconds.items()}, targets)
        return seconds

    return run


def pytest_addoption(parser):
    parser.addoption("--no-peers", action="store_true", help="time rlrs alone")
    parser.addoption("--reported-json", type=Path, help="save the times that --benchmark-json leaves out")
    parser.addoption("--record", action="store_true", help="store the times, and write the manual's tables")


def pytest_configure(config):
    if config.getoption("--record") and any(map(config.getoption, ("--no-peers", "--benchmark-disable"))):
        raise pytest.UsageError(
            "--record needs every contestant timed. Drop --no-peers and --benchmark-disable."
        )


def pytest_sessionfinish(session):
    if path := session.config.getoption("--reported-json"):
        path.write_text(json.dumps(_reported))


def pytest_terminal_summary(terminalreporter, config):
    # compare.py, which asks for that file, makes a table of its own.
    if not _lines or config.getoption("--reported-json"):
        return
    import figures

    sections = {}
    for file, label, seconds, targets in _lines:
        row = figures.race({name: value * 1e6 for name, value in seconds.items()}, targets)
        sections.setdefault(figures.section_of(file), {})[label] = row
    for section, rows in sections.items():
        terminalreporter.write_line(f"\n{figures.table(section, rows)}")
    if config.getoption("--record"):
        figures.record(sections)
