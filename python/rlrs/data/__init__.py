"""Replay buffers and specs."""

from rlrs.data import postprocs, replay_buffers, tensor_specs
from rlrs.data.postprocs import *  # noqa: F403
from rlrs.data.replay_buffers import *  # noqa: F403
from rlrs.data.replay_buffers.her import *  # noqa: F403
from rlrs.data.replay_buffers.samplers import *  # noqa: F403
from rlrs.data.replay_buffers.storages import *  # noqa: F403
from rlrs.data.replay_buffers.writers import *  # noqa: F403
from rlrs.data.tensor_specs import *  # noqa: F403

__all__ = [*postprocs.__all__, *replay_buffers.__all__, *tensor_specs.__all__]
