"""Other sizes and shapes, so that nothing is fast only on the main benchmarks."""

import gc

import pytest
import torch
from replay_rows import LIBRARIES, by_priority, changing_priorities, filled, state_rows
from tensordict import TensorDict

import rlrs
from rlrs import data

SHAPES = {
    "state rows, capacity 777,777": lambda: state_rows(777_777),
    "30 keys": lambda: TensorDict({f"key{n}": torch.rand(100_003, n % 7 + 1) for n in range(30)}, [100_003]),
    "84×84 frames": lambda: TensorDict(
        {"pixels": torch.randint(256, (30_011, 84, 84), dtype=torch.uint8)}, [30_011]
    ),
}


@pytest.mark.parametrize("batch_size", [32, 4096])
@pytest.mark.parametrize("shape", SHAPES, ids=["state", "keys", "frames"])
def test_other_shapes(race, shape, batch_size):
    rows = SHAPES[shape]()
    contestants = {name: filled(name, rows, batch_size=batch_size).sample for name in LIBRARIES}
    race(f"sample {batch_size:,}, {shape}", contestants)


def operations(capacity):
    rows, priorities = state_rows(100_000), changing_priorities()
    rows["next", "done"][999::1000] = True
    storage = data.LazyTensorStorage(capacity)
    samplers = [
        None,
        data.SamplerWithoutReplacement(),
        data.SliceSampler(num_slices=8),
        by_priority(capacity)(data),
    ]
    uniform, epochs, slices, weighted = (
        data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=256) for sampler in samplers
    )
    for _ in range(capacity // len(rows)):
        uniform.extend(rows)
    some = rows[:64].clone()
    return {
        "sample": uniform.sample,
        "sample without replacement": epochs.sample,
        "8 slices": slices.sample,
        "prioritized sample and update": lambda: weighted.update_priority(
            weighted.sample()["index"], priorities()
        ),
        "extend by 64": lambda: weighted.extend(some),
        "len": lambda: len(uniform),
    }


@pytest.fixture(scope="module")
def sizes():
    return operations(10**7), operations(10**5)


@pytest.mark.parametrize(
    "name",
    [
        "sample",
        "sample without replacement",
        "8 slices",
        "prioritized sample and update",
        "extend by 64",
        "len",
    ],
)
def test_growth(race, sizes, name):
    race(f"{name}, 1e7 rows", {"rlrs": sizes[0][name], "rlrs at 1e5": sizes[1][name]}, {"rlrs at 1e5": 1 / 3})


def test_opening(race, tmp_path):
    def opener(capacity):
        rb = data.ReplayBuffer(storage=data.LazyMemmapStorage(capacity, scratch_dir=tmp_path / str(capacity)))
        rb.extend(torch.zeros(capacity))
        return lambda: rlrs.open(tmp_path / str(capacity))

    contestants = {"rlrs": opener(10**7), "rlrs at 1e5": opener(10**5)}
    gc.collect()
    race("open, 1e7 rows", contestants, {"rlrs at 1e5": 1 / 3})


def wide_operations(keys):
    rows = {f"key{n}": torch.rand(4, 2) for n in range(keys)}
    fixed, ragged = (
        data.ReplayBuffer(storage=kind(4)) for kind in (data.LazyTensorStorage, data.ListStorage)
    )
    fixed.extend(rows), ragged.extend(rows)
    out, reordered = fixed.sample(4), dict(reversed(rows.items()))
    return {
        "sample into out": lambda: fixed.sample(4, out=out),
        "sample and pad": lambda: ragged.sample(4, layout="padded"),
        "write in another order": lambda: fixed.extend(reordered),
    }


@pytest.mark.parametrize("name", wide_operations(1))
def test_growth_in_keys(race, name):
    calls = {"rlrs": wide_operations(10_000)[name], "rlrs at 1,000": wide_operations(1000)[name]}
    race(f"{name}, 10,000 keys", calls, {"rlrs at 1,000": 1 / 30})


def test_growth_in_streams(race):
    def writer(streams):
        rb = data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(10**6), sampler=by_priority(10**6)(data), n_step=3, gamma=0.99
        )
        rows, names = state_rows(streams), torch.arange(streams)
        return lambda: rb.extend(rows, stream=names)

    calls = {"rlrs": writer(10_000), "rlrs at 1,000": writer(1000)}
    race("write a step of 10,000 streams, 3 steps, priorities", calls, {"rlrs at 1,000": 1 / 30})


def test_growth_in_rows_ever_written(race):
    def saver(written):
        rb = data.ReplayBuffer(storage=data.ListStorage(max_bytes=100_000))
        for _ in range(written // 1000):
            rb.extend(torch.zeros(1000, 10))
        return rb.state_dict

    calls = {"rlrs": saver(10**6), "rlrs at 1e5": saver(10**5)}
    race("state_dict of 100 kB of rows, after 1e6 were written", calls, {"rlrs at 1e5": 1 / 3})


def test_outliers_that_cannot_be_drawn(race):
    def sampler(priority):
        rows = state_rows(10**6)
        for flag in ("done", "terminated"):
            rows["next", flag].zero_()
        rb = data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(10**6), sampler=by_priority(10**6)(data), n_step=3, gamma=0.99
        )
        rb.update_priority(rb.extend(rows)[-2:], priority)
        return lambda: rb.sample(256)

    race(
        "sample 3 steps, while two unfinished rows have priority 1e20",
        {"rlrs": sampler(1e20), "priority 1": sampler(1.0)},
    )
