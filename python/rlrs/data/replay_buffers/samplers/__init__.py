"""Samplers. They only choose rows: the built-in ones in the engine, and your own in Python."""

from rlrs.data.replay_buffers.samplers._base import Sampler
from rlrs.data.replay_buffers.samplers._consuming import ConsumingSampler, QueueSampler
from rlrs.data.replay_buffers.samplers._rows import (
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
)
from rlrs.data.replay_buffers.samplers._selecting import PromptGroupSampler, StalenessAwareSampler
from rlrs.data.replay_buffers.samplers._slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)

__all__ = [
    "ConsumingSampler",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "PromptGroupSampler",
    "QueueSampler",
    "RandomSampler",
    "Sampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "StalenessAwareSampler",
]
