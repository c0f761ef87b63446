"""The other tests here are only as good as these counters."""

import pytest
import torch
from tensordict import TensorDict

from tests.devices.device import DEVICE, assert_on, copies, syncs


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.ones(3).to(x.device),
        lambda x: torch.tensor([1.0, 2.0], device=x.device),
    ],
)
def test_a_wait_is_seen(wait):
    x = torch.ones(3, device=DEVICE)
    with syncs() as found:
        wait(x)
    assert found


def test_work_that_is_only_queued_is_no_wait():
    x = torch.ones(3, device=DEVICE)
    with syncs() as found:
        (x * 2 + torch.ones(3).to(DEVICE, non_blocking=True)).sum()
    assert not found


def test_copies_are_counted_each_way():
    with copies() as found:
        x = torch.ones(3).to(DEVICE, non_blocking=True) + torch.ones(3).to(DEVICE)
        x.cpu()
    assert found == {"to device": 2, "to host": 1}


def test_a_stray_tensor_is_seen():
    here = torch.ones(3, device=DEVICE)
    assert_on([{"a": here}, TensorDict(b={"c": here}), 1])
    with pytest.raises(AssertionError):
        assert_on([here, TensorDict(b={"c": torch.ones(3)})])
    with pytest.raises(RuntimeError, match="same device"):
        here + torch.ones(3)
