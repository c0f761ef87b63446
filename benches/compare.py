"""Time rlrs at a commit and in the working tree, and print the comparison as a Markdown table.

Both sides run the working tree's benchmarks, so only the package differs. They take turns, one file at
a time and in a fresh process each time.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest

THRESHOLD = 0.05
SLOW = "compile or test_training or test_ray or test_llm"
RUST_SOURCES = ("Cargo.toml", "rust")
EXTENSION = "rlrs/_core.abi3.so"


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE).stdout


def resolve(revision):
    try:
        return (
            git("rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
        )
    except subprocess.CalledProcessError:
        sys.exit(f"{revision!r} is not a commit of this repository. Give a hash, a branch or a tag.")


def build(commit, folder):
    """Puts the package as it was at ``commit`` under ``folder``, and returns where to import it from."""
    source = folder / "source"
    source.mkdir()
    # With -m the files are new. Cargo would take older ones for those that it built last time.
    subprocess.run(["tar", "-xmf", "-", "-C", source], input=git("archive", commit), check=True)
    if not (source / "python/rlrs").is_dir():
        sys.exit(f"Commit {commit[:12]} has no python/rlrs. Choose a later one.")
    if not git("diff", "--name-only", commit, "--", *RUST_SOURCES):
        shutil.copy(Path("python", EXTENSION), source / "python" / EXTENSION)
        return source / "python"
    if Path("Cargo.lock").exists():
        # The same versions of the crates on both sides, as far as the manifests allow.
        shutil.copy("Cargo.lock", source)
    options = ["--release", "--interpreter", sys.executable, "--out", folder]
    options += ["--target-dir", Path("target/compare").resolve()]
    if subprocess.run([sys.executable, "-m", "maturin", "build", *options], cwd=source, stdout=2).returncode:
        sys.exit(f"Commit {commit[:12]} does not build.")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "wheel")
    return folder / "wheel"


def run_pytest(package, arguments):
    path = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
    options = ["--quiet", "--no-peers", "--timeout=0", "-p", "no:cacheprovider"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, *arguments],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def select(package, paths, keywords):
    """The benchmarks' node ids, by file."""
    found = run_pytest(package, ["--collect-only", "-k", keywords, *paths])
    if found.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        sys.exit("No benchmark is selected. The compiled, training, Ray and language-model ones need --slow.")
    if found.returncode:
        sys.exit(found.stdout)
    files = defaultdict(list)
    # The ids come first, and a blank line follows them.
    for node in found.stdout.split("\n\n")[0].splitlines():
        files[node.partition("::")[0]].append(node)
    return files


def measure(package, nodes, folder):
    """One process's statistics by benchmark, and its output if anything failed."""
    files = {option: folder / f"{option}.json" for option in ("benchmark", "reported")}
    for file in files.values():
        file.write_text("")
    options = [f"--{option}-json={file}" for option, file in files.items()]
    result = run_pytest(package, [*nodes, *options, "--benchmark-quiet"])
    timed, reported = (json.loads(file.read_text() or "{}") for file in files.values())
    measured = {entry["fullname"]: entry["stats"] for entry in timed.get("benchmarks", [])}
    measured |= {name: {"mean": seconds, "max": seconds} for name, seconds in reported.items()}
    return measured, result.stdout if result.returncode else ""


def turns(runs):
    """Each pair is in the reverse order of the last, so that a machine's drift favours neither side."""
    return [side for run in range(runs) for side in (("tree", "base") if run % 2 else ("base", "tree"))]


def mean(runs):
    return statistics.fmean(run["mean"] for run in runs)


def change(tree, base):
    """The relative gain in operations a second."""
    return mean(base) / mean(tree) - 1


def verdict(tree, base):
    """A change counts if it is over the threshold and every run of one side beat every run of the other."""
    ours, theirs = ([run["mean"] for run in runs] for runs in (tree, base))
    if change(tree, base) > THRESHOLD and max(ours) < min(theirs):
        return "improved"
    if change(tree, base) < -THRESHOLD and min(ours) > max(theirs):
        return "worsened"
    return None


def cell(text):
    """A code span, in which GitHub makes no link, mention, emphasis or HTML of the text."""
    text = " ".join(text.splitlines()).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds / 1e-9:.2f} ns"


def markdown(commit, tree, base, failed=()):
    """``tree`` and ``base`` give each benchmark's statistics, one dictionary for each run."""
    rows, verdicts = [], []
    for name, runs in tree.items():
        cells = [cell(name.removeprefix("benches/")), duration(max(run["max"] for run in runs))]
        cells += [duration(mean(runs)), f"{1 / mean(runs):,.2f}"]
        if name in base:
            verdicts.append(verdict(runs, base[name]))
            gain = f"{change(runs, base[name]):+.1%}"
            cells += [f"{1 / mean(base[name]):,.2f}", f"**{gain}** {verdicts[-1]}" if verdicts[-1] else gain]
        else:
            cells += ["", "does not run at base"]
        rows.append(f"| {' | '.join(cells)} |")
    lines = [
        f"Of {len(verdicts)} compared with {commit[:12]}, **{verdicts.count('improved')} improved** and "
        f"**{verdicts.count('worsened')} worsened**, by over {THRESHOLD:.0%} and beyond the noise.",
        "",
        "| name | max | mean | ops | ops at base | change |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
        *rows,
    ]
    if failed:
        lines += ["", f"**Failed** in the working tree: {', '.join(map(cell, failed))}"]
    return "\n".join(lines)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument(
        "paths", nargs="*", default=["benches"], help="files or pytest node ids (default: all)"
    )
    parser.add_argument("-k", dest="keywords", help="select by a pytest keyword expression")
    parser.add_argument(
        "--slow", action="store_true", help="allow the compiled, training, Ray and language-model benchmarks"
    )
    parser.add_argument("--runs", type=int, default=4, help="processes for each file and side (default: 4)")
    given = parser.parse_intermixed_args()
    if given.runs < 2:
        parser.error(f"--runs must be 2 or more to show the noise, but got {given.runs}")
    return given


def main():
    given = parse()
    commit = resolve(given.base)
    if not Path("python", EXTENSION).exists():
        sys.exit(f"There is no python/{EXTENSION} here. Run `make bench-compare` in the repository's root.")
    filters = [given.keywords, None if given.slow else f"not ({SLOW})"]
    packages = {"tree": Path("python").resolve()}
    files = select(packages["tree"], given.paths, " and ".join(f"({each})" for each in filters if each))
    results = {"tree": defaultdict(list), "base": defaultdict(list)}
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        packages["base"] = build(commit, Path(folder))
        for file, nodes in files.items():
            errors = {}
            for turn, side in enumerate(turns(given.runs), 1):
                print(f"{file}: {side}, {turn} of {2 * given.runs}", file=sys.stderr)
                measured, error = measure(packages[side], nodes, Path(folder))
                for name, stats in measured.items():
                    results[side][name].append(stats)
                if error and side not in errors:
                    errors[side] = error
                    print(error, file=sys.stderr)
            if "tree" in errors:
                failed.append(file)
    print(markdown(commit, results["tree"], results["base"], failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
