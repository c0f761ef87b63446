"""Rows and buffers that the replay tests share."""

import multiprocessing
import os
import traceback

import torch
from tensordict import TensorDict

from rlrs.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

FORK = multiprocessing.get_context("fork")


def numbered(start, stop, **extra):
    x = torch.arange(start, stop)
    return TensorDict({"x": x, "next": {"y": x[:, None].repeat(1, 3).float()}, **extra}, [stop - start])


def buffer(capacity=10, **kwargs):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), **kwargs)


def prioritized(capacity=10, alpha=1.0, beta=1.0, **kwargs):
    return TensorDictPrioritizedReplayBuffer(
        alpha=alpha, beta=beta, storage=LazyTensorStorage(capacity), **kwargs
    )


def episode(name, start, stop, length=None, truncated=False):
    """Steps ``start`` to ``stop`` of an episode that has ``length`` steps, or never ends."""
    t = torch.arange(start, stop)
    done = (t == (-1 if length is None else length - 1))[:, None]
    obs = (name * 1000 + t).float()[:, None]
    following = {
        "obs": obs + 1,
        "reward": torch.ones(len(t), 1),
        "done": done,
        "terminated": done & (not truncated),
    }
    return TensorDict({"name": torch.full_like(t, name), "t": t, "obs": obs, "next": following}, [len(t)])


def _report(pipe, function, args):
    torch.set_num_threads(1)
    try:
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


class Child:
    """Runs ``function`` in another process. ``result`` returns what it did, or fails with its traceback."""

    def __init__(self, function, *args, context=FORK):
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_report, args=(theirs, function, args), daemon=True)
        self.process.start()
        theirs.close()

    def result(self, timeout=120):
        try:
            assert self._pipe.poll(timeout), "the child process hangs"
            succeeded, value = self._pipe.recv()
        finally:
            self.kill()
        assert succeeded, value
        return value

    def signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()


def in_child(function, *args, context=FORK):
    return Child(function, *args, context=context).result()
