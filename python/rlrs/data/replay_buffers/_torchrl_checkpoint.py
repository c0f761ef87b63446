"""Reading a directory that TorchRL's ``dumps`` wrote. Only its JSON and raw arrays are read, and no pickle.

The rows go into a table of their own, which is then restored like any checkpoint of ours.
"""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase

from rlrs._arguments import positive
from rlrs._torch import tree_leaves
from rlrs.data.replay_buffers._backend import Links, Options, Settings
from rlrs.data.replay_buffers._engine import FILE_NAME, DamagedTableError, EngineBackend, Table, blank_table
from rlrs.data.replay_buffers._indexing import is_batch, map_tensors

_BARE_TENSOR = "_-single-tensor-_"


def is_in(directory: Path) -> bool:
    return (directory / "buffer_metadata.json").exists() and not (directory / FILE_NAME).exists()


def _json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def _array(file: Path, dtype_name: str, shape: list[int]) -> torch.Tensor:
    """The file as a tensor, over a private mapping."""
    dtype = vars(torch).get(dtype_name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{file.name} has the unknown dtype {dtype_name!r}")
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    if file.stat().st_size != size:
        raise ValueError(f"{file.name} has {file.stat().st_size} bytes, but {dtype} {shape} takes {size}")
    return torch.from_numpy(np.memmap(file, np.uint8, "c")).view(dtype).view(shape)


def _tensordict(directory: Path) -> Any:
    meta = _json(directory / "meta.json")
    if "NonTensorStack" in meta["_type"] and isinstance(meta.get("data"), list):
        return NonTensorStack.from_list(meta["data"])
    if "shape" not in meta and (directory / "_tensordict").is_dir() and "NonTensor" not in meta["_type"]:
        return _tensordict(directory / "_tensordict")  # The fields of a tensorclass.
    if not meta["_type"].endswith(".TensorDict'>"):
        raise ValueError(f"{directory.name!r} is a {meta['_type']}, not tensors or plain data")
    # Names are looked up among the files that are there, so none can lead out of the directory.
    files = {name: file for file in directory.iterdir() for name in (file.name, unquote(file.name))}
    entries = {}
    for key, entry in meta.items():
        if isinstance(entry, dict) and "type" in entry:
            entries[key] = _tensordict(files[key])
        elif isinstance(entry, dict):
            if entry.get("is_nested"):
                raise ValueError(f"{key!r} is a nested tensor")
            name = f"{key}.memmap"
            entries[key] = _array(
                files[name] if all(entry["shape"]) else directory, entry["dtype"], entry["shape"]
            )
    return TensorDict(entries, meta["shape"])


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if set(node) == set(map(str, range(len(node)))):
        return tuple(_with_tuples(node[str(at)]) for at in range(len(node)))
    return {key: _with_tuples(value) for key, value in node.items()}


def _pytree_of(directory: Path, leaves: dict[str, Any]) -> Any:
    root: dict[str, Any] = {}
    for name, leaf in leaves.items():
        if "/" in name:
            raise ValueError(f"{name!r} is not the name of an entry")
        *parents, last = name.split(".")
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = _array(directory.joinpath(*parents, f"{last}.memmap"), leaf["dtype"], leaf["shape"])
    return root[_BARE_TENSOR] if _BARE_TENSOR in root else _with_tuples(root)


def _rows(directory: Path, ndim: int) -> tuple[Any, int, int, int]:
    """Every slot as one flat batch; the slots, how many are used, and how many there are to a time step."""
    meta = _json(directory / "storage_metadata.json")
    rows = _pytree_of(directory, meta["metadata"]) if meta["is_pytree"] else _tensordict(directory)
    shapes = {tuple(leaf.shape[:ndim]) for leaf in tree_leaves(rows, is_leaf=is_batch)}
    shape = shapes.pop()
    if shapes or len(shape) < ndim:
        raise ValueError(f"its rows do not have the {ndim} leading dimensions of this storage's ndim")
    if ndim > 1:
        rows = map_tensors(lambda each: each.flatten(0, ndim - 1), rows)
    return rows, positive("its size", math.prod(shape)), int(meta["len"]), math.prod(shape[1:])


def _priorities(directory: Path, used: int) -> tuple[dict[str, Any], torch.Tensor] | None:
    if not (directory / "sumtree.memmap").exists():
        return None
    meta = _json(directory / "sampler_metadata.json")
    masses = _array(directory / "sumtree.memmap", "float64", [int(meta["_max_capacity"])])[:used]
    if len(masses) < used or not (masses.isfinite() & (masses >= 0)).all():
        raise ValueError("some of its priorities are missing, negative or not finite")
    alpha, eps = float(meta["_alpha"]), float(meta["_eps"])
    # TorchRL keeps (p + eps) ** alpha, which with an alpha of 0 says nothing of p.
    priorities = (masses ** (1 / alpha) - eps).clamp_min(0) if alpha else torch.ones_like(masses)
    return {"alpha": alpha, "eps": eps, "beta": float(meta["_beta"])}, priorities


def read(backend: EngineBackend, ndim: int, directory: Path) -> tuple[Table, int | None, float | None]:
    """The checkpoint as a table that ``backend`` can restore, its batch size, and its sampler's beta."""
    try:
        rows, slots, used, envs = _rows(directory / "storage", ndim)
        cursor = int(_json(directory / "writer" / "metadata.json")["cursor"]) * envs
        if not (0 <= cursor < slots == used or 0 <= cursor == used < slots):
            raise ValueError(
                f"its cursor is at {cursor} with {used} of {slots} slots used, but no round-robin "
                f"writer leaves that with ndim={ndim}"
            )
        shaping, priorities = _priorities(directory / "sampler", used) or ({}, None)
        batch_size = _json(directory / "buffer_metadata.json")["batch_size"]
        batch_size = None if batch_size is None else positive("its batch_size", batch_size)
        if not 0 <= shaping.get("beta", 0) < math.inf:
            raise ValueError(f"its beta is {shaping['beta']}")
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise DamagedTableError(
            f"Cannot read TorchRL's checkpoint in {str(directory)!r}: {type(error).__name__}: {error}. "
            "Nothing was changed."
        ) from error

    def has_any(keys: Any) -> bool:
        return isinstance(rows, TensorDictBase) and any(rows.get(key, None) is not None for key in keys)

    def table_with(settings: Settings) -> Table:
        table = blank_table(slots, backend.table.on_disk, settings)
        if shaping:
            table.prioritize(shaping["alpha"], shaping["eps"])
        elif (known := backend.priorities()) is not None:
            table.prioritize(known.alpha, known.eps)
        options = Options(priority_key=backend.options.priority_key, own_keys=backend.options.own_keys)
        scratch = EngineBackend(table, options)

        def write(start: int, stop: int) -> None:
            if start < stop:
                part = map_tensors(lambda each: each[start:stop], rows)
                priority = None if priorities is None else priorities[start:stop]
                stream = torch.arange(start, stop) % envs if envs > 1 and not has_ids else None
                scratch.write(part, 1, priority, stream, 0)

        # In a ring that has wrapped, the first write only moves the cursor to the oldest row.
        write(0, cursor)
        if used == slots:
            scratch.end_episodes(None, 0)
            write(cursor, slots)
            write(0, cursor)
        return table

    settings, has_ids = backend.settings(), has_any(Links.id_keys)
    links = settings.links
    if links and not (links.store_once or links.across) and (has_ids or envs == 1) and has_any(links.id_keys):
        # Where their ids decide the links, that also shows which episodes have lost their start to the ring.
        table = table_with(dataclasses.replace(settings, links=None))
        try:
            table.require_links(links)
            return table, batch_size, shaping.get("beta")
        except ValueError as error:
            warnings.warn(f"TorchRL's rows are linked by their ids, perhaps falsely. {error}", stacklevel=4)
        del table
    return table_with(settings), batch_size, shaping.get("beta")
