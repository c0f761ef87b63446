"""``rlrs plot``, on folders that are written here, and its statistics beside SciPy's."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from rlrs.cli import _curves, _metrics, _plot, main
from tests.cli.commands import one_line, quick


def write(name, rows, finished=True, header="frames,return", **settings):
    (folder := Path("runs", name)).mkdir(parents=True)
    settings = {"algorithm": "ppo", "env": "Toy-v0", "seed": 0, "frames": 40, "target": None} | settings
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "metrics.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    if finished:
        (folder / "result.json").write_text("{}")
    return folder


def groups(x="frames", y="return"):
    return _curves.groups_of(_metrics.read(_metrics.find([Path("runs")]), x, y)[0])[0]


@pytest.fixture
def table(capsys, monkeypatch):
    """The command's experiments, as a machine without Matplotlib prints them."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    def run(*words):
        capsys.readouterr()
        assert main(["plot", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["experiments"]

    return run


@pytest.mark.parametrize("runs", [2, 3, 4, 7, 20])
@pytest.mark.parametrize(("statistic", "cut"), [("mean", 0), ("iqm", 0.25)])
def test_the_statistics_are_scipys(statistic, cut, runs):
    def theirs(values, axis=0):
        return stats.trim_mean(values, cut, axis)

    values = np.random.default_rng(runs).exponential(size=(runs, 2))
    center, low, high = figures = _curves.estimate(values, statistic)
    np.testing.assert_allclose(center, theirs(values))
    np.testing.assert_array_equal(figures, _curves.estimate(values, statistic))
    resampled = stats.bootstrap([values], theirs, n_resamples=20_000, method="percentile", random_state=1)
    # Each end is SciPy's 2.5th percentile, as nearly as two sets of draws can agree.
    for end, share in ((low, 2.5), (high, 97.5)):
        least, most = np.percentile(resampled.bootstrap_distribution, [share - 0.8, share + 0.8], axis=-1)
        assert ((least - 1e-9 <= end) & (end <= most + 1e-9)).all()


def test_seeds_form_one_experiment_whose_last_figures_count(table):
    write("a", [(20, 99), (40, 1)], seed=1, lr=0.1)
    write("deep/b", [(20, 99), (40, 3)], seed=2, lr=0.1, logger="wandb")
    write("c", [(40, 5)], seed=3, lr=0.2)
    write("d", [(40, 6)], algorithm="dqn", lr=0.3, capacity=9)
    write("e", [(40, 7)], env="Zoo-v0", lr=0.4)
    Path("runs/notes.txt").touch()
    found = table(*map(str, Path("runs").iterdir()), "runs/a/metrics.csv")
    assert [(each["label"], each["value"], each["low"], each["high"]) for each in found] == [
        ("dqn", 6, None, None),
        ("ppo lr=0.1", 2, 1, 3),
        ("ppo lr=0.2", 5, None, None),
        ("ppo", 7, None, None),
    ]
    assert found == table("runs")
    assert [each["value"] for each in table("runs", "--ignore", "LR")] == [6, 3, 7]


def test_of_many_differences_a_label_has_enough_to_tell_experiments_apart():
    for index, (most, last) in enumerate([(0, 0), (1, 0), (1, 1)]):
        write(str(index), [(40, 1)], **dict.fromkeys("abcdef", most), z=last)
    labels = [group.label for group in groups()]
    assert len(set(labels)) == 3
    assert labels[-1] == "ppo a=1 b=1 c=1 d=1 z=1 and 2 more"


def test_a_seed_that_was_run_twice_counts_once(capsys, table):
    write("a", [(40, 1)])
    write("b", [(20, 5)], finished=False)
    assert [run["folder"] for run in table("runs")[0]["runs"]] == ["runs/a"]
    main(["plot", "runs"])
    assert "'runs/b' is left out" in capsys.readouterr().err


def test_a_curve_spans_what_all_its_runs_have_reached(capsys, table):
    write("a", [(10, 10), (20, 20), (30, 30), (40, 40)], seed=1, target=99)
    write("b", [(15, 0), (25, 10)], finished=False, seed=2, target=99)
    x, (center, _, _) = groups()[0].curve("mean")
    assert (x.tolist(), center.tolist()) == ([15, 20, 25], [7.5, 12.5, 17.5])
    main(["plot", "runs"])
    assert "| 2, 1 unfinished | 25 to 40 | 25 " in capsys.readouterr().out


def test_a_run_that_stopped_at_its_target_keeps_its_last_value():
    write("a", [(10, 0), (20, 0), (30, 2), (40, 4)], seed=1, target=10)
    write("b", [(10, 2), (20, 10)], seed=2, target=10)
    assert groups()[0].curve("mean")[1][0].tolist() == [1, 5, 6, 7]
    pytest.importorskip("matplotlib")
    lines = _plot.draw(groups(), "frames", "return", "mean").axes[0].lines
    assert {line.get_linestyle(): list(line.get_xdata()) for line in lines} == {
        "-": [10, 20],
        "--": [20, 30, 40],
    }


def test_any_column_is_drawn_over_seconds_without_its_empty_cells(table):
    write("a", [(10, 1.5, 3), (20, 2.5, ""), (30, 4, 5), (40, 6, "")], header="frames,seconds,info/Won")
    x, (center, _, _) = groups("seconds", "info/Won")[0].curve("mean")
    assert (x.tolist(), center.tolist()) == ([1.5, 4], [3, 5])
    assert table("runs", "--x", "Seconds", "--y", "info/won")[0]["runs"][0]["frames"] == 30


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_a_value_that_is_not_finite_is_not_trimmed_away(bad, table):
    for seed, last in enumerate([1, 2, 3, bad]):
        write(str(seed), [(20, 1), (40, last)], seed=seed)
    assert table("runs", "--statistic", "IQM")[0]["value"] is None
    np.testing.assert_array_equal(groups()[0].curve("iqm")[1][0], [1, np.nan])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffframes,return\r\n1000,1.5\r\n2000,-2.25\r\n",
        "sep=;\nframes;return\n1000;1,5\n2000;-2,25\n;\n",
        'My run\n\n"Return"\t" Frames"\n−2.25\t2.00E+03\n1.5\t1000.0\n',
        "frames,return,,\r1000,1.5,,\r\r2000,-2.25,,\r",
    ],
)
def test_metrics_read_the_same_after_a_spreadsheet(text):
    Path("metrics.csv").write_bytes(text.encode())
    assert _metrics.Metrics(Path("metrics.csv")).columns("frames", "return").tolist() == [
        [1000, 2000],
        [1.5, -2.25],
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metrics.csv", "", "no column 'frames'"),
        ("metrics.csv", "frames,return\n10,1,5", "Line 2"),
        ("metrics.csv", "frames,return\n10,1\n10,2", "Line 3"),
        ("metrics.csv", "frames,return\n10,n/a", "'n/a' as return"),
        ("metrics.csv", "frames;return\n1.000;5", "'1.000' as frames"),
        ("metrics.csv", "frames;return\n10;1,234", "'1,234' as return"),
        ("metrics.csv", "frames;return\n10;1,5\n20;1.234", "'1.234' as return"),
        ("metrics.csv", "frames,loss\n10,1", "The columns are 'frames', 'loss'"),
        ("settings.json", "{", "damaged"),
        ("settings.json", "[]", "names no algorithm"),
    ],
)
def test_a_damaged_or_ambiguous_file_gets_one_line(name, text, cause, capsys):
    (write("a", [(40, 1)]) / name).write_text(text)
    assert cause in one_line(["plot", "runs"], 2, capsys)


