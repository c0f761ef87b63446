"""Times whole training runs of rlrs and its peers, and prints one table of frames a second.

Each contestant trains in a process of its own, with one thread, and all are pinned to the same core. They
start up and warm up off the clock. Then they take turns: in each round, each trains on for the same number
of frames while the others wait. A figure is the median of the rounds.
"""

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
import sys
import time

import figures
import run_contestants
from run_rows import ROWS

TRAINERS = {
    "rlrs": run_contestants.rlrs,
    "eager": functools.partial(run_contestants.rlrs, capture=False),
    "threads": functools.partial(run_contestants.rlrs, threads=2),
    "sb3": run_contestants.sb3,
    "sbx": run_contestants.sbx,
    "rltools": run_contestants.rltools,
}
OURS = ("rlrs", "eager", "floor")
NAMES = [*TRAINERS, "floor"]


class Finished(Exception):
    """The last round has been timed."""


class Clock:
    """A contestant's ``tick``. It sends the rate of each round, and then waits for its next turn."""

    def __init__(self, row, round_frames, pipe):
        self._row, self._round_frames, self._pipe = row, round_frames, pipe
        self._due = row.untimed_frames
        self._start = None

    def __call__(self, frames, count):
        if frames < self._due:
            return
        # Counting comes first, because it waits for whatever JAX has still to compute.
        updates = count() if count else None
        now = time.perf_counter()
        self._pipe.send(self._rate(now, frames, updates) if self._start else None)
        if not self._pipe.recv():
            raise Finished
        self._due = frames + self._round_frames
        self._start = time.perf_counter(), frames, updates

    def _rate(self, now, frames, updates):
        then, frames_then, updates_then = self._start
        frames -= frames_then
        if updates is not None:
            made, due = updates - updates_then, frames * self._row.updates_per_frame
            # A rate limiter may round one update into the next round.
            assert abs(made - due) <= 1, f"{made} updates in {frames} frames, not {due:g}"
        return frames / (now - then)


def usable_cores():
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count()))


def confine(cores):
    """Keep this process to ``cores``, with a thread for each. No numerical library may be loaded yet."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(len(cores))
    # XLA sizes its pool by the cores that it may use. On one, handing work to another thread only costs.
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false"}


def work(name, row, round_frames, cores, pipe):
    confine(cores)
    # Only the table goes to the standard output.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if name == "floor":
        from run_floor import floor

        pipe.send(floor(row))
        return
    # The pipe breaks if another contestant has failed.
    with contextlib.suppress(Finished, EOFError, BrokenPipeError):
        TRAINERS[name](row, Clock(row, round_frames, pipe))


@contextlib.contextmanager
def started(name, row, round_frames):
    """A contestant's process, as its pipe."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    cores = usable_cores()[-2 if name == "threads" else -1 :]
    process = spawn.Process(target=work, args=(name, row, round_frames, cores, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(OSError):
            ours.send(False)
        ours.close()
        process.join()


def answer(name, pipe):
    try:
        return pipe.recv()
    except EOFError:
        sys.exit(f"{name} failed. Leave it out with --only.")


def takes_part(name, row):
    if name == "threads":
        return row.threads_target is not None and len(usable_cores()) > 1
    return name in OURS or name in row.targets


def with_cycle(row, frames):
    """``row``, with cycles of ``frames`` if it makes one update after each frame."""
    if frames == 1 or row.cycle_frames > 1:
        return row
    label = f"{row.label}, cycles of {frames}"
    return dataclasses.replace(row, label=label, cycle_frames=frames, cycle_updates=frames)


def measure(row, names, rounds, length):
    """The frames a second of each of ``names`` that takes part in ``row``."""
    round_frames = max(round(row.round_frames * length / row.cycle_frames), 2) * row.cycle_frames
    floor, pipes = {}, {}
    with contextlib.ExitStack() as stack:
        for name in (name for name in names if takes_part(name, row)):
            print(f"{row.label}: starting {name}", file=sys.stderr)
            if name == "floor":
                with started(name, row, round_frames) as pipe:
                    floor[name] = answer(name, pipe)
            else:
                pipes[name] = stack.enter_context(started(name, row, round_frames))
                answer(name, pipes[name])
        rates = {name: [] for name in pipes}
        for _ in range(rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                rates[name].append(answer(name, pipe))
    for name, each in rates.items():
        print(f"{row.label}: {name}, by round:", *(f"{rate:.0f}" for rate in each), file=sys.stderr)
    return floor | {name: statistics.median(each) for name, each in rates.items()}


def lines(row, rates):
    """The table's rows for one run, by label. Two threads are held against one."""
    threads = rates.pop("threads", None)
    if rates:
        yield row.label, figures.race(rates, row.targets, rates=True)
    if threads:
        pair = {"rlrs": threads} | ({"one thread": rates["rlrs"]} if "rlrs" in rates else {})
        yield f"{row.label}, two threads", figures.race(pair, {"one thread": row.threads_target}, rates=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=ROWS, default=list(ROWS), help="the rows")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=NAMES,
        default=NAMES,
        help="the contestants; eager is rlrs with capture=False, and threads is rlrs on two cores",
    )
    parser.add_argument("--rounds", type=int, default=9, help="the turns of each contestant (default: 9)")
    parser.add_argument("--length", type=float, default=1, help="multiplies a round's frames (default: 1)")
    parser.add_argument(
        "--cycle",
        type=int,
        default=32,
        help="SAC and TD3 collect this many frames, then make as many updates; not in RLtools (default: 32)",
    )
    parser.add_argument(
        "--record", action="store_true", help="store the rates, and write the manual's tables"
    )
    given = parser.parse_args()
    if given.record and given.only != NAMES:
        parser.error("--record needs every contestant. Drop --only, and choose rows with --runs")
    if min(given.rounds, given.length, given.cycle) <= 0:
        parser.error("--rounds, --length and --cycle must be positive")

    names = [name for name in NAMES if name in given.only]
    if "threads" in names and len(usable_cores()) < 2:
        print("Two threads are not timed: that takes two cores.", file=sys.stderr)
    rows = [with_cycle(ROWS[run], given.cycle) for run in given.runs]
    results = {}
    for row in rows:
        results.update(lines(row, measure(row, names, given.rounds, given.length)))
    print(figures.table(figures.RUNS, results))
    if given.record:
        figures.record({figures.RUNS: results})


if __name__ == "__main__":
    main()
