"""The tests that test_ray.py runs in a network namespace, in this order, on one cluster.

Each actor must import torch, so they share two buffers and make few collectors.
"""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from scipy.stats import chi2_contingency, chisquare
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import rlrs
from rlrs.collectors import Collector
from rlrs.data import (
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    PrioritizedSliceSampler,
    QueueSampler,
    RateLimiter,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
    StalenessAwareSampler,
    TensorDictMaxValueWriter,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rlrs.envs import GymEnv
from rlrs.integrations.ray import LostNodeWarning, RayCollector, RayReplayBuffer
from tests.data.replay.rows import episode
from tests.data.replay.test_across_episodes import envs
from tests.integrations import isolated_ray

CAPACITY = 50
PRIORITIZED = {"alpha": 0.7, "beta": 0.6}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with isolated_ray.cluster(2) as nodes:
        yield nodes


def all_nodes():
    """The head, where the tests run, and then the two others."""
    here = ray.get_runtime_context().get_node_id()
    return [here, *sorted(node["NodeID"] for node in ray.nodes() if node["NodeID"] != here)]


@pytest.fixture(scope="module")
def shared(cluster):
    rb = RayReplayBuffer(
        replay_buffer_cls=TensorDictPrioritizedReplayBuffer,
        storage=LazyTensorStorage(CAPACITY),
        nodes=all_nodes(),
        shard_timeout=120,
        **PRIORITIZED,
    )
    yield rb
    rb.close()


def rows(numbers):
    x = torch.as_tensor(numbers)
    return TensorDict(x=x, next={"half": (x / 2).bfloat16()[:, None]}, batch_size=len(x))


def priority_of(x):
    return 0.2 + (x * 7 % 11).float() * (1 + x // 10)


@pytest.fixture
def rb(shared):
    """Rows 0 to 39: 5, 25 and 10 to a shard."""
    shared.empty()
    for shard, numbers in enumerate(torch.arange(40).split([5, 25, 10])):
        shared.writing_to(shard).extend(rows(numbers), priority=priority_of(numbers))
    return shared


def actor_pid(rb, shard):
    return ray.get(rb._cluster.actors[shard].__ray_call__.remote(lambda _: os.getpid()))


def test_a_prioritized_draw_is_that_of_one_table_with_all_the_rows(rb):
    torch.manual_seed(0)
    one = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(40), **PRIORITIZED)
    one.extend(rows(range(40)), priority=priority_of(torch.arange(40)))
    ours, theirs = (torch.cat([each.sample(1000) for _ in range(40)]) for each in (rb, one))
    counts = [batch["x"].bincount(minlength=40).numpy() for batch in (ours, theirs)]
    assert chi2_contingency(counts).pvalue > 1e-3
    mass = (priority_of(torch.arange(40)).double() + 1e-8) ** 0.7
    assert chisquare(counts[0], mass / mass.sum() * 40_000).pvalue > 1e-3
    weights = torch.zeros(40).index_put_((theirs["x"],), theirs["priority_weight"])
    torch.testing.assert_close(ours["priority_weight"], weights[ours["x"]])
    assert torch.equal(ours["next", "half"][:, 0], (ours["x"] / 2).bfloat16())
    # A batch is not in the order of its shards.
    halves = (ours["index"] // CAPACITY).view(40, 2, 500).transpose(0, 1).flatten(1)
    assert chi2_contingency([half.bincount().numpy() for half in halves]).pvalue > 1e-3


def test_the_same_seed_gives_the_same_batch_and_out_is_filled(rb):
    torch.manual_seed(1)
    first = rb.sample(64)
    out = rb.sample(64)
    torch.manual_seed(1)
    assert rb.sample(64, out=out) is out
    assert (out == first).all()


def test_a_priority_finds_its_shard_and_a_stale_one_is_dropped(rb):
    batch = rb.sample(3000)
    batch["td_error"] = batch["x"] + 1.0
    rb.writing_to(2).extend(rows(range(100, 100 + CAPACITY)), priority=0.5)
    rb.update_tensordict_priority(batch)
    stored = rb[:]
    expected = torch.where(stored["x"] < 100, stored["x"] + 1.0, 0.5)
    torch.testing.assert_close(rb.sampler.priorities[stored["index"]], expected)


@pytest.mark.parametrize(
    ("index", "priority", "error"),
    [
        ([0, CAPACITY], [5.0, float("nan")], ValueError),
        ([0, CAPACITY], [5.0, -1.0], ValueError),
        ([0, CAPACITY], [1.0, 2.0, 3.0], ValueError),
        ([0, -5], [5.0, 5.0], IndexError),
        ([0, 3 * CAPACITY], [5.0, 5.0], IndexError),
        ([0, 2 * CAPACITY + 10], [5.0, 5.0], IndexError),
    ],
)
def test_a_refused_update_changes_no_shard(rb, index, priority, error):
    before = rb.sampler.priorities
    with pytest.raises(error):
        rb.update_priority(index, priority)
    torch.testing.assert_close(rb.sampler.priorities, before, equal_nan=True)


def test_rows_are_read_and_changed_by_index_across_shards(rb):
    assert (len(rb), rb.write_count, rb.shard_lengths()) == (40, 40, [5, 25, 10])
    assert rb["x"].tolist() == rb[:]["x"].tolist() == list(range(40))
    assert rb["next", "half"].flatten().tolist() == [x / 2 for x in range(40)]
    index = [2 * CAPACITY + 1, 0, CAPACITY, 3]
    assert rb[index]["x"].tolist() == [31, 0, 5, 3]
    rb[index] = rows([-1, -2, -3, -4])
    rb[CAPACITY + 1] = rows([-5])[0]
    assert rb[[*index, CAPACITY + 1]]["x"].tolist() == [-1, -2, -3, -4, -5]
    assert rb.writing_to(1).add(rows([77])[0]) == CAPACITY + 25
    assert rb[CAPACITY + 25]["x"] == 77
    with pytest.raises(IndexError):
        rb[CAPACITY + 26]
    with pytest.raises(IndexError, match="add or extend"):
        rb[2 * CAPACITY + 10] = rows([1])[0]
    with pytest.raises(ValueError, match="extra"):
        rb.writing_to(1).extend(rows([1]).set("extra", torch.ones(1)))


def test_entries_are_changed_across_shards_and_stale_rows_are_passed_over(rb):
    batch = rb.sample(1000)
    batch = batch[[batch["x"].tolist().index(x) for x in (35, 2, 20, 6)]]
    rb.writing_to(2).extend(rows(range(100, 100 + CAPACITY)))
    index, generation = batch["index"], batch["index_generation"]
    result = rb.update_if_present(index=index, generation=generation, patch={"x": -batch["x"].numpy()})
    assert result.updated.tolist() == [False, True, True, True]
    assert rb[index]["x"].tolist() == [145, -2, -20, -6]
    rb[index] = batch
    assert rb[index]["x"].tolist() == [145, 2, 20, 6]
    rb.set_at_("x", [7, 8], index[:2])
    assert rb[index]["x"].tolist() == [7, 8, 20, 6]
    assert rb.keys() == ["x", ("next", "half")]
    assert (rb.stats()["size"], rb.stats()["capacity"]) == (30 + CAPACITY, 3 * CAPACITY)


def test_an_empty_buffer_says_so_or_waits(rb):
    rb.empty()
    assert not rb.can_sample(4)
    with pytest.raises(NothingToSampleError):
        rb.sample(4)
    with pytest.raises(TimeoutError):
        rb.sample(4, wait=True, timeout=0.05)


@pytest.mark.long
def test_a_checkpoint_restores_every_shard(rb, tmp_path):
    before = rb.sampler.priorities
    rb.dumps(tmp_path)
    rb.empty()
    rb.loads(tmp_path)
    assert rb["x"].tolist() == list(range(40))
    torch.testing.assert_close(rb.sampler.priorities, before, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": SamplerWithoutReplacement(), "prefetch": 2, "batch_size": 2}, "prefetch"),
        ({"nodes": ["nowhere"]}, "live nodes"),
        ({"sampler": QueueSampler()}, "QueueSampler"),
        ({"sampler": StalenessAwareSampler()}, "StalenessAwareSampler"),
        ({"writer": TensorDictMaxValueWriter(rank_key="x")}, "TensorDictMaxValueWriter"),
    ],
)
def test_what_cannot_be_sharded_is_refused(arguments, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        RayReplayBuffer(storage=LazyTensorStorage(10), **arguments)


@pytest.mark.long
def test_a_task_shares_an_epoch_of_slices_and_a_rate_limit_and_a_state_restores_both():
    rb = RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=LazyTensorStorage(CAPACITY),
        sampler=SliceSamplerWithoutReplacement(slice_len=3),
        rate_limiter=RateLimiter(1, min_size=18, slack=0),
        nodes=all_nodes()[:2],
    )
    rb.writing_to(0).extend(torch.cat([episode(name, 0, 5, 5) for name in range(2)]))
    rb.writing_to(1).extend(torch.cat([episode(name, 0, 5, 5) for name in range(2, 6)]))
    first, state = rb.sample(6), rb.state_dict()
    # The shard's own actor is a process that has imported torch already.
    task = rb._cluster.actors[0].__ray_call__.remote(lambda _, handle: handle.sample(6).to_dict(), rb)
    names = [first["name"], ray.get(task)["name"], rb.sample(6)["name"]]
    assert torch.cat(names).sort().values.tolist() == [name for name in range(6) for _ in range(3)]
    assert not rb.can_sample(3)
    rb.load_state_dict(state)
    assert torch.cat([first, rb.sample(12)])["name"].unique().tolist() == list(range(6))
    rb.close()


@pytest.mark.long
def test_compressed_slices_across_episodes_are_written_back_and_given_priorities():
    torch.manual_seed(0)
    options = {"slice_len": 6, "span": (0, 2), "across_episodes": True, "output_layout": "batch_time"}
    rb = RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=LazyTensorStorage(CAPACITY),
        sampler=PrioritizedSliceSampler(CAPACITY, 1.0, 1.0, **options),
        compress=["observation"],
        nodes=all_nodes()[:2],
    )
    for shard in range(2):
        writer = rb.writing_to(shard)
        for batch in Collector(envs(2, 2 * shard), frames_per_batch=8, total_frames=24):
            writer.extend(batch.reshape(-1).set("is_init", batch["observation"].view(8, 3)[:, 2:] == 0))
    before, batch = rb[:], rb.sample(3000)
    steps, real = batch["observation"], batch["collector", "mask"]
    assert (steps[..., :2].diff(dim=1)[real[:, 1:]] == torch.tensor([0, 1])).all()
    assert len(steps[:, 0, :2].unique(dim=0)) == 4 * (12 - 3)
    rb[batch["index"]] = batch
    assert (rb[:] == before).all()
    rb.update_slice_priority(batch, steps[..., 1], eta=1.0)
    last = (steps[:, 0, 1] + 5).clamp_max(11)
    torch.testing.assert_close(rb.sampler.priorities[batch["index"][:, 0]], last)
    rb.close()


