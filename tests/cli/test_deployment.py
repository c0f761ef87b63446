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
from rlrs.cli import _video, main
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
    if case.startswith("ppo"):
        # A kill has left last.pt ahead of the checkpoint, which has the policy with its statistics.
        last = torch.load("run/last.pt")
        torch.save({name: each + 1 for name, each in last.items()}, "run/last.pt")
        os.remove("run/result.json")
        train(*case.split(), "--resume")
        torch.testing.assert_close(torch.load("run/last.pt"), last, rtol=0, atol=0)


_ALONE = "import sys; sys.modules.update(rlrs=None, tensordict=None, gymnasium=None)"
_PLAY_EXPORTED = """
import pathlib, torch
for name in (each.stem for each in pathlib.Path().glob("*.pt2")):
    program, steps = torch.export.load(f"{name}.pt2"), torch.load(f"{name}.pt")
    policy, example = program.module(), program.example_inputs[0]
    for rows in (1, 3):
        state = [torch.zeros(rows, each.shape[1]) for each in example[1:]]
        for observation, expected in steps[rows]:
            action = policy(observation, *state)
            action, *state = action if state else [action]
            torch.testing.assert_close(action, expected, rtol=1e-4, atol=1e-5)
    print(name)
"""


def export(name, *case):
    """Writes a policy, and the steps that it must repeat. Returns a batch of observations."""
    env, policy = train(*case), rlrs.load_policy("run", last=True)
    assert main(["export", "run", f"{name}.pt2", "--last"]) == 0
    episodes, steps = [episode(policy, env, seed) for seed in range(3)], {1: [], 3: []}
    for rows, found in steps.items():
        for step in zip(*episodes[:rows], strict=True):
            observations, actions, _ = zip(*step, strict=True)
            found.append((dict(reversed(as_batch(observations).items())), as_batch(actions)))
    torch.save(steps, f"{name}.pt")
    os.rename("run", name)
    return steps[3][0][0]


@pytest.mark.long
def test_an_exported_file_plays_with_torch_alone():
    export("camera", "ppo", "camera", "--recurrent", "--normalize-obs")
    export("plain", "dqn", "dict")
    view = export("shades", "dqn", "shades")["view"]
    with pytest.raises(RuntimeError, match="must be at most 1"):
        torch.export.load("shades.pt2").module()(
            {"view": (view * 255).round()}, torch.zeros(3, 1 + 3 * 84**2)
        )
    done = subprocess.run([sys.executable, "-c", _ALONE + _PLAY_EXPORTED], capture_output=True, text=True)
    assert (done.returncode, sorted(done.stdout.split())) == (0, ["camera", "plain", "shades"]), done.stderr


def test_an_exported_file_plays_any_batch_and_refuses_a_wrong_one(capsys):
    good, names = export("recurrent", "ppo", "dict", "--recurrent", "--normalize-obs"), {}
    exec(_PLAY_EXPORTED, names)
    assert capsys.readouterr().out.endswith("\nrecurrent\n")
    exported, state = names["policy"], names["state"]
    exported(good, *state)
    for bad in ({"m": good["m"] + 3}, {"a": good["a"] / 0}, {"z": good["z"].long()}, {"z": good["z"][:, :1]}):
        with pytest.raises((AssertionError, RuntimeError)):
            exported(good | bad, *state)


def test_an_observation_is_taken_in_any_spelling_and_a_wrong_one_is_named():
    good = train("td3", "dict").reset(seed=0)[0]
    policy = rlrs.load_policy(Path("run"))
    expected = policy(good)
    assert not np.array_equal(policy(good | {"a": good["z"], "z": good["a"]}), expected)
    flipped = {"z": good["z"][::-1].copy()[::-1].astype(np.float64), "m": float(good["m"])}
    spellings = dict(reversed(good.items())), good | flipped, tree_map(torch.tensor, good)
    for same in (*spellings, tree_map(lambda each: each.tolist(), good)):
        assert np.array_equal(policy(same), expected)
    coarse = torch.tensor([0.5, -1.0])
    assert np.array_equal(policy(good | {"z": coarse.bfloat16()}), policy(good | {"z": coarse}))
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


