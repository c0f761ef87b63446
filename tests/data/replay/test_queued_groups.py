"""``QueueSampler`` with groups: none twice, none lost, none mixed with another."""

import copy
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
import torch

import rlrs
from rlrs import data
from rlrs.data import QueueSampler
from rlrs.data.replay_buffers import _engine
from tests.data.replay.rows import FORK, Child

SIZE = 4


def grouped(capacity=32, batch_size=2 * SIZE, directory=None, **options):
    sampler = QueueSampler(group_key="prompt", group_size=SIZE, **options)
    storage = data.ListStorage(capacity, scratch_dir=directory)
    return data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch_size, collate_fn=list)


def rows(group, prompt, members=range(SIZE), version=0):
    return [{"prompt": prompt, "group": group, "member": at, "policy_version": version} for at in members]


def groups_in(batch):
    """Each group's number, after checking that its rows are side by side and all its own."""
    chunks = [batch[start : start + SIZE] for start in range(0, len(batch), SIZE)]
    for chunk in chunks:
        assert sorted((row["group"], row["member"]) for row in chunk) == [
            (chunk[0]["group"], at) for at in range(SIZE)
        ]
    return [chunk[0]["group"] for chunk in chunks]


def drained(rb):
    return [group for batch in rb for group in groups_in(batch)]


@pytest.mark.parametrize(
    "name", [int, "prompt {}".format, lambda key: torch.arange(key + 2)], ids=["int", "str", "tensor"]
)
def test_groups_come_whole_however_their_rows_are_cut_and_interleaved(name):
    chance, rb = random.Random(0), grouped(24)
    keys = {key: [row for group in range(key, 90, 3) for row in rows(group, name(key))] for key in range(3)}
    stream = []
    while left := [own for own in keys.values() if own]:
        own = chance.choice(left)
        stream += [own.pop(0) for _ in range(min(len(own), chance.randint(1, 6)))]
    completed, given = [row["group"] for row in stream if row["member"] == SIZE - 1], []
    while stream:
        count = chance.randint(1, 12)
        try:
            rb.extend(stream[:count], timeout=0)
            del stream[:count]
        except TimeoutError:
            given += groups_in(rb.sample())
        rb = (
            copy.deepcopy(rb)
            if chance.random() < 0.05 and len(rb) % SIZE == 0 and not rb.can_sample()
            else rb
        )
    assert given + drained(rb) == completed


def test_fixed_rows_are_grouped_too():
    sampler = QueueSampler(group_key=["meta", "prompt"], group_size=2)
    rb = data.ReplayBuffer(storage=data.LazyTensorStorage(8), sampler=sampler)
    rb.extend(
        {"meta": {"prompt": torch.tensor([[7, 1], [7, 2], [7, 3], [7, 2], [7, 1]])}, "x": torch.arange(5)}
    )
    assert (rb.sample(6)["x"].tolist(), len(rb), rb.can_sample(2)) == ([1, 3, 0, 4], 1, False)
    with pytest.raises(ValueError, match="multiple of group_size"):
        rb.sample(3)


def test_a_slow_writers_half_group_outlasts_many_laps_and_others_of_its_key():
    rb = grouped(8)
    rb.extend(rows(0, "same", [0, 1]))

    def lap():
        for group in range(1, 20):
            rb.extend(rows(group, "same"), timeout=0)
            assert drained(rb) == [group]

    Child(lap).result()
    rb.extend(rows(0, "same", [2, 3]))
    assert (drained(rb), len(rb)) == ([0], 0)


def run(function, *args):
    process = FORK.Process(target=function, args=args)
    process.start()
    process.join()


def test_writers_that_end_well_leave_their_rows_for_others_to_finish():
    rb = grouped()
    for member in range(SIZE):
        run(rb.extend, rows(0, "a", [member]) + rows(1, "b", [member]))
        assert rb.can_sample() == (member == SIZE - 1)
    assert drained(rb) == [0, 1]


