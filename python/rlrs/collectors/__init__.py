"""Collectors: a policy acting in environments, in this process or in workers."""

from rlrs.collectors._base import BaseCollector
from rlrs.collectors._multi import AsyncCollector, MultiAsyncCollector, MultiCollector, MultiSyncCollector
from rlrs.collectors._single import Collector

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector

__all__ = [
    "AsyncCollector",
    "BaseCollector",
    "Collector",
    "MultiAsyncCollector",
    "MultiCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "SyncDataCollector",
]
