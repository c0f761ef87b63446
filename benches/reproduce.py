"""Trains PPO on four MuJoCo tasks, and holds the results against published ones. Exits 1 on a miss.

The same command goes on where it was stopped. Other options are passed to `rlrs train`.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rlrs.cli import _curves, _metrics, _plot

# CleanRL's PPO after a million frames: the training return's mean and standard deviation over seeds.
PUBLISHED = {
    "HalfCheetah-v4": (1443, 46),
    "Hopper-v4": (2383, 272),
    "Walker2d-v4": (2288, 572),
    "InvertedPendulum-v4": (963, 22),
}
LAST_EPISODES = 100
PICTURE = Path(__file__).parents[1] / "docs" / "img" / "reproduce.png"


def train(env, seed, root, options):
    """The run's folder, or None if it failed. What it prints goes into a log beside that folder."""
    command = [sys.executable, "-m", "rlrs.cli", "train", "ppo", env, "--preset", "mujoco", "--resume"]
    command += ["--seeds", str(seed), "--folder", str(root / env), *options]
    (root / env).mkdir(parents=True, exist_ok=True)
    with (root / env / f"seed{seed}.log").open("a") as log:
        failed = subprocess.run(command, stdout=log, stderr=log).returncode
    print(f"{env}, seed {seed}: {f'failed, see {log.name}' if failed else 'finished'}", file=sys.stderr)
    return None if failed else root / env / f"seed{seed}"


def final_return(folder):
    """The mean return of the episodes in the fewest last rows that hold ``LAST_EPISODES`` of them."""
    returns, episodes = _metrics.Metrics(folder / "metrics.csv").columns("train_return", "train_episodes")
    later = episodes.sum() - episodes.cumsum()
    return np.average(returns, weights=episodes * (later < LAST_EPISODES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tasks", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--frames", default="1000000", help="of each run")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--folder", type=Path, default=Path("runs/reproduce"), help="where the runs go")
    parser.add_argument("--picture", type=Path, default=PICTURE, help="where the curves go")
    given, options = parser.parse_known_args()

    pool, options = ThreadPoolExecutor(given.jobs), ["--frames", given.frames, *options]
    keys = dict.fromkeys((env, seed) for seed in given.seeds for env in given.tasks)
    try:
        folders = list(pool.map(lambda key: train(*key, given.folder, options), keys))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, no further run starts.
    if None in folders:
        return 2

    runs, _ = _metrics.read(folders, "frames", "train_return")
    groups, _ = _curves.groups_of(runs)
    given.picture.parent.mkdir(parents=True, exist_ok=True)
    _plot.draw(groups, "frames", "train_return", "mean", PUBLISHED).savefig(given.picture, dpi=100)
    print("| environment | frames | each seed | rlrs | published | at least | |")
    print("| --- | ---: | --- | ---: | ---: | ---: | --- |")
    missed = False
    for group in sorted(groups, key=lambda group: given.tasks.index(group.env)):
        mean, deviation = PUBLISHED[group.env]
        ours = np.array([final_return(run.folder) for run in group.runs])
        met = ours.mean() >= mean - deviation
        missed |= not met
        print(
            f"| {group.env} | {min(run.frames for run in group.runs):,} "
            f"| {' / '.join(f'{each:,.0f}' for each in ours)} | {ours.mean():,.0f} ± {ours.std():,.0f} "
            f"| {mean:,} ± {deviation} | {mean - deviation:,} | {'met' if met else '**missed**'} |"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
