"""Replay and collection on the machines of a Ray cluster."""

from rlrs.integrations._extras import require as _require

_require("ray", "ray")

from rlrs.integrations.ray._buffer import RayReplayBuffer  # noqa: E402
from rlrs.integrations.ray._cluster import LostNodeWarning  # noqa: E402
from rlrs.integrations.ray._collector import RayCollector  # noqa: E402

__all__ = ["LostNodeWarning", "RayCollector", "RayReplayBuffer"]
