"""``python -m tests.cli.killed FOLDER WORDS...`` kills a run at each moment at which it changes its folder.

The runs' working directories are ``FOLDER/0``, ``FOLDER/1`` and so on. The last one is not killed.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch

import rlrs.cli._runs
import rlrs.recipes.dqn
from rlrs.cli import main
from rlrs.data import ReplayBuffer


def run_until(moment, words):
    moments, writes = itertools.count(), itertools.count()

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, args):
        changes = event in ("os.mkdir", "os.rename") or (event == "open" and args[2] & os.O_CREAT)
        if changes and str(args[0]).startswith("runs/"):
            tick()

    def after_tick(method, wanted):
        return lambda *args, **options: (wanted() and tick()) or method(*args, **options)

    sys.addaudithook(on_event)
    # The table's file exists before the first, and has its settings before the second.
    ReplayBuffer.__init__ = after_tick(ReplayBuffer.__init__, lambda: True)
    ReplayBuffer.extend = after_tick(ReplayBuffer.extend, lambda: next(writes) < 2)
    os._exit(main(words))


if __name__ == "__main__":
    sys.modules["matplotlib.figure"] = None
    # What a first optimizer and a first checkpoint import is imported once for all the runs.
    torch.save(torch.optim.Adam([torch.zeros(1)]).state_dict(), os.devnull)
    rlrs.recipes.make_env("CartPole-v1").close()
    for moment in itertools.count():
        folder = Path(sys.argv[1], str(moment))
        folder.mkdir()
        if (child := os.fork()) == 0:
            os.chdir(folder)
            run_until(moment, sys.argv[2:])
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)
