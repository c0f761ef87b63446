import contextlib
import copy
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from rlrs.collectors import AsyncCollector, Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.collectors._weights import SharedWeights
from rlrs.envs import GymWrapper, SerialEnv
from rlrs.envs._processes import Worker, stop
from tests.collectors.policies import assert_episodes_are_whole, fill, stamp
from tests.envs.toys import Chat, Screen, Walk, assert_same, cartpole, counter, is_gone, wait_until

BOTH = pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])


def all_gone(collector):
    return all(is_gone(process.pid) for process in collector.procs)


@pytest.mark.parametrize("env", [cartpole, Walk, lambda: SerialEnv(2, cartpole)])
def test_each_worker_gives_what_a_seeded_collector_gives_alone(make, env):
    collector = make(MultiSyncCollector, [env] * 2, frames_per_batch=40, total_frames=120)
    last_seed, seed = collector.set_seed(5), 5
    batches = list(collector)
    assert batches[-1].names[-1] == "time"
    for row in torch.cat(batches, -1):
        alone = Collector(env, frames_per_batch=20, total_frames=60)
        torch.manual_seed(seed)
        seed = alone.set_seed(seed)
        assert_same(row.exclude("collector"), torch.cat(list(alone), -1).exclude("collector"))
    assert seed == last_seed


@BOTH
def test_ids_are_unique_over_workers_and_the_total_is_exact(make, kind):
    makers = [lambda: SerialEnv(2, lambda: counter(3)), lambda: SerialEnv(2, lambda: counter(4))]
    collector = make(kind, makers, stamp(), frames_per_batch=20, total_frames=200, init_random_frames=40)
    batches = list(collector)
    assert len(batches) == len(collector) == 10
    assert sum(not batch["weights"].any() for batch in batches) == 2
    assert_episodes_are_whole(torch.cat([batch.reshape(-1) for batch in batches]))
    collector.shutdown()
    assert all_gone(collector)
    assert [process.exitcode for process in collector.procs] == [0, 0]


@pytest.mark.parametrize(("cat_results", "shape"), [("stack", (2, 3, 4)), (0, (6, 4)), (-1, (3, 8))])
def test_cat_results(make, cat_results, shape):
    env = lambda: SerialEnv(3, lambda: counter(4))  # noqa: E731
    collector = make(MultiSyncCollector, env, num_workers=2, frames_per_batch=24, cat_results=cat_results)
    first, second = collector.next(), collector.next()
    assert first.shape == second.shape == shape
    assert torch.equal(second["observation"] - first["observation"], torch.tensor([1.0, 0]).expand(*shape, 2))


@BOTH
def test_kept_batches_are_never_overwritten_and_shared_memory_is_bounded(make, kind):
    collector = make(kind, [lambda: GymWrapper(Screen(7))], frames_per_batch=4)
    kept = [collector.next()["next", "pixels"] for _ in range(20)]
    blocks = len(collector._shared.blocks)
    collector.shutdown()
    assert blocks <= 6
    assert torch.cat([images.reshape(4, -1)[:, -1] for images in kept]).tolist() == list(range(1, 81))


def test_strings_and_ragged_tensors_come_through(make):
    collector = make(
        MultiSyncCollector, [lambda: Chat(1), lambda: Chat(2)], frames_per_batch=4, total_frames=8
    )
    for number, batch in enumerate(collector):
        assert batch["next", "text"] == [["<x", "<x"], ["<x", "<xx"]]
        assert batch["collector", "traj_ids"][1].tolist() == [2 * number + 1] * 2


def test_workers_follow_the_policy_until_the_first_update_and_then_only_when_told(make):
    policy = fill(stamp(), 7).share_memory()
    collector = make(MultiSyncCollector, [counter] * 2, policy, frames_per_batch=2)
    fill(policy, 1)
    assert (collector.next()["weights"] == 1).all()
    collector.update_policy_weights_()
    fill(policy, 2)
    assert (collector.next()["weights"] == 1).all()
    collector.update_policy_weights_()
    assert (collector.next()["weights"] == 2).all()
    collector.update_at_each_batch = True
    fill(policy, 3)
    assert (collector.next()["weights"] == 3).all()


def test_one_asynchronous_worker_with_a_policy_factory_postproc_and_state(make):
    options = {"policy_factory": stamp, "frames_per_batch": 6, "total_frames": 18, "split_trajs": True}
    old, new = (
        make(AsyncCollector, counter, postproc=lambda td: td.set("n", td["action"]), **options) for _ in "ab"
    )
    assert old.next()["n"].shape == (2, 4)
    old.update_policy_weights_(fill(stamp(), 4))
    old.reset()
    batch = old.next()
    assert batch["weights"][batch["collector", "mask"]].unique().tolist() == [4]
    new.load_state_dict(old.state_dict())
    (last,) = new
    assert last["weights"].max() == 4
    assert last["collector", "traj_ids"][:, 0].min() > batch["collector", "traj_ids"].max()


