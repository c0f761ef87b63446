"""A CUDA graph's behaviour on CPU tensors, for the tests of all but the calls of CUDA itself."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlrs._capture import _branches, _cuda, _recording


class Graph(TorchDispatchMode):
    """Capturing changes nothing, and each replay uses the same memory.

    Jobs run as far from their recorded order as their lanes and waits allow, so a missing wait shows.
    """

    def __init__(self, jobs, device, earlier):
        super().__init__()
        calls, needs, last = [], [], {}
        for number, job in enumerate(jobs):
            self.calls = []
            with torch.random.fork_rng(), self:
                job.work()
            # On a GPU, a kernel's place in the random stream is fixed when it is captured.
            is_random = any(torch.Tag.nondeterministic_seeded in call[0].tags for call in self.calls)
            queues = [job.lane, "random"] if is_random else [job.lane]
            needs.append({*job.after, *(last[each] for each in queues if each in last)})
            last |= dict.fromkeys(queues, number)
            calls.append(self.calls)
        self.calls, done = [], set()
        while len(done) < len(jobs):
            number = max(at for at, each in enumerate(needs) if at not in done and each <= done)
            done.add(number)
            self.calls += calls[number]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        zeros = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        result = args[0] if func._schema.is_mutable else func(*zeros[0], **zeros[1])
        self.calls.append((func, args, kwargs, [] if func._schema.is_mutable else tree_leaves(result)))
        return None if not func._schema.returns else result

    def replay(self):
        for func, args, kwargs, fixed in self.calls:
            for to, made in zip(fixed, tree_leaves(func(*args, **kwargs)), strict=False):
                to.copy_(made)


class Stages(_cuda.Stages):
    """Takes only an optimizer's numbers and step counts, and what comes of them, to be on the CPU."""

    def __init__(self, trace, *others):
        steps = [op for op in trace.ops if op.name in ("adam", "rmsprop", "sgd")]
        self.on_host = {op.args[1].buffer for op in steps}
        self.on_host |= {member[2].buffer for op in steps if op.name != "sgd" for member in op.args[2]}
        super().__init__(trace, *others)

    def _add(self, op):
        if op.inputs() and all(map(self.is_on_host, op.inputs())):
            self.on_host |= {ref.buffer for ref in op.results if ref}
        super()._add(op)

    def is_on_host(self, ref):
        return ref.buffer in self.on_host


def install(monkeypatch):
    prepare = _recording.Recording.prepare

    def on_stand_in(recording, copies):
        recording._is_on_gpu = True
        prepare(recording, copies)

    monkeypatch.setattr(_branches, "graph_of", Graph)
    monkeypatch.setattr(_cuda, "Stages", Stages)
    monkeypatch.setattr(_cuda.GraphRunner, "_find_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(_cuda.GraphRunner, "_follow_stream", lambda _: None)
    monkeypatch.setattr(_recording.Recording, "prepare", on_stand_in)
