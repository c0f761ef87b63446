"""The tiny runs that stand for a release. ``python -m tests.compatibility.stored_runs FOLDER`` writes them.

Each archive holds the run's folder as ``run/``, and what ``rlrs eval --json`` printed as ``eval.json``.
"""

import contextlib
import io
import sys
import tarfile
import tempfile
from pathlib import Path

from rlrs.cli import main

ENVS = {
    "dqn": "CartPole-v1",
    "ppo": "CartPole-v1",
    "sac": "Pendulum-v1",
    "td3": "Pendulum-v1",
    "ddpg": "Pendulum-v1",
    "ppo-cameras": "tests.compatibility.cameras:EntriesNoise-v0",
}
FRAMES = 256
#: Every run makes one update for each this many frames.
FRAMES_PER_UPDATE = 4

# With most seeds DQN's policy always pushes one way, and its returns would say little of its weights.
_COMMON = (
    f"--seed 7 --frames {FRAMES} --hidden 8 8 --batch-size 16 --frames-per-batch 32 --target None "
    "--eval-every 128 --eval-episodes 2 --final-episodes 5 --eval-steps 200"
)
_REPLAY = "--capacity 512 --random-frames 64 --samples-per-frame 4"
_PPO = "--envs 2 --epochs 4"


def command(*arguments):
    """What an ``rlrs`` command prints. It must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(each) for each in arguments]) == 0
    return printed.getvalue()


def _anonymous(member):
    member.mtime = member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def write(folder):
    for kind, env in ENVS.items():
        algorithm = kind.partition("-")[0]
        with tempfile.TemporaryDirectory() as scratch:
            run, options = Path(scratch, "run"), f"{_COMMON} {_PPO if algorithm == 'ppo' else _REPLAY}"
            command("train", algorithm, env, "--folder", run, "--no-progress", *options.split())
            (run / "curve.png").unlink(missing_ok=True)
            Path(scratch, "eval.json").write_text(command("eval", run, "--json"))
            with tarfile.open(folder / f"run-{kind}.tar.xz", "w:xz") as archive:
                for name in ("run", "eval.json"):
                    archive.add(Path(scratch, name), name, filter=_anonymous)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
