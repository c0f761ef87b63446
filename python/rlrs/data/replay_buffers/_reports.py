"""What a buffer says of itself."""

from __future__ import annotations

from typing import Any

from rlrs.data.replay_buffers._backend import Backend
from rlrs.data.replay_buffers._compression import EVERYTHING
from rlrs.data.replay_buffers._indexing import Key, KeyPath

_MOST_SHOWN = 32


def _key(path: KeyPath) -> Key:
    return path[0] if len(path) == 1 else path


def keys(backend: Backend) -> list[Key]:
    return [_key(path) for path in backend.fields(True) if path]


def stats(backend: Backend, calls: int, ahead: int) -> dict[str, Any]:
    counts, size = backend.counts(), len(backend)
    return {
        "size": size,
        "storage_size": max(size, backend.stored()),
        "sampleable_size": size,
        "write_count": counts.written,
        "sample_calls": calls,
        "samples_returned": counts.sampled,
        "prefetch_queue_size": ahead,
        "initialized": True,
        "capacity": backend.capacity,
        "utilization": size / backend.capacity,
    } | backend.own_stats()


def describe(name: str, backend: Backend, options: dict[str, Any]) -> str:
    """The rows' fields and bytes, and those ``options`` that have been chosen."""
    fields = [f"{_key(path)!r}: {form}" for path, form in backend.fields(False).items()]
    if len(fields) > _MOST_SHOWN:
        fields[_MOST_SHOWN:] = [f"and {len(fields) - _MOST_SHOWN} more"]
    compress = backend.settings().compress
    options = options | {
        "consume_after_n_samples": backend.options.uses,
        "compress": compress and (compress.keys == EVERYTHING or list(map(_key, compress.keys))),
    }
    lines = [f"{option}={value!r}" for option, value in options.items() if value not in (None, (), [], {})]
    lines += [f"rows={len(backend)}", *(f"{name}={value}" for name, value in backend.own_stats().items())]
    if fields:
        lines.append("fields={\n" + "".join(f"        {field},\n" for field in fields) + "    }")
    return f"{name}(\n" + "".join(f"    {line},\n" for line in lines) + ")"
