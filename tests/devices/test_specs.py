import copy
import pickle

import pytest
import torch

from rlrs.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
    tensor_specs,
)
from tests.devices.device import CPU, DEVICE, assert_on, syncs, tensors_of

ALLOWED = torch.tensor([False, True, False])
SPECS = {
    "Binary": lambda device: Binary(3, device=device),
    "Bounded": lambda device: Bounded(torch.tensor([-1.0, 0.0]), 2, device=device),
    "Bounded on one side": lambda device: Bounded(0, torch.inf, (2,), device),
    "Bounded integers": lambda device: Bounded(-3, 5, (2,), device, torch.int32),
    "Categorical": lambda device: Categorical(3, (2,), device),
    "Categorical flags": lambda device: Categorical(2, (1,), device, torch.bool),
    "Categorical masked": lambda device: Categorical(3, (2,), device, mask=ALLOWED),
    "Composite": lambda device: Composite(
        a=Bounded(0, 1, (2,), device), b={"c": OneHot(3, device=device)}, device=device
    ),
    "MultiCategorical": lambda device: MultiCategorical([2, 4], device=device),
    "MultiOneHot": lambda device: MultiOneHot([2, 3], device=device),
    "MultiCategorical masked": lambda device: MultiCategorical([3], device=device, mask=ALLOWED),
    "MultiOneHot masked": lambda device: MultiOneHot([3], device=device, mask=ALLOWED),
    "UnboundedContinuous": lambda device: tensor_specs.UnboundedContinuous((2,), device),
    "UnboundedDiscrete": lambda device: tensor_specs.UnboundedDiscrete((2,), device),
    "OneHot": lambda device: OneHot(3, device=device),
    "OneHot masked": lambda device: OneHot(3, device=device, mask=ALLOWED),
    "Unbounded": lambda device: Unbounded((2,), device),
    "Unbounded integers": lambda device: Unbounded((2,), device, torch.int64),
}
each_spec = pytest.mark.parametrize("make", SPECS.values(), ids=SPECS)


def assert_equal(ours, on_host):
    assert_on(ours)
    torch.testing.assert_close([each.cpu() for each in tensors_of(ours)], tensors_of(on_host))


def test_every_spec_is_here():
    classes = [getattr(tensor_specs, name) for name in tensor_specs.__all__]
    specs = {each for each in classes if isinstance(each, type) and issubclass(each, TensorSpec)}
    specs -= {TensorSpec, tensor_specs.NonTensor}  # It holds no tensor.
    assert {type(make(CPU)) for make in SPECS.values()} == specs


@each_spec
def test_values_are_made_on_the_device(make):
    spec, on_host = make(DEVICE), make(CPU)
    assert_equal(spec.zero((4,)), on_host.zero((4,)))
    assert_equal(spec.one(), on_host.one())
    drawn = spec.rand((50,))
    assert_on(drawn)
    assert spec.is_in(drawn)
    assert on_host.is_in(drawn.to(CPU, non_blocking=False))


@each_spec
def test_moving_and_reshaping_keep_the_spec(make):
    spec, on_host = make(DEVICE), make(CPU)
    assert on_host.to(DEVICE) == on_host.to(DEVICE.type) == make(DEVICE.type) == spec != on_host
    assert spec.cpu() == on_host
    for same in (spec.clone(), copy.deepcopy(spec), pickle.loads(pickle.dumps(spec))):
        assert same == spec
    wide = spec.expand(4, *spec.shape).unsqueeze(0)
    assert wide.cpu() == on_host.expand(1, 4, *spec.shape)
    assert wide[0, 1] == spec
    assert_on(wide.rand())


@each_spec
@pytest.mark.parametrize("home", [DEVICE, CPU], ids=["device", "host"])
def test_projection_follows_the_value(make, home):
    wild = make(CPU).zero((6,))
    scatter = lambda zeros: torch.arange(zeros.numel()).reshape(zeros.shape) * 5 % 13 - 4.25  # noqa: E731
    wild = scatter(wild) if isinstance(wild, torch.Tensor) else wild.apply(scatter)
    projected = make(home).project(wild.to(DEVICE))
    assert_equal(projected, make(CPU).project(wild.clone()))


@each_spec
def test_encoding_reaches_the_device(make):
    spec, value = make(DEVICE), make(CPU).rand()
    encoded = spec.encode(make(CPU).to_numpy(value))
    assert_equal(encoded, value)
    assert_on(spec.encode(spec.to_numpy(encoded, safe=True), ignore_device=True), CPU)


@pytest.mark.parametrize("name", [name for name in SPECS if "masked" not in name])
def test_drawing_and_projecting_do_not_wait(name):
    spec, on_host = SPECS[name](DEVICE), SPECS[name](CPU)
    with syncs() as found:
        on_host.project(spec.project(spec.rand((4,))).clone())
    assert not found


def test_a_mask_on_the_device_leaves_a_spec_on_the_host():
    for spec in (Categorical(3), OneHot(3)):
        spec.update_mask(ALLOWED.to(DEVICE))
        assert_on(spec.rand(), CPU)
        assert spec.to_numpy(spec.rand((9,)), safe=True).tolist() == [1] * 9
