"""``StalenessAwareSampler``, beside TorchRL and beside its equations."""

import copy
import gc
import itertools
import pickle
import signal
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import rlrs
from rlrs.collectors import Collector
from rlrs.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    ReplayBuffer,
    StalenessAwareSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)
from rlrs.envs import GymEnv
from tests.data.replay.rows import Child, buffer, episode, in_child


def versioned(versions):
    versions = torch.as_tensor(versions)
    return TensorDict({"policy_version": versions, "n": torch.arange(len(versions))}, [len(versions)])


def filled(versions, consumer_version, *arguments, cls=StalenessAwareSampler, **kwargs):
    rb = buffer(len(versions), sampler=cls(*arguments), **kwargs)
    rb.extend(versioned(versions))
    rb.sampler.consumer_version = consumer_version
    return rb


def halving(staleness):
    return 0.5**staleness


def assert_in_proportion(counts, weights):
    expected = counts.sum() * weights / weights.sum()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


@pytest.mark.parametrize("function", [None, halving])
@pytest.mark.parametrize("size", [4, 9], ids=["without replacement", "with"])
def test_batches_are_like_torchrls(size, function):
    theirs = pytest.importorskip("torchrl.data")
    torch.manual_seed(0)
    versions, counts = [9, 1, 8, 8, 7, 3, 4, 5, 2], []
    for data in (rlrs.data, theirs):
        sampler = data.StalenessAwareSampler(5, function)
        rb = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(9), sampler=sampler)
        rb.extend(versioned(versions))
        sampler.consumer_version = 8
        sampler.increment_consumer_version()
        batch, info = rb.sample(size, return_info=True)
        torch.testing.assert_close(batch["staleness"], (9 - batch["policy_version"]).float())
        torch.testing.assert_close(info["staleness"], batch["staleness"])
        assert dict(sampler.state_dict()) == {"consumer_version": 9, "max_staleness": 5}
        assert repr(sampler) == "StalenessAwareSampler(consumer_version=9, max_staleness=5)"
        slots = torch.stack([sampler.sample(rb.storage, size)[0] for _ in range(2000)])
        assert size == 9 or (slots.sort().values.diff() > 0).all()
        counts.append(slots.flatten().bincount(minlength=9))
    assert ((counts[0] - counts[1]).abs() <= 4 * (counts[0] + counts[1]).sqrt()).all()
    assert counts[0].nonzero().flatten().tolist() == [0, 2, 3, 4, 6, 7]


