import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.collectors import Collector, SyncDataCollector
from rlrs.collectors._batches import TrajectoryIds
from rlrs.collectors.utils import split_trajectories
from rlrs.envs import (
    ExplorationType,
    GymEnv,
    GymWrapper,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    exploration_type,
)
from rlrs.modules import RandomPolicy
from tests.collectors.policies import assert_episodes_are_whole, fill, stamp
from tests.envs.toys import Copied, Nothing, Screen, Walk, assert_same, cartpole, counter, general, wait_until

LOOPS = pytest.mark.parametrize("wrap", [lambda env: env, general], ids=["arrays", "general"])


def pair():
    return SerialEnv(2, [lambda: counter(2), lambda: counter(5)])


@pytest.mark.parametrize(
    "options",
    [{}, {"max_frames_per_traj": 3}, {"split_trajs": True}, {"reset_at_each_iter": True}, {"device": "cpu"}],
    ids=str,
)
@pytest.mark.parametrize("batched", [False, True])
def test_batches_equal_torchrl(options, batched):
    their_envs, their_collectors = (
        pytest.importorskip("torchrl.envs"),
        pytest.importorskip("torchrl.collectors"),
    )

    def collect(collector, wrapper, serial):
        makers = [lambda length=length: wrapper(Copied(length), True) for length in (4, 5)]
        policy = TensorDictModule(
            lambda x: (x[..., 1].long() % 3, -x[..., 1]), ["observation"], ["action", "y"]
        )
        env = serial(2, makers) if batched else makers[0]()
        batches = [
            batch.clone() for batch in collector(env, policy, frames_per_batch=6, total_frames=24, **options)
        ]
        for batch in batches:  # TorchRL resets a few more times at the start.
            batch["observation"][..., 0] = batch["next", "observation"][..., 0] = 0
            if "reset_at_each_iter" in options:
                batch["collector", "traj_ids"] -= batch["collector", "traj_ids"].min()
        return batches

    expected = collect(their_collectors.Collector, their_envs.GymWrapper, their_envs.SerialEnv)
    for ours, theirs in zip(collect(SyncDataCollector, GymWrapper, SerialEnv), expected, strict=True):
        assert_same(ours, theirs)
        assert ours.device == theirs.device


@LOOPS
def test_batches_continue_each_other_as_one_rollout(wrap):
    collector = Collector(
        wrap(cartpole()), RandomPolicy(cartpole().action_spec), frames_per_batch=25, total_frames=90
    )
    collector.set_seed(3)
    data = torch.cat(list(collector))
    assert len(collector) == 4
    assert collector.next() is None
    assert collector.stats() == {"frames": 100, "batches": 4, "total_frames": 90, "completed": True}
    env = cartpole()
    env.set_seed(3)
    assert_same(
        data.exclude("collector"), env.rollout(100, actions=data["action"], break_when_any_done=False)
    )
    collector.shutdown()
    assert collector.env.is_closed


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 2**16), st.integers(1, 3), st.integers(1, 5), st.integers(1, 3))
def test_ids_equal_a_plain_loop(seed, envs, steps, workers):
    done = np.random.default_rng(seed).random((3, envs, steps)) < 0.4
    ids, running, issued = TrajectoryIds(workers - 1, workers), list(range(envs)), envs
    for batch in done:
        labels = ids.label(batch)
        for t in range(steps):
            assert labels[:, t].tolist() == [number * workers + workers - 1 for number in running]
            for env in np.flatnonzero(batch[:, t]):
                running[env], issued = issued, issued + 1


@LOOPS
def test_random_frames_have_the_policys_keys_and_dtypes(wrap):
    first, second, third = Collector(
        wrap(pair()), stamp(), frames_per_batch=20, total_frames=60, init_random_frames=30
    )
    for batch in (first, second):
        assert_same(batch.apply(torch.zeros_like), third.apply(torch.zeros_like))
        assert not batch["weights"].any()
        assert len(batch["action"].unique()) > 1
    assert (third["weights"] == 1).all()
    assert (third["action"] == 1).all()
    assert not third["weights"].requires_grad
    assert_episodes_are_whole(torch.cat([first, second, third], 1))


@LOOPS
def test_a_recurrent_state_is_carried_through_random_frames_and_batches(wrap):
    def policy(td):
        return td.update(
            {"action": torch.tensor(0), ("next", "hidden"): td.get("hidden", torch.zeros(1)) + 1}
        )

    batches = Collector(wrap(counter()), policy, frames_per_batch=2, total_frames=6, init_random_frames=2)
    assert torch.cat(list(batches))["hidden"].flatten().tolist() == [0, 0, 0, 1, 0, 1]


def test_the_exploration_mode_holds_only_while_collecting():
    for mode in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC):
        for batch in Collector(counter, stamp(), frames_per_batch=2, total_frames=2, exploration_type=mode):
            assert batch["explores"].all() == (mode == ExplorationType.RANDOM)
            assert exploration_type() is None


