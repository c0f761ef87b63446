import sys

import pytest

from tests.integrations.isolated_ray import cluster, run_isolated


@pytest.mark.timeout(600)
@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_buffer_and_collector_on_a_real_cluster(marks):
    output = run_isolated("-m", "pytest", "-q", "-m", marks, "tests/integrations/on_ray.py", timeout=540)
    assert " passed" in output
    assert " skipped" not in output


def test_no_cluster_starts_outside_the_namespace(monkeypatch):
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    # Were the guard to fail, the import after it would fail too, before Ray could start.
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(RuntimeError, match="run_isolated"), cluster(1):
        pass
