"""``rlrs train`` and ``rlrs eval``, as a user calls them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import rlrs
from rlrs._capture._observation import Observation
from rlrs.cli import main
from tests.cli.commands import command
from tests.envs.toys import is_gone
from tests.recipes.short import metrics

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds the actors in /proc")


def test_train_then_eval_inspect_and_verify(capsys):
    assert main(command()) == 0
    out, err = capsys.readouterr()
    assert "256/256" in err
    assert "frames/s, return" in err
    assert "Saved in runs/dqn-CartPole-v1-seed0-1\n" in out
    assert out.endswith("over 2 episodes), target 475 missed\n")

    def printed(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    folder = "runs/dqn-CartPole-v1-seed0-1"
    played = printed("eval", folder, "--episodes", "5", "--seed", "3")
    assert played == printed("eval", folder, "--episodes", "5", "--seed", "3")
    assert played["mean_return"] == pytest.approx(sum(played["returns"]) / 5)
    assert printed("inspect", f"{folder}/replay")["rows"] == 256
    assert printed("verify", f"{folder}/replay")["fault_count"] == 0
    assert main(["verify", folder]) == 1


def test_no_capture_trains_and_plays_without_a_recording(monkeypatch):
    monkeypatch.delattr(Observation, "run")
    assert main([*command(), "--no-capture"]) == 0
    assert main(["eval", "runs/dqn-CartPole-v1-seed0-1", "--no-capture"]) == 0
    with pytest.raises(AttributeError):
        main(["eval", "runs/dqn-CartPole-v1-seed0-1"])


def test_resume_finds_the_newest_run_and_its_settings():
    assert main(command()) == main(command(hidden=(6, 6))) == 0
    assert main(["train", "dqn", "CartPole-v1", "--resume", "--frames", "384"]) == 0
    first, second = sorted(Path("runs").iterdir())
    assert [metrics(folder)[-1]["frames"] for folder in (first, second)] == [256, 384]
    assert json.loads((second / "settings.json").read_text())["hidden"] == [6, 6]


def test_a_resumed_runs_options_are_checked_beside_its_own_settings(capsys):
    assert main(command("ppo", folder="run", envs=1, frames_per_batch=17, frames=17)) == 0
    file = Path("run/settings.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"device": "cuda:99"}))
    resume = ["train", "ppo", "CartPole-v1", "--folder", "run", "--resume", "--frames", "36"]
    assert main(resume) == 2
    assert "Cannot use the device 'cuda:99'" in capsys.readouterr().err
    assert main([*resume, "--device", "cpu", "--frames-per-batch", "19"]) == 0
    assert metrics(Path("run"))[-1]["frames"] == 36


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train dqn CartPol-v1", "Cannot make the environment 'CartPol-v1'"),
        ("train dqn no_such_module:Env-v0", "No module named"),
        ("train dqn ./envs.py:Env-v0", "not by a path"),
        ("train dqn a/b/c", "Cannot make the environment"),
        ("train dqn Pendulum-v1", "are continuous. Use sac"),
        ("train sac CartPole-v1", "are discrete. Use dqn"),
        ("train td3 CartPole-v1", "are discrete"),
        ("train ddpg CartPole-v1", "are discrete"),
        ("train dqn", "Name the environment first"),
        ("train dqn CartPole-v1 --frames 0", "frames must be 1 or more, but got 0"),
        ("train dqn CartPole-v1 --gamma nan", "gamma must be from 0 to 1"),
        ("train dqn CartPole-v1 --capacity 10", "capacity must be"),
        ("train dqn CartPole-v1 --device cuda:99", "Cannot use the device"),
        ("train dqn CartPole-v1 --device abacus", "Cannot use the device"),
        ("train dqn CartPole-v1 --logger wandb", "pip install wandb"),
        ("train dqn CartPole-v1 --resume", "no run"),
        ("train dqn CartPole-v1 --resume --folder gone", "not a run's folder"),
        ("train ppo CartPole-v1 --actors 3", "must divide"),
        ("eval gone", "not a run's folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(words, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rlrs: ")
    assert message in line
    assert not os.listdir()


def test_a_runs_files_are_neither_overwritten_nor_trusted(capsys):
    def refused(words):
        capsys.readouterr()
        assert main(words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert main(command(folder="run")) == 0
    saved = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    assert "not empty" in refused(command(folder="run"))
    assert "algorithm='dqn'" in refused([*command("ppo", folder="run"), "--resume"])
    assert "env='CartPole-v1'" in refused([*command(env="Acrobot-v1", folder="run"), "--resume"])
    assert saved == {path: path.read_bytes() for path in Path("run").glob("*.*")}
    assert "episodes must be 1 or more" in refused(["eval", "run", "--episodes", "0"])
    torch.save({}, "run/policy.pt")
    assert "does not fit" in refused(["eval", "run"])
    torch.save({}, "run/checkpoint.pt")
    assert "does not fit" in refused([*command(folder="run"), "--resume"])
    torch.save(Path("an object"), "run/policy.pt")
    assert "more than tensors" in refused(["eval", "run"])
    Path("run/checkpoint.pt").write_bytes(saved[Path("run/checkpoint.pt")][:1000])
    assert "damaged" in refused([*command(folder="run"), "--resume"])
    Path("run/settings.json").write_text("[]")
    assert "damaged" in refused(["eval", "run"])


def test_help_lists_the_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "td3", "--help"])
    out = capsys.readouterr().out
    assert all(option in out for option in ("--actors", "--resume", "--target-noise"))
    assert all(text in out for text in ("Train TD3", "The discount", "The critics' updates"))


def test_looking_at_a_table_does_not_import_torch():
    code = "import sys; from rlrs.cli import main; main(['inspect', '.']); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def running(**options):
    """A run with two actors that has saved a checkpoint, and the actors' process ids."""
    words = [sys.executable, "-m", "rlrs.cli", *command(folder="run", actors=2, target=None, **options)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_for(lambda: Path("run/metrics.csv").exists() or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            actors = [actor for server in children(process.pid) for actor in children(server)]
            assert len(actors) == 2
            yield process, actors
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@on_linux
def test_a_run_that_loses_an_actor_finishes():
    with running(frames=4096, eval_every=512) as (process, actors):
        os.kill(actors[0], signal.SIGKILL)
        errors = process.communicate(timeout=200)[1]
    assert process.returncode == 0, errors
    assert errors.count("Starting another") == 1
    assert json.loads(Path("run/result.json").read_text())["frames"] >= 4096
    assert main(["verify", "run/replay"]) == 0


@on_linux
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_stopped_whole_resumes_with_its_rows(how, capsys):
    resume = ["train", "dqn", "CartPole-v1", "--folder", "run", "--resume", "--actors", "0"]
    with running(frames=10**6, capacity=100_000) as (process, actors):
        assert main(resume) == 2
        assert "still going" in capsys.readouterr().err
        os.killpg(process.pid, how)
        errors = process.communicate(timeout=200)[1]
        wait_for(lambda: all(map(is_gone, actors)))
    if how == signal.SIGINT:
        assert process.returncode == 130
        assert errors.endswith("--resume goes on.\n")
        assert "Traceback" not in errors
    table, curve = rlrs.open("run/replay"), metrics(Path("run"))
    rows, written = table[:], table.write_count
    assert len(rows) >= curve[-1]["frames"] >= 128

    assert main([*resume, "--frames", str(written + 128)]) == 0
    assert table.write_count == written + 128
    assert torch.equal(table[rows["index"]]["observation"], rows["observation"])
    assert metrics(Path("run"))[0] == curve[0]
    assert metrics(Path("run"))[-1]["updates"] > curve[-1]["updates"]
