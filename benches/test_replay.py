"""Fixed and heterogeneous rows, beside TorchRL and cpprb."""

import itertools
import multiprocessing
import statistics
import time

import cpprb
import pytest
import torch
from replay_rows import (
    BATCH,
    LIBRARIES,
    as_arrays,
    by_priority,
    changing_priorities,
    cpprb_fields,
    filled,
    filled_cpprb,
    pixel_rows,
    state_rows,
)
from tensordict import TensorDict, pad_sequence

MILLION = 1_000_000


@pytest.fixture(scope="module")
def states():
    return state_rows(MILLION)


@pytest.fixture(scope="module")
def pixels():
    return pixel_rows(10_000)


def test_sample_states(race, states):
    contestants = {name: filled(name, states).sample for name in LIBRARIES}
    peer = filled_cpprb(states)
    race(
        "sample, state rows", contestants | {"cpprb": lambda: peer.sample(BATCH)}, {"torchrl": 7, "cpprb": 3}
    )


def forever(rb):
    while True:
        yield from rb


@pytest.mark.parametrize("how", ["sample", "iterate"])
@pytest.mark.parametrize("replacement", ["with", "without"])
@pytest.mark.parametrize("place", ["memory", "directory"])
def test_sample_pixels(race, pixels, tmp_path, place, replacement, how):
    sampler = None if replacement == "with" else lambda data: data.SamplerWithoutReplacement()
    contestants = {}
    for name in LIBRARIES:
        where = (
            {"storage": "LazyMemmapStorage", "scratch_dir": tmp_path / name} if place == "directory" else {}
        )
        rb = filled(name, pixels, sampler=sampler, **where)
        contestants[name] = rb.sample if how == "sample" else forever(rb).__next__
    peer = filled_cpprb(pixels)
    label = f"{how}, pixel rows, {place}, {replacement} replacement"
    race(label, contestants | {"cpprb": lambda: peer.sample(BATCH)}, {"torchrl": 7, "cpprb": 1})


def sample_and_update(rb, priorities):
    def step():
        batch = rb.sample()
        batch.set("td_error", priorities())
        rb.update_tensordict_priority(batch)

    return step


def test_prioritized_states(race, states):
    priorities, peer = changing_priorities(), filled_cpprb(states, prioritized=True)
    contestants = {
        name: sample_and_update(filled(name, states, sampler=by_priority(MILLION)), priorities)
        for name in LIBRARIES
    }
    contestants["cpprb"] = lambda: peer.update_priorities(
        peer.sample(BATCH, 0.5)["indexes"], priorities().numpy()
    )
    race("prioritized sample and update, state rows", contestants, {"torchrl": 6, "cpprb": 5})


def test_prioritized_pixels(race, pixels):
    contestants = {name: filled(name, pixels, sampler=by_priority(len(pixels))).sample for name in LIBRARIES}
    peer = filled_cpprb(pixels, prioritized=True)
    contestants["cpprb"] = lambda: peer.sample(BATCH, 0.5)
    race("prioritized sample, pixel rows", contestants, {"torchrl": 7, "cpprb": 2})


@pytest.mark.parametrize(
    ("label", "method", "prioritized"),
    [
        ("add one state row", "add", False),
        ("add one state row, prioritized", "add", True),
        ("extend by 64 state rows", "extend", False),
    ],
)
def test_write_states(race, states, label, method, prioritized):
    rows = (states[0] if method == "add" else states[:64]).clone()
    sampler, arrays, peer = (
        by_priority(MILLION) if prioritized else None,
        as_arrays(rows),
        filled_cpprb(states, prioritized),
    )
    writers = {name: getattr(filled(name, states, sampler=sampler), method) for name in LIBRARIES}
    contestants = {name: lambda write=write: write(rows) for name, write in writers.items()}
    race(label, contestants | {"cpprb": lambda: peer.add(**arrays)}, {"torchrl": 6, "cpprb": 1})