@pytest.mark.long
def test_uniform_draws_of_ragged_rows_follow_the_shards_sizes(tmp_path):
    torch.manual_seed(0)
    rb = RayReplayBuffer(storage=ListStorage(20), scratch_dir=tmp_path)
    # This node has no shard, so its writes take turns.
    for lengths in (range(1, 4), range(4, 13)):
        rb.extend([{"tokens": torch.ones(n, dtype=torch.int64), "text": "a" * n} for n in lengths])
    assert sorted(rb.shard_lengths()) == [3, 9]
    batch = rb.sample(3000, layout="padded")
    lengths = batch["tokens"].sum(1)
    assert lengths.tolist() == [len(text) for text in batch["text"]]
    assert chisquare(lengths.bincount()[1:]).pvalue > 1e-3
    rb.close()
    with pytest.raises(RuntimeError, match="closed"):
        len(rb)
    assert sorted(len(rlrs.open(tmp_path / f"shard-{shard}")) for shard in range(2)) == [3, 9]


def constant_policy():
    layer = torch.nn.Linear(3, 1)
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.constant_(layer.bias, 0.25)
    return TensorDictModule(layer, ["observation"], ["action"])


def test_synchronous_workers_return_one_batch_and_take_new_weights():
    policy = constant_policy()
    collector = RayCollector(
        [lambda: GymEnv("Pendulum-v1")] * 2,
        policy,
        frames_per_batch=20,
        total_frames=60,
        sync=True,
        track_policy_version=True,
    )
    collector.set_seed(0)
    with pytest.raises(ValueError, match="shape"):
        collector.update_policy_weights_(TensorDictModule(torch.nn.Linear(4, 1), ["a"], ["b"]))
    batches = []
    for batch in collector:
        batches.append(batch)
        torch.nn.init.constant_(policy.module.bias, -len(batches))
        collector.update_policy_weights_() if len(batches) == 1 else collector.increment_version()
    collector.shutdown()
    assert [batch["action"].flatten().tolist() for batch in batches] == [[0.25] * 20, [-1] * 20, [-1] * 20]
    assert [batch["next", "policy_version"].unique().tolist() for batch in batches] == [[0], [1], [2]]
    assert batches[1]["collector", "traj_ids"].tolist() == [0] * 10 + [1] * 10
    assert not torch.equal(batches[0]["observation"][0], batches[0]["observation"][10])
    assert torch.equal(batches[1]["observation"][10], batches[0]["next", "observation"][19])


