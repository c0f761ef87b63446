"""Where a recipe's batches come from: actors that fill a table, or rollouts of the newest policy."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

import rlrs
from rlrs._utils import logger
from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import (
    DamagedTableError,
    HERReplayBuffer,
    LazyMemmapStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RateLimiter,
    TensorDictReplayBuffer,
)
from rlrs.recipes import _folder
from rlrs.recipes._acting import HOST, acts_as_copy, learns_on_host
from rlrs.recipes._divergence import DivergedError, bad_rows, has_diverged, without_bad_rows
from rlrs.recipes._environments import Training, build_env, image_keys, make_env, observation_keys
from rlrs.recipes._episodes import episodes_in
from rlrs.recipes._goals import GoalRewards
from rlrs.recipes._observations import STACKED_FRAMES
from rlrs.recipes._run import Run
from rlrs.recipes._settings import ReplaySettings, SettingsError, env_settings

# How long the learner waits for rows before it looks whether the actors are still there.
_WAIT_SECONDS = 0.2
# An update pushes the sampler's code and data out of the cache, so several draws in a row cost less.
_DRAWS_AT_ONCE, _ROWS_AT_ONCE = 32, 2**16
# Reading priorities waits for a GPU, so there those of several updates are read together.
_PRIORITIES_AT_ONCE = 8
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WITHOUT_IT = "Delete it to go on with a new one."


def _replay_settings(run: Run) -> ReplaySettings:
    if not isinstance(run.settings, ReplaySettings):
        raise TypeError(f"A table needs ReplaySettings, but the run has {type(run.settings).__name__}.")
    return run.settings


def open_table(run: Run, **options: Any) -> Any:
    """The replay buffer in the run's folder: a new one, or with its rows if the run is resumed.

    It gives n-step rows, at the settings' ``samples_per_frame``, and with their ``hindsight``. It keeps each
    frame of an image once, compressed. ``options`` go to a new ``TensorDictReplayBuffer``.
    """
    settings, device, path = _replay_settings(run), run.settings.device, run.folder / "replay"
    # Room for every actor to write one batch while the learner works through the last.
    slack = settings.samples_per_frame * settings.frames_per_batch * settings.actors
    limiter = RateLimiter(settings.samples_per_frame, settings.random_frames, slack)
    ours: dict[str, Any] = {"batch_size": settings.batch_size, "rate_limiter": limiter}
    # A single step is the row as it is stored, which is quicker to draw.
    if settings.n_step > 1:
        ours |= {"n_step": settings.n_step, "gamma": settings.gamma}
    kind: Any = TensorDictReplayBuffer
    if settings.hindsight:
        kind, options = HERReplayBuffer, {"achieved_goal_key": ("next", "achieved_goal")} | options
        ours["reward_fn"] = run.workers.enter_context(GoalRewards(env_settings(settings)))
    with contextlib.closing(make_env(settings)) as env:
        images, shapes = image_keys(env), {"observation": None, "action": env.action_spec.shape}
        shapes |= {key: env.observation_spec[key].shape for key in observation_keys(env) if key not in images}
    if images:
        stacks = dict.fromkeys(images, STACKED_FRAMES)
        options = {"store_once": images, "compress": images, "frame_stack": stacks} | options
    try:
        if not _folder.has_rows(path):
            # A kill may have left a table that does not say yet how to link and draw its rows.
            storage = LazyMemmapStorage(settings.capacity, scratch_dir=path, device=device, existsok=True)
            return kind(storage=storage, **ours, **options)
        table = rlrs.open(path, device=device, **ours)
    except RuntimeError as error:
        raise SettingsError(f"Cannot use {str(path)!r}. {error}") from error
    except DamagedTableError as error:
        raise DamagedTableError(f"Cannot use {str(path)!r}. {error} {_WITHOUT_IT}") from error
    except (TypeError, ValueError) as error:
        if not _folder.has_rows(path):
            raise
        raise _foreign(path) from error
    if not (isinstance(table, kind) and _holds_rows_of(table, shapes)):
        raise _foreign(path)
    return table


def _foreign(path: Path) -> SettingsError:
    return SettingsError(f"The table in {str(path)!r} does not fit the run's settings. {_WITHOUT_IT}")


def _holds_rows_of(table: Any, shapes: dict[str, Any]) -> bool:
    """Whether a table's rows have these shapes. None stands for a key that they lack."""

    def shape(key: str) -> Any:
        with contextlib.suppress(KeyError):
            return table.storage.view(key).shape[1:]

    return not len(table) or all(shape(key) == expected for key, expected in shapes.items())


def _as_stored(postproc: Any, images: list[str], steps: TensorDictBase) -> TensorDictBase:
    """After ``postproc``: without a trunk's outputs, and with single frames, which the table stacks again."""
    steps = steps if postproc is None else postproc(steps)
    for key in (*images, *(("next", key) for key in images)):
        if steps[key].ndim == steps.ndim + 3:
            steps[key] = steps[key][:, -1]
    return steps.exclude("encoded", "features")


