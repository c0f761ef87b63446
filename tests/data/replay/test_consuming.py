"""Tables whose rows are used up: ``ConsumingSampler`` and ``consume_after_n_samples``."""

import copy
import pickle
import random
from collections import Counter

import pytest
import torch
import torchrl.data

import rlrs
from rlrs import data
from rlrs.data import ConsumingSampler, NothingToSampleError
from tests.data.replay.rows import Child, buffer, episode, numbered, prioritized


def drained(rb, size=7):
    seen = []
    while rb.can_sample(size):
        seen += rb.sample(size)["x"].tolist()
    return seen


@pytest.mark.parametrize("storage", ["LazyTensorStorage", "ListStorage"])
@pytest.mark.parametrize("uses", [1, 3])
def test_users_see_what_they_see_in_torchrl(storage, uses):
    def story(library):
        rb = library.ReplayBuffer(storage=getattr(library, storage)(10), consume_after_n_samples=uses)
        told = [type(rb.sampler).__name__, rb.sampler.max_sample_count, rb.sampler.ran_out]
        rb.extend(torch.arange(10))
        told += [sorted(rb.sample(12).tolist()) for _ in range(uses - 1)]
        first = rb.sample(4).tolist()
        told += [
            len(rb),
            len(rb.storage),
            rb.can_sample(9),
            sorted(rb.extend(torch.arange(10, 14)).tolist()) == sorted(first),
        ]
        rest = rb.sample(20).tolist()
        told += [sorted(first + rest), len(rb), rb.write_count]
        while len(rb):
            told.append(len(rb.sample(3 if uses == 1 else 20)))
        with pytest.raises(RuntimeError):
            rb.sample(1)
        return [*told, rb.sampler.ran_out, rb.can_sample(1)]

    assert story(data) == story(torchrl.data)