def test_memory_is_used_again_only_after_a_batch_is_dropped():
    collector = Collector(GymWrapper(Screen(7)), frames_per_batch=4)
    assert len({collector.next()["pixels"].data_ptr() for _ in range(5)}) == 1
    kept = [collector.next()["next", "pixels"][1:].numpy() for _ in range(8)]
    assert [images[0, 0, 0, 0] for images in kept] == list(range(22, 54, 4))


def test_a_transform_added_between_batches_takes_part():
    collector = Collector(TransformedEnv(counter(9)), frames_per_batch=4)
    collector.next()
    collector.env.append_transform(StepCounter(2)).append_transform(Nothing())
    assert collector.next()["step_count"].flatten().tolist() == [0, 1, 0, 1]


def test_hooks_postproc_and_set_truncated():
    calls = []
    collector = Collector(
        lambda length: counter(length),
        create_env_kwargs={"length": 9},
        frames_per_batch=3,
        set_truncated=True,
        postproc=lambda batch: batch["next"],
        pre_collect_hook=lambda: calls.append("before"),
        post_collect_hook=calls.append,
    )
    batch = collector.next()
    assert batch["truncated"].flatten().tolist() == batch["done"].flatten().tolist() == [0, 0, 1]
    assert calls[0] == "before"
    assert calls[1] is batch


@pytest.mark.parametrize("form", [lambda p: p, lambda p: p.state_dict(), TensorDict.from_module])
def test_weights_are_taken_in_any_form_and_wrong_ones_change_nothing(form):
    collector = Collector(counter, policy_factory=stamp, frames_per_batch=1)
    collector.update_policy_weights_(form(fill(stamp(), 5)))
    with pytest.raises(ValueError, match=r"module.weight of shape \[2\]"):
        collector.update_policy_weights_(form(stamp(3)))
    assert collector.next()["weights"].tolist() == [[5, 5]]


def test_a_state_dict_restores_counts_weights_and_ids():
    old, new = (Collector(lambda: counter(2), stamp(), frames_per_batch=4, total_frames=8) for _ in range(2))
    seen = old.next()["collector", "traj_ids"]
    fill(old.policy, 3)
    new.load_state_dict(old.state_dict())
    (batch,) = new
    assert (batch["weights"] == 3).all()
    assert batch["collector", "traj_ids"].min() > seen.max()


def test_a_compiled_policy_and_a_plain_network_act_alike():
    network = nn.Linear(1, 1)
    options = {"frames_per_batch": 5, "total_frames": 5}
    (compiled,) = Collector(Walk, network, compile_policy={"backend": "eager", "warmup": 2}, **options)
    assert_same(compiled, Collector(Walk, network, **options).next())


class Rows(list):
    """A replay buffer that only keeps its batches."""

    def extend(self, batch):
        self.append(batch)


def test_in_the_background_the_policy_changes_only_when_told():
    rows, policy = Rows(), stamp()
    collector = Collector(counter, policy, frames_per_batch=2, replay_buffer=rows)
    collector.start()
    fill(policy, 2)
    count = len(rows)
    wait_until(lambda: len(rows) > count + 2)
    assert (rows[-1]["weights"] == 1).all()
    with pytest.raises(RuntimeError, match="background"):
        collector.next()
    collector.update_policy_weights_()
    wait_until(lambda: (rows[-1]["weights"] == 2).all())
    collector.async_shutdown()
    assert not collector.is_running()
    assert collector.stats()["frames"] == 2 * len(rows)


def test_a_background_failure_is_logged_and_raised(caplog):
    collector = Collector(lambda: counter(fails_at=3), frames_per_batch=2, replay_buffer=Rows())
    collector.start()
    wait_until(lambda: not collector.is_running())
    assert "the simulator broke" in caplog.text
    with pytest.raises(ZeroDivisionError):
        collector.shutdown()


def test_trajectories_are_split_by_their_ends_where_there_are_no_ids():
    split = split_trajectories(pair().rollout(3, break_when_any_done=False))
    assert split["mask"].tolist() == [[1, 1, 0], [1, 0, 0], [1, 1, 1]]
    assert split["next", "observation"][..., 1].tolist() == [[1, 2, 0], [1, 0, 0], [1, 2, 3]]


def test_arguments_are_checked():
    with pytest.warns(UserWarning, match="6 frames"):
        assert Collector(pair, frames_per_batch=5).next().shape == (2, 3)
    for options, error, message in [
        ({"frames_per_batch": 0}, ValueError, "frames_per_batch"),
        ({"trajs_per_write": 2}, NotImplementedError, "trajs_per_write"),
        ({"frame_per_batch": 2}, TypeError, "frame_per_batch"),
        ({"policy": 3}, TypeError, "callable"),
        ({"split_trajs": True, "replay_buffer": Rows()}, ValueError, "padding"),
    ]:
        with pytest.raises(error, match=message):
            Collector(counter, **{"frames_per_batch": 2, **options})
    with pytest.raises(ValueError, match="StepCounter"):
        Collector(
            GymEnv("CartPole-v1").append_transform(StepCounter()), frames_per_batch=1, max_frames_per_traj=2
        )
    with pytest.raises(RuntimeError, match="replay_buffer"):
        Collector(counter, frames_per_batch=1).start()