@pytest.mark.parametrize(("place", "target"), [("memory", 1.5), ("directory", 3)])
def test_build_and_write(race, tmp_path, place, target):
    rows, names = pixel_rows(400), itertools.count()

    def build(library):
        where = (
            {"storage": "LazyMemmapStorage", "scratch_dir": tmp_path / str(next(names))}
            if place == "directory"
            else {}
        )
        return filled(library, rows, **where)

    contestants = {name: lambda name=name: build(name) for name in LIBRARIES}
    race(f"build a buffer and write 400 pixel rows, {place}", contestants, {"torchrl": target})


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("capacity", [10**4, 10**5, 10**6])
def test_extend_and_sample_floats(race, capacity, mode):
    floats = torch.rand(10_000)

    def contestant(data):
        storage = data.LazyTensorStorage(capacity, compilable=mode == "compiled")
        rb = data.ReplayBuffer(storage=storage, batch_size=3, compilable=mode == "compiled")

        def step():
            rb.extend(floats)
            return rb.sample()

        step = torch.compile(step) if mode == "compiled" else step
        for _ in range(capacity // len(floats) + 5):
            step()
        return step

    torch.compiler.reset()
    contestants = {name: contestant(data) for name, data in LIBRARIES.items()}
    race(f"extend by 10,000 floats and sample 3, capacity {capacity:,}, {mode}", contestants, {"torchrl": 1})


def test_sample_list_storage(race, pixels):
    contestants = {name: filled(name, pixels[:4000], "ListStorage").sample for name in LIBRARIES}
    race("sample, ListStorage, pixel rows", contestants, {"torchrl": 10})


def test_sample_and_pad_tokens(race):
    rows = [
        TensorDict({"tokens": torch.randint(50_000, [length])})
        for length in torch.randint(16, 513, [4000]).tolist()
    ]
    ours = filled("rlrs", rows, "ListStorage")
    data = LIBRARIES["torchrl"]
    pad = lambda rows: pad_sequence(rows, return_mask=True)  # noqa: E731
    theirs = data.ReplayBuffer(storage=data.ListStorage(4000), collate_fn=pad, batch_size=BATCH)
    theirs.extend(rows)
    contestants = {"rlrs": lambda: ours.sample(layout="padded"), "torchrl": theirs.sample}
    race("sample and pad 256 token rows", contestants, {"torchrl": 10})


def rows_a_second(write, sample, seconds):
    """Runs a writer process and a sampler process at once."""
    context = multiprocessing.get_context("fork")
    start, rates = context.Barrier(2), context.Array("d", 2, lock=False)

    def run(side, call, rows):
        # The first touch of each page of an inherited mapping is not what is being timed.
        for span in (2 * seconds, seconds):
            start.wait()
            calls, began = 0, time.perf_counter()
            while time.perf_counter() - began < span:
                call()
                calls += 1
            rates[side] = calls * rows / (time.perf_counter() - began)

    processes = [context.Process(target=run, args=args) for args in [(0, write, 64), (1, sample, BATCH)]]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return list(rates)


def test_writer_and_sampler_at_once(report, states, request):
    rows, data = states[:64].clone(), LIBRARIES["torchrl"]
    arrays, ours = as_arrays(rows), filled("rlrs", states)
    theirs = data.TensorDictReplayBuffer(
        storage=data.LazyMemmapStorage(MILLION), batch_size=BATCH, shared=True
    )
    theirs.extend(states)
    peer = cpprb.MPReplayBuffer(MILLION, cpprb_fields(states))
    peer.add(**as_arrays(states))
    contestants = {
        "rlrs": (lambda: ours.extend(rows), ours.sample),
        "torchrl": (lambda: theirs.extend(rows), theirs.sample),
        "cpprb": (lambda: peer.add(**arrays), lambda: peer.sample(BATCH)),
    }
    if request.config.getoption("--no-peers"):
        contestants = {"rlrs": contestants["rlrs"]}
    rounds = 1 if request.config.getoption("--benchmark-disable") else 3
    rates = [{name: rows_a_second(*calls, 0.4) for name, calls in contestants.items()} for _ in range(rounds)]
    for side, name in enumerate(["writer", "sampler"]):
        seconds = {
            library: 1000 / statistics.median(each[library][side] for each in rates)
            for library in contestants
        }
        report(f"two processes at once: the {name}'s 1,000 state rows", seconds, {"torchrl": 8, "cpprb": 3})