@pytest.mark.parametrize("end", ["kill", "exception"])
def test_what_a_dead_writer_left_unfinished_joins_no_later_group(end):
    def write():
        for members in [0, 1], [2, 3]:
            rb.extend(rows(0, "same", members))
        rb.extend(rows(1, "same", [0, 1, 2]))
        if end == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise MemoryError

    rb = grouped()
    run(write)
    for member in range(SIZE):
        rb.extend(rows(2, "same", [member]))
    assert (drained(rb), len(rb), rb.stats()["dropped_count"]) == ([0, 2], 0, 3)


def test_groups_that_nobody_will_finish_make_way_for_a_writer():
    rb = grouped(8)
    run(rb.extend, [row for key in range(4) for row in rows(key, key, [0, 1])])
    writer = Child(lambda: len(rb.extend(rows(9, 9), timeout=60)))
    assert groups_in(rb.sample(SIZE, wait=True, timeout=60)) == [9]
    assert (writer.result(), len(rb), rb.stats()["dropped_count"]) == (SIZE, 4, 4)


def test_a_writer_that_unfinished_groups_hold_up_is_told_or_makes_its_own_way(monkeypatch):
    monkeypatch.setattr(_engine, "_STALL", 0)
    rb, halves = grouped(8), [row for key in range(3) for row in rows(key, key, [0, 1])]
    rb.extend(halves)
    with pytest.warns(UserWarning, match="6 of the queue's 8 slots"), pytest.raises(TimeoutError):
        rb.extend(rows(9, 9), timeout=0.2)
    rb.extend(rows(1, 1, [2, 3]), timeout=0)
    assert drained(rb) == [1]
    rb = grouped(8)
    run(rb.extend, halves)
    rb.extend(rows(9, 9), timeout=60)
    assert (drained(rb), rb.stats()["dropped_count"]) == ([9], 2)


def test_a_handle_that_only_writes_obeys_a_rate_limiter():
    rb = grouped()
    writer = data.ReplayBuffer(storage=rb.storage, rate_limiter=data.RateLimiter(1))
    writer.extend(rows(0, "a"))
    with pytest.raises(TimeoutError, match="catch up"):
        writer.extend(rows(1, "a"), timeout=0)
    assert drained(rb) == [0]
    writer.extend(rows(1, "a"), timeout=0)


def test_a_few_groups_are_found_among_many_used_slots():
    sampler = QueueSampler(group_key="prompt", group_size=2)
    rb = data.ReplayBuffer(storage=data.LazyTensorStorage(5000), sampler=sampler)
    prompts = torch.arange(5000) // 2
    prompts[[20, 21, 4998, 4999]] = torch.tensor([-1, -2, -3, -4])
    rb.extend({"prompt": prompts})
    assert (len(rb.sample(5000)["prompt"]), rb.can_sample(2)) == (4996, False)
    rb.extend({"prompt": torch.tensor([-4, -1, -3])})
    assert (rb.sample(8)["prompt"].tolist(), len(rb)) == ([-4, -4, -1, -1, -3, -3], 1)


def test_a_group_with_one_stale_row_is_skipped_whole():
    rb = grouped(max_staleness=1)
    rb.sampler.consumer_version = 5
    rb.extend(rows(0, "a", [0], version=3) + rows(1, "b", version=4))
    assert drained(rb) == [1]
    rb.extend(rows(0, "a", [1, 2, 3], version=5) + rows(2, "a", [0, 1], version=5))
    rb.extend(rows(2, "a", [2, 3], version=6))
    assert (drained(rb), len(rb), rb.stats()["stale_count"]) == ([2], 0, SIZE)


def test_checkpoints_and_other_handles_keep_the_groups(tmp_path):
    rb = grouped(directory=tmp_path / "table")
    rb.extend(rows(0, "a") + rows(1, "b") + rows(2, "a", [0, 1]))
    assert groups_in(rb.sample(SIZE)) == [0]
    rb.extend(rows(3, "c"))
    rb.dumps(tmp_path / "saved")
    loaded = grouped(64)
    loaded.loads(tmp_path / "saved")
    with pytest.raises(ValueError, match="whole groups"):
        rlrs.open(tmp_path / "table", sampler=data.RandomSampler()).sample()
    with pytest.raises(ValueError, match="order or its groups"):
        data.ReplayBuffer(sampler=QueueSampler()).loads(tmp_path / "saved")
    for own in loaded, rlrs.open(tmp_path / "table", collate_fn=list):
        own.extend(rows(2, "a", [2, 3]))
        assert drained(own) == [1, 3, 2]


