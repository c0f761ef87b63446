"""Copies of the recipes, outside the package: they train as ours do, and ``rlrs eval`` plays their runs."""

import ast
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlrs import recipes
from rlrs.cli import main
from rlrs.recipes import _operations
from tests.cli.commands import one_line, quick
from tests.recipes.short import metrics, short_options

OURS = Path(recipes.__file__).parent
EXAMPLE = Path(__file__).parents[2] / "examples" / "own_recipe.py"
ENVS = {"dqn": "CartPole-v1", "ppo": "CartPole-v1"} | dict.fromkeys(["sac", "td3", "ddpg"], "Pendulum-v1")
NETWORK = "recipes.action_count(env), nn.Tanh)"


@pytest.fixture(autouse=True)
def _in_a_new_folder_with_no_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def copy_of(algorithm, *edits):
    """The names of a copy in which each old text is replaced by the new one that follows it."""
    source = (OURS / f"{algorithm}.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    Path(f"{algorithm}.py").write_text(source)
    return runpy.run_path(f"{algorithm}.py")


def ppo_with(layer):
    """A copy of PPO in which ``layer``, the body of a ``forward``, follows the first linear one."""
    definition = f"class Layer(nn.Module):\n    def forward(self, x):\n        {layer}\n\n\ndef make_policy"
    return copy_of("ppo", NETWORK, NETWORK.replace("nn.Tanh", "Layer"), "def make_policy", definition)


def train(recipe, **options):
    options = short_options("ppo") | {"folder": "run", "progress": False, "capture": False} | options
    settings = recipe["Settings"]("CartPole-v1", **{"eval_steps": 200, **options, "frames": 64})
    recipe["train"](settings)
    return settings


def played(capsys, *options, run="run"):
    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "20", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)["returns"]


def returns_of(make_policy, settings, run="run"):
    policy = make_policy(settings, recipes.make_env(settings.env))
    policy.load_state_dict(torch.load(Path(run, "policy.pt")))
    return recipes.evaluate(policy, settings.env, 20, 0, settings.eval_steps, capture=False).tolist()