def test_the_default_weight_is_exact_among_thousands_of_versions():
    torch.manual_seed(0)
    rb = filled(torch.randperm(200_000) // 50, 5999, 4999, batch_size=2000)
    staleness = torch.cat([rb.sample()["staleness"] for _ in range(300)]).long()
    assert (staleness.min(), staleness.max()) == (2000, 4999)
    weights = 1 / (torch.arange(2000, 5000) + 1.0)
    assert_in_proportion((staleness - 2000).bincount().reshape(30, -1).sum(1), weights.reshape(30, -1).sum(1))


def test_a_function_sees_each_staleness_within_the_limit_once_and_rows_of_no_weight_never_come():
    calls = []

    def even(staleness):
        calls.append(staleness)
        return staleness % 2 == 0

    rb = filled(torch.arange(600) % 6, 5, 3, even)
    assert sorted(rb.sample(200)["n"].tolist()) == [n for n in range(600) if n % 6 in (3, 5)]
    rb.extend(versioned([6] * 599))
    rb.sampler.consumer_version = torch.tensor(7)
    assert rb.sample(3)["n"].tolist() == [599] * 3
    assert [each.tolist() for each in calls] == [[3, 2, 1, 0], [2, 1]]
    assert calls[0].dtype == torch.float32


def test_weights_of_any_scale_give_a_batch_without_repeats():
    rb = filled(torch.arange(40), 39, -1, lambda staleness: 1e308 * 1e-7 ** staleness.double())
    assert rb.sample(40)["staleness"].tolist() == list(range(40))


@pytest.mark.parametrize("size", [5, 50])
def test_a_row_that_goes_stale_after_it_was_listed_is_not_drawn(size):
    def overwrite(staleness):
        if rb.write_count == 20:
            rb.extend(versioned([0] * 7))
            rb[7:14] = versioned([0] * 7)
        return torch.ones_like(staleness)

    rb = filled([9] * 20, 9, 1, overwrite)
    batch = rb.sample(size)
    assert batch["policy_version"].tolist() == [9] * size
    assert batch["index"].min() >= 14


def write_for_ever(rb):
    versions = np.random.default_rng().integers(10, size=(50, 4))
    for rows in itertools.cycle(
        [{"policy_version": v, "wide": v[:, None].repeat(2000, 1)} for v in versions]
    ):
        rb.extend(rows)


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_no_stale_row_comes_while_other_processes_write_and_are_stopped_and_killed(storage):
    rb = ReplayBuffer(storage=storage(24), sampler=StalenessAwareSampler(4), output="numpy")
    rb.sampler.consumer_version = 9
    for ending in [signal.SIGKILL, signal.SIGSTOP]:
        writers, enough = [Child(write_for_ever, rb) for _ in range(2)], rb.write_count + 500
        try:
            for number in itertools.count():
                if number > 300 and rb.write_count > enough:
                    break
                if number == 150:
                    writers[0].signal(ending)
                batch, info = rb.sample([4, 40][number % 2], True, wait=True, timeout=60)
                assert batch["policy_version"].min() >= 5
                assert (info["staleness"] == 9 - batch["policy_version"]).all()
                assert (batch["wide"] == batch["policy_version"][:, None]).all()
        finally:
            for writer in writers:
                writer.kill()


def test_a_batch_that_was_drawn_ahead_under_an_older_version_is_not_given():
    rb = filled(torch.arange(50), 49, 40, batch_size=8, prefetch=3)
    for step in range(30):
        for _ in range(2):
            batch = rb.sample()
            assert batch["staleness"].max() <= rb.sampler.max_staleness
            assert (batch["staleness"] == rb.sampler.consumer_version - batch["policy_version"]).all()
        rb.sampler.consumer_version += step % 2
        rb.sampler.max_staleness -= 1 - step % 2


class Sorted(StalenessAwareSampler):
    def sample(self, storage, batch_size):
        index, info = super().sample(storage, batch_size)
        order = info["staleness"].argsort()
        return index[order], {"staleness": info["staleness"][order]}


@pytest.mark.parametrize("cls", [StalenessAwareSampler, Sorted])
def test_only_fresh_rows_with_their_later_steps_are_drawn(cls):
    rb = buffer(20, sampler=cls(5, version_key="t"), n_step=3, gamma=1.0)
    rb.extend(episode(0, 0, 10))
    rb.sampler.consumer_version = 9
    for size in (4, 200):
        batch = rb.sample(size)
        assert set(batch["t"].tolist()) == {4, 5, 6, 7}
        assert (batch["staleness"] == 9 - batch["t"]).all()


@pytest.mark.parametrize("layout", ["padded", "jagged"])
def test_ragged_rows_have_versions_of_any_type_and_the_oldest_of_several_counts(layout):
    versions = [[3], [1, 4], [4, 3, 4], [2]]
    rows = [TensorDict({("meta", "v"): torch.tensor(v).float(), "n": n}) for n, v in enumerate(versions)]
    sampler = StalenessAwareSampler(np.int32(1), version_key=["meta", "v"])
    rb = TensorDictReplayBuffer(storage=LazyStackStorage(9), sampler=sampler)
    rb.extend(lazy_stack(rows))
    sampler.consumer_version = 4.0
    batch = rb.sample(2, layout=layout)
    assert (sorted(batch["n"].tolist()), batch["staleness"].tolist()) == ([0, 2], [1, 1])


def test_consumed_rows_come_as_often_as_they_may_and_never_twice_in_a_batch():
    rb = filled(torch.arange(20), 19, 6, consume_after_n_samples=2, batch_size=5)
    batches = [batch["n"].tolist() for batch in rb]
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert sorted(itertools.chain(*batches)) == sorted([*range(13, 20)] * 2)
    rb.sampler.max_staleness = 7
    assert rb.sample()["n"].tolist() == [12]


def test_a_batch_that_is_written_back_with_a_new_version_is_fresh_again():
    rb = filled(torch.arange(10), 9, 2)
    batch = rb.sample(2)
    batch["policy_version"] += 10
    rb[batch["index"]] = batch
    rb.sampler.consumer_version = 19
    assert set(rb.sample(50)["n"].tolist()) == set(batch["n"].tolist())


def test_it_draws_the_versions_that_a_collector_writes():
    rb = buffer(100, sampler=StalenessAwareSampler(1), batch_size=20)
    collector = Collector(
        GymEnv("Pendulum-v1"), frames_per_batch=10, total_frames=40, track_policy_version=True
    )
    for steps in collector:
        rb.extend(steps)
        rb.sampler.consumer_version = collector.policy_version
        collector.update_policy_weights_()
    collector.shutdown()
    batch = rb.sample()
    assert sorted(batch["index"].tolist()) == list(range(20, 40))
    assert (batch["staleness"] == (batch["index"] < 30)).all()


def test_a_copy_of_a_table_that_keeps_its_best_rows_goes_on_with_the_same_batches():
    rb = buffer(
        24, sampler=StalenessAwareSampler(), writer=TensorDictMaxValueWriter("n"), generator=torch.Generator()
    )
    for count in (24, 12, 30):
        rb.extend(versioned([0] * count))
        rb.sample(4)
    assert copy.deepcopy(rb).sample(12)["index"].tolist() == rb.sample(12)["index"].tolist()


def test_the_version_and_the_limit_go_with_checkpoints_copies_and_forks(tmp_path):
    rb = filled(torch.arange(10), 9, 5, halving, batch_size=3)
    rb.sample()
    rb.sampler.max_staleness = 2
    rb.dumps(tmp_path)
    loaded, restored = (buffer(10, sampler=StalenessAwareSampler()) for _ in range(2))
    loaded.loads(tmp_path)
    restored.load_state_dict(rb.state_dict())
    copies = [loaded, restored, copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))]
    drawn = lambda each: sorted(each.sample(3)["n"].tolist())  # noqa: E731
    assert in_child(drawn, rb) == [7, 8, 9]
    rb.sampler.consumer_version = 11
    assert [drawn(each) for each in [*copies, rb]] == [[7, 8, 9]] * 4 + [[9, 9, 9]]


