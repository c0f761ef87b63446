"""Prints what tables take, from the bytes that each has allocated."""

import argparse
import functools
import json
import multiprocessing
import resource
import sys
from pathlib import Path

import atari
import figures
import numpy as np
import torch
from replay_rows import by_priority, state_rows
from test_capture import updating

import rlrs
from rlrs import data, envs
from rlrs.collectors import Collector


def sizes(rb):
    summary = json.loads(rb.storage._table.summary())
    return summary["allocated_bytes"], summary["row_bytes"]


def epoch(count=10**7):
    rb = data.ReplayBuffer(
        storage=data.LazyTensorStorage(count), sampler=data.SamplerWithoutReplacement(), batch_size=256
    )
    for _ in range(100):
        rb.extend(torch.zeros(count // 100))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert sum(map(len, rb)) == count
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return (
        "an epoch of 1e7 rows without replacement",
        f"{grown:,} KiB more at the process's peak",
        "nothing per row",
    )


def fixed(count=10**6):
    rows, storage = state_rows(count), data.LazyTensorStorage(count)
    rb = data.TensorDictReplayBuffer(storage=storage, sampler=by_priority(count)(data), n_step=3, gamma=0.99)
    rb.extend(rows)
    beyond = (sizes(rb)[0] - rows.bytes()) / count
    return (
        "a million state rows, with priorities and links",
        f"{beyond:.0f} bytes a row beyond the payload",
        "64",
    )


def heterogeneous():
    rb, zeros = data.ReplayBuffer(storage=data.ListStorage(1000)), np.zeros(10**6, np.uint8)
    for size in 10 ** np.random.default_rng(0).uniform(1, 6, 20_000):
        rb.add(zeros[: int(size)])
    allocated, live = sizes(rb)
    what = "1,000 heterogeneous rows of 10 bytes to 1 MB (log-uniform), after 20 laps"
    return what, f"{allocated / live:.2f} times the live bytes", "1.5"


def frames(count=10_000):
    steps = {"n_step": 3, "gamma": 0.99, "store_once": ["pixels"], "frame_stack": {"pixels": 4}}
    rb = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(count), sampler=by_priority(count)(data), **steps
    )

    def shrink(batch):
        for key in ("pixels", ("next", "pixels")):
            batch[key] = batch[key][:, 26:194:2, 38:122, 1]
        return batch

    env = envs.GymEnv("ALE/Pong-v5", categorical_action_encoding=True, frame_skip=4)
    for _ in Collector(env, frames_per_batch=500, total_frames=count, postproc=shrink, replay_buffer=rb):
        pass
    each = sizes(rb)[0] / count
    what = "10,000 Pong steps at 84 × 84, with `store_once`, 4-stacks, 3-step returns and priorities"
    return what, f"{each:,.0f} bytes a step, so {each / 1000:.1f} GB a million", "7.5 GB"


def write_atari(rb, game, seeds, steps):
    games = [atari.play(game, seed) for seed in seeds]
    for _ in range(steps // len(games)):
        rb.extend(atari.stack([next(each) for each in games]))


def compressed(game, count, writers, players):
    """A ring that has wrapped. Each write is one step of each of the writer's environments."""
    rb, fork = atari.compressed_buffer(count), multiprocessing.get_context("fork")
    jobs = [(rb, game, range(first, players, writers), count * 5 // 4 // writers) for first in range(writers)]
    processes = [fork.Process(target=write_atari, args=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(rb) == count
    each, how = (
        sizes(rb)[0] / count,
        f"{players} environments in {writers} processes" if players > 1 else "one at a time",
    )
    what = f"{count:,} compressed {game} steps, {how}"
    return what, f"{each:,.0f} bytes a step, so {each / 1000:.2f} GB a million", "0.6 GB"


def replays(calls=1_000_000):
    update = updating("SAC")(rlrs.capture(strict=True))
    resident = []
    for count in (calls // 100, calls):
        for _ in range(count):
            update()
        # Less the libraries' pages, which the kernel takes back when it likes.
        pages, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        resident.append((pages - shared) * resource.getpagesize())
    growth = f"{(resident[1] - resident[0]) / 2**20:.1f} MiB more than after the first {calls // 100:,}"
    return f"{calls:,} captured SAC updates", growth, "flat"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atari-steps", type=int, default=20_000, help="the rows of each compressed table")
    parser.add_argument("--only-compressed", action="store_true")
    parser.add_argument(
        "--record", action="store_true", help="store the sizes, and write the manual's tables"
    )
    arguments = parser.parse_args()
    # The epoch is first, while the process's peak is still its present size.
    measures = [] if arguments.only_compressed else [epoch, fixed, heterogeneous, replays, frames]
    for game in atari.GAMES:
        for sources in [(1, 1), (4, 16)]:
            measures.append(functools.partial(compressed, game, arguments.atari_steps, *sources))
    rows = {}
    for measure in measures:
        what, takes, target = measure()
        print(f"{what}: {takes}", file=sys.stderr)
        rows[what] = {"takes": takes, "target": target}
    print(figures.table(figures.MEMORY, rows))
    if arguments.record:
        figures.record({figures.MEMORY: rows})
