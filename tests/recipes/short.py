"""Settings for runs that end in a moment."""

import csv
import importlib

SHORT = {
    "frames": 256,
    "eval_every": 128,
    "eval_episodes": 2,
    "final_episodes": 2,
    "eval_steps": 20,
    "hidden": (8,),
    "batch_size": 16,
    "frames_per_batch": 32,
}
SHORT_REPLAY = {"capacity": 5_000, "random_frames": 64, "samples_per_frame": 2}


def short_options(algorithm):
    return SHORT | ({"epochs": 2} if algorithm == "ppo" else SHORT_REPLAY)


def train(algorithm, env, folder, **options):
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    options = short_options(algorithm) | {"folder": folder, "progress": False} | options
    return recipe.train(recipe.Settings(env, **options))


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: float(value or "nan") for name, value in row.items()} for row in csv.DictReader(file)]
