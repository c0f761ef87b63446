"""``rb[env, time]``, ``stats``, ``keys`` and ``repr``."""

import copy

import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import rlrs
from rlrs.data import LazyMemmapStorage, LazyStackStorage, LazyTensorStorage, TensorDictReplayBuffer
from tests.data.replay.rows import buffer, numbered, prioritized

INDICES = [(1, 2), (slice(None), 0), (0, slice(None)), (..., -1), (slice(1, 3), slice(None, None, 2))]
INDICES += [(torch.tensor([0, 2]), torch.tensor([1, 0])), ([2, 1], slice(0, 2))]


def steps(envs, start, stop):
    return TensorDict(
        x=100 * torch.arange(envs)[:, None] + torch.arange(start, stop), batch_size=[envs, stop - start]
    )


@pytest.mark.parametrize("lengths", [[3, 2, 4, 2], [4] * 7])
def test_rows_are_at_torchrls_environment_and_time(lengths, tmp_path):
    ours = TensorDictReplayBuffer(storage=LazyMemmapStorage(36, ndim=2, scratch_dir=tmp_path))
    theirs = torchrl.data.TensorDictReplayBuffer(storage=torchrl.data.LazyTensorStorage(36, ndim=2))
    time = 0
    for length in lengths:
        for rb in (ours, theirs):
            rb.extend(steps(3, time, time + length))
        time += length
        for rb in (ours, copy.deepcopy(ours), rlrs.open(tmp_path)):
            for index in INDICES:
                assert rb[index]["x"].equal(theirs[:][index]["x"])
                assert rb[rb[index]["index"]]["x"].equal(rb[index]["x"])
    ours.set_at_("x", -1, (1, slice(0, 2)))
    ours[0, 1] = TensorDict(x=torch.tensor(-2))
    assert ours[:2, :2]["x"].flatten().tolist()[1:] == [-2, -1, -1]


def test_a_time_that_has_partly_gone_is_left_out_or_refused():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8, ndim=2))
    rb.extend(steps(2, 0, 3))
    rb.extend(steps(2, 3, 6))
    assert rb[:, :]["x"].tolist() == [[4, 5, 3], [104, 105, 103]]
    assert rb[1, :]["x"].tolist() == [104, 105, 102, 103]
    for index in [(0, 2), (2, 0), (0, 4)]:
        with pytest.raises(IndexError):
            rb[index]
    rb.extend(steps(3, 0, 1))
    with pytest.raises(ValueError, match="same number of environments"):
        rb[0, 0]
    rb.empty()
    rb.add(steps(3, 7, 8)[:, 0])
    assert rb[:, 0]["x"].tolist() == [7, 107, 207]


def test_stats_are_torchrls():
    both = buffer(10), torchrl.data.TensorDictReplayBuffer(storage=torchrl.data.LazyTensorStorage(10))
    for rb in both:
        rb.extend(numbered(0, 7))
        rb.extend(numbered(0, 7))
        rb.sample(3), rb.sample(2)
    ours, theirs = (rb.stats() for rb in both)
    assert ours.pop("bytes") > 0
    assert ours == theirs


def test_keys_and_repr_show_what_is_stored():
    rb = prioritized(n_step=3, gamma=0.5, batch_size=4)
    assert rb.keys() == []
    assert "rows=0" in repr(rb)
    rb.extend(numbered(0, 3).set(("next", "reward"), torch.zeros(3, 1)))
    assert rb.keys() == ["x", ("next", "y"), ("next", "reward")]
    for words in (
        "('next', 'y'): float32[3]",
        "n_step=3",
        "rows=3",
        "bytes=",
        "PrioritizedSampler(",
        "batch_size=4",
    ):
        assert words in repr(rb)
    varied = TensorDictReplayBuffer(storage=LazyStackStorage(4))
    varied.extend([TensorDict(a=torch.ones(2), text="x"), TensorDict({"a": 1, ("b", "c"): 2})])
    assert varied.keys() == ["a", "text", ("b", "c")]


@pytest.mark.parametrize("name", ["LazyTensorStorage", "ListStorage"])
def test_a_storage_contains_the_slots_that_torchrls_does(name):
    ours, theirs = (getattr(package.data, name)(5) for package in (rlrs, torchrl))
    for storage in (ours, theirs):
        for slot in range(3):
            storage.set(slot, torch.ones(2))
    slots = range(-5, 6)
    expected = [theirs.contains(slot) for slot in slots]
    assert [ours.contains(slot) for slot in slots] == ours.contains(torch.tensor(slots)).tolist() == expected
