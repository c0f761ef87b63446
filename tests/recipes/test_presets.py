"""The published settings of PPO, against their equations."""

import copy
import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import rlrs
from rlrs.recipes import NormalizedObservation, NormalizedRewards, SettingsError, make_env, ppo, sac
from tests.recipes.short import metrics

COUNTING = "tests.recipes.tasks:CountingTask-v0"


@pytest.fixture(autouse=True)
def _no_curve(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def mujoco(folder, **options):
    short = {"frames": 96, "frames_per_batch": 32, "batch_size": 32, "epochs": 2, "hidden": (8, 8)}
    short |= {"eval_episodes": 1, "final_episodes": 1, "progress": False, "env_kwargs": {"pay": 7}}
    return ppo.Settings.for_env(COUNTING, preset="mujoco", folder=folder, **short | options)


def test_an_option_beats_its_preset():
    settings = ppo.Settings.for_env("Pendulum-v1", preset="MuJoCo", lr=0.5, normalize_obs=False)
    assert (settings.lr, settings.normalize_obs, settings.normalize_reward) == (0.5, False, True)
    with pytest.raises(SettingsError, match="sac has no --preset mujoco"):
        sac.Settings.for_env("Pendulum-v1", preset="mujoco")


def test_the_statistics_are_those_of_all_the_rows():
    torch.manual_seed(0)
    rows, layer = torch.randn(300, 2) * torch.tensor([0.01, 50]) + 3, NormalizedObservation(2)
    for part in rows.split([1, 99, 200]):
        layer.update(part)
    torch.testing.assert_close(
        layer(rows), (rows - rows.mean(0)) / rows.std(0, correction=0), atol=0.05, rtol=0.02
    )


def test_rewards_are_divided_by_the_deviation_of_the_returns_so_far():
    torch.manual_seed(0)
    reward, done = torch.randn(3, 20, 1) + 2, torch.rand(3, 20, 1) < 0.2
    steps, scale = TensorDict({"next": {"reward": reward, "done": done}}, [3, 20]), NormalizedRewards(0.9)
    found = torch.cat([scale(part.clone())["next", "reward"] for part in steps.split([7, 13], 1)], 1)
    returns, seen = torch.zeros(3, 1), []
    for time in range(20):
        seen.append(returns := 0.9 * returns + reward[:, time])
        expected = (reward[:, time] / torch.cat(seen).std(correction=0)).clamp(-10, 10)
        torch.testing.assert_close(found[:, time], expected, rtol=2e-3, atol=0)
        returns = returns * ~done[:, time]


def test_the_first_weights_are_orthogonal_with_the_published_gains():
    policy = ppo.make_policy(mujoco(None), make_env(COUNTING))
    layers = [each for each in policy.modules() if isinstance(each, nn.Linear)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, 0.01], strict=True):
        np.testing.assert_allclose(torch.linalg.svdvals(layer.weight.detach()), gain, rtol=1e-4)
        assert not layer.bias.any()


def test_each_update_is_the_published_one(tmp_path, monkeypatch):
    first_ratios, captured, enter = [], rlrs.recipes.Run.captured, rlrs.recipes.Run.__init__
    parts = {}

    def noted(run, settings, policy, **given):
        parts.update(given)
        enter(run, settings, policy, **given)

    def checked(run, function):
        def update(batch):
            actor, critic = copy.deepcopy((parts["loss"].actor_network, parts["loss"].critic_network))
            loc, scale = actor[0].module(batch["observation"])
            log_prob = torch.distributions.Normal(loc, scale).log_prob(batch["action"]).sum(-1)
            ratio, advantage = (log_prob - batch["action_log_prob"]).exp(), batch["advantage"][:, 0]
            advantage = (advantage - advantage.mean()) / advantage.std()
            objective = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
            value, old, target = (
                critic.module(batch["observation"]),
                batch["state_value"],
                batch["value_target"],
            )
            error = torch.max((value - target) ** 2, (old + (value - old).clamp(-0.2, 0.2) - target) ** 2)
            weights = [*actor.parameters(), *critic.parameters()]
            expected = torch.autograd.grad(objective + 0.5 * 0.5 * error.mean(), weights)
            expected = torch.cat([each.flatten() for each in expected])
            losses = function(batch)
            found = torch.cat([each.grad.flatten() for each in parts["loss"].parameters()])
            torch.testing.assert_close(found, expected * min(1, 0.5 / expected.norm()), rtol=1e-3, atol=1e-5)
            assert batch["action"].abs().max() > 0.5
            assert parts["optimizer"].param_groups[0]["lr"] == pytest.approx(0.05 * (1 - run.frames / 96))
            first_ratios.extend([ratio.detach()] if run.updates % 2 == 0 else [])
            return losses

        return update if function.__name__ == "update" else captured(run, function)

    monkeypatch.setattr(rlrs.recipes.Run, "__init__", noted)
    monkeypatch.setattr(rlrs.recipes.Run, "captured", checked)
    ppo.train(mujoco(tmp_path, lr=0.05, capture=False))
    torch.testing.assert_close(torch.stack(first_ratios), torch.ones(3, 32))


@pytest.mark.filterwarnings("error::rlrs.CaptureWarning")
def test_statistics_count_training_frames_alone_and_survive_a_resume(tmp_path, monkeypatch):
    captured, capture = [], rlrs.capture
    monkeypatch.setattr(rlrs, "capture", lambda each: captured.append(capture(each)) or captured[-1])
    result = ppo.train(mujoco(tmp_path, epochs=5, eval_every=32))
    assert captured[0].report().replays >= result.updates // 2
    assert captured[0].report().in_torch == {}
    assert ppo.train(mujoco(tmp_path, frames=160, resume=True, capture=False)).mean_return == 28
    assert {row["train_return"] for row in metrics(tmp_path)} == {28}
    saved = {name.split(".")[-1]: each for name, each in torch.load(tmp_path / "last.pt").items()}
    assert saved["count"] == 160
    assert saved["mean"][0].item() == pytest.approx(101.5)
    assert int(torch.load(tmp_path / "checkpoint.pt")["parts"]["rewards"]["sums"][0]) == 160
