"""Killing and stopping real processes at random moments, while they work on one table."""

import collections
import json
import mmap
import os
import random
import signal
import time
from functools import partial

import numpy as np

from tests.data.replay.rows import Child

# A process's counters. It rests once its progress reaches a limit that is not zero. A writer's end with a
# mark for each of its latest rows, from which an audit tells whether the row must still be there.
PROGRESS, LIMIT, ACKNOWLEDGED, SAMPLED, MARKS = range(5)
LOGGED = 256
COUNTERS = MARKS + LOGGED
# Offsets in a table's file, from docs/format.md.
DESCRIPTION, HEAD, SEATS, HEADER_LEN = 40, 128, 20_480, 151_552


class File:
    """A table's file, read without the engine."""

    def __init__(self, rb):
        self.table = rb.storage._table
        self.header = np.frombuffer(mmap.mmap(self.table.fileno(), HEADER_LEN), np.uint64)

    def head(self):
        return int(self.header[HEAD // 8])

    def read(self, offset, size):
        return os.pread(self.table.fileno(), size, offset)

    def holders(self, dead):
        """The seats and incarnations in the slots' stamps: of writers known to be dead, or of the others."""
        place = int(self.header[DESCRIPTION // 8])
        if not place >> 63:
            return set()
        start = HEADER_LEN + ((place & 0xFFFF_FFFF) - 1) * 64
        description = json.loads(self.read(start + 16, int.from_bytes(self.read(start, 8), "little")))
        stride, end = description["layout"]["stride"], HEADER_LEN + (place >> 32 & 0x7FFF_FFFF) * 64
        slots = self.read(end + -end % 4096, self.table.used() * stride)
        states = np.frombuffer(slots, np.uint32)[:: stride // 4]
        holders = {(state >> 2 & 0xFFF, state >> 14) for state in states[states & 3 == 1].tolist()}
        current = self.header[SEATS // 8 :: 8]
        return {(seat, own) for seat, own in holders if (own != int(current[seat]) % 2**18) == dead}


def turns(counters):
    """Counts the caller's turns, and holds it back at its limit."""
    while True:
        while 0 < counters[LIMIT] <= counters[PROGRESS]:
            time.sleep(0.001)
        yield
        counters[PROGRESS] += 1


class Strikes:
    """A process for each role, which is a function of ``(kind, rb, counters, name)`` that takes turns.

    A subclass has ``buried(victim)`` for after a kill, ``audit(victim)`` for while the others rest beside a
    dead or stopped victim, and ``check_remains()`` for when all are dead.
    """

    #: The roles that take hold of slots.
    holding = ()

    def __init__(self, kind, rb, roles, saves, seed):
        self.kind, self.rb, self.saves = kind, rb, saves
        self.file, self.random = File(rb), random.Random(seed)
        self.counters = np.frombuffer(mmap.mmap(-1, 8 * COUNTERS * 4095), np.int64).reshape(-1, COUNTERS)
        self.counts, self.roles, self.live, self.dead_holders = collections.Counter(), [], {}, set()
        for role in roles + [self.save] * (saves is not None):
            self.start(role)

    def save(self, kind, rb, counters, name):
        for _ in turns(counters):
            rb.dumps(self.saves)

    def start(self, role):
        name = len(self.roles)
        self.roles.append(role)
        self.live[name] = Child(role, self.kind, self.rb, self.counters[name], name)

    def wait_until(self, holds, complaint):
        deadline = time.monotonic() + 60
        while not holds():
            assert time.monotonic() < deadline, complaint
            time.sleep(0.0002)

    def has_reached(self, name, progress):
        """Fails with the process's own error, if it has failed."""
        if not self.live[name].process.is_alive():
            self.live[name].result()
        return self.counters[name, PROGRESS] >= progress

    def advance(self, names):
        """Has each of these finish a turn that it begins from now on, and then rest. Fails if one hangs."""
        limits = self.counters[names, PROGRESS] + 2
        self.counters[names, LIMIT] = limits
        for name, limit in zip(names, limits, strict=True):
            # A saver's turns are slow, so it is waited for only now and then.
            if self.roles[name] != self.save or self.random.random() < 0.1:
                self.wait_until(partial(self.has_reached, name, limit), f"{self.roles[name].__name__} hangs")

    def aim(self, victim):
        """Leaves a writer stopped while it holds a slot, and says if it could. A blind kill seldom does."""
        # Readers go on, since a writer to a full queue takes no slot.
        others = [name for name in self.live if name != victim]
        self.advance([name for name in others if self.roles[name] in (*self.holding, self.save)])
        child = self.live[victim]
        for _ in range(5000):
            child.signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            if self.file.holders(dead=False):
                return True
            child.signal(signal.SIGCONT)
            time.sleep(self.random.random() * 0.0002)
        return False

    def strike(self, kill, aimed):
        victim = self.random.choice(
            [name for name in self.live if self.roles[name] in self.holding or not aimed]
        )
        progress = self.counters[victim, PROGRESS]
        self.counters[list(self.live), LIMIT] = 0
        if self.roles[victim] != self.save:
            self.wait_until(lambda: self.has_reached(victim, progress + 1), "a woken process hangs")
        time.sleep(self.random.random() * (0.004 if self.roles[victim] == self.save else 0.001))
        self.has_reached(victim, 0)
        is_holding = aimed and self.aim(victim)
        self.live[victim].signal(signal.SIGKILL if kill else signal.SIGSTOP)
        # The others show that they go on, and rest before they have overwritten the victim's last rows.
        self.advance([name for name in self.live if name != victim])
        if kill:
            self.live.pop(victim).kill()
            self.buried(victim)
            holders = self.file.holders(dead=True)
            self.counts["kills that met a held slot"] += is_holding or bool(holders - self.dead_holders)
            self.dead_holders |= holders
        self.audit(victim)
        if kill:
            self.start(self.roles[victim])
        else:
            self.live[victim].signal(signal.SIGCONT)
        self.counts["kills" if kill else "stops"] += 1

    def run(self, kills, stops, rows=0, aimed=0):
        """Strikes, goes on until ``rows`` rows have been sampled, and checks what is left. Of the kills,
        ``aimed`` wait for a held slot."""
        strikes = [(True, number < aimed) for number in range(kills)] + [(False, False)] * stops
        self.random.shuffle(strikes)
        try:
            for strike in strikes:
                self.strike(*strike)
            self.advance(list(self.live))
            self.counters[list(self.live), LIMIT] = 0
            while self.counters[:, SAMPLED].sum() < rows:
                self.advance(list(self.live))
                self.counters[list(self.live), LIMIT] = 0
                time.sleep(0.05)
        finally:
            for child in self.live.values():
                child.kill()
        self.check_remains()
        self.counts["written"] = int(self.counters[:, ACKNOWLEDGED].sum())
        self.counts["sampled"] = int(self.counters[:, SAMPLED].sum())
        return self.counts
