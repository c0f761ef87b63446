"""The ``race`` fixture: time rlrs beside its peers, interleaved, and print one table of ratios."""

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

    A label is the same in every run, but for a closing remark in brackets.
    """

    def add(label, seconds, targets=None):
        _lines.append((label, seconds, targets or {}))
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


def pytest_sessionfinish(session):
    if path := session.config.getoption("--reported-json"):
        path.write_text(json.dumps(_reported))


def pytest_terminal_summary(terminalreporter):
    if not _lines:
        return
    write = terminalreporter.write_line
    write("")
    write("| operation | rlrs, µs | peer | peer, µs | ratio | target | |")
    write("| --- | ---: | --- | ---: | ---: | ---: | --- |")
    for label, seconds, targets in _lines:
        ours = seconds["rlrs"]
        peers = {name: value for name, value in seconds.items() if name != "rlrs"}
        if not peers:
            write(f"| {label} | {ours * 1e6:,.1f} | | | | | |")
        for name, theirs in peers.items():
            ratio, target = theirs / ours, targets.get(name)
            goal = "|" if target is None else f"{target:.3g}× | {'met' if ratio >= target else '**missed**'}"
            write(f"| {label} | {ours * 1e6:,.1f} | {name} | {theirs * 1e6:,.1f} | {ratio:.2f}× | {goal} |")
