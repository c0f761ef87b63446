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
from rlrs.data import LazyStackStorage, RateLimitedReplayBuffer, ReplayBuffer, TensorDictReplayBuffer
from rlrs.data.replay_buffers._assembly import Parts
from rlrs.data.replay_buffers._backend import Backend, Options, Unsupported, require
from rlrs.data.replay_buffers._device.shelf import ONE_PROCESS
from rlrs.data.replay_buffers._presets import BUFFERS
from rlrs.data.replay_buffers._storage import TableStorage, backend_of
from rlrs.integrations.ray._backend import LACKS, ShardedBackend
from rlrs.integrations.ray._cluster import Cluster, connect


class ShardedStorage(TableStorage):
    """The storage ``like``, once on each node."""

    scratch_dir = None

    def __init__(self, like: Any, cluster: Cluster) -> None:
        self._attach(None, "auto" if like._follows_rows else like.device, like.ndim)  # type: ignore[arg-type]
        self._cluster, self._lazy = cluster, isinstance(like, LazyStackStorage)

    def _backend(self, options: Options, after: Backend | None) -> Backend:
        return ShardedBackend(self._cluster, options)

    def view(self, key: Any = None) -> NoReturn:
        raise NotImplementedError("The rows are on several machines, so they have no view. Use rb[key].")

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise NotImplementedError("A RayReplayBuffer cannot be copied. Save it with dumps, and load another.")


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

    _home: int | None = None
    samples_per_insert = RateLimitedReplayBuffer.samples_per_insert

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
        if replay_buffer_cls not in BUFFERS.values():
            raise NotImplementedError(
                f"replay_buffer_cls must be one of rlrs's own classes, not {replay_buffer_cls!r}. "
                "To change a method, subclass RayReplayBuffer."
            )
        # It starts as the local buffer, whose empty table each shard copies, and then moves to the shards.
        local = replay_buffer_cls(**kwargs)
        if not backend_of(local.storage).is_on_host:
            raise Unsupported(ONE_PROCESS)
        self._adds_keys = isinstance(local, TensorDictReplayBuffer)
        self.__setstate__(local.__getstate__())
        require(self._parts().needs(self._options(), self._steps, self._prefetch), LACKS)
        if len(local) or getattr(local.storage, "scratch_dir", None) is not None:
            raise ValueError(
                "The storage only describes each shard, so it must be empty and have no scratch_dir. "
                "Give scratch_dir to RayReplayBuffer itself."
            )
        connect(ray_init_config)
        directory = None if scratch_dir is None else Path(scratch_dir).absolute()
        blank: Any = backend_of(local.storage)
        self._cluster = Cluster(blank, _choose_nodes(nodes), directory, remote_config or {}, shard_timeout)
        atexit.register(self._cluster.close)
        super()._assemble(self._parts()._replace(storage=ShardedStorage(local.storage, self._cluster)), True)

    def _assemble(self, parts: Parts, moves: bool = False) -> NoReturn:
        raise NotImplementedError(
            "A RayReplayBuffer keeps the storage, writer and sampler that it was built with."
        )

    def _connect(self) -> None:
        super()._connect()
        if isinstance(self._backend, ShardedBackend):
            self._backend.home = self._home

    def _notes(self, parts: Parts) -> dict[str, Any]:
        """A shard that is opened by itself is the local buffer."""
        return json.loads(self._cluster.settings.notes) | {"sampler": parts.notes()["sampler"]}

    def __getstate__(self) -> dict[str, Any]:
        # Copies of one generator must not draw the same batches.
        restore, arguments = self._seeds.share()
        return super().__getstate__() | {"_seeds": restore(*arguments)}

    @property
    def nodes(self) -> list[str]:
        """The id of each shard's node."""
        return list(self._cluster.nodes)

    def shard_lengths(self) -> list[int | None]:
        """The rows that each shard holds; None for one that does not answer."""
        states = self._cluster.states()
        return [states[shard].counts.rows if shard in states else None for shard in range(len(self.nodes))]

    def writing_to(self, shard: int) -> RayReplayBuffer:
        """Another handle on this buffer, whose writes go to ``shard`` from whichever node it is on."""
        if shard not in range(len(self.nodes)):
            raise IndexError(f"This buffer has shards 0 to {len(self.nodes) - 1}, but got {shard!r}.")
        handle = copy.copy(self)
        handle._home = shard
        handle._connect()
        return handle

    def update_tensordict_priority(self, data: Any) -> None:
        if self._priority_key is None:
            raise TypeError("This needs a replay_buffer_cls of TensorDicts. Use update_priority here.")
        super().update_tensordict_priority(data)

    def close(self) -> None:
        """Ends the shards' actors, for every handle, and removes shards that have no ``scratch_dir``."""
        self._drawer.discard()
        self._cluster.close()

    def __repr__(self) -> str:
        sizes = f"shards={len(self.nodes)}, max_size={self._cluster.shard_capacity}"
        return (
            f"RayReplayBuffer({sizes}, sampler={type(self._sampler).__name__}, batch_size={self.batch_size})"
        )
