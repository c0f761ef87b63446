"""A slice across episodes is consecutive steps of one environment, however they were written."""

import copy
import gc
import itertools
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch

import rlrs
from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SliceSampler,
    TensorDictReplayBuffer,
    prefill_replay_buffer,
)
from rlrs.envs import GymWrapper, SerialEnv
from tests.data.replay.damage import BOOT, patch
from tests.data.replay.rows import Child, buffer, episode
from tests.envs.toys import wait_until

HEAD = 128


class Lived(gymnasium.Env):
    """It observes its name, its steps in all, and those of its episode."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, name, lengths):
        self.lengths, self.state = itertools.cycle(lengths), np.float32([name, 0, 0])

    def reset(self, *, seed=None, options=None):
        self.state, self.length = self.state * np.float32([1, 1, 0]), next(self.lengths)
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([0, 1, 1])
        return self.state, 1.0, self.state[2] == self.length, False, {}


def envs(count, first=0, lengths=(4, 4, 3, 1)):
    """Their episodes end within batches of four steps, and with them."""
    makers = [lambda name=name: GymWrapper(Lived(name, lengths)) for name in range(first, first + count)]
    return makers[0]() if count == 1 else SerialEnv(count, makers)


def across(capacity=500, ndim=1, storage=LazyTensorStorage, length=6, **options):
    sampler = SliceSampler(slice_len=length, across_episodes=True, output_layout="batch_time")
    return TensorDictReplayBuffer(storage=storage(capacity, ndim=ndim), sampler=sampler, **options)


def assert_every_window(rb, length=6):
    """The slices are exactly the stored runs of one environment's consecutive steps."""
    stored = {tuple(step) for step in rb[:]["observation"][:, :2].tolist()}
    expected = {(env, t) for env, t in stored if all((env, t + k) in stored for k in range(length))}
    batch = rb.sample(15 * len(stored) * length)
    steps = batch["observation"]
    assert (steps[..., :2].diff(dim=1) == torch.tensor([0, 1])).all()
    assert {tuple(step) for step in steps[:, 0, :2].tolist()} == expected
    assert torch.equal(batch["is_init"][:, 1:, 0], steps[:, 1:, 2] == 0)
    assert batch["is_init"][:, 0].all()


WAYS = {
    "flat": lambda rb, batch: rb.extend(batch.reshape(-1)),
    "other keys": lambda rb, batch: rb.extend(batch.exclude("collector").reshape(-1).cpu()),
    "time first": lambda rb, batch: [rb.extend(step) for step in batch.unbind(-1)],
    "row by row": lambda rb, batch: [rb.add(row) for row in batch.reshape(-1)],
    "list": lambda rb, batch: rb.extend(list(batch.reshape(-1))),
    "stream": lambda rb, batch: rb.extend(
        batch.clone().reshape(-1), stream=torch.arange(3).repeat_interleave(4)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("ids", [True, False])
def test_a_collectors_batches_that_are_written_by_hand(way, ids):
    rb = across(50)
    for batch in Collector(envs(3), frames_per_batch=12, total_frames=72, track_traj_ids=ids):
        WAYS[way](rb, batch)
    assert_every_window(rb)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("ids", [True, False])
def test_copies_of_batches_that_keep_their_shape(count, ids):
    rb = across(ndim=min(count, 2), storage=LazyTensorStorage if ids else ListStorage)
    for batch in Collector(
        envs(count), frames_per_batch=4 * count, total_frames=24 * count, track_traj_ids=ids
    ):
        rb.extend(batch.clone())
    assert_every_window(rb)


@pytest.mark.parametrize(
    "options", [{}, {"reset_at_each_iter": True}, {"postproc": lambda batch: batch.clone().reshape(-1)}]
)
def test_collectors_that_write_themselves(options):
    rb = across(ndim=1 if "postproc" in options else 2)
    both = [Collector(envs(2, first), frames_per_batch=8, replay_buffer=rb, **options) for first in (0, 2)]
    for collector in both * 5:
        collector.next()
    assert_every_window(rb)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(MultiSyncCollector, {}), (MultiSyncCollector, {"cat_results": -1}), (MultiAsyncCollector, {})],
)
def test_batches_from_workers(kind, options):
    rb, makers = across(), [lambda first=first: envs(2, first) for first in (0, 2)]
    collector = kind(makers, frames_per_batch=16, total_frames=128, **options)
    for batch in collector:
        rb.extend(batch.reshape(-1))
    collector.shutdown()
    assert_every_window(rb)


def test_workers_that_write_themselves():
    rb, makers = across(ndim=2), [lambda first=first: envs(2, first) for first in (0, 2)]
    collector = MultiAsyncCollector(makers, frames_per_batch=8, total_frames=96, replay_buffer=rb)
    list(collector)
    collector.shutdown()
    assert_every_window(rb)


