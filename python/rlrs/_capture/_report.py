"""What ``report()`` says about a captured function."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from rlrs._capture._recording import Recording


class Report(str):
    """Text, with its main figures as attributes."""

    calls: int
    replays: int
    #: How many have been made, those that were dropped since included.
    recordings: int
    #: The operators that replays call in torch, and how often in one replay of each recording.
    in_torch: dict[str, int]
    #: Why calls ran eagerly.
    refusals: list[str]


def _counted(names: dict[str, int]) -> str:
    return ", ".join(f"{name} ×{count}" for name, count in names.items()) or "none"


def _describe(recording: Recording) -> list[str]:
    runner, timed = recording.runner, recording.timed_replays
    head = f"{len(recording.behaviour.trace.ops):,} operations, {len(recording.observation.guards):,} guards"
    if runner is None:
        return [f"{head}, not replayed yet"]
    lines = [
        f"{head}, {recording.replays:,} replays; {runner.summary()}",
        f"in torch: {_counted(runner.in_torch)}",
    ]
    if runner.in_python:
        lines.append(f"in Python: {_counted(runner.in_python)}")
    if timed:
        parts = runner.seconds()
        parts["tensors in and out"] = recording.seconds - sum(parts.values())
        times = ", ".join(f"{name} {1e6 * seconds / timed:,.1f}" for name, seconds in parts.most_common())
        lines.append(f"{1e6 * recording.seconds / timed:,.1f} µs a replay: {times}")
    return lines


def report(
    name: str, calls: int, replays: int, made: int, recordings: Sequence[Recording], refusals: list[str]
) -> Report:
    lines = [f"{name}: {calls:,} calls, {replays:,} replays; {made} recordings made, {len(recordings)} kept"]
    in_torch: collections.Counter[str] = collections.Counter()
    for number, recording in enumerate(recordings, 1):
        first, *rest = _describe(recording)
        lines += [f"  recording {number}: {first}", *(f"    {line}" for line in rest)]
        in_torch.update(recording.runner.in_torch if recording.runner else {})
    text = Report("\n".join(lines + [f"  ran eagerly: {reason}" for reason in refusals]))
    text.calls, text.replays, text.recordings = calls, replays, made
    text.in_torch, text.refusals = dict(in_torch), refusals
    return text
