"""Worker processes: each makes one object, and calls its methods for the parent.

A request is one byte, and so is a reply; a pickle follows the bytes that need one.
"""

from __future__ import annotations

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
import random
import select
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from multiprocessing import reduction, util
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rlrs import _start_method
from rlrs._torch import untyped, when_cuda_starts
from rlrs.envs._shared_memory import Block

TICK, _CALL, _BLOCK, _CLOSE = b"t", b"c", b"b", b"x"
_NOTHING, _VALUE, _ERROR = b"n", b"v", b"e"
# A worker's own children can hold its pipe open after it dies, so a wait also asks whether it is alive.
_CHECK_MILLISECONDS = 200


class WorkerDied(RuntimeError):
    """A worker process ended without being asked to."""


class _SharingPickler(cloudpickle.Pickler):
    """Takes closures, as cloudpickle does, and keeps shared things shared, as multiprocessing does."""

    every_tensor = False

    def reducer_override(self, obj: Any) -> Any:
        reducer = reduction.ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        if isinstance(obj, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            memory = untyped(obj)
            shares = memory.device.type == "cpu" and (self.every_tensor or memory.is_shared())
        else:
            shares = not callable(obj)
        return reducer(obj) if shares and reducer is not None else super().reducer_override(obj)


def _dumps(value: Any, every_tensor: bool = False) -> bytes:
    buffer = io.BytesIO()
    pickler = _SharingPickler(buffer)
    pickler.every_tensor = every_tensor
    pickler.dump(value)
    return buffer.getvalue()


class WithSharedTensors:
    """Arrives in a worker as ``value``, with its tensors moved to shared memory instead of copied."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (_dumps(self._value, every_tensor=True),)


def _refuse(name: str, reason: str, **kwargs: Any) -> Any:
    raise RuntimeError(
        f"{name!r} is registered in the parent process, but could not be sent to this worker: {reason}. "
        "Register it in the function that makes the environment."
    )


def registered_ids(dumps: Callable[[Any], bytes]) -> dict[str, bytes | str]:
    """Each id's pickled spec, or the reason why it has none. Such an id only fails where it is used."""
    specs: dict[str, bytes | str] = {}
    for name, spec in list(gymnasium.registry.items()):
        try:
            specs[name] = dumps(spec)
        except Exception as error:
            specs[name] = repr(error)
    return specs


def register_ids(specs: dict[str, bytes | str]) -> None:
    """Make this process know the ids of ``registered_ids`` as their sender does."""
    # A package that is imported later registers its own ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for name, spec in specs.items():
        if isinstance(spec, bytes):
            try:
                gymnasium.registry[name] = pickle.loads(spec)
                continue
            except Exception as error:
                spec = repr(error)
        gymnasium.registry.setdefault(name, EnvSpec(name, functools.partial(_refuse, name, spec)))


class _Recipe:
    """Pickled while the process starts, which is when handles can be passed; unpickled when it is called.

    It brings along the ids that are registered with Gymnasium, which only a fork would inherit.
    """

    def __init__(self, make: Callable[[], Any] | bytes, ids: dict[str, bytes | str] | None = None) -> None:
        self._make, self._ids = make, ids

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recipe, (_dumps(self._make), registered_ids(_dumps))

    def __call__(self) -> Any:
        make = pickle.loads(self._make) if isinstance(self._make, bytes) else self._make
        if self._ids:
            register_ids(self._ids)
        return make()


def start_method(may_fork: bool = True) -> str:
    """The one that the process has chosen, or else the quickest that is safe.

    Once CUDA has started here, a fork could not use it, so that choice is passed over.
    """
    chosen, may_fork = _start_method.chosen(), may_fork and not torch.cuda.is_initialized()
    if chosen is not None and (may_fork or chosen != "fork"):
        return chosen
    return "forkserver" if _can_preload() else "spawn"


def _can_preload() -> bool:
    """A fork server can import torch once for all workers. CUDA and macOS do not survive its forks then."""
    return sys.platform == "linux" and not torch.cuda.is_available()


def _context(method: str | None) -> Any:
    method = method or start_method()
    if method == "forkserver" and _can_preload():
        multiprocessing.set_forkserver_preload(["rlrs.collectors"])
    return multiprocessing.get_context(method)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def current_gpu() -> int:
    """The index that "cuda" stands for in this thread. Asking does not start CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def use_gpu(index: int) -> None:
    """Let "cuda" stand for that index in a new thread or process, where it would be 0."""
    if index:
        when_cuda_starts(functools.partial(torch.cuda.set_device, index))


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _reply(connection: Connection, function: Callable[..., Any], *args: Any) -> None:
    try:
        value = function(*args)
        kind, payload = (_NOTHING, b"") if value is None else (_VALUE, cloudpickle.dumps(value))
    except Exception as error:
        try:
            cause = pickle.loads(cloudpickle.dumps(error))
        except Exception:
            cause = None
        kind, payload = _ERROR, cloudpickle.dumps((cause, traceback.format_exc()))
    os.write(connection.fileno(), kind)
    if payload:
        connection.send_bytes(payload)


def _serve(
    connection: Connection, recipe: _Recipe, seed: int, threads: int, environ: dict[str, str], gpu: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends its workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environ)
    torch.set_num_threads(threads)
    use_gpu(gpu)
    seed_everything(seed)
    made: list[Any] = []

    def call(message: bytes, *first: Any) -> Any:
        name, args = pickle.loads(message)
        return getattr(made[0], name)(*first, *args)

    descriptor = connection.fileno()
    with contextlib.suppress(EOFError, ConnectionError):
        _reply(connection, lambda: made.append(recipe()))
        while made and (request := os.read(descriptor, 1)) not in (_CLOSE, b""):
            if request == TICK:
                _reply(connection, made[0].tick)
            elif request == _CALL:
                _reply(connection, call, connection.recv_bytes())
            else:
                handle = reduction.recv_handle(connection)
                _reply(connection, call, connection.recv_bytes(), Block(os.fstat(handle).st_size, handle))
    for served in made:
        served.close()


class Worker:
    """The parent's end. Each request has one reply, and so has the start; ``receive`` takes them in order."""

    def __init__(
        self, make: Callable[[], Any], name: str, *, method: str | None, threads: int, daemon: bool = False
    ) -> None:
        context = _context(method)
        self._connection, theirs = context.Pipe()
        seed = int(torch.randint(2**62, ()))
        arguments = (theirs, _Recipe(make), seed, threads, dict(os.environ), current_gpu())
        self.name, self.started = name, False
        self.process = context.Process(target=_serve, args=arguments, name=name, daemon=daemon)
        with theirs:
            try:
                self.process.start()
            except BrokenPipeError:
                raise self._died_at_start("ended") from None
        self._descriptor = self._connection.fileno()
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def send(self, request: bytes) -> None:
        """Make a request. ``TICK`` asks for ``tick()``, with no pickle."""
        try:  # noqa: SIM105 (this runs at every step, and `suppress` costs more than the write)
            os.write(self._descriptor, request)
        except ConnectionError:  # If the worker has died, `receive` says so.
            pass

    def call(self, name: str, *args: Any, block: Block | None = None) -> None:
        """Ask for a call of a method, whose first argument is ``block`` if there is one."""
        payload = cloudpickle.dumps((name, args))
        self.send(_CALL if block is None else _BLOCK)
        with contextlib.suppress(ConnectionError):
            if block is not None:
                reduction.send_handle(self._connection, block.descriptor, self.process.pid)
            self._connection.send_bytes(payload)

    def fileno(self) -> int:
        return self._descriptor

    def _died_at_start(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name} {how} while starting; its own error, if any, is printed above. A script that "
            'starts workers needs an `if __name__ == "__main__":` guard.'
        )

    def _death(self) -> RuntimeError:
        self.process.join(2)
        code = self.process.exitcode
        if code is not None and code < 0:
            names = {member.value: member.name for member in signal.Signals}
            return WorkerDied(f"{self.name} was killed by {names.get(-code, f'signal {-code}')}.")
        how = f"exited with code {code}"
        return WorkerDied(f"{self.name} {how}.") if self.started else self._died_at_start(how)

    def has_news(self, milliseconds: int = 0) -> bool:
        """Whether ``receive`` would return or raise at once."""
        return bool(self._poll.poll(milliseconds)) or not self.process.is_alive()

    def receive(self) -> Any:
        """The next reply. An exception in the worker is raised here, with its traceback."""
        while not self.has_news(_CHECK_MILLISECONDS):
            pass
        return self.read()

    def read(self) -> Any:
        """``receive``, once there is news."""
        if not self._poll.poll(0):
            raise self._death()
        try:
            kind = os.read(self._descriptor, 1)
            payload = None if kind == _NOTHING else self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        self.started = True
        if payload is None:
            return None
        if kind == _VALUE:
            return pickle.loads(payload)
        cause, trace = pickle.loads(payload)
        raise RuntimeError(f"{self.name} raised an exception.\n\n{trace.rstrip()}") from cause

    def ask_to_close(self) -> None:
        if not self._connection.closed:
            self.send(_CLOSE)
            self._connection.close()
            self._descriptor = -1


