"""Replay buffers, with their storages, samplers and writers."""

from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._engine import DamagedTableError, NothingToSampleError
from rlrs.data.replay_buffers._limits import RateLimiter
from rlrs.data.replay_buffers._presets import (
    PrioritizedReplayBuffer,
    RateLimitedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rlrs.data.replay_buffers.samplers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rlrs.data.replay_buffers.storages import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    Storage,
    TensorStorage,
)
from rlrs.data.replay_buffers.writers import RoundRobinWriter, TensorDictRoundRobinWriter, Writer

__all__ = [
    "DamagedTableError",
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "ListStorage",
    "NothingToSampleError",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "RateLimitedReplayBuffer",
    "RateLimiter",
    "ReplayBuffer",
    "RoundRobinWriter",
    "Sampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Storage",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorStorage",
    "Writer",
]
