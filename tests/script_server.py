"""Imports torch and rlrs once, and runs each script named on its input as the program of a forked process.

It answers with the exit status. A script runs in its own folder, and writes to a ``.log`` beside it.
"""

import atexit
import gc
import os
import runpy
import sys
from pathlib import Path

import rlrs.collectors
import rlrs.objectives  # noqa: F401


def serve():
    """Returns only in a child, with its script."""
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return Path(line.removesuffix("\n"))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":
    script = serve()
    with open(os.devnull) as nothing, script.with_suffix(".log").open("w") as log:
        for number, file in enumerate([nothing, log, log]):
            os.dup2(file.fileno(), number)
    os.chdir(script.parent)
    sys.argv, sys.path[0] = [str(script)], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    # Tearing torch down takes longer than most scripts do.
    atexit._run_exitfuncs()
    os._exit(0)
