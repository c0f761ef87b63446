import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import DataLoader

from rlrs.data import (
    LazyTensorStorage,
    NothingToSampleError,
    RandomSampler,
    RateLimitedReplayBuffer,
    RateLimiter,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from rlrs.data.replay_buffers import Sampler
from tests.data.replay.rows import FORK, Child, buffer, in_child, numbered, prioritized


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def epochs(rows=10, batch_size=4, prefetch=None, **kwargs):
    rb = buffer(rows, sampler=SamplerWithoutReplacement(**kwargs), batch_size=batch_size, prefetch=prefetch)
    rb.extend(numbered(0, rows))
    return rb


@pytest.mark.parametrize("written", [37, 250])
def test_uniform_draws_are_uniform(written):
    rb = buffer(100)
    rb.extend(numbered(0, written))
    counts = torch.bincount(rb.sample(200_000)["index"])
    assert len(counts) == min(written, 100)
    assert chisquare(counts).pvalue > 1e-4


def test_every_order_of_an_epoch_is_as_likely():
    rb = epochs(4, 4)
    orders = torch.stack([rb.sample()["x"] for _ in range(6000)]).unique(dim=0, return_counts=True)[1]
    assert len(orders) == 24
    assert chisquare(orders).pvalue > 1e-4


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_an_epoch_has_each_row_once(drop_last, sizes, prefetch):
    rb = epochs(drop_last=drop_last, prefetch=prefetch)
    for batches in (list(rb), list(rb), [rb.sample() for _ in sizes]):
        assert [len(batch) for batch in batches] == sizes
        assert len(torch.cat(batches)["x"].unique()) == sum(sizes)


def test_without_shuffling_an_epoch_goes_by_slot():
    rb = epochs(shuffle=False)
    assert (rb.sample()["x"].tolist(), rb.sampler.ran_out) == ([0, 1, 2, 3], False)
    assert (torch.cat(list(rb))["x"].tolist(), rb.sampler.ran_out) == ([4, 5, 6, 7, 8, 9], True)


def test_drop_last_with_too_few_rows_is_an_error():
    with pytest.raises(NothingToSampleError, match="at least 4"):
        epochs(3, drop_last=True).sample()


def test_slots_filled_during_an_epoch_join_the_next():
    rb = buffer(20, sampler=SamplerWithoutReplacement(), batch_size=4)
    rb.extend(numbered(0, 8))
    rb.sample()
    rb.extend(numbered(8, 12))
    assert [sum(map(len, rb)) for _ in range(2)] == [4, 12]


def test_two_samplers_on_one_storage_have_their_own_epochs():
    first = epochs()
    second = TensorDictReplayBuffer(storage=first.storage, sampler=SamplerWithoutReplacement(), batch_size=4)
    assert [(len(a), len(b)) for a, b in zip(first, second, strict=True)] == [(4, 4), (4, 4), (2, 2)]


def test_no_slot_comes_twice_in_an_epoch_beside_a_writer():
    rb = epochs(200, 16)

    def write():
        while True:
            rb.extend(numbered(0, 7))

    writer = Child(write)
    try:
        while rb.write_count < 400:
            time.sleep(0.01)
        for _ in range(200):
            slots = [slot for batch in rb for slot in batch["index"].tolist()]
            assert len(slots) == len(set(slots)) > 0
    finally:
        writer.kill()


def test_processes_split_an_epoch():
    rb = epochs(3000, 10)
    rb.sample()
    children = [Child(lambda: [x for _ in range(99) for x in rb.sample()["x"].tolist()]) for _ in range(3)]
    assert len({x for child in children for x in child.result()}) == 2970


def start_late(worker):
    time.sleep(0.3 * worker)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_late_dataloader_worker_joins_the_same_epoch(persistent):
    options = {"num_workers": 2, "worker_init_fn": start_late, "persistent_workers": persistent}
    loader = DataLoader(
        epochs().as_dataset(),
        batch_size=None,
        collate_fn=lambda batch: batch,
        multiprocessing_context=FORK,
        **options,
    )
    for _ in range(3):
        torch.manual_seed(0)
        assert sorted(x for batch in loader for x in batch["x"].tolist()) == list(range(10))


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(1)])
def test_forked_children_draw_different_batches(generator):
    rb = buffer(1000, batch_size=16, generator=generator)
    rb.extend(numbered(0, 1000))
    draw = lambda: tuple(rb.sample()["x"].tolist())  # noqa: E731
    assert len({in_child(draw), in_child(draw), draw()}) == 3


