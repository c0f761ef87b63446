"""Rows that were written without links get those that their ids and flags decide, and no others."""

import gc
import random
import signal

import pytest
import torch

import rlrs
from rlrs.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.data.replay.damage import BOOT, patch
from tests.data.replay.rows import Child, buffer, episode, in_child, numbered
from tests.envs.toys import wait_until

STEPS = {"n_step": 3, "gamma": 1.0, "frame_stack": {"obs": 3}}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def named(name, start, stop, length=None, id=None):
    return episode(name, start, stop, length).set(
        "episode", torch.full((stop - start,), name if id is None else id)
    )


def writes(seed, streams, count):
    """Parts of the episodes of environments that take turns."""
    choose, names = random.Random(seed), iter(range(1, 10_000))
    at = [(next(names), 0, choose.randint(1, 9)) for _ in range(streams)]
    size = choose.randint(1, 4)
    for turn in range(count):
        name, t, length = at[turn % streams]
        stop = min(t + size, length)
        yield named(name, t, stop, length)
        at[turn % streams] = (name, stop, length) if stop < length else (next(names), 0, choose.randint(1, 9))


def distinct(rb, *keys, size=4000, length=1):
    batch = rb.sample(size * length)
    return set(map(tuple, torch.cat([batch[key].reshape(size, -1) for key in keys], 1).tolist()))


def transitions(rb):
    return distinct(rb, "obs", ("next", "obs"), ("next", "reward"), "steps_to_next_obs")


def assert_true(rb):
    batch = rb.sample(500)
    now, t = batch["obs"][:, -1:, 0], batch["t"][:, None]
    assert torch.equal(batch["obs"][..., 0], now - torch.tensor([2, 1, 0]).minimum(t))
    assert torch.equal(batch["next", "obs"][:, -1], now + batch["steps_to_next_obs"])


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("capacity", [500, 60])
def test_they_are_the_links_that_a_writer_would_have_made(streams, capacity):
    for seed in range(6):
        plain, linked, later = buffer(capacity), buffer(capacity, **STEPS), list(writes(seed, streams, 130))
        for part in later[:90]:
            plain.extend(part), linked.extend(part)
        derived = TensorDictReplayBuffer(storage=plain.storage, **STEPS)
        sliced = TensorDictReplayBuffer(storage=plain.storage, sampler=SliceSampler(slice_len=3))
        for part in later[90:]:
            plain.extend(part), linked.extend(part)
            assert derived.can_sample(1)
        twin = TensorDictReplayBuffer(storage=linked.storage, sampler=SliceSampler(slice_len=3))
        assert distinct(sliced, "obs", length=3) == distinct(twin, "obs", length=3)
        found, expected = transitions(derived), transitions(linked)
        # Just after the oldest rows, an episode's start cannot be told from its middle.
        assert (
            found == expected if capacity == 500 else found <= expected and len(found) > len(expected) * 0.7
        )


def test_the_oldest_rows_after_a_wrap_start_no_episode():
    for seed in range(40):
        plain = buffer(30 + seed)
        for part in writes(seed, 1 + seed % 5, 90):
            plain.extend(part)
        assert_true(TensorDictReplayBuffer(storage=plain.storage, **STEPS))
        loaded = buffer(100, **STEPS)
        loaded.load_state_dict(plain.state_dict())
        assert_true(loaded)


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("left_out", ["episode", ("next", "obs")])
def test_ids_alone_decide_and_so_do_observations(storage, left_out):
    rb = TensorDictReplayBuffer(storage=storage(50))
    for name in (1, 2):
        rb.extend(named(name, 0, 4, 4).exclude(left_out))
    rb.set_sampler(SliceSamplerWithoutReplacement(slice_len=4, shuffle=False))
    assert rb.sample(8)["obs"].flatten().tolist() == [*range(1000, 1004), *range(2000, 2004)]
    rb.set_sampler(PrioritizedSliceSampler(50, 1.0, 1.0, slice_len=4))
    rb.extend(named(3, 0, 4).exclude(left_out))
    assert {steps[0] for steps in distinct(rb, "obs", length=4, size=100)} == {1000, 2000, 3000}


def in_turn(size, **options):
    return [named(name, t, t + size, 12, **options) for t in range(0, 12, size) for name in (1, 2)]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (in_turn(3, id=0), "two writers"),
        (in_turn(1, id=0)[:8], "two writers"),
        ([part.exclude(("next", "obs")) for part in in_turn(3, id=0)], "two writers"),
        ([part.exclude("episode") for part in in_turn(1)], "take turns"),
        ([part.exclude("episode") for part in in_turn(4)], "take turns"),
        ([numbered(0, 9)], "no ids, and no next observations"),
    ],
)
def test_rows_that_do_not_decide_their_links_are_refused(parts, words):
    rb, loading = buffer(50), buffer(50, sampler=SliceSampler(slice_len=2))
    rb.extend(torch.cat(parts))
    with pytest.raises(ValueError, match=f"{words}.*stream="):
        rb.set_sampler(SliceSampler(slice_len=2))
    assert len(rb.sample(3)) == 3
    loading.extend(parts[0])
    with pytest.raises(ValueError, match=words):
        loading.load_state_dict(rb.state_dict())
    assert len(loading) == len(parts[0])


