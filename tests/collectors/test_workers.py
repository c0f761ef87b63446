"""Workers that share a buffer, stop, die or are shut down."""

import contextlib
import gc
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import LazyStackStorage, SliceSampler, TensorDictReplayBuffer
from rlrs.envs import GymWrapper, ParallelEnv
from rlrs.envs.llm import LLMEnv
from tests.collectors.policies import fill, stamp
from tests.collectors.test_multi import BOTH
from tests.data.replay.rows import buffer
from tests.data.replay.test_links import Counting, assert_consecutive
from tests.envs.toys import counter, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])
def test_the_strings_of_a_language_environment_reach_the_buffer(make, kind):
    def env():
        return LLMEnv(["a", "bb"], lambda prompt, response: len(prompt), batch_size=2)

    rb = TensorDictReplayBuffer(storage=LazyStackStorage(100))
    makers = env if kind is Collector else [env] * 2
    list(make(kind, makers, frames_per_batch=8, total_frames=16, replay_buffer=rb))
    rows = [step for row in rb[:] for step in row.reshape(-1)]
    assert sorted(row["text"] for row in rows) == ["a"] * 8 + ["bb"] * 8
    for row in rows:
        assert row["next", "text"] == row["text"] + row["text_response"]
        assert row["next", "reward"] == len(row["text"])


class Unique(Counting):
    """No episode in any process has another's number."""

    def reset(self, *, seed=None, options=None):
        self.state = np.float32([os.getpid() % 2**16 * 100 + super().reset()[0][0] % 100, 0])
        return self.state, {}


@BOTH
def test_workers_never_continue_the_episodes_of_others_in_one_buffer(make, kind):
    def same_ids(batch):
        return batch.set(("collector", "traj_ids"), torch.zeros(batch.shape, dtype=torch.int64))

    rb = buffer(500, sampler=SliceSampler(slice_len=2))
    options = {"frames_per_batch": 2, "replay_buffer": rb, "restart_workers": True, "postproc": same_ids}
    one, other = (make(kind, [lambda: GymWrapper(Unique())] * 2, **options) for _ in range(2))
    for disturb in (
        lambda: os.kill(one.procs[0].pid, signal.SIGKILL),
        other.reset,
        lambda: one.set_seed(0),
        lambda: other.load_state_dict(one.state_dict()),
        lambda: None,
    ):
        for collector in [one, other] * 3:
            collector.next()
        disturb()
    assert one.stats()["restarts"] == 1
    assert_consecutive(rb)


class StopsInACopy(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.copy_ and args[0].shape == (2,) and (args[0] == 2).all():
            os.kill(os.getpid(), signal.SIGSTOP)
        return result


def stopping_counter():
    """Its worker stops itself when it has taken the first tensor of weights that are all 2."""
    StopsInACopy().__enter__()
    return counter()


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@contextlib.contextmanager
def continuing(pid):
    """Lets the process go on after the block, and fails if the block could not end without that."""
    rescued = threading.Event()
    rescue = threading.Timer(20, lambda: (rescued.set(), os.kill(pid, signal.SIGCONT)))
    rescue.start()
    try:
        yield
    finally:
        rescue.cancel()
        os.kill(pid, signal.SIGCONT)
    assert not rescued.is_set()


def test_a_worker_stopped_while_it_takes_weights_blocks_nobody_and_takes_them_whole(make):
    policy = stamp()
    collector = make(MultiAsyncCollector, [stopping_counter, counter], policy, frames_per_batch=2)
    pid = collector.procs[0].pid
    collector.update_policy_weights_(fill(policy, 2))
    collector.next()
    wait_until(lambda: is_stopped(pid))
    with continuing(pid):
        for value in range(3, 12):
            collector.update_policy_weights_(fill(policy, value))
            collector.next()
            assert (collector.next()["weights"] == value).all()
    while (batch := collector.next())["collector", "traj_ids"][0] % 2:
        pass
    assert (batch["weights"] == 2).all()


def test_a_worker_stopped_after_its_batch_does_not_block_the_next_order(make):
    collector = make(MultiAsyncCollector, [counter], frames_per_batch=2)
    kept, pid = [collector.next()], collector.procs[0].pid
    wait_until(collector._processes[0].has_news)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_stopped(pid))
    with continuing(pid):
        kept.append(collector.next())


def descriptors():
    gc.collect()
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add((os.readlink(entry), entry.stat().st_ino))
    return found


def iterated(kind):
    collector = kind([counter] * 2, stamp(), frames_per_batch=4, total_frames=24, restart_workers=True)
    collector.next()
    os.kill(collector.procs[0].pid, signal.SIGKILL)
    for _ in range(3):
        collector.next()
    return collector


def failed():
    collector = MultiSyncCollector(
        [lambda: counter(fails_at=3, failure="raise")], stamp(), frames_per_batch=2
    )
    with pytest.raises(RuntimeError, match="simulator broke"):
        list(collector)
    return collector


def over_processes():
    collector = Collector(ParallelEnv(2, counter), frames_per_batch=2)
    collector.next()
    return collector


def in_the_background():
    collector = Collector(counter, stamp(), frames_per_batch=2, total_frames=4, replay_buffer=[])
    collector.start()
    collector.update_policy_weights_()
    return collector


@pytest.mark.parametrize(
    "use",
    [
        lambda: iterated(MultiSyncCollector),
        lambda: iterated(MultiAsyncCollector),
        failed,
        in_the_background,
        over_processes,
    ],
)
def test_a_collector_that_was_shut_down_holds_no_descriptor(use):
    use().shutdown()  # The first starts multiprocessing's own servers.
    before = descriptors()
    collector = use()
    collector.shutdown()
    assert descriptors() <= before
    collector.update_policy_weights_(None if use is over_processes else stamp())
    assert collector.stats()["frames"] >= 0


@pytest.mark.parametrize("name", ["num_workers", "num_threads", "num_sub_threads"])
def test_too_many_workers_or_threads_are_refused(name):
    with pytest.raises(ValueError, match=f"{name} .* limit"):
        MultiSyncCollector(counter, frames_per_batch=2, **{name: 10**12})
