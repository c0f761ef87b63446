"""A CUDA graph with branches, so that operations which do not need each other run side by side.

A small network's kernels each use a corner of the card, and in one line their latencies add up.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rlrs import _torch
from rlrs._capture._trace import Op

#: Each has a stream, for which cuBLAS keeps a workspace.
LANES = 4
# In the time of an elementwise kernel.
_COSTS = {"mm": 3, "addmm": 3, "bmm": 3, "baddbmm": 3, "convolution": 10, "convolution_backward": 20}
#: Held while a graph is made. Meanwhile torch refuses other threads' random numbers on the GPU.
GRAPHING = threading.RLock()


class Job(NamedTuple):
    work: Callable[[], None]
    #: The jobs of one lane run in their order.
    lane: int
    #: The numbers of the jobs in other lanes that must finish first.
    after: list[int]


def jobs_of(ops: list[Op], work: Callable[[Op], None], home: Callable[[int], int], lanes: int) -> list[Job]:
    """Each operation in the lane where it can start first. Buffers that share memory have one ``home``."""
    jobs: list[Job] = []
    ends: list[int] = []
    # For each job, and each lane: the last job there that is known to finish before it, or is itself.
    known: list[list[int]] = []
    last, writer, readers = [-1] * lanes, dict[int, int](), dict[int, list[int]]()
    for number, op in enumerate(ops):
        read = {home(ref.buffer) for ref in op.inputs()}
        written = {home(ref.buffer) for ref in (*op.written, *op.results) if ref}
        needs = {writer[each] for each in read | written if each in writer}
        needs.update(reader for each in written for reader in readers.pop(each, ()))
        ready = max((ends[each] for each in needs), default=0)
        free = [ends[each] if each >= 0 else 0 for each in last]
        lane = min(range(lanes), key=lambda at: (max(free[at], ready), last[at] not in needs, -free[at]))
        seen, after = [*known[last[lane]]] if last[lane] >= 0 else [-1] * lanes, []
        for each in sorted(needs, reverse=True):
            if seen[jobs[each].lane] < each:
                after.append(each)
                seen = list(map(max, seen, known[each]))
        seen[lane] = last[lane] = number
        known.append(seen)
        ends.append(max(free[lane], ready) + _COSTS.get(op.operator.name if op.operator else "", 1))
        jobs.append(Job(functools.partial(work, op), lane, after))
        writer.update(dict.fromkeys(written, number))
        for each in read - written:
            readers.setdefault(each, []).append(number)
    return jobs


@functools.cache
def _stream(device: torch.device, lane: int) -> Any:
    return torch.cuda.Stream(device)


def _enqueue(jobs: list[Job], streams: list[Any]) -> None:
    """The branches leave the first stream, and join it again even after an error."""
    awaited = {number for job in jobs for number in job.after}
    events: dict[int, Any] = {}
    for stream in streams[1:]:
        stream.wait_stream(streams[0])
    try:
        for number, job in enumerate(jobs):
            torch.cuda.set_stream(stream := streams[job.lane])
            for each in job.after:
                stream.wait_event(events[each])
            job.work()
            if number in awaited:
                events[number] = stream.record_event()
    finally:
        torch.cuda.set_stream(streams[0])
        for stream in streams[1:]:
            streams[0].wait_stream(stream)


def _recover(device: torch.device, pool: Any) -> None:
    """After a capture that CUDA gave up, torch's allocator and generator take it to be under way."""
    with contextlib.suppress(RuntimeError):  # It has ended after all.
        _torch.leave_graph_pool(device.index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), None, _stream(device, 0), "thread_local"):
        torch.zeros(1, device=device)


def graph_of(jobs: list[Job], device: torch.device, earlier: Any) -> Any:
    """Something whose ``replay`` does the ``jobs``, in the memory of an ``earlier`` one. Nothing runs now."""
    graph, pool = (
        torch.cuda.CUDAGraph(),
        torch.cuda.graph_pool_handle() if earlier is None else earlier.pool(),
    )
    streams = [_stream(device, lane) for lane in range(1 + max(job.lane for job in jobs))]
    # A capture that fails does not put the stream back itself.
    with GRAPHING, torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        collects = gc.isenabled()
        gc.disable()  # Freeing another graph would spoil this one.
        try:
            with torch.cuda.graph(graph, pool, streams[0], "thread_local"):
                _enqueue(jobs, streams)
        except RuntimeError:
            _recover(device, pool)
            raise
        finally:
            if collects:
                gc.enable()
    return graph