def receive_all(workers: list[Worker]) -> list[Any]:
    """One reply from each. A failure is raised soon, even behind a worker that is slow or stuck."""
    replies = {}
    for worker in workers:
        while worker not in replies:
            if worker.has_news(_CHECK_MILLISECONDS):
                replies[worker] = worker.read()
            else:
                replies |= {each: each.read() for each in workers if each not in replies and each.has_news()}
    return [replies[worker] for worker in workers]


def with_news(workers: list[Worker]) -> list[Worker]:
    """Those whose ``receive`` would not wait. After a short while with none, an empty list."""
    ready = wait(workers, _CHECK_MILLISECONDS / 1000)  # type: ignore[arg-type]
    return [worker for worker in workers if worker in ready or not (ready or worker.process.is_alive())]


def stop(workers: Iterable[Worker], grace: float) -> None:
    """End the workers: ask, wait ``grace`` seconds for them to close their simulators, then kill."""
    remaining = list(workers)
    deadline = time.monotonic() + grace
    try:
        for worker in remaining:
            worker.ask_to_close()
        for worker in remaining:
            worker.process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for worker in remaining:
            if worker.process.is_alive():
                worker.process.kill()
            worker.process.join()
            # This closes the pipes that watch it. `Process.close` would hide its exit code too.
            worker.process._popen.close()


def stop_with(owner: Any, workers: list[Worker], grace: float = 1.0) -> None:
    """Stop whoever is then in ``workers`` when ``owner`` is collected, or when the interpreter exits."""
    # With a priority, it runs before multiprocessing waits for its children.
    util.Finalize(owner, stop, (workers, grace), exitpriority=10)
