"""Networks for a group of agents, and mixers of their values."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlrs._arguments import positive
from rlrs.modules._multiagent_layers import Affine, apply_stacked, reset, reset_stacked, stacked
from rlrs.modules._networks import MLP, ConvNet, Device, Factory

__all__ = ["MultiAgentConvNet", "MultiAgentMLP", "QMixer", "VDNMixer"]

_MOST_AGENTS = 2**16


def _choice(owner: object, name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{type(owner).__name__} needs {name}=True or {name}=False, but got {value!r}.")
    return bool(value)


def _rename_torchrl_keys(network: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """TorchRL stores the same tensors under "params", beside the batch size and device of their holder."""
    theirs = f"{prefix}params."
    for key in [key for key in state if key.startswith(theirs)]:
        value = state.pop(key)
        if not key.endswith((".__batch_size", ".__device")):
            state[f"{prefix}net.{key.removeprefix(theirs)}"] = value


class _MultiAgentNet(nn.Module):
    """``net`` is the one network that agents share; or else its layers, with weights for each agent."""

    agent_dim: ClassVar[int]

    def __init__(
        self,
        build: Callable[..., nn.Sequential],
        inputs: int | None,
        n_agents: int,
        centralized: bool | None,
        share_params: bool | None,
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__()
        self.n_agents = positive("n_agents", n_agents, _MOST_AGENTS)
        self.centralized = _choice(self, "centralized", kwargs.pop("centralised", centralized))
        self.share_params = _choice(self, "share_params", share_params)
        if self.centralized and inputs is not None:
            inputs = inputs * self.n_agents
        networks = [build(inputs, **kwargs) for _ in range(1 if self.share_params else self.n_agents)]
        self.net = networks[0]
        if not self.share_params:
            self.net = nn.Sequential(*map(stacked, zip(*networks, strict=True)))
        self.register_load_state_dict_pre_hook(_rename_torchrl_keys)

    def forward(self, *inputs: Tensor) -> Tensor:
        x, dim = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1), self.agent_dim
        if x.ndim < -dim or x.shape[dim] != self.n_agents:
            raise ValueError(
                f"{type(self).__name__} expects its {self.n_agents} agents along dimension {dim}, "
                f"but got shape {list(x.shape)}."
            )
        batch = x.shape[:dim]
        if self.centralized:
            x = x.flatten(dim, dim + 1).unsqueeze(dim)
        if self.share_params:
            # As plain rows, which is what a batch normalization expects.
            x = self.net(x.flatten(0, dim)).unflatten(0, x.shape[: dim + 1])
            return x.expand(*batch, self.n_agents, *x.shape[len(batch) + 1 :])
        x = x.reshape(batch.numel(), *x.shape[dim:])
        for layer in self.net:
            x = apply_stacked(layer, x, self.n_agents)
        return x.reshape(*batch, *x.shape[1:])

    @property
    def params(self) -> TensorDictParams:
        """The parameters and buffers themselves. Unless they are shared, agents are the batch dimension."""
        params = TensorDict.from_module(self.net)
        params.batch_size = [] if self.share_params else [self.n_agents]
        return TensorDictParams(params, no_convert=True, lock=True)

    def get_stateful_net(self, copy: bool = True) -> nn.Module:
        """A network of torch's own layers that holds these very parameters, to initialize or inspect.

        Unless they are shared, each has agents as its first dimension, and the network cannot be called.
        With ``copy``, the layers are new.
        """
        if any(map(is_lazy, self.parameters())):
            raise RuntimeError(f"This {type(self).__name__} is lazy. Call it once, or give its input size.")
        net = _with_new_layers(self.net) if copy else self.net
        if self.share_params:
            return net
        return nn.Sequential(*(each.as_torch_layer() if isinstance(each, Affine) else each for each in net))

    def from_stateful_net(self, stateful_net: nn.Module) -> None:
        """Take the values of a network like the one that ``get_stateful_net`` returns."""
        self.net.load_state_dict(stateful_net.state_dict())

    def reset_parameters(self) -> None:
        """Draw new weights."""
        for layer in self.net:
            reset(layer) if self.share_params else reset_stacked(layer, self.n_agents)

    def extra_repr(self) -> str:
        return f"n_agents={self.n_agents}, centralized={self.centralized}, share_params={self.share_params}"


def _with_new_layers(net: nn.Sequential) -> nn.Sequential:
    return copy.deepcopy(net, {id(each): each for each in (*net.parameters(), *net.buffers())})


class MultiAgentMLP(_MultiAgentNet):
    """An ``MLP`` for each agent: ``[*batch, agents, inputs]`` to ``[*batch, agents, outputs]``.

    Several inputs are joined along their last dimension.

    Args:
        n_agent_inputs: The size of one agent's input. None takes it from the first call.
        n_agent_outputs: The size of one agent's output.
        n_agents: The number of agents.
        centralized: Each agent reads the inputs of all, not only its own. It may be spelt ``centralised``.
        share_params: The agents have one set of weights. If also centralized, they have equal outputs.
        use_td_params: No effect: the weights are always ordinary parameters.
        device, depth, num_cells, activation_class, **kwargs: As in ``MLP``.

    >>> net = MultiAgentMLP(6, 2, n_agents=3, centralized=False, share_params=False, num_cells=[16])
    >>> net(torch.zeros(5, 3, 6)).shape, net.params["0", "weight"].shape
    (torch.Size([5, 3, 2]), torch.Size([3, 16, 6]))
    """

    agent_dim = -2

    def __init__(
        self,
        n_agent_inputs: int | None,
        n_agent_outputs: int,
        n_agents: int,
        *,
        centralized: bool | None = None,
        share_params: bool | None = None,
        device: Device = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: Factory = nn.Tanh,
        use_td_params: bool = True,
        **kwargs: Any,
    ) -> None:
        outputs = positive("n_agent_outputs", n_agent_outputs)
        build = functools.partial(MLP, out_features=outputs, depth=depth, num_cells=num_cells)
        kwargs.update(activation_class=activation_class, device=device)
        super().__init__(build, n_agent_inputs, n_agents, centralized, share_params, kwargs)
        self.n_agent_inputs, self.n_agent_outputs = n_agent_inputs, outputs
        self.depth, self.num_cells, self.activation_class = depth, num_cells, activation_class


class MultiAgentConvNet(_MultiAgentNet):
    """A ``ConvNet`` for each agent: ``[*batch, agents, channels, height, width]`` to ``[*batch, agents, n]``.

    Args:
        n_agents, share_params, use_td_params: As in ``MultiAgentMLP``.
        centralized: Each agent reads the channels of all. It may be spelt ``centralised``.
        in_features: The channels of one agent's input. None takes them from the first call.
        device, num_cells, kernel_sizes, strides, paddings, activation_class, **kwargs: As in ``ConvNet``.

    >>> MultiAgentConvNet(3, False, False, num_cells=[4, 8])(torch.zeros(5, 3, 1, 17, 17)).shape
    torch.Size([5, 3, 32])
    """

    agent_dim = -4

    def __init__(
        self,
        n_agents: int,
        centralized: bool | None = None,
        share_params: bool | None = None,
        *,
        in_features: int | None = None,
        device: Device = None,
        num_cells: Sequence[int] | None = None,
        kernel_sizes: Sequence[Any] | int = 5,
        strides: Sequence[Any] | int = 2,
        paddings: Sequence[Any] | int = 0,
        activation_class: Factory = nn.ELU,
        use_td_params: bool = True,
        **kwargs: Any,
    ) -> None:
        build = functools.partial(ConvNet, kernel_sizes=kernel_sizes, strides=strides, paddings=paddings)
        kwargs.update(num_cells=num_cells, activation_class=activation_class, device=device)
        super().__init__(build, in_features, n_agents, centralized, share_params, kwargs)
        self.in_features, self.num_cells, self.activation_class = in_features, num_cells, activation_class
        self.kernel_sizes, self.strides, self.paddings = kernel_sizes, strides, paddings


def _require_values(mixer: VDNMixer | QMixer, values: Tensor) -> None:
    if values.shape[-2:] != (mixer.n_agents, 1):
        raise ValueError(
            f"{type(mixer).__name__} expects a value for each agent, [*batch, {mixer.n_agents}, 1], "
            f"but got shape {list(values.shape)}."
        )


class VDNMixer(nn.Module):
    """The mixer of VDN (Sunehag et al., 2017): the sum, from ``[*batch, agents, 1]`` to ``[*batch, 1]``.

    Args:
        n_agents: The number of agents.
        device: No effect, as there are no parameters.
    """

    def __init__(self, n_agents: int, device: Device = None) -> None:
        super().__init__()
        self.n_agents = positive("n_agents", n_agents, _MOST_AGENTS)

    def forward(self, chosen_action_value: Tensor) -> Tensor:
        _require_values(self, chosen_action_value)
        return self.mix(chosen_action_value, None)

    def mix(self, chosen_action_value: Tensor, state: Tensor | None) -> Tensor:
        return chosen_action_value.sum(-2)


class QMixer(nn.Module):
    """The mixer of QMIX (Rashid et al., 2018), which never falls when an agent's value rises::

        Q = |w₂(s)| · elu(|W₁(s)|ᵀ q + b₁(s)) + V(s)

    It is called on ``q``, ``[*batch, agents, 1]``, and the state ``s``, and returns ``[*batch, 1]``.

    Args:
        state_shape: The shape of one state.
        mixing_embed_dim: The size of the hidden layer.
        n_agents: The number of agents.
        device: Where the parameters are made.

    >>> QMixer((3, 6), 8, n_agents=3, device="cpu")(torch.zeros(5, 3, 1), torch.zeros(5, 3, 6)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self, state_shape: Sequence[int], mixing_embed_dim: int, n_agents: int, device: Device = None
    ) -> None:
        super().__init__()
        self.n_agents = positive("n_agents", n_agents, _MOST_AGENTS)
        self.embed_dim = hidden = positive("mixing_embed_dim", mixing_embed_dim)
        self.state_shape, self.state_dim = torch.Size(state_shape), math.prod(state_shape)
        from_state = functools.partial(nn.Linear, self.state_dim, device=device)
        self.hyper_w_1 = from_state(self.n_agents * hidden)
        self.hyper_w_final = from_state(hidden)
        self.hyper_b_1 = from_state(hidden)
        self.V = nn.Sequential(from_state(hidden), nn.ReLU(), nn.Linear(hidden, 1, device=device))

    def forward(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        _require_values(self, chosen_action_value)
        expected = chosen_action_value.shape[:-2] + self.state_shape
        if state.shape != expected:
            raise ValueError(
                f"QMixer expects a state of shape {list(expected)} with values of shape "
                f"{list(chosen_action_value.shape)}, but got {list(state.shape)}."
            )
        return self.mix(chosen_action_value, state)

    def mix(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        state = state.reshape(*chosen_action_value.shape[:-2], self.state_dim)
        first = self.hyper_w_1(state).abs().unflatten(-1, (self.n_agents, self.embed_dim))
        hidden = nn.functional.elu((first * chosen_action_value).sum(-2) + self.hyper_b_1(state))
        return (self.hyper_w_final(state).abs() * hidden).sum(-1, keepdim=True) + self.V(state)