def test_what_is_no_run_gets_one_line(capsys):
    write("a", [(40, 1)])
    os.mkdir("empty")
    for words in (["runs", "empty"], ["runs", "absent"], ["runs/a/result.json"]):
        assert f"{words[-1]!r} is not a run" in one_line(["plot", *words], 2, capsys)
    assert "'colour'" in one_line(["plot", "runs", "--ignore", "colour"], 2, capsys)


def test_a_picture_that_is_asked_for_needs_matplotlib(capsys, table):
    write("a", [(40, 1)])
    assert "rlrs[plot]" in one_line(["plot", "runs", "--output", "a.png"], 2, capsys)


def test_labels_stay_text(capsys):
    matplotlib = pytest.importorskip("matplotlib")
    write("a", [(40, 1)], header="frames,$\\no$", algorithm="_$\\own$|\x1b", env="$\\odd$")
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        assert main(["plot", "runs", "--y", "$\\no$", "--output", "new/a.svg"]) == 0
    assert all(
        text in Path("new/a.svg").read_text() for text in ("$\\no$", "_$\\own$|\\x1b (1 seed)", "$\\odd$")
    )
    assert "_$\\own$\\|\\x1b" in capsys.readouterr().out
    assert "--output" in one_line(["plot", "runs", "--y", "frames", "--output", "curves"], 2, capsys)


@pytest.mark.usefixtures("_no_curve")
def test_a_real_run_is_read_without_torch():
    assert main(quick("ppo", frames=32, eval_steps=3, epochs=1)) == 0
    program = "import sys; sys.modules.update(torch=None, matplotlib=None); import rlrs.cli; rlrs.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "plot", "run", "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["experiments"][0]["value"] == 3


def test_the_return_at_the_end_is_that_of_the_last_hundred_episodes_or_more():
    final_return = runpy.run_path(Path(__file__).parents[2] / "benches" / "reproduce.py")["final_return"]
    rows = [(10, 999, 50), (20, 1, 80), (30, "", 0), (40, 7, 40)]
    assert final_return(write("a", rows, header="frames,train_return,train_episodes")) == 3
