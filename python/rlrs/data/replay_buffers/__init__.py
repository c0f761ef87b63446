"""Replay buffers, with their storages, samplers and writers."""

from rlrs.data.replay_buffers import her, samplers, storages, writers
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._device.storage import DeviceStorage
from rlrs.data.replay_buffers._engine import DamagedTableError, NothingToSampleError
from rlrs.data.replay_buffers._ensemble import ReplayBufferEnsemble
from rlrs.data.replay_buffers._ensemble_parts import SamplerEnsemble, StorageEnsemble, WriterEnsemble
from rlrs.data.replay_buffers._limits import RateLimiter
from rlrs.data.replay_buffers._presets import (
    PrioritizedReplayBuffer,
    RateLimitedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rlrs.data.replay_buffers._updates import ConditionalUpdateResult
from rlrs.data.replay_buffers.her import *  # noqa: F403
from rlrs.data.replay_buffers.offline_to_online import OfflineToOnlineReplayBuffer, prefill_replay_buffer
from rlrs.data.replay_buffers.samplers import *  # noqa: F403
from rlrs.data.replay_buffers.storages import *  # noqa: F403
from rlrs.data.replay_buffers.writers import *  # noqa: F403

__all__ = ["DamagedTableError", "NothingToSampleError", "RateLimiter", "ReplayBuffer"]
__all__ += ["PrioritizedReplayBuffer", "RateLimitedReplayBuffer"]
__all__ += ["TensorDictPrioritizedReplayBuffer", "TensorDictReplayBuffer"]
__all__ += ["ReplayBufferEnsemble", "SamplerEnsemble", "StorageEnsemble", "WriterEnsemble"]
__all__ += ["OfflineToOnlineReplayBuffer", "prefill_replay_buffer"]
__all__ += her.__all__
__all__ += ["ConditionalUpdateResult", "DeviceStorage"]
__all__ += samplers.__all__
__all__ += storages.__all__
__all__ += writers.__all__
