"""Recipes with a camera, a memory or hindsight; the environment's arguments; and the training returns."""

import sys

import numpy as np
import pytest
import torch

import rlrs
from rlrs.objectives import ClipPPOLoss
from rlrs.recipes import SettingsError, dqn, make_env
from tests.recipes.short import metrics, train

pytestmark = pytest.mark.filterwarnings("error::rlrs.CaptureWarning")

CAMERA, RECALL, BITS, COUNTING = (
    f"tests.recipes.tasks:{name}Task-v0" for name in ("Camera", "Recall", "Bits", "Counting")
)
CONTINUOUS = {"continuous": True}


@pytest.fixture(autouse=True)
def _no_curve(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def table_of(folder, **options):
    return rlrs.open(folder / "replay", rate_limiter=None, **options)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "sac", "td3", "ddpg"])
def test_each_recipe_learns_through_convolutions_beside_a_vector(algorithm, tmp_path):
    options = {"envs": 2, "epochs": 1, "normalize_obs": True}
    if algorithm != "ppo":
        options = {"random_frames": 8, "samples_per_frame": 1, "n_step": 2}
    options |= {"env_kwargs": {"continuous": algorithm != "dqn"}, "capture": False, "flat_images": False}
    train(algorithm, CAMERA, tmp_path, frames=16, frames_per_batch=16, batch_size=4, **options)
    weights = [each.shape for each in torch.load(tmp_path / "policy.pt").values()]
    assert (32, 4, 8, 8) in weights
    assert (8, 64 * 7 * 7 + 4) in weights
    moments = torch.load(tmp_path / "checkpoint.pt")["parts"]["optimizer"]["state"].values()
    filters = [each["exp_avg"] for each in moments if each["exp_avg"].ndim >= 4]
    assert filters
    assert all(each.any() for each in filters)


@pytest.mark.parametrize(
    ("beside", "clip", "most"), [(False, None, 1), (False, False, 5), (True, None, 5), (True, True, 1)]
)
def test_rewards_are_clipped_for_learning_alone(beside, clip, most, tmp_path):
    options = {"env_kwargs": {"beside": beside, "pay": 5.0}, "clip_rewards": clip, "capture": False}
    train("dqn", CAMERA, tmp_path, frames=32, n_step=1, flat_images=False, **options)
    assert table_of(tmp_path)["next", "reward"].max() == most
    assert metrics(tmp_path)[-1]["train_return"] > 3


@pytest.mark.parametrize(
    ("algorithm", "actors", "options"),
    [("ppo", 0, {"envs": 8, "sequence": 2}), ("dqn", 1, {"sequence": 4, "burn_in": 1})],
)
def test_a_recurrent_run_trains_its_memory_and_resumes(algorithm, actors, options, tmp_path):
    options = options | {"recurrent": True, "frames": 96, "env_kwargs": {"wait": 2}}
    first = train(algorithm, RECALL, tmp_path, actors=actors, **options)
    before = torch.load(tmp_path / "last.pt")
    assert (
        train(
            algorithm, RECALL, tmp_path, **options | {"resume": True, "frames": 160, "capture": False}
        ).updates
        > first.updates
    )
    after = torch.load(tmp_path / "last.pt")
    (memory,) = (name for name in after if "weight_hh" in name)
    assert not torch.equal(before[memory], after[memory])
    with pytest.raises(SettingsError, match="has recurrent=True"):
        train(algorithm, RECALL, tmp_path, resume=True, env_kwargs={"wait": 2})


@pytest.mark.parametrize(
    ("algorithm", "actors", "keywords"), [("dqn", 1, {}), ("sac", 0, CONTINUOUS | {"batched": False})]
)
def test_hindsight_gives_the_rewards_of_the_new_goals(algorithm, actors, keywords, tmp_path, monkeypatch):
    batches, replay = [], rlrs.recipes.replay

    def watched(*arguments, **options):
        for batch in replay(*arguments, **options):
            batches.append(batch.select("next", "desired_goal").clone())
            yield batch

    monkeypatch.setattr(rlrs.recipes, "replay", watched)
    options = {"hindsight": True, "env_kwargs": keywords | {"bits": 12}, "n_step": 1, "capture": False}
    options["log_info"] = ("is_success",)
    train(algorithm, BITS, tmp_path, frames=96, actors=actors, **options)
    train(algorithm, BITS, tmp_path, frames=128, resume=True, **options)
    rows = torch.cat(batches)
    reached = (rows["next", "achieved_goal"] == rows["desired_goal"]).all(-1)
    assert torch.equal(rows["next", "reward"][:, 0], reached.float() - 1)
    assert 0.1 < reached.float().mean() < 0.8
    assert [row["info/is_success"] for row in metrics(tmp_path)] == [0, 0]


