"""Whole episodes from collectors, the backends of ``Collector``, and nested splits."""

import inspect
import multiprocessing
import os
import random
import sys

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlrs.collectors import Collector, MultiAsyncCollector, MultiCollector, MultiSyncCollector
from rlrs.collectors.utils import split_trajectories
from rlrs.data import LazyTensorStorage, TensorDictReplayBuffer, Unbounded
from rlrs.envs import ParallelEnv, SerialEnv, TensorDictPrimer
from rlrs.envs._processes import start_method
from tests.collectors.policies import assert_episodes_are_whole, fill, stamp
from tests.envs.toys import Chat, Copied, assert_same, counter

IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")


def batch_of(*lengths):
    return SerialEnv(len(lengths), counter, create_env_kwargs=[{"length": each} for each in lengths])


def episodes_of(batch):
    if MASK in batch.keys(True):
        return [row[row[MASK]].exclude(MASK) for row in batch]
    return list(batch.split(batch[IDS].unique_consecutive(return_counts=True)[1].tolist()))


def assert_ended(batch, count):
    episodes = episodes_of(batch)
    assert len(episodes) == count
    for episode in episodes:
        assert_episodes_are_whole(episode)
        assert episode["next", "done"].flatten().tolist() == [False] * (len(episode) - 1) + [True]


@pytest.mark.parametrize("seed", range(8))
def test_batches_hold_the_ended_episodes_of_a_plain_collector(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 7) for _ in range(draw.randint(1, 3))]
    count, layout, frames = draw.randint(1, 4), ["padded", "cat"][seed % 2], len(lengths) * draw.randint(1, 9)
    sizes = {"frames_per_batch": frames, "total_frames": 8 * frames}
    plain = torch.cat(list(Collector(batch_of(*lengths), stamp(), **sizes)), 1).reshape(-1)
    ended = plain[IDS][plain["next", "done"][:, 0]].tolist()

    batches = list(Collector(batch_of(*lengths), stamp(), trajs_per_batch=count, traj_format=layout, **sizes))
    assert len(batches) == len(ended) // count
    for batch in batches:
        assert_ended(batch, count)
        assert batch.names[-1] == "time"
        for episode in episodes_of(batch):
            ended.remove(episode[IDS][0])
            assert_same(episode, plain[plain[IDS] == episode[IDS][0]])
        if layout == "padded":
            assert not any(value.any() for value in batch[~batch[MASK]].values(True, True))


@pytest.mark.parametrize("layout", ["padded", "cat"])
def test_they_are_torchrls(layout):
    theirs = pytest.importorskip("torchrl.collectors")
    envs = pytest.importorskip("torchrl.envs")
    options = {"frames_per_batch": 8, "total_frames": 48, "trajs_per_batch": 3, "traj_format": layout}
    makers = [lambda n=n: envs.GymWrapper(Copied(n), categorical_action_encoding=True) for n in (3, 5)]
    expected = list(theirs.Collector(envs.SerialEnv(2, makers), stamp(), **options))
    found = list(Collector(batch_of(3, 5), stamp(), **options))
    assert len(found) == len(expected) == 4
    keys = [("next", "done"), ("next", "reward"), MASK]
    for ours, batch in zip(found, expected, strict=True):
        assert_same(ours.select(*keys, strict=False), batch.select(*keys, strict=False))
        assert torch.equal(ours["observation"][..., 1], batch["observation"][..., 1])


@pytest.mark.parametrize("disturb", ["reset", "rollout", "set_seed", "load_state_dict"])
def test_an_episode_that_was_disturbed_is_never_yielded(disturb):
    collector = Collector(batch_of(2, 7), frames_per_batch=6, trajs_per_batch=1)
    arguments = {"set_seed": [0], "load_state_dict": [collector.state_dict()]}.get(disturb, [])
    collector.next()
    getattr(collector, disturb)(*arguments)
    batches = [collector.next() for _ in range(8)]
    assert {batch.shape[1] for batch in batches} == {2, 7}
    for batch in batches:
        assert_ended(batch, 1)


def test_episodes_that_each_batch_cuts_off_are_not_kept():
    collector = Collector(batch_of(2, 7), frames_per_batch=6, trajs_per_batch=2, reset_at_each_iter=True)
    assert [collector.next().shape for _ in range(5)] == [(2, 2)] * 5
    assert len(collector._assembler.running) == 2


