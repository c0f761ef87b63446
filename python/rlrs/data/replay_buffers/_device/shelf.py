"""What all handles on one ``DeviceStorage`` share, and what keeps them from each other and in one process."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, NamedTuple, NoReturn

import torch

from rlrs.data.replay_buffers._device.columns import Columns
from rlrs.data.replay_buffers._device.form import Form
from rlrs.data.replay_buffers._device.stubs import Stubs

ONE_PROCESS = (
    "A DeviceStorage lives in one process, so it cannot be pickled, sent to a worker or to Ray, or used "
    "after a fork. Use LazyTensorStorage(max_size, device=...), which processes share, and whose batches "
    "arrive on the device. To save or copy it, use dumps, state_dict or copy.deepcopy."
)


class Body(NamedTuple):
    form: Form
    stubs: Stubs
    columns: Columns


class Shelf:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_cuda = device, device.type == "cuda"
        #: None exactly as long as the ledger is not sealed.
        self.body: Body | None = None
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._stream: Any = None

    def require_home(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError(ONE_PROCESS)

    def held(self) -> contextlib.AbstractContextManager[Any]:
        """While it is held, the ledger and the work that the device has been given agree."""
        self.require_home()
        return self._lock

    def follow(self) -> None:
        """Makes what the holder gives the device now come after all that others gave it, on any stream."""
        if not self.is_cuda:
            return
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A DeviceStorage chooses its slots on the host, so a CUDA graph would repeat the same ones. "
                "Write and sample outside the graph."
            )
        if (stream := torch.cuda.current_stream(self.device)) != self._stream:
            if self._stream is not None:
                stream.wait_stream(self._stream)
            for column in self.body.columns.tensors.values() if self.body else ():
                column.record_stream(stream)
            self._stream = stream

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(ONE_PROCESS)

    def __deepcopy__(self, memo: dict[int, Any]) -> Shelf:
        clone = Shelf(self.device)
        with self.held():
            self.follow()
            clone.follow()
            clone.body = self.body and self.body._replace(columns=self.body.columns.clone())
        return clone
