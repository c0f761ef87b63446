"""Specs: the shape, dtype, device and allowed values of what an environment reads and writes."""

from rlrs.data.tensor_specs._base import TensorSpec
from rlrs.data.tensor_specs._composite import Composite
from rlrs.data.tensor_specs._discrete import (
    Binary,
    Categorical,
    CategoricalBox,
    MultiCategorical,
    MultiOneHot,
    OneHot,
)
from rlrs.data.tensor_specs._intervals import Bounded, ContinuousBox, Unbounded

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "CategoricalBox",
    "Composite",
    "ContinuousBox",
    "MultiCategorical",
    "MultiOneHot",
    "OneHot",
    "TensorSpec",
    "Unbounded",
]
