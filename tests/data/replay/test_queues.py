"""``QueueSampler`` without groups: each row once, oldest first, and writers that wait."""

import contextlib
import copy
import os
import random
import signal
import threading
import time
from collections import deque

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

import rlrs
from rlrs import data
from rlrs.collectors import Collector
from rlrs.data import NothingToSampleError, QueueSampler
from rlrs.envs import GymEnv
from tests.data.replay.rows import FORK, Child, buffer, episode, numbered


def queue(capacity=10, batch_size=4, **options):
    return buffer(capacity, sampler=QueueSampler(), batch_size=batch_size, **options)


def on_disk(path, capacity=10, **options):
    storage = data.LazyMemmapStorage(capacity, scratch_dir=path)
    return data.TensorDictReplayBuffer(storage=storage, sampler=QueueSampler(), batch_size=4, **options)


def drained(rb, key="x"):
    return [x for batch in rb for x in batch[key].tolist()]


@pytest.mark.parametrize("storage", [data.LazyTensorStorage, data.ListStorage])
@pytest.mark.parametrize("capacity", [1, 7, 100])
def test_it_follows_a_deque(storage, capacity):
    chance, model, count = random.Random(capacity), deque(), 0
    rb = data.TensorDictReplayBuffer(storage=storage(capacity), sampler=QueueSampler())
    for _ in range(300):
        size, move = chance.randint(1, capacity), chance.random()
        if move < 0.02:
            rb.empty()
            model.clear()
        elif move < 0.04:
            rb = copy.deepcopy(rb)
        elif move < 0.06:
            rb.load_state_dict(rb.state_dict())
        elif move < 0.55 and len(model) + size > capacity:
            with pytest.raises(TimeoutError, match="Nothing was written"):
                rb.extend(numbered(-size, 0), timeout=0)
        elif move < 0.55:
            rb.extend(numbered(count, count + size), timeout=0)
            model += range(count, count + size)
            count += size
        elif model:
            assert rb.sample(size)["x"].tolist() == [model.popleft() for _ in range(min(size, len(model)))]
        assert (len(rb), rb.can_sample(size)) == (len(model), bool(model))


def test_a_write_that_could_never_fit_is_refused_at_once():
    rb = queue()
    with pytest.raises(ValueError, match="11 rows can never fit"):
        rb.extend(torch.zeros(11))
    rb.extend(numbered(0, 10))
    with pytest.raises(ValueError, match="11 rows can never fit"):
        rb.extend(numbered(0, 11))


def test_a_wait_is_for_a_whole_batch_until_its_timeout_or_a_writer_is_held_up():
    rb = queue(batch_size=8)
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)
    rb.extend(numbered(0, 3))
    assert len(rb.sample(wait=True, timeout=0.01)) == 3
    rb.extend(numbered(3, 7))
    writer = threading.Timer(0.02, lambda: [rb.extend(numbered(x, x + 6)) for x in (7, 13)])
    writer.start()
    assert rb.sample(wait=True, timeout=60)["x"].tolist() == list(range(3, 11))
    writer.join()
    rb.sample(3)
    writer = threading.Thread(target=rb.extend, args=(numbered(19, 25),))
    writer.start()
    assert rb.sample(wait=True)["x"].tolist() == list(range(14, 19))
    writer.join()


def test_ctrl_c_ends_a_writers_wait():
    def write():
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            rb.add(numbered(10, 11)[0])

    rb = queue()
    rb.extend(numbered(0, 10))
    Child(write).result()
    assert drained(rb) == list(range(10))


def test_a_sample_that_fails_consumes_nothing():
    def transform(batch):
        if faults:
            raise faults.pop()
        return batch

    faults = [KeyboardInterrupt(), KeyError()]
    rb = queue(transform=transform)
    rb.extend(numbered(0, 10))
    for fault in KeyError, KeyboardInterrupt:
        with pytest.raises(fault):
            rb.sample()
    with pytest.raises(ValueError, match="out has"):
        rb.sample(out=numbered(0, 5))
    out = rb.sample()
    assert rb.sample(out=out) is out
    assert (out["x"].tolist(), rb.sample(out=out)["x"].tolist()) == ([4, 5, 6, 7], [8, 9])
    assert rb.stats()["samples_returned"] == 10


