"""The actors of a buffer's shards: starting them, asking them, and going on without those that are lost."""

from __future__ import annotations

import contextlib
import functools
import time
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlrs.data.replay_buffers._engine import EngineBackend
from rlrs.integrations.ray._shard import Shard, State
from rlrs.integrations.ray._wire import pack, unpack

#: The name of a method of ``Shard``, and its arguments.
Request = tuple[Any, ...]

# A node may have to start Python and import torch before its shard first answers.
_START_SECONDS = 300.0


class LostNodeWarning(RuntimeWarning):
    """A shard or a collector's worker has stopped answering, and the work goes on without it."""


def connect(ray_init_config: Mapping[str, Any] | None) -> None:
    if not ray.is_initialized():
        ray.init(**(ray_init_config or {}))
    elif ray_init_config:
        raise ValueError("Ray is running already, so ray_init_config would have no effect. Leave it out.")


def pinned_to(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def shard_directory(directory: Path, shard: int) -> Path:
    return directory / f"shard-{shard}"


class Cluster:
    """A pickled copy uses the same shards.

    Args:
        blank: an empty table, whose capacity and settings each shard gets.
        nodes: the id of each shard's node.
        scratch_dir: where on its node each shard is kept; by default in a temporary folder, until ``close``.
        options: Ray's options for the actors.
        timeout: the seconds after which a silent shard is left out.
    """

    def __init__(
        self,
        blank: EngineBackend,
        nodes: list[str],
        scratch_dir: Path | None,
        options: Mapping[str, Any],
        timeout: float,
    ) -> None:
        self.nodes, self.shard_capacity, self.settings = nodes, blank.capacity, blank.settings()
        self._temporary, self._timeout = scratch_dir is None, timeout
        self._closed = False
        #: The shards left out, each with a call that ends when it answers; None once it is dead for good.
        self._away: dict[int, Any] = {}
        self._directories = [
            f"rlrs-{uuid.uuid4().hex}" if scratch_dir is None else str(shard_directory(scratch_dir, shard))
            for shard in range(len(nodes))
        ]
        actor = ray.remote(Shard)
        options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, **options}
        self.actors = [
            actor.options(**options | pinned_to(node)).remote(directory)
            for node, directory in zip(nodes, self._directories, strict=True)
        ]
        request = pack(("create", (blank.capacity, blank.table.to_bytes(None))))
        try:
            replies = ray.get([actor.serve.remote(request) for actor in self.actors], timeout=_START_SECONDS)
            self._directories = [_result(reply) for reply in replies]
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "local"}
        return state | {"_away": {}}

    @functools.cached_property
    def local(self) -> dict[int, Shard]:
        """The shards on this process's node."""
        here = ray.get_runtime_context().get_node_id()
        return {at: Shard(self._directories[at]) for at, node in enumerate(self.nodes) if node == here}

    def live(self) -> list[int]:
        if self._closed:
            raise RuntimeError("This RayReplayBuffer has been closed. Make a new one.")
        for shard, probe in list(self._away.items()):
            if probe is not None and ray.wait([probe], timeout=0)[0]:
                self._away[shard] = None
                with contextlib.suppress(RayError):
                    ray.get(probe)
                    self._away.pop(shard, None)
        return [shard for shard in range(len(self.nodes)) if shard not in self._away]

    def _leave_out(self, shard: int, error: Exception) -> None:
        self._away[shard] = self.actors[shard].serve.remote(pack(("state", ())))
        silent = isinstance(error, GetTimeoutError)
        cause = f"has not answered for {self._timeout} s" if silent else f"is lost ({type(error).__name__})"
        warnings.warn(
            f"Shard {shard}, on node {self.nodes[shard]}, {cause}. Its rows are left out until it answers.",
            LostNodeWarning,
            stacklevel=2,
        )

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """The answers of those shards that are there. Ray repeats a request that a restart interrupts."""
        live = self.live()
        pending = {
            shard: self.actors[shard].serve.remote(pack((request[0], request[1:])))
            for shard, request in requests.items()
            if shard in live and shard not in self.local
        }
        answers = {
            shard: getattr(self.local[shard], request[0])(*request[1:])
            for shard, request in requests.items()
            if shard in self.local
        }
        deadline = time.monotonic() + self._timeout
        for shard, reply in pending.items():
            try:
                data = ray.get(reply, timeout=max(deadline - time.monotonic(), 0.05))
            except RayError as error:
                self._leave_out(shard, error)
            else:
                answers[shard] = _result(data)
        if not answers and len(self._away) == len(self.nodes):
            raise ConnectionError(f"None of this buffer's {len(self.nodes)} shards answers.")
        return dict(sorted(answers.items()))

    def ask_all(self, *request: Any) -> dict[int, Any]:
        return self.ask(dict.fromkeys(range(len(self.nodes)), request))

    def write(self, shard: int, method: str, *arguments: Any) -> Any:
        """Runs a request at most once, since a write that was repeated would store its rows twice."""
        if shard in self.local:
            return getattr(self.local[shard], method)(*arguments)
        reply = self.actors[shard].serve.options(max_task_retries=0).remote(pack((method, arguments)))
        try:
            data = ray.get(reply, timeout=self._timeout)
        except RayError as error:
            self._leave_out(shard, error)
            raise ConnectionError(
                f"Shard {shard} did not confirm a write, so its rows may or may not be stored."
            ) from error
        return _result(data)

    def on_checkpoint(self, method: str, sources: Sequence[Any], *arguments: Any) -> list[Any]:
        """Has every shard work on its part of a checkpoint, for as long as that takes."""
        live, answers = self.live(), []
        if len(live) < len(self.nodes):
            raise ConnectionError(f"A checkpoint needs every shard, but {sorted(self._away)} do not answer.")
        for shard in live:
            given = (sources[shard], *arguments)
            if shard in self.local:
                answers.append(getattr(self.local[shard], method)(*given))
            else:
                answers.append(_result(ray.get(self.actors[shard].serve.remote(pack((method, given))))))
        return answers

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        vars(self).pop("local", None)
        if not ray.is_initialized():
            return
        if self._temporary:
            removals = [actor.serve.remote(pack(("remove", ()))) for actor in self.actors]
            ray.wait(removals, num_returns=len(removals), timeout=self._timeout)
        for actor in self.actors:
            ray.kill(actor)

    def states(self) -> dict[int, State]:
        return self.ask_all("state")


def _result(reply: bytes) -> Any:
    value, error = unpack(reply)
    if error is not None:
        raise error
    return value