@pytest.mark.parametrize("make", [buffer, prioritized])
@pytest.mark.parametrize("capacity", [1, 5, 40, 300])
def test_it_follows_a_plain_model(make, capacity):
    chance, uses, count = random.Random(capacity), 1 + capacity % 3, 0
    rb, left = make(capacity, consume_after_n_samples=uses), {}
    for _ in range(150):
        size = chance.randint(1, capacity // 2 + 2)
        if chance.random() < 0.03:
            rb.empty()
            left.clear()
        elif chance.random() < 0.35:
            rb.extend(numbered(count, count + size))
            left |= dict.fromkeys(range(count, count + size), uses)
            count, stored = count + size, set(rb["x"].tolist())
            # An unread row goes only where there is no other slot, and the new rows go last.
            assert len(stored & set(left)) == min(len(left), capacity)
            assert size > capacity or stored >= set(range(count - size, count))
            left = {x: own for x, own in left.items() if x in stored}
        elif left:
            drawn = rb.sample(size)["x"].tolist()
            assert len(set(drawn)) == len(drawn) == min(size, len(left))
            left |= {x: left[x] - 1 for x in drawn}
            left = {x: own for x, own in left.items() if own}
        assert (len(rb), rb.can_sample(1)) == (len(left), bool(left))
    assert Counter(drained(copy.deepcopy(rb))) == left


def test_the_last_rows_of_a_large_table_are_drawn_evenly():
    torch.manual_seed(0)
    rb = buffer(5000, consume_after_n_samples=1)
    rb.extend(numbered(0, 5000))
    rb.sample(4996)
    slots = Counter()
    for _ in range(1200):
        slots[rb.sample(1)["index"].item()] += 1
        rb.extend(numbered(0, 1))
    assert len(rb) == 4
    # A new row takes the first free slot, so the oldest rows leave in turn and four slots remain.
    assert all(240 < count < 360 for _, count in slots.most_common(4))


def test_a_consumed_row_has_no_mass():
    torch.manual_seed(0)
    rb, firsts = prioritized(3, eps=0, consume_after_n_samples=1), Counter()
    for _ in range(600):
        rb.extend(numbered(0, 3), priority=[1.0, 3.0, 1e9])
        best = rb.sample(1)
        assert best["x"].tolist() == [2]
        rb.update_priority(best["index"], 1e12)
        assert rb.sampler.priorities.nansum() == 4
        firsts[tuple(rb.sample(5)["x"].tolist())] += 1
    assert set(firsts) == {(0, 1), (1, 0)}
    assert 410 < firsts[1, 0] < 490


def test_an_update_for_a_row_whose_slot_was_reused_is_dropped():
    rb = prioritized(4, consume_after_n_samples=1)
    rb.extend(numbered(0, 4))
    batch = rb.sample(2)
    rb.extend(numbered(4, 6))
    rb.update_tensordict_priority(batch.set("td_error", torch.full((2,), 9.0)))
    assert rb.sampler.priorities.tolist() == [1.0] * 4


def test_consumed_rows_still_serve_as_neighbours():
    steps = {"n_step": 3, "gamma": 1.0, "frame_stack": {"obs": 2}, "store_once": ["obs"]}
    rb = buffer(20, consume_after_n_samples=1, batch_size=3, **steps)
    rb.extend(episode(0, 0, 10))
    batches = list(rb)
    assert len(rb) == 2
    rb.extend(episode(0, 10, 12, 12))
    rows = torch.cat(batches + list(rb))
    assert sorted(rows["t"].tolist()) == list(range(12))
    assert rows["obs"][..., 0].tolist() == [[max(t - 1, 0), t] for t in rows["t"].tolist()]
    assert rows["next", "reward"][:, 0].tolist() == [min(3, 12 - t) for t in rows["t"].tolist()]


@pytest.mark.parametrize("by_priority", [False, True])
def test_each_slice_is_given_as_often_as_asked(by_priority):
    sampler = (
        data.PrioritizedSliceSampler(20, 1, 1, slice_len=4) if by_priority else data.SliceSampler(slice_len=4)
    )
    rb = buffer(20, sampler=sampler, consume_after_n_samples=2, batch_size=12)
    rb.extend(episode(0, 0, 10, 10))
    slices = Counter(tuple(each) for batch in rb for each in batch["t"].view(-1, 4).tolist())
    assert slices == {tuple(range(start, start + 4)): 2 for start in range(7)}
    assert len(rb) == 0


def test_group_and_staleness_samplers_consume():
    extra = {"prompt": torch.arange(24) // 4, "policy_version": torch.zeros(24, dtype=torch.int64)}
    for sampler in (
        data.PromptGroupSampler(samples_per_group=4, group_key="prompt"),
        data.StalenessAwareSampler(),
    ):
        rb = buffer(30, sampler=sampler, consume_after_n_samples=1, batch_size=16)
        rb.extend(numbered(0, 24, **extra))
        batches = [batch["x"].tolist() for batch in rb]
        assert ([len(each) for each in batches], sorted(batches[0] + batches[1])) == (
            [16, 8],
            list(range(24)),
        )


def test_eviction_takes_rows_out_of_the_count():
    rb = data.ReplayBuffer(storage=data.ListStorage(100, max_bytes=4500), consume_after_n_samples=1)
    rb.extend([torch.full((1000,), x, dtype=torch.uint8) for x in range(10)])
    assert (len(rb), sorted(rb.sample(10)[:, 0].tolist()), len(rb)) == (4, [6, 7, 8, 9], 0)


@pytest.mark.parametrize("uses", [1, 2])
def test_processes_share_the_uses(uses):
    rb = buffer(3000, sampler=ConsumingSampler(uses), batch_size=50)
    rb.extend(numbered(0, 3000))
    readers = [Child(lambda: [x for batch in rb for x in batch["x"].tolist()]) for _ in range(3)]
    assert Counter(x for reader in readers for x in reader.result()) == dict.fromkeys(range(3000), uses)


def test_every_handle_and_every_copy_knows_the_uses(tmp_path):
    storage = data.LazyMemmapStorage(10, scratch_dir=tmp_path / "table")
    rb = data.TensorDictReplayBuffer(storage=storage, consume_after_n_samples=2)
    rb.extend(numbered(0, 10))
    rb.sample(10)
    first = rlrs.open(tmp_path / "table", sampler=data.SamplerWithoutReplacement()).sample(4)["x"].tolist()
    rb.extend(numbered(10, 12))
    expected = {x: 1 + (x >= 10) for x in range(12) if x not in first}
    rb.dumps(tmp_path / "saved")
    loaded, restored = buffer(20, consume_after_n_samples=2), buffer(10, consume_after_n_samples=2)
    loaded.loads(tmp_path / "saved")
    restored.load_state_dict(rb.state_dict())
    for other in loaded, restored, pickle.loads(pickle.dumps(rb)), rlrs.open(tmp_path / "table"):
        other.extend(numbered(12, 14))
        assert Counter(drained(other)) == expected | {12: 2, 13: 2}
    with pytest.raises(NothingToSampleError, match="consumed"):
        rb.sample(1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"consume_after_n_samples": 0}, ValueError, "positive"),
        ({"consume_after_n_samples": True}, TypeError, "whole"),
        ({"consume_after_n_samples": 5000}, ValueError, "4095"),
        ({"sampler": ConsumingSampler(2)}, ValueError, "conflicts"),
        ({"prefetch": 2, "batch_size": 2}, ValueError, "prefetch"),
        ({"sampler": data.SliceSampler(slice_len=2, span=True)}, ValueError, "left span"),
        ({"sampler": data.SamplerWithoutReplacement()}, ValueError, "without replacement"),
        ({"writer": data.TensorDictMaxValueWriter(rank_key="x")}, ValueError, "MaxValueWriter"),
    ],
)
def test_what_has_no_meaning_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        buffer(**{"consume_after_n_samples": 1} | arguments)


def test_a_table_keeps_the_rule_of_its_first_write():
    plain, consuming = buffer(), buffer(sampler=ConsumingSampler())
    for rb, message in (plain, "before the first write"), (consuming, "consumed after 1"):
        rb.extend(episode(0, 0, 3))
        with pytest.raises(ValueError, match=message):
            rb.set_sampler(ConsumingSampler(2))
    with pytest.raises(ValueError, match="before the first write"):
        ConsumingSampler().sample(plain.storage, 1)
    with pytest.raises(ValueError, match="order"):
        consuming.set_sampler(data.SliceSampler(slice_len=2))
