import pytest
import torch
from scipy.stats import chisquare

from rlrs.data import (
    LazyTensorStorage,
    NothingToSampleError,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    TensorDictReplayBuffer,
)
from tests.data.replay.rows import Child, in_child, numbered, prioritized


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_drawn_by(rb, masses, draws=200_000):
    counts = torch.bincount(rb.sample(draws)["index"], minlength=len(masses)).double()
    expected = torch.as_tensor(masses).double()
    assert chisquare(counts, expected / expected.sum() * draws).pvalue > 1e-4


def test_update_for_overwritten_row_is_dropped():
    rb = prioritized(4)
    rb.extend(numbered(0, 1))
    old = rb.sample(1)
    rb.extend(numbered(1, 5), priority=2.0)
    rb.update_tensordict_priority(old.set("td_error", torch.tensor([1000.0])))
    assert rb.sampler.priorities.tolist() == [2, 2, 2, 2]


def test_update_from_before_an_emptying_is_dropped():
    rb = prioritized(4)
    rb.extend(numbered(0, 4))
    old = rb.sample(50).set("td_error", torch.full([50], 9.0))
    rb.empty()
    rb.extend(numbered(0, 2))
    rb.update_tensordict_priority(old)
    assert rb.sampler.priorities.tolist() == [1, 1]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e30])
def test_a_bad_priority_changes_nothing(bad):
    rb = prioritized()
    rb.extend(numbered(0, 2), priority=[1.0, 2.0])
    with pytest.raises(ValueError, match="priority"):
        rb.update_priority([0, 1], [5.0, bad])
    with pytest.raises(ValueError, match="priority"):
        rb.extend(numbered(2, 4, td_error=torch.tensor([1.0, bad])))
    assert rb.sampler.priorities.tolist() == [1, 2]


@pytest.mark.parametrize("bad", [-5, 10**9, 2])
def test_an_index_outside_the_rows_is_an_index_error(bad):
    rb = prioritized()
    rb.extend(numbered(0, 2))
    with pytest.raises(IndexError, match=str(bad)):
        rb.update_priority([0, bad], [5.0, 5.0])
    assert rb.sampler.priorities.tolist() == [1, 1]


def test_alpha_is_applied_once_to_a_new_row():
    rb = prioritized(alpha=0.5)
    rb.extend(numbered(0, 2), priority=[1.0, 16.0])
    rb.extend(numbered(2, 3))
    assert_drawn_by(rb, [1, 4, 4])


@pytest.mark.parametrize("capacity", [4, 300, 5000])
@pytest.mark.parametrize("within", [True, False])
def test_an_overwritten_outlier_does_not_set_new_priorities(capacity, within):
    rb = prioritized(capacity, max_priority_within_buffer=within)
    rb.extend(numbered(0, capacity), priority=1.0)
    rb.update_priority([2, capacity - 1], [1e6, 1.5])
    rb.extend(numbered(0, 3))
    assert rb.sampler.priorities[:3].tolist() == [1.5 if within else 1e6] * 3


def test_draws_and_weights_follow_the_formula():
    rb = prioritized()
    rb.extend(numbered(0, 3), priority=torch.tensor([1.0, 2, 4]))
    assert_drawn_by(rb, [1, 2, 4])
    batch = rb.sample(100)
    torch.testing.assert_close(batch["priority_weight"], torch.tensor([1, 0.5, 0.25])[batch["index"]])


def test_weights_match_torchrl():
    torchrl = pytest.importorskip("torchrl.data")
    priorities, weights = torch.rand(20) + 0.01, []
    theirs = torchrl.TensorDictPrioritizedReplayBuffer(
        alpha=0.7, beta=0.4, storage=torchrl.LazyTensorStorage(20)
    )
    for rb in (prioritized(20, 0.7, 0.4), theirs):
        rb.extend(numbered(0, 20, td_error=priorities))
        batch = rb.sample(5000)
        weights.append(torch.zeros(20).index_put_((batch["index"],), batch["priority_weight"]))
    torch.testing.assert_close(*weights)


def test_the_last_value_for_an_index_wins():
    rb = prioritized()
    rb.extend(numbered(0, 2))
    rb.update_priority([0, 1, 0], [9.0, 2.0, 3.0])
    assert rb.sampler.priorities.tolist() == [3, 2]