@pytest.mark.parametrize(
    "file", [*(OURS / f"{name}.py" for name in ENVS), EXAMPLE], ids=lambda file: file.stem
)
def test_a_recipe_uses_public_names_alone(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlrs") and node.module != "rlrs":
            assert "._" not in node.module
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr.endswith("__")
            assert getattr(node.value, "id", None) != "recipes" or node.attr in recipes.__all__


@pytest.mark.parametrize(("algorithm", "env"), ENVS.items())
def test_an_unchanged_copy_makes_the_same_run(algorithm, env):
    words, copy = quick(algorithm, env, frames=128), copy_of(algorithm)
    assert main(words) == 0
    os.rename("run", "ours")
    assert recipes.command(copy["Settings"], copy["train"], words[2:]) == 0
    ours, theirs = (
        torch.load(f"{run}/checkpoint.pt")["parts"]["optimizer"]["state"] for run in ("ours", "run")
    )
    assert ours
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    torch.testing.assert_close(torch.load("run/policy.pt"), torch.load("ours/policy.pt"), rtol=0, atol=0)
    assert metrics(Path("run"))[-1]["return"] == metrics(Path("ours"))[-1]["return"]


@pytest.mark.filterwarnings("error::rlrs.CaptureWarning")
def test_the_example_trains_as_a_script_and_is_played_without_its_file(capsys, monkeypatch):
    shutil.copy(EXAMPLE, "mine.py")
    options = quick("ppo", frames=64, blocks=3, actors=1, eval_steps=200)[2:]
    subprocess.run([sys.executable, "mine.py", *options], check=True)
    os.remove("mine.py")
    example = runpy.run_path(str(EXAMPLE))
    resume = ["CartPole-v1", "--folder", "run", "--resume", "--actors", "0", "--frames", "96"]
    assert recipes.command(example["Settings"], example["train"], resume) == 0
    assert metrics(Path("run"))[-1]["frames"] == 96

    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    settings = example["Settings"]("CartPole-v1", hidden=(8,), blocks=3, eval_steps=200)
    expected = returns_of(example["make_policy"], settings, "../run")
    assert played(capsys, run="../run") == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize(
    ("large", "small", "is_same"),
    [(1e4, lambda x: x + 1e4 - 1e4, True), (1e4, torch.relu, False), (-1e9, torch.relu, False)],
)
def test_a_network_may_round_as_its_largest_features_do_and_be_the_same(large, small, is_same):
    def policy(first):
        def features(x):
            return torch.cat([first(x), x + large], -1)

        return TensorDictModule(features, ["observation"], ["features"])

    observations = TensorDict(observation=torch.linspace(-0.5, 0.5, 64).reshape(16, 4), batch_size=[16]).cpu()
    recorded = _operations.record(policy(torch.clone), observations)
    assert _operations.agrees(recorded, policy(small), observations) == is_same


def test_another_activation_is_neither_played_nor_resumed_as_ours(capsys):
    copy = ppo_with("return (20 * x).sin()")
    settings = train(copy)
    expected = returns_of(copy["make_policy"], settings)
    assert expected != returns_of(importlib.import_module("rlrs.recipes.ppo").make_policy, settings)
    assert played(capsys) == played(capsys, "--no-capture") == expected
    assert "not the network" in one_line([*quick("ppo"), "--resume"], 2, capsys)
    os.remove("run/network.pt")
    assert "network.pt' is missing" in one_line(["eval", "run"], 2, capsys)
    train(copy, resume=True)
    assert played(capsys, "--no-capture") == expected


@pytest.mark.parametrize(
    "layer",
    [
        "return nn.functional.gelu(x.view(len(x), 2, 4).softmax(-1).flatten(1) - 0.25) * 50",
        "y = torch.zeros(len(x), 8); y[:, ::2] = 9 * x[:, 1::2]; return y * torch.tensor([1.0, -1.0] * 4)",
        "return nn.functional.layer_norm(x, [8]).double().clamp(-1, 1).float()",
        "return x + 9 * nn.functional.one_hot(x.argmax(-1), 8)",
        "return (x * torch.linspace(-9, 9, 8)) @ torch.ones(8, 8).tril()",
    ],
)
def test_a_layer_of_ones_own_is_played_as_it_was_trained(layer, capsys):
    copy = ppo_with(layer)
    expected = returns_of(copy["make_policy"], train(copy))
    assert played(capsys, "--no-capture") == expected


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("return x if x.max() < 100 else -x", "reads a tensor's value"),
        ("return x if x.detach().numpy().max() < 100 else -x", "NumPy"),
        ("self.calls = getattr(self, 'calls', 0) + 1; return x + 1 / self.calls", "at each call"),
        ("return -x if len(x[x > 5]) else x", "shape depends on values"),
        ("return -x if len(x) == 1 else x", "at each call"),
        ("return torch.fft.fft(x).real", "not among the operators"),
    ],
)
def test_a_policy_that_is_more_than_its_operators_trains_and_says_so(layer, reason, capsys):
    train(ppo_with(layer))
    line = one_line(["eval", "run"], 2, capsys)
    assert reason in line
    assert "rlrs.recipes.evaluate" in line


@pytest.mark.parametrize("key", ["memory", ("next", "memory")])
def test_a_policy_that_remembers_is_not_played_as_one_that_forgets(key, capsys):
    class Remembering(torch.nn.Linear):
        def forward(self, step):
            memory = step.get("memory", 0) + super().forward(step["observation"])
            return step.set("action", memory.argmax(-1)).set(key, memory)

    settings = recipes.RunSettings(
        "CartPole-v1", folder="run", capture=False, final_episodes=2, progress=False
    )
    with recipes.Run(settings, Remembering(4, 2)) as run:
        run.finish()
    if key == "memory":
        assert "not saved as data" in one_line(["eval", "run"], 2, capsys)
    else:
        assert played(capsys) == returns_of(lambda *_: Remembering(4, 2), settings)


