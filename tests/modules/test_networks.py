import inspect
from collections import UserList

import pytest
import torch
from torch import nn

from rlrs import modules
from rlrs.modules import MLP, Conv3dNet, ConvNet

NORMS = [{"normalized_shape": 8}, {"normalized_shape": 4}]
CASES = [
    ("MLP", {"in_features": 3, "out_features": 2}, (5, 3)),
    ("MLP", {"out_features": (2, 3), "depth": 2}, (5, 7, 3)),
    ("MLP", {"out_features": 2, "num_cells": [8, 4], "norm_class": nn.LayerNorm, "norm_kwargs": NORMS}, (3,)),
    ("MLP", {"out_features": 2, "depth": 1, "dropout": 0.5, "activate_last_layer": True}, (5, 3)),
    ("MLP", {"out_features": 2, "depth": 1, "num_cells": 4, "single_bias_last_layer": True}, (5, 3)),
    ("MLP", {"out_features": 2, "depth": 1, "bias_last_layer": False, "device": "cpu"}, (5, 3)),
    ("MLP", {"out_features": 2, "depth": 1, "layer_kwargs": [{"bias": False}, {}]}, (5, 3)),
    ("MLP", {"out_features": 2, "depth": 1, "activation_class": lambda: torch.sin}, (5, 3)),
    ("ConvNet", {}, (2, 3, 9, 9)),
    ("ConvNet", {"in_features": 3, "num_cells": [4, 2], "strides": [2, 1], "paddings": 1}, (2, 2, 3, 9, 9)),
    ("ConvNet", {"num_cells": [4], "kernel_sizes": [(2, 3)], "aggregator_class": None}, (3, 5, 5)),
    (
        "ConvNet",
        {"num_cells": [4], "norm_class": nn.BatchNorm2d, "norm_kwargs": {"num_features": 4}},
        (2, 3, 5, 5),
    ),
    (
        "ConvNet",
        {
            "aggregator_class": nn.AdaptiveAvgPool2d,
            "aggregator_kwargs": {"output_size": 1},
            "squeeze_output": True,
        },
        (2, 3, 9, 9),
    ),
    ("Conv3dNet", {"depth": 2, "num_cells": 2}, (2, 2, 1, 5, 5, 6)),
    ("DuelingCnnDQNet", {"out_features": 3, "mlp_kwargs": {"num_cells": 8}}, (2, 4, 36, 36)),
]


@pytest.mark.parametrize(("name", "kwargs", "shape"), CASES)
def test_a_seed_gives_torchrls_weights_and_outputs(same_as_torchrl, name, kwargs, shape):
    def run(modules, _):
        net = getattr(modules, name)(**kwargs)
        return net(torch.randn(shape)), net.state_dict()

    same_as_torchrl(run)


@pytest.mark.parametrize("name", modules.__all__)
def test_arguments_are_torchrls_in_order(name):
    theirs = getattr(pytest.importorskip("torchrl.modules"), name)
    ours, theirs = (
        inspect.signature(each.__init__ if isinstance(each, type) else each).parameters
        for each in (getattr(modules, name), theirs)
    )
    # These pass their options on to tensordict's class.
    passes_on = name in ("SafeSequential", "SafeProbabilisticModule", "SafeProbabilisticTensorDictSequential")
    expected = [
        p.name
        for p in theirs.values()
        if p.kind is not p.VAR_KEYWORD and not (passes_on and p.kind is p.KEYWORD_ONLY)
    ]
    assert list(ours)[: len(expected)] == expected


NETWORKS = [lambda **kwargs: MLP(3, 2, **kwargs), ConvNet, Conv3dNet]


@pytest.mark.parametrize("make", NETWORKS)
def test_each_layer_gets_its_own_kwargs(make):
    slopes = [{"negative_slope": 0.1}, {"negative_slope": 0.3}]
    for given, expected in ((slopes, [0.1, 0.3]), (slopes[0], [0.1, 0.1])):
        net = make(depth=2, activation_class=nn.LeakyReLU, activation_kwargs=given)
        assert [layer.negative_slope for layer in net if isinstance(layer, nn.LeakyReLU)] == expected


@pytest.mark.parametrize("make", NETWORKS)
@pytest.mark.parametrize("argument", ["activation_kwargs", "norm_kwargs", "num_cells"])
@pytest.mark.parametrize("length", [1, 4])
def test_a_list_of_the_wrong_length_is_refused_with_both_lengths(make, argument, length):
    with pytest.raises(ValueError, match=f"{argument} has {length} entries.* has 2 "):
        make(depth=2, **{argument: [{}] * length})


def test_layer_kwargs_count_the_last_layer_and_are_left_as_given():
    with pytest.raises(ValueError, match=r"layer_kwargs has 2 entries.* has 3 "):
        MLP(3, 2, depth=2, layer_kwargs=[{}, {}])
    kwargs = {"bias": False}
    assert len(list(MLP(3, 2, depth=2, layer_kwargs=kwargs).parameters())) == 3
    assert kwargs == {"bias": False}


def test_the_last_convolution_can_lack_a_bias():
    net = ConvNet(3, depth=2, bias_last_layer=False)
    assert [layer.bias is None for layer in net if isinstance(layer, nn.Conv2d)] == [False, True]


def test_a_single_image_passes_a_batch_norm():
    net = Conv3dNet(1, depth=1, norm_class=nn.BatchNorm3d, norm_kwargs={"num_features": 32}).eval()
    x = torch.randn(2, 1, 4, 4, 4)
    torch.testing.assert_close(net(x[0]), net(x)[0])
    with pytest.raises(ValueError, match=r"\[4, 4, 4\]"):
        net(x[0, 0])


def test_inputs_are_joined_and_slices_run():
    net, a, b = MLP(5, 2, depth=1), torch.randn(4, 3), torch.randn(4, 2)
    torch.testing.assert_close(net(a, b), net[2:](net[:2](torch.cat([a, b], -1))))


def test_the_atari_network_is_torchrls(same_as_torchrl):
    same_as_torchrl(lambda modules, _: modules.ConvNet.default_atari_dqn(3)(torch.randn(1, 4, 36, 36)))


def test_any_sequence_gives_the_depth():
    # A list from a configuration library is a Sequence, and no list.
    assert ConvNet(num_cells=UserList([4, 8]), paddings="same").depth == 2
    assert ConvNet(kernel_sizes=UserList([3, 3])).depth == 2
    assert ConvNet(paddings="same").depth == 3


def test_a_negative_depth_is_refused():
    with pytest.raises(ValueError, match="cannot be -1"):
        MLP(3, 2, depth=-1)


def test_a_subclass_of_the_default_aggregator_flattens_every_spatial_dimension():
    mine = type("Mine", (type(Conv3dNet(1, 1, 4)[-1]),), {})
    assert Conv3dNet(1, 1, 4, aggregator_class=mine)(torch.zeros(2, 1, 4, 4, 4)).shape == (2, 32)