def test_heterogeneous_rows_come_in_any_layout():
    rb = data.ReplayBuffer(storage=data.ListStorage(4), sampler=QueueSampler(), output="numpy")
    rb.extend([{"x": np.arange(size)} for size in (1, 3, 2)] + [{"x": np.zeros(2, np.float32)}])
    with pytest.raises(ValueError, match="Cannot collate"):
        rb.sample(4, layout="padded")
    assert rb.sample(2, layout="padded", padding_value=-1)["x"].tolist() == [[0, -1, -1], [0, 1, 2]]
    assert [row["x"].tolist() for row in rb.sample(4)] == [[0, 1], [0, 0]]


def test_a_transform_of_writes_is_applied_once_though_the_write_is_tried_again():
    rb, rows = queue(4), numbered(4, 6)
    rb.extend(numbered(0, 4))
    rb.append_transform(lambda batch: batch.set("x", batch["x"].mul_(10)), invert=True)
    with pytest.raises(TimeoutError):
        rb.extend(rows, timeout=0)
    rb.sample()
    rb.extend(rows, timeout=0)
    assert drained(rb) == [40, 50]


def test_every_handle_waits_and_consumes(tmp_path):
    rb = on_disk(tmp_path)
    rb.extend(numbered(0, 10))
    others = [rlrs.open(tmp_path, sampler=data.PrioritizedSampler(10, 1, 1)), rlrs.open(tmp_path)]
    for other in [*others, data.TensorDictReplayBuffer(storage=rb.storage)]:
        with pytest.raises(TimeoutError):
            other.add(numbered(10, 11)[0], timeout=0)
    taken = others[0].sample()["x"].tolist()
    assert drained(others[1]) == [x for x in range(10) if x not in taken]
    with pytest.raises(NothingToSampleError):
        rb.sample()


def test_stale_rows_are_skipped_and_counted(tmp_path):
    rb = buffer(10, sampler=QueueSampler(max_staleness=1), batch_size=4)
    rb.extend(numbered(0, 10, policy_version=torch.tensor([0, 3, 1, 2, 0, 5, 2, 2, 2, 4])))
    rb.sampler.consumer_version = torch.tensor(3)
    assert rb.sample()["x"].tolist() == [1, 3, 5, 6]
    rb.sampler.increment_consumer_version()
    rb.dumps(tmp_path)
    loaded = buffer(10, sampler=QueueSampler(max_staleness=1), batch_size=4)
    loaded.loads(tmp_path)
    for own in loaded, copy.deepcopy(rb), rb:
        assert (drained(own), own.stats()["stale_count"], len(own)) == ([9], 5, 0)


def test_rows_without_a_version_are_kept_for_a_sampler_that_needs_none():
    rb = buffer(10, sampler=QueueSampler(max_staleness=0), batch_size=4)
    rb.extend(numbered(0, 3))
    with pytest.raises(ValueError, match="policy_version"):
        rb.sample()
    rb.sampler.max_staleness = None
    assert drained(rb) == [0, 1, 2]


def steps_of(envs, start, stop):
    return torch.stack([episode(env, start, stop, 30) for env in range(envs)])


@pytest.mark.parametrize("compress", [None, ["obs"]])
@pytest.mark.parametrize(("envs", "capacity"), [(1, 9), (3, 40)])
def test_windows_and_stacks_are_whole_in_a_small_queue(envs, capacity, compress):
    steps = {"n_step": 3, "gamma": 1.0, "frame_stack": {"obs": 3}, "store_once": ["obs"]}
    storage = data.LazyTensorStorage(capacity, ndim=2)
    rb = data.TensorDictReplayBuffer(storage=storage, sampler=QueueSampler(), compress=compress, **steps)
    rows = []
    for start in range(0, 30, 5):
        while True:
            try:
                rb.extend(steps_of(envs, start, start + 5), timeout=0)
                break
            except TimeoutError:
                rows.append(rb.sample(1))
    rows = torch.cat([*rows, rb.sample(capacity)])
    for env in range(envs):
        own = rows[rows["name"] == env]
        assert own["t"].tolist() == list(range(30))
        assert (own["obs"][..., 0] % 1000).tolist() == [[max(t - 2, 0), max(t - 1, 0), t] for t in range(30)]
        assert own["next", "reward"][:, 0].tolist() == [min(3, 30 - t) for t in range(30)]