def test_a_batch_that_is_left_out_leaves_a_gap():
    rb = across()
    for number, batch in enumerate(Collector(envs(2, lengths=[4]), frames_per_batch=8, total_frames=72)):
        if number % 4 != 2:
            rb.extend(batch.reshape(-1))
    assert_every_window(rb)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_batch_that_is_shuffled_in_place_is_judged_as_a_copy(mode):
    rb = across()
    with mode():
        first, second, third = Collector(envs(2, lengths=[50]), frames_per_batch=8, total_frames=24)
        second["next", "done"][:, -1] = False  # One of the two entries may change.
        third[:] = third[[1, 0]]
        rb.extend(first.reshape(-1))
        rb.extend(second.reshape(-1))
        with pytest.raises(ValueError, match="stream="):
            rb.extend(third.reshape(-1))
    assert_every_window(rb)


def test_a_restart_that_no_id_or_flag_shows_is_not_taken_for_a_step():
    rb = across(length=3)
    for batch in Collector(
        envs(2, lengths=[50]), frames_per_batch=8, total_frames=32, reset_at_each_iter=True
    ):
        rb.extend(batch.exclude("collector").reshape(-1))
    batch = rb.sample(300)
    assert torch.equal(batch["is_init"][:, 1:, 0], batch["observation"][:, 1:, 2] == 0)


@pytest.mark.parametrize("ways", ["vcccc", "cvvvv", "-vvvv", "vcvcv", "cvcvc"])
def test_views_copies_and_batches_left_out_make_no_false_start(ways):
    rb = across(ndim=2, length=2, frame_stack={"observation": 2})
    for way, batch in zip(ways, Collector(envs(2, lengths=[7, 5, 3]), frames_per_batch=8), strict=False):
        if way != "-":
            rb.extend(batch if way == "v" else batch.clone())
    before, now = rb.sample(1000)["observation"].unbind(2)
    assert (now[..., 1].diff(dim=1) == 1).all()
    assert torch.equal(before[..., 2], (now[..., 2] - 1).clamp_min(0))


def test_a_flat_copy_of_several_environments_is_refused():
    rb, batch = across(), Collector(envs(2), frames_per_batch=4).next()
    with pytest.raises(ValueError, match="stream="):
        rb.extend(batch.reshape(-1).clone())
    assert not len(rb)


def test_episodes_that_take_turns_under_no_name_are_refused():
    rb = across()
    for name in (1, 2):
        rb.extend(episode(name, 0, 3).set("episode", torch.full((3,), name)))
    with pytest.raises(ValueError, match="goes on after the rows of another"):
        rb.extend(episode(1, 3, 6).set("episode", torch.full((3,), 1)))
    assert len(rb) == 6


@pytest.mark.parametrize("method", ["add", "extend"])
def test_steps_of_environments_that_take_turns_without_ids_are_refused(method):
    def write(t):
        steps = torch.cat([episode(name, t, t + 1) for name in (1, 2, 3)])
        return rb.extend(steps) if method == "extend" else list(map(rb.add, steps))

    rb = across()
    write(0)
    with pytest.raises(ValueError, match="goes on after the rows of another"):
        write(1)


@pytest.mark.parametrize("ending", ["done", "id", "is_first", "end_episode"])
def test_one_step_at_a_time_into_a_plain_buffer(ending):
    sampler = SliceSampler(slice_len=9, across_episodes=True, init_key="is_first")
    rb = ReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler, output="numpy")
    for name, t in itertools.product(range(3), range(3)):
        extra = {
            "done": {"next": {"done": t == 2}},
            "id": {"episode": name},
            "is_first": {"is_first": t == 0},
        }
        rb.add({"step": 3 * name + t} | extra.get(ending, {}))
        if ending == "end_episode" and t == 2:
            rb.end_episode()
    batch = rb.sample(9, out=rb.sample(9))
    assert batch["step"].tolist() == list(range(9))
    assert batch["is_first"].flatten().tolist() == [True, False, False] * 3


def test_returns_and_stacks_stop_at_an_episodes_end():
    rb = across(ndim=2, n_step=3, gamma=1.0, frame_stack={"observation": 2}, store_once=["observation"])
    list(Collector(envs(2, lengths=[4]), frames_per_batch=6, total_frames=48, replay_buffer=rb))
    batch = rb.sample(600)
    before, now = batch["observation"].unbind(2)
    left = (4 - now[..., 2]).clamp_max(3)
    assert (now[..., 1].diff(dim=1) == 1).all()
    assert torch.equal(before[..., 2], (now[..., 2] - 1).clamp_min(0))
    assert torch.equal(batch["next", "reward"][..., 0], left)
    assert torch.equal(batch["next", "observation"][:, :, 1, 2], now[..., 2] + left)


