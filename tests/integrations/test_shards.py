"""Real shards in this process, so that a test chooses what happens between two calls. Ray is not started."""

import pytest
import torch
from tensordict import TensorDict

from rlrs.data import (
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

_buffer = pytest.importorskip("rlrs.integrations.ray._buffer", exc_type=ModuleNotFoundError)

from rlrs.integrations.ray._shard import Shard  # noqa: E402
from rlrs.integrations.ray._table import ShardedTable  # noqa: E402


class InProcess(ShardedTable):
    def __init__(self, blank, nodes, scratch_dir, options, timeout):
        self.nodes, self.shard_capacity, self.capacity = nodes, blank.capacity, blank.capacity * len(nodes)
        self._settings, self.local, self.silent = blank.settings(), {}, None
        self.shards = [Shard(str(scratch_dir / node)) for node in nodes]
        for shard in self.shards:
            shard.create(blank.capacity, blank.to_bytes(None))

    def live(self):
        return [at for at in range(len(self.nodes)) if at != self.silent]

    def write(self, shard, method, *arguments):
        return getattr(self.shards[shard], method)(*arguments)

    def ask(self, requests):
        return {at: self.write(at, *request) for at, request in requests.items() if at in self.live()}

    def close(self):
        pass


@pytest.fixture
def sharded(monkeypatch, tmp_path):
    monkeypatch.setattr(_buffer, "connect", lambda config: None)
    monkeypatch.setattr(_buffer, "_choose_nodes", lambda nodes: ["a", "b"])
    monkeypatch.setattr(_buffer, "ShardedTable", InProcess)
    return lambda cls, storage=LazyTensorStorage, **kwargs: _buffer.RayReplayBuffer(
        replay_buffer_cls=cls, storage=storage(20), scratch_dir=tmp_path, **kwargs
    )


def steps(start, stop):
    x = torch.arange(start, stop)
    after = {"x": x + 1, "reward": torch.ones(len(x), 1), "done": torch.zeros(len(x), 1, dtype=torch.bool)}
    return TensorDict(x=x, next=after, batch_size=len(x))


def test_an_episode_that_comes_back_to_a_shard_is_not_linked_over_the_gap(sharded):
    torch.manual_seed(0)
    rb = sharded(TensorDictReplayBuffer, n_step=2, gamma=0.5)
    for start in (0, 4, 8):
        index = rb.extend(steps(start, start + 4))
        rb._shards.silent = int(index[0]) // 20
    rb._shards.silent = None
    assert sorted(rb.shard_lengths()) == [4, 8]
    batch = rb.sample(500)
    assert torch.equal(batch["next", "x"], batch["x"] + 2)


def test_weights_hold_when_the_least_priority_changes_just_after_a_draw(sharded):
    torch.manual_seed(0)
    rb = sharded(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0)
    for shard in range(2):
        rb.writing_to(shard).extend(steps(2 * shard, 2 * shard + 2), priority=torch.tensor([1.0, 8.0]))
    shard = rb._shards.shards[0]

    def port_then_update(*arguments):
        del shard.port
        drawn = shard.port(*arguments)
        rb.update_priority([0], [0.25])
        return drawn

    shard.port = port_then_update
    batch = rb.sample(200)
    assert rb.sampler.priorities[0] == 0.25
    equals = batch[batch["x"] % 2 == 1]
    assert equals["x"].unique().tolist() == [1, 3]
    torch.testing.assert_close(equals["priority_weight"], torch.full([len(equals)], 0.25 / 8))


@pytest.mark.parametrize("step", [1, -1, 2, -2])
def test_a_slice_gives_the_shards_rows_in_its_own_order(sharded, step):
    rb = sharded(TensorDictReplayBuffer)
    rb.writing_to(0).extend(steps(0, 4))
    rb.writing_to(1).extend(steps(4, 7))
    assert rb[::step]["x"].tolist() == list(range(7))[::step]


def two_rows_each(rb):
    for shard in range(2):
        rb.writing_to(shard).extend(steps(2 * shard, 2 * shard + 2))
    return rb


def refuses(rb, index, priority):
    try:
        rb.update_priority(index, priority)
    except ValueError:
        return True
    return False


@pytest.mark.parametrize(
    ("alpha", "reduction", "values", "refused"),
    [
        (1.0, "max", [1e28], True),
        (1.0, "max", [0.9999e28], False),
        (10.0, "max", [631.0], True),
        (0.5, "max", [3e38], False),
        (0.5, "sum", [3e38, 3e38], True),
        (1.0, "sum", [6e27, 6e27], True),
        (1.0, "mean", [1.0, 1.5e28], False),
        (1.0, "median", [1.0, 1e30], False),
        (1.0, "min", [1.0, 1e30], False),
    ],
)
def test_a_priority_too_large_for_one_table_changes_no_shard(sharded, alpha, reduction, values, refused):
    options = {"alpha": alpha, "beta": 1.0, "reduction": reduction}
    rb = two_rows_each(sharded(TensorDictPrioritizedReplayBuffer, **options))
    local = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(20), **options)
    local.extend(steps(0, 4))
    priority = torch.tensor([[5.0] * len(values), values])
    assert refuses(rb, [0, 20], priority) == refuses(local, [0, 2], priority) == refused
    torch.testing.assert_close(rb.sampler.priorities[[0, 1, 20, 21]], local.sampler.priorities)


def test_priorities_whose_rows_are_not_first_are_refused(sharded):
    rb = two_rows_each(sharded(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0))
    with pytest.raises(ValueError, match=r"shape \[3, 2\] for 2 rows"):
        rb.update_priority([0, 20], torch.ones(3, 2))


def test_an_alpha_too_large_for_one_shard_changes_none(sharded):
    rb = two_rows_each(sharded(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0))
    rb.update_priority([20], [1e20])
    with pytest.raises(ValueError, match="too large"):
        rb.sampler.alpha = 2.0
    assert [state.priorities[0] for state in rb._shards.states().values()] == [1.0, 1.0]


@pytest.mark.parametrize("options", [{}, {"n_step": 2, "gamma": 0.5}])
def test_rows_that_one_shard_refuses_replace_none(sharded, options):
    rb = two_rows_each(sharded(TensorDictReplayBuffer, **options))
    before = rb[:]
    with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
        rb[[0, 20]] = steps(7, 9).set("x", torch.tensor([7.0, 0.5]))
    assert (rb[:] == before).all()
    rb[[0, 20]] = steps(7, 9)
    assert rb["x"].tolist() == [7, 1, 8, 3]


def test_heterogeneous_rows_that_one_shard_refuses_replace_none(sharded):
    rb = sharded(ReplayBuffer, ListStorage)
    for shard, text in enumerate(["first", "second"]):
        rb.writing_to(shard).add({"text": text})
    with pytest.raises(Exception, match="pickle"):
        rb[[0, 20]] = [{"text": "new"}, {"text": (each for each in "")}]
    assert [rb[0], rb[20]] == [{"text": "first"}, {"text": "second"}]
