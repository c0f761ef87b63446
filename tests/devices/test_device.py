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
        lambda x: torch.normal(x, x),
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x.index_put((x > 0,), x),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x.masked_fill(x > 0, x[0]),
        lambda x: torch.nn.functional.one_hot(x.long()),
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
        torch.nn.functional.one_hot(x.multinomial(1), 3).repeat_interleave(2, 0)
        x[x > 1] = 0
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


@pytest.mark.parametrize("mix", [torch.clamp, lambda x, number: torch.addcmul(number, x, x)])
def test_some_kernels_take_no_number_from_the_host(mix):
    with pytest.raises(RuntimeError, match=r"(?i)device|CPU scalar"):
        mix(torch.ones(3, device=DEVICE), torch.tensor(0.5))
