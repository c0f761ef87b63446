"""A copy of a loss's file, or a subclass, is treated as the original is."""

import ast
import importlib
import importlib.util
import inspect
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rlrs
from rlrs.objectives import LossModule, QMixerLoss, SoftUpdate
from rlrs.objectives.llm import GRPOLoss
from rlrs.objectives.value import GAE, ValueEstimatorBase
from tests.capture.twins import replayed, snapshot

from . import algorithms
from .algorithms import ALL, WITH_TARGETS, loss_class, loss_terms, make_batch, make_loss, total

LOSSES = list(dict.fromkeys([*map(loss_class, ALL), QMixerLoss, GRPOLoss]))


@pytest.fixture
def copied(tmp_path, monkeypatch):
    def copy(cls):
        file = shutil.copy(inspect.getfile(cls), tmp_path / "mine.py")
        spec = importlib.util.spec_from_file_location("mine", file)
        monkeypatch.setitem(sys.modules, "mine", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["mine"])
        return getattr(sys.modules["mine"], cls.__name__)

    return copy


@pytest.fixture
def make_as(monkeypatch):
    def make(cls, name, **options):
        monkeypatch.setattr(algorithms, "loss_class", lambda *_: cls)
        return make_loss(name, **options)

    return make


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, [each.shape for each in args if isinstance(each, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


def assert_alike(losses, batch, has_targets=False):
    numbers, operations = [], []
    for loss in losses:
        updater = SoftUpdate(loss, tau=0.1) if has_targets else None
        loss.zero_grad()
        torch.manual_seed(1)
        with Operations() as watched:
            outputs = loss(batch.copy())
            total(outputs).backward()
            if updater is not None:
                updater.step()
        numbers.append((outputs.to_dict(), snapshot(loss), loss.state_dict()))
        operations.append(watched.seen)
    assert all(each == operations[0] for each in operations)
    torch.testing.assert_close(numbers[1:], numbers[:1] * (len(losses) - 1), atol=0, rtol=0)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("trunk", ["separate", "shared"])
def test_a_copy_or_a_subclass_gives_the_same_numbers_by_the_same_operations(name, trunk, copied, make_as):
    ours = loss_class(name)
    losses = [make_as(cls, name, trunk=trunk) for cls in (ours, copied(ours), type("Mine", (ours,), {}))]
    assert not isinstance(losses[1], ours)
    assert_alike(losses, make_batch(name).exclude("advantage"), name in WITH_TARGETS)


def test_a_copy_of_grpo_does_too(copied):
    pytest.importorskip("transformers")
    from .llm.test_grpo import OPTIONS, from_hf_transformers, generated, padded, small_gpt2

    model = small_gpt2()
    actor = from_hf_transformers(model, kwargs=OPTIONS)
    losses = [cls(actor, kl_to_inference_coeff=0.1) for cls in (GRPOLoss, copied(GRPOLoss))]
    assert_alike(losses, padded(generated(model), 0, 0))


@pytest.mark.parametrize("name", ["sac", "redq", "cql", "clip_ppo"])
def test_a_copy_is_captured(name, copied, make_as):
    cls = copied(loss_class(name))

    def program(wrap):
        loss = make_as(cls, name, trunk="shared")
        step = wrap(lambda batch: total(loss(batch)).backward())
        for seed in range(8):
            step(make_batch(name, seed=seed))
        return snapshot(loss)

    assert replayed(program, at_least=2).in_torch == {}


def test_an_estimator_of_ones_own_shows_its_options_as_ours_do():
    class Mine(ValueEstimatorBase):
        def __init__(self, *, gamma, **options):
            super().__init__(**options)

    assert {"gamma", "shifted"} <= set(inspect.signature(Mine).parameters) & set(
        inspect.signature(GAE).parameters
    )


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_public(module, name):
    if any(map(is_private, [*module.split("."), name])):
        return False
    owner = importlib.import_module(module)
    is_module = hasattr(owner, "__path__") and importlib.util.find_spec(f"{module}.{name}")
    return not module.startswith("rlrs") or name in owner.__all__ or bool(is_module)


def private_uses(source):
    """The imports that are not public, and the private members that are not a class's own."""
    tree, modules, found = ast.parse(source), {"rlrs": rlrs}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [each.name for each in node.names if any(map(is_private, each.name.split(".")))]
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                if node.level or not is_public(node.module, each.name):
                    found.append(each.name)
                elif f"{node.module}.{each.name}" in sys.modules and node.module.startswith("rlrs"):
                    modules[each.asname or each.name] = sys.modules[f"{node.module}.{each.name}"]
    for top in tree.body:
        own = set()
        for node in ast.walk(top) if isinstance(top, ast.ClassDef) else ():
            if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store):
                own.add(getattr(node, "name", None) or ast.unparse(node).removeprefix("self."))
            elif isinstance(node, ast.AnnAssign):
                own.add(ast.unparse(node.target))
        own -= {*dir(LossModule), *vars(LossModule())}
        for node in (node for node in ast.walk(top) if isinstance(node, ast.Attribute)):
            owner = ast.unparse(node.value)
            is_foreign = is_private(node.attr) and not (owner == "self" and node.attr in own)
            if is_foreign or (owner in modules and node.attr not in modules[owner].__all__):
                found.append(node.attr)
    return found


@pytest.mark.parametrize("cls", LOSSES, ids=lambda cls: cls.__name__)
def test_a_loss_has_one_base_and_uses_only_public_names(cls):
    variants = {loss_class("clip_ppo"): loss_class("ppo"), loss_class("redq_deprecated"): loss_class("redq")}
    assert cls.__bases__ == (variants.get(cls, LossModule),)
    assert private_uses(Path(inspect.getfile(cls)).read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "from rlrs.objectives._networks import frozen",
        "from rlrs.objectives.batches import gather",
        "from rlrs.objectives import policies\npolicies.total",
        "class A:\n def f(self): self._tensor_keys = 1",
        "class A:\n def f(self): return self._other",
        "class A:\n def _f(self, actor): actor._f()",
    ],
)
def test_a_private_use_would_be_found(source):
    assert private_uses(source)


