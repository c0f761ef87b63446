"""A buffer as a dataset for ``DataLoader``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info


class Batches(IterableDataset[Any]):
    def __init__(self, buffer: Iterable[Any], num_batches: int | None) -> None:
        self._buffer, self._num_batches = buffer, num_batches

    def __iter__(self) -> Iterator[Any]:
        worker, count = get_worker_info(), self._num_batches
        if count is not None and worker is not None:
            count = len(range(worker.id, count, worker.num_workers))
        return itertools.islice(self._buffer, count)