def test_an_image_from_0_to_1_is_not_taken_from_0_to_255():
    view, policy = train("dqn", "shades").reset(seed=0)[0]["view"], rlrs.load_policy("run")
    policy({"view": view * 1.01})  # Simulators exceed their bounds.
    for dtype in (np.uint8, np.int64, np.float32):
        with pytest.raises(ValueError, match=r"\['view'\] must be at most 1.0"):
            policy({"view": (view * 255).round().astype(dtype)})
    os.rename("run", "convolved")
    train("dqn", "shades", "--flat-images")
    policy = rlrs.load_policy("run")
    policy({"view": view})
    with pytest.raises(ValueError, match="must be at most 1"):
        policy({"view": (view * 255).astype(np.uint8)})


@pytest.mark.long
@pytest.mark.parametrize("skip", [1, 3])
def test_a_policy_takes_dm_controls_own_observations(skip, capsys):
    suite = pytest.importorskip("dm_control.suite")
    keywords = json.dumps({"frame_skip": skip})
    assert main(quick("td3", "dm_control/walker-walk", frames=32, eval_steps=5, env_kwargs=keywords)) == 0
    policy = rlrs.load_policy("run")
    env = suite.load("walker", "walk") if skip == 1 else policy.make_simulator()
    env.task.random.seed(5)
    env.reset()
    step, total = env.reset(), 0
    for _ in range(5):
        step = env.step(policy(step.observation))
        total += step.reward
    assert evaluated(capsys, episodes=1) == pytest.approx([total], rel=1e-5)


@pytest.mark.long
def test_a_video_of_dm_control_ends_with_its_episode_and_runs_in_real_time(monkeypatch):
    pytest.importorskip("dm_control.suite")
    monkeypatch.setattr(
        "dm_control.mujoco.Physics.render",
        lambda self, camera_id: np.full((2, 2, 3), round(self.time() * 100), np.uint8),
    )
    keywords = json.dumps({"frame_skip": 4, "time_limit": 0.1})
    assert main(quick("td3", "dm_control/cartpole-balance", frames=32, env_kwargs=keywords)) == 0
    frames, fps = _video._film(_saved.read(Path("run")), 0)
    assert (frames[:, 0, 0, 0].tolist(), fps) == ([0, 4, 8, 10], 25)


@pytest.mark.long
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


@pytest.mark.parametrize("algorithm", ["dqn", pytest.param("ppo", marks=pytest.mark.long)])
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


class Tiring(Steady):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, step):
        return step.set("action", (self.push + self.calls.add_(1).sin()).expand(len(step), 1).clone())


def own_run(policy, **options):
    options |= {"frames": 30, "eval_every": 10, "eval_episodes": 1, "final_episodes": 2, "eval_steps": 10}
    options |= {"folder": "run", "capture": False, "progress": False}
    return recipes.Run(recipes.RunSettings("MountainCarContinuous-v0", **options), policy)


def test_reset_puts_back_a_policys_own_buffers(capsys):
    with own_run(Tiring()) as run:
        run.finish()
    policy = rlrs.load_policy("run")
    assert evaluated(capsys) == returns_of(policy, policy.make_simulator(), 10)


def test_a_module_in_the_folder_is_imported_only_if_the_user_names_it(tmp_path, capsys, monkeypatch):
    with own_run(Steady()) as run:
        run.finish()
    Path("run/held.py").write_text("open('imported', 'w').close()")
    file = Path("run/settings.json")
    monkeypatch.syspath_prepend(tmp_path)
    name = "run.held:MountainCarContinuous-v0"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"env": name}))
    for words in ("eval run", "export run policy.pt2"):
        assert "would run code in 'run'" in one_line(words.split(), 2, capsys)
    assert not Path("imported").exists()
    rlrs.load_policy("run", env=name)
    del sys.modules["run.held"], sys.modules["run"]
    assert Path("imported").exists()


def test_a_run_reports_its_last_policy_and_its_training_episodes(capsys):
    """Standing still costs nothing in this environment, and a push costs a tenth of its square."""
    policy = Steady()
    with own_run(policy, log_info=("won",)) as run:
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
    # This checkpoint does not hold the policy.
    with own_run(Steady(), log_info=("won",), resume=True) as run:
        assert run.finish().last_mean_return == result.last_mean_return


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
