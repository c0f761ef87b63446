"""Where a recipe's batches come from: actors that fill a table, or rollouts of the newest policy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn

import rlrs
from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import LazyMemmapStorage, PrioritizedSampler, RateLimiter, TensorDictReplayBuffer
from rlrs.recipes._environments import make_env
from rlrs.recipes._run import Run
from rlrs.recipes._settings import ReplaySettings

__all__ = ["open_table", "replay", "rollouts"]

# How long the learner waits for rows before it looks whether the actors are still there.
_WAIT_SECONDS = 0.2
# An update pushes the sampler's code and data out of the cache, so several draws in a row cost less.
_DRAWS_AT_ONCE = 32


def _replay_settings(run: Run) -> ReplaySettings:
    if not isinstance(run.settings, ReplaySettings):
        raise TypeError(f"A table needs ReplaySettings, but the run has {type(run.settings).__name__}.")
    return run.settings


def open_table(run: Run, **options: Any) -> Any:
    """The replay buffer in the run's folder: a new one, or with its rows if the run is resumed.

    It gives n-step rows, at the settings' ``samples_per_frame``. ``options`` go to a new
    ``TensorDictReplayBuffer``.
    """
    settings, path = _replay_settings(run), run.folder / "replay"
    # Room for every actor to write one batch while the learner works through the last.
    slack = settings.samples_per_frame * settings.frames_per_batch * settings.actors
    limiter = RateLimiter(settings.samples_per_frame, settings.random_frames, slack)
    ours: dict[str, Any] = {"batch_size": settings.batch_size, "rate_limiter": limiter}
    if path.exists() and any(path.iterdir()):
        return rlrs.open(path, device=settings.device, **ours)
    storage = LazyMemmapStorage(settings.capacity, scratch_dir=path, device=settings.device)
    # A single step is the row as it is stored, which is quicker to draw.
    steps: dict[str, Any] = (
        {"n_step": settings.n_step, "gamma": settings.gamma} if settings.n_step > 1 else {}
    )
    return TensorDictReplayBuffer(storage=storage, **steps, **ours, **options)


def _collector(run: Run, kind: Any, copies: int, policy: nn.Module, **options: Any) -> Any:
    settings = run.settings
    make = functools.partial(make_env, settings.env, copies)
    options |= {"frames_per_batch": settings.frames_per_batch, "total_frames": settings.frames - run.frames}
    options["capture_policy"] = settings.capture
    if settings.actors:
        collector = kind([make] * settings.actors, policy, restart_workers=True, **options)
    else:
        collector = Collector(make, policy, **options)
    run.workers.callback(collector.shutdown)
    collector.set_seed(run.seed_for("collecting"))
    return collector


def _draw(table: Any, most: int, timeout: float) -> list[TensorDictBase]:
    """As many batches as the table's rate limiter allows, up to ``most``."""
    batches = []
    with contextlib.suppress(TimeoutError):
        for _ in range(most):
            batches.append(table.sample(wait=True, timeout=timeout))
    return batches


def replay(
    run: Run,
    explorer: nn.Module,
    table: Any,
    *,
    anneal: Callable[[int], Any] | None = None,
    postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
) -> Iterator[TensorDictBase]:
    """Samples of ``table``, while actors fill it, until the run's frames are spent or its target is reached.

    Args:
        run: Says how many actors there are. One that dies is replaced.
        explorer: The actors' policy. They get its weights whenever new rows have come.
        table: From ``open_table``.
        anneal: Called with the number of frames since its last call, or at first since the run began.
        postproc: What the actors apply to their rows before they write them.
    """
    settings = _replay_settings(run)
    # A checkpoint may know of frames that the table does not: after a power loss, or if it was deleted.
    lost = max(run.frames - table.write_count, 0)
    run.frames = lost + table.write_count
    if run.solved or run.frames >= settings.frames:
        return
    if anneal is not None:
        anneal(run.frames)
    run.workers.callback(table.flush)
    options = {"replay_buffer": table, "init_random_frames": settings.random_frames, "postproc": postproc}
    collector = _collector(run, MultiAsyncCollector, 0, explorer, **options)
    if settings.actors:
        collector.start()
    # What an update does to priorities, or an actor to the table, must be seen by the next draw.
    at_once = 1 if settings.actors or isinstance(table.sampler, PrioritizedSampler) else _DRAWS_AT_ONCE
    while not run.solved:
        collecting = collector.is_running() if settings.actors else run.frames < settings.frames
        if (frames := lost + table.write_count) > run.frames:
            if anneal is not None:
                anneal(frames - run.frames)
            collector.update_policy_weights_()
            run.advance(frames)
            continue
        batches = _draw(table, at_once, _WAIT_SECONDS if settings.actors and collecting else 0)
        if batches:
            yield from batches
        elif not collecting:
            return
        elif not settings.actors:
            collector.next()


def rollouts(run: Run, policy: nn.Module, copies: int) -> Iterator[TensorDictBase]:
    """Batches ``[*envs, time]`` of the policy as it is now, from ``copies`` environments in each actor."""
    if run.solved or run.frames >= run.settings.frames:
        return
    collector = _collector(run, MultiSyncCollector, copies, policy)
    for batch in collector:
        yield batch.to(run.settings.device)
        run.advance(run.frames + batch.numel())
        if run.solved:
            return
        collector.update_policy_weights_()
