"""A row's version is that of the weights that chose its action."""

import pytest
import torch
from tensordict.nn import TensorDictModule

import rlrs.data
from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.envs import GymEnv, SerialEnv
from tests.collectors.policies import fill, stamp
from tests.envs.toys import counter, wait_until

KINDS = pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])


def build(make, kind, policy, **options):
    env = counter if kind is Collector else [counter] * 2
    return make(kind, env, policy, frames_per_batch=4, track_policy_version=True, **options)


def assert_versions_are_the_weights(rows):
    assert rows["policy_version"].dtype == torch.int64
    assert torch.equal(rows["policy_version"], rows["next", "policy_version"])
    assert (rows["weights"] == rows["policy_version"][..., None]).all()


@KINDS
def test_each_update_is_one_version_also_after_a_checkpoint(make, kind):
    collector = build(make, kind, fill(stamp(), 0))
    for version in range(1, 8):
        assert_versions_are_the_weights(collector.next())
        for _ in range(1 + version % 2):
            collector.update_policy_weights_(fill(collector.policy, collector.policy_version + 1))
    with pytest.raises(ValueError, match="shape"):
        collector.update_policy_weights_(stamp(3))
    assert collector.policy_version == collector.get_policy_version() == 11
    state = collector.state_dict()
    collector.increment_version()
    collector.reset()
    assert (collector.next()["policy_version"] == 12).all()
    collector.load_state_dict(state)
    assert (collector.next()["policy_version"] == 11).all()
    if kind is not Collector:
        assert collector.worker_policy_versions() == {0: 11, 1: 11}


@pytest.mark.parametrize("kind", [Collector, MultiAsyncCollector])
def test_versions_beside_a_learner_that_keeps_updating(make, kind):
    rb = rlrs.data.TensorDictReplayBuffer(storage=rlrs.data.LazyTensorStorage(100_000))
    collector = build(make, kind, fill(stamp(), 0), replay_buffer=rb)
    collector.start()

    def learn():
        for _ in range(20):
            collector.update_policy_weights_(fill(collector.policy, collector.policy_version + 1))
        return len(rb) and len(rb["policy_version"].unique()) > 10

    wait_until(learn)
    collector.shutdown()
    assert_versions_are_the_weights(rb[:])


def test_workers_without_weights_count_versions_too(make):
    collector = build(make, MultiSyncCollector, None)
    collector.update_policy_weights_()
    collector.increment_version()
    assert (collector.next()["policy_version"] == 2).all()


def test_a_captured_policy_in_several_environments():
    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    env, options = (
        SerialEnv(2, lambda: GymEnv("Pendulum-v1")),
        {"frames_per_batch": 40, "capture_policy": True},
    )
    collector = Collector(env, policy, track_policy_version=True, **options)
    for version in range(3):
        policy.module.weight.data.zero_(), policy.module.bias.data.fill_(version)
        batch = collector.next()
        assert torch.equal(batch["policy_version"].float(), batch["action"][..., 0])
        collector.update_policy_weights_()


def test_the_versions_are_torchrls():
    theirs, their_envs = pytest.importorskip("torchrl.collectors"), pytest.importorskip("torchrl.envs")
    found = []
    for kind, env in [(Collector, GymEnv), (theirs.Collector, their_envs.GymEnv)]:
        policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
        collector = kind(env("Pendulum-v1"), policy, frames_per_batch=3, track_policy_version=True)
        batches = iter(collector)
        next(batches), collector.update_policy_weights_(), collector.increment_version()
        batch = next(batches)
        # At the root, their first row has the version of the step before.
        found.append((batch["next", "policy_version"], batch["policy_version"][1:], collector.policy_version))
    torch.testing.assert_close(*found)


def test_without_tracking_there_is_no_version():
    collector = Collector(counter, frames_per_batch=2)
    collector.increment_version()
    assert collector.policy_version is None
    assert "policy_version" not in collector.next()
    with pytest.raises(TypeError, match="True or False"):
        Collector(counter, frames_per_batch=2, track_policy_version="uuid")
