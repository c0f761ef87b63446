"""The frames a second that a row would reach if its updates' matrix products were all its work."""

import contextlib
import timeit
from unittest import mock

import numpy as np
import torch
from run_contestants import train_recipe
from torch.utils._python_dispatch import TorchDispatchMode

from rlrs.recipes import Run

_aten = torch.ops.aten
# Each product, and where its two factors start among its arguments.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1}
# Two, so that one of TD3's trains the actor.
_UPDATES = 2
_SIDE = 1_024


class _Products(TorchDispatchMode):
    """Counts the floating-point operations of the matrix products that run under it."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (first := _PRODUCTS.get(func.overloadpacket)) is not None:
            left, right = args[first : first + 2]
            self.flops += 2 * left.numel() * right.shape[-1]
        return func(*args, **kwargs or {})


class _Counted(Exception):
    pass


def flops_per_update(row):
    """Those of the recipe's eager updates, forward and backward."""
    products, updated = _Products(), Run.updated
    with contextlib.ExitStack() as counting:

        def update_and_count(run, **losses):
            updated(run, **losses)
            if run.updates == 1:
                counting.enter_context(products)
            elif run.updates == 1 + _UPDATES:
                counting.close()
                raise _Counted

        with mock.patch.object(Run, "updated", update_and_count), contextlib.suppress(_Counted):
            # A long cycle, so that the policy does not act between these updates.
            train_recipe(row, capture=False, frames_per_batch=max(row.cycle_frames, 40))
    return products.flops / _UPDATES


def best_flops_per_second():
    """The best rate of torch and NumPy on a large float32 product."""
    tensors = torch.rand(3, _SIDE, _SIDE).unbind()
    arrays = [each.numpy() for each in tensors]
    calls = (lambda: torch.mm(*tensors[:2], out=tensors[2]), lambda: np.matmul(*arrays[:2], out=arrays[2]))
    return 2 * _SIDE**3 / min(min(timeit.repeat(call, number=1, repeat=15)) for call in calls)


def floor(row):
    """Frames a second."""
    return best_flops_per_second() / (flops_per_update(row) * row.updates_per_frame)
