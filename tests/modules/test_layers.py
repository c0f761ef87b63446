"""Noisy layers and batch renormalization."""

import copy

import pytest
import torch
from torch import nn

from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.modules import MLP, BatchRenorm1d, NoisyLinear, reset_noise
from tests.capture.twins import CALLS, data, replayed, snapshot


@pytest.mark.parametrize("inputs", [3, None])
@pytest.mark.parametrize("options", [{}, {"use_exploration_type": False, "std_init": 0.1}], ids=str)
def test_noisy_layers_are_torchrls(same_as_torchrl, inputs, options):
    def run(modules, data):
        layers = {"layer_class": modules.NoisyLinear, "layer_kwargs": options, "bias_last_layer": False}
        network, x, outputs = modules.MLP(inputs, 2, num_cells=[4], **layers), torch.randn(5, 3), []
        for mode in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC, None):
            with set_exploration_type(mode):
                outputs += [network.apply(modules.reset_noise).train()(x), network.eval()(x)]
            sum(outputs[-2:]).sum().backward()
        return outputs, dict(network.state_dict()), {name: p.grad for name, p in network.named_parameters()}

    same_as_torchrl(run)


def test_a_lazy_noisy_layer_can_be_copied_and_keeps_the_weights_that_it_loaded():
    trained, lazy = (copy.deepcopy(MLP(inputs, 2, layer_class=NoisyLinear)) for inputs in (4, None))
    lazy.load_state_dict(trained.state_dict())
    with set_exploration_type(ExplorationType.RANDOM):
        assert torch.equal(lazy(data(0)), trained(data(0)))
    assert (type(lazy[0]), lazy[0].in_features) == (NoisyLinear, 4)


@pytest.mark.parametrize(
    "options", [{}, {"warmup_steps": 0}, {"warmup_steps": 3}, {"warmup_steps": 4, "smooth": True}], ids=str
)
def test_batch_renormalization_is_torchrls(same_as_torchrl, options):
    def run(modules, data):
        layer, found = modules.BatchRenorm1d(3, momentum=0.2, max_r=1.5, max_d=0.5, **options), []
        for _ in range(5):
            x = (2 * torch.randn(6, 3) + 1).requires_grad_()
            y = layer(x)
            found += [y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])]
        return found, layer.eval()(x), dict(layer.state_dict())

    same_as_torchrl(run)


@pytest.mark.parametrize("smooth", [False, True])
def test_long_after_its_warm_up_it_gives_what_the_running_statistics_would(smooth):
    layer = BatchRenorm1d(4, warmup_steps=2, smooth=smooth, max_r=100.0)
    layer.num_batches_tracked.fill_(50)
    expected = layer.eval()(data(0))
    torch.testing.assert_close(layer.train()(data(0)), expected)


def test_while_it_warms_up_it_is_batch_normalization():
    ours, theirs, x = BatchRenorm1d(3, momentum=0.1), nn.BatchNorm1d(3), torch.randn(2, 3, 5)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.mark.parametrize(("shape", "message"), [((1, 3), "eval"), ((3,), "expects"), ((4, 1), "expects")])
def test_a_batch_that_has_no_statistics_is_refused(shape, message):
    layer = BatchRenorm1d(3)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        layer(torch.randn(shape))
    torch.testing.assert_close(layer.state_dict(), before)


def test_both_are_replayed_with_new_noise_and_through_the_warm_up():
    def program(wrap):
        noisy = NoisyLinear(4, 3, use_exploration_type=False)
        network = nn.Sequential(BatchRenorm1d(4, warmup_steps=10), noisy, BatchRenorm1d(3, smooth=True))

        @wrap
        def step(x):
            y = network.apply(reset_noise)(x)
            y.sin().sum().backward()
            return y.detach()

        return [*(step(data(i)) for i in range(CALLS)), snapshot(network)]

    assert replayed(program, atol=1e-4).in_torch == {}
