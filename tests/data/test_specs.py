import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rlrs.data import tensor_specs as specs
from rlrs.data.tensor_specs import Bounded, Categorical, CategoricalBox, Composite, OneHot, Unbounded

MAKERS = {
    "bounded": lambda m: m.Bounded(torch.tensor([-1.0, 2.0]), torch.tensor([1.0, 5.0])),
    "pixels": lambda m: m.Bounded(0, 255, (2, 3), dtype=torch.uint8),
    "unbounded": lambda m: m.Unbounded((3,)),
    "unbounded_int": lambda m: m.Unbounded(dtype=torch.int64),
    "categorical": lambda m: m.Categorical(5),
    "flag": lambda m: m.Categorical(2, (1,), dtype=torch.bool),
    "one_hot": lambda m: m.OneHot(4),
    "binary": lambda m: m.Binary(3),
    "multi_categorical": lambda m: m.MultiCategorical([2, 5]),
    "multi_one_hot": lambda m: m.MultiOneHot([2, 3]),
}
every_leaf = pytest.mark.parametrize("name", MAKERS)


def everything():
    return Composite({("all", name): make(specs) for name, make in MAKERS.items()}, nothing=None)


@every_leaf
def test_torchrl_agrees_on_shape_dtype_and_membership(name):
    ours, theirs = MAKERS[name](specs), MAKERS[name](pytest.importorskip("torchrl.data"))
    for field in ("shape", "dtype", "device", "domain"):
        assert getattr(ours, field) == getattr(theirs, field)
    assert theirs.is_in(ours.rand((50,)))
    assert ours.is_in(theirs.rand((50,)))
    torch.testing.assert_close(ours.zero((2,)), theirs.zero((2,)))
    value = ours.rand()
    np.testing.assert_array_equal(ours.to_numpy(value), theirs.to_numpy(value))


@pytest.mark.parametrize("name", ["bounded", "unbounded", "categorical", "one_hot", "binary"])
def test_a_seed_draws_what_it_draws_in_torchrl(name):
    drawn = []
    for module in (specs, pytest.importorskip("torchrl.data")):
        torch.manual_seed(0)
        drawn.append(MAKERS[name](module).rand((20,)))
    torch.testing.assert_close(*drawn)


@every_leaf
def test_encode_undoes_to_numpy(name):
    spec = MAKERS[name](specs)
    value = spec.rand()
    torch.testing.assert_close(spec.encode(spec.to_numpy(value, safe=True)), value)


@every_leaf
def test_project_keeps_allowed_values_and_repairs_the_rest(name):
    spec = MAKERS[name](specs)
    value = spec.rand((30,))
    torch.testing.assert_close(spec.project(value), value)
    wild = (torch.randn(30, *spec.shape) * 9).to(spec.dtype)
    before = wild.clone()
    assert spec.is_in(spec.project(wild))
    assert torch.equal(wild, before)


def test_is_in_refuses_another_dtype_shape_or_value():
    spec = Bounded(-1, 1, (2,))
    assert spec.is_in(torch.zeros(7, 2))
    for bad in (torch.zeros(2).double(), torch.zeros(3), torch.zeros(()), torch.tensor([0, math.nan]), None):
        assert not spec.is_in(bad)
    assert not Bounded(-1, 1, (1,)).is_in(torch.zeros(5))
    assert not Categorical(3).is_in(torch.tensor(3))
    assert not OneHot(3, dtype=torch.int64).is_in(torch.tensor([2, -1, 0]))
    assert not OneHot(3).is_in(torch.tensor([True, True, False]))
    with pytest.raises(AssertionError, match="not in"):
        spec.to_numpy(torch.full((2,), 5.0), safe=True)


