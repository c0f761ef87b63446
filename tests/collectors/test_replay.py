"""Collectors that write into a replay buffer themselves."""

import multiprocessing
import os
import signal

import pytest
import torch

import rlrs.data
from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.envs import SerialEnv
from tests.collectors.policies import assert_episodes_are_whole, fill, stamp
from tests.envs.toys import counter, is_gone, wait_until

KINDS = pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])


def table(capacity=10_000, ndim=1, **options):
    return rlrs.data.TensorDictReplayBuffer(
        storage=rlrs.data.LazyTensorStorage(capacity, ndim=ndim), **options
    )


def build(kind, env=counter, **options):
    return kind(env if kind is Collector else [env] * 2, stamp(), frames_per_batch=20, **options)


@KINDS
@pytest.mark.parametrize("background", [False, True])
def test_every_frame_reaches_the_table_with_the_policys_keys(kind, background):
    buffer = table()
    collector = build(kind, replay_buffer=buffer, total_frames=200, init_random_frames=20)
    if background:
        collector.start()
        wait_until(lambda: not collector.is_running())
    else:
        assert list(collector) == [None] * 10
    collector.shutdown()
    rows = buffer[:]
    assert len(rows) == collector.stats()["frames"] == 200
    assert 20 <= (~rows["explores"]).sum() <= 40
    assert_episodes_are_whole(rows)


def test_slices_from_batches_of_environments_are_consecutive_steps():
    buffer = table(ndim=2, sampler=rlrs.data.SliceSampler(slice_len=3), batch_size=60)
    env = lambda: SerialEnv(2, lambda: counter(7))  # noqa: E731
    collector = build(MultiAsyncCollector, env, replay_buffer=buffer, total_frames=200)
    list(collector)
    collector.shutdown()
    slices = buffer.sample()["observation"].reshape(20, 3, 2)
    assert (slices.diff(dim=1) == torch.tensor([0, 1])).all()


@KINDS
def test_shutdown_frees_writers_that_wait_for_the_rate_limiter(kind):
    buffer = table(rate_limiter=rlrs.data.RateLimiter(samples_per_insert=1, min_size=20, slack=20))
    collector = build(kind, replay_buffer=buffer)
    collector.start()
    wait_until(lambda: len(buffer) > 40)
    collector.update_policy_weights_(fill(stamp(), 2))
    wait_until(lambda: (buffer.sample(10, wait=True, timeout=60)["weights"] == 2).any())
    wait_until(lambda: not buffer_has_room(buffer))
    collector.shutdown(timeout=60)
    assert not collector.is_running()
    assert all(process.exitcode == 0 for process in getattr(collector, "procs", ()))


def buffer_has_room(buffer):
    try:
        buffer.extend(buffer[:1], timeout=0.01)
    except TimeoutError:
        return False
    return True


def test_a_background_run_that_loses_an_actor_finishes():
    buffer = table(rate_limiter=rlrs.data.RateLimiter(samples_per_insert=1, min_size=20, slack=40))
    collector = build(MultiAsyncCollector, replay_buffer=buffer, total_frames=600, restart_workers=True)
    collector.start()
    wait_until(lambda: len(buffer) >= 40)
    victim = collector.procs[1].pid
    os.kill(victim, signal.SIGKILL)
    while collector.is_running():
        if buffer.can_sample(10):
            buffer.sample(10)
    collector.shutdown()
    assert is_gone(victim)
    assert collector.stats()["restarts"] == 1
    assert collector.stats()["frames"] == 600 <= len(buffer)


@pytest.fixture
def _spawning():
    """Importing TorchRL chooses this start method unless one is in use, and its locks depend on that."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.usefixtures("_spawning")
def test_a_torchrl_buffer_is_shared_with_the_workers():
    theirs = pytest.importorskip("torchrl.data")
    buffer = theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(1000), shared=True)
    buffer.extend(build(Collector).next())
    collector = MultiAsyncCollector(
        [counter], stamp(), frames_per_batch=20, total_frames=60, replay_buffer=buffer
    )
    list(collector)
    collector.shutdown()
    assert len(buffer) == 80
    assert_episodes_are_whole(buffer[20:])
