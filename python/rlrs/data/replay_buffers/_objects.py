"""The Python types that the extension does not handle itself: taking them apart, and making them again."""

from __future__ import annotations

import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDictBase,
    UnbatchedTensor,
    is_tensorclass,
)

from rlrs import _core, _tensordict

TENSOR = torch.Tensor
make_tensordict = _tensordict.make

# The tensorclasses and named tuples that this process has written. Nothing is imported to find one: that
# would run code which a table names.
_classes: dict[str, type] = {}

Description = tuple[str, Any, Any]
_SPLIT: Description = ("rows", None, None)
_UNBATCHED = "an UnbatchedTensor belongs to no row. Expand it to the batch, or leave it out"


def as_dtype(data: np.ndarray, name: str, numpy: bool) -> Any:
    """Flat bytes as the type ``name``: an array if asked for or if torch lacks the type, else a tensor."""
    if numpy or not hasattr(torch, name):
        if name not in np.sctypeDict:
            raise TypeError(f"NumPy has no {name} here. Use output='torch' for these rows.")
        return data.view(name)
    dtype = getattr(torch, name)
    return torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)


def make_array(data: np.ndarray, name: str, shape: list[int], numpy: bool) -> Any:
    return as_dtype(data, name, numpy).reshape(shape)


def _class_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    name = f"{module}:{cls.__qualname__}"
    _classes[name] = cls
    return name


