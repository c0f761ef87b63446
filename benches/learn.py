"""Trains each recipe to its target on three seeds, prints a table, and draws curves. Exits 1 on a miss."""

import argparse
import csv
import importlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import figures

# The environment, and the options that differ from the defaults. DQN is run as `make demo` runs it.
TASKS = {
    "dqn": ("CartPole-v1", {"actors": 2}),
    "ppo": ("CartPole-v1", {}),
    "sac": ("Pendulum-v1", {}),
    "td3": ("Pendulum-v1", {}),
    "ddpg": ("Pendulum-v1", {}),
}
PICTURE = Path(__file__).parents[1] / "docs" / "img" / "learning.png"


def learn(algorithm, seed, root):
    """The run's target, its result and its curve."""
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    env, options = TASKS[algorithm]
    folder = Path(root, f"{algorithm}-{seed}")
    settings = recipe.Settings.for_env(env, seed=seed, folder=folder, progress=False, **options)
    result = recipe.train(settings)
    with (folder / "metrics.csv").open() as file:
        curve = [(int(row["frames"]), float(row["return"])) for row in csv.DictReader(file)]
    return settings.target, result, curve


def draw(runs, path):
    from matplotlib.figure import Figure

    algorithms = list(dict.fromkeys(algorithm for algorithm, _ in runs))
    figure = Figure(figsize=(2.8 * len(algorithms), 3), layout="constrained")
    panels = dict(zip(algorithms, figure.subplots(1, len(algorithms), squeeze=False)[0], strict=True))
    for (algorithm, seed), (target, _, curve) in runs.items():
        axes = panels[algorithm]
        axes.plot([frames / 1000 for frames, _ in curve], [value for _, value in curve], label=f"seed {seed}")
        axes.axhline(target, color="grey", linestyle="--", linewidth=0.8)
        axes.set(title=f"{algorithm.upper()}, {TASKS[algorithm][0]}", xlabel="thousand frames")
    panels[algorithms[0]].set_ylabel("evaluation return")
    panels[algorithms[-1]].legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--picture", type=Path, default=PICTURE, help="where the curves go")
    parser.add_argument(
        "--record", action="store_true", help="store the results, and write the manual's tables"
    )
    given = parser.parse_args()

    runs, rows, missed = {}, {}, False
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(given.jobs, spawn) as pool:
        keys = dict.fromkeys((algorithm, seed) for algorithm in given.algorithms for seed in given.seeds)
        futures = {key: pool.submit(learn, *key, root) for key in keys}
        for (algorithm, seed), future in futures.items():
            target, result, _ = runs[algorithm, seed] = future.result()
            met = result.mean_return >= target
            missed |= not met
            rows[f"{algorithm}, {TASKS[algorithm][0]}, seed {seed}"] = {
                "return": f"{result.mean_return:.1f}",
                "target": f"{target:g}",
                "frames": f"{result.frames:,}",
                "updates": f"{result.updates:,}",
                "seconds": f"{result.seconds:.0f}",
                "": "met" if met else "**missed**",
            }
    print(figures.table(figures.LEARNING, rows))
    if given.record:
        figures.record({figures.LEARNING: rows})
    draw(runs, given.picture)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