class Reader:
    def __init__(self, weights, size, locks):
        self.weights, self.policy = copy.copy(weights), stamp(size)
        if not locks:
            SharedWeights._lock = lambda *args: True

    def sees_a_mix(self, versions):
        seen = set()
        while len(seen) < versions:
            self.weights.take(self.policy)
            least, greatest = self.policy.module(torch.zeros(1))[1].tolist()
            if least != greatest:
                return True
            seen.add(least)
        return False

    def close(self):
        pass


@pytest.mark.parametrize("locks", [True, False])
def test_a_reader_never_takes_half_an_update_unless_the_lock_is_removed(locks):
    size = 1 << 20
    sources = [fill(stamp(size), 0), stamp(size)]
    weights = SharedWeights(sources[0], 1)
    worker = Worker(lambda: Reader(weights, size, locks), "Reader", method=None, threads=1)
    worker.receive()
    worker.call("sees_a_mix", 60 if locks else 10**9)
    version = 1
    while not worker.has_news():
        version += 1
        weights.publish(fill(sources[0], version))
    assert worker.receive() is not locks
    stop([worker], 5)


@BOTH
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise", r"(?s)worker 1 raised.*in fail.*ZeroDivisionError: the simulator broke"),
        ("kill", "1 was killed by SIGKILL"),
    ],
)
def test_a_failure_is_raised_even_behind_a_stuck_worker_and_no_process_is_left(kind, failure, message):
    options = [{"fails_at": 1, "failure": "hang"}, {"fails_at": 2, "failure": failure}]
    collector = kind([counter] * 2, create_env_kwargs=options, frames_per_batch=4)
    with pytest.raises(RuntimeError, match=message):
        list(collector)
    assert all_gone(collector)
    with pytest.raises(RuntimeError, match="shut down"):
        collector.next()


@BOTH
def test_a_killed_worker_is_replaced_with_the_newest_weights_and_new_ids(make, kind):
    policy = stamp()
    collector = make(kind, [counter] * 2, policy, frames_per_batch=12, total_frames=240, restart_workers=True)
    batches = [collector.next() for _ in range(4)]
    collector.update_policy_weights_(fill(stamp(), 2))
    collector.reset()
    os.kill(collector.procs[0].pid, signal.SIGKILL)
    later = list(collector)
    assert len(later) == 16
    assert all((batch["weights"] == 2).all() for batch in later)
    assert collector.stats()["restarts"] == 1
    assert_episodes_are_whole(torch.cat([batch.reshape(-1) for batch in batches + later]))


def test_a_worker_that_dies_in_its_batches_is_replaced_until_it_makes_no_progress(make):
    def dying(step):
        env = lambda: counter(fails_at=step, failure="kill")  # noqa: E731
        return make(MultiSyncCollector, [env], frames_per_batch=4, total_frames=24, restart_workers=True)

    assert_episodes_are_whole(torch.cat(list(dying(6)), -1))
    with pytest.raises(RuntimeError, match="SIGKILL"):
        dying(1).next()


def test_ctrl_c_during_a_batch_ends_the_workers():
    collector = MultiSyncCollector([lambda: counter(fails_at=1, failure="hang")], frames_per_batch=2)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            collector.next()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert all_gone(collector)


SCRIPT = """
import collections, signal, time
from rlrs.collectors import MultiAsyncCollector
from rlrs.envs import ParallelEnv
from tests.envs.toys import counter

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stuck = lambda: ParallelEnv(1, lambda: counter(fails_at=1, failure="hang"), mp_start_method="fork")
    options = {"frames_per_batch": 2, "replay_buffer": collections.deque(maxlen=1), "restart_workers": True}
    collector = MultiAsyncCollector([counter, stuck], **options)
    collector.start()
    print("ready", flush=True)
    time.sleep(600)
"""


def members(session):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == session and not is_gone(int(entry.name)):
                found.append(int(entry.name))
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="lists processes through /proc")
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_ctrl_c_or_a_dead_parent_leaves_no_process(send, number):
    root = Path(__file__).parents[2]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=root, **options) as parent:
        try:
            assert parent.stdout.readline() == "ready\n", parent.stderr.read()
            assert len(members(parent.pid)) >= 4
            send(parent.pid, number)
            wait_until(lambda: not members(parent.pid))
            assert parent.stderr.read().count("Traceback") == (number == signal.SIGINT)
        finally:
            for pid in members(parent.pid):
                os.kill(pid, signal.SIGKILL)


def test_arguments_are_checked():
    with pytest.raises(NotImplementedError, match="preemptive_threshold"):
        MultiSyncCollector([counter], frames_per_batch=2, preemptive_threshold=0.5)
    with pytest.raises(ValueError, match="cat_results"):
        MultiAsyncCollector([counter], frames_per_batch=2, cat_results=0)
    with pytest.raises(ValueError, match="not initialized"):
        MultiSyncCollector([counter], torch.nn.LazyLinear(1), frames_per_batch=2)
    with pytest.raises(RuntimeError, match="Expected an environment"):
        MultiSyncCollector([Screen], frames_per_batch=2)