def _collector(
    run: Run, kind: Any, copies: int, policy: nn.Module, clip_actions: bool = False, **options: Any
) -> tuple[Any, Callable[[], None]]:
    """A collector, and a function that tells the run of the episodes that have ended."""
    settings, path = run.settings, run.folder.absolute() / ".episodes"
    report = run.workers.enter_context(episodes_in(path, settings.log_info, run.episodes_ended))
    make = functools.partial(build_env, env_settings(settings), copies, True, Training(path, clip_actions))
    options |= {"frames_per_batch": settings.frames_per_batch, "total_frames": settings.frames - run.frames}
    options["capture_policy"] = settings.capture
    if acts_as_copy(settings, policy, max(copies, 1), in_actor=settings.actors > 0):
        options["policy_device"] = HOST
    if settings.actors:
        collector = kind([make] * settings.actors, policy, restart_workers=True, **options)
    else:
        collector = Collector(make, policy, **options)
    run.workers.callback(collector.shutdown)
    collector.set_seed(run.seed_for("collecting"))
    return collector, report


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
    prioritize: bool = False,
) -> Iterator[TensorDictBase]:
    """Samples of ``table``, while actors fill it, until the run's frames are spent or its target is reached.

    Args:
        run: Says how many actors there are. One that dies is replaced.
        explorer: The actors' policy. They get its weights whenever new rows have come.
        table: From ``open_table``.
        anneal: Called with the number of frames since its last call, or at first since the run began.
        postproc: What the actors apply to their rows before they write them.
        prioritize: Give the rows the ``"td_error"`` that the loop leaves in each batch as their priority:
            before the next draw on the CPU, and after every eighth on another device.
    """
    batches = _batches(run, explorer, table, anneal, postproc)
    if bad := bad_rows(table):
        logger.warning("%d of the table's rows hold NaN or infinity, and are not learned from.", bad)
        batches = without_bad_rows(batches)
    if prioritize:
        batches = _prioritizing(batches, table, 1 if learns_on_host(run.settings) else _PRIORITIES_AT_ONCE)
    try:
        yield from batches
        run.workers.close()
    except (OSError, RuntimeError) as error:
        # The first write reserves the table's space. An actor's error arrives as the cause of another.
        cause = error if isinstance(error, OSError) else error.__cause__
        if not (isinstance(cause, OSError) and cause.errno in _NO_ROOM) or table.write_count:
            raise
        raise OSError(
            cause.errno,
            f"No room for the table in {str(run.folder / 'replay')!r}: {os.strerror(cause.errno)}. "
            "Lower --capacity, or free some space.",
        ) from error


def _prioritizing(batches: Iterator[TensorDictBase], table: Any, at_once: int) -> Iterator[TensorDictBase]:
    used: list[Any] = []
    of_slices = isinstance(table.sampler, PrioritizedSliceSampler)

    def write() -> None:
        keys = "index", "index_generation", "td_error"
        try:
            if of_slices:
                for each in used:
                    table.update_slice_priority(each, each["td_error"])
            else:
                rows = (
                    used[0]
                    if len(used) == 1
                    else torch.cat([each.select(*keys, strict=False) for each in used])
                )
                table.update_tensordict_priority(rows)
            used.clear()
        except ValueError as error:
            raise DivergedError("The TD errors are not finite. Lower the rewards or --lr.") from error

    for batch in batches:
        yield batch
        used.append(batch)
        if len(used) == at_once:
            write()
    if used:
        write()


def _not_raised_too(record: logging.LogRecord) -> bool:
    """A collector logs a failure in the background, and raises it later. Once is enough here."""
    return record.exc_info is None


def _batches(
    run: Run, explorer: nn.Module, table: Any, anneal: Callable[[int], Any] | None, postproc: Any
) -> Iterator[TensorDictBase]:
    settings = _replay_settings(run)
    # A checkpoint may know of frames that the table does not: after a power loss, or if it was deleted.
    lost = max(run.frames - table.write_count, 0)
    run.frames = lost + table.write_count
    if run.solved or run.frames >= settings.frames:
        return
    if anneal is not None:
        anneal(run.frames)
    run.workers.callback(table.flush)
    with contextlib.closing(make_env(settings)) as env:
        if (images := image_keys(env)) or settings.recurrent:
            postproc = functools.partial(_as_stored, postproc, images)
    options = {"replay_buffer": table, "init_random_frames": settings.random_frames, "postproc": postproc}
    logger.addFilter(_not_raised_too)
    run.workers.callback(logger.removeFilter, _not_raised_too)
    collector, report = _collector(run, MultiAsyncCollector, 0, explorer, **options)
    if settings.actors:
        collector.start()
    # What an update does to priorities, or an actor to the table, must be seen by the next draw.
    in_turn = settings.actors or isinstance(table.sampler, (PrioritizedSampler, PrioritizedSliceSampler))
    at_once = 1 if in_turn else min(_DRAWS_AT_ONCE, _ROWS_AT_ONCE // settings.batch_size + 1)
    while not run.solved:
        collecting = collector.is_running() if settings.actors else run.frames < settings.frames
        if (frames := lost + table.write_count) > run.frames:
            if anneal is not None:
                anneal(frames - run.frames)
            collector.update_policy_weights_()
            report()
            run.advance(frames)
            continue
        batches = _draw(table, at_once, _WAIT_SECONDS if settings.actors and collecting else 0)
        if batches:
            yield from batches
        elif not collecting:
            return
        elif not settings.actors:
            collector.next()


def rollouts(
    run: Run, policy: nn.Module, copies: int, *, clip_actions: bool = False
) -> Iterator[TensorDictBase]:
    """Batches ``[*envs, time]`` of the policy as it is now, from ``copies`` environments in each actor.

    With ``clip_actions`` the environments clip each action to its bounds. Batches hold it as it was drawn.
    """
    if run.solved or run.frames >= run.settings.frames:
        return
    collector, report = _collector(run, MultiSyncCollector, copies, policy, clip_actions)
    for batch in collector:
        yield batch.to(run.settings.device)
        report()
        run.advance(run.frames + batch.numel())
        if run.solved:
            return
        # A draw from NaN is an assertion on a GPU, after which the process cannot even say what went wrong.
        if not learns_on_host(run.settings) and has_diverged([policy]):
            raise DivergedError("The policy's weights are not finite.")
        collector.update_policy_weights_()
