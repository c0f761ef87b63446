"""The Python objects that outlive a call, and a guard for each part of them that the call reads.

An object is *known* if it was reached from the function, a module or a class, through parts that are guarded.
What the call makes itself is never known. A guard keeps the value from before the call first touched it, so
one that fails right after the call shows that the call changed it.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rlrs import _core, _torch
from rlrs._capture import _inspection
from rlrs._capture._inspection import CODE, CONSTANTS, UNKNOWN, Author, in_class, own_attributes, slot_names
from rlrs._capture._trace import Unreplayable

#: The entries of an optimizer's group that its steps follow without a guard.
SCHEDULED = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "alpha")
#: The most items of containers, and the most bytes of NumPy arrays, that a function may read.
MOST_ITEMS = 100_000
_OTHER_COLLECTIONS: Any = (set, collections.deque, types.MappingProxyType, type({}.values()), type({}.keys()))


def _is_group(value: dict[Any, Any]) -> bool:
    members = value.get("params") if type(value) is dict and "lr" in value else None
    return type(members) is list and all(isinstance(each, Tensor) for each in members[:1])


def _require_torchs_randomness(value: Any) -> None:
    if value is random or value is np.random:
        raise Unreplayable(f"it draws from {value.__name__}, which is outside torch")


def _shared_names(kind: type, inherited: bool = True) -> list[str]:
    bases = [kind, *(filter(_inspection.is_users, kind.__mro__[1:]) if inherited else ())]
    return [name for base in bases for name in vars(base) if name[:2] != "__"]


def _identities(items: Iterable[Any]) -> list[int]:
    return list(map(id, items))


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class State:
    """The guards of one call. ``on_tensor`` is called with each tensor that becomes known."""

    def __init__(self, on_tensor: Callable[[Tensor], None]) -> None:
        #: As the extension takes them, and the variable and line that each stands for.
        self.guards: list[tuple[str, Any, Any, list[Any]]] = []
        self.labels: list[Any] = []
        #: Guards that there is no hook somewhere. They can only fail after one has been registered.
        self.no_hooks: list[tuple[str, Any, Any, list[Any]]] = []
        self.known: dict[int, Any] = {}
        # The code that has run, and that of the functions which it can make; by id.
        self._entered: dict[int, types.CodeType] = {}
        self._nested: set[int] = set()
        # The known functions that have each code object, by its id, and whose closures are not guarded yet.
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        #: What is being read, and by whose code.
        self.label: Any = None
        self.reader = Author.USER
        self._on_tensor = on_tensor
        # What each guarded part held at first, by its holder's id and its key; and each whole dict.
        self._parts: dict[tuple[int, Any], Any] = {}
        self._dicts: dict[int, dict[Any, Any]] = {}
        self._used: set[int] = set()
        self._items = 0
        self._objects: list[Any] = []
        self._groups: list[dict[str, Any]] = []
        # Attributes, and keys of optimizers' groups, read from objects that the bytecode does not name.
        self._anywhere: dict[tuple[Any, bool, bool], Any] = {}

    def guard(self, kind: str, holder: Any, key: Any, *expected: Any) -> None:
        self.guards.append((kind, holder, key, [each for each in expected if each is not UNKNOWN]))
        self.labels.append(self.label)

    def know(self, value: Any) -> None:
        kind = type(value)
        if kind in CONSTANTS or id(value) in self.known or value is UNKNOWN:
            return
        self.known[id(value)] = value
        if isinstance(value, Tensor):
            self._on_tensor(value)
        elif kind is types.FunctionType:
            self._functions[id(value.__code__)].append(value)
        elif isinstance(value, (staticmethod, classmethod, property)):
            self.know(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            self._know_methods(value)
            self._objects.append(value)
            self._apply(self._anywhere, [value])
        elif not isinstance(value, (*CODE, types.MethodType)):
            for base in kind.__mro__[:-1]:
                self._know_methods(base)
            if type(in_class(kind, "__call__")) is types.FunctionType:
                self._class_attribute(kind, "__call__")
            # Wrappers whose own code is not watched: a captured function, and a cached one with its results.
            self.know(wrapped := (own_attributes(value) or {}).get("__wrapped__", UNKNOWN))
            self.use(wrapped)
            for each in (
                gc.get_referents(value) if kind is _inspection.CACHE and self.reader is Author.USER else ()
            ):
                for result in each.values() if type(each) is dict else (each,):
                    self.know(result)
            if kind.__dictoffset__ or slot_names(kind):
                self._objects.append(value)
                self._apply(self._anywhere, [value])

    def _know_methods(self, kind: type) -> None:
        """Python calls some methods without naming them, and those may have closures too."""
        if id(kind) not in self._used:
            self._used.add(id(kind))
            for each in list(vars(kind).values()):
                each = getattr(each, "__func__", each) if type(each) in (staticmethod, classmethod) else each
                if isinstance(each, property) or (type(each) is types.FunctionType and each.__closure__):
                    self.know(each)

    def hooks(self, holder: Any, name: str) -> None:
        """Guards the hooks that a module or a tensor keeps under ``name``."""
        hooks = getattr(holder, name)
        if (id(holder), name) in self._parts:
            return
        self._parts[id(holder), name] = hooks
        if hooks:
            self.guard("attribute", holder, name, hooks)
            self.know(hooks)
            self.use(hooks)
        elif hooks is None:
            self.no_hooks.append(("attribute", holder, name, [None]))
        else:
            self.no_hooks.append(("dict", hooks, None, []))

    def _part(self, kind: str, holder: Any, key: Any, value: Any) -> Any:
        """Guards one part of a known object, and returns its value."""
        whole = self._dicts.get(id(holder))
        if whole is not None:
            first = whole.get(key, UNKNOWN)
        elif (id(holder), key) in self._parts:
            first = self._parts[id(holder), key]
        else:
            first = self._parts[id(holder), key] = value
            self.guard(kind, holder, key, value)
        if first is value:
            self.know(value)
        return value

    def enter(self, code: types.CodeType, label: Callable[[str], Any]) -> None:
        """Guards the closures of the functions that have ``code``, which starts to run."""
        if id(code) not in self._entered:
            self._entered[id(code)] = code
            is_found = id(code) in self._functions or id(code) in self._nested
            if code.co_freevars and self.reader is Author.USER and not is_found:
                # The call cannot have made it, and has reached it through built-in code.
                for each in gc.get_referrers(code):
                    self.know(each if type(each) is types.FunctionType else None)
            self._nested.update(map(id, code.co_consts))
        for function in self._functions.pop(id(code), ()):
            self._guard_closure(function, label)

    def _guard_closure(self, function: types.FunctionType, label: Callable[[str], Any]) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.label, value = label(name), UNKNOWN
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                value = cell.cell_contents
            if self.reader is Author.USER or not isinstance(value, CODE):
                self._part("attribute", cell, "cell_contents", value)
            self.know(value)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.know(value)

    def variable(self, namespace: dict[str, Any], name: str) -> Any:
        """A global."""
        value = namespace.get(name, UNKNOWN)
        _require_torchs_randomness(value)
        if self.reader is not Author.USER:
            if value is UNKNOWN or (isinstance(value, (dict, set, list, tuple)) and "hook" not in name):
                return UNKNOWN  # A table or a cache.
            if callable(value) or isinstance(value, CODE):
                self.know(value)
                return value
        return self._part("item", namespace, name, value)

    def item(self, holder: Any, key: Any) -> Any:
        kind, known = type(holder), id(holder) in self.known
        if kind in (dict, collections.OrderedDict) and type(key) in CONSTANTS:
            value = holder.get(key, UNKNOWN)
            return self._part("item", holder, key, value) if known else value
        self.use(holder, passed=True)
        if kind in (list, tuple) and type(key) is int and -len(holder) <= key < len(holder):
            return holder[key]
        return UNKNOWN

    def attribute(self, holder: Any, name: str) -> Any:
        """``holder.name``, found without running any code."""
        kind, known = type(holder), id(holder) in self.known
        if isinstance(holder, types.ModuleType):
            _require_torchs_randomness(holder)
            return self.variable(vars(holder), name)
        if issubclass(kind, type):
            return self._class_attribute(holder, name)
        if name == "__dict__":
            return UNKNOWN
        if known and name in _torch.HOOKS and isinstance(holder, nn.Module):
            self.hooks(holder, name)
            return UNKNOWN
        shared = in_class(kind, name)
        if known:
            self._require_visible(holder, name)
            is_slot = type(shared) is types.MemberDescriptorType and slot_names(kind)
            if is_slot or (isinstance(holder, threading.local) and not hasattr(type(shared), "__get__")):
                return self._part("attribute", holder, name, getattr(holder, name, UNKNOWN))
        elif type(shared) is types.MemberDescriptorType:
            return getattr(holder, name, UNKNOWN)
        own = None if hasattr(type(shared), "__set__") else own_attributes(holder)
        if own is not None:
            if name not in own and shared is UNKNOWN and isinstance(holder, nn.Module):
                own = next((own[each] for each in _torch.MEMBERS if name in own.get(each, ())), own)
            value = own.get(name, UNKNOWN)
            is_method = value is UNKNOWN and callable(shared) and name != "forward"
            if known and not (is_method and self.reader is not Author.USER):
                self._part("item", own, name, value)
            if value is not UNKNOWN:
                return value
        if shared is UNKNOWN:
            self.use(holder)
            return UNKNOWN
        value = self._class_attribute(kind, name)
        if hasattr(type(shared), "__get__"):
            self.use(holder)
            return UNKNOWN
        return value

    def _class_attribute(self, kind: type, name: str) -> Any:
        value = in_class(kind, name)
        if type(value) is types.FunctionType:
            if _inspection.author(value.__code__.co_filename) is Author.USER:
                return self._part("attribute", kind, name, value)
        elif value is not UNKNOWN and not hasattr(type(value), "__get__") and not name.startswith("__"):
            if self.reader is Author.USER or type(value) in (bool, int, float) or isinstance(value, Tensor):
                return self._part("attribute", kind, name, value)
            return value
        self.know(value)
        return value if type(value) is types.FunctionType else UNKNOWN

    def _require_visible(self, holder: Any, name: str) -> None:
        if isinstance(holder, _inspection.RANDOM):
            raise Unreplayable(f"it draws from a {type(holder).__name__}, which is outside torch")
        if self.reader is not Author.TORCH and _inspection.hides_state(type(holder)) and not callable(holder):
            raise Unreplayable(f"it uses {type(holder).__name__}.{name}, whose state is outside torch")

    def reflect(self, holder: Any, names: Iterable[Any]) -> None:
        """Guards the attributes that code may name at run time. A library names a module's in ``names``."""
        if isinstance(holder, (list, tuple, dict)) and self.reader is Author.USER:
            for each in holder.values() if isinstance(holder, dict) else holder:
                self.reflect(each, ())
            if id(holder) in self.known and isinstance(holder, dict):
                self._whole(holder)
        if id(holder) not in self.known or isinstance(holder, (Tensor, types.FunctionType)):
            return
        if isinstance(holder, type):
            for name in _shared_names(holder) if self.reader is Author.USER else ():
                self.use(self._class_attribute(holder, name))
            return
        own = own_attributes(holder) or {}
        if isinstance(holder, types.ModuleType) and self.reader is not Author.USER:
            return
        if self.reader is Author.USER or not isinstance(holder, nn.Module):
            shared = _shared_names(type(holder), self.reader is Author.USER)
            names = [*own, *slot_names(type(holder)), *shared]
            self._whole(own)
        else:
            flags = [name for name, value in own.items() if value is None or type(value) is bool]
            if not _inspection.is_users(type(holder)):
                self._whole(own)
            named = [each for each in names if type(each) is str and each in own]
            names = [*named, *flags, *_torch.HOOKS, "forward"]
        for name in names:
            if type(name) is str and name.isidentifier():
                self.use(self.attribute(holder, name))

    def _whole(self, value: dict[Any, Any]) -> None:
        if id(value) not in self._dicts:
            first = self._dicts[id(value)] = dict(dict.items(value))
            self.guard("dict", value, None, *(part for pair in first.items() for part in pair))

    def use(self, value: Any, *, passed: bool = False) -> None:
        """Guards all that built-in code could read from ``value``. ``passed``: a line hands it on by name."""
        if id(value) not in self.known:
            return
        if passed and self.reader is Author.USER and isinstance(value, dict) and _is_group(value):
            self._whole(value)
        if id(value) in self._used:
            return
        self._used.add(id(value))
        parts = list(self._contents(value))
        self._items += len(parts)
        if self._items > MOST_ITEMS:
            raise Unreplayable(f"it reads containers with more than {MOST_ITEMS:,} items")
        for part in parts:
            if type(part) not in CONSTANTS:
                self.know(part)
                self.use(part)

    def _contents(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if isinstance(value, dict):
            if not _is_group(value):
                self._whole(value)
                return [*self._dicts[id(value)], *self._dicts[id(value)].values()]
            self._groups.append(value)
            self._apply(self._anywhere, [])
            return [self.item(value, key) for key in value if key not in SCHEDULED]
        if isinstance(value, list):
            self.guard("list", value, None, *list.__iter__(value))
            return list.__iter__(value)
        if isinstance(value, (tuple, frozenset)):
            return value
        if isinstance(value, _OTHER_COLLECTIONS):
            items: Any = value.values() if isinstance(value, types.MappingProxyType) else value
            self.guard("call", functools.partial(_identities, items), list(items), _identities(items))
            return items
        if isinstance(value, (np.ndarray, bytearray, memoryview)):
            array = np.asarray(value)
            if array.nbytes > MOST_ITEMS or array.dtype.hasobject:
                raise Unreplayable("it takes data from NumPy")
            self.guard("call", functools.partial(_contents, array), None, _contents(array))
        elif kind is contextvars.ContextVar:
            self.guard("call", functools.partial(value.get, None), None, value.get(None))
            return [value.get(None)]
        elif kind is functools.partial:
            return value.func, value.args, value.keywords
        elif isinstance(value, weakref.ref):
            return [value()]
        elif in_class(kind, "__self__") is not UNKNOWN:
            # The functions of some extensions are bound to records that do not have them.
            if hasattr(type(value.__self__), name := getattr(value, "__name__", "")):
                self._require_visible(value.__self__, name)
            return value.__self__, getattr(value, "__func__", None)
        elif hasattr(kind, "__next__") or hasattr(kind, "__getitem__"):
            self._require_visible(value, "__next__" if hasattr(kind, "__next__") else "__getitem__")
        return ()

    def read_anywhere(self, key: Any, is_item: bool, is_method: bool) -> None:
        """Guards an attribute of every known object, and of those that become known."""
        if self.reader is Author.USER:
            wanted = key in SCHEDULED if is_item else not key.startswith("__")
        else:
            wanted = not (is_item or is_method or key.startswith("__"))
        entry = key, is_item, is_method
        if wanted and (entry not in self._anywhere or self._anywhere[entry][0] < self.reader):
            self._anywhere[entry] = self.reader, self.label
            self._apply({entry: self._anywhere[entry]}, self._objects)

    def _apply(self, entries: dict[tuple[Any, bool, bool], Any], objects: list[Any]) -> None:
        outer = self.reader, self.label
        for (key, is_item, is_method), (self.reader, self.label) in list(entries.items()):
            for group in self._groups if is_item else ():
                self.use(self.item(group, key))
            for holder in () if is_item else objects[:]:
                if self.reader is not Author.USER and not isinstance(holder, nn.Module):
                    continue
                if isinstance(holder, type):
                    if not is_method:
                        self.use(self._class_attribute(holder, key))
                    continue
                own = own_attributes(holder) or {}
                members = [own.get(each, ()) for each in _torch.MEMBERS if isinstance(holder, nn.Module)]
                shared = in_class(type(holder), key)
                found = next((place[key] for place in (own, *members) if key in place), shared)
                is_read = found is not UNKNOWN and (callable(found) or not is_method)
                if is_read and not _inspection.hides_state(type(holder)):
                    self.use(self.attribute(holder, key))
        self.reader, self.label = outer


class Guards:
    """What a finished ``State`` has to hold."""

    def __init__(self, state: State) -> None:
        self._first_broken, self._labels = _core.Guards(state.guards).first_broken, state.labels
        self._first_hook = _core.Guards(state.no_hooks).first_broken
        # How many hooks had been registered anywhere when there was last none in those places.
        self._handles = -1

    def __len__(self) -> int:
        return len(self._labels)

    def broken(self) -> Any:
        """The label of the first guard that does not hold; None if all do."""
        if (handles := RemovableHandle.next_id) != self._handles:
            if self._first_hook() is not None:
                return "the hooks of a module or a tensor"
            self._handles = handles
        number = self._first_broken()
        return None if number is None else self._labels[number]
