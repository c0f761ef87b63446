"""The manual's tables of speed are those that the recorded figures give."""

import importlib.util
from pathlib import Path

spec = importlib.util.spec_from_file_location("figures", Path(__file__).parents[1] / "benches" / "figures.py")
figures = importlib.util.module_from_spec(spec)
spec.loader.exec_module(figures)


def test_the_pages_hold_the_recorded_figures():
    pages = figures.pages(figures.load())
    assert {"performance.md", "benchmarks.md"} <= {page.name for page in pages}
    stale = [page.name for page, text in pages.items() if page.read_text() != text]
    assert stale == [], "Run `python benches/figures.py`."


def test_a_partial_run_replaces_only_its_own_rows():
    data = {"Replay": {"old": {"a": 1, "b": 2}, "older": {"c": 3}}, "Losses": {"old": {"d": 4}}}
    figures.merge(data, "Replay", "new", {"a": 5, "c": 6})
    figures.merge(data, "Replay", "new", {"c": 7})
    assert data == {"Replay": {"old": {"b": 2}, "new": {"a": 5, "c": 7}}, "Losses": {"old": {"d": 4}}}


def test_less_time_and_a_higher_rate_both_count_as_faster():
    values, targets = {"rlrs": 2.0, "torchrl": 8.0}, {"torchrl": 4}
    timed = figures.table("Replay", {"x": figures.race(values, targets)})
    rated = figures.table(figures.RUNS, {"x": figures.race(values, targets, rates=True)})
    assert timed.splitlines()[2] == "| x | 2.0 | TorchRL | 8.0 | 4.00× | 4× | met |"
    assert rated.splitlines()[2] == "| x | 2 | TorchRL | 8 | 0.25× | 4× | **missed** |"
