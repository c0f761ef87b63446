"""State that is shared between samplers, processes and checkpoints is never taken or restored in part."""

import _thread
import copy
import fcntl
import itertools
import json
import os
import pickle
import sys
import threading

import pytest
import torch

import rlrs
from rlrs._core import Table
from rlrs.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.data.replay.damage import BOOT, patch
from tests.data.replay.rows import FORK, Child, buffer, episode, in_child, numbered, prioritized


def epochs(storage, **options):
    return TensorDictReplayBuffer(
        storage=storage, sampler=SamplerWithoutReplacement(), batch_size=2, **options
    )


def filled(count=100, **options):
    rb = epochs(LazyTensorStorage(count), **options)
    rb.extend(numbered(0, count))
    return rb


def values(batches):
    return [x for batch in batches for x in batch["x"].tolist()]


def draw_once(storage):
    return len(epochs(storage).sample())


@pytest.mark.parametrize(
    "run", [lambda function, storage: function(storage), in_child], ids=["here", "child"]
)
def test_short_lived_samplers_leave_an_epoch_alone(run):
    rb, seen = filled(), []
    for number, batch in enumerate(rb):
        seen += batch["x"].tolist()
        if number < 20:
            assert run(draw_once, rb.storage) == 2
    assert sorted(seen) == list(range(100))


def test_a_new_sampler_starts_a_whole_epoch_where_another_stopped():
    rb = filled(10)
    for _ in range(20):
        other = epochs(rb.storage)
        assert not other.sampler.ran_out
        assert sorted(values(other)) == list(range(10))
        other.sample()


def test_samplers_of_two_processes_have_an_epoch_each():
    rb, (ours, theirs) = filled(10), FORK.Pipe()

    def child():
        own = epochs(rb.storage)
        first = own.sample()
        theirs.send(None), theirs.recv()
        return sorted(values([first, *own]))

    process = Child(child)
    ours.recv()
    assert sorted(values(epochs(rb.storage))) == list(range(10))
    ours.send(None)
    assert process.result() == list(range(10))


def test_a_table_that_is_opened_again_leaves_later_samplers_alone(tmp_path):
    storage = LazyMemmapStorage(20, scratch_dir=tmp_path)
    epochs(storage).extend(numbered(0, 20))
    seen = [batch for batch in epochs(storage) if len(rlrs.open(tmp_path).sample())]
    assert sorted(values(seen)) == list(range(20))


def test_a_module_that_serves_as_a_transform_keeps_its_mode():
    encoder = torch.nn.BatchNorm1d(2)
    ReplayBuffer(storage=LazyTensorStorage(4), transform=encoder)
    assert encoder.training


def test_more_live_samplers_than_the_limit_are_refused():
    live = [filled(10)]
    live += [epochs(live[0].storage) for _ in range(15)]
    with pytest.raises(RuntimeError, match="16 live samplers"):
        epochs(live[0].storage)
    live.pop()
    assert len(values(epochs(live[0].storage))) == 10


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_a_copy_keeps_its_epoch_from_new_samplers(duplicate):
    rb = filled(10)
    first, twin = rb.sample(), duplicate(rb)
    assert draw_once(twin.storage) == 2
    assert sorted(values([first, *twin])) == list(range(10))


def test_an_epoch_is_restored_to_the_sampler_that_loads_it():
    first = filled(10)
    second = epochs(first.storage)
    drawn, restored = second.sample(), epochs(LazyTensorStorage(10))
    restored.load_state_dict(second.state_dict())
    assert sorted(values([drawn, *restored])) == list(range(10))


class Clipping(PrioritizedSampler):
    def update_priority(self, index, priority, *, storage=None):
        super().update_priority(index, priority.clamp(max=50), storage=storage)


class Reordering(PrioritizedSampler):
    def update_priority(self, index, priority, *, storage=None):
        super().update_priority(index.flip(0).tolist(), priority.flip(0).clamp(max=50))


class Choosing(PrioritizedSampler):
    def sample(self, storage, batch_size):
        return torch.arange(batch_size) % len(storage), {}