def test_integer_bounds_are_both_drawn():
    torch.manual_seed(0)
    assert Bounded(-1, 1, (), dtype=torch.int8).rand((300,)).unique().tolist() == [-1, 0, 1]
    wide = Bounded(-(2**63), 2**63 - 1, (), dtype=torch.int64).rand((300,))
    assert wide.min() < -(2**61) < 2**61 < wide.max()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_an_infinite_bound_is_an_integer_types_limit(dtype):
    limits = torch.iinfo(dtype)
    low, high = [-math.inf, 3], [7, math.inf]
    for spec in (Bounded(low, high, dtype=dtype), Bounded(low, high).to(dtype)):
        assert (spec.low.tolist(), spec.high.tolist()) == ([limits.min, 3], [7, limits.max])
        assert spec.is_in(spec.rand((20,)))


def test_integer_bounds_keep_every_bit():
    assert Bounded(0, 2**63 - 2, (), dtype=torch.int64).high == 2**63 - 2
    assert Bounded(0, 2**63 - 2, (), dtype=torch.int64).clone().high == 2**63 - 2


@pytest.mark.parametrize("spec", [Categorical(3, (3,)), specs.MultiCategorical([3, 3, 3])])
def test_values_that_are_not_finite_project_to_choices(spec):
    assert spec.project(torch.tensor([math.nan, math.inf, -math.inf])).tolist() == [0, 2, 0]


def test_infinite_and_huge_bounds_give_finite_draws():
    largest = torch.finfo(torch.float32).max
    spec = Bounded([-math.inf, 2, -math.inf, -largest, 0], [math.inf, math.inf, -2, largest, 1])
    drawn = spec.rand((500,))
    assert drawn.isfinite().all()
    assert spec.is_in(drawn)
    assert all(len(column.unique()) > 400 for column in drawn.T)


def test_encode_copies_and_takes_any_strides():
    array = np.arange(3, dtype=np.float32)
    straight, flipped = Unbounded(3).encode(array), Unbounded(3).encode(array[::-1])
    array[:] = 9
    assert (straight.tolist(), flipped.tolist()) == ([0, 1, 2], [2, 1, 0])
    assert Unbounded(1).encode(0.5).tolist() == [0.5]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: Bounded(1, 0, (1,)), ValueError, "low <= high"),
        (lambda: Bounded(0, 1), RuntimeError, "shape="),
        (lambda: Bounded(torch.zeros(3), 1, (2,)), RuntimeError, "broadcast"),
        (lambda: Bounded(0, 300, (1,), dtype=torch.uint8), ValueError, "300 is outside torch.uint8"),
        (lambda: Bounded(-1, 1, (1,)).to(torch.uint8), ValueError, "outside torch.uint8"),
        (lambda: Bounded(0, math.nan, (1,), dtype=torch.int64), ValueError, "nan is outside"),
        (lambda: Bounded(0, 1, (2,)).project(torch.zeros(5, 1)), ValueError, r"\[5, 1\].*\[2\]"),
        (lambda: OneHot(3).project(torch.zeros(5)), ValueError, r"\[5\].*\[3\]"),
        (lambda: specs.MultiCategorical([2, 3]).project(torch.zeros(1)), ValueError, r"\[1\].*\[2\]"),
        (lambda: Categorical(3).to_one_hot(torch.tensor(7)), RuntimeError, "smaller than"),
        (lambda: Unbounded((-1, 3)), ValueError, "fixed sizes"),
        (lambda: Unbounded(3).encode([1, 2]), RuntimeError, r"\[2\].*\[3\]"),
        (lambda: Unbounded(3).expand(4), ValueError, "must end with"),
        (lambda: Categorical(0), ValueError, "at least one"),
        (lambda: OneHot(3, (4,)), ValueError, "end with 3"),
        (lambda: OneHot(3).unsqueeze(-1), ValueError, "end with 3"),
        (lambda: OneHot(3).encode(3), ValueError, "less than 3"),
        (lambda: OneHot(3, use_register=True), NotImplementedError, "use_register"),
        (lambda: Composite(a=Unbounded(3), shape=(2,)), ValueError, "'a'"),
        (lambda: Composite(a=3), TypeError, "'a'"),
        (lambda: Composite(a=Unbounded(), device="meta"), RuntimeError, "meta"),
        (lambda: Composite(a=Unbounded())["a", "b"], KeyError, "'a', 'b'"),
    ],
)
def test_bad_input_is_named(call, error, match):
    with pytest.raises(error, match=match):
        call()