@pytest.mark.parametrize(("algorithm", "actors"), [("td3", 0), ("ppo", 2)])
def test_training_returns_and_infos_are_those_of_the_episodes(algorithm, actors, tmp_path, caplog):
    options = {"env_kwargs": '{"pay": 3}', "log_info": ("time", "costs/fuel", "absent"), "capture": False}
    assert train(algorithm, COUNTING, tmp_path, actors=actors, **options).mean_return == 12
    names = "train_return", "train_episodes", "info/time", "info/costs/fuel", "info/absent"
    found = [[row[name] for name in names] for row in metrics(tmp_path)]
    np.testing.assert_array_equal(found, [[12, 32, 4, 0.5, np.nan]] * 2)
    assert not (tmp_path / ".episodes").exists()


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("sac", COUNTING, {"recurrent": True}, "sac cannot use --recurrent"),
        ("ppo", BITS, {"hindsight": True}, "ppo cannot use --hindsight"),
        ("dqn", BITS, {"hindsight": True, "recurrent": True}, "do not combine"),
        ("dqn", "CartPole-v1", {"hindsight": True}, "achieved_goal"),
        ("dqn", "CartPole-v1", {"life_loss": True}, "--life-loss.* for Atari"),
        ("dqn", "CartPole-v1", {"burn_in": 2}, "--burn-in has no effect without --recurrent"),
        ("dqn", "CartPole-v1", {"recurrent": True, "sequence": 5}, "--sequence must divide"),
        ("ppo", "CartPole-v1", {"recurrent": True}, "--sequence must divide"),
        ("ppo", "CartPole-v1", {"clip_actions": True}, "--clip-actions.* for continuous"),
        (
            "ppo",
            CAMERA,
            {"normalize_obs": True, "flat_images": False, "env_kwargs": {"beside": False}},
            "only images",
        ),
        ("ppo", COUNTING, {"env_kwargs": "{pay: 3}"}, "must be a JSON object.*double quotes"),
        ("ppo", COUNTING, {"env_kwargs": "[3]"}, "must be a JSON object"),
        ("ppo", COUNTING, {"env_kwargs": {"wage": 3}}, "--env-kwargs.*unexpected keyword argument 'wage'$"),
        ("ppo", COUNTING, {"log_info": "name"}, "single numbers, but 'name' is 'text'"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(algorithm, env, options, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        train(algorithm, env, tmp_path, **options)


def test_shuffled_sequences_start_with_a_ratio_of_one(tmp_path, monkeypatch):
    ratios, forward = [], ClipPPOLoss.surrogate_terms

    def watched(loss, log_ratio, *others):
        ratios.append(log_ratio.detach().exp())
        return forward(loss, log_ratio, *others)

    monkeypatch.setattr(ClipPPOLoss, "surrogate_terms", watched)
    options = {"recurrent": True, "normalize_obs": True, "envs": 2, "sequence": 4, "lr": 0, "capture": False}
    train("ppo", RECALL, tmp_path, frames=64, **options)
    torch.testing.assert_close(torch.stack(ratios), torch.ones(8, 4, 4, 1))


def test_hindsight_takes_single_steps_unless_told_otherwise():
    steps = [dqn.Settings.for_env(BITS, hindsight=True, **given).n_step for given in ({}, {"n_step": 2})]
    assert steps == [1, 2]


def test_a_recipe_that_reads_one_vector_does_not_overlook_a_camera():
    with pytest.raises(SettingsError, match="pixels"):
        rlrs.recipes.observation_size(make_env(dqn.Settings(CAMERA, flat_images=False)))


@pytest.mark.parametrize(
    ("flags", "keys"), [([], ["pixels", "observation"]), (["--flat-images"], ["observation"])]
)
def test_the_command_convolves_a_camera_unless_told_not_to(flags, keys, tmp_path):
    found = []

    def look(settings):
        found.append(rlrs.recipes.observation_keys(make_env(settings)))
        return rlrs.recipes.Result(tmp_path, 0, 0, 1, 1, 1, 1)

    for seeds in ([], ["--seeds", "1", "2"]):
        assert rlrs.recipes.command(dqn.Settings, look, [CAMERA, *flags, *seeds]) == 0
    assert found == [keys] * 3


def test_arguments_make_a_task_without_the_usual_target():
    options = [{"env_kwargs": {"g": 2}}, {"env_kwargs": '{"g": 2}', "target": -9}, {"env_kwargs": "{ }"}, {}]
    assert [dqn.Settings.for_env("Pendulum-v1", **each).target for each in options] == [None, -9, -200, -200]
