"""The device that these tests run on, and what crosses between it and the host.

``RLRS_TEST_DEVICE`` is ``sim`` (the default) or ``cuda``. Registering the simulated device changes torch for
the whole process, so this folder is left out of a plain ``pytest``. A worker process that is to use the
device must import this module, as it does if it imports the test's.
"""

import collections
import contextlib
import os
import warnings

import torch
from tensordict import TensorDictBase, is_tensorclass
from torch.utils._pytree import tree_leaves

IS_CUDA = {"sim": False, "cuda": True}[os.environ.get("RLRS_TEST_DEVICE", "sim")]
if not IS_CUDA:
    from tests.devices import sim

DEVICE, CPU = torch.device("cuda" if IS_CUDA else "sim", 0), torch.device("cpu")


@contextlib.contextmanager
def syncs():
    """Gives a list that, after the block, names each time that the host waited for the device."""
    found = []
    if not IS_CUDA:
        before = sim.syncs.copy()
        yield found
        found += (sim.syncs - before).elements()
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [
        f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    ]


@contextlib.contextmanager
def copies():
    """Gives a counter that, after the block, has the transfers "to host" and "to device", blocking or not."""
    found = collections.Counter()
    if not IS_CUDA:
        before = sim.copies.copy()
        yield found
        found.update(sim.copies - before)
        return
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield found
    ways = {"Memcpy DtoH": "to host", "Memcpy HtoD": "to device"}
    found.update(ways[each.name[:11]] for each in profile.events() if each.name[:11] in ways)


def tensors_of(value):
    """The tensors in containers, TensorDicts and modules."""
    if isinstance(value, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, TensorDictBase) or is_tensorclass(value):
        return [each for each in value.values(True, True) if isinstance(each, torch.Tensor)]
    if isinstance(value, torch.Tensor):
        return [value]
    is_whole = lambda each: isinstance(each, TensorDictBase) or is_tensorclass(each)  # noqa: E731
    return [x for leaf in tree_leaves(value, is_whole) if leaf is not value for x in tensors_of(leaf)]


def assert_on(value, device=DEVICE):
    """``value`` has tensors, and all of them are on ``device``, whatever a TensorDict's label says."""
    assert {each.device for each in tensors_of(value)} == {device}
