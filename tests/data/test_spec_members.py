"""Stacks, masks of several choices, enumeration, locks and non-tensor specs."""

import itertools
import pickle

import pytest
import torch
from tensordict import TensorDict

from rlrs import data as specs
from rlrs.data import Bounded, Categorical, Composite, MultiCategorical, MultiOneHot, NonTensor, Unbounded
from rlrs.envs import make_composite_from_td
from tests.data.test_specs import MAKERS, every_leaf, everything
from tests.envs.toys import assert_same

ALLOWED = torch.tensor([[0, 1, 1, 0, 1], [1, 0, 0, 1, 0]], dtype=torch.bool)


@pytest.fixture
def theirs():
    return pytest.importorskip("torchrl.data")


@every_leaf
@pytest.mark.parametrize("dim", [0, 1])
def test_a_stack_is_the_spec_of_stacked_values(name, dim):
    spec = MAKERS[name](specs)
    spec = spec.expand(4, *spec.shape)
    stacked, value = torch.stack([spec, spec.clone()], dim), torch.stack([spec.rand(), spec.rand()], dim)
    assert stacked.shape == value.shape
    assert stacked.is_in(value)
    assert stacked.unbind(dim) == (spec, spec)


def test_composites_stack_and_keep_each_ones_bounds():
    parts = [Composite(x=Bounded(0, top, (3,)), inner=everything()) for top in (1, 5)]
    assert torch.stack(parts).unbind(0) == tuple(parts)
    assert torch.stack([part["x"] for part in parts], dim=-1).high.tolist() == [[1, 5]] * 3


@pytest.mark.parametrize("other", [Categorical(3), Categorical(2, (1,)), Unbounded(()), None])
def test_unequal_specs_do_not_stack(other):
    with pytest.raises(ValueError, match=r"same specs.*\('a', 'b'\)"):
        torch.stack([Composite(a=Composite(b=spec)) for spec in (Categorical(2), other)])


def test_an_unbounded_spec_is_of_its_domains_class(theirs):
    names = ("Unbounded", "UnboundedContinuous", "UnboundedDiscrete")
    for made, options in [*[(name, {}) for name in names], ("Unbounded", {"dtype": torch.int32})]:
        ours, reference = (getattr(module, made)(2, **options) for module in (specs, theirs))
        assert ours == Unbounded(2, dtype=reference.dtype) == pickle.loads(pickle.dumps(ours))
        for name in names:
            assert isinstance(ours, getattr(specs, name)) == isinstance(reference, getattr(theirs, name))
    assert not isinstance(Bounded(0, 1, 1), specs.UnboundedContinuous)
    assert specs.DEVICE_TYPING == theirs.DEVICE_TYPING


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_mask_forbids_options_of_several_choices(one_hot):
    torch.manual_seed(0)
    spec = MultiCategorical([2, 3], (2, 2), mask=ALLOWED)
    spec = spec.to_one_hot_spec() if one_hot else spec
    free = spec.clone()
    free.update_mask(None)
    for values in (spec.rand((100,)), spec.project(free.rand((100,))), spec.expand(100, *spec.shape).rand()):
        assert spec.is_in(values)
        rows = spec.to_categorical(values).unbind(1)
        assert [set(map(tuple, row.tolist())) for row in rows] == [{(1, 0), (1, 2)}, {(0, 1)}]
    assert not spec.is_in(free.rand((100,)))
    assert spec[0].to_categorical(spec[0].enumerate(use_mask=True)).tolist() == [[1, 0], [1, 2]]
    assert spec.to_categorical_spec().to_one_hot_spec() == MultiOneHot([2, 3], (2, 5), mask=ALLOWED)
    with pytest.raises(ValueError, match="end with 5"):
        spec.update_mask(ALLOWED[:, :4])


def test_one_of_several_masked_choices_keeps_its_mask():
    assert MultiCategorical([2, 3], mask=ALLOWED[1])[1].rand((20,)).tolist() == [1] * 20


