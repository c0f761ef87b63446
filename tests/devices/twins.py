"""Doing the same on the CPU and on the device, and comparing what comes of it."""

import contextlib
import importlib
import pkgutil
from unittest import mock

import torch
from tensordict import TensorDictBase

from tests.devices.device import DEVICE, assert_on


@contextlib.contextmanager
def same_noise():
    """Normal and uniform numbers come from the CPU's generator, seeded, whichever device they are for."""
    randn, rand, uniform_ = torch.randn, torch.rand, torch.Tensor.uniform_

    def on_host(draw):
        return lambda *size, device=None, **rest: draw(*size, **rest).to(device or "cpu", non_blocking=True)

    def fill(x, *bounds):
        return x.copy_(uniform_(torch.empty(x.shape, dtype=x.dtype), *bounds), non_blocking=True)

    def like(x):
        return on_host(randn)(x.shape, dtype=x.dtype, device=x.device)

    torch.manual_seed(7)
    with (
        mock.patch.multiple(torch, randn=on_host(randn), rand=on_host(rand), randn_like=like),
        mock.patch.object(torch.Tensor, "uniform_", fill),
    ):
        yield


def _plain(value):
    if isinstance(value, TensorDictBase):
        return {key: each for key, each in value.items(True, True) if isinstance(each, torch.Tensor)}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    return {key: _plain(each) for key, each in value.items()} if isinstance(value, dict) else value


def assert_same(found, expected, device=DEVICE, tolerance=1e-4):
    """``found`` is on ``device``, and has the keys, dtypes and values that the CPU gave."""
    assert_on(found, device)
    torch.testing.assert_close(
        _on_host(_plain(found)), _on_host(_plain(expected)), rtol=tolerance, atol=tolerance, equal_nan=False
    )


def _on_host(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), value)


def gradients(module):
    return {name: each.grad.clone() for name, each in module.named_parameters() if each.grad is not None}


def _descendants(base):
    return {each for child in base.__subclasses__() for each in (child, *_descendants(child))}


def subclasses(base, package):
    """The public ones, at any depth, that any file of ``package`` defines."""
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("_triton"):
            importlib.import_module(module.name)
    ours = [each for each in _descendants(base) if each.__module__.startswith(package.__name__)]
    return {each for each in ours if not each.__name__.startswith("_")}
