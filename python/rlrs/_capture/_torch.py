"""The private members of torch that capturing needs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["StorageWeakRef", "TorchDispatchMode", "decomposition_table"]

#: While it is entered, operations skip autograd and leave version counters alone.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
#: How many of torch's objects refer to a tensor, and to the storage that has a key.
tensor_holders, storage_holders = getattr(Tensor, "_use_count"), torch._C._storage_Use_Count  # noqa: B009
#: Whether a tensor is one of ``torch.func``'s wrappers.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
_transforms, _autocast = torch._C._are_functorch_transforms_active, torch._C._is_any_autocast_enabled
_tracing, _saved_hooks = torch._C._get_tracing_state, torch._C._autograd._top_saved_tensors_default_hooks


def is_observed() -> bool:
    """Whether something else is watching or changing this thread's operations, and so must see them run."""
    return bool(
        _dispatch_modes()
        or _function_modes()
        or _transforms()
        or _autocast()
        or _tracing()
        or _saved_hooks(False)
        or torch.autograd.forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


def storage_key(tensor: Tensor) -> int:
    """The same for all views of one storage, and no other's while a ``StorageWeakRef`` to it lives."""
    return tensor.untyped_storage()._cdata


def generator_key(generator: Any) -> int:
    return generator._cdata


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_spent(tensor: Tensor) -> bool:
    """Whether a ``backward`` has freed some of the graph behind ``tensor``, so that it can have no other."""
    nodes, seen = [tensor.grad_fn], set()
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        try:
            for name in dir(node):
                if name.startswith("_saved_"):
                    getattr(node, name)
        except RuntimeError:
            return True
    return False


class Operator(NamedTuple):
    """What an operator's schema and tags say."""

    #: Without its namespace and overload.
    name: str
    namespace: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    #: Those of the written arguments that only receive a result.
    outs: tuple[str, ...]
    is_composite: bool
    is_random: bool


@functools.cache
def operator(func: Any) -> Operator:
    schema = func._schema
    namespace, _, name = schema.name.partition("::")
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in name and "backward" not in name and not written:
        written = ["running_mean", "running_var"]  # These schemas do not say so.
    implicit = torch._C.DispatchKey.CompositeImplicitAutograd
    return Operator(
        name,
        namespace,
        tuple(each.name for each in schema.arguments),
        tuple(written),
        tuple(each.name for each in schema.arguments if each.is_out),
        func.has_kernel_for_dispatch_key(implicit)
        and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU),
        torch.Tag.nondeterministic_seeded in func.tags,
    )


def written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors that a call changes."""
    schema = operator(func)
    if schema.written:
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        for name in schema.written if given.get("training", True) else ():
            value = given.get(name)
            yield from value if type(value) is list else () if value is None else (value,)
