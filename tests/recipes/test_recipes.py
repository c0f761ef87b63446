"""Short runs of every recipe. Whether they reach their targets is for benches/learn.py."""

import json
import math
import multiprocessing
import shutil

import gymnasium
import numpy as np
import pytest
import torch

import rlrs
from rlrs.recipes import SettingsError, dqn, evaluate, make_env
from tests.recipes.short import metrics, train
from tests.record.stand_ins import install_wandb


class Guess(gymnasium.Env):
    """One step, which pays 1 for the action that matches a sign, and nothing for the opposite."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, continuous):
        box = gymnasium.spaces.Box(2, 6, (1,), np.float64)
        self.action_space = box if continuous else gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1.0, 1.0], 1)
        return self.sign, {}

    def step(self, action):
        assert self.action_space.contains(action)
        guess = (action[0] - 4) / 2 if np.ndim(action) else 2 * action - 1
        return self.sign, (1 + guess * self.sign[0]) / 2, True, False, {}


gymnasium.register("GuessIndex-v0", Guess, kwargs={"continuous": False})
gymnasium.register("GuessNumber-v0", Guess, kwargs={"continuous": True})


def weights(folder):
    return torch.cat([value.flatten() for value in torch.load(folder / "policy.pt").values()])


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("dqn", "GuessIndex-v0"), ("ppo", "GuessIndex-v0")]
    + [(algorithm, "GuessNumber-v0") for algorithm in ("sac", "td3", "ddpg", "ppo")],
)
def test_each_recipe_learns_a_one_step_task_and_stops_at_the_target(algorithm, env, tmp_path):
    options = {"frames": 8_000, "lr": 0.01, "eval_episodes": 10, "final_episodes": 30, "target": 0.9}
    result = train(algorithm, env, tmp_path, hidden=(32, 32), **options)
    assert result.mean_return >= 0.9
    assert result.frames == metrics(tmp_path)[-1]["frames"] < 8_000
    assert json.loads((tmp_path / "result.json").read_text())["mean_return"] == result.mean_return


RUNS = [("dqn", "CartPole-v1"), ("ppo", "CartPole-v1")]
RUNS += [(algorithm, "Pendulum-v1") for algorithm in ("sac", "td3", "ddpg", "ppo")]


@pytest.mark.filterwarnings("error::rlrs.CaptureWarning")
@pytest.mark.parametrize(("algorithm", "env"), RUNS)
def test_a_captured_run_is_the_eager_one_and_leaves_nothing_to_torch(algorithm, env, tmp_path, monkeypatch):
    captured, capture = [], rlrs.capture
    monkeypatch.setattr(rlrs, "capture", lambda each: captured.append(capture(each)) or captured[-1])
    eager = train(algorithm, env, tmp_path / "eager", capture=False, frames=384)
    assert not captured
    result = train(algorithm, env, tmp_path / "captured", frames=384)
    assert captured[0].report().replays >= result.updates // 2
    assert [each.report().in_torch for each in captured] == [{}] * len(captured)
    assert result.mean_return == pytest.approx(eager.mean_return, rel=1e-3)
    torch.testing.assert_close(weights(result.folder), weights(eager.folder), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("algorithm", "env"), [RUNS[0], RUNS[2], RUNS[-1]])
def test_a_run_without_actors_repeats_exactly(algorithm, env, tmp_path):
    # A process of their own: other work in this one can make a call eager, which rounds differently.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seeds = enumerate((1, 1, 2))
        runs = [pool.apply(train, (algorithm, env, tmp_path / str(i)), {"seed": seed}) for i, seed in seeds]
    first, again, other = (weights(run.folder) for run in runs)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert runs[0].mean_return == runs[1].mean_return


@pytest.mark.parametrize("actors", [0, 2])
def test_the_replay_ratio_is_kept(actors, tmp_path):
    result = train("td3", "Pendulum-v1", tmp_path, frames=1024, actors=actors)
    assert result.frames == len(rlrs.open(tmp_path / "replay")) == 1024
    # At the end, the learner uses up its slack: one batch of frames for each actor.
    assert result.updates == 2 * (1024 - 64 + 32 * actors) // 16 + 1


def test_ppo_shares_its_environments_among_actors(tmp_path):
    result = train("ppo", "CartPole-v1", tmp_path, actors=2, entropy=0.01)
    assert (result.frames, result.updates) == (256, 256 // 16 * 2)
    assert [row["frames"] for row in metrics(tmp_path)] == [128, 256]


def test_the_best_policy_is_kept_and_judged_on_new_episodes(tmp_path, monkeypatch):
    scores, seen = iter([1.0, 9.0, 5.0, 7.0, 3.0]), []

    def scripted(player, env, episodes, seed, max_steps):
        seen.append((seed, torch.cat([value.flatten() for value in player.policy.state_dict().values()])))
        return torch.full((episodes,), next(scores))

    monkeypatch.setattr("rlrs.recipes._run.Player.play", scripted)
    assert train("ppo", "CartPole-v1", tmp_path, frames=384).mean_return == 7
    seeds, played = zip(*seen, strict=True)
    assert [torch.equal(each, weights(tmp_path)) for each in played] == [False, True, False, True, False]
    assert len(set(seeds)) == 4


@pytest.mark.parametrize(("algorithm", "env"), [("sac", "Pendulum-v1"), ("ppo", "CartPole-v1")])
def test_a_finished_run_goes_on_with_more_frames(algorithm, env, tmp_path):
    first = train(algorithm, env, tmp_path)
    before = metrics(tmp_path)
    assert train(algorithm, env, tmp_path, resume=True).updates == first.updates
    second = train(algorithm, env, tmp_path, resume=True, frames=512)
    assert second.frames == 512
    np.testing.assert_equal(metrics(tmp_path)[: len(before)], before)
    optimizer = torch.load(tmp_path / "checkpoint.pt")["parts"]["optimizer"]
    assert optimizer["state"][0]["step"] == second.updates > first.updates
    with pytest.raises(SettingsError, match=r"hidden=\(8,\)"):
        train(algorithm, env, tmp_path, resume=True, hidden=(9,))


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [("ppo", "clip", 0.1), ("ppo", "entropy", 0.5), ("sac", "alpha_init", 5.0)],
)
def test_a_setting_that_the_checkpoint_would_overrule_cannot_change(algorithm, name, value, tmp_path):
    train(algorithm, "Pendulum-v1", tmp_path, frames=32)
    with pytest.raises(SettingsError, match=f"has {name}="):
        train(algorithm, "Pendulum-v1", tmp_path, resume=True, **{name: value})


def test_a_run_whose_table_and_policy_were_deleted_counts_on_from_its_checkpoint(tmp_path):
    train("dqn", "CartPole-v1", tmp_path)
    shutil.rmtree(tmp_path / "replay")
    (tmp_path / "policy.pt").unlink()
    assert train("dqn", "CartPole-v1", tmp_path, resume=True).frames == 256
    assert train("dqn", "CartPole-v1", tmp_path, resume=True, frames=384).frames == 384
    assert rlrs.open(tmp_path / "replay").write_count == 128
    assert train("dqn", "CartPole-v1", tmp_path, resume=True, frames=448).frames == 448
    assert rlrs.open(tmp_path / "replay").write_count == 192


def test_a_first_return_of_nan_is_not_the_best_for_ever(tmp_path, monkeypatch):
    scores = iter([math.nan, 1.0, 1.0])
    monkeypatch.setattr("rlrs.recipes._run.Player.play", lambda *arguments: torch.tensor([next(scores)]))
    train("ppo", "CartPole-v1", tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt")["best"] == 1


def test_settings_of_kindred_types_are_saved_as_plain_ones(tmp_path):
    options = {"hidden": [4], "frames": 32.0, "seed": np.int64(3), "lr": np.float32(0.5)}
    train("dqn", "CartPole-v1", tmp_path, device=torch.device("cpu"), **options)
    saved = json.loads((tmp_path / "settings.json").read_text())
    assert repr([saved[name] for name in [*options, "device"]]) == "[[4], 32, 3, 0.5, 'cpu']"


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden", 4), ("batch_size", 2.5), ("frames", math.inf), ("lr", "1"), ("seed", None), ("logger", "os")],
)
def test_a_setting_of_another_type_is_refused_by_name(name, value):
    with pytest.raises(SettingsError, match=f"{name} must be"):
        dqn.Settings("CartPole-v1", **{name: value})


class Levers(Guess):
    def __init__(self, action_space):
        self.action_space = action_space

    def step(self, action):
        return self.sign, 0.0, True, False, {}


for name, high in {"Unequal": [1, 100], "Stuck": [1, 0], "Endless": [1, np.inf]}.items():
    space = gymnasium.spaces.Box(np.float32([0, 0]), np.float32(high))
    gymnasium.register(f"{name}Levers-v0", Levers, kwargs={"action_space": space})


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_td3_smooths_each_target_action_by_its_own_range(tmp_path, monkeypatch):
    actions, make_critic = [], rlrs.recipes.critic

    def watched(settings, env):
        critic = make_critic(settings, env)
        critic.module.register_forward_pre_hook(
            lambda _, inputs: None if torch.is_grad_enabled() else actions.append(inputs[1])
        )
        return critic

    monkeypatch.setattr(rlrs.recipes, "critic", watched)
    # With weights of zero that never learn, only the noise moves a target action.
    monkeypatch.setattr(
        torch.nn.Linear, "reset_parameters", lambda layer: [p.data.zero_() for p in layer.parameters()]
    )
    train("td3", "UnequalLevers-v0", tmp_path, lr=0, actor_every=1000)
    spread = torch.cat(actions).std(0)
    torch.testing.assert_close(spread, torch.tensor([0.1, 10.0]), rtol=0.15, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")
@pytest.mark.parametrize(
    ("env", "message"), [("StuckLevers-v0", "equal bounds"), ("EndlessLevers-v0", "or a bounded vector")]
)
def test_actions_without_a_squashed_density_are_refused(env, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        train("ppo", env, tmp_path)


def test_dqn_on_pong_stores_single_frames_and_samples_stacks(tmp_path):
    pytest.importorskip("ale_py")
    options = {"frames": 96, "batch_size": 8, "samples_per_frame": 1, "eval_episodes": 1, "final_episodes": 1}
    result = train("dqn", "ALE/Pong-v5", tmp_path, capacity=200, n_step=1, **options)
    assert result.updates == 5
    assert math.isfinite(metrics(tmp_path)[-1]["loss"])
    table = rlrs.open(tmp_path / "replay", rate_limiter=None)
    assert table["pixels"].shape == (96, 84, 84)
    batch = table.sample(32)
    assert (batch["pixels"].shape, batch["pixels"].dtype) == ((32, 4, 84, 84), torch.uint8)
    assert torch.equal(batch["pixels"][:, 1:], batch["next", "pixels"][:, :-1])
    assert not torch.equal(batch["pixels"], batch["next", "pixels"])


@pytest.mark.parametrize("env", ["Blackjack-v1", "FrozenLake-v1"])
def test_tuples_and_indices_are_observed_as_vectors(env, tmp_path):
    assert train("dqn", env, tmp_path).updates == 25
    rows = rlrs.open(tmp_path / "replay")["observation"]
    assert rows.shape == (256, gymnasium.spaces.flatdim(gymnasium.make(env).observation_space))
    assert rows.dtype == torch.float32


def test_sac_runs_on_dm_control(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip("dm_control")
    assert 0 <= train("sac", "dm_control/cartpole-swingup", tmp_path).mean_return <= 20


def test_evaluation_equals_episodes_of_the_bare_simulator():
    torch.manual_seed(0)
    policy = dqn.make_policy(dqn.Settings("CartPole-v1"), make_env("CartPole-v1"))
    expected = []
    for seed in range(7, 7 + 102):
        env = gymnasium.make("CartPole-v1")
        env.reset(seed=seed)
        observation, total, ended = env.reset()[0], 0, False
        while not ended:
            action = policy[0].module(torch.from_numpy(observation)).argmax().item()
            observation, reward, terminated, truncated, _ = env.step(action)
            total, ended = total + reward, terminated or truncated
        expected.append(total)
    assert evaluate(policy, "CartPole-v1", 102, 7).tolist() == expected
    assert len(set(expected)) > 1


def test_metrics_reach_the_logger_and_the_curve_is_drawn(tmp_path, monkeypatch):
    run = install_wandb(monkeypatch)
    train("dqn", "CartPole-v1", tmp_path, logger="wandb")
    rows = metrics(tmp_path)
    assert [(row["step"], row["return"]) for row in run.rows] == [(r["frames"], r["return"]) for r in rows]
    assert run.settings["env"] == "CartPole-v1"
    assert run.finished
    pytest.importorskip("matplotlib")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
