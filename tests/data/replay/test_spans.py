"""Slices that hang over an episode's ends or go on through them, and the priorities of slices."""

import collections
import random

import pytest
import torch
from scipy.stats import chisquare
from tensordict import TensorDict

from rlrs.data import (
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.data.replay.rows import buffer, episode


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def whole(name, length):
    return episode(name, 0, length, length)


def drawn(batch):
    """The observations of each slice of a ``[slices, time]`` batch."""
    real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))
    pairs = zip(batch["obs"][..., 0].long().tolist(), real.sum(1).tolist(), strict=True)
    return [tuple(steps[:length]) for steps, length in pairs]


def windows_of(run, length, strict, span):
    if strict and len(run) < length:
        return []
    length = min(length, len(run))
    left, right = (length - 1 if side is True else min(side, length - 1) for side in span)
    return [tuple(run[max(at, 0) : at + length]) for at in range(-left, len(run) - length + right + 1)]


def random_case(seed, kind, **options):
    """A buffer that two streams have wrapped, and the slices that a loop finds in it."""
    choose = random.Random(seed)
    length, strict, across = choose.randint(2, 5), choose.random() < 0.5, choose.random() < 0.5
    span = [choose.choice([False, True, 1, length - 1]) for _ in range(2)]
    span[0] = False if kind is PrioritizedSliceSampler else span[0]
    options |= {"slice_len": length, "strict_length": strict, "span": span, "across_episodes": across}
    rb, written = buffer(24, sampler=kind(output_layout="batch_time", **options)), []
    rows = [torch.cat([whole(10 * env + n, choose.randint(1, 7)) for n in range(9)]) for env in (0, 1)]
    at = [0, 0]
    while min(len(rows[env]) - at[env] for env in (0, 1)) > 0 and len(written) < 36:
        env = choose.randint(0, 1)
        part = rows[env][at[env] : at[env] + choose.randint(1, 4)]
        rb.extend(part, stream=env)
        at[env] += len(part)
        written += part["obs"][:, 0].long().tolist()
    runs = collections.defaultdict(list)
    for step in written[-24:]:
        runs[step // (10_000 if across else 1000)].append(step)
    return rb, length, [window for run in runs.values() for window in windows_of(run, length, strict, span)]


@pytest.mark.parametrize("kind", [SliceSampler, PrioritizedSliceSampler])
def test_every_window_that_a_loop_finds_is_drawn_equally(kind):
    options = {"max_capacity": 24, "alpha": 1.0, "beta": 1.0} if kind is PrioritizedSliceSampler else {}
    for seed in range(30):
        rb, length, expected = random_case(seed, kind, **options)
        if not expected:
            with pytest.raises(NothingToSampleError):
                rb.sample(length)
            continue
        batch = rb.sample(1500 * length)
        counts = collections.Counter(drawn(batch))
        assert set(counts) == set(expected), seed
        assert len(counts) == 1 or chisquare(list(counts.values())).pvalue > 1e-4, seed
        if rb.sampler.across_episodes:
            starts = (batch["t"] == 0) & batch.get(("collector", "mask"), True)
            assert torch.equal(batch["is_init"][..., 0], starts.index_fill(1, torch.tensor(0), True))


def test_an_epoch_has_one_window_that_starts_in_each_episode():
    for seed in range(20):
        rb, length, expected = random_case(seed, SliceSamplerWithoutReplacement)
        seen = set()
        for _ in range(120 if expected else 0):
            epoch = drawn(rb.sample(24 * length))
            assert sorted(w[0] // 1000 for w in epoch) == sorted({w[0] // 1000 for w in expected}), seed
            seen.update(epoch)
        assert seen == set(expected), seed


def test_rare_windows_that_hang_over_are_all_found():
    rb = buffer(3000, sampler=SliceSampler(slice_len=3, span=True, output_layout="batch_time"))
    rb.extend(whole(1, 3))
    rb.extend(whole(2, 1).expand(2990))
    assert set(drawn(rb.sample(600))) == set(windows_of([1000, 1001, 1002], 3, True, (True, True)))


@pytest.mark.parametrize("span", [True, (True, False), (False, True), (2, False)])
def test_a_span_gives_torchrls_slices(span):
    theirs, found = pytest.importorskip("torchrl.data"), []
    for rb in (
        buffer(20, sampler=SliceSampler(slice_len=4, span=span)),
        theirs.TensorDictReplayBuffer(
            storage=theirs.LazyTensorStorage(20),
            sampler=theirs.SliceSampler(slice_len=4, span=span, end_key=("next", "done")),
        ),
    ):
        rb.extend(torch.cat([whole(1, 6), whole(2, 3), whole(3, 5)]))
        batch = rb.sample(2000)
        ends = batch["next", "truncated"].flatten().nonzero().flatten() + 1
        found.append({tuple(part.tolist()) for part in batch["obs"].flatten().tensor_split(ends[:-1])})
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("span", "error"), [(4, ValueError), (-1, ValueError), ((1, 1, 1), ValueError), ("left", TypeError)]
)
def test_a_bad_span_is_refused(span, error):
    with pytest.raises(error, match="span"):
        SliceSampler(slice_len=4, span=span)


def test_a_span_is_checked_against_the_length_that_a_batch_gives():
    rb = buffer(20, sampler=SliceSampler(num_slices=2, span=torch.tensor([0, 3])))
    rb.extend(whole(1, 9))
    assert 2 <= len(rb.sample(8)) <= 8
    with pytest.raises(ValueError, match="span must be less than a slice's 3 steps"):
        rb.sample(6)


def test_a_prioritized_slice_does_not_hang_over_the_start():
    with pytest.warns(UserWarning, match="left span"):
        assert PrioritizedSliceSampler(9, 1.0, 1.0, slice_len=3, span=True).span == (False, True)


def ranked(capacity=200, storage=LazyTensorStorage, n_step=None, kind=TensorDictReplayBuffer, **options):
    sampler = PrioritizedSliceSampler(capacity, 1.0, 1.0, **options)
    rb = kind(storage=storage(capacity), sampler=sampler, n_step=n_step, gamma=n_step and 1.0)
    for name, length in enumerate([2, 9, 5, 3, 7, 6]):
        rb.extend(episode(name, 0, length, length, truncated=True).set(("next", "truncated"), _last(length)))
    return rb


def _last(length):
    return (torch.arange(length) == length - 1)[:, None]


def expected_priorities(rb, slices, errors, eta):
    priorities = rb.sampler.priorities
    for slots, error in zip(slices, errors, strict=True):
        if len(error):
            priorities[slots[0]] = eta * max(error) + (1 - eta) * sum(error) / len(error)
    return priorities


@pytest.mark.parametrize(
    "shape", [(6, 5), (30,), (30, 1), (6, 3), (6, 3, 1), (18,), (6,), (6, 3, 2), (30, 2)]
)
@pytest.mark.parametrize(
    "options",
    [{"slice_len": 5}, {"num_slices": 6, "across_episodes": True}, {"slice_len": 5, "storage": ListStorage}],
)
def test_a_slices_priority_mixes_the_greatest_and_the_mean_of_its_errors(shape, options):
    rb, error = ranked(**options), torch.rand(shape, requires_grad=True)
    batch = rb.sample(30)
    expected = expected_priorities(rb, batch["index"].reshape(6, 5), error.reshape(6, -1).tolist(), 0.8)
    rb.update_slice_priority(batch, error, eta=0.8)
    torch.testing.assert_close(rb.sampler.priorities, expected)


@pytest.mark.parametrize("layout", [{"output_layout": "batch_time"}, {"pad_output": True}])
def test_padding_and_burn_in_have_no_say_in_a_priority(layout):
    rb = ranked(slice_len=5, strict_length=False, **layout)
    batch = rb.sample(300)
    real = batch["collector", "mask"].reshape(60, 5)[:, 2:]
    error = torch.rand(60, 3).masked_fill(~real, torch.nan)
    assert not real.any(1).all()
    errors = [each[mask].tolist() for each, mask in zip(error, real, strict=True)]
    expected = expected_priorities(rb, batch["index"].reshape(60, 5), errors, 0.9)
    rb.update_slice_priority(batch, error.numpy())
    torch.testing.assert_close(rb.sampler.priorities, expected)


@pytest.mark.parametrize("options", [{}, {"n_step": 3}, {"across_episodes": True}, {"kind": ReplayBuffer}])
def test_short_slices_without_padding_get_their_own_priorities(options):
    rb, twin = (
        ranked(slice_len=4, span=(0, True), strict_length=False, pad_output=pads, **options)
        for pads in (0, 1)
    )
    for each in (rb, twin):
        torch.manual_seed(1)
        batch, info = each.sample(160, return_info=True)
        each.update_slice_priority(batch if "index" in batch else info, batch["obs"] + 1)
    assert len(rb.sampler.priorities.unique()) > 10
    torch.testing.assert_close(rb.sampler.priorities, twin.sampler.priorities)


def test_a_slices_priority_decides_its_draws_unless_it_has_gone():
    rb = ranked(32, slice_len=5, output_layout="batch_time")
    batch = rb.sample(5)
    rb.update_slice_priority(batch, torch.full((1, 2), 1e6))
    assert set(drawn(rb.sample(100))) == set(drawn(batch))
    rb.extend(whole(7, 32).set(("next", "truncated"), _last(32)), priority=1.0)
    rb.update_slice_priority(batch, torch.full((1, 2), 1e6))
    assert (rb.sampler.priorities == 1).all()


@pytest.mark.parametrize(
    ("error", "eta", "words"),
    [
        (torch.ones(2, 6), 0.9, "2 slices of 5 steps"),
        (torch.ones(4, 2), 0.9, "2 slices of 5 steps"),
        (torch.ones(0), 0.9, "2 slices of 5 steps"),
        (torch.tensor([[1.0, -0.5]] * 2), 0.9, r"error\.abs"),
        (torch.full((2, 5), torch.nan), 0.9, "finite"),
        (torch.ones(2, 5), 1.5, "eta"),
    ],
)
def test_a_bad_error_changes_no_priority(error, eta, words):
    rb = ranked(slice_len=5)
    with pytest.raises(ValueError, match=words):
        rb.update_slice_priority(rb.sample(10), error * 3, eta)
    assert (rb.sampler.priorities == 1).all()


def test_slice_priorities_need_the_sampler_that_reads_them():
    with pytest.raises(ValueError, match="PrioritizedSliceSampler"):
        buffer().update_slice_priority(TensorDict(), torch.ones(1))
