"""Where a collector's policy and batches are, in this process and in others."""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs.data.replay_buffers._clocks import pass_on
from rlrs.envs._frames import moved
from rlrs.envs._policies import device_of


def first_given(*devices: Any) -> Any:
    return next((device for device in devices if device is not None), None)


def first_device(*devices: Any) -> torch.device | None:
    """The first device that is given, as a tensor that this thread makes on it reports it."""
    device = first_given(*devices)
    return None if device is None else torch.empty(0, device=device).device


def as_current(device: torch.device | None) -> Any:
    """A context in which ``device``, if it is a GPU, is what "cuda" means."""
    is_gpu = device is not None and device.type == "cuda"
    return torch.cuda.device(device) if is_gpu else contextlib.nullcontext()


def stored_on(batch: TensorDictBase, device: torch.device | None) -> TensorDictBase:
    if device is None or batch.device == device:
        return batch
    return pass_on(batch, lambda batch: moved(batch, device), is_move=True)


def _arrived(tensor: Tensor, device: Any, requires_grad: bool) -> Tensor:
    return tensor.to(device).requires_grad_(requires_grad)


class _Relocator(cloudpickle.Pickler):
    target: Any

    def reducer_override(self, obj: Any) -> Any:
        # A parameter is pickled as the plain tensor that it holds.
        if type(obj) is Tensor and not obj.is_cpu:
            return _arrived, (obj.detach().cpu(), self.target, obj.requires_grad)
        if type(obj) is torch.device and obj.type != "cpu":
            return first_device, (self.target,)
        return super().reducer_override(obj)


class _Relocated:
    def __init__(self, value: Any, device: torch.device) -> None:
        file = io.BytesIO()
        pickler = _Relocator(file)
        pickler.target = str(device)
        pickler.dump(value)
        self._data = file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def bound_for(policy: Any, device: Any) -> Any:
    """What to pickle in place of a policy that will run on ``device``.

    All that it has on an accelerator, such as its specs' bounds, travels in host memory and arrives on
    ``device``. So the receiver never touches the sender's GPU, which it may not have.
    """
    if policy is None or device is None or device_of(policy) == torch.device(device):
        return policy
    return _Relocated(policy, torch.device(device))