def _find_class(name: str) -> Any:
    if name in _classes:
        return _classes[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _describe_tensor(tensor: torch.Tensor, batched: bool, in_place: bool) -> Description:
    if tensor.is_nested:
        return _SPLIT if batched else ("object", f"nested:{tensor.layout}", list(tensor.unbind()))
    if tensor.is_meta or tensor.is_quantized or isinstance(tensor, torch.nn.UninitializedParameter):
        return "refused", "it is a meta, quantized or uninitialized tensor", None
    plain = (
        tensor.detach().to_dense().cpu().as_subclass(torch.Tensor).resolve_conj().resolve_neg().contiguous()
    )
    if in_place and plain.data_ptr() != tensor.data_ptr():
        return "refused", "it is not a contiguous tensor in host memory", None
    # With one element any stride counts as contiguous, but not for a view as bytes.
    data = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
    return "tensor", (str(plain.dtype).removeprefix("torch."), plain.shape), data


def _describe_array(array: np.ndarray, form: str, in_place: bool) -> Description:
    if in_place and not (array.flags.carray and array.dtype.isnative):
        return "refused", "it is not a contiguous, writable array", None
    plain = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    return form, (plain.dtype.name, plain.shape), plain


def describe(value: Any, batched: bool, in_place: bool) -> Description:
    """What ``value`` is made of, as (form, detail, content)."""
    cls = type(value)
    if isinstance(value, UnbatchedTensor):
        return "refused", _UNBATCHED, None
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value, batched, in_place)
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, np.ma.MaskedArray):
        if value.dtype.kind in "biufc":
            form = "scalar" if isinstance(value, np.generic) else "array"
            return _describe_array(np.asarray(value), form, in_place)
        if value.dtype.kind in "SUmM" and not batched:
            text = np.ascontiguousarray(value).tobytes()
            return "object", "raw_array", (value.dtype.str, value.shape, text, isinstance(value, np.generic))
    if isinstance(value, (NonTensorData, MetaData)):
        return "object", "non_tensor", value.data
    if isinstance(value, NonTensorStack):
        return _SPLIT if batched else ("object", "non_tensor_stack", _listed(value))
    if isinstance(value, LazyStackedTensorDict):
        return _SPLIT if batched else ("object", "lazy_stack", (value.stack_dim, list(value.tensordicts)))
    if isinstance(value, TensorDictBase):
        return "tensordict", value.batch_size, {key: value.get(key) for key in value.keys()}  # noqa: SIM118
    if is_tensorclass(value):
        return "class", f"tensorclass:{_class_name(cls)}", _tensordict.fields_of(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return "class", f"namedtuple:{_class_name(cls)}", tuple(value)
    if cls is OrderedDict:
        return "class", "OrderedDict", dict(value)
    if batched:
        return _SPLIT
    if cls is str:
        return "text", None, value.encode("utf-8", "surrogatepass")
    if cls in _SIMPLE:
        return "object", cls.__name__, _SIMPLE[cls](value)
    try:
        return "pickle", None, cloudpickle.dumps(value)
    except Exception as error:
        return "refused", f"a {cls.__name__} must be pickled, and that failed ({error})", None


_SIMPLE: dict[type, Callable[[Any], Any]] = {
    int: hex,
    complex: lambda value: (value.real, value.imag),
    bytearray: bytes,
    set: list,
    frozenset: list,
    dict: lambda value: list(value.items()),
    torch.Size: tuple,
}


class _Stacked(list[Any]):
    """The values of a non-tensor entry along a TensorDict's first dimension, unlike a list held as one."""


def _listed(stack: Any) -> Any:
    """A non-tensor stack as a list of its parts, which are stacks again or single values."""
    return [part if isinstance(part, NonTensorStack) else part.data for part in stack.unbind(0)]


def _stack_entries(rows: list[Any], batch_size: list[int]) -> NonTensorStack:
    inner = batch_size[1:]
    if len(rows) != batch_size[0]:
        each = len(rows) // batch_size[0]
        rows = [_Stacked(rows[start : start + each]) for start in range(0, len(rows), each)]
    nested = lambda row: inner and isinstance(row, _Stacked)  # noqa: E731
    return NonTensorStack(
        *(_stack_entries(row, inner) if nested(row) else NonTensorData(row, batch_size=inner) for row in rows)
    )


def rebuild(name: str, content: Any, around: list[int] | None, allow_pickle: bool) -> Any:
    """The inverse of ``describe``. ``around`` is the batch size of the TensorDict it goes into, if any."""
    kind, _, detail = name.partition(":")
    if kind == "pickle":
        if not allow_pickle:
            raise ValueError(PICKLE_REFUSAL)
        return pickle.loads(content)
    if kind == "non_tensor":
        return content if around is None else NonTensorData(content, batch_size=around)
    if kind in ("rows", "non_tensor_stack"):
        return _Stacked(content) if not around else _stack_entries(content, around)
    if kind == "tensorclass":
        cls = _find_class(detail)
        known = cls is not None and is_tensorclass(cls) and isinstance(content, TensorDictBase)
        return cls.from_tensordict(content) if known else content
    if kind == "namedtuple":
        cls = _find_class(detail)
        known = (
            cls is not None and issubclass(cls, tuple) and len(getattr(cls, "_fields", ())) == len(content)
        )
        return tuple.__new__(cls, content) if known else content
    if kind == "nested":
        layout = torch.jagged if "jagged" in detail else torch.strided
        return torch.nested.nested_tensor(content, layout=layout)
    if kind not in _MAKERS:
        raise _core.DamagedTableError(
            f"The table is damaged, or from a newer rlrs: a row holds the unknown type {name!r}."
        )
    return _MAKERS[kind](content)


def _raw_array(content: tuple[str, tuple[int, ...], bytes, bool]) -> Any:
    name, shape, data, scalar = content
    dtype = np.dtype(name)
    array = np.frombuffer(data, dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)
    return array[()] if scalar else array


def _lazy_stack(content: tuple[int, list[Any]]) -> Any:
    dim, rows = content
    return rows if rows and type(rows[0]) is dict else LazyStackedTensorDict(*rows, stack_dim=dim)


def _jagged(parts: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    values, offsets = parts
    lengths = offsets.diff()
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "complex": lambda parts: complex(*parts),
    "bytearray": bytearray,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "Size": torch.Size,
    "OrderedDict": OrderedDict,
    "raw_array": _raw_array,
    "lazy_stack": _lazy_stack,
    "jagged": _jagged,
}

PICKLE_REFUSAL = (
    "This table holds pickled objects, and reading one can run any code. "
    "If you trust it, pass allow_pickle=True."
)


def split_rows(batch: Any, batch_dims: int) -> tuple[list[Any], int]:
    """The rows along the first ``batch_dims`` dimensions, and the size of the last of those."""
    rows = [batch]
    for _ in range(batch_dims):
        groups = [_rows_of(row, len(rows)) for row in rows]
        rows = [row for group in groups for row in group]
    return rows, len(groups[0]) if groups else 0


def _rows_of(batch: Any, batches: int) -> list[Any]:
    """A list in ``batch`` has an item for each row, unless the other entries show that it cannot."""
    try:
        return _unbind(batch, batches, True)
    except ValueError as error:
        try:
            return _unbind(batch, batches, False)
        except ValueError:
            raise error from None


def _unbind(batch: Any, batches: int, lists_are_rows: bool) -> list[Any]:
    """The rows along the first dimension. There are so many ``batches`` like it."""
    if isinstance(batch, UnbatchedTensor):
        raise ValueError(f"Cannot store the batch: {_UNBATCHED}. Nothing was written.")
    if isinstance(batch, (torch.Tensor, np.ndarray, TensorDictBase, range)) or is_tensorclass(batch):
        _core.require_rows(batches * (len(batch) if getattr(batch, "ndim", 1) else 0))
    if isinstance(batch, LazyStackedTensorDict):
        # Its entries may differ from part to part, or be no entries at all, as those of strings are not.
        return list(batch.tensordicts if batch.stack_dim == 0 else batch.unbind(0))
    if isinstance(batch, (NonTensorData, MetaData)):
        return [NonTensorData(batch.data, batch_size=batch.batch_size[1:])] * len(batch)
    if isinstance(batch, TensorDictBase) and batch.batch_dims:
        entries = {key: _unbind(batch.get(key), batches, True) for key in batch.keys()}  # noqa: SIM118
        size, rest = batch.batch_size[0], batch.batch_size[1:]
        names = batch.names[1:] if any(batch.names[1:]) else None
        return [
            make_tensordict({key: rows[at] for key, rows in entries.items()}, rest, None, names)
            for at in range(size)
        ]
    if (isinstance(batch, torch.Tensor) or is_tensorclass(batch)) and batch.ndim:
        return list(batch.unbind(0))
    is_list = isinstance(batch, list) and lists_are_rows
    if is_list or isinstance(batch, range) or (isinstance(batch, np.ndarray) and batch.ndim):
        return list(batch)
    if isinstance(batch, (dict, tuple, list)) and batch:
        parts = batch.values() if isinstance(batch, dict) else batch
        columns = [_unbind(each, batches, lists_are_rows) for each in parts if each is not None]
        if len({len(rows) for rows in columns}) == 1:
            for at in (at for at, each in enumerate(parts) if each is None):
                columns.insert(at, [None] * len(columns[0]))
            return [_like(batch, row) for row in zip(*columns, strict=True)]
        raise ValueError(
            f"The batch's entries have {[len(rows) for rows in columns]} rows. Nothing was written."
        )
    raise ValueError(
        f"Cannot split this {type(batch).__name__} into rows: extend takes a list of rows, or a batch whose "
        "entries all have the batch's leading dimension. For a single row, use add. Nothing was written."
    )


def _like(container: Any, values: tuple[Any, ...]) -> Any:
    if isinstance(container, dict):
        return (OrderedDict if type(container) is OrderedDict else dict)(zip(container, values, strict=True))
    if isinstance(container, list):
        return list(values)
    return container._make(values) if hasattr(container, "_make") else values


CODEC = _core.Codec(sys.modules[__name__], getattr(torch.Tensor, "__dlpack_c_exchange_api__", None))
