"""The private members of tensordict that rlrs uses for speed, each with the public way behind it.

The layout is checked once, at import. A function here takes a plain ``TensorDict``, unless it says otherwise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential

Names = list[str | None] | None


def _make(entries: dict[str, Any], batch_size: Any, device: Any = None, names: Names = None) -> TensorDict:
    made = object.__new__(TensorDict)
    made.__dict__ = {
        "_tensordict": entries,
        "_device": device,
        "_batch_size": batch_size if type(batch_size) is torch.Size else torch.Size(batch_size),
        "_td_dim_names": names,
    }
    return made


def _construct(entries: dict[str, Any], batch_size: Any, device: Any = None, names: Names = None) -> Any:
    return TensorDict(entries, batch_size, device=device, names=names)


class _PublicEntries(MutableMapping[str, Any]):
    def __init__(self, tensordict: TensorDict) -> None:
        self.tensordict = tensordict

    def __getitem__(self, key: str) -> Any:
        if key not in self.tensordict.keys():  # noqa: SIM118
            raise KeyError(key)
        return self.tensordict.get(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.tensordict.set(key, value)

    def __delitem__(self, key: str) -> None:
        del self.tensordict[key]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.tensordict.keys()))

    def __len__(self) -> int:
        return len(self.tensordict.keys())


def _has_known_layout() -> bool:
    leaf = torch.zeros(1, device="cpu")
    try:
        theirs, ours = (way({"a": leaf}, [1], leaf.device, ["b"]) for way in (_construct, _make))
        is_same = vars(theirs) == vars(ours) and type(theirs._tensordict) is dict
        return is_same and not ours._is_locked and bool(theirs.lock_()._is_locked)
    except (AttributeError, TypeError):
        return False


KNOWN_LAYOUT = _has_known_layout()

#: A TensorDict of entries that are known to fit it, without the constructor's checks. Leave the dict that it
#: is given alone afterwards: write through ``entries``.
make: Callable[..., TensorDict] = _make if KNOWN_LAYOUT else _construct


# These are Python, and not ``attrgetter``s, so that a recording and the compiler see what they read.
def entries(tensordict: Any) -> Any:
    """The top-level entries. What is set in them is set in the TensorDict, and must be known to fit it."""
    return tensordict._tensordict if KNOWN_LAYOUT else _PublicEntries(tensordict)


def top_level(tensordict: Any) -> Any:
    """The top-level entries of any kind of TensorDict, to be read only."""
    is_plain = KNOWN_LAYOUT and type(tensordict) is TensorDict
    return tensordict._tensordict if is_plain else dict(tensordict.items())


def make_like(tensordict: Any, entries: dict[str, Any]) -> TensorDict:
    """``make``, with the batch size and device of any kind of TensorDict, and the names of a plain one."""
    if type(tensordict) is not TensorDict:
        return make(entries, tensordict.batch_size, tensordict.device)
    if not KNOWN_LAYOUT:
        return make(entries, tensordict.batch_size, tensordict.device, tensordict.names)
    return _make(entries, tensordict._batch_size, tensordict._device, tensordict._td_dim_names)


def batch_size_of(tensordict: Any) -> torch.Size:
    return tensordict._batch_size if KNOWN_LAYOUT else tensordict.batch_size


def device_of(tensordict: Any) -> Any:
    return tensordict._device if KNOWN_LAYOUT else tensordict.device


def names_of(tensordict: Any) -> Names:
    """The names of the batch dimensions: None, or a list that may hold nothing but None."""
    return tensordict._td_dim_names if KNOWN_LAYOUT else tensordict.names


def set_names(tensordict: TensorDict, names: Names) -> None:
    """Name the batch dimensions. The caller names those of its groups, which may be left as they are."""
    if KNOWN_LAYOUT:
        tensordict._td_dim_names = names
    else:
        tensordict.names = names


def metadata_of(tensordict: Any) -> tuple[Any, ...]:
    """All but the entries, hashable: the batch size, the device, the names, and whether it is locked."""
    if not KNOWN_LAYOUT:
        return tensordict.batch_size, tensordict.device, tuple(tensordict.names), tensordict.is_locked
    names = tensordict._td_dim_names
    return tensordict._batch_size, tensordict._device, names and tuple(names), bool(tensordict._is_locked)


#: For the extension: the class, and the attributes that hold its entries, its batch size and its names.
LAYOUT = (TensorDict, "_tensordict", "_batch_size", "_td_dim_names") if KNOWN_LAYOUT else None


# For each of tensordict's wrappers, the methods that do its work, and its attributes when it has no option.
_WRAPPERS: dict[type, tuple[tuple[str, ...], Any]] = {
    TensorDictModule: (
        ("__call__", "forward", "_call_module", "_write_to_tensordict"),
        {"inplace": True, "method": None, "method_kwargs": {}, "_kwargs": None, "_get_kwargs": {}}.items(),
    ),
    TensorDictSequential: (
        ("__call__", "forward", "_run_module", "_module_iter"),
        {"inplace": None, "partial_tolerant": False, "_select_before_return": False}.items(),
    ),
    ProbabilisticTensorDictSequential: (
        ("get_dist_params", "build_dist_from_params", "_run_module"),
        {}.items(),
    ),
}


@functools.cache
def _keeps_methods(cls: type, wrapper: type) -> bool:
    return all(getattr(cls, name, 0) is getattr(wrapper, name, 1) for name in _WRAPPERS[wrapper][0])


def is_plain(module: Any, wrapper: type) -> bool:
    """Whether ``module`` works as ``wrapper`` does with no option. If a member is renamed, none does."""
    cls: Any = type(module)
    return _keeps_methods(cls, wrapper) and module.__dict__.items() >= _WRAPPERS[wrapper][1]


def write_outputs(module: Any, tensordict: TensorDict, outputs: Any) -> Any:
    """The rest of a call of a ``TensorDictModule`` that ``is_plain``, once what it wraps has run."""
    return module._write_to_tensordict(tensordict, outputs)


def selects_outputs(sequence: Any) -> bool:
    """Whether a ``TensorDictSequential`` may return only some of what its modules write."""
    return getattr(sequence, "_select_before_return", True)


def fields_of(instance: Any) -> Any:
    """A tensorclass's fields as a TensorDict, without those that are None. The public way copies them."""
    if KNOWN_LAYOUT and all(value is None for value in instance._non_tensordict.values()):
        return instance._tensordict
    return instance.to_tensordict()
