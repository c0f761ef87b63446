import sys

import pytest


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _no_curve(monkeypatch):
    """Drawing takes longer than a short run."""
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