@pytest.mark.parametrize("kind", [Clipping, Reordering, Choosing])
def test_a_subclass_drops_the_priorities_of_rows_that_have_gone(kind):
    rb = buffer(4, sampler=kind(4, 1.0, 1.0))
    rb.extend(numbered(0, 4))
    batch = rb.sample(64).set("td_error", torch.full([64], 50.0))
    rb.extend(numbered(4, 6), priority=1.0)
    rb.update_tensordict_priority(batch)
    assert rb.sampler.priorities.tolist() == [1, 1, 50, 50]


def test_a_table_is_not_recovered_under_a_live_process(tmp_path):
    ours, theirs = FORK.Pipe()

    def hold():
        rb = ReplayBuffer(storage=LazyMemmapStorage(10, scratch_dir=tmp_path))
        rb.extend(torch.arange(3))
        theirs.send(None), theirs.recv()

    holder = Child(hold)
    ours.recv()
    patch(tmp_path, BOOT, bytes(8))
    before = (tmp_path / "table.rlrs").read_bytes()
    with pytest.raises(RuntimeError, match="another machine"):
        rlrs.open(tmp_path)
    assert (tmp_path / "table.rlrs").read_bytes() == before
    holder.kill()
    assert rlrs.open(tmp_path)[:].tolist() == [0, 1, 2]