@pytest.mark.parametrize("way", ["copy_", "attribute", "data"])
def test_state_in_a_buffer_is_played_or_refused_but_never_forgotten(way, capsys):
    class Smoothing(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, step):
            if way == "copy_":
                self.calls.copy_(self.calls + 1)
            else:
                setattr(*((self, "calls") if way == "attribute" else (self.calls, "data")), self.calls + 1)
            logits = super().forward(step["observation"]) * self.calls.cos()
            return step.set("action", logits.argmax(-1))

    options = {"folder": "run", "capture": False, "final_episodes": 2, "progress": False}
    settings = recipes.RunSettings("CartPole-v1", **options)
    with recipes.Run(settings, Smoothing()) as run:
        run.finish()
    if way == "copy_":
        assert played(capsys) == returns_of(lambda *_: Smoothing(), settings)
    else:
        assert "copy_" in one_line(["eval", "run"], 2, capsys)


@pytest.mark.parametrize("other", ["MountainCarContinuous-v0", "CartPole-v1"])
def test_a_policy_is_not_played_where_observations_or_actions_are_of_another_kind(other, capsys):
    assert main(quick("ppo", "MountainCar-v0", frames=32)) == 0
    line = one_line(["eval", "run", "--env", other], 2, capsys)
    assert "made for {'observation': [2], 'action': 3}" in line
    assert other in line


@pytest.mark.parametrize(
    "edit", [("gamma: float = 0.98", "gamma = 0.5"), ("@dataclass(frozen=True, kw_only=True)\n", "")]
)
def test_a_default_that_dataclasses_would_ignore_is_refused(edit):
    with pytest.raises(recipes.SettingsError, match="would be ignored"):
        copy_of("ppo", *edit)["Settings"]("CartPole-v1")


def test_an_infinite_setting_survives_a_resume():
    copy = copy_of("ppo", "    envs: int", "    limit: float | None = float('inf')\n    envs: int")
    found = []
    train = lambda settings: found.append(settings.limit) or copy["train"](settings)  # noqa: E731
    for more in ([], ["--resume"]):
        assert recipes.command(copy["Settings"], train, [*quick("ppo", frames=32)[2:], *more]) == 0
    assert found == [float("inf")] * 2


def test_settings_may_be_renamed_and_annotated_at_once(capsys):
    copy = copy_of(
        "ppo",
        *("from __future__ import annotations", "from pathlib import Path"),
        *("class Settings", "class Options", ": Settings", ": Options"),
        *("    envs: int", "    notes: Path = Path('a')\n    sizes: tuple[int, ...] = ()\n    envs: int"),
        *('"clip", "entropy", "normalize_obs")', '"notes", "sizes")'),
    )
    found, words = [], quick("ppo", frames=32, notes="b/c", sizes="1k,2", epochs="2e0")[2:]
    train = lambda settings: found.append(settings) or copy["train"](settings)  # noqa: E731
    assert recipes.command(copy["Options"], train, words) == 0
    assert recipes.command(copy["Options"], train, ["CartPole-v1", "--folder", "run", "--resume"]) == 0
    assert [(each.notes, each.sizes, each.epochs) for each in found] == [(Path("b/c"), (1000, 2), 2)] * 2
    assert len(played(capsys, "--no-capture")) == 20
    assert "has no setting 'notes'" in one_line([*quick("ppo"), "--resume"], 2, capsys)


def test_eval_imports_only_the_environments_module_and_runs_only_listed_operators(capsys, monkeypatch):
    assert main(quick("ppo", frames=32)) == 0
    expected, file = played(capsys, "--no-capture"), Path("run/settings.json")
    Path("run/passed_on.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend("run")
    file.write_text(file.read_text().replace("CartPole", "passed_on:CartPole"))
    assert played(capsys, "--no-capture", "--env", "CartPole-v1") == expected
    assert not os.path.exists("imported")
    assert played(capsys, "--no-capture") == expected
    assert sys.modules.pop("passed_on")

    network = torch.load("run/network.pt")
    network["programs"][0][0][0][0] = "aten.from_file.default"
    torch.save(network, "run/network.pt")
    assert "not among the operators" in one_line(["eval", "run", "--env", "CartPole-v1"], 2, capsys)
