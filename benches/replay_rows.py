"""The rows that the replay benchmarks write, and filled buffers of each contestant."""

import cpprb
import numpy as np
import torch
import torchrl.data
from tensordict import TensorDict

import rlrs.data

LIBRARIES = {"rlrs": rlrs.data, "torchrl": torchrl.data}
BATCH = 256


def state_rows(count):
    flags = {name: torch.zeros(count, 1, dtype=torch.bool) for name in ("done", "terminated")}
    following = {"observation": torch.rand(count, 17), "reward": torch.rand(count, 1), **flags}
    return TensorDict(
        {"observation": torch.rand(count, 17), "action": torch.rand(count, 6), "next": following}, [count]
    )


def pixel_rows(count):
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return TensorDict({"a": torch.rand(count, 5), "b": {"c": pixels}}, [count])


def as_arrays(rows):
    return {key: value.numpy() for key, value in rows.flatten_keys("_").items()}


def filled(library, rows, storage="LazyTensorStorage", sampler=None, batch_size=BATCH, **storage_options):
    """A full buffer. ``sampler`` makes one from the library."""
    data = LIBRARIES[library]
    rb = data.TensorDictReplayBuffer(
        storage=getattr(data, storage)(len(rows), **storage_options),
        sampler=None if sampler is None else sampler(data),
        batch_size=batch_size,
    )
    rb.extend(rows)
    return rb


def by_priority(capacity):
    return lambda data: data.PrioritizedSampler(capacity, alpha=0.7, beta=0.5)


def cpprb_fields(rows):
    return {key: {"shape": value.shape[1:], "dtype": value.dtype} for key, value in as_arrays(rows).items()}


def filled_cpprb(rows, prioritized=False):
    make = (
        (lambda *args: cpprb.PrioritizedReplayBuffer(*args, alpha=0.7)) if prioritized else cpprb.ReplayBuffer
    )
    rb = make(len(rows), cpprb_fields(rows))
    rb.add(**as_arrays(rows))
    return rb


def changing_priorities(count=BATCH):
    """A function that returns other priorities at each call, as a learner has."""
    rounds = iter(np.tile(np.arange(61), 10**5))
    values = list(torch.rand(61, count) + 0.01)
    return lambda: values[next(rounds)]