def test_a_table_that_another_machine_has_begun_to_open_is_refused(tmp_path):
    in_child(lambda: len(ReplayBuffer(storage=LazyMemmapStorage(10, scratch_dir=tmp_path))))
    with (tmp_path / "table.rlrs").open("rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH, 2, 2**30)
        with pytest.raises(AssertionError, match="another machine"):
            in_child(lambda: len(rlrs.open(tmp_path)))


def test_every_row_that_a_checkpoint_counts_can_be_read():
    rb, stop = buffer(4000, store_once=["obs"]), threading.Event()

    def write():
        for t in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            rb.extend(torch.cat([episode(name, t, t + 1) for name in range(8)]), stream=torch.arange(8))

    for t in range(500):
        rb.extend(episode(9, t, t + 1).expand(8), stream=torch.arange(8) + 8)
    writer = Child(write)
    try:
        overtaken = 0
        while overtaken < 10:
            before, state = rb.write_count, rb.state_dict()
            overtaken += rb.write_count > before + 8
            restored = buffer(4000, store_once=["obs"])
            restored.load_state_dict(state)
            rows = restored[:]
            assert len(rows) == len(restored)
            assert (rows["next", "obs"] == rows["obs"] + 1).all()
            assert json.loads(restored.storage._table.verify())["faults"] == []
    finally:
        writer.kill()


def test_an_interrupt_at_any_call_within_loads_leaves_all_or_nothing(tmp_path):
    saved = prioritized(beta=0.25)
    saved.extend(numbered(0, 5))
    saved.dumps(tmp_path)
    outcomes = set()
    for stop_at in itertools.count():
        rb, calls = prioritized(beta=0.75), itertools.count()
        rb.extend(numbered(0, 2))

        def profile(frame, event, _, calls=calls, stop_at=stop_at):
            if event == "c_return" and frame.f_code.co_name == "_restore" and next(calls) == stop_at:
                sys.setprofile(None)
                _thread.interrupt_main()

        try:
            sys.setprofile(profile)
            rb.loads(tmp_path)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            outcomes.add((len(rb), rb.sampler.beta))
    assert outcomes == {(2, 0.75), (5, 0.25)}


@pytest.mark.parametrize("how", ["state_dict", "dumps", "deepcopy"])
@pytest.mark.parametrize("own_generator", [True, False])
def test_a_buffer_that_prefetches_goes_on_with_the_same_batches(how, own_generator, tmp_path):
    def make():
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return buffer(100, prefetch=3, batch_size=4, generator=generator)

    rb, restored = make(), make()
    rb.extend(numbered(0, 50))
    rb.sample()
    rb.extend(numbered(50, 100))
    if how == "state_dict":
        restored.load_state_dict(rb.state_dict())
    elif how == "dumps":
        rb.dumps(tmp_path), restored.loads(tmp_path)
    else:
        restored = copy.deepcopy(rb)
    following = []
    for each in (rb, restored):
        torch.manual_seed(0)
        following.append(values(each.sample() for _ in range(8)))
    assert following[0] == following[1]


def test_the_rows_that_an_iterator_drew_ahead_are_not_lost():
    rb, restored = filled(40, prefetch=3), epochs(LazyTensorStorage(40))
    batches = iter(rb)
    first = values([next(batches), next(batches)])
    restored.load_state_dict(rb.state_dict())
    assert sorted(first + values(restored)) == list(range(40))
    first += values([next(batches)])
    batches.close()
    assert sorted(first + values(rb)) == list(range(40))


@pytest.mark.parametrize("written", [1, 10])
@pytest.mark.parametrize("slices", [False, True])
def test_one_huge_priority_is_not_handed_on(written, slices):
    torch.manual_seed(0)
    sampler = PrioritizedSliceSampler(5000, 1, 1, slice_len=4) if slices else PrioritizedSampler(5000, 1, 1)
    rb = buffer(5000, sampler=sampler, batch_size=64, **({} if slices else {"n_step": 3, "gamma": 0.9}))
    rb.extend(episode(0, 0, 100))
    rb.update_priority([7], [1e8])
    for start in range(100, 100 + 30 * written, written):
        rb.extend(episode(0, start, start + written))
        rb.update_priority([7], [1.0])
        rb.update_tensordict_priority(rb.sample().set("td_error", torch.ones(64)))
    assert rb.sampler.priorities[-10:].max() == rb.sampler.default_priority == 1


def test_rows_that_cannot_be_drawn_do_not_change_the_odds_of_the_others():
    torch.manual_seed(0)
    rb = prioritized(100_000, n_step=3, gamma=0.9)
    priority = torch.full([100_000], 1e-3)
    priority[[5, 70_000, -2, -1]] = torch.tensor([1e4, 3e4, 1e12, 1e12])
    rb.extend(episode(0, 0, 100_000), priority=priority)
    drawn = torch.cat([rb.sample(64)["t"] for _ in range(100)])
    assert [(drawn == t).float().mean().item() for t in (5, 70_000)] == pytest.approx([0.25, 0.75], abs=0.02)


@pytest.mark.parametrize("how", ["state_dict", "pickle"])
def test_a_table_that_evicts_is_restored_into_its_slots_and_its_epoch(how):
    def make():
        return ReplayBuffer(
            storage=ListStorage(100, max_bytes=1000), sampler=SamplerWithoutReplacement(), batch_size=5
        )

    rb, restored = make(), make()
    slots = rb.extend(list(range(210)))
    first = rb.sample()
    if how == "pickle":
        restored = pickle.loads(pickle.dumps(rb))
    else:
        restored.load_state_dict(rb.state_dict())
    assert 10 < len(restored) == len(rb) < 100
    assert [restored[slot] for slot in slots[-len(rb) :]] == list(range(210 - len(rb), 210))
    assert sorted(itertools.chain(first, *restored)) == list(range(210 - len(rb), 210))
    assert restored.add(0) == 10


def test_what_a_killed_save_left_is_removed_however_small(tmp_path):
    for size in (0, 100, 160_000):
        (tmp_path / f".unfinished-table-{size}").write_bytes(bytes(size))
    filled(4).dumps(tmp_path)
    assert os.listdir(tmp_path) == ["table.rlrs"]
    assert json.loads(Table.open(tmp_path, False)[0].verify())["rows"] == 4


def test_passing_a_buffer_through_a_queue_closes_no_descriptor_of_its_file():
    """Classic locks, which macOS has to use, end when any does."""

    def is_locked(rb):
        try:
            fcntl.lockf(rb.storage._table.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 10**6)
        except OSError:
            return True
        return False

    queue, rb = FORK.Queue(), buffer()
    fcntl.lockf(rb.storage._table.fileno(), fcntl.LOCK_EX, 1, 10**6)
    receiver = Child(lambda: len(queue.get()) + len(queue.get()))
    queue.put(rb), queue.put(rb)
    assert receiver.result() == 0
    assert in_child(is_locked, rb)
