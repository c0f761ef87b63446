"""One run of a trunk for several terms, each of which can still have a ``backward`` of its own.

Were the terms to hang on the trunk's graph, the first ``backward`` would free it under the others. So that
graph stays out of the engine's sight::

    parameters ─ _Trunk ─┬─ _Use ─ the actor's head
                         └─ _Use ─ the critic's head

``_Trunk`` gets the sum of the gradients of one ``backward``, and takes it through the hidden graph. Only the
``_Use`` nodes hold that graph, so it is freed with the last of them, as separate graphs would be.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def _parameters(module: Any) -> dict[int, Tensor]:
    found = {id(value): value for value in module._parameters.values() if value is not None}
    for layer in module._modules.values():
        found |= _parameters(layer)
    return found


def _twin(module: Any, stand_ins: dict[int, Tensor]) -> Any:
    """``module`` with each parameter's stand-in. The parameters and their hooks then meet a gradient once."""
    twin = object.__new__(type(module))
    twin.__dict__.update(
        module.__dict__,
        _parameters={name: stand_ins.get(id(value)) for name, value in module._parameters.items()},
        _modules={name: _twin(layer, stand_ins) for name, layer in module._modules.items()},
    )
    return twin


class _Trunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: SharedGraph, *parameters: Tensor) -> Tensor:
        ctx.parts = shared.twin, parameters, shared.trained, shared.handed
        return shared.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        twin, parameters, trained, handed = ctx.parts
        output, *inputs = handed
        handed.clear()
        if again := torch.is_grad_enabled():
            # A gradient that will itself be differentiated has to lead to the parameters.
            views = {id(each): real.view_as(real) for each, real in zip(trained, parameters, strict=True)}
            output, trained = _twin(twin, _parameters(twin) | views)(*inputs), list(views.values())
        if not output.requires_grad:  # Its only trained parameters are ones that it does not use.
            return None, *[None] * len(trained)
        found = torch.autograd.grad(
            output, trained, gradient, retain_graph=True, create_graph=again, allow_unused=True
        )
        return None, *found


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: SharedGraph, joined: Tensor) -> Tensor:
        ctx.save_for_backward(shared.output, *shared.inputs)
        ctx.handed = shared.handed
        return joined.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.handed[:] = ctx.saved_tensors
        return None, gradient


def can_share(inputs: list[Tensor]) -> bool:
    """Whether ordinary reverse-mode gradients are being recorded, and none is wanted for ``inputs``."""
    return (
        torch.is_grad_enabled()
        and not any(tensor.requires_grad or tensor.is_inference() for tensor in inputs)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


class SharedGraph:
    """``output = module(*inputs)``, for a module that is a function of its inputs and parameters alone."""

    def __init__(self, module: nn.Module, inputs: list[Tensor]) -> None:
        parameters = _parameters(module)
        stand_ins = {
            key: each.detach().requires_grad_(each.requires_grad) for key, each in parameters.items()
        }
        self.twin, self.inputs = _twin(module, stand_ins), inputs
        self.output = self.twin(*inputs)
        # The stand-ins of the parameters that take a gradient.
        self.trained = [each for each in stand_ins.values() if each.requires_grad]
        # The output and the inputs, on their way from a ``_Use`` to ``_Trunk`` during a ``backward``.
        self.handed: list[Tensor] = []
        self._module, self._wanted = module, [(key, each.requires_grad) for key, each in parameters.items()]
        self._joined = _Trunk.apply(self, *[each for each in parameters.values() if each.requires_grad])

    def is_current(self) -> bool:
        """Whether a gradient is still wanted for the same parameters."""
        return self._wanted == [(key, each.requires_grad) for key, each in _parameters(self._module).items()]

    def use(self) -> Tensor:
        """The output, for one more term."""
        return _Use.apply(self, self._joined)