@pytest.mark.parametrize("option", [{"trajs_per_batch": 100}, {"replay_write_mode": "trajectory"}])
def test_a_buffer_gets_each_episode_as_it_ends(option):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    collector = Collector(batch_of(3, 5), frames_per_batch=4, total_frames=16, replay_buffer=buffer, **option)
    assert [(batch, len(buffer)) for batch in collector] == [(None, rows) for rows in (0, 3, 11, 11)]
    assert_ended(buffer[:], 3)


@pytest.mark.parametrize(("sync", "kind"), [(True, MultiSyncCollector), (None, MultiAsyncCollector)])
def test_workers_episodes_are_whole(make, sync, kind):
    lengths = [{"length": 3}, {"length": 7}]
    options = {"frames_per_batch": 4, "trajs_per_batch": 2, "create_env_kwargs": lengths}
    collector = make(Collector, counter, num_collectors=2, sync=sync, **options)
    assert type(collector) is kind
    seen = set()
    while len(seen) < 8 or {each % 2 for each in seen} != {0, 1}:
        assert_ended(batch := collector.next(), 2)
        ids = batch[IDS][:, 0].tolist()
        assert seen.isdisjoint(ids)
        seen.update(ids)
        if len(seen) == 4:
            collector.reset([True, False])


def test_workers_write_whole_episodes(make):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    options = {"frames_per_batch": 6, "total_frames": 18, "replay_buffer": buffer, "trajs_per_batch": 1}
    assert list(make(MultiCollector, [counter] * 2, sync=True, **options)) == [None] * 3
    assert_ended(buffer[:], 4)


def test_the_direct_backend_takes_a_list_of_one():
    collector = Collector([counter], backend="Direct", num_collectors=1, frames_per_batch=3)
    assert type(collector) is Collector
    assert collector.next().shape == (3,)
    assert "frames_per_batch" in inspect.signature(Collector).parameters


class Subclass(Collector):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (Collector, {"trajs_per_batch": 0}, ValueError, "trajs_per_batch"),
        (Collector, {"trajs_per_batch": 1, "traj_format": "flat"}, ValueError, "'flat'"),
        (Collector, {"traj_format": "cat"}, ValueError, "trajs_per_batch"),
        (Collector, {"replay_write_mode": "trajectory"}, ValueError, "replay_buffer"),
        (Collector, {"trajs_per_batch": 1, "track_traj_ids": False}, ValueError, "track_traj_ids"),
        (
            Collector,
            {"trajs_per_batch": 1, "postproc": lambda b: b.exclude("collector")},
            KeyError,
            "postproc",
        ),
        (MultiCollector, {"trajs_per_batch": 1, "split_trajs": True}, ValueError, "split_trajs"),
        (Collector, {"backend": "rpc"}, NotImplementedError, "'rpc'"),
        (Collector, {"backend": "threads"}, ValueError, "'threads'"),
        (Collector, {"sync": True}, ValueError, "process"),
        (Collector, {"num_collectors": 0}, ValueError, "num_collectors"),
        (Collector, {"create_env_fn": [counter] * 2}, ValueError, "process"),
        (Collector, {"create_env_fn": [counter] * 2, "num_collectors": 3}, ValueError, "3 workers"),
        (Collector, {"backend": "process", "backend_options": {"cat_results": 0}}, ValueError, "cat_results"),
        (Subclass, {"backend": "process"}, TypeError, "Subclass"),
        (MultiSyncCollector, {"sync": False}, ValueError, "sync"),
        (MultiSyncCollector, {"backend": "ray"}, NotImplementedError, "backend"),
    ],
)
def test_arguments_are_checked(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**{"create_env_fn": counter, "frames_per_batch": 2, **options}).next()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("as_nested", [True, torch.jagged])
def test_nested_trajectories_are_the_padded_ones(as_nested):
    batch = Collector(batch_of(3, 5), stamp(), frames_per_batch=14).next()
    padded, nested = split_trajectories(batch), split_trajectories(batch, as_nested=as_nested)
    assert nested.batch_size == (5, -1)
    assert set(nested.keys(True, True)) == set(batch.keys(True, True))
    for key, value in nested.items(True, True):
        assert value.layout == (torch.strided if as_nested is True else as_nested)
        for run, row, mask in zip(value.unbind(), padded[key], padded[MASK], strict=True):
            assert torch.equal(run, row[mask])
    if as_nested is True:
        assert_same(nested.to_padded_tensor(mask_key=MASK), padded)


def test_text_is_padded_but_not_nested():
    steps = TensorDict(traj_ids=[4, 4, 7], batch_size=3)
    steps["text"] = ["a", "b", "c"]
    for padded in map(split_trajectories, (steps, lazy_stack(steps.unbind(0)))):
        assert padded[padded["mask"]]["text"] == ["a", "b", "c"]
    with pytest.raises(TypeError, match="'text'"):
        split_trajectories(steps, as_nested=True)


