"""``rlrs.load_policy``, ``rlrs export``, and ``rlrs eval`` with ``--last`` and ``--video``."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import rlrs
from rlrs import recipes
from rlrs.cli import main
from rlrs.recipes import _saved
from rlrs.recipes._observations import Inputs
from tests.cli import worlds
from tests.cli.commands import one_line, quick
from tests.recipes.short import metrics

pytestmark = pytest.mark.usefixtures("_no_curve")
WORLD = "tests.cli.worlds:World-v0"


def train(algorithm, kind, *flags, **keywords):
    """Returns the simulator."""
    keywords |= {"kind": kind, "discrete": keywords.get("discrete", algorithm == "dqn")}
    options = {"frames": 16, "frames_per_batch": 16, "env_kwargs": json.dumps(keywords)}
    options |= {"envs": 1, "epochs": 1} if algorithm == "ppo" else {"random_frames": 16, "capacity": 64}
    assert main([*quick(algorithm, WORLD, **options), *flags]) == 0
    return worlds.World(**keywords)


def evaluated(capsys, *options, episodes=3):
    capsys.readouterr()
    assert (
        main(["eval", "run", "--episodes", str(episodes), "--seed", "5", "--json", "--no-capture", *options])
        == 0
    )
    return json.loads(capsys.readouterr().out)["returns"]


def episode(policy, env, seed, steps=10**6):
    """A bare loop. An evaluation plays the episode after the one that its seed starts."""
    env.reset(seed=seed)
    (observation, _), rows = env.reset(), []
    policy.reset()
    for _ in range(steps):
        action = policy(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward))
        observation = following
        if terminated or truncated:
            break
    return rows


def returns_of(policy, env, steps=10**6):
    found = [sum(reward for *_, reward in episode(policy, env, seed, steps)) for seed in (5, 6, 7)]
    return pytest.approx(found, rel=1e-4, abs=1e-4)


def as_batch(observations):
    return tree_map(lambda *each: torch.from_numpy(np.stack(each)), *observations)


def unpack(algorithm):
    with tarfile.open(
        Path(__file__).parents[1] / f"compatibility/format-1/run-{algorithm}.tar.xz"
    ) as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize(
    "case",
    [
        "ppo doubles --preset mujoco",
        "dqn index",
        "td3 dict",
        "sac tuple",
        "ddpg camera",
        "ppo dict --recurrent --normalize-obs",
        "sac goal --hindsight",
    ],
)
def test_a_bare_loop_has_the_returns_of_eval(case, capsys):
    env = train(*case.split())
    assert evaluated(capsys) == returns_of(rlrs.load_policy("run"), env)


_WITH_TORCH_ALONE = """
import sys
sys.modules.update(rlrs=None, tensordict=None, gymnasium=None)
import torch
for name in sys.argv[1:]:
    program, steps = torch.export.load(f"{name}.pt2"), torch.load(f"{name}.pt")
    policy, example = program.module(), program.example_inputs[0]
    for rows in (1, 3):
        state = [torch.zeros(rows, each.shape[1]) for each in example[1:]]
        for observation, expected in steps[rows]:
            action = policy(observation, *state)
            action, *state = action if state else [action]
            torch.testing.assert_close(action, expected, rtol=1e-4, atol=1e-5)
