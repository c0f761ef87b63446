"""A replay buffer whose table is spread over the nodes of a Ray cluster."""

from __future__ import annotations

import atexit
import copy
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import ray

from rlrs._arguments import require_defaults
from rlrs.data import PrioritizedSampler, RandomSampler, ReplayBuffer, TensorDictReplayBuffer
from rlrs.data.replay_buffers import Storage
from rlrs.data.replay_buffers._indexing import _slots
from rlrs.data.replay_buffers._keys import is_key
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL
from rlrs.integrations.ray._port import ShardedPort
from rlrs.integrations.ray._table import ShardedTable, connect

__all__ = ["RayReplayBuffer"]


class ShardedStorage(Storage):
    """The storage ``like``, once on each node."""

    def __init__(self, like: Storage, table: ShardedTable) -> None:
        vars(self).update(vars(like), _table=table, _heterogeneous=like._heterogeneous, _layout=like._layout)
        self._home: int | None = None

    def _port(self, after: Any = None, **options: Any) -> Any:
        options = {"numpy": self._output == "numpy", "allow_pickle": self._allow_pickle, **options}
        return ShardedPort(self._table, options, self._home)  # type: ignore[arg-type]

    def view(self, key: Any = None) -> NoReturn:
        raise NotImplementedError("The rows are on several machines, so they have no view. Use rb[key].")

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise NotImplementedError("A RayReplayBuffer cannot be copied. Save it with dumps, and load another.")


def _check_shardable(buffer: ReplayBuffer) -> None:
    if type(buffer.sampler) not in (RandomSampler, PrioritizedSampler):
        raise NotImplementedError(
            f"RayReplayBuffer needs a RandomSampler or PrioritizedSampler, but got {buffer.sampler!r}."
        )
    if buffer._limits is not None or buffer._reserves:
        raise NotImplementedError("RayReplayBuffer does not implement a rate_limiter or samples_per_insert.")
    if not type(buffer).__module__.startswith("rlrs."):
        raise NotImplementedError(
            f"replay_buffer_cls must be one of rlrs's own classes, not {type(buffer).__name__}."
        )
    if len(buffer) or buffer.storage.scratch_dir is not None:
        raise ValueError(
            "The storage only describes each shard, so it must be empty and have no scratch_dir. "
            "Give scratch_dir to RayReplayBuffer itself."
        )


def _choose_nodes(nodes: Sequence[str] | None) -> list[str]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    known = sorted(node["NodeID"] for node in alive)
    if nodes is None:
        # A head node is often given no CPUs, to keep work off it.
        return sorted(node["NodeID"] for node in alive if node["Resources"].get("CPU")) or known
    if not nodes or len(set(nodes)) < len(nodes) or not set(nodes) <= set(known):
        raise ValueError(f"nodes must be different ids of live nodes, among {known}, but got {nodes!r}.")
    return list(nodes)


