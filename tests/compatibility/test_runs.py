"""Runs of the first release still evaluate and resume."""

import csv
import json
import tarfile
from pathlib import Path

import pytest
import torch

import rlrs
from tests.compatibility.stored_runs import ENVS, FRAMES, FRAMES_PER_UPDATE, command

MORE_FRAMES = 64


@pytest.fixture(params=ENVS)
def algorithm(request):
    return request.param


@pytest.fixture
def run(algorithm, tmp_path):
    with tarfile.open(Path(__file__).parent / "format-1" / f"run-{algorithm}.tar.xz") as archive:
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


def test_a_stored_run_goes_on(algorithm, run):
    result, rows, steps = json.loads((run / "result.json").read_text()), metrics(run), optimizer_steps(run)
    assert result["frames"] == FRAMES
    frames, more_updates = FRAMES + MORE_FRAMES, MORE_FRAMES // FRAMES_PER_UPDATE

    options = "--folder", run, "--resume", "--frames", frames, "--no-progress"
    command("train", algorithm, ENVS[algorithm], *options)

    resumed = json.loads((run / "result.json").read_text())
    assert (resumed["frames"], resumed["updates"]) == (frames, result["updates"] + more_updates)
    assert metrics(run)[:-1] == rows
    # Adam went on from its stored state. TD3's actor takes every second step.
    taken = {count - steps[parameter] for parameter, count in optimizer_steps(run).items()}
    assert taken == {more_updates, more_updates // 2 if algorithm == "td3" else more_updates}
    if algorithm != "ppo":
        assert rlrs.open(run / "replay").write_count == frames