@pytest.mark.parametrize("kind", [Categorical, OneHot])
def test_a_mask_forbids_choices(kind):
    spec = kind(4, mask=torch.tensor([False, True, False, True]))
    assert set(spec.to_numpy(spec.expand(2, *spec.shape).rand((100,))).flat) == {1, 3}
    forbidden = spec.encode(0)
    assert not spec.is_in(forbidden)
    assert spec.is_in(spec.project(forbidden))
    assert spec != kind(4)


SHAPE_OPS = [
    lambda x: x.expand(2, *x.shape),
    lambda x: x.unsqueeze(-1),
    lambda x: x.unsqueeze(0),
    lambda x: x.reshape(-1),
    lambda x: x[..., 0].unsqueeze(0),
    lambda x: x[:2],
    lambda x: x[torch.tensor([0, 0])],
    lambda x: x.unsqueeze(0).squeeze(0),
    lambda x: x.unbind(-1)[-1].unsqueeze(0),
]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(SHAPE_OPS), max_size=4))
def test_shape_operations_follow_those_of_the_values(ops):
    spec = everything().expand(3, 2)
    low = torch.arange(6.0).reshape(3, 2, 1)
    spec["varied"] = Bounded(low, low + 0.5)
    value = spec.rand()
    for op in ops:
        spec, value = op(spec), op(value)
    assert spec.shape == value.shape
    assert spec.is_in(value)
    assert all(spec[key].shape == leaf.shape for key, leaf in value.items(True, True))


@pytest.mark.parametrize(
    "duplicate", [Composite.clone, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_copies_are_equal_and_separate(duplicate):
    spec = everything()
    other = duplicate(spec)
    assert other == spec
    other["all", "bounded"].space.low.sub_(1)
    assert other != spec
    assert spec == everything()


def test_to_changes_dtype_and_device():
    double = Bounded(-1, 1, (2,), dtype=np.float64)
    assert double.to(torch.float32) == Bounded(-1, 1, (2,))
    assert double.space.low.dtype == torch.float64
    assert Bounded(0, 255, (2,), dtype=torch.uint8).to(torch.float32) == Bounded(0, 255, (2,))
    moved = Composite({("a", "b"): double}).to("meta")
    assert moved["a"].device == moved["a", "b"].space.high.device == torch.device("meta")
    assert Categorical(3).space == CategoricalBox(3)


def test_composite_is_a_nested_mapping():
    spec = Composite(a=Unbounded((2, 3)), shape=(2,))
    spec["b", "c"] = Categorical(3, (2,))
    spec.update({"b": {"d": Unbounded((2,))}})
    assert spec.keys(True, True) == ["a", ("b", "c"), ("b", "d")]
    assert spec["b"].shape == (2,)
    assert ("b", "c") in spec
    assert ("a", "c") not in spec
    assert spec.select(("b", "d")) == spec.exclude("a", ("b", "c"))
    assert spec.pop(("b", "c")) == Categorical(3, (2,))
    del spec["b", "d"]
    assert spec["b"].is_empty()
    assert not spec.is_in(TensorDict(batch_size=[2]))
    assert spec.encode({"a": np.ones((2, 3))})["a"].dtype == torch.float32
    with pytest.raises(ValueError, match="'a'"):
        spec.shape = (5,)
    assert spec.shape == (2,)


def test_composite_projects_each_entry():
    spec = Composite({("a", "b"): Bounded(0, 1, (1,))})
    assert spec.project(TensorDict({("a", "b"): torch.tensor([4.0])}))["a", "b"] == 1


def test_a_key_is_found_however_it_is_spelled():
    spec = Composite(a=Unbounded(1), b={"c": Unbounded(1)})
    assert ("a",) in spec.keys()  # noqa: SIM118
    assert all(key in spec.keys(True, True) for key in ("a", ("a",), (("b",), "c")))
    assert not any(key in spec.keys(True, True) for key in (("b",), (), 0, None))
    assert spec.keys() == ["a", "b"]
