"""Rows a second through Ray: two shards, and a learner on a third node, all on this machine.

Ray runs only in a network namespace, so the timing is done by this file as a script in one.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integrations.isolated_ray import cluster, run_isolated

STORED = 10_000
BATCHES = (256, 4096)
MARK = "seconds a row: "


def state_rows(count):
    flags = {name: torch.zeros(count, 1, dtype=torch.bool) for name in ("done", "terminated")}
    after = {"observation": torch.randn(count, 17), "reward": torch.randn(count, 1), **flags}
    return TensorDict(
        observation=torch.randn(count, 17), action=torch.randn(count, 6), next=after, batch_size=count
    )


def pixel_rows(count):
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return TensorDict(a=torch.randn(count, 5), b={"c": pixels}, batch_size=count)


def median_seconds(call, calls):
    times = []
    for _ in range(calls + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(calls):
    from rlrs.data import LazyTensorStorage, PrioritizedSampler, RandomSampler, TensorDictReplayBuffer
    from rlrs.integrations.ray import RayReplayBuffer

    results = {}
    for label, make_rows, sampler in [
        ("sample, state rows", state_rows, RandomSampler()),
        ("prioritized sample and update, state rows", state_rows, PrioritizedSampler(STORED, 0.7, 0.5)),
        ("sample, pixel rows", pixel_rows, RandomSampler()),
    ]:
        rb = RayReplayBuffer(
            replay_buffer_cls=TensorDictReplayBuffer, storage=LazyTensorStorage(STORED), sampler=sampler
        )
        for shard in range(2):
            rb.writing_to(shard).extend(make_rows(STORED))
        for size in BATCHES:

            def step(rb=rb, size=size):
                batch = rb.sample(size)
                if isinstance(rb.sampler, PrioritizedSampler):
                    rb.update_tensordict_priority(batch.set("td_error", torch.rand(size)))

            results[f"{label}, batch {size}"] = median_seconds(step, calls) / size
        rb.close()
    return results


@pytest.mark.timeout(900)
def test_rows_a_second_through_ray(request, report):
    timed = not request.config.getoption("--benchmark-disable")
    output = run_isolated(__file__, "200" if timed else "1", timeout=840)
    results = json.loads(output.split(MARK)[1].splitlines()[0])
    assert len(results) == 3 * len(BATCHES)
    if timed:
        for label, seconds in results.items():
            report(f"Ray, one row: {label}", {"rlrs": seconds})


if __name__ == "__main__":
    torch.set_num_threads(1)
    with cluster(2):
        print(MARK + json.dumps(measure(int(sys.argv[1]))), flush=True)