@pytest.mark.parametrize(
    "make",
    [
        buffer,
        prioritized,
        lambda n: buffer(n, sampler=SamplerWithoutReplacement()),
        lambda n: buffer(n, prefetch=3, batch_size=8),
    ],
)
def test_the_same_seed_gives_the_same_batches(make):
    def run(seed):
        rb = make(100)
        rb.extend(numbered(0, 100))
        torch.manual_seed(seed)
        return [rb.sample(8)["x"].tolist() for _ in range(20)]

    assert run(1) == run(1) != run(2)


def test_writers_reach_min_size_and_then_wait_for_samplers():
    rb = buffer(2000, batch_size=8, rate_limiter=RateLimiter(samples_per_insert=8, min_size=1000, slack=4))
    for start in range(0, 1000, 100):
        assert not rb.can_sample()
        rb.extend(numbered(start, start + 100), timeout=0)
    rb.extend(numbered(0, 2), timeout=0)
    with pytest.raises(TimeoutError):
        rb.extend(numbered(0, 1), timeout=0.01)
    assert rb.write_count == 1002
    for _ in range(3):
        rb.sample(timeout=0)
    with pytest.raises(TimeoutError):
        rb.sample(timeout=0.01)
    rb.add(numbered(0, 1)[0], timeout=0)


def test_a_min_size_over_the_capacity_is_refused():
    with pytest.raises(ValueError, match="min_size, 11"):
        buffer(10, rate_limiter=RateLimiter(1, min_size=11))


def test_the_limiter_keeps_two_processes_in_step():
    rb = buffer(100, batch_size=8, rate_limiter=RateLimiter(4, min_size=10, slack=16))
    writer = Child(lambda: [rb.add(numbered(0, 1)[0]) for _ in range(200)])
    for batches in range(90):
        rb.sample(timeout=60)
        assert -16 <= 4 * (rb.write_count - 10) - 8 * batches <= 16 + 8 + 4
    writer.kill()


def test_the_one_sided_limit_is_torchrls():
    rb = RateLimitedReplayBuffer(storage=LazyTensorStorage(8), batch_size=2, samples_per_insert=1.5)
    rb.extend(torch.arange(3))
    rb.sample(), rb.sample()
    assert not rb.can_sample()
    with pytest.raises(NothingToSampleError, match="wait=True"):
        rb.sample()
    threading.Timer(0.02, rb.add, [torch.tensor(3)]).start()
    assert rb.sample(wait=True, timeout=60).shape == (2,)


def test_a_wait_yields_to_ctrl_c():
    rb, waiting = buffer(), FORK.Event()

    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            waiting.set()
            rb.sample(1, wait=True)
        except KeyboardInterrupt:
            return "interrupted"

    child = Child(wait)
    waiting.wait()
    child.signal(signal.SIGINT)
    assert child.result() == "interrupted"


class Newest(Sampler):
    def __init__(self):
        self.written = []

    def extend(self, index):
        self.written += index.tolist()

    def sample(self, storage, batch_size):
        return torch.tensor(self.written[-batch_size:]), {"age": torch.arange(batch_size).flip(0)}


def test_a_python_sampler_chooses_the_rows():
    rb = buffer(4, sampler=Newest())
    rb.extend(numbered(0, 6))
    batch = rb.sample(3)
    assert (batch["x"].tolist(), batch["age"].tolist(), batch["index"].tolist()) == (
        [3, 4, 5],
        [2, 1, 0],
        [3, 0, 1],
    )


