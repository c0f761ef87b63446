"""``rlrs train --device`` and ``rlrs eval --device``."""

import contextlib
import functools
import importlib
import itertools
import json
import math
import pkgutil
import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rlrs
from rlrs import recipes
from rlrs.cli import main
from rlrs.recipes import _experience, _run
from tests.cli.commands import command, one_line
from tests.devices.device import CPU, DEVICE, assert_on, syncs
from tests.recipes.short import metrics

RUN = Path("run")
CASES = [("dqn", "CartPole-v1"), ("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1")]
CASES += [(name, "Pendulum-v1") for name in ("sac", "td3", "ddpg")]
each_recipe = pytest.mark.parametrize(("algorithm", "env"), CASES)


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(0, 256, (12, 12, 3), np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}


gymnasium.register("Screen-v0", Screen, max_episode_steps=10)


@pytest.fixture(autouse=True)
def _in_a_new_folder_without_a_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


@pytest.fixture
def runs(monkeypatch):
    """Each ``Run`` that is entered, with the functions that it ``made`` captured and its ``collectors``."""
    found, captured, collector = [], _run.Run.captured, _experience._collector

    def note_function(run, function):
        if run not in found:
            found.append(run)
            run.made, run.collectors = [], []
        run.made.append(captured(run, function))
        return run.made[-1]

    def note_collector(run, *args, **kwargs):
        made, report = collector(run, *args, **kwargs)
        run.collectors.append(made)
        return made, report

    monkeypatch.setattr(_run.Run, "captured", note_function)
    monkeypatch.setattr(_experience, "_collector", note_collector)
    return found


def words(algorithm, env, *flags, **options):
    """Three batches of 16 frames, and a few updates."""
    brief = {"frames": 48, "frames_per_batch": 16, "eval_steps": 4, "eval_every": 1_000, "target": None}
    brief |= {"epochs": 1, "batch_size": 8} if algorithm == "ppo" else {"random_frames": 16}
    return [
        *command(algorithm, env, **{"device": DEVICE, "folder": RUN} | brief | options),
        "--no-progress",
        *flags,
    ]


def train(algorithm, env, *flags, **options):
    assert main(words(algorithm, env, "--no-capture", *flags, **options)) == 0


def played(capsys, *flags):
    capsys.readouterr()
    assert main(["eval", str(RUN), "--json", "--no-capture", *flags]) == 0
    return json.loads(capsys.readouterr().out)["returns"]


def test_no_recipe_is_left_out():
    files = {each.name for each in pkgutil.iter_modules(recipes.__path__) if not each.name.startswith("_")}
    assert files == {name for name, _ in CASES}


@each_recipe
def test_a_run_trains_resumes_and_is_played_on_either_device(algorithm, env, runs, capsys):
    train(algorithm, env, frames=32)
    first = torch.load(RUN / "checkpoint.pt")
    assert_on([first, torch.load(RUN / "policy.pt"), torch.load(RUN / "network.pt")["programs"]], CPU)
    train(algorithm, env, "--resume")
    for run in runs:
        optimizer = run._parts["optimizer"]
        assert_on([run._parts["loss"], list(optimizer.state.values())])
        assert optimizer.defaults["fused"]
        assert run.collectors[0].policy_device == CPU
    assert played(capsys, "--device", str(DEVICE)) == pytest.approx(played(capsys), abs=1e-2)
    train(algorithm, env, "--resume", frames=64, device="cpu")
    rows = metrics(RUN)
    assert [row["frames"] for row in rows] == [32, 48, 64]
    assert 0 < rows[0]["updates"] < rows[1]["updates"] < rows[2]["updates"]
    assert all(math.isfinite(row["loss"]) for row in rows)


@pytest.mark.parametrize(("algorithm", "env"), [CASES[0], CASES[2], CASES[4]])
def test_a_policy_may_act_on_the_device(algorithm, env, runs, capsys):
    train(algorithm, env, act_on="device", frames=32)
    assert runs[0].collectors[0].policy_device == DEVICE
    assert_on(runs[0]._player.policy)
    assert played(capsys, "--device", str(DEVICE)) == pytest.approx(played(capsys), abs=1e-2)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"hidden": (1024, 1024), "frames": 1, "random_frames": 32}),
        ("Screen-v0", {"frames": 16, "random_frames": 12, "batch_size": 4}),
    ],
    ids=["wide", "pixels"],
)
def test_a_large_policy_acts_on_the_device(env, options, runs):
    train("dqn", env, eval_steps=1, **options)
    assert bool(runs[0].updates) == (env == "Screen-v0")
    assert "obstacle" not in torch.load(RUN / "network.pt")
    assert runs[0].collectors[0].policy_device == DEVICE
    assert_on(runs[0]._player.policy)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_the_copies_that_act_keep_up_with_the_learner(algorithm, runs, monkeypatch):
    advance, compared = _run.Run.advance, []

    def compare_and_advance(run, frames):
        # The frames are counted once the weights are sent in DQN, and before that in PPO.
        weights = [
            next(each.parameters()).detach().cpu().clone() for each in (run._policy, run.collectors[0]._actor)
        ]
        compared.append(weights)
        advance(run, frames)

    monkeypatch.setattr(_run.Run, "advance", compare_and_advance)
    train(algorithm, "CartPole-v1")
    assert not torch.equal(compared[0][0], compared[-1][0])
    assert torch.equal(compared[-1][1], compared[-1 if algorithm == "dqn" else -2][0])
    policy, player = runs[0]._policy, runs[0]._player.policy
    assert_on(player, CPU)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(policy.parameters(), player.parameters(), strict=True))