def test_the_last_steps_of_an_idle_stream_are_given_short_when_their_slots_are_needed():
    rb = queue(n_step=3, gamma=1.0, batch_size=10)
    rb.extend(episode(0, 0, 4), stream=0)
    rb.extend(episode(1, 0, 6, 6), stream=1)
    assert (drained(rb, "obs"), len(rb)) == ([[0], [1], *([1000 + t] for t in range(6))], 2)
    with pytest.raises(TimeoutError):
        rb.extend(episode(2, 0, 6, 6), stream=1, timeout=0)
    short = rb.sample()
    assert (short["steps_to_next_obs"].tolist(), short["next", "obs"].tolist()) == ([[2], [1]], [[4], [4]])
    assert not short["next", "terminated"].any()
    rb.extend(episode(2, 0, 6, 6), stream=1, timeout=0)


def test_a_row_whose_frames_had_gone_before_it_came_is_dropped_with_a_warning():
    rb = queue(6, frame_stack={"obs": 2}, batch_size=6)
    for rows, stream in (episode(0, 0, 2), 0), (episode(1, 0, 5, 5), 1), (episode(0, 2, 5), 0):
        rb.extend(rows, stream=stream, timeout=0)
        given = drained(rb, "t")
    assert given == [3, 4]
    with pytest.raises(TimeoutError):
        rb.extend(episode(2, 0, 5, 5), stream=1, timeout=0)
    assert not rb.can_sample()
    rb.extend(episode(2, 0, 5, 5), stream=1, timeout=0)
    with pytest.warns(UserWarning, match="dropped 1 rows"):
        assert len(rb.sample()) == 5
    assert rb.stats()["dropped_count"] == 1


def test_a_queue_that_was_written_without_links_gives_n_step_rows():
    rb = queue()
    rb.extend(episode(0, 0, 5, 5))
    other = data.TensorDictReplayBuffer(storage=rb.storage, sampler=QueueSampler(), n_step=2, gamma=1.0)
    assert other.can_sample(5)
    assert other.sample(5)["next", "reward"][:, 0].tolist() == [2, 2, 2, 2, 1]


def test_the_open_end_of_a_queue_without_links_is_given_short_when_its_slots_are_needed():
    def run():
        rb = queue()
        rb.extend(episode(0, 0, 5))
        other = data.TensorDictReplayBuffer(storage=rb.storage, sampler=QueueSampler(), n_step=3, gamma=1.0)
        whole = other.sample(5)
        with pytest.raises(TimeoutError):
            rb.extend(episode(0, 5, 15), timeout=0)
        short = other.sample(5)
        rb.extend(episode(0, 5, 15), timeout=0)
        return torch.cat([whole, short, other.sample(5)])["steps_to_next_obs"].flatten().tolist()

    # In a child, since no signal ends a loop in the engine.
    assert Child(run).result() == [3, 3, 3, 2, 1, 3, 3, 3, 3, 3]


def test_hindsight_and_a_rate_limiter_work_on_a_queue():
    rb = data.HERReplayBuffer(
        lambda batch: torch.zeros(len(batch), 1),
        her_ratio=1.0,
        strategy="final",
        storage=data.LazyTensorStorage(10),
        sampler=QueueSampler(),
        rate_limiter=data.RateLimiter(1, slack=100),
        batch_size=4,
    )
    rows = episode(0, 0, 6, 6)
    rb.extend(rows.update({"achieved_goal": rows["obs"], "desired_goal": -torch.ones(6, 1)}))
    given = torch.cat(list(rb))
    assert (given["t"].tolist(), given["desired_goal"][:, 0].tolist()) == (list(range(6)), [5] * 6)


