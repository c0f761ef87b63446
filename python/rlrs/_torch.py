"""The private members of torch that rlrs uses, each with the public way behind it.

Each is looked up once, at import. Where torch has no public way to ask something, the answer is the one that
is always safe. Capturing has none, so with anything in ``MISSING`` it runs functions eagerly.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# tensordict cannot be imported without these either.
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]

#: The members that this torch lacks.
MISSING: list[str] = []


def _member(path: str, otherwise: Any = None, of: Any = torch) -> Any:
    try:
        return attrgetter(path)(of)
    except AttributeError:
        MISSING.append(path)
        return otherwise


def _has(of: Any, *paths: str) -> bool:
    return all(_member(path, MISSING, of) is not MISSING for path in paths)


# Tensors.


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _lerp_each(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    for target, end in zip(targets, ends, strict=True):
        target.lerp_(end, weight)


foreach_copy_, foreach_lerp_ = _member("_foreach_copy_", _copy_each), _member("_foreach_lerp_", _lerp_each)
#: ``torch.all`` as a check: a recording keeps it, and each replay makes it.
is_all_true = _member("_is_all_true", torch.all)
_has_versions, _never_the_same = _has(Tensor, "_version"), itertools.count()


def version(tensor: Tensor) -> int:
    """A number that changes when ``tensor`` is written."""
    if not _has_versions:
        return next(_never_the_same)
    return 0 if tensor.is_inference() else tensor._version


def untyped(holder: Any) -> Any:
    """A ``TypedStorage``'s memory, which its public methods give with a warning; anything else as it is."""
    return getattr(holder, "_untyped_storage", holder)


def assume_constant_result(function: Any) -> Any:
    """``torch.compiler.assume_constant_result``, without the cost of importing the compiler."""
    if MISSING:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True
    return function


#: Calls a function once this process uses CUDA, which may be never.
when_cuda_starts = _member("cuda._lazy_call", lambda function: function())


# Modules.

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
_knows_modules = _has(nn.Module(), *HOOKS, *MEMBERS, "_compiled_call_impl")
_global_hooks = [_member(f"nn.modules.module._global{name}", {None: None}) for name in HOOKS]
_NO_HOOKS: Any = {name: {} for name in HOOKS}.items()


def _own(listing: Callable[..., Any]) -> dict[str, Any]:
    return {name: value for name, value in listing(remove_duplicate=False) if name and "." not in name}


def parameters_of(module: nn.Module) -> Mapping[str, Any]:
    """A module's own parameters by name, to be read only. One that is None may be left out."""
    return module._parameters if _knows_modules else _own(module.named_parameters)


def put_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    """Let any tensor, such as a detached one, stand for a parameter that the module has."""
    if _knows_modules:
        module._parameters[name] = value  # type: ignore[assignment]
    elif isinstance(value, nn.Parameter) or not value.requires_grad:
        setattr(module, name, value if isinstance(value, nn.Parameter) else nn.Parameter(value, False))
    else:
        raise RuntimeError(f"With this version of torch, a computed tensor cannot stand for {name!r}.")


def buffers_of(module: nn.Module) -> Mapping[str, Any]:
    return module._buffers if _knows_modules else _own(module.named_buffers)


def children_of(module: nn.Module) -> Mapping[str, Any]:
    return module._modules if _knows_modules else _own(module.named_modules)


def forward_hooks(module: nn.Module) -> list[Any]:
    """What a call of ``module`` runs beside or in place of ``forward``. None stands for anything at all."""
    if not _knows_modules:
        return [None]
    tables = (*_global_hooks[:2], module._forward_pre_hooks, module._forward_hooks)
    compiled = [] if module._compiled_call_impl is None else [module._compiled_call_impl]
    return [hook for table in tables for hook in table.values()] + compiled


def has_global_hooks() -> bool:
    """Whether a hook, forward or backward, may be registered for all modules."""
    return any(_global_hooks)


def is_unhooked(module: Any) -> bool:
    """Whether calling ``module`` only runs the ``forward`` of its class, global hooks aside."""
    state = module.__dict__
    is_own = "forward" not in state and "_compiled_call_impl" not in state
    return _knows_modules and is_own and state.items() >= _NO_HOOKS