@each_recipe
def test_nothing_waits_from_one_update_to_the_next(algorithm, env, monkeypatch):
    updated, spans = _run.Run.updated, []

    def count_from_here(run, **losses):
        stack.close()
        spans.append((run.frames, stack.enter_context(syncs())))
        updated(run, **losses)

    monkeypatch.setattr(_run.Run, "updated", count_from_here)
    options = {"frames": 16, "epochs": 2} if algorithm == "ppo" else {"frames": 32, "samples_per_frame": 4}
    with contextlib.ExitStack() as stack:
        train(algorithm, env, **options)
    # New frames come with new weights for the actor, and a look at the losses.
    within = [waits for (frames, waits), (later, _) in itertools.pairwise(spans) if frames == later]
    assert len(within) >= 3
    assert not any(within)


def test_priorities_are_read_from_the_device_eight_updates_at_a_time(monkeypatch):
    sizes, write = [], rlrs.data.TensorDictReplayBuffer.update_tensordict_priority

    def note(table, rows):
        assert {"index", "index_generation", "td_error"} <= set(rows.keys())
        sizes.append(len(rows))
        write(table, rows)

    monkeypatch.setattr(rlrs.data.TensorDictReplayBuffer, "update_tensordict_priority", note)
    train("dqn", "CartPole-v1", frames=80, samples_per_frame=4)
    whole, rest = divmod(int(metrics(RUN)[-1]["updates"]), 8)
    assert sizes == [8 * 16] * whole + [rest * 16] * (rest > 0)
    assert whole > 1
    assert len(rlrs.open(RUN / "replay").sampler.priorities.unique()) > 32


@pytest.mark.parametrize(("algorithm", "act_on"), [("dqn", "auto"), ("ppo", "auto"), ("ppo", "device")])
def test_a_learner_that_diverges_says_so(algorithm, act_on, capsys):
    given = words(algorithm, "CartPole-v1", "--no-capture", lr=1e30, act_on=act_on)
    assert "--lr" in one_line(given, 1, capsys)
    assert not (RUN / "checkpoint.pt").exists()


class Table(rlrs.data.TensorDictReplayBuffer):
    """An actor that unpickles it imports this file, and so knows the name of the simulated device."""


def note_where_it_acted(steps):
    return steps.set("used_cuda", torch.full(steps.shape, torch.cuda.is_initialized()))


def test_an_actor_process_acts_on_the_cpu(runs, monkeypatch):
    monkeypatch.setattr(recipes, "replay", functools.partial(recipes.replay, postproc=note_where_it_acted))
    monkeypatch.setattr(_experience, "TensorDictReplayBuffer", Table)
    train("td3", "Pendulum-v1", actors=1)
    assert_on(runs[0]._parts["loss"])
    assert metrics(RUN)[-1]["updates"] > 2
    assert rlrs.open(RUN / "replay")[:]["used_cuda"].tolist() == [False] * 48


@contextlib.contextmanager
def no_capture_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", rlrs.CaptureWarning)
        yield


@pytest.mark.cuda
@pytest.mark.parametrize("act_on", ["auto", "device"])
@pytest.mark.parametrize(("algorithm", "env"), [*CASES, ("dqn", "Screen-v0")])
def test_the_updates_are_replayed_as_graphs(algorithm, env, act_on, runs):
    with no_capture_warning():
        assert main(words(algorithm, env, frames=768, eval_every=256, act_on=act_on)) == 0
    for function in runs[0].made:
        report = function.report()
        assert not report.refusals
        assert "CUDA graphs" in report
        assert report.replays > 0.6 * report.calls, report
    assert math.isfinite(metrics(RUN)[-1]["loss"])


@pytest.mark.cuda
@pytest.mark.parametrize(("algorithm", "act_on"), [("ppo", "auto"), ("dqn", "device")])
def test_actor_processes_beside_a_captured_learner(algorithm, act_on, runs):
    with no_capture_warning():
        assert main(words(algorithm, "CartPole-v1", frames=512, actors=2, act_on=act_on)) == 0
    assert runs[0].made[0].report().replays > 20


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("algorithm", "env", "frames", "target"),
    [("ppo", "CartPole-v1", 60_000, 200), ("sac", "Pendulum-v1", 10_000, -400)],
)
def test_a_run_learns(algorithm, env, frames, target):
    """A random policy gets about 22 and -1,200."""
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    options = {"frames": frames, "target": target, "final_episodes": 30, "folder": RUN, "progress": False}
    with no_capture_warning():
        result = recipe.train(recipe.Settings.for_env(env, device=str(DEVICE), **options))
    assert result.mean_return > target - abs(target) / 4


@pytest.mark.parametrize(
    ("algorithm", "env", "flags"),
    [
        ("ppo", "Pendulum-v1", "--preset mujoco"),
        ("ppo", "Screen-v0", "--recurrent --sequence 2 --orthogonal"),
        ("dqn", "CartPole-v1", "--recurrent --sequence 4 --burn-in 1"),
        ("dqn", "tests.recipes.tasks:BitsTask-v0", "--hindsight"),
    ],
)
def test_statistics_memories_and_goals_are_learned_on_the_device(algorithm, env, flags, runs):
    train(algorithm, env, *flags.split())
    assert runs[0].updates
    assert {each.device.type for each in runs[0]._policy.state_dict().values()} == {torch.device(DEVICE).type}
    assert math.isfinite(metrics(RUN)[-1]["loss"])