def test_ragged_steps_are_joined_but_not_padded():
    options = {"frames_per_batch": 3, "trajs_per_batch": 2}
    batch = Collector(Chat(2), traj_format="cat", **options).next()
    assert [len(step["next", "tokens"]) for step in batch] == [2, 3, 2, 3]
    with pytest.raises(ValueError, match='traj_format="cat"'):
        Collector(Chat(2), **options).next()


@pytest.fixture
def choose():
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)


def test_a_chosen_fork_is_used_by_batches_and_collectors(make, choose):
    choose("fork")
    unpicklable = (length for length in [3])
    env = ParallelEnv(1, lambda: counter(next(unpicklable)))
    assert env.rollout(9).shape == (1, 3)
    env.close()

    policy, env = stamp(), ParallelEnv(2, counter)
    collector = make(MultiSyncCollector, [env, env], policy, frames_per_batch=8)
    assert [type(each).__name__ for each in collector.procs] == ["ForkProcess"] * 2
    first = collector.next()
    collector.update_policy_weights_(fill(policy, 5.0))
    second = collector.next()
    assert [each["weights"].unique().tolist() for each in (first, second)] == [[1.0], [5.0]]
    assert_episodes_are_whole(torch.cat([first, second], -1))
    env.close()


def test_a_chosen_fork_is_passed_over_once_cuda_has_started(choose, monkeypatch):
    choose("fork")
    assert start_method() == "fork"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert start_method() != "fork"


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="the default is spawn")
def test_the_default_that_a_lock_settles_on_is_no_choice(choose):
    choose(None)
    multiprocessing.RLock()
    env = ParallelEnv(1, counter)
    assert env._each(lambda _: os.getppid()) != [os.getpid()]
    env.close()


@pytest.mark.parametrize(("workers", "is_batched"), [(None, False), (None, True), (1, True)])
def test_only_private_state_that_is_primed_is_left_out_of_batches(make, workers, is_batched):
    def policy(step):
        count = step["memory", "_count"]
        step["action"], step["_seen"] = torch.ones(step.shape, dtype=torch.int64), count
        return step.set(("next", "memory", "_count"), count + 1)

    def primed():
        specs = {("memory", "_count"): Unbounded(1), "public": Unbounded(1)}
        return counter(9).append_transform(TensorDictPrimer(specs))

    options = {"frames_per_batch": 2, "num_collectors": workers, "trust_policy": True, "no_cuda_sync": True}
    collector = make(Collector, lambda: SerialEnv(1, primed) if is_batched else primed(), policy, **options)
    batches = torch.cat([collector.next() for _ in range(3)], -1)
    assert batches["_seen"].flatten().tolist() == list(range(6))
    assert batches.names[-1] == "time"
    for side in (batches, batches["next"]):
        assert "public" in side
        assert "memory" not in side


def test_a_buffer_that_was_written_and_emptied_gets_the_fields_that_it_has(make):
    buffer, sample = TensorDictReplayBuffer(storage=LazyTensorStorage(9)), counter(9).rollout(1)
    buffer.extend(sample)
    buffer.empty()
    collector = make(Collector, lambda: counter(9), frames_per_batch=4, total_frames=4, replay_buffer=buffer)
    with pytest.warns(UserWarning, match="traj_ids"):
        collector.next()
    assert set(buffer[:].exclude("index").keys(True, True)) == set(sample.keys(True, True))
    assert len(buffer) == 4
    assert torch.equal(buffer[:]["observation"][1:], buffer[:]["next", "observation"][:-1])


def test_whole_trajectories_refuse_a_storage_with_a_dimension_for_environments():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9, ndim=2))
    with pytest.raises(ValueError, match="ndim=1, not 2"):
        Collector(counter, frames_per_batch=4, trajs_per_batch=1, replay_buffer=buffer)


def test_a_batch_of_environments_may_be_ragged_from_its_reset_on():
    class Prompted(Chat):
        def _reset(self, tensordict):
            return TensorDict(text="<", tokens=torch.zeros(self.length - 1))

    env = SerialEnv(2, Prompted, create_env_kwargs=[{"length": 2}, {"length": 4}])
    steps = Collector(env, frames_per_batch=6).next()
    assert [[len(step["next", "tokens"]) for step in row] for row in steps] == [[2, 3, 2], [4, 5, 4]]