def event_writer(summary_writer: Any) -> Any:
    """The writer of a ``SummaryWriter``'s file, opened again if it has been closed."""
    return getattr(summary_writer, "_get_file_writer", lambda: summary_writer.file_writer)()


# What else takes part in this thread's operations.


def _ask(name: str) -> Callable[..., Any]:
    return _member(f"_C.{name}", lambda *_: True)


has_dispatch_mode, _function_modes = _ask("_len_torch_dispatch_stack"), _ask("_len_torch_function_stack")
_function_mode_is_on, _tracing = _ask("_is_torch_function_mode_enabled"), _ask("_get_tracing_state")
_autocast, _saved_hooks = _ask("_is_any_autocast_enabled"), _ask("_autograd._top_saved_tensors_default_hooks")
#: In a kernel for autograd, calls made under it reach the back end. Use it only if not ``is_transforming()``.
skip_autograd = _member("_C._AutoDispatchBelowAutograd")
_transforms = _ask("_are_functorch_transforms_active")
if skip_autograd is None or not _has(forward_ad, "_current_level"):
    _transforms = lambda: True  # noqa: E731


def is_transforming() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation may be at work."""
    return _transforms() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer may have to see an operator called."""
    return bool(
        has_dispatch_mode()
        or _function_mode_is_on()
        or _transforms()
        or forward_ad._current_level >= 0
        or _tracing()
    )


def is_observed() -> bool:
    """Whether something may be watching or changing operations, and so must see them run."""
    return bool(
        MISSING
        or has_dispatch_mode()
        or _function_modes()
        or _transforms()
        or _autocast()
        or _tracing()
        or _saved_hooks(False)
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


# The rest is for capturing alone, and is not used if anything is missing.

TorchDispatchMode: Any = _member("utils._python_dispatch.TorchDispatchMode", object)
decomposition_table = _member("_decomp.decomposition_table")
#: The files and folders of the dispatcher's own Python.
DISPATCHER_FILES = (
    os.path.dirname(_member("_library.__file__", "?/")) + os.sep,
    _member("utils._python_dispatch.__file__", "?"),
)
#: While it is entered, operations skip autograd and leave version counters alone.
below_autograd = _member("_C._AutoDispatchBelowADInplaceOrView")
#: How many of torch's objects refer to a tensor, and to the storage that has a key.
tensor_holders, storage_holders = _member("Tensor._use_count"), _member("_C._storage_Use_Count")
#: Whether a tensor is one of ``torch.func``'s wrappers.
is_transformed = _member("_C._functorch.is_functorch_wrapped_tensor")
#: The operators behind an assertion, ``is_all_true`` and ``Tensor.item``.
ASSERT, ALL_TRUE, ITEM = (
    _member(f"ops.aten.{name}.default") for name in ("_assert_async", "_is_all_true", "_local_scalar_dense")
)
foreach_add_, fused_adam_, fused_adamw_ = map(_member, ("_foreach_add_", "_fused_adam_", "_fused_adamw_"))
#: Stops a device's allocator from serving a graph, by their numbers. A torch without CUDA lacks it.
leave_graph_pool: Any = getattr(_member("_C"), "_cuda_endAllocateToPool", None)
#: The same for all handles of one generator; an operator's schema.
generator_key, schema_of = attrgetter("_cdata"), attrgetter("_schema")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_has(Tensor, *TENSOR_HOOKS)
_has(torch, "UntypedStorage._cdata", "Generator._cdata", "_C.DispatchKey", "ops.aten.add.Tensor._schema")


def state_initializer(optimizer_class: Any) -> Any:
    """The method with which one of torch's optimizers makes its state."""
    return getattr(optimizer_class, "_init_group", None)


def storage_key(tensor: Tensor) -> int:
    """The same for all views of one storage, and no other's while a ``StorageWeakRef`` to it lives."""
    return tensor.untyped_storage()._cdata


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


def assert_in_graph(condition: Tensor, message: str) -> None:
    """A check of a value that ``torch.export`` keeps."""
    torch.ops.aten._assert_async.msg(condition, message)


def is_composite(func: Any) -> bool:
    """Whether an operator's only kernel is one that calls other operators."""
    has, keys = func.has_kernel_for_dispatch_key, torch._C.DispatchKey
    return has(keys.CompositeImplicitAutograd) and not has(keys.CPU)
