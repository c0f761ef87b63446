"""The half of ``LossModule`` that keeps networks, their targets and their ``*_params``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlrs import _torch
from rlrs.modules._base import ScheduledModule
from rlrs.objectives import _networks
from rlrs.objectives._networks import BufferPair, Frozen, Slot

# The parameters of the targets, their online twins, and the buffers of both.
Twins = tuple[list[Tensor], list[Tensor], list[BufferPair]]


class NetworkOwner(ScheduledModule):
    """Holds each network as the submodule ``name`` and its target, a copy, as ``target_name``.

    ``name_params`` and ``target_name_params`` are TensorDicts over the same tensors. They serve optimizers
    and custom losses; the built-in losses call the modules.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each network, those of its parameters that belong to another, which alone trains them.
        self._borrowed: dict[str, list[Slot]] = {}
        self._awaits_updater = False
        self._refresh()
        self.register_load_state_dict_post_hook(_refresh_after_load)

    def register_network(
        self,
        name: str,
        network: Any,
        copies: int | None = None,
        *,
        target: bool = False,
        borrow: bool = False,
    ) -> None:
        """Keep ``network`` as ``name``. ``target_<name>`` is its target, or without one the network itself.

        Args:
            name: the attribute to keep it under.
            network: a module with ``in_keys``, or with ``copies`` a list of them.
            copies: make an ensemble, a list of this many networks. One network is copied, with new weights.
            target: keep a copy for an updater to move.
            borrow: parameters that the loss has already are not copied, and ``frozen_borrowed`` holds them.
        """
        borrowed: list[Tensor] = list(self.parameters()) if borrow else []
        if copies is not None:
            network = _networks.make_ensemble(network, copies, name, borrowed)
        _networks.require_keys(network, name)
        if (actor := getattr(self, "actor_network", None)) is not None:
            _networks.warn_of_overwritten_inputs(actor, network, name)
            _networks.warn_of_borrowed_states(actor, network, name)
        self._register(name, network, target, borrowed)

    def _register(self, name: str, network: nn.Module, target: bool, borrowed: Sequence[Tensor]) -> None:
        self.add_module(name, network)
        if target:
            self.add_module(f"target_{name}", _networks.make_target(network))
            self._awaits_updater = True
        self._borrowed[name] = _networks.slots(network, borrowed)
        self._refresh()

    def convert_to_functional(
        self,
        module: nn.Module | Sequence[nn.Module],
        module_name: str,
        expand_dim: int | None = None,
        create_target_params: bool = False,
        compare_against: Iterable[Tensor] | None = None,
    ) -> None:
        """Register a network as TorchRL's custom losses do. ``register_network`` is quicker to run.

        This sets ``module_name``, ``<module_name>_params`` and ``target_<module_name>_params``. Run the
        network with either set as ``with params.to_module(network): ...``.

        Args:
            module: the network, or a list of ``expand_dim`` networks of one architecture.
            module_name: the attribute to keep it under.
            expand_dim: stack this many sets of parameters on a leading dimension, to index or ``vmap`` over.
            create_target_params: keep a target copy. Otherwise the target is the online set, detached.
            compare_against: parameters that another network trains. They are detached in this one's set.
        """
        borrowed = list(compare_against or ())
        if isinstance(module, nn.Module):
            if not expand_dim:
                self._register(module_name, module, create_target_params, borrowed)
                return
            _networks.require_size(expand_dim, module_name)
            params = _replicated(module, expand_dim, borrowed)
        else:
            _networks.require_count(module, expand_dim, module_name)
            params = TensorDict.from_modules(*module, as_module=True)
            module = module[0]
        # Only the stacked parameters are trained, so the module that runs them is not a submodule.
        self.__dict__[module_name] = module
        self.add_module(f"{module_name}_params", params)
        if create_target_params:
            target = TensorDictParams(params.data.clone(), no_convert=True)
            setattr(self, f"target_{module_name}_params", target)
            self._awaits_updater = True
        self._refresh()

    def frozen_borrowed(self, name: str) -> Frozen:
        """A context in which no gradient reaches the parameters that the network ``name`` borrowed."""
        return Frozen(self._borrowed[name])

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if "_borrowed" not in state:
            return super().__getattr__(name)
        modules, networks = _torch.children_of(self), state["_borrowed"]
        if name in modules:
            return modules[name]
        buffers = _torch.buffers_of(self)
        if name in buffers:
            return buffers[name]
        online = name.removeprefix("target_")
        if online in networks:
            return modules[online]
        if name.endswith("_params"):
            network = name.removesuffix("_params")
            if network in modules and online.removesuffix("_params") in networks:
                return self._params(network)
            if online != name and (online in modules or online.removesuffix("_params") in networks):
                return getattr(self, online).data
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        networks = self.__dict__.get("_borrowed", ())
        if isinstance(value, nn.Module) and name.removeprefix("target_") in networks:
            if name in self._borrowed:
                borrowed = [getattr(layer, key) for layer, key in self._borrowed[name]]
                self._borrowed[name] = _networks.slots(value, borrowed)
            self._refresh()

    def _params(self, name: str) -> TensorDictParams:
        network = _torch.children_of(self)[name]
        online = name.removeprefix("target_")
        if online != name:
            _networks.fill_lazy_layers(network, _torch.children_of(self)[online])
        borrowed = {id(_torch.parameters_of(layer)[key]) for layer, key in self._borrowed.get(name, ())}
        params = TensorDict.from_module(network)
        for key, value in list(params.items(True, True)):
            if id(value) in borrowed:
                params.set(key, value.data)
        return TensorDictParams(params, no_convert=True, lock=True)

    def _view_names(self) -> list[str]:
        names = [name for online in self._borrowed for name in (online, f"target_{online}")]
        return [name for name in names if name in _torch.children_of(self)]

    def _refresh(self) -> None:
        """Rebuild what refers to the networks' tensors, so that compiled code finds it ready."""
        # Where the networks keep each parameter now, and whether any is yet to be made.
        self._listed: list[tuple[Any, str, Any]] = []
        self._has_lazy_layers = False
        for name in self._view_names():
            network = _torch.children_of(self)[name]
            for layer, key in _networks.slots(network):
                self._listed.append((layer, key, _torch.parameters_of(layer)[key]))
            self.__dict__.pop(f"{name}_params", None)
            if _networks.has_lazy_layers(network):
                self._has_lazy_layers = True
            else:
                self.__dict__[f"{name}_params"] = self._params(name)
        self._twins = self._pair_targets()

    def _target_names(self) -> list[str]:
        return [
            name
            for name in _torch.children_of(self)
            if name.startswith("target_")
            and (name.endswith("_params") or name.removeprefix("target_") in self._borrowed)
        ]

    def _pair_targets(self) -> Twins:
        pairs: list[tuple[Tensor, Tensor]] = []
        buffers: list[BufferPair] = []
        for name in self._target_names():
            target, online = _torch.children_of(self)[name], getattr(self, name.removeprefix("target_"))
            if isinstance(online, TensorDictBase):
                for key, value in online.items(True, True):
                    if isinstance(value, nn.Parameter) and value.is_floating_point():
                        pairs.append((target.get(key), value))
                    else:
                        buffers.append(({key: target.get(key)}, {key: value}, key))
            else:
                _networks.fill_lazy_layers(target, online)
                pairs += zip(target.parameters(), online.parameters(), strict=True)
                buffers += _networks.pair_buffers(target, online)
        pairs = [pair for pair in pairs if not is_lazy(pair[0])]
        return [target for target, _ in pairs], [online for _, online in pairs], buffers

    def _current_twins(self) -> Twins:
        # A network can be given new parameters unknown to the loss, as by loading it with assign=True.
        if self._has_lazy_layers or (
            not torch.compiler.is_compiling()
            and any(_torch.parameters_of(layer).get(key) is not kept for layer, key, kept in self._listed)
        ):
            self._refresh()
        return self._twins

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters to train: those of the targets are left out."""
        start = f"{prefix}." if prefix else ""
        targets = tuple(f"{start}{name}." for name in self._target_names())
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate):
            if not name.startswith(targets):
                yield name, parameter

    def parameter_device(self) -> torch.device:
        """Where the first parameter is, and so where a new one belongs."""
        for parameter in self.parameters():
            return parameter.device
        return torch.get_default_device()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._refresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in self._view_names():
            state.pop(f"{name}_params", None)
        del state["_listed"], state["_twins"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh()


def _refresh_after_load(owner: NetworkOwner, incompatible_keys: object) -> None:
    owner._refresh()


def _replicated(module: nn.Module, copies: int, borrowed: Sequence[Tensor]) -> TensorDictParams:
    shared = {id(parameter) for parameter in borrowed}
    stacked = TensorDict(batch_size=[copies])
    for key, value in TensorDict.from_module(module).items(True, True):
        if id(value) in shared:
            stacked.set(key, value.data.expand(copies, *value.shape))
        elif isinstance(value, nn.Parameter):
            stacked.set(key, nn.Parameter(_networks.redraw(value, copies)))
        else:
            stacked.set(key, value.expand(copies, *value.shape).clone())
    return TensorDictParams(stacked, no_convert=True)
