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

# A layer's ``_parameters``, a name in it, and the parameter that was there.
_Place = tuple[dict[str, Any], str, Tensor]


def _places(module: Any) -> list[_Place]:
    layers = [module]
    for layer in layers:
        layers += [child for child in dict.fromkeys(layer._modules.values()) if child not in layers]
    return [
        (layer._parameters, name, value)
        for layer in layers
        for name, value in layer._parameters.items()
        if value is not None
    ]


def _call_with(
    module: nn.Module, places: list[_Place], stand_ins: list[Tensor], inputs: list[Tensor]
) -> Tensor:
    """The module, run on stand-ins, so that its parameters and their hooks meet a gradient only once."""
    before = [kept[name] for kept, name, _ in places]
    try:
        for (kept, name, _), stand_in in zip(places, stand_ins, strict=True):
            kept[name] = stand_in
        return module(*inputs)
    finally:
        for (kept, name, _), value in zip(places, before, strict=True):
            kept[name] = value


class _Trunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: SharedGraph, *parameters: Tensor) -> Tensor:
        ctx.parts = shared.module, shared.places, shared.stand_ins, shared.handed
        return shared.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        module, places, stand_ins, handed = ctx.parts
        output, *inputs = handed
        handed.clear()
        if again := torch.is_grad_enabled():
            # A gradient that will itself be differentiated has to lead to the parameters.
            pairs = zip(places, stand_ins, strict=True)
            stand_ins = [real.view_as(real) if each.requires_grad else each for (*_, real), each in pairs]
            output = _call_with(module, places, stand_ins, inputs)
        trained = [each for each in stand_ins if each.requires_grad]
        return None, *torch.autograd.grad(output, trained, gradient, retain_graph=True, create_graph=again)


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
        self.module, self.inputs, self.places = module, inputs, _places(module)
        parameters = [parameter for _, _, parameter in self.places]
        self.stand_ins = [each.detach().requires_grad_(each.requires_grad) for each in parameters]
        self.output = _call_with(module, self.places, self.stand_ins, inputs)
        # The output and the inputs, on their way from a ``_Use`` to ``_Trunk`` during a ``backward``.
        self.handed: list[Tensor] = []
        self._joined = _Trunk.apply(self, *[each for each in parameters if each.requires_grad])

    def is_current(self) -> bool:
        """Whether a gradient is still wanted for the same parameters."""
        return all(
            kept[name] is parameter and parameter.requires_grad == stand_in.requires_grad
            for (kept, name, parameter), stand_in in zip(self.places, self.stand_ins, strict=True)
        )

    def use(self) -> Tensor:
        """The output, for one more term."""
        return _Use.apply(self, self._joined)
