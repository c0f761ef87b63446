"""A real Ray cluster of several nodes on this machine, which can reach nothing outside it.

By default Ray finds its own address by routing to an outside one, and asks the clouds' metadata services
which it runs on. The environment and the HOME below turn both off, and the namespace has no route anyway.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def _namespace():
    """The start of a command that runs with loopback alone, or a skip."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("Ray runs only in a network namespace, which needs Linux's unshare and ip")
    for flags in (["-n"], ["-r", "-n"]):
        start = ["unshare", *flags, *LOOPBACK_UP]
        trial = subprocess.run([*start, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return start
    pytest.skip(f"Ray runs only in a network namespace, and none can be made: {trial.stderr.strip()}")


def run_isolated(*arguments, timeout):
    """Runs Python with these arguments in the namespace, and returns its output. It must succeed."""
    pytest.importorskip("ray")
    start = _namespace()
    # A short path, since Ray's sockets are made under it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        # bench-compare chooses the package with PYTHONPATH.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        folders = {"HOME": home, "RAY_TMPDIR": home, "TMPDIR": home, "PYTHONPATH": path}
        log = Path(home, "output")
        with log.open("w") as output:
            child = subprocess.Popen(
                [*start, sys.executable, *arguments],
                env=kept | ENVIRONMENT | folders,
                cwd=ROOT,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(timeout)
        finally:
            if child.poll() is None:
                # As Ctrl-C, so that it shuts Ray down.
                child.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        assert child.wait() == 0, log.read_text()
        return log.read_text()


def _require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    config = Path.home() / "ray_bootstrap_config.yaml"
    settings = all(os.environ.get(name) == value for name, value in ENVIRONMENT.items())
    if interfaces != ["lo"] or not settings or not config.exists() or config.read_text() != "{}":
        raise RuntimeError("Ray is started only in a process that run_isolated has made.")


@contextlib.contextmanager
def cluster(workers):
    """A head node without CPUs, which this process joins, and ``workers`` more nodes."""
    _require_isolation()
    import ray
    from ray.cluster_utils import Cluster

    quick_detection = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
    }
    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=0, include_dashboard=False, _system_config=quick_detection)
        ray.init(address=nodes.address)
        for _ in range(workers):
            nodes.add_node(num_cpus=2)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
