"""Installs the wheels of ``make gpu-bundle``, runs every CUDA test and GPU benchmark, and writes one report.

It needs no network and no Rust. Each file has a process of its own, since a fault on the device ends all use
of it by that process. The tests run side by side, and then the benchmarks one at a time.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
# The share of the time that the tests may take.
TESTS_SHARE = 0.55
MACHINE = """
import platform, os, torch
from importlib.metadata import version
card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No CUDA device: nothing ran on a GPU"
versions = ", ".join(f"{name} {version(name)}" for name in ("rlrs", "torch", "tensordict", "torchrl"))
print(f"{card}. {os.cpu_count()} cores, Python {platform.python_version()}, {versions}.")
"""


@dataclasses.dataclass
class Outcome:
    file: str
    seconds: float
    output: str
    passed: int = 0
    #: By the test's name: why, and what went wrong.
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)


def files_in(folder: Path) -> list[Path]:
    found = sorted(folder.rglob("test_*.py"))
    return [each for each in found if each.parent.name == "devices" or "mark.cuda" in each.read_text()]


def run_file(file: Path, environment: dict[str, str], deadline: float, *options: str) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, results = Path(folder, "log"), Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", str(file), "-m", "cuda", "-v", "--tb=short", *options]
        command += ["-p", "no:cacheprovider", f"--junitxml={results}", f"--basetemp={folder}/tmp"]
        with log.open("w") as output:
            streams = {"stdout": output, "stderr": output}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - start, 0))
            process.send_signal(signal.SIGINT)  # pytest then reports the tests that it has run.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        outcome = Outcome(
            os.path.relpath(file, ROOT), time.monotonic() - start, log.read_text(errors="replace")
        )
        cases = []
        with contextlib.suppress(OSError, ElementTree.ParseError):  # It was killed.
            cases = ElementTree.parse(results).findall(".//testcase")
        for case in cases:
            if faults := case.findall("failure") + case.findall("error"):
                outcome.failed[case.get("name", "")] = "\n".join(each.text or "" for each in faults)
            elif (skip := case.find("skipped")) is not None:
                outcome.skipped[case.get("name", "")] = skip.get("message", "")
            elif case.get("name"):
                outcome.passed += 1
    if (status := process.wait()) not in (0, 5) and not (status == 1 and outcome.failed):
        cause = "out of time" if time.monotonic() >= deadline else f"status {status}"
        outcome.failed[f"the process ({cause})"] = outcome.output
    return outcome


def quoted(text: str) -> str:
    """As a block of code, whatever it holds."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def report(machine: str, outcomes: list[Outcome], seconds: float) -> str:
    failures = sum(len(each.failed) for each in outcomes)
    counts = f"{sum(x.passed for x in outcomes)} passed, {failures} failed"
    lines = ["# GPU check", "", machine, ""]
    lines += [f"{counts}, {sum(len(x.skipped) for x in outcomes)} skipped, in {seconds:.0f} s.", ""]
    lines += ["| file | passed | failed | skipped | seconds |", "| --- | ---: | ---: | ---: | ---: |"]
    for x in outcomes:
        lines.append(f"| {x.file} | {x.passed} | {len(x.failed)} | {len(x.skipped)} | {x.seconds:.0f} |")
    tables = [re.findall(r"^\|.*", x.output, re.MULTILINE) for x in outcomes if x.file.startswith("benches")]
    if tables := [table for table in tables if table]:
        lines += ["", "## Benchmarks", *(row for table in tables for row in ("", *table))]
    for outcome in outcomes:
        for name, text in outcome.failed.items():
            lines += ["", "## Failed", "", quoted(f"{outcome.file}::{name}\n\n{text[-6000:]}")]
    skipped = collections.defaultdict(list)
    for outcome in outcomes:
        for name, reason in outcome.skipped.items():
            skipped[reason].append(f"{outcome.file}::{name}")
    for reason, names in skipped.items():
        lines += ["", "## Skipped", "", quoted("\n".join([f"{reason}:", *names]))]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the files whose path has one of these in it")
    parser.add_argument("--bundle", type=Path, default=ROOT / "dist/gpu", help="the folder of wheels")
    parser.add_argument("--report", type=Path, default=ROOT / "dist/gpu-report.md")
    parser.add_argument("--seconds", type=float, default=460, help="what has not finished by then has failed")
    given, start = parser.parse_args(), time.monotonic()
    if not (wheels := sorted(given.bundle.glob("*.whl"))):
        parser.error(
            f"{given.bundle} has no wheels. Run `make gpu-bundle` where there is a network, and copy it."
        )
    tests, benches = (
        [
            x
            for x in files_in(ROOT / name)
            if any(part in str(x.relative_to(ROOT)) for part in given.only or [""])
        ]
        for name in ("tests", "benches")
    )
    if not tests and not benches:
        parser.error(f"No file with CUDA tests has {' or '.join(given.only)} in its path.")
    given.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:  # The machine need not have pip.
            shutil.unpack_archive(wheel, site, "zip")
        environment = os.environ | {"PYTHONPATH": site, "RLRS_TEST_DEVICE": "cuda", "PYTHONUNBUFFERED": "1"}
        environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) - 2)) as pool:
            ask = [sys.executable, "-c", MACHINE]
            machine = pool.submit(subprocess.run, ask, env=environment, capture_output=True, text=True)
            deadline = start + TESTS_SHARE * given.seconds
            # An untimed pass fills the compilers' caches meanwhile.
            for file in benches if tests else ():
                pool.submit(run_file, file, environment, deadline, "--benchmark-disable")
            outcomes = list(pool.map(lambda file: run_file(file, environment, deadline), tests))
        for later, file in zip(range(len(benches) - 1, -1, -1), benches, strict=True):
            deadline = start + given.seconds * (1 - 0.07 * later)
            outcomes.append(run_file(file, environment, deadline, "--benchmark-quiet", "--timeout=0"))
    described = machine.result().stdout.strip() or quoted(machine.result().stderr)
    text = report(described, outcomes, time.monotonic() - start)
    given.report.write_text(text)
    print(re.split(r"\n## (?:Failed|Skipped)", text)[0], f"The whole report is in {given.report}.", sep="\n")
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