def test_the_links_are_in_checkpoints_copies_and_directories(tmp_path):
    rb = across(40, storage=lambda size, ndim: LazyMemmapStorage(size, scratch_dir=tmp_path / "table"))
    for batch in Collector(envs(2), frames_per_batch=8, total_frames=64):
        rb.extend(batch.reshape(-1))
    rb.dumps(tmp_path / "saved")
    larger = across(100)
    larger.loads(tmp_path / "saved")
    for each in (larger, copy.deepcopy(rb), rlrs.open(tmp_path / "table")):
        assert_every_window(each)
    within = buffer(100, sampler=SliceSampler(slice_len=3))
    within.loads(tmp_path / "saved")
    assert (within.sample(300)["observation"].reshape(100, 3, 3).diff(dim=1)[..., 2] == 1).all()


@pytest.mark.parametrize("sampler", [None, lambda: SliceSampler(slice_len=2)])
def test_rows_that_were_written_without_such_links_are_refused(sampler):
    rb = buffer(sampler=sampler)
    rb.extend(episode(0, 0, 4, 4))
    with pytest.raises(ValueError, match="without across_episodes"):
        rb.set_sampler(SliceSampler(slice_len=2, across_episodes=True))
    with pytest.raises(ValueError, match="without across_episodes"):
        across().load_state_dict(rb.state_dict())


def _collect(rb, first):
    for _ in Collector(envs(2, first), frames_per_batch=8, replay_buffer=rb):
        pass


def test_writers_that_are_killed_and_stopped_leave_no_false_link():
    rb = across(300, ndim=2)
    for first, number in [(0, signal.SIGSTOP), (4, signal.SIGKILL)]:
        children, before = [Child(_collect, rb, first + at) for at in (0, 2)], rb.write_count
        try:
            wait_until(lambda before=before: rb.write_count > before + 400)
            os.kill(children[0].process.pid, number)
            for _ in range(20):
                steps = rb.sample(120, wait=True, timeout=60)["observation"]
                assert (steps[..., :2].diff(dim=1) == torch.tensor([0, 1])).all()
        finally:
            for child in children:
                child.kill()


def test_after_a_power_loss_no_link_leads_to_a_lost_rows_successor(tmp_path):
    rb = across(40, storage=lambda size, ndim: LazyMemmapStorage(size, scratch_dir=tmp_path), length=3)
    rb.extend(Collector(envs(1), frames_per_batch=9).next())
    rb.storage.view("observation")[8] = 99
    del rb
    gc.collect()
    patch(tmp_path, BOOT, bytes(8))
    patch(tmp_path, HEAD, bytes(8))
    with pytest.warns(UserWarning, match="1 rows"):
        rb = rlrs.open(tmp_path)
    assert rb.extend(Collector(envs(1, 1), frames_per_batch=9).next())[0] == 8
    assert_every_window(rb, 3)


def assert_true_links(rb):
    before, now = rb.sample(600)["observation"].reshape(-1, 2, 2, 3).unbind(2)
    assert (now[..., :2].diff(dim=1) == torch.tensor([0, 1])).all()
    assert torch.equal(before[..., 2], (now[..., 2] - 1).clamp_min(0))


def stacked(capacity=500, ndim=1, **options):
    sampler, storage = SliceSampler(slice_len=2, **options), LazyTensorStorage(capacity, ndim=ndim)
    return TensorDictReplayBuffer(storage=storage, sampler=sampler, frame_stack={"observation": 2})


@pytest.mark.parametrize("kind", ["unlinked", "linked", "across"])
def test_a_prefilled_buffer_has_the_datasets_links(kind):
    dataset = buffer(37) if kind == "unlinked" else stacked(37, across_episodes=kind == "across")
    # Both number their episodes from zero.
    both = [Collector(envs(1, name, (7, 5)), frames_per_batch=4, replay_buffer=dataset) for name in (0, 1)]
    for collector in both[: 1 if kind == "unlinked" else 2] * 11:
        collector.next()
    rb = prefill_replay_buffer(stacked(across_episodes=kind == "across"), dataset, chunk_size=10)
    assert len(rb) == 37
    assert_true_links(rb)
    if kind == "across":
        assert_every_window(prefill_replay_buffer(across(), dataset))


@pytest.mark.parametrize("crosses", [False, True])
def test_an_ensemble_keeps_the_environments_that_it_routes_apart(crosses):
    members = [stacked(ndim=1 if crosses else 2, across_episodes=crosses) for _ in range(2)]
    rb = ReplayBufferEnsemble(*members, routing_key="task")
    for batch in Collector(envs(4), frames_per_batch=4, total_frames=48, track_traj_ids=False):
        rb.extend(batch.set("task", batch["observation"][..., 0].long() % 2))
    for member in members:
        assert_true_links(member)


def test_an_episode_that_leaves_a_member_and_comes_back_is_refused():
    rb = ReplayBufferEnsemble(stacked(), buffer(), routing_key="task")
    batch = Collector(envs(1), frames_per_batch=4).next()
    with pytest.raises(ValueError, match="leaves member 0"):
        rb.extend(batch.set("task", torch.tensor([0, 1, 0, 0])))
    rb.extend(batch.set("task", torch.tensor([1, 0, 0, 1])))
    assert [len(rb[0]), len(rb[1])] == [2, 2]
