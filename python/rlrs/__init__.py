"""Shared replay, value estimators, losses and collectors for reinforcement learning in PyTorch."""

from rlrs._core import __version__

__all__ = ["__version__"]
