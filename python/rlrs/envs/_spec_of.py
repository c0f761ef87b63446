"""Specs from an example."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from rlrs._arguments import require_defaults
from rlrs.data.tensor_specs import Composite, NonTensor, Unbounded
from rlrs.envs._frames import is_group


def make_composite_from_td(
    data: TensorDictBase, *, unsqueeze_null_shapes: bool = True, dynamic_shape: bool = False
) -> Composite:
    """An unbounded spec for each entry of ``data``. With ``unsqueeze_null_shapes``, a scalar's is ``[1]``."""
    require_defaults("make_composite_from_td", dynamic_shape=(dynamic_shape, False))

    def spec(value: Any) -> Any:
        if is_group(value):
            return make_composite_from_td(value, unsqueeze_null_shapes=unsqueeze_null_shapes)
        if is_non_tensor(value):
            example = (value[(0,) * value.ndim] if value.ndim else value).data
            features = value.ndim - data.ndim
            return NonTensor(value.shape, value.device, example_data=example, feature_dims=features)
        return Unbounded(value.shape or (1,) * unsqueeze_null_shapes, value.device, value.dtype)

    return Composite({key: spec(value) for key, value in data.items()}, shape=data.shape)