@pytest.mark.parametrize(
    "groups", [{}, {"group_key": "prompt", "group_size": SIZE}], ids=["plain", "grouped"]
)
def test_a_copy_made_beside_a_reader_and_a_writer_has_whole_groups_in_order(groups):
    def work():
        for first in itertools.count(0, 2):
            rb.extend({"n": np.arange(first, first + 2), "prompt": np.zeros(2), "wide": np.zeros((2, 2000))})
            if len(rb) > 100:
                rb.sample(SIZE)

    rb = data.ReplayBuffer(
        storage=data.LazyTensorStorage(128), sampler=QueueSampler(**groups), output="numpy"
    )
    worker = Child(work)
    try:
        assert rb.wait_until_sampleable(64, timeout=60)
        copies = (copy.deepcopy(rb) for _ in range(25))
        for numbers in (own.sample(128)["n"] for own in copies if own.can_sample(SIZE)):
            assert (np.diff(numbers) > 0).all()
            assert not groups or not np.diff(numbers.reshape(-1, SIZE) // SIZE).any()
    finally:
        worker.kill()


def test_a_killed_reader_costs_at_most_its_batch():
    def write(writer):
        for group in range(writer, 1200, 2):
            for members in [0], [1, 2, 3]:
                rb.extend(rows(group, f"{writer} {group % 3}", members), timeout=60)

    def read():
        while True:
            for group in groups_in(rb.sample(wait=True)):
                given[group] += 1

    rb, given, chance, kills = grouped(), FORK.RawArray("i", 1200), random.Random(0), 0
    writers, readers = [Child(write, writer) for writer in range(2)], [Child(read), Child(read)]
    while any(writer.process.is_alive() for writer in writers):
        time.sleep(chance.random() / 20)
        assert all(reader.process.is_alive() for reader in readers)
        readers.pop(0).kill()
        readers.append(Child(read))
        kills += 1
    for child in readers:
        child.kill()
    for writer in writers:
        writer.result()
    for group in drained(rb):
        given[group] += 1
    assert (max(given), len(rb), rb.stats()["dropped_count"]) == (1, 0, 0)
    assert sum(given) >= 1200 - 2 * (kills + 2)


def test_bad_groups_are_refused():
    with pytest.raises(TypeError, match="both"):
        QueueSampler(group_key="prompt")
    with pytest.raises(ValueError, match="multiple of group_size"):
        grouped(batch_size=6)
    with pytest.raises(ValueError, match="holds only 3"):
        grouped(3)
    sampler = QueueSampler(group_key="prompt", group_size=2)
    with pytest.raises(ValueError, match="n_step"):
        data.ReplayBuffer(storage=data.LazyTensorStorage(8), sampler=sampler, n_step=2, gamma=0.9)
    rb = grouped()
    with pytest.raises(ValueError, match="groups its rows by"):
        rb.extend([*rows(0, "a"), {"group": 1}])
    assert len(rb) == 0


@pytest.mark.parametrize("written", [0, SIZE])
def test_a_sampler_that_would_take_groups_apart_is_refused_as_it_is_given(written):
    rb = grouped()
    rb.extend(rows(0, "a", range(written)))
    for sampler in (
        data.PrioritizedSampler(32, 1, 1),
        data.ConsumingSampler(),
        data.SamplerWithoutReplacement(),
        data.PromptGroupSampler(num_groups=2),
        data.StalenessAwareSampler(),
    ):
        with pytest.raises(ValueError, match="whole groups"):
            rb.set_sampler(sampler)
    data.ReplayBuffer(storage=rb.storage).extend(rows(1, "b"))
    assert drained(rb) == ([0, 1] if written else [1])
