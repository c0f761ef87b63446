"""``import torchrl``, served by rlrs."""

import abc
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import json
import os
import pickle
import subprocess
import sys
import types
import typing

import cloudpickle
import pytest

import rlrs
from rlrs import _paths
from rlrs.cli import main


def imported():
    return [name for name in sys.modules if name.partition(".")[0] == "torchrl"]


@pytest.fixture
def torchrl(monkeypatch):
    """The alias in this process, with the real one put aside."""
    real = {name: sys.modules.pop(name) for name in imported()}
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    rlrs.alias_as_torchrl()
    yield importlib.import_module("torchrl")
    for name in imported():
        del sys.modules[name]
    sys.modules.update(real)


def test_it_serves_our_own_classes(torchrl):
    from torchrl.collectors import SyncDataCollector
    from torchrl.modules.tensordict_module.actors import ProbabilisticActor

    before = list(sys.path), list(sys.meta_path), os.environ["PYTHONPATH"]
    rlrs.alias_as_torchrl()
    assert (sys.path, sys.meta_path, os.environ["PYTHONPATH"]) == before
    assert importlib.import_module("torchrl") is torchrl
    assert SyncDataCollector is rlrs.collectors.Collector
    assert ProbabilisticActor is rlrs.modules.ProbabilisticActor
    assert torchrl.envs.libs.gym.GymEnv is rlrs.envs.GymEnv
    assert torchrl.__version__ == "0.15.0"


def test_its_version_is_found_where_torchrl_is_not_installed(torchrl, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not each.endswith("site-packages")])
    assert importlib.metadata.version("torchrl") == torchrl.__version__


def test_every_module_of_torchrl_imports_with_its_classes_and_functions(torchrl):
    for path in _paths._lines():
        names = {}
        exec(f"from {f'torchrl.{path}'.rstrip('.')} import *", names)
        expected = {name for name in _paths.row(path).definitions if f"{path}:{name}" not in _paths.OPTIONAL}
        assert {name for name in expected if name[0] != "_"} <= names.keys()


def test_what_we_lack_can_be_named_and_subclassed_but_not_used(torchrl):
    from torchrl.envs import BraxWrapper, EnvBase

    class Mine(BraxWrapper, EnvBase, abc.ABC):
        pass

    @dataclasses.dataclass
    class Settings(BraxWrapper):
        size: int

    assert BraxWrapper is torchrl.envs.libs.brax.BraxWrapper is pickle.loads(pickle.dumps(BraxWrapper))
    assert issubclass(pickle.loads(cloudpickle.dumps(Mine)), BraxWrapper)
    assert typing.get_args(BraxWrapper[int] | None) == (BraxWrapper, type(None))
    assert not isinstance(rlrs.envs.GymEnv("CartPole-v1"), BraxWrapper)
    for use in (BraxWrapper, Mine, Settings, lambda: BraxWrapper.available_envs, lambda: list(BraxWrapper)):
        with pytest.raises(NotImplementedError, match=r"torchrl\.envs\.libs\.brax\.BraxWrapper"):
            use()
    with pytest.raises(NotImplementedError, match="cuda_memory_stats"):
        torchrl.cuda_memory_stats()
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        try:
            raise ZeroDivisionError
        except torchrl.checkpoint.CheckpointError:
            pass
    assert not hasattr(rlrs.envs, "BraxWrapper")


def test_a_probe_gets_the_answer_of_torchrl_0_15(torchrl):
    assert importlib.util.find_spec("torchrl.envs.libs.brax")
    assert importlib.util.find_spec("torchrl.envs.libs.nothing") is None
    for name in ("CompositeSpec", "__wrapped__", "_ipython_canary_method_should_not_exist_"):
        assert not hasattr(torchrl.data, name)


def test_looking_over_all_modules_imports_nothing(torchrl, monkeypatch):
    importlib.import_module("torchrl.objectives.utils")
    monkeypatch.delitem(sys.modules, "rlrs.objectives.utils", raising=False)
    assert not hasattr(torchrl.objectives.utils, "__file__")
    assert "rlrs.objectives.utils" not in sys.modules


@pytest.mark.parametrize("path", ["envs.libs.brax:_has_brax", "_utils:BATCHED_PIPE_TIMEOUT"])
def test_a_constant_has_no_placeholder(torchrl, path):
    module, name = path.split(":")
    with pytest.raises(AttributeError, match=name):
        getattr(importlib.import_module(f"torchrl.{module}"), name)


def test_a_class_whose_extra_is_missing_says_so_when_it_is_built(torchrl, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "rlrs.integrations.ray", raising=False)
    from torchrl.data import RayReplayBuffer

    with pytest.raises(NotImplementedError, match=r"RayReplayBuffer.*'ray' extra"):
        RayReplayBuffer()


def test_it_is_refused_once_torchrl_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrl", types.ModuleType("torchrl"))
    with pytest.raises(RuntimeError, match="already imported"):
        rlrs.alias_as_torchrl()


# It imports no torch, so that its five processes are quick.
PROGRAM = """
import json, multiprocessing, subprocess, sys
{alias}
import torchrl
from torchrl.trainers import Trainer

class Own:
    pass

def served(own):
    return [type(own).__name__, type(Trainer).__module__]

if __name__ == "__main__":
    seen = [sys.argv[1:], sys.path[0], __spec__ and __spec__.name]
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            seen.append(pool.apply(served, [Own()]))
    child = "import torchrl.trainers; print(type(torchrl.trainers.Trainer).__module__, end='')"
    print(json.dumps([*seen, subprocess.check_output([sys.executable, "-c", child], text=True)]))
    sys.exit(7)
"""
RUN = ["-m", "rlrs.cli", "run"]


@pytest.mark.parametrize(
    ("words", "alias"),
    [
        ([*RUN, "folder/program.py"], ""),
        ([*RUN, "-m", "folder.program"], ""),
        (["folder/program.py"], "if __name__ == '__main__': import rlrs; rlrs.alias_as_torchrl()"),
    ],
)
def test_a_program_runs_as_under_python_and_its_children_have_the_alias(words, alias, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/program.py").write_text(PROGRAM.format(alias=alias))
    arguments = ["--help", "-m", "a b", "--", "x=1"]
    done = subprocess.run([sys.executable, *words, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    place = (
        [str(tmp_path), "folder.program"] if "folder.program" in words else [str(tmp_path / "folder"), None]
    )
    child = ["Own", "rlrs._torchrl"]
    assert json.loads(done.stdout) == [arguments, *place, child, child, "rlrs._torchrl"]


def test_run_refuses_what_it_cannot_serve(tmp_path, capsys):
    (tmp_path / "torchrl.py").touch()
    assert main(["run", str(tmp_path / "program.py")]) == main(["run"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "torchrl.py in place of rlrs" in first
    assert "Name a program" in second
