"""The small tables that stand for a format. ``python -m tests.compatibility.stored FOLDER`` writes them."""

import gzip
import io
import sys
import tempfile
from pathlib import Path

import torch
from tensordict import TensorDict

from rlrs import data

CAPACITY, WRITTEN = 8, 11
KINDS = ["fixed", "prioritized", "heterogeneous", "trajectory"]


def row(kind, number):
    if kind == "heterogeneous":
        tensors = TensorDict({"tokens": torch.full([number * 1000], number), "text": f"row {number} ✓"})
        return {"n": number, "data": tensors, 7: [None, b"bytes", (0.5, True)]}
    frame, done = torch.full([30, 30], number, dtype=torch.uint8), number % 4 == 3
    following = {
        "frame": frame + (100 if done else 1),
        "reward": torch.tensor([number / 2]),
        "done": torch.tensor([done]),
    }
    return TensorDict({"n": number, "frame": frame, "next": following})


def make(kind, directory):
    storage = (data.ListStorage if kind == "heterogeneous" else data.LazyMemmapStorage)(
        CAPACITY, scratch_dir=directory
    )
    if kind == "prioritized":
        return data.TensorDictPrioritizedReplayBuffer(alpha=0.5, beta=0.25, storage=storage, batch_size=6)
    if kind == "trajectory":
        options = {"n_step": 2, "gamma": 0.5, "store_once": ["frame"], "frame_stack": {"frame": 2}}
        return data.TensorDictReplayBuffer(
            storage=storage, sampler=data.SliceSampler(slice_len=2), batch_size=6, **options
        )
    return data.ReplayBuffer(storage=storage, batch_size=6)


def write(folder):
    folder.mkdir()
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            rb, state = make(kind, Path(scratch, "table")), io.BytesIO()
            for number in range(WRITTEN):
                rb.add(row(kind, number), priority=number + 1.0 if kind == "prioritized" else None)
            rb.dumps(Path(scratch, "checkpoint"))
            torch.save(rb.state_dict(), state)
            files = {name: Path(scratch, name, "table.rlrs").read_bytes() for name in ("table", "checkpoint")}
            for name, content in (files | {"state": state.getvalue()}).items():
                (folder / f"{kind}-{name}.gz").write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
