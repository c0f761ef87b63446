"""``--seeds``."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from rlrs import recipes
from rlrs.cli import main
from rlrs.recipes import ppo
from tests.cli.commands import command, one_line, quick
from tests.recipes.short import metrics

pytestmark = pytest.mark.usefixtures("_no_curve")

TINY = {"frames": 32, "eval_steps": 2, "epochs": 1}
RESUME = ["train", "ppo", "CartPole-v1", "--resume", "--no-progress"]


def files(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).iterdir()}


def settings(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def test_each_seed_gives_what_it_gives_alone():
    assert main(quick("ppo", seeds=(1, 2), **TINY)) == 0
    assert main([*command("ppo", seed=2, folder="alone", **TINY), "--no-capture"]) == 0
    first, second, alone = (torch.load(f"{name}/policy.pt") for name in ("run/seed1", "run/seed2", "alone"))
    assert settings("run/seed2") == settings("alone")
    assert all(torch.equal(second[name], alone[name]) for name in alone)
    assert not all(torch.equal(first[name], alone[name]) for name in alone)


@pytest.mark.parametrize(
    ("where", "name"), [([], "runs/ppo-CartPole-v1-seed{}-1"), (["--folder", "all"], "all/seed{}")]
)
def test_resuming_leaves_finished_seeds_and_starts_the_others_alike(where, name, capsys):
    assert main([*command("ppo", seeds=(1, 2), **TINY), "--no-capture", "--resume", *where]) == 0
    before, result = files(name.format(1)), Path(name.format(2), "result.json")
    result.unlink()
    assert main([*RESUME, "--seeds", "3,1,2", *where]) == 0
    assert files(name.format(1)) == before
    assert f"Already finished in {name.format(1)}" in capsys.readouterr().out
    assert result.exists()
    assert settings(name.format(3)) == settings(name.format(1)) | {"seed": 3}
    assert main([*RESUME, "--seeds", "1", "--frames", "64", *where]) == 0
    assert metrics(Path(name.format(1)))[-1]["frames"] == 64


def test_a_folder_in_any_seeds_way_is_found_before_training(capsys):
    assert main(quick("ppo", seeds=2, **TINY)) == 0
    assert "--resume" in one_line(quick("ppo", seeds=(1, 2), **TINY), 2, capsys)
    assert "lr=" in one_line([*quick("ppo", seeds=(1, 2), lr=0.5, **TINY), "--resume"], 2, capsys)
    assert "one run's folder" in one_line([*RESUME, "--seeds", "1", "--folder", "run/seed2"], 2, capsys)
    shutil.copytree("run/seed2", "run/seed3")
    Path("run/seed3/settings.json").write_text(json.dumps(settings("run/seed2") | {"seed": 3, "epochs": 5}))
    assert "differ in epochs" in one_line([*RESUME, "--seeds", "1", "2", "3", "--folder", "run"], 2, capsys)
    assert not Path("run/seed1").exists()


def test_the_other_seeds_are_trained_after_one_diverges(capsys):
    def train(settings):
        if settings.seed == 1:
            raise recipes.DivergedError("Training diverged.")
        return recipes.Result(Path("elsewhere"), 1.0, 0.0, 1, 1, 1, 1.0)

    assert recipes.command(ppo.Settings, train, ["CartPole-v1", "--seeds", "1", "2"]) == 1
    out, err = capsys.readouterr()
    assert "Saved in elsewhere" in out
    assert err == "rlrs: 1 of 2 seeds diverged. Seed 1: Training diverged.\n"
