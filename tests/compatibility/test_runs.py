"""Runs of the first release still evaluate and resume."""

import csv
import json
import tarfile
from pathlib import Path

import gymnasium
import pytest
import torch

import rlrs
from rlrs.recipes import evaluate, make_env, ppo
from tests.compatibility import cameras
from tests.compatibility.stored_runs import ENVS, FRAMES, FRAMES_PER_UPDATE, command

pytestmark = pytest.mark.filterwarnings("ignore:An image of shape .* is flattened")
MORE_FRAMES = 64


@pytest.fixture(params=ENVS)
def kind(request):
    return request.param


@pytest.fixture
def run(kind, tmp_path):
    with tarfile.open(Path(__file__).parent / "format-1" / f"run-{kind}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run"


def metrics(run):
    with (run / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def optimizer_steps(run):
    state = torch.load(run / "checkpoint.pt")["parts"]["optimizer"]["state"]
    return {parameter: int(each["step"]) for parameter, each in state.items()}


def test_a_stored_run_gives_the_same_returns(run):
    recorded = json.loads((run.parent / "eval.json").read_text())
    found = json.loads(command("eval", run, "--json"))
    for name, value in recorded.items():
        assert found[name] == pytest.approx(value, rel=1e-4)


def test_a_stored_run_goes_on(kind, run):
    algorithm = kind.partition("-")[0]
    result, rows, steps = json.loads((run / "result.json").read_text()), metrics(run), optimizer_steps(run)
    assert result["frames"] == FRAMES
    frames, more_updates = FRAMES + MORE_FRAMES, MORE_FRAMES // FRAMES_PER_UPDATE

    options = "--folder", run, "--resume", "--frames", frames, "--no-progress"
    command("train", algorithm, ENVS[kind], *options)

    resumed = json.loads((run / "result.json").read_text())
    assert (resumed["frames"], resumed["updates"]) == (frames, result["updates"] + more_updates)
    assert metrics(run)[:-1] == rows
    # Adam went on from its stored state. TD3's actor takes every second step.
    taken = {count - steps[parameter] for parameter, count in optimizer_steps(run).items()}
    assert taken == {more_updates, more_updates // 2 if algorithm == "td3" else more_updates}
    if algorithm != "ppo":
        assert rlrs.open(run / "replay").write_count == frames


@pytest.mark.parametrize("kind", ["ppo-cameras"])
def test_flat_cameras_stay_flat_in_a_run_that_has_been_resumed(kind, run):
    recorded = json.loads((run.parent / "eval.json").read_text())["mean_return"]
    options = "--folder", run, "--resume", "--no-progress", "--no-capture"
    command("train", "ppo", ENVS[kind], *options)
    assert json.loads(command("eval", run, "--json"))["mean_return"] == pytest.approx(recorded, rel=1e-4)
    command("train", "ppo", ENVS[kind], *options, "--frames", FRAMES + 32)
    assert metrics(run)[-1]["frames"] == str(FRAMES + 32)
    policy = rlrs.load_policy(run)
    assert policy(policy.observation_space.sample()) in policy.action_space


@pytest.mark.parametrize("kind", ["ppo-cameras"])
def test_a_released_program_plays_flat_cameras_and_trains_on_them(kind, run, tmp_path):
    options = {"hidden": (8, 8), "frames": 16, "frames_per_batch": 16, "epochs": 1, "final_episodes": 1}
    settings = ppo.Settings.for_env(ENVS[kind], folder=tmp_path / "new", progress=False, **options)
    policy = ppo.make_policy(settings, make_env(settings.env))
    policy.load_state_dict(torch.load(run / "policy.pt"))
    recorded = json.loads((run.parent / "eval.json").read_text())["mean_return"]
    assert evaluate(policy, settings.env, 5, 0).mean() == pytest.approx(recorded, rel=1e-4)
    policy.load_state_dict(torch.load(ppo.train(settings).folder / "policy.pt"))


@pytest.mark.parametrize("name", cameras.SPACES)
def test_an_environment_by_name_is_as_flat_as_it_was_and_says_so(name):
    with pytest.warns(UserWarning, match="flat_images=False"):
        env = make_env(f"{name}Noise-v0")
    assert env.reset()["observation"].shape == (gymnasium.spaces.flatdim(cameras.SPACES[name]),)