class RayReplayBuffer(TensorDictReplayBuffer):
    """A buffer with one table, a shard, on each node. Ray tasks and actors that get it share it.

    A process writes to its own node's shard through shared memory. A batch is drawn from all shards, as if
    one table held their rows. Slot ``s`` of shard ``k`` has the index ``k * max_size + s``.

    Args:
        replay_buffer_cls: the local buffer that it behaves as.
        ray_init_config: the arguments of ``ray.init``, if Ray has not been started.
        remote_config: Ray's options for each shard's actor.
        nodes: the ids of the nodes that get a shard; by default all that have CPUs.
        scratch_dir: a directory on each node, which keeps its shard after ``close``. By default the shards
            are in the nodes' temporary folders, and ``close`` removes them.
        shard_timeout: the seconds after which a silent shard is reported and left out, until it answers.
        **kwargs: the arguments of ``replay_buffer_cls``. Its ``storage`` describes each shard.
    """

    _shards: ShardedTable

    def __init__(
        self,
        *,
        replay_buffer_cls: type[ReplayBuffer] = ReplayBuffer,
        ray_init_config: Mapping[str, Any] | None = None,
        remote_config: Mapping[str, Any] | None = None,
        transport: str = "auto",
        nodes: Sequence[str] | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        shard_timeout: float = 30.0,
        **kwargs: Any,
    ) -> None:
        require_defaults("RayReplayBuffer", transport=("auto" if transport == "ray" else transport, "auto"))
        if not 0 < shard_timeout < math.inf:
            raise ValueError(f"shard_timeout must be finite and positive, but got {shard_timeout!r}.")
        model = replay_buffer_cls(**kwargs)
        _check_shardable(model)
        connect(ray_init_config)
        directory = None if scratch_dir is None else Path(scratch_dir).absolute()
        shards = ShardedTable(
            model._table, _choose_nodes(nodes), directory, remote_config or {}, shard_timeout
        )
        atexit.register(shards.close)
        # From here on it is the local buffer, over another table.
        vars(self).update(vars(model), _adds_keys=model._adds_keys, _shards=shards, _table=shards)
        self._storage = ShardedStorage(model.storage, shards)
        if isinstance(self._sampler, PrioritizedSampler):
            vars(self._sampler).update(_table=shards, _storage=self._storage)
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        # Copies of one generator must not draw the same batches.
        restore, arguments = self._seeds._share()
        return super().__getstate__() | {"_seeds": restore(*arguments)}

    @property
    def nodes(self) -> list[str]:
        """The id of each shard's node."""
        return list(self._shards.nodes)

    def shard_lengths(self) -> list[int | None]:
        """The rows that each shard holds; None for one that does not answer."""
        states = self._shards.states()
        return [states[shard].rows if shard in states else None for shard in range(len(self.nodes))]

    def writing_to(self, shard: int) -> RayReplayBuffer:
        """Another handle on this buffer, whose writes go to ``shard`` from whichever node it is on."""
        if shard not in range(len(self.nodes)):
            raise IndexError(f"This buffer has shards 0 to {len(self.nodes) - 1}, but got {shard!r}.")
        handle = copy.copy(self)
        handle._storage = copy.copy(self._storage)
        vars(handle._storage).update(_home=shard)
        handle._connect()
        return handle

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Replaces stored rows. It cannot append, since the next slot depends on the shard written to."""
        if not is_key(index):
            used = self._table.used()
            if not (_slots(index, used)[0] < used).any():
                raise IndexError(f"No row is stored at {index!r}. Write new rows with add or extend.")
        super().__setitem__(index, rows)

    def update_tensordict_priority(self, data: Any) -> None:
        if self._priority_key is None:
            raise TypeError("This needs a replay_buffer_cls of TensorDicts. Use update_priority here.")
        super().update_tensordict_priority(data)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Has each shard save its rows and priorities in ``path/shard-K``, as its own node sees that path."""
        notes = json.loads(self._shards.settings())["notes"]
        self._shards.on_files("save", Path(path).absolute(), json.dumps(notes))

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Has each shard load what ``dumps`` saved, once every shard has found its part whole."""
        directory = Path(path).absolute()
        if (directory / f"shard-{len(self.nodes)}").exists():
            raise ValueError(f"The checkpoint has more shards than this buffer's {len(self.nodes)}.")
        self._shards.on_files("check", directory)
        if not allow_pickle and any(self._shards.on_files("holds_pickles", directory)):
            raise ValueError(PICKLE_REFUSAL)
        self._discard_prefetched()
        self._shards.on_files("restore", directory)

    save = dump = dumps
    load = loads

    def state_dict(self) -> NoReturn:
        raise NotImplementedError("A RayReplayBuffer has no state_dict. Use dumps and loads.")

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> NoReturn:
        self.state_dict()

    def set_sampler(self, sampler: Any) -> NoReturn:
        raise NotImplementedError("A RayReplayBuffer keeps the sampler that it was built with.")

    def close(self) -> None:
        """Ends the shards' actors, for every handle, and removes shards that have no ``scratch_dir``."""
        self._discard_prefetched()
        self._shards.close()

    def __repr__(self) -> str:
        sizes = f"shards={len(self.nodes)}, max_size={self._shards.shard_capacity}"
        return (
            f"RayReplayBuffer({sizes}, sampler={type(self._sampler).__name__}, batch_size={self._batch_size})"
        )
