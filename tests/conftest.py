import gc
import multiprocessing
import signal

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries are 700,000 objects that stay. Every full collection would go through them."""
    gc.disable()
    try:
        from rlrs.envs._processes import start_method

        # Importing TorchRL would otherwise choose "spawn", and every worker would import torch again.
        multiprocessing.set_start_method(start_method(), force=True)
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # If a test starts the one fork server before rlrs does, every later worker would import torch again.
    multiprocessing.set_forkserver_preload(["rlrs.collectors"])
