"""The manual's examples run, and its links lead somewhere."""

import collections
import contextlib
import doctest
import importlib
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import griffe
import pytest

from tests.compatibility.surface import public_modules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = [file for file in sorted((ROOT / "python").rglob("*.py")) if ">>> " in file.read_text()]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def scripts():
    """The examples of each topic. A page of the reference goes on from the guide's page of the same name."""
    found = collections.defaultdict(list)
    for page in sorted(PAGES, key=lambda page: page.parent.name != "guide"):
        found[page.name] += examples(page)
    return [pytest.param("\n".join(blocks), id=name) for name, blocks in found.items() if blocks]


@pytest.fixture(scope="module")
def run_script():
    """Gives a script's exit status. Most pages take less time to run than torch takes to import."""
    command = [sys.executable, Path(__file__).with_name("script_server.py")]
    environment = os.environ | {"MUJOCO_GL": "disable", "OMP_NUM_THREADS": "1"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    servers = []

    def end():
        while servers:
            with servers.pop() as server, contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)

    def run(script):
        if not servers:
            servers.append(subprocess.Popen(command, env=environment, **options))
        try:
            print(script, file=servers[0].stdin, flush=True)
            return int(servers[0].stdout.readline())
        except BaseException:
            end()  # A script that hangs must not hold up the next.
            raise

    yield run
    end()


@pytest.mark.parametrize("script", scripts())
def test_a_pages_examples_run_in_order(script, tmp_path, run_script):
    (tmp_path / "example.py").write_text(script)
    assert run_script(tmp_path / "example.py") == 0, (tmp_path / "example.log").read_text()


def test_a_failing_example_is_noticed(tmp_path, run_script):
    (tmp_path / "example.py").write_text("assert __name__ != '__main__', 'as the program'")
    assert run_script(tmp_path / "example.py") == 1
    assert "AssertionError: as the program" in (tmp_path / "example.log").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [
        target.partition("#")[0] for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target
    ]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_sees_every_public_name():
    """`make docs` fails if a name that it sees has no entry. It reads `__all__` without running it."""
    hooks = runpy.run_path(str(ROOT / "docs" / "hooks.py"))
    package = griffe.load("rlrs", search_paths=[ROOT / "python"], allow_inspection=False)
    seen = {module.path: set(map(str, module.exports)) for module in hooks["public_modules"](package)}
    assert seen == {module.__name__: set(module.__all__) for module in public_modules()}


@pytest.mark.parametrize("source", SOURCES, ids=lambda file: str(file.relative_to(ROOT / "python")))
def test_docstring_examples_run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(source.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__")
    assert doctest.testmod(importlib.import_module(name)).failed == 0
