"""Offline data sets as replay buffers, from files that are on this machine."""

from rlrs.data.datasets._base import BaseDatasetExperienceReplay
from rlrs.data.datasets._d4rl import D4RLExperienceReplay
from rlrs.data.datasets._minari import MinariExperienceReplay

__all__ = ["BaseDatasetExperienceReplay", "D4RLExperienceReplay", "MinariExperienceReplay"]