print("played")
"""


def test_an_exported_file_plays_any_batch_with_torch_alone():
    cases = {"recurrent": ("ppo", "camera", "--recurrent", "--normalize-obs"), "plain": ("dqn", "dict")}
    for name, case in cases.items():
        env, policy = train(*case), rlrs.load_policy("run", last=True)
        assert main(["export", "run", f"{name}.pt2", "--last"]) == 0
        episodes, steps = [episode(policy, env, seed) for seed in range(3)], {1: [], 3: []}
        for rows, found in steps.items():
            for step in zip(*episodes[:rows], strict=True):
                observations, actions, _ = zip(*step, strict=True)
                found.append((dict(reversed(as_batch(observations).items())), as_batch(actions)))
        torch.save(steps, f"{name}.pt")
        os.rename("run", name)
    done = subprocess.run([sys.executable, "-c", _WITH_TORCH_ALONE, *cases], capture_output=True, text=True)
    assert done.stdout == "played\n", done.stderr

    exported, good = torch.export.load("plain.pt2").module(), steps[3][0][0]
    for bad in ({"m": good["m"] + 3}, {"a": good["a"] / 0}, {"z": good["z"].long()}, {"z": good["z"][:, :1]}):
        with pytest.raises((AssertionError, RuntimeError)):
            exported(good | bad)


def test_an_observation_is_taken_in_any_spelling_and_a_wrong_one_is_named():
    good = train("td3", "dict").reset(seed=0)[0]
    policy = rlrs.load_policy(Path("run"))
    expected = policy(good)
    assert not np.array_equal(policy(good | {"a": good["z"], "z": good["a"]}), expected)
    flipped = {"z": good["z"][::-1].copy()[::-1].astype(np.float64), "m": float(good["m"])}
    spellings = dict(reversed(good.items())), good | flipped, tree_map(torch.tensor, good)
    for same in (*spellings, tree_map(lambda each: each.tolist(), good)):
        assert np.array_equal(policy(same), expected)
    for wrong, message in [
        ((good, {}), "must be a dict"),
        ({"z": good["z"]}, r"keys \['z', 'a', 'm'\], but got the keys \['z'\]"),
        (good | {"b": 0}, "keys"),
        (good | {"a": good["a"][None]}, r"\['a'\] must have shape \(2,\), but got \(1, 2\)"),
        (good | {"a": [0, np.nan]}, "finite"),
        (good | {"a": [0, 1e300]}, "finite"),
        (good | {"z": (good["z"], {})}, "reset returns"),
        (good | {"z": ["1", "2"]}, "numbers"),
        (good | {"m": 3}, "from 0 to 2"),
        (good | {"m": -1}, "from 0 to 2"),
        (good | {"m": 0.5}, "whole"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy(wrong)


def test_a_stack_of_frames_remembers_until_reset_and_takes_only_bytes():
    env, policy = train("td3", "image"), rlrs.load_policy("run")
    first, second = (env.observation_space.sample() for _ in range(2))
    alone = policy(second)
    policy.reset()
    policy(first)
    assert not np.array_equal(policy(second), alone)
    policy.reset()
    for wrong in (first / 255, first.transpose(2, 0, 1), first.astype(int) + 256):
        with pytest.raises(ValueError, match="observation must"):
            policy(wrong)
    assert np.array_equal(policy(second.astype(int)), alone)


def test_a_policy_takes_dm_controls_own_observations(capsys):
    suite = pytest.importorskip("dm_control.suite")
    assert main(quick("td3", "dm_control/walker-walk", frames=32, eval_steps=5)) == 0
    env, policy = suite.load("walker", "walk"), rlrs.load_policy("run")
    env.task.random.seed(5)
    env.reset()
    step, total = env.reset(), 0
    for _ in range(5):
        step = env.step(policy(step.observation))
        total += step.reward
    assert evaluated(capsys, episodes=1) == pytest.approx([total], rel=1e-5)


def test_a_policy_makes_the_atari_game_that_its_run_played():
    pytest.importorskip("ale_py")
    options = {
        "frames": 8,
        "frames_per_batch": 8,
        "envs": 1,
        "epochs": 1,
        "eval_steps": 1,
        "final_episodes": 1,
    }
    assert main([*quick("ppo", "ALE/Breakout-v5", eval_episodes=1, **options), "--preset", "atari"]) == 0
    policy, saved = rlrs.load_policy("run"), _saved.read(Path("run"))
    env = recipes.make_env(saved.settings, 1)
    env.set_seed(5)
    steps = env.rollout(12, saved.policy)[0]
    observations, actions, _ = zip(*episode(policy, policy.make_simulator(), 5, 12), strict=True)
    assert list(actions) == steps["action"].tolist()
    frames = Inputs(policy.observation_space)(as_batch(observations))["pixels"]
    assert torch.equal(frames, steps["pixels"][:, -1:])


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_run_of_the_release_is_deployed_and_its_last_policy_is_its_checkpoints(algorithm, capsys):
    unpack(algorithm)
    name = "CartPole-v1"
    assert evaluated(capsys) == returns_of(rlrs.load_policy("run"), gymnasium.make(name), 200)
    from_checkpoint = evaluated(capsys, "--last")
    assert (
        main(["train", algorithm, name, "--folder", "run", "--resume", "--no-progress", "--no-capture"]) == 0
    )
    os.remove("run/checkpoint.pt")
    assert evaluated(capsys, "--last") == from_checkpoint
    os.remove("run/last.pt")
    assert "no last policy" in one_line(["eval", "run", "--last"], 2, capsys)


class Steady(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.push = torch.nn.Parameter(torch.zeros(1))

    def forward(self, step):
        return step.set("action", self.push.expand(len(step), 1).clone())


def test_a_run_reports_its_last_policy_and_its_training_episodes(capsys):
    """Standing still costs nothing in this environment, and a push costs a tenth of its square."""
    options = {"frames": 30, "eval_every": 10, "eval_episodes": 1, "final_episodes": 2, "eval_steps": 10}
    options |= {"folder": "run", "capture": False, "progress": False, "log_info": ("won",)}
    policy = Steady()
    with recipes.Run(recipes.RunSettings("MountainCarContinuous-v0", **options), policy) as run:
        run.episodes_ended([1.0, 2.0], {"won": [1.0, float("nan")]})
        run.episodes_ended(torch.tensor([6.0]), {"won": [False]})
        run.advance(10)
        policy.push.data.fill_(0.5)
        run.episodes_ended([])
        run.advance(20)
        run.episodes_ended(np.array([4]))
        run.advance(30)
        result = run.finish()
    assert (result.mean_return, result.last_mean_return, policy.push) == (0, pytest.approx(-0.25), 0)
    assert json.loads(Path("run/result.json").read_text())["last_mean_return"] == result.last_mean_return
    assert evaluated(capsys) == [0] * 3
    assert evaluated(capsys, "--last") == pytest.approx([-0.25] * 3)
    assert rlrs.load_policy("run", last=True)([0, 0]).tolist() == [0.5]
    found = [
        [row[name] for name in ("train_return", "train_episodes", "info/won")] for row in metrics(Path("run"))
    ]
    np.testing.assert_equal(found, [[3, 3, 0.5], [np.nan, 0, np.nan], [4, 1, np.nan]])


@pytest.mark.parametrize(("length", "steps"), [(6, range(7)), (21, [*range(0, 21, 4), 21])])
def test_a_video_shows_the_first_episode_to_its_end(length, steps, capsys, monkeypatch):
    image = pytest.importorskip("PIL.Image")
    monkeypatch.setattr("rlrs.cli._video._MOST_FRAMES", 8)
    train("ppo", "doubles", "--eval-steps", "50", length=length)
    returns = evaluated(capsys, "--video", "Play.GIF")
    assert returns == evaluated(capsys)
    with image.open("Play.GIF") as video:
        frames = [video.seek(index) or np.array(video.convert("RGB")) for index in range(video.n_frames)]
    assert [(frame[0] == (255, 0, 0)).all(-1).sum() for frame in frames] == list(steps)
    assert frames[-1][-1, 0, 0] == round(128 + 10 * returns[0])


def test_a_video_may_be_an_mp4(capsys):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    train("ppo", "doubles")
    evaluated(capsys, "--video", "play.mp4")
    assert ffmpeg.count_frames_and_secs("play.mp4")[0] == 7


def test_a_mistake_gets_one_line_and_leaves_nothing(capsys, monkeypatch):
    train("ppo", "doubles")
    os.mkdir("folder.pt2")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    monkeypatch.setattr(worlds.World, "render", lambda self: None)
    for words, message in {
        "export folder.pt2 policy.pt2": "not a run's folder",
        "export run/policy.pt policy.pt2": "not a run's folder",
        "export run run/policy.pt": "must end in .pt2",
        "export run folder.pt2": "it is a folder",
        "export run gone/policy.pt2": "there is no folder 'gone'",
        "export run policy.pt2 --env Gone-v0": "Cannot make the environment",
        "eval run --video play.avi": "must end in .gif or .mp4",
        "eval run --video play.mp4": "pip install 'rlrs[video]'",
        "eval run --video gone/play.gif": "there is no folder 'gone'",
        "eval run --video play.gif": "gives no RGB image",
    }.items():
        assert message in one_line(words.split(), 2, capsys)
    weights = torch.load("run/last.pt")
    torch.save({name: each * torch.nan for name, each in weights.items()}, "run/last.pt")
    assert "last.pt' has diverged" in one_line(["export", "run", "policy.pt2", "--last"], 1, capsys)
    assert sorted(os.listdir()) == ["folder.pt2", "run"]
    with pytest.raises(ValueError, match="not a run's folder"):
        rlrs.load_policy("gone")
