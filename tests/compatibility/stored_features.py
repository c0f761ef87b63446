"""Tables with what format 2 adds. ``python -m tests.compatibility.stored_features FOLDER`` writes them."""

import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from tensordict import TensorDict

from rlrs import data
from tests.compatibility.stored import CAPACITY, WRITTEN, row

OPTIONS = {
    "updated": lambda: {"writer": data.TensorDictRoundRobinWriter(track_generations=True)},
    "compressed": lambda: {"compress": ["frame"], "store_once": ["frame"], "frame_stack": {"frame": 2}},
    "compressed-heterogeneous": lambda: {"compress": ["frame"]},
    "across": lambda: {"sampler": data.SliceSampler(slice_len=CAPACITY, across_episodes=True)},
    "positions": dict,
    "ranked": lambda: {"writer": data.TensorDictMaxValueWriter("n")},
    "consuming": lambda: {"consume_after_n_samples": 2},
    "queue": lambda: {"sampler": data.QueueSampler()},
    "grouped": lambda: {"sampler": data.QueueSampler(group_key="group", group_size=2)},
}


def make(kind, directory):
    storage = data.ListStorage if kind == "compressed-heterogeneous" else data.LazyMemmapStorage
    storage = storage(CAPACITY, scratch_dir=directory, ndim=2 if kind == "positions" else 1)
    return data.TensorDictReplayBuffer(storage=storage, **OPTIONS[kind]())


def step(number):
    return row("fixed", number).update(TensorDict(group=number % 2))


def fill(kind, rb):
    """The first four steps are used up, where they can be. The others of "consuming" are read once."""
    for number in range(WRITTEN):
        if kind != "positions":
            rb.add(step(number))
        elif number % 2:
            rb.add(torch.stack([step(number - 1), step(number)]))
        if number == 3 and kind in ("consuming", "queue", "grouped"):
            while len(rb):
                rb.sample(4)
    if kind == "consuming":
        rb.sample(WRITTEN - 4)
    if kind == "updated":
        rb.set_("frame", 7)


def write(folder):
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(folder / "features.tar.xz", "w:xz") as archive,
    ):
        for kind in OPTIONS:
            rb = make(kind, Path(scratch, kind, "table"))
            fill(kind, rb)
            rb.dumps(Path(scratch, kind, "checkpoint"))
            for name in ("table", "checkpoint"):
                archive.add(Path(scratch, kind, name, "table.rlrs"), f"{kind}/{name}/table.rlrs")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
