"""Checkpoints: functions of a backend and of a handle's own state."""

from rlrs.data.replay_buffers._checkpoints._buffers import Handle, dumps, load_state_dict, loads, state_dict

__all__ = ["Handle", "dumps", "load_state_dict", "loads", "state_dict"]
