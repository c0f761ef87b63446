"""The spec of entries that are Python objects, such as strings."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, is_tensor_collection
from tensordict.utils import is_non_tensor

from rlrs.data.tensor_specs._base import Device, Shape, TensorSpec, as_size


class NonTensor(TensorSpec):
    """Any Python object, which a TensorDict holds as non-tensor data.

    Args:
        shape: The batch size of the entry. For one object in each environment, it is the environment's.
        device: Where the entry says that it is.
        dtype: Kept, but never checked.
        example_data: What ``rand``, ``zero`` and ``one`` hold.
        batched: Values have an object for each element of ``shape``: the same as ``feature_dims=0``.
        feature_dims: How many of the last dimensions share one object; by default, all of ``shape``.

    >>> NonTensor((), example_data="go left").zero((2,)).tolist()
    ['go left', 'go left']
    """

    example_data: Any = None
    batched, feature_dims = False, 0

    def __init__(
        self,
        shape: Shape = (1,),
        device: Device | None = None,
        dtype: Any = None,
        example_data: Any = None,
        batched: bool | None = None,
        feature_dims: int | None = None,
    ) -> None:
        if batched is not None and feature_dims is not None:
            raise ValueError("NonTensor takes batched or feature_dims, not both.")
        super().__init__(shape, None, device)
        self.device, self.dtype = None if device is None else self.device, dtype
        self.example_data, self.batched = example_data, bool(batched)
        self.feature_dims = (0 if batched else self.ndim) if feature_dims is None else feature_dims

    def _holding(self, data: Any, size: torch.Size) -> Any:
        if len(size) <= self.feature_dims or not size.numel():
            return NonTensorData(data, batch_size=size, device=self.device)
        return NonTensorStack(*[self._holding(data, size[1:]) for _ in range(size[0])])

    def zero(self, shape: Shape | None = None) -> Any:
        """``example_data``, with batch size ``[*shape, *self.shape]``."""
        return self._holding(self.example_data, as_size(shape) + self.shape)

    def rand(self, shape: Shape | None = None) -> Any:
        """The same as ``zero``."""
        return self.zero(shape)

    def one(self, shape: Shape | None = None) -> Any:
        """The same as ``zero``."""
        return self.zero(shape)

    def project(self, val: Any) -> Any:
        return val

    def is_in(self, val: Any) -> bool:
        """Whether ``val`` is anything but a tensor or a TensorDict."""
        return is_non_tensor(val) or not (isinstance(val, torch.Tensor) or is_tensor_collection(val))

    def type_check(self, value: Any, key: Any = None) -> None:
        if not self.is_in(value):
            raise TypeError(f"{key or 'The value'!r} is a {type(value).__name__}, but its spec is NonTensor.")

    def encode(self, val: Any, *, ignore_device: bool = False) -> Any:
        return val if is_non_tensor(val) else self._holding(val, self.shape)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        return val

    def to(self, dest: Any) -> Any:
        return self if isinstance(dest, torch.dtype) else super().to(dest)

    def _describe(self) -> tuple[Any, ...]:
        # An example may be an array, which has no single truth value to compare by.
        return *super()._describe(), repr(self.example_data)

    def _stack_unequal(self, specs: Any, dim: int, key: tuple[str, ...]) -> Any:
        return torch.stack([self] * len(specs), dim)  # type: ignore[list-item]
