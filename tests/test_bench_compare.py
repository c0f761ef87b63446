import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

SCRIPT = Path(__file__).parents[1] / "benches" / "compare.py"
compare = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

PYPROJECT = """
build-system = { requires = ["maturin"], build-backend = "maturin" }
tool.maturin = { bindings = "bin", python-source = "python" }
"""
BENCHMARKS = """
import pytest
import rlrs

def test_array(benchmark):
    with open("order", "a") as order:
        print(rlrs.SIDE, file=order)
    benchmark.pedantic(list)

@pytest.mark.parametrize("name", ["a | b"])
def test_added(benchmark, name):
    benchmark.pedantic(rlrs.added)

def test_by_other_means(report):
    seconds = {"base": 3.0, "tree": 2.0}[rlrs.SIDE]
    report(f"a row ({1 / seconds} a second)", {"rlrs": seconds, "peer": 9.0})

def test_compiled(benchmark):
    raise RuntimeError("the compiler broke")
"""


def runs(*means):
    return [{"mean": mean, "max": 2 * mean} for mean in means]


def parsed_rows(text):
    """The table's body as a Markdown parser reads it: each cell is a list of (kind, text)."""
    rows = []
    for token in MarkdownIt("js-default").parse(text):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and token.level > 1:
            rows[-1].append([(child.type, child.content) for child in token.children])
    return rows[1:]


def plain_rows(text):
    return [["".join(content for _, content in cell) for cell in row] for row in parsed_rows(text)]


@pytest.mark.parametrize(
    ("tree", "base", "expected"),
    [
        ((1.0, 1.02), (1.2, 1.22), "improved"),
        ((1.2, 1.22), (1.0, 1.02), "worsened"),
        ((1.0, 1.001), (1.04, 1.041), None),
        ((1.04, 1.041), (1.0, 1.001), None),
        ((1.0, 1.3), (1.2, 2.0), None),
        ((1.2, 2.0), (1.0, 1.3), None),
    ],
)
def test_a_change_counts_only_beyond_both_the_threshold_and_the_noise(tree, base, expected):
    assert compare.verdict(runs(*tree), runs(*base)) == expected


def test_the_table_gives_each_figure_and_the_counts():
    tree = {"fast": runs(1e-6, 3e-6), "slow": runs(0.004, 0.004), "same": runs(2, 2), "new": runs(5e-8, 5e-8)}
    base = {"fast": runs(4e-6, 4e-6), "slow": runs(0.001, 0.001), "same": runs(2, 2)}
    text = compare.markdown("abc123", tree, base)
    assert text.startswith("Of 3 compared with abc123, **1 improved** and **1 worsened**")
    assert plain_rows(text) == [
        ["fast", "6.00 µs", "2.00 µs", "500,000.00", "250,000.00", "+100.0% improved"],
        ["slow", "8.00 ms", "4.00 ms", "250.00", "1,000.00", "-75.0% worsened"],
        ["same", "4.00 s", "2.00 s", "0.50", "0.50", "+0.0%"],
        ["new", "100.00 ns", "50.00 ns", "20,000,000.00", "", "does not run at base"],
    ]


@settings(derandomize=True, deadline=None)
@given(st.text("ab|`\\*_[]()<>&@#:!~$ \nλ").map("x{}`".format))
@example("<img src=x> [a](b) @someone **c** \\| ``")
def test_a_name_stays_plain_text_in_its_own_cell(name):
    [row] = parsed_rows(compare.markdown("abc123", {name: runs(1, 1)}, {}))
    assert row[0] == [("code_inline", name.replace("\n", " "))]
    assert row[1] == [("text", "2.00 s")]


@pytest.fixture
def command(tmp_path):
    """Runs the script in a small repository, whose package has changed since its one commit."""
    files = {
        "python/rlrs/__init__.py": "SIDE = 'base'",
        "python/rlrs/_core.abi3.so": "",
        "benches/conftest.py": SCRIPT.with_name("conftest.py").read_text(),
        # It stands in for torch, which would take each of the many processes seconds to import.
        "benches/torch.py": "set_num_threads = int",
        "benches/test_small.py": BENCHMARKS,
        "pytest.ini": "",
        "pyproject.toml": PYPROJECT,
        "Cargo.toml": "[package]\nname = 'rlrs'\nversion = '0.1.0'\nedition = '2024'",
        "src/main.rs": "fn main() {}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTEST_"))}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_benchmark.plugin,pytest_timeout"}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Base"]):
        subprocess.run([*git, *arguments], cwd=tmp_path, env=env, check=True, capture_output=True)
    (tmp_path / "python/rlrs/__init__.py").write_text("SIDE = 'tree'\nadded = list")
    return lambda *arguments: subprocess.run(
        [sys.executable, SCRIPT, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
    )


@pytest.mark.long
def test_the_commit_and_the_working_tree_take_turns_on_the_quick_benchmarks(command, tmp_path):
    result = command("HEAD", "--runs", "2")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "order").read_text().split() == ["base", "tree", "tree", "base"]
    both, added, reported = plain_rows(result.stdout)
    assert (reported[0], reported[5]) == ("test_small.py::test_by_other_means: a row", "+50.0% improved")
    assert both[0] == "test_small.py::test_array"
    assert "%" in both[5]
    assert (added[0], added[5]) == ("test_small.py::test_added[a | b]", "does not run at base")


@pytest.mark.long
def test_a_commit_with_other_rust_sources_is_built(command, tmp_path):
    (tmp_path / "Cargo.toml").write_text("not what the commit holds")
    result = command("HEAD", "--runs", "2", "-k", "array")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "target/compare/release/rlrs").exists()
    assert (tmp_path / "order").read_text().split() == ["base", "tree", "tree", "base"]


def test_a_benchmark_that_fails_in_the_working_tree_fails_the_comparison(command):
    result = command("HEAD", "--runs", "2", "--slow", "-k", "compiled", "benches/test_small.py")
    assert result.returncode == 1
    assert "**Failed** in the working tree: ` benches/test_small.py `" in result.stdout
    assert "the compiler broke" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "'nowhere' is not a commit"),
        (["HEAD", "-k", "compiled"], "need --slow"),
        (["HEAD", "--runs", "1"], "must be 2 or more"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_timed(command, tmp_path, arguments, message):
    result = command(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "order").exists()
