"""The small tables that stand for a format. ``python -m tests.compatibility.stored FOLDER`` writes them."""

import collections
import gzip
import io
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

from rlrs import data

CAPACITY, WRITTEN = 8, 11
KINDS = ["fixed", "prioritized", "heterogeneous", "trajectory"]

Pair = collections.namedtuple("Pair", "left right", module="tests.compatibility.stored")


@tensorclass
class Labelled:
    label: torch.Tensor


Labelled.__module__ = Pair.__module__


def named_types():
    """One row of each named type, and of the dtypes that the other tables lack."""
    short, long = torch.arange(1), torch.arange(2)
    return [
        Labelled(long, batch_size=[2]),
        Pair(1, "two"),
        collections.OrderedDict(b=1, a=2),
        TensorDict({"words": NonTensorStack("one", "two")}, [2]),
        lazy_stack([TensorDict({"x": short}), TensorDict({"x": long})]),
        torch.nested.nested_tensor([short, long], layout=torch.jagged),
        [-(2**70), 1 + 2j, {3}, frozenset({4}), {(5, 6): 7}, bytearray(b"8"), torch.Size([9])],
        [np.array(["ab", "c"]), np.datetime64("2000-01-02"), np.int16(3), np.arange(2, dtype=np.uint64)],
        [long.to(dtype) for dtype in (torch.bfloat16, torch.complex64, torch.float8_e5m2)],
    ]


def row(kind, number):
    if kind == "heterogeneous":
        tensors = TensorDict({"tokens": torch.full([number * 1000], number), "text": f"row {number} ✓"})
        grid = TensorDict({"cells": torch.full([2, 1], number)}, [2, 1], names=["time", None])
        return {"n": number, "data": tensors, "grid": grid, 7: [None, b"bytes", (0.5, True)]}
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


def evicting():
    storage, sampler = data.ListStorage(max_bytes=1000), data.SamplerWithoutReplacement()
    return data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=5)


def write_evicting(folder):
    """A buffer whose first rows have been evicted, with the batch that it has drawn of an epoch."""
    rb = evicting()
    rb.extend(list(range(300)))
    saved = pickle.dumps((rb.sample(), rb.state_dict(), rb))
    (folder / "evicting-pickle.gz").write_bytes(gzip.compress(saved, mtime=0))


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
    with tempfile.TemporaryDirectory() as scratch:
        rb = data.ReplayBuffer(storage=data.ListStorage(16, scratch_dir=scratch))
        rb.extend(named_types())
        content = Path(scratch, "table.rlrs").read_bytes()
        (folder / "types-table.gz").write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    write_evicting(Path(sys.argv[1]))
