"""A whole run gives the same numbers with a torch or a tensordict whose private members are not known."""

import importlib
import subprocess
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule


class PublicOnly(types.ModuleType):
    """A module as it would be if a release had renamed all its private members."""

    def __init__(self, module):
        super().__init__(module.__name__)
        public = {name: value for name, value in vars(module).items() if name[:2] == "__" or name[0] != "_"}
        vars(self).update(public)


def another_torch():
    stand_in = PublicOnly(torch)
    stand_in.nn = PublicOnly(torch.nn)
    stand_in.nn.Module = stand_in.Tensor = object
    return mock.patch.dict(sys.modules, torch=stand_in)


def another_tensordict():
    construct = TensorDict.__init__

    def with_one_more_attribute(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.__dict__["_new"] = None

    return mock.patch.object(TensorDict, "__init__", with_one_more_attribute)


def whole_run():
    """Collects, stores, samples, estimates and updates."""
    import rlrs
    from rlrs.collectors import Collector
    from rlrs.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
    from rlrs.envs import GymEnv, StepCounter, TransformedEnv
    from rlrs.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
    from rlrs.objectives import SACLoss, SoftUpdate
    from rlrs.objectives.value import GAE

    torch.manual_seed(0)
    env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(25))
    env.set_seed(0)
    network = torch.nn.Sequential(MLP(3, 2, num_cells=[8]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
    )
    loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[8]), in_keys=["observation", "action"]))
    optimizer, updater = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5), SoftUpdate(loss, tau=0.05)
    advantage = GAE(gamma=0.9, lmbda=0.8, value_network=ValueOperator(MLP(3, 1, num_cells=[8])))
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0, beta=0.4, storage=LazyTensorStorage(100), batch_size=8
    )

    @rlrs.capture
    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        updater.step()
        return terms.detach()

    numbers, names = [], []
    for steps in Collector(env, actor, frames_per_batch=30, total_frames=60):
        buffer.extend(steps)
        numbers.append(advantage(steps).to_dict())
        names.append(steps.names)
        for _ in range(8):
            batch = buffer.sample()
            numbers += [update(batch).to_dict(), batch.to_dict()]
            buffer.update_tensordict_priority(batch)
    return [*numbers, dict(loss.named_parameters())], names, update.report().replays


def run_with_another(library, file):
    importlib.import_module("rlrs")  # The extension must outlive the patch of ``sys.modules``.
    with another_torch() if library == "torch" else another_tensordict():
        adapter = importlib.import_module(f"rlrs._{library}")
    sys.modules[adapter.__name__] = adapter
    assert adapter.MISSING if library == "torch" else not adapter.KNOWN_LAYOUT
    with warnings.catch_warnings(record=True) as caught:
        torch.save((*whole_run(), [str(each.message) for each in caught]), file)


@pytest.fixture(scope="module")
def usual():
    return whole_run()


def test_the_installed_versions_are_known():
    """If this fails, rlrs is right but slow with a new release, and its adapter needs the new layout."""
    from rlrs import _tensordict, _torch

    assert _tensordict.KNOWN_LAYOUT
    assert _torch.MISSING == []


@pytest.mark.parametrize("library", ["tensordict", "torch"])
def test_the_public_way_gives_the_same_run(library, usual, tmp_path):
    subprocess.run([sys.executable, __file__, library, tmp_path / "run"], check=True)
    numbers, names, replays, messages = torch.load(tmp_path / "run")
    torch.testing.assert_close(numbers, usual[0], rtol=1e-4, atol=1e-4)
    assert names == usual[1]
    eager = [message for message in messages if "runs eagerly" in message]
    if library == "torch":
        assert (replays, len(eager)) == (0, 1)
        assert f"torch {torch.__version__} lacks" in eager[0]
    else:
        assert not eager
        assert replays > 0


if __name__ == "__main__":
    run_with_another(*sys.argv[1:])