@pytest.mark.parametrize("limiter", [data.RateLimiter(1, min_size=8), data.RateLimiter(0.1, slack=1)])
def test_a_rate_limiter_and_a_full_queue_do_not_wait_for_each_other(limiter):
    rb = queue(rate_limiter=limiter)
    writer, given = Child(lambda: [rb.extend(numbered(x, x + 6)) for x in range(0, 30, 6)] and None), []
    while len(given) < 20:
        given += rb.sample(timeout=20)["x"].tolist()
    assert (given, writer.result()) == (list(range(len(given))), None)


STANDOFFS = {
    "a cap below one": lambda: (rb := capped(0.5), rb, 6, 2),
    "a cap that a whole batch would pass": lambda: (rb := capped(1), rb, 6, 8),
    "a share that cannot fit beside a write": lambda: (rb := queue(), mixed(rb), 6, 8),
    "a share of a limited queue": lambda: (rb := queue(rate_limiter=data.RateLimiter(1)), mixed(rb), 2, 8),
}


def capped(ratio):
    storage = data.LazyTensorStorage(10)
    return data.RateLimitedReplayBuffer(samples_per_insert=ratio, storage=storage, sampler=QueueSampler())


def mixed(rb):
    return data.ReplayBufferEnsemble(rb, sample_from_all=True)


@pytest.mark.parametrize("make", STANDOFFS.values(), ids=STANDOFFS)
def test_a_writer_and_a_reader_never_both_wait(make):
    (rb, reader, rows, size), written, given = make(), 0, []
    for _ in range(30):
        with contextlib.suppress(TimeoutError):
            written += len(rb.extend(numbered(written, written + rows), timeout=0))
        with contextlib.suppress(TimeoutError):
            given += reader.sample(size, wait=True, timeout=0)["x"].flatten().tolist()
    assert given[:30] == list(range(30))


def read_until(rb, ended):
    seen = []
    while True:
        is_last = ended.value
        try:
            seen += rb.sample(wait=True, timeout=0.02)["x"].tolist()
        except TimeoutError:
            if is_last:
                return seen