@pytest.mark.parametrize("capacity", [3, 1_000_000])
def test_only_stored_rows_are_drawn(capacity):
    rb = prioritized(capacity)
    rb.extend(numbered(0, 3), priority=[1e-9, 1.0, 1e9])
    assert rb.sample(100_000)["index"].max() == 2


def test_the_learner_draws_by_an_actors_priorities_at_once():
    rb = prioritized()
    in_child(lambda: rb.extend(numbered(0, 3, td_error=torch.tensor([1.0, 2, 4]))).tolist())
    assert_drawn_by(rb, [1, 2, 4])


def test_probabilities_do_not_drift_under_concurrent_updates():
    rb = prioritized(777, alpha=0.6)
    rb.extend(numbered(0, 777))

    def update(seed):
        torch.manual_seed(seed)
        for _ in range(3000):
            rb.update_priority(torch.randint(777, [16]), 10 ** (torch.rand(16) * 12 - 6))
        rb.update_priority(torch.arange(777), torch.rand(777) + 0.1)

    for child in [Child(update, seed) for seed in range(3)]:
        child.result()
    assert_drawn_by(rb, rb.sampler.priorities**0.6)
    assert '"fault_count":0' in rb.storage._table.verify()


def test_alpha_belongs_to_the_table_and_beta_to_the_handle():
    rb = prioritized(alpha=0.0)
    rb.extend(numbered(0, 2), priority=[1.0, 16.0])

    def change():
        rb.sampler.alpha, rb.sampler.beta = 0.5, 0.1

    in_child(change)
    assert (rb.sampler.alpha, rb.sampler.beta) == (0.5, 1.0)
    assert_drawn_by(rb, [1, 4])


def test_rows_of_probability_zero_are_never_drawn():
    rb = prioritized(eps=0.0)
    rb.extend(numbered(0, 3), priority=[0.0, 2.0, 0.0])
    batch = rb.sample(100)
    assert (batch["index"].unique().tolist(), batch["priority_weight"].unique().tolist()) == ([1], [1])
    rb.update_priority(1, 0.0)
    with pytest.raises(NothingToSampleError, match="eps"):
        rb.sample(1)


@pytest.mark.parametrize(
    ("reduction", "value"), [("max", 6), ("min", 1), ("mean", 3), ("median", 2), ("sum", 9)]
)
def test_several_values_for_a_row_are_reduced(reduction, value):
    rb = prioritized(reduction=reduction)
    rb.extend(numbered(0, 1, td_error=torch.tensor([[6.0, 1, 2]])))
    assert rb.sampler.priorities.tolist() == [value]


def test_buffers_on_one_storage_share_its_priorities():
    storage = LazyTensorStorage(8)
    uniform = TensorDictReplayBuffer(storage=storage)
    uniform.extend(numbered(0, 2))
    weighted = TensorDictReplayBuffer(storage=storage, sampler=PrioritizedSampler(8, 1.0, 1.0))
    uniform.extend(numbered(2, 3, td_error=torch.tensor([4.0])))
    assert_drawn_by(weighted, [1, 1, 4])
    with pytest.raises(ValueError, match="one set of priorities"):
        TensorDictReplayBuffer(storage=storage, sampler=PrioritizedSampler(8, 0.5, 1.0))


def test_a_plain_prioritized_buffer_returns_its_keys_as_info():
    rb = PrioritizedReplayBuffer(alpha=1.0, beta=1.0)
    rb.extend(["a", "b"])
    rb.update_priority(torch.tensor([0]), torch.tensor([0.0]))
    batch, info = rb.sample(3, return_info=True)
    assert (batch, set(info)) == (["b"] * 3, {"index", "index_generation", "priority_weight"})


@pytest.mark.parametrize("shape", [(2, 4), (8,), (3,)])
def test_priorities_that_are_not_by_row_are_refused(shape):
    rb = prioritized()
    rb.extend(numbered(0, 4))
    with pytest.raises(ValueError, match="for 4 rows"):
        rb.update_priority(torch.arange(4), torch.ones(shape))
    with pytest.raises(ValueError, match="for 4 rows"):
        rb.extend(numbered(0, 4), priority=torch.ones(shape))
