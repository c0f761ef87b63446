"""The collector that ``Collector(backend=...)`` stands for."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from rlrs._arguments import positive

# By name, since they are built on ``Collector``, and Ray is optional. Each with its word for the workers.
_BACKENDS = {
    "process": ("rlrs.collectors:MultiCollector", "num_workers"),
    "ray": ("rlrs.integrations.ray:RayCollector", "num_collectors"),
}
_NOT_IMPLEMENTED = ("rpc", "distributed", "submitit")


def backend_named(
    backend: Any, options: Mapping[str, Any] | None, num_collectors: int | None, sync: bool | None
) -> str:
    """The backend that these arguments of ``Collector`` choose."""
    name = ("direct" if num_collectors is None else "process") if backend is None else str(backend).lower()
    if name != "direct" and name not in _BACKENDS:
        error = NotImplementedError if name in _NOT_IMPLEMENTED else ValueError
        raise error(f'Collector has no backend={backend!r}. Choose "direct", "process" or "ray".')
    if name == "direct" and (options or num_collectors not in (None, 1) or sync is not None):
        raise ValueError(
            'num_collectors, sync and backend_options are for workers. Pass backend="process" with them.'
        )
    return name


def build(
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Mapping[str, Any] | None,
    num_collectors: int | None,
    sync: bool | None,
) -> Any:
    """That backend's collector, from the other arguments of ``Collector``."""
    place, workers = _BACKENDS[name]
    if num_collectors is not None:
        kwargs = kwargs | {workers: positive("num_collectors", num_collectors)}
    return pkgutil.resolve_name(place)(
        *args, **kwargs, **(options or {}), sync=False if sync is None else sync
    )


def only_one(create_env_fn: Any) -> Any:
    """The environment of the direct backend, which may come in a list, as those of the others do."""
    if not isinstance(create_env_fn, Sequence) or isinstance(create_env_fn, str):
        return create_env_fn
    if len(create_env_fn) != 1:
        raise ValueError(
            f'A Collector runs one environment, but got {len(create_env_fn)}. Pass backend="process" for a '
            "worker each, or batch them in a SerialEnv."
        )
    return create_env_fn[0]