@pytest.mark.long
def test_the_manuals_example_runs():
    page = (isolated_ray.ROOT / "docs/many-machines.md").read_text()
    names = {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["batch"]["priority_weight"].shape == (64,)


@pytest.mark.long
def test_a_restarted_actor_has_its_rows(rb):
    pid = actor_pid(rb, 1)
    os.kill(pid, signal.SIGKILL)
    assert rb["x"].tolist() == list(range(40))
    assert actor_pid(rb, 1) != pid
    assert rb.writing_to(1).add(rows([77])[0]) == CAPACITY + 25


def test_a_silent_shard_is_left_out_until_it_answers(rb, monkeypatch):
    monkeypatch.setattr(rb._cluster, "_timeout", 3.0)
    pid = actor_pid(rb, 1)
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.warns(LostNodeWarning, match="Shard 1.*has not answered"):
            assert rb.shard_lengths() == [5, None, 10]
    finally:
        os.kill(pid, signal.SIGCONT)
    assert rb.wait_until_sampleable(40, timeout=60)


def test_workers_write_to_their_own_node_and_a_lost_node_costs_only_its_rows(rb, cluster):
    steps = RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=LazyTensorStorage(100_000),
        nodes=rb.nodes[1:],
        n_step=3,
        gamma=0.5,
    )
    directories = [Path(each) for each in steps._cluster._directories]
    options = {"frames_per_batch": 40, "num_collectors": 2, "replay_buffer": steps, "sync": True}
    collector = Collector(lambda: GymEnv("CartPole-v1"), backend="ray", **options)
    # With the shards' actors stopped, only shared memory can take the rows.
    pids = [actor_pid(steps, shard) for shard in range(2)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        assert [collector.next() for _ in range(2)] == [None, None]
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert steps.shard_lengths() == [40, 40]
    batch = steps.sample(200)
    assert torch.equal(batch["collector", "traj_ids"] % 2, batch["index"] // 100_000)
    torch.testing.assert_close(
        batch["next", "reward"].flatten(), 2 - 2 * 0.5 ** batch["steps_to_next_obs"].flatten()
    )

    cluster.remove_node(
        next(n for n in cluster.worker_nodes if n.node_id == rb.nodes[1]), allow_graceful=False
    )
    while sum(node["Alive"] for node in ray.nodes()) == 3:
        time.sleep(0.1)
    with pytest.warns(LostNodeWarning, match=f"Shard 1, on node {rb.nodes[1]}"):
        batch = rb.sample(5000)
    left = np.r_[0:5, 30:40]
    assert batch["x"].unique().tolist() == left.tolist()
    mass = (priority_of(torch.from_numpy(left)).double() + 1e-8) ** 0.7
    assert chisquare(batch["x"].bincount()[left], mass / mass.sum() * 5000).pvalue > 1e-4
    assert rb.shard_lengths() == [5, None, 10]
    with pytest.raises(ConnectionError, match="Shard 1"):
        rb.writing_to(1).extend(rows([1]))

    with pytest.warns(LostNodeWarning, match="Worker 0"):
        collector.next()
    collector.shutdown()
    with pytest.warns(LostNodeWarning):
        assert steps.shard_lengths() == [None, 60]
    steps.close()
    assert not directories[1].exists()