TERMS = {
    "sac": {
        "actor_loss": "actor",
        "qvalue_loss": "qvalue",
        "qvalue_v2_loss": "qvalue",
        "alpha_loss": "alpha",
        "_alpha_loss": "alpha",
    },
    "sac_v1": {"qvalue_v1_loss": "qvalue", "value_loss": "value"},
    "td3": {"actor_loss": "actor", "value_loss": "qvalue", "qvalue_loss": "qvalue"},
    "ddpg": {"loss_actor": "actor", "loss_value": "value"},
    "iql": {"actor_loss": "actor", "qvalue_loss": "qvalue", "value_loss": "value"},
    "cql": {f"{term}_loss": term for term in ("qvalue", "cql", "actor", "actor_bc", "alpha_prime", "alpha")}
    | {"q_loss": "qvalue"},
    "discrete_sac": {"actor_loss": "actor", "qvalue_loss": "qvalue", "alpha_loss": "alpha"},
    "discrete_iql": {"actor_loss": "actor", "qvalue_loss": "qvalue", "value_loss": "value"},
    "discrete_cql": {"value_loss": "qvalue", "cql_loss": "cql"},
    "crossq": {"actor_loss": "actor", "qvalue_loss": "qvalue", "alpha_loss": "alpha"},
    "td3_bc": {"actor_loss": "actor", "qvalue_loss": "qvalue"},
    "a2c": {"loss_critic": "critic"},
    "clip_ppo": {"loss_critic": "critic"},
    "reinforce": {"loss_critic": "value"},
}


@pytest.mark.parametrize(("name", "method"), [(name, method) for name in TERMS for method in TERMS[name]])
def test_an_overridden_method_gives_its_term(name, method, make_as):
    ours, options = loss_class(name), {"with_lagrange": True} if name == "cql" else {}

    def doubled(self, *arguments):
        assert len(arguments) == 1 or method in ("loss_critic", "alpha_loss")
        result = getattr(ours, method)(self, *arguments)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    found = []
    for cls in (ours, type("Mine", (ours,), {method: doubled})):
        loss = make_as(cls, name, **options)
        found.append(loss_terms(loss(make_batch(name))))
    key = f"loss_{TERMS[name][method]}"
    torch.testing.assert_close(found[1], found[0] | {key: 2 * found[0][key]})


def test_iql_reports_its_entropy_under_any_actor_loss(make_as):
    expected = make_loss("iql")(make_batch("iql"))["entropy"]
    cls = type("Mine", (loss_class("iql"),), {"actor_loss": lambda self, batch: (torch.zeros(()), {})})
    assert make_as(cls, "iql")(make_batch("iql").set("_log_prob", torch.zeros(8)))["entropy"] == expected
