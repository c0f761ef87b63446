"""Values as the bytes that Ray carries.

torch pickles a tensor by saving its whole storage to an archive, which is slow, and for a slice too much.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from ray import cloudpickle
from tensordict import TensorDict, is_tensor_collection

from rlrs import _tensordict


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _same(value: Any) -> Any:
    return value


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is TensorDict and not any(value.names):
            return _tensordict.make, (dict(value.items()), tuple(value.batch_size), None)
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            if not value.numel():
                return torch.empty(value.shape, dtype=value.dtype).__reduce_ex__(5)
            plain = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
            return _tensor, (pickle.PickleBuffer(data.data), value.dtype, tuple(value.shape))
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return _same, (value.detach().cpu(),)
        # Its label would outlive the move of its tensors.
        if is_tensor_collection(type(value)) and value.device is not None and value.device.type != "cpu":
            return _same, (value.to("cpu", non_blocking=False),)
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    """``value``, whose tensors will arrive in host memory, and the dense ones without gradients."""
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    return pickle.loads(data)