@pytest.mark.parametrize("storage", [data.LazyTensorStorage, data.ListStorage])
def test_each_row_comes_once_while_processes_are_stopped_and_woken(storage):
    def write(first):
        for start in range(first, first + 6000, 12):
            rb.extend(numbered(start, start + 12), timeout=60)

    rb = data.ReplayBuffer(storage=storage(64), sampler=QueueSampler(), batch_size=10)
    chance, ended = random.Random(0), FORK.RawValue("b", 0)
    readers = [Child(read_until, rb, ended) for _ in range(2)]
    writers = [Child(write, first) for first in (0, 6000, 12000)]
    for _ in range(30):
        victim = chance.choice(readers + writers)
        victim.signal(signal.SIGSTOP)
        time.sleep(chance.random() / 100)
        victim.signal(signal.SIGCONT)
    for writer in writers:
        writer.result()
    ended.value = 1
    seen = [reader.result() for reader in readers]
    assert sorted(seen[0] + seen[1]) == list(range(18000))
    assert all(
        own == sorted(own) for each in seen for w in range(3) if (own := [x for x in each if x // 6000 == w])
    )


def test_a_row_that_a_stopped_updater_hides_is_dropped_only_for_a_writer_and_with_a_warning():
    def update():
        while True:
            rb.set_at_("pad", pad, [0])

    rb, pad = queue(2, batch_size=1), torch.ones(1, 500_000)
    rb.extend(numbered(0, 2, pad=pad.expand(2, -1)))
    updater = Child(update)
    try:
        for _ in range(2000):
            updater.signal(signal.SIGCONT)
            time.sleep(0.002)
            updater.signal(signal.SIGSTOP)
            os.waitid(os.P_PID, updater.process.pid, os.WSTOPPED)
            if len(rb["x"]) == 1:
                break
        assert (rb.can_sample(), len(rb)) == (True, 2)
        assert (drained(rb), len(rb)) == ([1], 1)
        with pytest.raises(TimeoutError):
            rb.extend(numbered(2, 3, pad=pad), timeout=0)
        assert not rb.can_sample()
        rb.extend(numbered(2, 3, pad=pad), timeout=60)
        with pytest.warns(UserWarning, match="dropped 1 rows"):
            assert drained(rb) == [2]
    finally:
        updater.kill()


def test_workers_of_a_loader_share_the_rows():
    rb = queue(16)
    writer = Child(lambda: [rb.extend(numbered(x, x + 8)) for x in range(0, 80, 8)] and None)
    batches = rb.as_dataset(num_batches=20)
    loader = DataLoader(
        batches,
        None,
        num_workers=2,
        collate_fn=lambda batch: batch["x"].tolist(),
        multiprocessing_context=FORK,
    )
    assert sorted(x for batch in loader for x in batch) == list(range(80))
    writer.result()


def test_a_collector_fills_it_waits_and_shuts_down():
    rb = queue(40, batch_size=30)
    collector = Collector(GymEnv("CartPole-v1"), None, frames_per_batch=10, total_frames=-1, replay_buffer=rb)
    collector.start()
    rows = torch.cat([rb.sample(wait=True, timeout=60) for _ in range(4)])
    assert rb.wait_until_sampleable(40, timeout=60)
    collector.shutdown()
    rows = torch.cat([rows, *rb])
    goes_on = ~rows["next", "done"][:-1, 0]
    assert len(rows) == rb.write_count == 160
    assert torch.equal(rows["next", "observation"][:-1][goes_on], rows["observation"][1:][goes_on])


@pytest.mark.filterwarnings("ignore:.*power loss")
@pytest.mark.parametrize("seed", range(6))
def test_a_power_loss_may_give_a_row_again_but_loses_no_flushed_one(tmp_path, seed):
    def wide(start, stop):
        return TensorDict(
            {"x": torch.arange(start, stop), "pad": torch.ones(stop - start, 100)}, [stop - start]
        )

    def work():
        rb = on_disk(tmp_path, 600)
        rb.extend(wide(0, 500))
        rb.sample(200)
        rb.flush()
        flushed = file.read_bytes()
        rb.sample(100)
        rb.extend(wide(500, 750))
        return flushed

    def reopen():
        rb = rlrs.open(tmp_path)
        count, seen = len(rb), drained(rb)
        rb.extend(wide(1000, 1600), timeout=5)
        return count, seen, drained(rb)

    file, chance = tmp_path / "table.rlrs", random.Random(seed)
    flushed, found = Child(work).result(), bytearray(file.read_bytes())
    for page in (page for page in range(0, len(flushed), 4096) if chance.random() < 0.5):
        found[page : page + 4096] = flushed[page : page + 4096]
    found[32] ^= 1  # The boot's id.
    file.write_bytes(found)
    count, seen, later = Child(reopen).result()
    assert (count, seen, later) == (len(seen), sorted(set(seen)), list(range(1000, 1600)))
    assert set(range(300, 500)) <= set(seen) <= set(range(200, 750))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"storage": data.ListStorage(10, max_bytes=1000)}, "max_bytes"),
        ({"prefetch": 1, "batch_size": 2}, "prefetch"),
        ({"consume_after_n_samples": 2}, "each row once"),
        ({"storage": data.LazyTensorStorage(3), "frame_stack": {"obs": 4}}, "frame_stack"),
    ],
)
def test_what_has_no_meaning_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        data.ReplayBuffer(sampler=QueueSampler(), **arguments)


def test_slices_that_another_handles_table_cannot_give_are_refused_at_construction():
    with pytest.raises(ValueError, match="slice sampler"):
        data.ReplayBuffer(storage=queue().storage, sampler=data.SliceSampler(slice_len=2))
    storage = buffer(10, consume_after_n_samples=1).storage
    with pytest.raises(ValueError, match="left span"):
        data.ReplayBuffer(storage=storage, sampler=data.SliceSampler(slice_len=2, span=True))
