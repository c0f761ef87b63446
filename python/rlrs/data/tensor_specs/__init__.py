"""Specs: the shape, dtype, device and allowed values of what an environment reads and writes."""

from rlrs.data.tensor_specs._base import DEVICE_TYPING, TensorSpec
from rlrs.data.tensor_specs._choices import CategoricalBox
from rlrs.data.tensor_specs._composite import Composite
from rlrs.data.tensor_specs._discrete import (
    Binary,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    OneHot,
)
from rlrs.data.tensor_specs._intervals import (
    Bounded,
    ContinuousBox,
    Unbounded,
    UnboundedContinuous,
    UnboundedDiscrete,
)
from rlrs.data.tensor_specs._non_tensor import NonTensor

__all__ = [
    "DEVICE_TYPING",
    "Binary",
    "Bounded",
    "Categorical",
    "CategoricalBox",
    "Composite",
    "ContinuousBox",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "TensorSpec",
    "Unbounded",
    "UnboundedContinuous",
    "UnboundedDiscrete",
]
