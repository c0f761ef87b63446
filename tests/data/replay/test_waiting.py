"""``can_sample`` tells the truth, and a wait ends when it can."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlrs.data import (
    LazyTensorStorage,
    NothingToSampleError,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    RateLimitedReplayBuffer,
    RateLimiter,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rlrs.data.replay_buffers import Sampler
from tests.data.replay.rows import Child, buffer, episode, numbered

SAMPLERS = {
    "random": RandomSampler,
    "epochs": SamplerWithoutReplacement,
    "whole batches": lambda: SamplerWithoutReplacement(drop_last=True),
    "priorities": lambda: PrioritizedSampler(64, 1, 1, eps=0),
    "slices": lambda: SliceSampler(slice_len=4),
    "short slices": lambda: SliceSampler(num_slices=2, strict_length=False),
    "episodes": lambda: SliceSamplerWithoutReplacement(slice_len=4, drop_last=True),
    "short episodes": lambda: SliceSamplerWithoutReplacement(
        slice_len=4, drop_last=True, strict_length=False
    ),
    "prioritized slices": lambda: PrioritizedSliceSampler(64, 1, 1, eps=0, slice_len=4),
}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(list(SAMPLERS)),
    n_step=st.sampled_from([None, 3]),
    episodes=st.lists(st.tuples(st.integers(1, 7), st.booleans(), st.booleans()), max_size=5),
    size=st.sampled_from([4, 8, 16]),
)
def test_can_sample_says_whether_sample_raises(name, n_step, episodes, size):
    rb = buffer(64, sampler=SAMPLERS[name](), n_step=n_step, gamma=n_step and 0.9)
    for stream, (length, ends, matters) in enumerate(episodes):
        priority = float(matters) if "priorit" in name else None
        rb.extend(episode(stream, 0, length, length if ends else None), stream=stream, priority=priority)
    if rb.can_sample(size):
        assert len(rb.sample(size))
    else:
        with pytest.raises(NothingToSampleError):
            rb.sample(size)


def test_a_wait_for_enough_episodes():
    rb = buffer(64, sampler=SAMPLERS["episodes"](), batch_size=16)
    rb.extend(torch.cat([episode(name, 0, 10, 10) for name in range(2)]))
    assert not rb.can_sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)


@pytest.mark.parametrize(
    ("sampler", "batch_size", "learn"),
    [
        (SAMPLERS["episodes"], 16, lambda rb: rb.sample(timeout=20)),
        (SAMPLERS["episodes"], 16, lambda rb: rb.wait_until_sampleable(timeout=20)),
        (lambda: SliceSampler(num_slices=2), None, lambda rb: rb.sample(16, timeout=20)),
        (SAMPLERS["whole batches"], None, lambda rb: rb.sample(30, timeout=20)),
        (RandomSampler, None, lambda rb: rb.wait_until_sampleable(30, timeout=20)),
    ],
)
def test_a_rate_limiter_lets_writers_go_on_until_there_is_a_batch(sampler, batch_size, learn):
    rb = buffer(500, sampler=sampler(), batch_size=batch_size, rate_limiter=RateLimiter(1))

    def write():
        for t in range(400):
            rb.extend(episode(t // 10, t % 10, t % 10 + 1, 10))

    writer = Child(write)
    try:
        assert learn(rb) is not False
        assert rb.write_count < 100
    finally:
        writer.kill()


def test_a_wait_that_could_never_end_is_refused():
    rb = buffer(4, batch_size=8)
    rb.extend(numbered(0, 4))
    assert rb.wait_until_sampleable(timeout=20)
    with pytest.raises(ValueError, match="never holds more than 4"):
        rb.wait_until_sampleable(5)


class Last(Sampler):
    def sample(self, storage, batch_size):
        return torch.randint(len(storage), [batch_size]), {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: buffer(8),
        lambda: buffer(8, sampler=Last()),
        lambda: buffer(8, sampler=SamplerWithoutReplacement()),
        lambda: RateLimitedReplayBuffer(samples_per_insert=1000, storage=LazyTensorStorage(8)),
    ],
)
def test_a_wait_goes_on_if_the_buffer_is_emptied_just_as_it_ends(make, monkeypatch):
    rb = make()
    rb.extend(numbered(0, 4))
    draw, emptied = rb._backend.draw, threading.Event()

    def empty_first(*arguments):
        if not emptied.is_set():
            rb.empty()
            emptied.set()
        return draw(*arguments)

    monkeypatch.setattr(rb._backend, "draw", empty_first)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(rb.sample, 2, wait=True, timeout=20)
        emptied.wait()
        assert not wait([batch], 0.05).done
        rb.extend(numbered(10, 14))
        assert batch.result()["x"].min() >= 10


@pytest.mark.parametrize("sampler", [RandomSampler, Last])
def test_waits_beside_a_process_that_keeps_emptying_the_buffer(sampler):
    rb, rows = buffer(8, sampler=sampler()), numbered(0, 4)

    def churn():
        while True:
            rb.extend(rows)
            rb.empty()

    child = Child(churn)
    try:
        assert all(len(rb.sample(2, wait=True, timeout=60)) == 2 for _ in range(200))
    finally:
        child.kill()