def test_later_rows_that_decide_nothing_stop_draws_until_they_have_gone():
    rb = buffer(24)
    rb.extend(named(5, 0, 4, 4))
    rb.set_sampler(PrioritizedSliceSampler(24, 1.0, 1.0, slice_len=2))
    for part in in_turn(3, id=0):
        rb.extend(part)
    with pytest.raises(ValueError, match="two writers"):
        rb.sample(2)
    rb.extend(named(6, 0, 24))
    assert (rb.sample(40)["obs"].reshape(20, 2).diff() == 1).all()


def test_a_key_that_the_rows_lack_is_named():
    rb = buffer()
    rb.extend(named(1, 0, 4))
    with pytest.raises(ValueError, match='"trial"'):
        rb.set_sampler(SliceSampler(slice_len=2, traj_key="trial"))
    rb.set_sampler(SliceSampler(slice_len=4, traj_key="name"))
    assert rb.sample(4)["t"].tolist() == [0, 1, 2, 3]


def test_opening_a_directory_with_a_slice_sampler_changes_no_byte(tmp_path):
    plain = TensorDictReplayBuffer(storage=LazyMemmapStorage(50, scratch_dir=tmp_path))
    plain.extend(named(1, 0, 3))
    before = (tmp_path / "table.rlrs").read_bytes()
    rb = rlrs.open(tmp_path, sampler=SliceSampler(slice_len=6))
    assert (tmp_path / "table.rlrs").read_bytes() == before
    in_child(lambda: len(plain.extend(named(1, 3, 6))))
    assert rb.sample(6)["t"].tolist() == in_child(lambda: rb.sample(6)["t"].tolist()) == list(range(6))


def test_a_loaded_checkpoint_is_linked_for_good():
    plain, rb = buffer(), buffer(30, sampler=SliceSampler(slice_len=4))
    plain.extend(named(1, 0, 4, id=0))
    rb.load_state_dict(plain.state_dict())
    for t in range(4):
        rb.extend(torch.cat([named(name, t, t + 1, id=0) for name in (2, 3)]), stream=[0, 1])
    assert {steps[0] for steps in distinct(rb, "obs", length=4, size=100)} == {1000, 2000, 3000}


def test_rows_after_an_emptying_start_no_episode():
    plain = buffer(50)
    plain.extend(named(1, 0, 6))
    rb = TensorDictReplayBuffer(storage=plain.storage, **STEPS)
    plain.empty()
    plain.extend(named(1, 6, 16))
    assert_true(rb)


def _write(rb, first):
    for name in range(first, first + 4000):
        for start in (0, 3, 6):
            rb.extend(named(name, start, start + 3, 9).set("wide", torch.zeros(3, 20_000)))


def test_writers_that_are_killed_and_stopped_leave_no_false_link():
    plain = buffer(120)
    plain.extend(named(0, 0, 9, 9).set("wide", torch.zeros(9, 20_000)))
    rb = TensorDictReplayBuffer(storage=plain.storage, **STEPS)
    rb.append_transform(lambda batch: batch.exclude("wide"))
    children = [Child(_write, plain, first) for first in (1, 4001, 8001)]
    try:
        for child, number in zip(children, [signal.SIGSTOP, signal.SIGKILL, signal.SIGSTOP], strict=True):
            before = plain.write_count
            wait_until(lambda before=before: rb.can_sample(1) and plain.write_count > before + 150)
            child.signal(number)
        plain.extend(named(13_000, 0, 9, 9).set("wide", torch.zeros(9, 20_000)))
        wait_until(lambda: rb.can_sample(1) and (rb.sample(20)["name"] == 13_000).any())
        assert_true(rb)
    finally:
        for child in children:
            child.kill()


def test_a_hole_is_crossed_by_no_link_and_starts_no_episode(tmp_path):
    plain = TensorDictReplayBuffer(storage=LazyMemmapStorage(50, scratch_dir=tmp_path))
    for name in (1, 2, 3):
        plain.extend(named(name, 0, 12, 12))
    plain.storage.view("name")[[5, 12]] = 99
    del plain
    gc.collect()
    patch(tmp_path, BOOT, bytes(8))
    with pytest.warns(UserWarning, match="2 rows"):
        rb = rlrs.open(tmp_path, **STEPS)
    assert_true(rb)
    drawn = {int(obs) for *_, obs in distinct(rb, "obs")}
    assert drawn == {1000, 1001, 1002, *range(1008, 1012), *range(2003, 2012), *range(3000, 3012)}


def test_torchrls_checkpoint_of_a_ring_that_has_wrapped(tmp_path):
    theirs = pytest.importorskip("torchrl.data")
    source, rb = theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(40)), buffer(40, **STEPS)
    for part in writes(0, 3, 50):
        source.extend(part)
    source.dumps(tmp_path / "true")
    rb.loads(tmp_path / "true")
    assert_true(rb)
    source.extend(torch.cat(in_turn(3, id=0)))
    source.dumps(tmp_path / "mixed")
    with pytest.warns(UserWarning, match="perhaps falsely.*two writers"):
        rb.loads(tmp_path / "mixed")


def test_hindsight_finds_goals_in_rows_that_were_written_without_links():
    plain = buffer(100)
    for part in writes(1, 3, 30):
        for rows in (part, part["next"]):
            rows["achieved_goal"], rows["desired_goal"] = rows["obs"], rows["obs"] * 0
        plain.extend(part)
    rb = HERReplayBuffer(storage=plain.storage, her_ratio=1.0, reward_fn=lambda rows: rows["obs"] * 0)
    batch = rb.sample(500)
    ahead = batch["desired_goal"] - batch["obs"]
    assert 0 <= ahead.min() <= 1
    assert 4 < ahead.max() <= 9