def test_a_built_in_sampler_can_be_extended():
    class Sorted(RandomSampler):
        def sample(self, storage, batch_size):
            index, info = super().sample(storage, batch_size)
            return index.sort().values, info

    rb = buffer(sampler=Sorted())
    rb.extend(numbered(0, 10))
    drawn = rb.sample(50)["x"].tolist()
    assert drawn == sorted(drawn)
    assert len(set(drawn)) > 5


def test_out_receives_the_batch():
    rb = prioritized(batch_size=6)
    rb.extend(numbered(0, 10))
    out = rb.sample()
    address = out["next", "y"].data_ptr()
    assert rb.sample(out=out) is out
    assert out["next", "y"].data_ptr() == address
    assert torch.equal(out["next", "y"][:, 0].long(), out["index"])
    with pytest.raises(ValueError, match="shape"):
        rb.sample(5, out=out)
    with pytest.raises(ValueError, match="contiguous"):
        rb.sample(out=out.set("x", torch.zeros(6, 2).long()[:, 0]))


def test_numpy_output():
    rb = prioritized(output="numpy", batch_size=4)
    rb.extend(numbered(0, 10))
    batch = rb.sample(out=rb.sample())
    assert isinstance(batch["next"]["y"], np.ndarray)
    np.testing.assert_array_equal(batch["x"], batch["index"])
    rb.update_tensordict_priority(batch | {"td_error": np.full(4, 3.0)})
    assert rb.sampler.priorities.max() == 3


def test_transforms_run_on_reading_and_their_inverses_on_writing():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), transform=lambda x: x + 1)
    rb.append_transform(lambda x: x * 10, invert=True)
    rb.extend(torch.tensor([2]))
    assert (rb.storage[0], rb[0], rb.sample(1)) == (20, 21, 21)


def test_prefetch_recovers_from_an_empty_buffer_and_a_fork():
    rb = buffer(prefetch=2, batch_size=3)
    with pytest.raises(NothingToSampleError):
        rb.sample()
    rb.extend(numbered(0, 1))
    rb.sample()
    for _ in range(10):
        rb.sample()
        assert in_child(lambda: len(rb.sample())) == 3
    rb.empty()
    rb.extend(numbered(5, 6))
    assert rb.sample()["x"].tolist() == [5] * 3


def test_a_buffer_works_inside_torch_compile():
    rb = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=3)

    @torch.compile(backend="eager")
    def step(rows):
        rb.extend(rows * 2)
        return rb.sample() + 1

    assert step(torch.ones(5)).tolist() == [3, 3, 3]
    assert len(rb) == 5


def test_importing_the_buffers_loads_nothing_else():
    others = ("rlrs.envs", "rlrs.objectives", "gymnasium", "torchrl", "transformers")
    code = f"import sys, rlrs.data; print([name for name in sys.modules if name.startswith({others})])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ).stdout
        == "[]\n"
    )


def test_prefetch_does_not_run_ahead_of_an_epoch():
    rb = epochs(100, 10, prefetch=3)
    assert [(rb.sample(), rb.sampler.ran_out)[1] for _ in range(12)].index(True) == 9
    assert sum(map(len, rb)) == 80


def test_next_gives_none_at_the_end_of_an_epoch():
    rb = epochs()
    assert [rb.next() is None for _ in range(5)] == [False, False, False, True, False]


def test_each_new_sampler_on_a_storage_starts_a_whole_epoch():
    first = epochs()
    first.sample()
    for _ in range(20):
        rb = ReplayBuffer(storage=first.storage, sampler=SamplerWithoutReplacement(), batch_size=4)
        assert sum(map(len, rb)) == 10


def test_out_fails_a_backward_pass_that_needs_the_old_batch():
    rb = buffer(batch_size=2)
    rb.extend(numbered(0, 9))
    batch = rb.sample()
    loss = (batch["next", "y"] * torch.ones(3, requires_grad=True)).sum()
    rb.sample(out=batch)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
