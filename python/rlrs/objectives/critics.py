"""Values from critics: of one, of an ensemble, and with their parameters held out of the gradient."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from rlrs import _torch
from rlrs._capture import is_recording
from rlrs.modules import _direct
from rlrs.modules._networks import MLP, Conv3dNet, ConvNet, SquashDims
from rlrs.modules._q_value import ENCODINGS, QValueModule, encoding_of
from rlrs.objectives._networks import frozen
from rlrs.objectives.batches import gather, output, run

__all__ = [
    "action_encoding",
    "evaluate",
    "evaluate_each",
    "evaluate_subset",
    "frozen",
    "share_encoders",
    "split_encoder",
    "split_greedy",
]

# The layers that are known to be a function of each row alone.
_ROW_WISE = {
    *(MLP, ConvNet, Conv3dNet, SquashDims, nn.Sequential, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
}


def evaluate(
    critic: Any,
    key: NestedKey,
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> Tensor:
    """What ``critic`` writes under ``key``, as ``[*batch]`` and not ``[*batch, 1]``. See ``batches.run``."""
    return output(run(critic, batch, given, at_next=at_next), key).squeeze(-1)


def evaluate_each(
    critics: Iterable[Any],
    key: NestedKey,
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> Tensor:
    """``evaluate`` for each of ``critics``: ``[critics, *batch]``."""
    values = [output(run(critic, batch, given, at_next=at_next), key) for critic in critics]
    return torch.stack(values).squeeze(-1)


def evaluate_subset(
    critics: Any,
    subset: Tensor,
    key: NestedKey,
    batch: TensorDictBase,
    given: TensorDictBase | None = None,
    *,
    at_next: bool = False,
) -> Tensor:
    """``evaluate_each`` for an ensemble's members at the indices ``subset``, captured or compiled too."""
    if not (torch.compiler.is_compiling() or is_recording()):
        chosen = [critics[i] for i in subset.tolist()]
    elif getattr(critics, "replicated", False):
        # A graph cannot choose modules by a tensor's value, but it can choose their weights.
        states = [dict([*critic.named_parameters(), *critic.named_buffers()]) for critic in critics]
        subset = subset.to(next(iter(states[0].values()), subset).device)
        chosen = [_WithWeights(critics[0], states, index) for index in subset]
    else:
        return evaluate_each(critics, key, batch, given, at_next=at_next)[subset]
    return evaluate_each(chosen, key, batch, given, at_next=at_next)


class _WithWeights:
    """A network, run with the weights ``states[index]``."""

    def __init__(self, network: Any, states: list[dict[str, Tensor]], index: Tensor) -> None:
        weights = states[0]
        # Selections fuse into one pass that writes one critic's weights. A stack would copy them all.
        for i, state in enumerate(states[1:], 1):
            wanted = index == i
            weights = {name: torch.where(wanted, state[name], held) for name, held in weights.items()}
        self.network, self.weights, self.in_keys = network, weights, network.in_keys
        self.modules, self.out_keys = network.modules, network.out_keys

    def __call__(self, inputs: TensorDictBase) -> TensorDictBase:
        return torch.func.functional_call(self.network, self.weights, (inputs,))


class _Stages:
    """Some stages of a sequence. ``features`` join their inputs, and only the keys ``kept`` are returned."""

    def __init__(self, stages: list[Any], in_keys: Any, features: Any = None, kept: Any = None) -> None:
        self.stages, self.in_keys, self.features, self.kept = stages, in_keys, features or {}, kept

    def modules(self) -> list[Any]:
        return [part for stage in self.stages for part in stage.modules()]

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        for key, value in self.features.items():
            data.set(key, value)
        for stage in self.stages:
            data = _direct.call(stage, data)
        return data if self.kept is None else data.select(*self.kept, strict=False)


def _is_row_wise(layer: Any) -> bool:
    is_known = type(layer) in _ROW_WISE and _torch.is_unhooked(layer)
    return is_known and all(map(_is_row_wise, _torch.children_of(layer).values()))


def split_encoder(critic: Any, varying: Sequence[NestedKey]) -> tuple[Any, Any]:
    """``(encoder, head)``, where ``head(encoder(data))`` values as ``critic(data)`` does.

    The encoder is the first stages of a ``TensorDictSequential`` that touch no key of ``varying`` and are
    made of ``MLP``, ``ConvNet`` and torch's row-wise layers, so one run of it serves any number of actions.
    Dropout, batch normalization, hooks and other classes stay in the head, as does all under the compiler.
    """
    encoder, head = [], _direct.members(critic)
    while len(head) > 1 and _is_row_wise(_direct.wrapped_by(head[0])):
        if any(key in varying for key in (*head[0].in_keys, *head[0].out_keys)):
            break
        encoder.append(head.pop(0))
    # A stage that is no plain TensorDictModule may read entries that it does not declare.
    declared = encoder and all(_direct.wrapped_by(stage) is not None for stage in head)
    kept = [key for stage in head for key in stage.in_keys] if declared else None
    read = [key for key in critic.in_keys if any(key in stage.in_keys for stage in encoder)]
    return _Stages(encoder, read, kept=kept), _Stages(head, critic.in_keys)


def share_encoders(
    critics: Iterable[Any], batch: TensorDictBase, varying: Sequence[NestedKey]
) -> tuple[list[Any], list[Any]]:
    """Run each critic's encoder on the states of ``batch``. Return two lists of critics that start from that.

    Each serves for one call on ``batch``. The first list trains the encoders. The second is for use under
    ``frozen``. ``varying`` are the inputs that differ between the two calls. See ``split_encoder``.
    """
    trained, fixed = [], []
    for critic in critics:
        encoder, head = split_encoder(critic, [key for key in critic.in_keys if key in varying])
        states, absent = gather(encoder.in_keys, batch, None, False)
        if not encoder.stages or absent or states.requires_grad:
            trained.append(critic)
            fixed.append(critic)
            continue
        encoded = _Stages(encoder.stages, None)(states)
        features = {key: encoded.get(key) for stage in encoder.stages for key in stage.out_keys}
        # Copies, because a head may work in place.
        constants = {key: value.detach().clone() for key, value in features.items()}
        trained.append(_Stages(head.stages, head.in_keys, features))
        fixed.append(_Stages(head.stages, head.in_keys, constants))
    return trained, fixed


def split_greedy(network: Any) -> tuple[Any, QValueModule | None]:
    """The part of a Q network that writes the action values, and the rest if it only picks the largest."""
    *body, choice = _direct.members(network)
    only_picks = type(choice) is QValueModule and choice.action_mask_key is None
    if len(body) == 1 and only_picks and _torch.is_unhooked(choice):
        return body[0], choice
    return network, None


def action_encoding(given: Any, network: Any) -> str:
    """The encoding that ``chosen_value`` takes: of the name or spec ``given``, or else of a Q network."""
    if given is not None:
        candidates = [given]
    else:
        modules = network.modules() if isinstance(network, nn.Module) else ()
        candidates = [getattr(module, name, None) for module in modules for name in ("action_space", "spec")]
    for space in candidates:
        if hasattr(space, "keys"):
            leaves = [(key if isinstance(key, str) else key[-1], key) for key in space.keys(True, True)]
            space = next((space[key] for name, key in leaves if name == "action"), None)
        if encoding := encoding_of(space):
            return encoding
    raise ValueError(
        f"Cannot tell how actions are encoded from action_space={given!r} and the value network. "
        f"Pass a discrete spec or one of {sorted(filter(None, ENCODINGS.values()))} as action_space."
    )
