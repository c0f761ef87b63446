"""Moving all the tensors of a batch between the host and a device in one copy.

Their bytes are joined on one side and parted on the other, so what arrives are ordinary tensors, each with
memory of its own. On CUDA the host's end is fresh pinned memory, which torch hands out again only when the
copy has finished.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from rlrs import _tensordict, _torch

CPU = torch.device("cpu")
#: More bytes than this go tensor by tensor, since torch never gives pinned memory back.
MOST_JOINED = 1 << 28
Pair = tuple[Tensor, Tensor]


def is_batch(value: Any) -> bool:
    return isinstance(value, TensorDictBase) or is_tensorclass(value)


def mapped(change: Callable[[Tensor], Tensor], value: Any, device: torch.device) -> Any:
    """``value`` with ``change`` of each tensor, and its TensorDicts labelled with ``device``."""
    kind = type(value)
    if isinstance(value, Tensor):
        return change(value)
    if kind is TensorDict:
        entries = {key: mapped(change, each, device) for key, each in _tensordict.entries(value).items()}
        return _tensordict.make(
            entries, _tensordict.batch_size_of(value), device, _tensordict.names_of(value)
        )
    if kind is dict:
        return {key: mapped(change, each, device) for key, each in value.items()}
    if kind is list or kind is tuple:
        return kind([mapped(change, each, device) for each in value])
    if is_batch(value):
        return value.apply(change, device=device, filter_empty=False)
    if isinstance(value, (dict, tuple)) and kind is not torch.Size:
        is_part = lambda each: each is not value  # noqa: E731
        part = lambda each: mapped(change, each, device) if is_part(each) else each  # noqa: E731
        return _torch.tree_map(part, value, is_leaf=is_part)
    return value


def _bytes(tensor: Tensor) -> Tensor:
    # With one element any stride counts as contiguous, but not for a view as bytes.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat if flat.dtype is torch.uint8 else flat.view(torch.uint8)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is Tensor and is_dense and not tensor.is_meta


def carry(pairs: list[Pair]) -> None:
    """Copies each pair's first tensor into its second, which is contiguous and of the same shape and dtype.

    All go the same way. The host waits only for what comes to it.
    """
    sizes = [source.nbytes for source, _ in pairs]
    origin, destination, total = pairs[0][0].device, pairs[0][1].device, sum(sizes)
    if total > MOST_JOINED or not total:
        for source, target in pairs:
            target.copy_(source)
        return
    sources = [_bytes(each.resolve_conj().resolve_neg().contiguous()) for each, _ in pairs]
    targets, is_pinned = [_bytes(each) for _, each in pairs], "cuda" in (origin.type, destination.type)
    on_host = torch.empty(total, dtype=torch.uint8, device=CPU, pin_memory=is_pinned)
    if destination == CPU:
        joined = on_host.copy_(torch.cat(sources) if len(pairs) > 1 else sources[0])
    else:
        joined = on_host.new_empty(total, device=destination) if len(pairs) > 1 else targets.pop()
        # Metal does not keep the source of a copy alive.
        joined.copy_(torch.cat(sources, out=on_host), non_blocking=destination.type != "mps")
    if targets:
        _torch.foreach_copy_(targets, joined.split_with_sizes(sizes))


def _moved(value: Any, device: torch.device, detach: bool) -> Any:
    made: dict[int, Pair] = {}
    routes: dict[torch.device, list[Pair]] = {}

    def move(tensor: Tensor) -> Tensor:
        if (origin := tensor.device) == device or (detach and tensor.is_meta):
            return tensor
        if id(tensor) in made:
            return made[id(tensor)][1]
        source = tensor.detach() if detach and tensor.requires_grad else tensor
        if source.requires_grad or CPU not in (origin, device) or not _is_plain(source):
            target = source.to(device)
        else:
            target = torch.empty(source.shape, dtype=source.dtype, device=device)
            routes.setdefault(origin, []).append((source, target))
        made[id(tensor)] = tensor, target
        return target

    moved = mapped(move, value, device)
    for pairs in routes.values():
        carry(pairs)
    return value if detach and not made else moved


def to_device(value: Any, device: torch.device | str | int) -> Any:
    """``value`` with its tensors on ``device``. The host does not wait, and may change its own at once."""
    if not isinstance(device, torch.device) or device.index is None:
        device = torch.empty(0, device=device).device
    return _moved(value, device, False)


def to_host(value: Any) -> Any:
    """``value`` with the tensors that are on a device copied to the host, whole, and without their graphs."""
    return _moved(value, CPU, True)


def beside(constant: Any, data: Tensor) -> Any:
    """``constant``, a tensor or a number, for use with ``data``. The host does not wait for its upload.

    Even one number has to move: on a GPU, ``clamp`` and ``addcmul`` refuse a tensor on the CPU.
    """
    if (
        not isinstance(constant, Tensor)
        or (constant.is_cpu and data.is_cpu)
        or constant.device == data.device
    ):
        return constant
    # The constant itself may be pinned, and change before the GPU reads it.
    return (
        constant.clone().to(data.device, non_blocking=True) if constant.is_cpu else constant.to(data.device)
    )


def wait_for_gpus() -> None:
    """Waits for every stream of the GPUs that this process uses."""
    count = torch.cuda.device_count()
    for index in range(count):
        if count == 1 or torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)
