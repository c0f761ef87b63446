"""Cost follows the job, and a size beyond the memory or a limit is an error, never an abort.

The jobs here take about a second. Had any a cost that grows with its square, it would count as a hang.
"""

import json
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict

import rlrs
from rlrs.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
)
from tests.data.replay.rows import Child, buffer, episode, in_child

KEYS = 200_000


def summary(rb):
    return json.loads(rb.storage._table.summary())


def wide(keys=None):
    value = np.zeros((2, 1), np.float32)
    return {f"key {key}": value + key if key == 7 else value for key in keys or range(KEYS)}


def holding(storage, rows, **options):
    rb = ReplayBuffer(storage=storage, output="numpy", **options)
    rb.extend(rows)
    return rb


def into_out():
    rb = holding(LazyTensorStorage(2), wide())
    return rb.sample(2, out=rb.sample(2))["key 7"].max()


def padded():
    return holding(ListStorage(2), wide()).sample(2, layout="padded")["key 7"].max()


def reordered():
    rb = holding(LazyTensorStorage(2), wide())
    rb.extend(wide(range(KEYS)[::-1]))
    return rb["key 7"].max()


def rows_in_two_orders():
    rb = holding(ListStorage(4), wide())
    rb.extend(wide(range(KEYS)[::-1]))
    return rb[:]["key 7"].max()


def reordered_blanks():
    rb = holding(LazyTensorStorage(2), {"x": np.full(2, 7), **dict.fromkeys(range(KEYS))})
    rb.extend({"x": np.full(2, 7), **dict.fromkeys(range(KEYS)[::-1])})
    return rb["x"].max()


def stored_once_and_restored():
    rb = holding(LazyTensorStorage(2), {"obs": wide(), "next": {"obs": wide()}}, store_once=["obs"])
    rb.load_state_dict(rb.state_dict())
    return rb["next", "obs", "key 7"].max()


def a_key_for_each_row():
    rb = holding(ListStorage(KEYS), [{key: np.full(1, 7)} for key in range(KEYS)])
    return rb[:][5][5].max()


def rewritten_within_a_budget():
    rb = holding(ListStorage(max_bytes=10**9), np.zeros((3 * KEYS, 1)))
    rb[:] = np.full((3 * KEYS, 2), 7)
    return rb[0].max()


def streams_ended_by_name():
    rb, names = buffer(3 * KEYS, n_step=2, gamma=1.0), torch.arange(3 * KEYS)
    rb.extend(episode(7, 0, 3 * KEYS), stream=names)
    rb.end_episode(names)
    return rb.sample(1)["name"].item()


@pytest.mark.parametrize(
    "job",
    [
        into_out,
        padded,
        reordered,
        rows_in_two_orders,
        reordered_blanks,
        stored_once_and_restored,
        a_key_for_each_row,
        rewritten_within_a_budget,
        streams_ended_by_name,
    ],
)
def test_many_keys_rows_and_streams(job):
    assert Child(job).result(timeout=60) == 7


def test_a_budget_holds_after_rows_have_grown_and_shrunk():
    generator, rb = np.random.default_rng(0), ReplayBuffer(storage=ListStorage(50, max_bytes=3000))
    for _ in range(100):
        rb.extend([bytes(size) for size in generator.integers(100, size=3)])
        slots = [at for at in generator.integers(len(rb.storage), size=8) if len(rb[at : at + 1])]
        rb[slots] = [bytes(size) for size in generator.integers(100, size=len(slots))]
        assert summary(rb)["row_bytes"] <= 3000
    assert len(rb) == 50 or summary(rb)["row_bytes"] > 2500


@pytest.mark.parametrize("max_size", [None, 10**7])
def test_memory_and_checkpoints_follow_the_live_rows(max_size, tmp_path):
    rb = ReplayBuffer(storage=ListStorage(max_size, max_bytes=100_000))
    for _ in range(1000):
        rb.extend(np.zeros((1000, 10)))
    rb.dumps(tmp_path)
    assert summary(rb)["allocated_bytes"] < 1_500_000
    assert (tmp_path / "table.rlrs").stat().st_size < 500_000


def test_writers_that_each_store_one_row_once(tmp_path):
    first = rlrs.data.TensorDictReplayBuffer(
        storage=LazyMemmapStorage(1000, scratch_dir=tmp_path), store_once=["obs"]
    )
    first.extend(episode(0, 0, 1))
    del first
    for t in range(1, 501):
        rlrs.open(tmp_path).extend(episode(0, t, t + 1))
    assert rlrs.open(tmp_path)["next", "obs"].flatten().tolist() == list(range(1, 502))
    assert (tmp_path / "table.rlrs").stat().st_size < 1_000_000


def small(storage=LazyTensorStorage, **options):
    rb = ReplayBuffer(storage=storage(4), **options)
    rb.extend(torch.zeros(4, 0) if storage is LazyTensorStorage else [{"a": 1}, {"b": "c"}])
    return rb


def many(count, dtype=torch.uint8):
    return torch.zeros(count, dtype=dtype)


TOO_LARGE = {
    "sample": lambda: small().sample(10**9),
    "sample past the limit": lambda: small().sample(10**30),
    "sample rows that differ": lambda: small(ListStorage).sample(10**7),
    "sample by priority": lambda: small(sampler=PrioritizedSampler(4, 1, 1)).sample(10**9),
    "sample slices": lambda: small(
        sampler=SliceSampler(num_slices=1, strict_length=False, pad_output=True)
    ).sample(10**9),
    "extend": lambda: small().extend(torch.zeros(10**9, 0)),
    "extend past the limit": lambda: small().extend(torch.zeros(10**12, 0)),
    "extend a list storage": lambda: small(ListStorage).extend(torch.zeros(10**12, 0)),
    "extend with text": lambda: small(ListStorage).extend(
        TensorDict(text=NonTensorData("a", batch_size=[10**9]), batch_size=[10**9])
    ),
    "a cast": lambda: holding(LazyTensorStorage(4), torch.zeros(1, 1000).double()).extend(
        many([200_000, 1000])
    ),
    "indices": lambda: small(sampler=PrioritizedSampler(4, 1, 1)).update_priority(many(2 * 10**8), 1.0),
    "read": lambda: small()[many(3 * 10**7)],
    "frames": lambda: buffer(frame_stack={"obs": 10**12}),
    "prefetch": lambda: buffer(prefetch=10**9, batch_size=1),
    "capacity": lambda: LazyTensorStorage(10**30),
}


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("call", TOO_LARGE)
def test_a_size_beyond_the_memory_or_a_limit_is_an_error(call):
    def attempt():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        with pytest.raises((MemoryError, ValueError), match=r"allocate|limit"):
            TOO_LARGE[call]()
        return len(small().sample(2))

    assert in_child(attempt) == 2