@pytest.mark.parametrize("function", [None, halving])
def test_an_opened_directory_has_the_limit_and_asks_for_the_function(function, tmp_path):
    sampler = StalenessAwareSampler(1, function, "n")
    TensorDictReplayBuffer(storage=LazyMemmapStorage(9, scratch_dir=tmp_path), sampler=sampler).extend(
        versioned([0] * 5)
    )
    rb = rlrs.open(tmp_path)
    if function:
        with pytest.raises(ValueError, match="stores no code"):
            rb.sample(2)
        rb = rlrs.open(tmp_path, sampler=StalenessAwareSampler(1, function, "n"))
    rb.sampler.consumer_version = 4
    assert sorted(rb.sample(2)["n"].tolist()) == [3, 4]


def test_a_function_that_refers_to_its_buffer_does_not_keep_it_alive():
    class Trainer:
        def __init__(self):
            self.rb = filled([0], 0, -1, self.weigh)

        def weigh(self, staleness):
            return staleness + 1

    trainer = Trainer()
    trainer.rb.sample(1)
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


def test_rows_after_the_consumers_version_weigh_as_fresh_ones_and_warn():
    torch.manual_seed(0)
    rb = filled([-2, 0, 1, 2**62], 0, 3)
    with pytest.warns(UserWarning, match="Set consumer_version"):
        batch = rb.sample(4000)
    assert_in_proportion(batch["n"].bincount(), torch.tensor([1 / 3, 1, 1, 1]))


def test_what_cannot_be_drawn_says_why():
    for rb, error, message in [
        (filled([1, 2], 9, 3), NothingToSampleError, "max_staleness=3.* version 2.* is 9"),
        (filled([1, 2], 9, -1, torch.zeros_like), NothingToSampleError, "weight of zero"),
        (filled([1, 2], 9, -1, torch.neg), ValueError, "gave -8 for a staleness of 8"),
        (filled([1, 2], 2, -1, torch.reciprocal), ValueError, "gave inf for a staleness of 0"),
        (filled([1, 2], 9, -1, torch.sum), ValueError, "gave 1 for 2"),
        (filled([1, 2], 9, -1, lambda _: None), TypeError, "must return a tensor"),
        (filled([1, 2], 9, -1, lambda _: 1 / 0), ZeroDivisionError, "division"),
        (filled([1, 2], 9, -1, lambda _: filled([1], 1).sample(1)), ValueError, "cannot itself sample"),
        (filled([1, 2], 9, -1, None, "version"), KeyError, "track_policy_version=True"),
        (filled([1.5, 2], 9), ValueError, "slot 0 has no whole number"),
    ]:
        with pytest.raises(error, match=message):
            rb.sample(2)
        assert error is not NothingToSampleError or not rb.can_sample(2)
    with pytest.raises(TypeError, match="consumer_version must be a whole number"):
        rb.sampler.consumer_version = 1.5
    with pytest.raises(TypeError, match="must be a function"):
        StalenessAwareSampler(1, "policy_version")
