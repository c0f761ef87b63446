"""Rows that stay on a GPU, beside TorchRL's ``LazyTensorStorage`` on the same card."""

import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import rlrs.data

pytestmark = pytest.mark.cuda
CAPACITY, WRITTEN, SAMPLED = 1_000_000, 4096, 32_768


def state_rows(count):
    """HalfCheetah's."""
    with torch.device("cuda"):
        flags = {name: torch.zeros(count, 1, dtype=torch.bool) for name in ("done", "terminated")}
        following = {"observation": torch.rand(count, 17), "reward": torch.rand(count, 1), **flags}
        entries = {"observation": torch.rand(count, 17), "action": torch.rand(count, 6), "next": following}
    return TensorDict(entries, [count], device="cuda")


def full_buffers(sampler=lambda data: None, peer=True):
    storages = {
        "rlrs": (rlrs.data, rlrs.data.DeviceStorage(CAPACITY, "cuda")),
        "TorchRL": (torchrl.data, torchrl.data.LazyTensorStorage(CAPACITY, device="cuda")),
    }
    buffers = {
        name: data.TensorDictReplayBuffer(storage=storage, sampler=sampler(data), batch_size=SAMPLED)
        for name, (data, storage) in storages.items()
        if peer or name == "rlrs"
    }
    for rb in buffers.values():
        rb.extend(state_rows(CAPACITY))
    return buffers


def contestants(buffers, *steps):
    """Each ends when the card has finished."""

    def contestant(rb):
        rows = state_rows(WRITTEN)

        def call():
            for step in steps:
                step(rb, rows)
            torch.cuda.synchronize()

        return call

    return {name: contestant(rb) for name, rb in buffers.items()}


def write(rb, rows):
    rb.extend(rows)


def sample(rb, rows):
    rb.sample()


def sample_and_update(rb, rows):
    batch = rb.sample()
    rb.update_tensordict_priority(batch.set("td_error", torch.rand(SAMPLED, device="cuda")))


@pytest.mark.parametrize(
    ("label", "steps"),
    [
        ("write 4,096 rows", [write]),
        ("sample 32,768", [sample]),
        ("write 4,096 rows, sample 32,768", [write, sample]),
    ],
    ids=["write", "sample", "both"],
)
def test_uniform(race, label, steps):
    race(f"DeviceStorage: {label}", contestants(full_buffers(), *steps), {"TorchRL": 1.5})


def test_without_replacement(race):
    buffers = full_buffers(lambda data: data.SamplerWithoutReplacement(drop_last=True))
    race("DeviceStorage: sample 32,768 without replacement", contestants(buffers, sample))


@pytest.mark.parametrize(
    ("label", "step"),
    [("", sample), (", update their priorities", sample_and_update)],
    ids=["sample", "update"],
)
def test_prioritized(race, label, step):
    def sampler(data):
        on_host = {"device": "cpu"} if data is torchrl.data else {}
        return data.PrioritizedSampler(CAPACITY, alpha=0.7, beta=0.5, **on_host)

    # TorchRL's wheel has priority trees for the host alone, and for one version of torch.
    buffers = full_buffers(sampler, peer=torch.__version__.startswith("2.14"))
    race(
        f"DeviceStorage: write 4,096 rows, sample 32,768 by priority{label}",
        contestants(buffers, write, step),
    )