@pytest.mark.parametrize("name", ["categorical", "flag", "one_hot", "multi_categorical", "multi_one_hot"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_enumeration_matches_torchrl(name, batch, theirs):
    ours, reference = (MAKERS[name](module) for module in (specs, theirs))
    assert ours.cardinality() == reference.cardinality()
    expected = reference.enumerate().to(ours.dtype)
    expected = expected[:, None].expand(-1, 3, *ours.shape) if batch else expected
    assert torch.equal(ours.expand(*batch, *ours.shape).enumerate(), expected)


def test_a_composite_lists_every_combination():
    spec = Composite(a=Categorical(2), b=Composite(c=Categorical(3))).expand(4)
    values = spec.enumerate()
    assert values.shape == (spec.cardinality(), 4)
    pairs = zip(values["a"][:, 3].tolist(), values["b", "c"][:, 3].tolist(), strict=True)
    assert list(pairs) == list(itertools.product(range(2), range(3)))


def test_a_value_indexes_the_options():
    scores = torch.arange(10.0).reshape(2, 5)
    assert Categorical(5).index(torch.tensor([4, 1]), scores).tolist() == [[4], [6]]
    assert specs.OneHot(5).index(torch.eye(5)[[4, 1]], scores).tolist() == [[4], [6]]
    assert MultiOneHot([2, 3]).index(ALLOWED[1], scores).tolist() == [[0, 3], [5, 8]]


def test_a_locked_composite_refuses_changes():
    spec = Composite(a=Composite(b=Unbounded())).lock_()
    for change in (lambda: spec.set("c", None), lambda: spec["a"].pop("b"), lambda: spec.pop(("a", "b"))):
        with pytest.raises(RuntimeError, match="locked"):
            change()
    assert "c" in spec.clone().set("c", None)
    assert spec.unlock_().separates(("a", "b"), "absent") == Composite(a=Composite(b=Unbounded()))
    assert spec.is_empty(recurse=True)


def test_a_composite_checks_and_fills_a_tensordict():
    spec = Composite(a=Composite(b=Unbounded(2)), text=NonTensor(()))
    filled = spec.ones_update(TensorDict(batch_size=[3]))
    assert filled["a", "b"].tolist() == [[1, 1]] * 3
    spec.type_check(filled)
    with pytest.raises(TypeError, match=r"'b' has dtype torch\.float64"):
        spec.type_check(filled.set(("a", "b"), filled["a", "b"].double()))


@pytest.mark.parametrize("options", [{}, {"shape": (2, 3)}, {"shape": (2, 3), "feature_dims": 1}])
def test_non_tensor_values_match_torchrl(options, theirs):
    ours, reference = (module.NonTensor(example_data="x", **options) for module in (specs, theirs))
    for make in (lambda s: s.rand(), lambda s: s.zero((4,)), lambda s: s.expand(5, *s.shape).encode("y")):
        value, expected = make(ours), make(reference)
        assert (type(value), value.shape, value.tolist()) == (
            type(expected),
            expected.shape,
            expected.tolist(),
        )
        assert ours.is_in(value)
    assert not ours.is_in(torch.zeros(ours.shape))
    assert ours != NonTensor(example_data="z", **options)
    assert Composite(text=ours, device="cpu").to(torch.float64)["text"].device == torch.device("cpu")


def test_a_spec_is_made_from_an_example():
    theirs = pytest.importorskip("torchrl.envs")
    example = TensorDict(a=1, b=TensorDict(c=torch.ones(2, 3), batch_size=[2]), text="x")
    for data in (example, example.expand(4)):
        ours, reference = make_composite_from_td(data).zero(), theirs.make_composite_from_td(data).zero()
        assert (ours.pop("text").tolist(), ours["b"].shape) == (
            reference.pop("text").tolist(),
            data["b"].shape,
        )
        assert_same(ours, reference)
