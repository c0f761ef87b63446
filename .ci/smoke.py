"""Check an installed rlrs: a table shared between processes, an estimator, and the `rlrs` command."""

import argparse
import importlib
import importlib.metadata
import multiprocessing
import pkgutil
import platform
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import rlrs
from rlrs import _core

ROWS = 100


def check_extension(folder):
    package = Path(rlrs.__file__).resolve().parent
    assert package.parent == Path(sysconfig.get_path("platlib")).resolve(), f"{package} is not installed"
    assert rlrs.__version__ == importlib.metadata.version("rlrs")
    assert _core.Table.in_memory(ROWS).len() == 0
    _core.Table.in_directory(ROWS, folder, False).flush()
    table, torn = _core.Table.open(folder, True)
    assert (table.capacity, table.len(), torn) == (ROWS, 0, 0)


def check_imports(folder):
    """Only the integrations may need an extra in order to be imported."""
    for module in pkgutil.iter_modules(rlrs.__path__, "rlrs."):
        if module.name != "rlrs.integrations":
            importlib.import_module(module.name)


def write(buffer):
    import torch
    from tensordict import TensorDict

    numbers = torch.arange(ROWS)
    buffer.extend(TensorDict({"number": numbers, "square": numbers**2}, [ROWS]))
    buffer.flush()


def check_table(folder):
    import torch

    from rlrs.data import LazyMemmapStorage, TensorDictPrioritizedReplayBuffer

    storage = LazyMemmapStorage(ROWS, scratch_dir=folder)
    buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, batch_size=64)
    writer = multiprocessing.get_context("spawn").Process(target=write, args=(buffer,))
    writer.start()
    writer.join()
    assert (writer.exitcode, len(buffer)) == (0, ROWS)
    batch = buffer.sample()
    assert torch.equal(batch["square"], batch["number"] ** 2)
    buffer.update_priority(torch.tensor([7]), torch.tensor([1e15]))
    assert rlrs.open(folder).sample()["number"].tolist() == [7] * 64


def check_estimator(folder):
    import torch

    from rlrs.objectives.value.functional import generalized_advantage_estimate

    torch.manual_seed(0)
    value, next_value, reward = torch.randn(3, 19, 67, 1)
    done = torch.rand(reward.shape) < 0.1
    advantage, _ = generalized_advantage_estimate(0.9, 0.8, value, next_value, reward, done)
    expected = torch.zeros_like(reward[:, 0])
    for t in reversed(range(reward.shape[1])):
        expected = reward[:, t] - value[:, t] + 0.9 * ~done[:, t] * (next_value[:, t] + 0.8 * expected)
        torch.testing.assert_close(advantage[:, t], expected)


def check_command(folder):
    """It trains, plots and exports. Plotting needs the plot extra."""
    import torch

    command = Path(sysconfig.get_path("scripts"), "rlrs")
    options = ["--frames", "1200", "--final-episodes", "2", "--no-progress", "--folder", folder]
    for words in (
        [command, "train", "dqn", "CartPole-v1", *options],
        [command, "verify", folder / "replay"],
        [command, "plot", folder, "--output", "curves.png"],
        [command, "export", folder, "policy.pt2", "--last"],
    ):
        subprocess.run(words, check=True, timeout=600, cwd=folder.parent)
    assert (folder.parent / "curves.png").read_bytes().startswith(b"\x89PNG")
    observations = torch.randn(16, 4)
    actions = torch.export.load(folder.parent / "policy.pt2").module()(observations)
    assert actions.tolist() == list(map(rlrs.load_policy(folder, last=True), observations))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extension-only", action="store_true", help="for a platform that has no torch")
    checks = [check_extension]
    if not parser.parse_args().extension_only:
        checks += [check_imports, check_table, check_estimator, check_command]
    print(f"rlrs {rlrs.__version__}, Python {platform.python_version()}, {platform.platform()}", flush=True)
    for check in checks:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder, "check"))
        print(f"{check.__name__} passed", flush=True)


if __name__ == "__main__":
    main()
