"""Transforms of environments and of stored data."""

from rlrs.envs._transform import Compose, ObservationTransform, Transform
from rlrs.envs.common import TransformedEnv
from rlrs.envs.transforms import _recurrent
from rlrs.envs.transforms._actions import ActionMask, FrameSkipTransform
from rlrs.envs.transforms._episodes import (
    EndOfLifeTransform,
    InitTracker,
    NoopResetEnv,
    RewardSum,
    StepCounter,
)
from rlrs.envs.transforms._images import CatFrames, GrayScale, Resize, ToTensorImage
from rlrs.envs.transforms._keys import CatTensors, ExcludeTransform, RenameTransform
from rlrs.envs.transforms._normalization import ObservationNorm, VecNorm
from rlrs.envs.transforms._recurrent import *  # noqa: F403
from rlrs.envs.transforms._values import (
    ClipTransform,
    DoubleToFloat,
    DTypeCastTransform,
    FlattenObservation,
    RewardClipping,
    RewardScaling,
    SignTransform,
    UnsqueezeTransform,
)

__all__ = [
    "ActionMask",
    "CatFrames",
    "CatTensors",
    "ClipTransform",
    "Compose",
    "DTypeCastTransform",
    "DoubleToFloat",
    "EndOfLifeTransform",
    "ExcludeTransform",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "NoopResetEnv",
    "ObservationNorm",
    "ObservationTransform",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SignTransform",
    "StepCounter",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
]
__all__ += _recurrent.__all__
