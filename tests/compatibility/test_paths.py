"""Our names import from every module that TorchRL has them in, and no other name exists."""

import importlib
import importlib.util
import inspect
import pickle
import sys

import pytest

import rlrs
from rlrs import _paths
from tests.compatibility import paths, surface


def test_the_table_is_that_of_the_installed_torchrl():
    pytest.importorskip("torchrl")
    assert _paths.TABLE.read_text() == paths.table(), "Run python -m tests.compatibility.paths."


def test_each_name_imports_from_where_torchrl_has_it():
    """By TorchRL's modules as they run, and so without the table."""
    for package in ("collectors", "data.datasets", "modules", "objectives", "record", "trainers.helpers"):
        pytest.importorskip(f"torchrl.{package}")
    ours = {}
    for module in surface.public_modules():
        for name in () if module.__name__.startswith(("rlrs.recipes", "rlrs.cli")) else module.__all__:
            ours.setdefault(name, []).append(getattr(module, name))
    checked = 0
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] != "torchrl":
            continue
        is_package = hasattr(module, "__path__")
        for name in ours.keys() & vars(module).keys():
            home = getattr(vars(module)[name], "__module__", "")
            if inspect.ismodule(vars(module)[name]) or not home.startswith("torchrl"):
                continue
            if is_package or home == path or name in vars(module).get("__all__", ()):
                found = getattr(importlib.import_module(path.replace("torchrl", "rlrs", 1)), name, None)
                assert any(found is each for each in ours[name]), f"{path}.{name}"
                checked += 1
    assert checked > 400


def test_paths_are_attributes_too():
    assert rlrs.modules.models.MLP is rlrs.modules.MLP
    assert rlrs.modules.models.models.Conv2dNet is rlrs.modules.ConvNet
    assert rlrs.modules.distributions.continuous.TanhNormal is rlrs.modules.TanhNormal
    assert rlrs.collectors.RandomPolicy is rlrs.envs.utils.RandomPolicy is rlrs.modules.RandomPolicy
    assert rlrs.data.utils.DEVICE_TYPING is rlrs.data.DEVICE_TYPING
    assert rlrs.torchrl_logger is rlrs._utils.logger
    assert rlrs.implement_for.__name__ == "implement_for"
    assert callable(rlrs.envs.transforms.transforms._apply_to_composite)
    assert rlrs.trainers.helpers.models.ACTIVATIONS["tanh"].__name__ == "Tanh"


def test_a_module_without_a_file_lists_its_names():
    names = {}
    exec("from rlrs.modules.tensordict_module.sequence import *", names)
    assert names.keys() - {"__builtins__"} == {"SafeSequential"}
    assert "MLP" in dir(rlrs.modules.models)


def test_a_module_with_a_file_keeps_its_loader():
    assert "class SACLoss" in inspect.getsource(rlrs.objectives.sac)
    assert pickle.loads(pickle.dumps(rlrs.modules.models.MLP)) is rlrs.modules.MLP


@pytest.mark.parametrize("path", ["envs.libs.brax", "modules.models.nothing", "trainers.trainers", "render"])
def test_a_module_that_has_none_of_our_names_does_not_exist(path):
    assert importlib.util.find_spec(f"rlrs.{path}") is None
    parent, _, name = f"rlrs.{path}".rpartition(".")
    assert not hasattr(importlib.import_module(parent), name)


def test_a_name_that_we_lack_does_not_exist():
    assert not hasattr(rlrs.envs, "BraxEnv")
    assert not hasattr(rlrs.modules.models, "TanhNormal")
    with pytest.raises(ImportError, match="DreamerActor"):
        from rlrs.modules.models import DreamerActor  # noqa: F401
