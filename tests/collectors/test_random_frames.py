"""``init_random_frames`` counts frames, however they become a buffer's rows."""

import pytest
import torch

from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import LazyTensorStorage, TensorDictReplayBuffer
from rlrs.envs import SerialEnv
from tests.collectors.policies import stamp
from tests.envs.toys import counter


def pair():
    return SerialEnv(2, counter)


def table(ndim=1):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(1000, ndim=ndim))


def random_batches(buffer, random_frames, batches=4, **options):
    """Which of the batches of 20 frames were random."""
    found = []
    collector = Collector(
        pair,
        stamp(),
        frames_per_batch=20,
        total_frames=20 * batches,
        init_random_frames=random_frames,
        replay_buffer=buffer,
        post_collect_hook=lambda batch: found.append(not batch["explores"].any()),
        **options,
    )
    list(collector)
    return found


def flat(batch):
    return batch.reshape(-1)


@pytest.mark.parametrize(
    ("ndim", "postproc"),
    [
        (1, None),
        (2, None),
        (1, flat),
        (1, lambda batch: batch.reshape(4, 5)),
        (1, lambda batch: flat(batch)[::4]),
        (1, lambda batch: torch.cat([flat(batch)] * 3)),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_frames_are_counted_and_not_rows(ndim, postproc, count):
    expected = [True] * count + [False] * (4 - count)
    assert random_batches(table(ndim), 20 * count, postproc=postproc) == expected


@pytest.mark.parametrize(("ndim", "postproc"), [(1, None), (2, None), (1, flat)])
def test_the_frames_that_a_buffer_already_has_count(ndim, postproc):
    buffer = table(ndim)
    assert random_batches(buffer, 60, 2, postproc=postproc) == [True, True]
    assert random_batches(buffer, 60, 2, postproc=postproc) == [True, False]
    assert random_batches(buffer, 60, 1, postproc=postproc) == [False]


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_the_frames_of_all_workers_count(kind):
    buffer = table()
    options = {"frames_per_batch": 20, "total_frames": 120, "init_random_frames": 40}
    collector = kind([pair] * 2, stamp(), replay_buffer=buffer, **options)
    list(collector)
    collector.shutdown()
    assert (~buffer[:]["explores"]).sum() == 40
